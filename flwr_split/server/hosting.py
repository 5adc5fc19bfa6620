"""Serves turns over the network link, with the bodies on the server."""

import threading
import time
from collections.abc import Callable

from flwr.app import ArrayRecord

from flwr_split.body import Body, OptimizerFactory, Session
from flwr_split.cut import Program
from flwr_split.errors import LinkError
from flwr_split.hardware import device_for, using_threads
from flwr_split.link import Frame, Message, decode, encode
from flwr_split.server.lanes import LaneState, Turn


class Host:
    """What the turns of one round share. `changed` guards the lanes."""

    def __init__(
        self,
        program: Program,
        factory: OptimizerFactory | None,
        threads: int,
        training: bool,
        changed: threading.Condition,
    ) -> None:
        self.program = program
        self.factory = factory
        self.threads = threads
        self.training = training
        self.changed = changed
        self._shared: dict[LaneState, Body] = {}

    def body_for(self, lane: LaneState) -> Body:
        """Return a fresh copy of the lane's body, or the one its clients use together."""
        body = self._shared.get(lane)
        if body is None:
            body = Body(self.program, lane.body.to_torch_state_dict(), device_for(lane.index))
        if lane.by_batch:
            self._shared[lane] = body
        return body


class HostedTurn:
    """The endpoint of one turn: makes the client wait for its place, then serves the body."""

    def __init__(self, host: Host, turn: Turn, seed: int) -> None:
        self._host = host
        self._turn = turn
        self._lane = turn.lane
        self._seed = seed
        self._session: Session | None = None

    def serve(self, request: Frame) -> Frame:
        """Answer one request."""
        message = decode(request)
        steps: dict[str, Callable[[Message], Message]] = {
            "arrive": self._arrive,
            "begin": self._begin,
            "end": self._end,
        }
        if step := steps.get(message["op"]):
            return encode(step(message))
        self._wait_until_due()
        session = self._session
        if session is None:
            body = self._host.body_for(self._lane)
            session = Session(body, self._seed, self._turn.meter, self._host.factory, self._yield)
            self._session = session
        with using_threads(self._host.threads):
            return session.serve(request)

    def close(self) -> None:
        """Drop the turn, unless it has ended, and free its body."""
        with self._host.changed:
            self._lane.drop(self._turn, "The client left before its turn had ended.")
            self._host.changed.notify_all()
        if self._session:
            self._session.close()
        self._session = None

    def _arrive(self, _: Message) -> Message:
        self._turn.arrived_at = time.monotonic()
        return {}

    def _begin(self, _: Message) -> Message:
        if not self._lane.by_batch:
            self._wait_until_due()
        return {"weights": self._lane.head.to_torch_state_dict()}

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
        if self._lane.by_batch:
            with self._host.changed:
                if not self._turn.over:
                    self._lane.queue.rotate(-1)
                self._host.changed.notify_all()
            self._wait_until_due()

    def _wait_until_due(self) -> None:
        turn = self._turn
        with self._host.changed:
            self._host.changed.wait_for(lambda: turn.over or self._lane.queue[0] is turn)
        if turn.over:
            raise LinkError(f"The server has ended this turn. {turn.failure or ''}")
