"""Lanes and turns: who trains against which body, in what order, from which head."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from flwr.app import ArrayRecord, Message

from flwr_split.link import Meter
from flwr_split.messages import payload_bytes, select
from flwr_split.server.roster import Client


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
    """

    clients: Sequence[Client]
    hand_on: bool = True
    order: Literal["turn", "batch", "step"] = "turn"


@dataclass(eq=False)
class Turn:
    """One client's part in a round. It is over when it has a `weight` or a `failure`."""

    client: Client
    message: Message
    lane: "LaneState"
    meter: Meter = field(default_factory=Meter)
    has_head: bool = False  # The site holds a private one already.
    scored: int = 0
    arrived_at: float | None = None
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
        self, lane: Lane, index: int, head: ArrayRecord, body: ArrayRecord, returns: list[str]
    ) -> None:
        self._returned = _layout(select(head, returns))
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
        if head is not None and _layout(head) != self._returned:
            self.drop(turn, "The client returned weights with other names or shapes than it got.")
            return
        turn.weight = weight
        turn.meter.down["weights"] += payload_bytes(self.head_for(turn))
        self.queue.remove(turn)
        if head is not None:
            turn.meter.up["weights"] += payload_bytes(head)
            self._weight += weight
            head = ArrayRecord({**self.head, **head})
            self.body = self.body if body is None else body
            if self._hand_on:
                self.head = head
            else:
                self._heads[turn] = head

    def drop(self, turn: Turn, reason: str) -> None:
        """End a turn that failed."""
        if not turn.over:
            turn.failure = reason
            self.queue.remove(turn)

    def results(self) -> list[tuple[ArrayRecord, float]]:
        """Return the whole models to aggregate, each with its sample count."""
        if self._hand_on:
            heads = [(self.head, self._weight)] if self._weight else []
        else:
            turns = sorted(self._heads, key=lambda turn: turn.client.id)
            heads = [(self._heads[turn], turn.weight or 0) for turn in turns]
        return [(ArrayRecord({**head, **self.body}), weight) for head, weight in heads]


def _layout(arrays: ArrayRecord) -> dict[str, tuple[int, ...]]:
    return {key: tuple(array.shape) for key, array in arrays.items()}
