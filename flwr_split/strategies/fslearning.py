"""FSLearning: a U-shape, made for 3D networks with tensor layers (see `flwr_split.nn`)."""

from typing import Any

from torch import nn

from flwr_split.errors import ConfigError
from flwr_split.network import AutoCut
from flwr_split.server import Client, Lane
from flwr_split.strategies.base import SplitStrategy


class FSLearning(SplitStrategy):
    """Sites take turns in a seeded random order, and keep the classifier with their labels.

    Parameters
    ----------
    heads : str
        What becomes of each site's head and tail: they are "private", "handed-on" to the next
        site, or "averaged" after the round.

    The other arguments are those of `SplitStrategy`; `tail` is required.
    """

    def __init__(
        self,
        model: nn.Module,
        cut: str | AutoCut,
        tail: str | None = None,
        *,
        heads: str = "private",
        **options: Any,
    ) -> None:
        if heads not in ("private", "handed-on", "averaged"):
            raise ConfigError(
                f"FSLearning has no heads={heads!r}: use private, handed-on or averaged."
            )
        if tail is None:
            raise ConfigError("FSLearning is a U-shape: set tail to the final classifier's name.")
        self.heads = "private" if heads == "private" else "sent"
        self._hand_on = heads != "averaged"
        super().__init__(model, cut, tail, **options)

    def lanes(self, server_round: int, clients: list[Client]) -> list[Lane]:
        """Put all sites into one lane, in a new order."""
        return [Lane(self.shuffled(clients, "order", server_round), self._hand_on)]
