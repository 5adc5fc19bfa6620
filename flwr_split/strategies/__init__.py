"""The split learning methods, as Flower strategies."""

from flwr_split.server import Client, Lane
from flwr_split.strategies.base import SplitStrategy
from flwr_split.strategies.fslearning import FSLearning
from flwr_split.strategies.gsfl import GSFL
from flwr_split.strategies.local_loss import LocalLoss
from flwr_split.strategies.multi_site import MultiSite
from flwr_split.strategies.split_learning import SplitLearning
from flwr_split.strategies.splitfed import SplitFed

__all__ = [
    "GSFL",
    "Client",
    "FSLearning",
    "Lane",
    "LocalLoss",
    "MultiSite",
    "SplitFed",
    "SplitLearning",
    "SplitStrategy",
]
