"""Who does what during a simulated round, in a form that stays small."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Spans = list[tuple[float, float]]

DOINGS = ("compute", "send", "receive", "wait")
MOST_ROWS, MOST_SPANS = 48, 400


@dataclass
class Row:
    """A client, or the server's work for one lane. Each list is in order, without overlaps."""

    who: str
    lane: int
    compute: Spans = field(default_factory=list)
    send: Spans = field(default_factory=list)
    receive: Spans = field(default_factory=list)

    def as_dict(self, seconds: float) -> dict[str, Any]:
        """Give each moment of a round one doing: the first of `DOINGS` that applies."""
        busy = [np.array(s, float).ravel() for s in (self.compute, self.send, self.receive)]
        edges = np.unique(np.concatenate([[0, seconds], *busy]).clip(0, seconds))
        inside = [np.searchsorted(own, edges[:-1], "right") % 2 == 1 for own in busy]
        doings = np.select(inside, [0, 1, 2], 3)
        totals = np.bincount(doings, np.diff(edges), len(DOINGS))
        edges, doings = _joined(edges, doings)
        if len(doings) > MOST_SPANS:
            edges, doings = _joined(*_gathered(edges, doings))
        spans = zip(edges.tolist(), edges[1:].tolist(), (DOINGS[d] for d in doings), strict=False)
        return {
            "who": self.who,
            "lane": self.lane,
            "spans": list(map(list, spans)),
            "totals": dict(zip(DOINGS, map(float, totals), strict=True)),
        }


@dataclass
class Timeline:
    """For each lane, when it ends, and its rows: the server's and then the clients'."""

    ends: list[float]
    lanes: list[list[Row]]

    @property
    def seconds(self) -> float:
        """The length of the round."""
        return max(self.ends, default=0.0)

    def as_dict(self) -> dict[str, Any]:
        """Return at most `MOST_ROWS` rows, from lanes that range from fastest to slowest."""
        lanes, total = self.lanes, sum(map(len, self.lanes))
        if total > MOST_ROWS:
            count = max(4, MOST_ROWS // max(map(len, lanes)))
            by_end = sorted(range(len(lanes)), key=self.ends.__getitem__)
            lanes = [lanes[index] for index in sorted(_spread(by_end, count))]
            lanes = [[rows[0], *_spread(rows[1:], MOST_ROWS // len(lanes) - 1)] for rows in lanes]
        rows = [row.as_dict(self.seconds) for rows in lanes for row in rows]
        return {"seconds": self.seconds, "rows": rows, "rows_left_out": total - len(rows)}


def _spread(items: Sequence[Any], count: int) -> list[Any]:
    """Return some evenly spaced items, the last among them."""
    places = np.linspace(len(items) - 1, 0, min(count, len(items))).round().astype(int)
    return [items[place] for place in places[::-1]]


def _joined(edges: NDArray[Any], doings: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Drop empty spans, and join neighbours that have the same doing."""
    kept = np.diff(edges) > 0
    starts, doings = edges[:-1][kept], doings[kept]
    changes = np.diff(doings, prepend=-1) != 0
    return np.append(starts[changes], edges[-1]), doings[changes]


def _gathered(edges: NDArray[Any], doings: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Sort each run of spans by doing, so that a stretch keeps its time for each."""
    runs = MOST_SPANS // len(DOINGS) - 2
    # The waits before and after a turn stay where they are.
    run = np.concatenate([[0], 1 + np.arange(len(doings) - 2) * runs // len(doings), [runs + 1]])
    lengths = np.bincount(run * len(DOINGS) + doings, np.diff(edges))
    ends = lengths.cumsum().clip(0, edges[-1])
    return np.concatenate([[0], ends[:-1], edges[-1:]]), np.arange(len(ends)) % len(DOINGS)
