"""Readers and partitions."""

from flwr_split.data.dataset import Dataset, Samples
from flwr_split.data.partitions import partition
from flwr_split.data.sources import load

__all__ = ["Dataset", "Samples", "load", "partition"]
