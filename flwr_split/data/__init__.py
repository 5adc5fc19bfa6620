"""Readers, the schema that sites agree on, and partitions."""

from flwr_split.data.agreement import agree, doubts
from flwr_split.data.dataset import Dataset, Records, Samples
from flwr_split.data.partitions import partition
from flwr_split.data.schema import Schema
from flwr_split.data.sources import load, read

__all__ = [
    "Dataset",
    "Records",
    "Samples",
    "Schema",
    "agree",
    "doubts",
    "load",
    "partition",
    "read",
]
