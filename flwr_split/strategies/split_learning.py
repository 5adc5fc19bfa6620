"""Split learning: https://arxiv.org/abs/1810.06060."""

from flwr_split.server import Client, Lane
from flwr_split.strategies.base import SplitStrategy


class SplitLearning(SplitStrategy):
    """Clients take turns against one body, and each hands the head on to the next.

    The arguments are those of `SplitStrategy`.
    """

    def lanes(self, server_round: int, clients: list[Client]) -> list[Lane]:
        """Put all clients into one lane."""
        return [Lane(clients)]
