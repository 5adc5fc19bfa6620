"""Group-based split federated learning (GSFL)."""

import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from flwr_split.errors import ConfigError
from flwr_split.network import AutoCut
from flwr_split.network.grouping import check_grouping
from flwr_split.server import Client, Lane
from flwr_split.strategies.base import SplitStrategy


class GSFL(SplitStrategy):
    """Groups do split learning in parallel, and their models are averaged after each round.

    Parameters
    ----------
    groups : int, "auto" or lists of partition ids
        With a number, client i of the round goes to group i mod `groups`. "auto" is the
        square root of the number of clients, rounded up. Lists give each group's clients in
        the order of their turns.
    grouping : str
        With "speed" and a `network`, each round's groups, and their shares of bandwidth and
        server, are chosen so that they finish together. "order" is as above.

    The other arguments are those of `SplitStrategy`.
    """

    def __init__(
        self,
        model: nn.Module,
        cut: str | AutoCut | None,
        tail: str | None = None,
        *,
        groups: int | str | Sequence[Sequence[int]] = "auto",
        grouping: str = "order",
        **options: Any,
    ) -> None:
        if not (groups == "auto" or (type(groups) is int and groups > 0) or _are_lists(groups)):
            raise ConfigError(
                f"groups={groups!r} is not a grouping: give a number from 1 to the number of "
                "clients, 'auto', or lists of partition ids that name each client once."
            )
        super().__init__(model, cut, tail, **options)
        if check_grouping(grouping) == "speed" and (not self.clock or _are_lists(groups)):
            raise ConfigError(
                'grouping="speed" takes the speeds from a network, and makes the groups itself: '
                "set network, and give groups as a number."
            )
        self.groups, self.grouping = groups, grouping

    def lanes(self, server_round: int, clients: list[Client]) -> list[Lane]:
        """Make one lane for each group."""
        by_id = {client.id: client for client in clients}
        if not isinstance(self.groups, int | str):
            if unplaced := sorted(by_id.keys() - {i for group in self.groups for i in group}):
                raise ConfigError(f"Client {unplaced[0]} is in no group: add it to groups=.")
            return [Lane([by_id[i] for i in group if i in by_id]) for group in self.groups]
        count = self.groups if isinstance(self.groups, int) else math.ceil(math.sqrt(len(clients)))
        if count > len(clients) and server_round == 1:  # Later, clients may have dropped out.
            raise ConfigError(
                f"groups={count} is more than the {len(clients)} clients in a round: use at most "
                f"{len(clients)} groups, or more clients."
            )
        if self.clock and self.grouping == "speed":
            groups, shares, _ = self.clock.by_speed(server_round, list(by_id), count)
            return [
                Lane([by_id[i] for i in group], bandwidth_share=share, compute_share=share)
                for group, share in zip(groups, shares, strict=True)
            ]
        return [Lane(clients[start::count]) for start in range(count)]


def _are_lists(groups: object) -> bool:
    if not isinstance(groups, list | tuple):
        return False
    if not all(isinstance(group, list | tuple | range) for group in groups):
        return False
    members = [member for group in groups for member in group]
    return len(set(members)) == len(members) > 0
