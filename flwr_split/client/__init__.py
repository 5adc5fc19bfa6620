"""The ClientApp's side of split learning."""

from flwr_split.client.calling import attach, lane_device, prepare, train_pipelined
from flwr_split.client.mod import split_mod

__all__ = ["attach", "lane_device", "prepare", "split_mod", "train_pipelined"]
