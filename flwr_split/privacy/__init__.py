"""Differential privacy, homomorphic encryption, and the rules of a site."""
