"""The cost model: what a turn does, in order, in FLOPs and bytes."""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from flwr_split.cut.costs import Work


class Act(IntEnum):
    """A client computes, sends a request without waiting, or waits for its oldest reply."""

    HEAD = 0
    HEAD_BACK = 1
    TAIL = 2
    TAIL_BACK = 3
    FORWARD = 4
    BACKWARD = 5
    BOTH = 6  # The server has the loss.
    ASK = 7  # A request that takes the server no work.
    WAIT = 8


class Entry(NamedTuple):
    """An act on some samples. A request has bytes, and may first have the body take a step."""

    act: int
    samples: float = 0
    up: float = 0
    down: float = 0
    steps: float = 0


class Action(NamedTuple):
    """An entry with its FLOPs, which for a request are the server's."""

    act: int
    flops: float = 0
    up: float = 0
    down: float = 0
    steps: float = 0


class Script(NamedTuple):
    """A client's turn: it gets weights, acts, and returns weights."""

    client: int
    actions: Sequence[Action]
    weights_down: float = 0
    weights_up: float = 0
    trips: float = 1  # The round trips that each request stands for.


def is_a_trace(trace: Mapping[str, Any]) -> bool:
    """Whether what a client reports of its turn can be played."""
    table, (down, up) = trace["entries"], trace["weights"]
    return bool(
        table.shape[1:] == (len(Entry._fields),)
        and ((table >= 0) & (table < 2**53)).all()
        and (table[:, 0] <= Act.WAIT).all()
        and (type(down), type(up)) == (int, int)
        and isinstance(trace["form"], dict | None)
    )


def actions_of(entries: Iterable[Sequence[float]], work: Work) -> list[Action]:
    """Price entries, given a sample's work. Computing that takes nothing is left out."""
    on_client = (work.head, work.head_back, work.tail, work.tail_back)
    flops = (*on_client, work.body, work.body_back, work.body + work.body_back, 0, 0)
    return [
        Action(int(act), samples * flops[int(act)], up, down, steps)
        for act, samples, up, down, steps in entries
        if act >= Act.FORWARD or samples * flops[int(act)]
    ]
