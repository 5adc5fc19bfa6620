"""Differential privacy, homomorphic encryption, and the rules of a site."""

from flwr_split.privacy.dp_sgd import DPSGD, with_group_norm
from flwr_split.privacy.local import LocalDP

__all__ = ["DPSGD", "LocalDP", "with_group_norm"]
