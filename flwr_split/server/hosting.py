"""Serves turns over the network link, with the bodies on the server."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from flwr.app import ArrayRecord

from flwr_split.body import Body, OptimizerFactory, Session
from flwr_split.cut import Program
from flwr_split.errors import LinkError, one_line
from flwr_split.hardware import server_device, using_threads
from flwr_split.link import Frame, Message, Packer, decode, encode
from flwr_split.server.frozen import FrozenPart
from flwr_split.server.joining import Joiner, joiner_for, stands_alone
from flwr_split.server.lanes import LaneState, Turn


@dataclass
class Host:
    """What the turns of one round share. `changed` guards the lanes."""

    program: Program
    frozen: FrozenPart
    factory: OptimizerFactory | None
    threads: int
    training: bool
    changed: threading.Condition
    _bodies: dict[LaneState, Body] = field(default_factory=dict)
    _steps: dict[LaneState, "_Step"] = field(default_factory=dict)

    def endpoint(self, turn: Turn, seed: int, codec: str) -> "HostedTurn":
        """Return the server's end of a turn."""
        lane, packer = turn.lane, Packer(codec, bool(self.program.tail), seed)
        if lane.order != "step":
            return HostedTurn(self, turn, packer, seed)
        if lane not in self._steps:
            session = Session(self.body_for(lane), seed, self.factory)
            self._steps[lane] = _Step(joiner_for(session))
        return _TurnInStep(self, turn, packer, self._steps[lane])

    def body_for(self, lane: LaneState) -> Body:
        """Return a fresh copy of the lane's body, or the one its clients use together."""
        body = self._bodies.get(lane)
        if body is None:
            device = server_device(lane.index)
            state = self.frozen.body_on(device) | lane.body.to_torch_state_dict()
            body = Body(self.program, state, device)
        if lane.order != "turn":
            self._bodies[lane] = body
        return body


class HostedTurn:
    """The endpoint of one turn: makes the client wait for its place, then serves the body."""

    def __init__(self, host: Host, turn: Turn, packer: Packer, seed: int = 0) -> None:
        self._packer = packer
        self._host = host
        self._turn = turn
        self._lane = turn.lane
        self._seed = seed
        self._threads: ExitStack | None = None
        self._session: Session | None = None

    def serve(self, request: Frame) -> Frame:
        """Answer one request."""
        message = decode(request)
        steps: dict[str, Callable[[Message], Message]] = {
            "arrive": self._arrive,
            "frozen": self._host.frozen.piece,
            "begin": self._begin,
            "end": self._end,
        }
        if step := steps.get(message["op"]):
            return encode(step(message))
        self._wait_until_due()
        if self._threads is None:  # Setting them empties the cache of compiled kernels.
            self._threads = ExitStack()
            self._threads.enter_context(using_threads(self._host.threads))
        reply = encode(self._packer.answer(self._answer, message))
        self._turn.meter.count(request, reply)
        return reply

    def close(self) -> None:
        """Drop the turn, unless it has ended, and free its body."""
        with self._host.changed:
            self._lane.drop(self._turn, "The client left before its turn had ended.")
            self._host.changed.notify_all()
            if self._session and (self._lane.order != "step" or not self._lane.queue):
                self._session.close()
        self._session = None
        if self._threads:
            self._threads.close()

    def _answer(self, request: Message) -> Message:
        if self._session is None:
            body = self._host.body_for(self._lane)
            self._session = Session(body, self._seed, self._host.factory, self._yield)
        return self._session.answer(request)

    def _arrive(self, _: Message) -> Message:
        self._turn.arrived_at = time.monotonic()
        return {}

    def _begin(self, _: Message) -> Message:
        if self._lane.order == "turn":
            self._wait_until_due()
        return {"weights": self._lane.head_for(self._turn).to_torch_state_dict()}

    def _end(self, request: Message) -> Message:
        self._wait_until_due()
        head = body = None
        if self._host.training and request["weights"] is not None:
            head = ArrayRecord(request["weights"])
            body = ArrayRecord(self._session.body.state()) if self._session else None
        with self._host.changed:
            self._lane.commit(self._turn, float(request["weight"]), head, body)
            self._host.changed.notify_all()
        return {}

    def _yield(self) -> None:
        if self._lane.order == "batch":
            with self._host.changed:
                if not self._turn.over:
                    self._lane.queue.rotate(-1)
                self._host.changed.notify_all()
            self._wait_until_due()

    def _wait_until_due(self) -> None:
        self._wait_for(lambda: self._lane.order == "step" or self._lane.queue[0] is self._turn)

    def _wait_for(self, ready: Callable[[], bool]) -> None:
        turn = self._turn
        with self._host.changed:
            self._host.changed.wait_for(lambda: turn.over or ready())
        if turn.over:
            raise LinkError(f"The server has ended this turn. {turn.failure or ''}")


@dataclass
class _Step:
    """Where the sites of a lane meet."""

    joiner: Joiner
    requests: dict[Turn, Message] = field(default_factory=dict)
    replies: dict[Turn, Message] = field(default_factory=dict)


class _TurnInStep(HostedTurn):
    """Answers a request once every site that is still in the lane has made its own."""

    def __init__(self, host: Host, turn: Turn, packer: Packer, step: _Step) -> None:
        super().__init__(host, turn, packer)
        self._step = step

    def _answer(self, request: Message) -> Message:
        step, turn, sites = self._step, self._turn, self._lane.queue
        self._session = step.joiner.session
        with self._host.changed:
            if stands_alone(request):
                return step.joiner.answer({turn: request})[turn]
            step.requests[turn] = request
            self._wait_for(lambda: turn in step.replies or all(s in step.requests for s in sites))
            if turn not in step.replies:
                requests, step.requests = {site: step.requests[site] for site in sites}, {}
                try:
                    step.replies |= step.joiner.answer(requests)
                except Exception as error:
                    step.replies |= {site: {"error": one_line(error)} for site in requests}
                self._host.changed.notify_all()
            return step.replies.pop(turn)
