"""Multi-site split learning."""

from typing import Any

from torch import nn

from flwr_split.errors import ConfigError
from flwr_split.network import AutoCut
from flwr_split.server import Client, Lane
from flwr_split.strategies.base import SplitStrategy


class MultiSite(SplitStrategy):
    """Sites train in step: the server joins their batches and takes one step on them all.

    Parameters
    ----------
    heads : str
        "shared" averages the gradients of head and tail at every step, which equals training
        on the joined batch if they use no batch statistics. "private" keeps a head and tail at
        each site. "frozen" trains no head, and shares the tail.

    The other arguments are those of `SplitStrategy`.
    """

    in_step = True

    def __init__(
        self,
        model: nn.Module,
        cut: str | AutoCut,
        tail: str | None = None,
        *,
        heads: str = "shared",
        **options: Any,
    ) -> None:
        if heads not in ("shared", "private", "frozen"):
            raise ConfigError(f"MultiSite has no heads={heads!r}: use shared, private or frozen.")
        self.heads = "sent" if heads == "shared" else heads
        super().__init__(model, cut, tail, **options)

    def lanes(self, server_round: int, clients: list[Client]) -> list[Lane]:
        """Put all sites into one lane, in step."""
        return [Lane(clients, order="step")]
