"""Serves turns over the network link, with the bodies on the server."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from flwr.app import ArrayRecord

from flwr_split.body import Body, Session, session_for
from flwr_split.errors import LinkError
from flwr_split.hardware import server_device, using_threads
from flwr_split.link import Frame, Message, Packer, decode, encode
from flwr_split.messages import SEALED_BODY
from flwr_split.privacy.encrypted_linear import EncryptedWeights
from flwr_split.server.frozen import FrozenPart
from flwr_split.server.joining import joiner_for, stands_alone
from flwr_split.server.lanes import LaneState, Turn
from flwr_split.server.meeting import Meeting
from flwr_split.server.setup import Setup


@dataclass
class Host:
    """What the turns of one round share. `changed` guards the lanes."""

    setup: Setup
    frozen: FrozenPart
    threads: int
    training: bool
    changed: threading.Condition
    _bodies: dict[LaneState, Body] = field(default_factory=dict)
    _meetings: dict[LaneState, Meeting] = field(default_factory=dict)

    def endpoint(self, turn: Turn, seed: int, codec: str) -> "HostedTurn":
        """Return the server's end of a turn."""
        lane, packer = turn.lane, Packer(codec, bool(self.setup.program.tail), seed)
        if lane.order != "step":
            kind = _SealedTurn if self.setup.terms.seals_body else HostedTurn
            return kind(self, turn, packer, seed)
        if lane not in self._meetings:
            joiner = joiner_for(self.session_for(lane, seed))
            shapes = [tuple(array.shape) for array in lane.head.values()]
            self._meetings[lane] = Meeting(joiner, shapes, lane.drop)
        return _TurnInStep(self, turn, packer, self._meetings[lane])

    def session_for(
        self, lane: LaneState, seed: int, after_step: Callable[[], None] = lambda: None
    ) -> Session:
        """Return a session on a fresh copy of the lane's body, or on the one its clients share."""
        body = self._bodies.get(lane)
        if body is None:
            device = server_device(lane.index)
            state = self.frozen.body_on(device) | lane.body.to_torch_state_dict()
            body = Body(self.setup.program, state, device)
        if lane.order != "turn":
            body.is_shared, self._bodies[lane] = True, body
        kind = session_for(self.setup.terms.dp if self.training else None)
        return kind(body, seed, self.setup.optimizer, after_step)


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
        self._turn.is_served = True
        try:
            return self._serve(request)
        finally:
            self.heard()
            self._turn.is_served = False

    def heard(self) -> None:
        """Note that the client is still there."""
        self._turn.heard_at = time.monotonic()

    def lost(self) -> None:
        """Drop the turn, unless it has ended."""
        with self._host.changed:
            if not self._turn.over:
                self._turn.hung_up = True
                self._lane.drop(self._turn, "The client left, or its connection was lost.")
            self._host.changed.notify_all()

    def close(self) -> None:
        """Drop the turn, unless it has ended, and free its body."""
        self.lost()
        with self._host.changed:
            if self._session and (self._lane.order != "step" or not self._lane.queue):
                self._session.close()
        self._session = None
        if self._threads:
            self._threads.close()

    def _serve(self, request: Frame) -> Frame:
        message = decode(request)
        steps: dict[str, Callable[[Message], Message]] = {
            "arrive": self._arrive,
            "frozen": self._host.frozen.piece,
            "spent": self._spent,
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

    def _answer(self, request: Message) -> Message:
        if self._session is None:
            self._session = self._host.session_for(self._lane, self._seed, self._yield)
        return self._session.answer(request)

    def _arrive(self, _: Message) -> Message:
        self._turn.arrived_at = time.monotonic()
        return {}

    def _spent(self, request: Message) -> Message:
        self._turn.epsilon = float(request["epsilon"])
        return {}

    def _begin(self, _: Message) -> Message:
        if self._lane.order == "turn":
            self._wait_until_due()
        return {"weights": self._lane.head_for(self._turn).to_torch_state_dict()}

    def _end(self, request: Message) -> Message:
        self._wait_until_due()
        head = body = None
        if self._host.training and request["weights"] is not None:
            head, body = ArrayRecord(request["weights"]), self._trained_body()
        with self._host.changed:
            self._lane.commit(self._turn, request["weight"], head, body)
            self._host.changed.notify_all()
        return {"error": self._turn.failure} if self._turn.failure else {}

    def _trained_body(self) -> ArrayRecord | None:
        return ArrayRecord(self._session.body.state()) if self._session else None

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


class _SealedTurn(HostedTurn):
    """Serves an encrypted body. The run's first turn encrypts its initial weights."""

    _weights: EncryptedWeights | None = None

    def _answer(self, request: Message) -> Message:
        if self._weights and request["op"] != "sealed-start":
            return self._weights.answer(request)
        state = self._lane.body.to_torch_state_dict()
        shape = self._host.setup.program.linear_shape()
        self._weights = EncryptedWeights(*shape, state.pop(SEALED_BODY, None))
        return {"weights": state}

    def _trained_body(self) -> ArrayRecord | None:
        return ArrayRecord({SEALED_BODY: self._weights.state()}) if self._weights else None


class _TurnInStep(HostedTurn):
    """Answers a request once every site that is still in the lane has made its own."""

    def __init__(self, host: Host, turn: Turn, packer: Packer, meeting: Meeting) -> None:
        super().__init__(host, turn, packer)
        self._meeting = meeting

    def _answer(self, request: Message) -> Message:
        meeting, turn, sites = self._meeting, self._turn, self._lane.queue
        self._session = meeting.joiner.session
        with self._host.changed:
            if stands_alone(request):
                return meeting.joiner.answer_alone(turn, request)
            meeting.requests[turn] = request
            self._wait_for(
                lambda: turn in meeting.replies or all(site in meeting.requests for site in sites)
            )
            if turn not in meeting.replies:
                meeting.answer(list(sites))
                self._host.changed.notify_all()
            return meeting.replies.pop(turn, {"error": turn.failure})
