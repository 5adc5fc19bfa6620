"""The `flwr-split` command."""

from flwr_split.cli.main import main

__all__ = ["main"]
