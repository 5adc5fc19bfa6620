"""SplitFed: https://arxiv.org/abs/2004.12088."""

from typing import Any

from torch import nn

from flwr_split.errors import ConfigError
from flwr_split.network import AutoCut
from flwr_split.server import Client, Lane
from flwr_split.strategies.base import SplitStrategy


class SplitFed(SplitStrategy):
    """Every client starts from the round's head, and the heads are averaged.

    Parameters
    ----------
    version : int
        With 1, each client has a body of its own and the bodies are averaged too, which
        equals FedAvg. With 2, all clients train one body, in a seeded random order.
    interleave : str
        For version 2: whether clients alternate after each "turn" or each "batch".

    The other arguments are those of `SplitStrategy`.
    """

    def __init__(
        self,
        model: nn.Module,
        cut: str | AutoCut | None,
        tail: str | None = None,
        *,
        version: int = 1,
        interleave: str = "turn",
        **options: Any,
    ) -> None:
        if version not in (1, 2):
            raise ConfigError(f"SplitFed has no version {version!r}: use 1 or 2.")
        if interleave != "turn" and (interleave, version) != ("batch", 2):
            raise ConfigError(
                f"SplitFed v{version} cannot interleave by {interleave!r}: use 'turn', or "
                "'batch' with version 2."
            )
        super().__init__(model, cut, tail, **options)
        self.version = version
        self.interleave = interleave

    def lanes(self, server_round: int, clients: list[Client]) -> list[Lane]:
        """Make one lane for each client, or one for all."""
        if self.version == 1:
            return [Lane([client]) for client in clients]
        shuffled = self.shuffled(clients, "order", server_round)
        return [
            Lane(shuffled, hand_on=False, order="batch" if self.interleave == "batch" else "turn")
        ]
