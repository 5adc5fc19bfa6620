"""The split learning methods, as Flower strategies."""

from flwr_split.server import Client, Lane
from flwr_split.strategies.base import SplitStrategy
from flwr_split.strategies.gsfl import GSFL
from flwr_split.strategies.split_learning import SplitLearning
from flwr_split.strategies.splitfed import SplitFed

__all__ = ["GSFL", "Client", "Lane", "SplitFed", "SplitLearning", "SplitStrategy"]
