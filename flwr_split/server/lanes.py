"""Lanes and turns: who trains against which body, in what order, from which head."""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Message

from flwr_split.errors import DIVERGED, ConfigError, SplitError
from flwr_split.link import Meter
from flwr_split.messages import SEALED_BODY, SEALED_HEAD, payload_bytes, select
from flwr_split.privacy import sealed
from flwr_split.server.roster import Client
from flwr_split.server.setup import Setup


@dataclass(frozen=True)
class Lane:
    """One copy of the body, and the clients that train against it in a round.

    Attributes
    ----------
    clients : sequence of Client
        In the order of their turns.
    hand_on : bool
        Whether each client gets the head and tail of the one before. Otherwise each starts
        from the round's, and all of them are aggregated.
    order : str
        Clients follow each other after each "turn", or after each "batch", in which case heads
        are not handed on. In "step", their batches are joined and their heads stay equal.
    bandwidth_share, compute_share : float
        On the simulated clock, lanes that compete for the access point or the server get it in
        proportion to these.
    """

    clients: Sequence[Client]
    hand_on: bool = True
    order: Literal["turn", "batch", "step"] = "turn"
    bandwidth_share: float = 1.0
    compute_share: float = 1.0

    def __post_init__(self) -> None:
        if not all(0 < share < math.inf for share in (self.bandwidth_share, self.compute_share)):
            raise ConfigError("A lane with no share would never end: give it shares above 0.")


@dataclass(eq=False)
class Turn:
    """One client's part in a round. It is over when it has a `weight` or a `failure`."""

    client: Client
    message: Message
    lane: "LaneState"
    meter: Meter = field(default_factory=Meter)
    has_head: bool = False  # The site holds a private one already.
    scored: int = 0
    trace: dict[str, Any] | None = None
    epsilon: float | None = None
    is_spent: bool = False  # The site's privacy budget allowed no step.
    arrived_at: float | None = None
    due_at: float | None = None
    heard_at: float = 0.0
    ended_at: float | None = None
    is_served: bool = False  # The client is waiting for the server.
    hung_up: bool = False
    weight: float | None = None
    failure: str | None = None
    reply: Message | None = None

    @property
    def over(self) -> bool:
        """Whether the lane has moved on."""
        return self.weight is not None or self.failure is not None


class LaneState:
    """A lane during a round. A turn changes its head and body completely or not at all."""

    def __init__(
        self, lane: Lane, index: int, head: ArrayRecord, body: ArrayRecord, setup: Setup
    ) -> None:
        self._setup = setup
        self.index = index
        self.order = lane.order
        self.head, self.body = head, body
        self.queue: deque[Turn] = deque()
        self._hand_on = lane.hand_on and lane.order != "batch"
        self._heads: dict[Turn, ArrayRecord] = {}
        self._weight = 0.0

    def head_for(self, turn: Turn) -> ArrayRecord:
        """Return the head and tail that a turn is sent."""
        return ArrayRecord() if turn.has_head else self.head

    def commit(
        self, turn: Turn, weight: float, head: ArrayRecord | None, body: ArrayRecord | None
    ) -> None:
        """End a turn. It brings no head if it evaluated, or had no samples."""
        if turn.over:
            return
        try:
            self._check(weight, head, body)
        except SplitError as error:
            self.drop(turn, str(error))
            return
        turn.weight, turn.ended_at = weight, time.monotonic()
        turn.meter.down["weights"] += payload_bytes(self.head_for(turn))
        self.queue.remove(turn)
        if head is not None:
            turn.meter.up["weights"] += payload_bytes(head)
            self._weight += weight
            head = head if SEALED_HEAD in head else ArrayRecord({**self.head, **head})
            self.body = self.body if body is None else body
            if self._hand_on:
                self.head = head
            else:
                self._heads[turn] = head

    def drop(self, turn: Turn, reason: str) -> None:
        """End a turn that failed."""
        if not turn.over:
            turn.failure, turn.ended_at = reason, time.monotonic()
            self.queue.remove(turn)

    def results(self) -> list[tuple[ArrayRecord, float]]:
        """Return the whole models to aggregate, each with its sample count."""
        if self._hand_on:
            heads = [(self.head, self._weight)] if self._weight else []
        else:
            turns = sorted(self._heads, key=lambda turn: turn.client.id)
            heads = [(self._heads[turn], turn.weight or 0) for turn in turns]
        return [(ArrayRecord({**head, **self.body}), weight) for head, weight in heads]

    def _check(self, weight: object, head: ArrayRecord | None, body: ArrayRecord | None) -> None:
        if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
            raise SplitError("The client's sample count is not a count.")
        if head is None:
            return
        returns = self._setup.returns
        if not self._setup.terms.seals_heads:
            _check_arrays(head, select(self.head, returns))
        elif list(head) == [SEALED_HEAD]:
            like = {key: self._setup.program.blank_state[key] for key in returns}
            sealed.check(torch.from_numpy(head[SEALED_HEAD].numpy()), like)
        else:
            raise SplitError("The client returned weights that are not encrypted.")
        if body is not None and SEALED_BODY not in body:
            _check_arrays(body, self.body)


def _check_arrays(new: ArrayRecord, old: ArrayRecord) -> None:
    """A mask may hold infinities, but only those that it had."""
    values = {key: array.numpy() for key, array in new.items()}
    if {key: _form(v) for key, v in values.items()} != {key: _form(a) for key, a in old.items()}:
        raise SplitError(
            "The client returned weights with other names, shapes or dtypes than it got."
        )
    for key, now in values.items():
        if not np.isfinite(now).all() and (np.isfinite(old[key].numpy()) > np.isfinite(now)).any():
            raise SplitError(DIVERGED)


def _form(array: Array | np.ndarray) -> tuple[object, ...]:
    return (
        tuple(array.shape),
        np.dtype(array.dtype).kind in "fc",
        np.dtype(array.dtype).kind in "biufc",
    )
