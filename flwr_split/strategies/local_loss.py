"""Split learning with a local loss (Han et al., 2021)."""

from flwr_split.server import Client, Lane
from flwr_split.strategies.base import SplitStrategy


class LocalLoss(SplitStrategy):
    """Each head learns from an auxiliary classifier, so no gradient comes back.

    Clients send activations and labels without waiting. Each has a body of its own, and heads
    and bodies are averaged after the round. The arguments are those of `SplitStrategy`, but
    there can be no tail.
    """

    local_loss = True

    def lanes(self, server_round: int, clients: list[Client]) -> list[Lane]:
        """Make one lane for each client."""
        return [Lane([client]) for client in clients]
