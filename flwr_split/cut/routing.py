"""Decides, from a rehearsal, which submodule calls go to the server, and in which trips."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from flwr_split.cut.inspection import first_keys
from flwr_split.cut.refusals import leak_of, refuse_shared
from flwr_split.cut.rehearsal import Operation, Rehearsal, Value, Visit
from flwr_split.errors import CutError

MAX_TRIPS = 4


@dataclass(eq=False)
class Trip:
    """Calls that feed each other directly, and so take one round trip together.

    A result is known by its place: the number of its step, and its position in that step's.
    """

    visits: list[Visit] = field(default_factory=list)
    steps: list[dict[str, Any]] = field(default_factory=list)
    sent: set[Value] = field(default_factory=set)
    wanted: dict[tuple[int, int], Value | None] = field(default_factory=dict)

    def as_plan(self) -> dict[str, Any]:
        """Return what client and server need to know."""
        return {"steps": self.steps, "wanted": [list(place) for place in sorted(self.wanted)]}


class Routing:
    """Rehearsals of a model in both modes."""

    obstacles = False  # A real pass sees all of the code.

    def __init__(self, model: nn.Module, arguments: dict[str, Any]) -> None:
        self._rehearsals = [Rehearsal(model, arguments, training) for training in (True, False)]
        self.names = self._rehearsals[0].calls.names
        keys = first_keys(model)
        self.owned = {
            path: {keys[id(t)] for t in (*m.parameters(), *m.buffers()) if id(t) in keys}
            for path, m in model.named_modules()
        }

    def divide(self, cut: str | None, tail: str | None) -> list["Route"]:
        """Return the routes of training and of evaluation."""
        train, test = (Route(rehearsal, self.owned, cut, tail) for rehearsal in self._rehearsals)
        refuse_shared((train.body_keys | test.body_keys) & (train.client_keys | test.client_keys))
        return [train, test]

    @staticmethod
    def as_plan(routes: list["Route"]) -> dict[str, Any]:
        """Return what a `RelayedProgram` needs."""
        train, test = routes
        visits = [visit for trip in train.trips for visit in trip.visits]
        return {
            "train": [trip.as_plan() for trip in train.trips],
            "eval": [trip.as_plan() for trip in test.trips],
            "body_keys": sorted(train.body_keys | test.body_keys),
            "tail_keys": sorted(train.tail_keys),
            "side_inputs": sorted({name for visit in visits for name in visit.shown.side}),
        }


class Route:
    """The `trips` of one pass. `owned` has the `state_dict` keys under each module's path.

    A call between the cut and the tail goes to the server if nothing stands in the way.
    Otherwise its own code stays on the client, and the calls inside it are considered.
    """

    def __init__(
        self,
        rehearsal: Rehearsal,
        owned: Mapping[str, set[str]],
        cut: str | None,
        tail: str | None,
    ) -> None:
        self.trips: list[Trip] = []
        self.body_keys: set[str] = set()
        self.client_keys: set[str] = set()
        self.tail_keys: set[str] = set()
        self._owned = owned
        self._start, self._end = rehearsal.calls.window(cut, tail, rehearsal.root.end)
        self._open: Trip | None = None
        self._made: dict[Value, tuple[Trip, tuple[int, int]]] = {}
        self._calls = Counter[str]()
        self._now = 0
        self._hindrance = ""
        self._enter(rehearsal.root)
        if not self.body_keys:
            raise CutError(f"it leaves no weights for the server{self._hindrance}")

    def _enter(self, visit: Visit) -> None:
        if visit.skips_padding:
            raise CutError(
                f"{visit.path!r} would no longer zero the padding in evaluation: build it with "
                "enable_nested_tensor=False"
            )
        for item in visit.items:
            if isinstance(item, Operation):
                self._use(item)
                continue
            self._calls[item.path] += 1
            if self._moves(item):
                self._add(item)
            else:
                self._enter(item)

    def _moves(self, visit: Visit) -> bool:
        if not self._start <= visit.start < visit.end <= self._end:
            return False
        if visit.shown.raw and self._owned[visit.path] and not self.trips:
            raise CutError(leak_of(visit.shown.raw))
        if visit.obstacle and self._owned[visit.path] and not self._hindrance:
            self._hindrance = f" ({visit.path!r} cannot run there whole: {visit.obstacle})"
        pending = any(
            trip is self._open for trip, _ in filter(None, map(self._source, visit.reads))
        )
        # What takes a mask and has no weights may be a loss, and the mask a label.
        follows = pending and not visit.shown.side
        return not visit.obstacle and bool(self._owned[visit.path] or follows)

    def _add(self, visit: Visit) -> None:
        if not self._open or self._open.visits[0].surroundings != visit.surroundings:
            self._open = Trip()
            self.trips.append(self._open)
        if len(self.trips) > MAX_TRIPS:
            raise CutError(
                f"code between its submodules has to run on the client, so that a pass would take "
                f"more than {MAX_TRIPS} round trips{self._hindrance}"
            )
        trip, takes = self._open, []
        for value in visit.reads:
            source = self._source(value)
            if source and source[0] is trip:
                takes.append(list(source[1]))
            else:
                self._fetch(value)
                trip.sent.add(value)
        step = len(trip.steps)
        trip.visits.append(visit)
        about = {"path": visit.path, "call": self._calls[visit.path], "takes": takes}
        trip.steps.append(about | {"returns": visit.outline})
        for position, result in enumerate(visit.results):
            if result:
                self._made[result] = (trip, (step, position))
            else:  # Nothing can stand in for a number.
                trip.wanted[step, position], self._open = None, None
        self.body_keys |= self._owned[visit.path]
        self._now = visit.end

    def _use(self, operation: Operation) -> None:
        self._now += 1
        for value in operation.reads:
            if value.key and operation.only_sizes:
                continue
            if self._fetch(value) is self._open:
                self._open = None
        if operation.writes:  # It may change what the open trip has yet to send.
            self._open = None

    def _fetch(self, value: Value) -> Trip | None:
        """Note that the client needs a value; return the trip that brings it, if one does."""
        if source := self._source(value):
            source[0].wanted[source[1]] = value
            return source[0]
        for visit in (visit for trip in self.trips for visit in trip.visits):
            if visit.start <= value.born < visit.end:
                raise CutError(f"the client uses a value from inside {visit.path!r}")
        if value.key:
            self.client_keys.add(value.key)
            if self._now > self._start:
                self.tail_keys.add(value.key)
        return None

    def _source(self, value: Value | None) -> tuple[Trip, tuple[int, int]] | None:
        while value and value not in self._made:
            value = value.same_as
        return self._made[value] if value else None
