"""Plays a round's turns on a network, as discrete events."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from flwr_split.network.events import Callback, Events, Shared
from flwr_split.network.profiles import Device
from flwr_split.network.scripts import Act, Action, Script
from flwr_split.network.timeline import Row, Spans, Timeline

_FIRST_REQUEST, _WAIT = int(Act.FORWARD), int(Act.WAIT)


class Track(NamedTuple):
    """A lane's turns, their order as in `Lane`, and its shares of what lanes compete for."""

    scripts: Sequence[Script]
    order: str = "turn"
    bandwidth_share: float = 1.0
    compute_share: float = 1.0


def play(tracks: Sequence[Track], devices: Mapping[int, Device], server_flop: float) -> Timeline:
    """Return how long a round takes, and who does what when."""
    world = _World(devices, server_flop)
    kinds = {"turn": _Lane, "batch": _LaneByBatch, "step": _LaneInStep}
    lanes = [kinds[track.order](world, track, index) for index, track in enumerate(tracks)]
    for lane in lanes:
        lane.start()
    world.events.run()
    rows = [[lane.row, *(turn.row for turn in lane.turns)] for lane in lanes]
    return Timeline([lane.end for lane in lanes], rows)


def play_on_server(flops: float, server_flop: float) -> Timeline:
    """Return the round of a server that has all the data."""
    row, seconds = Row("server", 0), flops * server_flop
    row.compute.append((0.0, seconds))
    return Timeline([seconds], [[row]])


class _World:
    def __init__(self, devices: Mapping[int, Device], server_flop: float) -> None:
        self.devices, self.server_flop = devices, server_flop
        self.events = Events()
        self.up, self.down, self.server = (Shared(self.events) for _ in range(3))


class _Pipe:
    """One direction of a client's link, which carries one message at a time.

    A message has left once both the link and the shared capacity have carried it.
    """

    def __init__(
        self, events: Events, shared: Shared, share: float, speeds: Sequence[float], spans: Spans
    ) -> None:
        self._events, self._shared, self._share, self._spans = events, shared, share, spans
        self._byte, self._air, self._delay = speeds
        self._queue = deque[tuple[float, Callback, float]]()
        self._free_at = 0.0

    def carry(self, size: float, arrived: Callback, trips: float = 1) -> None:
        self._queue.append((size, arrived, trips))
        if len(self._queue) == 1:
            self._start()

    def _start(self) -> None:
        if not self._air:
            self._free_at = max(self._free_at, self._events.now)
            self._left()
        elif self._free_at > self._events.now:
            self._events.at(self._free_at, self._start)
        else:
            self._free_at = self._events.now
            self._shared.use(self._queue[0][0] * self._air, self._share, self._left)

    def _left(self) -> None:
        (size, arrived, trips), start = self._queue.popleft(), self._free_at
        self._free_at = end = max(self._events.now, start + size * self._byte)
        self._spans.append((start, end))
        self._events.at(end + trips * self._delay, arrived)
        if self._queue:
            self._start()


class _Turn:
    """A client that follows its script, and its requests at the server."""

    def __init__(self, world: _World, lane: "_Lane", script: Script) -> None:
        self._events, self._lane, self._script = world.events, lane, script
        device, share = world.devices[script.client], lane.track.bandwidth_share
        self.row = row = Row(f"client {script.client}", lane.row.lane)
        up = (device.byte_up, device.air_up, device.delay)
        down = (device.byte_down, device.air_down, device.delay)
        self._up = _Pipe(world.events, world.up, share, up, row.send)
        self._down = _Pipe(world.events, world.down, share, down, row.receive)
        self._flop, self._actions = device.flop, iter(script.actions)
        self._sent = deque[Action | None]()  # Until they are served. None ends the turn.
        self._arrived = self._unanswered = self._replies = 0
        self._is_waiting = False

    def begin(self) -> None:
        self._down.carry(self._script.weights_down, self._act)

    def answer(self) -> None:
        """Send the reply to the request that has been served."""
        request = self._sent.popleft()
        self._down.carry(request.down if request else 0, self._receive, self._script.trips)
        self._arrived -= 1
        if self._arrived:
            self._lane.serve(self, self._sent[0])

    def _act(self) -> None:
        for action in self._actions:
            if action.act < _FIRST_REQUEST:
                now = self._events.now
                self.row.compute.append((now, end := now + action.flops * self._flop))
                self._events.at(end, self._act)
                return
            if action.act != _WAIT:
                self._unanswered += 1
                self._send(action, action.up)
            elif self._replies:
                self._replies -= 1
            elif self._unanswered:
                self._is_waiting = True
                return
        self._send(None, self._script.weights_up)

    def _send(self, request: Action | None, size: float) -> None:
        self._sent.append(request)
        self._up.carry(size, self._arrive, self._script.trips if request else 1)

    def _arrive(self) -> None:
        self._arrived += 1
        if self._arrived == 1:
            self._lane.serve(self, self._sent[0])

    def _receive(self) -> None:
        self._unanswered -= 1
        if self._is_waiting:
            self._is_waiting = False
            self._act()
        else:
            self._replies += 1


class _Lane:
    """Clients that follow each other turn by turn."""

    def __init__(self, world: _World, track: Track, index: int) -> None:
        self._world, self.track = world, track
        self.row, self.end = Row("server", index), 0.0
        self.turns = [_Turn(world, self, script) for script in track.scripts]
        self._queue = deque(self.turns)
        self._asked: dict[_Turn, Action | None] = {}

    def start(self) -> None:
        for turn in self.turns[: 1 if self.track.order == "turn" else None]:
            turn.begin()

    def serve(self, turn: _Turn, request: Action | None) -> None:
        """Take up a turn's next request, or its end."""
        if request:
            self._compute(request.flops, turn.answer)
            return
        self._leave(turn)
        if self._queue:
            self._queue[0].begin()

    def _leave(self, turn: _Turn) -> None:
        self._queue.remove(turn)
        self.end = self._world.events.now

    def _compute(self, flops: float, then: Callback) -> None:
        events = self._world.events
        start = events.now

        def done() -> None:
            self.row.compute.append((start, events.now))
            then()

        self._world.server.use(flops * self._world.server_flop, self.track.compute_share, done)


class _LaneByBatch(_Lane):
    """The body goes to the next client whenever it has taken a step."""

    def serve(self, turn: _Turn, request: Action | None) -> None:
        self._asked[turn] = request
        while self._queue and (due := self._queue[0]) in self._asked:
            request = self._asked.pop(due)
            if request is None:
                self._leave(due)
            elif request.steps:
                self._asked[due] = request._replace(steps=0)
                self._queue.rotate(-1)
            else:
                self._compute(request.flops, due.answer)


class _LaneInStep(_Lane):
    """The server answers once every site that is left has asked."""

    def serve(self, turn: _Turn, request: Action | None) -> None:
        if request:
            self._asked[turn] = request
        else:
            self._leave(turn)
        if self._asked and len(self._asked) == len(self._queue):
            asked, self._asked = self._asked, {}

            def answer() -> None:
                for site in asked:
                    site.answer()

            self._compute(sum(request.flops for request in asked.values() if request), answer)
