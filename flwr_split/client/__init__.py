"""The ClientApp's side of split learning."""

from flwr_split.client.mod import attach, split_mod

__all__ = ["attach", "split_mod"]
