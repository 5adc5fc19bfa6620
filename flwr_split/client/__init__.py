"""The ClientApp's side of split learning."""

from flwr_split.client.mod import attach, lane_device, prepare, split_mod, train_pipelined

__all__ = ["attach", "lane_device", "prepare", "split_mod", "train_pipelined"]
