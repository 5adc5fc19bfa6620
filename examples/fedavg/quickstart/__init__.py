"""A small CNN learns handwritten digits."""
