"""What the two ends of a link expect of each other, and the link within one process."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Protocol

from flwr_split.errors import SplitError
from flwr_split.link.frames import Frame, Message, decode, encode
from flwr_split.link.meter import Meter

MAX_UNANSWERED = 16


class Endpoint(Protocol):
    """The server's end of one client's turn."""

    def serve(self, request: Frame) -> Frame:
        """Answer one request."""

    def close(self) -> None:
        """Note that no more requests will come."""


class Link(ABC):
    """The client's end. Replies come in the order of their requests."""

    _unanswered = 0

    def request(self, message: Message) -> Message:
        """Send a message and return the reply."""
        self.post(message)
        while self._unanswered > 1:
            self._next_reply()
        return self._next_reply()

    def post(self, message: Message) -> None:
        """Send a message without waiting. If it fails, a later call raises."""
        if self._unanswered >= MAX_UNANSWERED:
            self._next_reply()
        self._send(encode(message))
        self._unanswered += 1

    @abstractmethod
    def close(self) -> None:
        """Hang up."""

    @abstractmethod
    def _send(self, frame: Frame) -> None: ...

    @abstractmethod
    def _receive(self) -> Frame: ...

    def _next_reply(self) -> Message:
        self._unanswered -= 1
        reply = decode(self._receive())
        if "error" in reply:
            raise SplitError(reply["error"])
        return reply


class LocalLink(Link):
    """A link to a function in this process. Frames are made and metered, but copy nothing."""

    def __init__(self, answer: Callable[[Message], Message], meter: Meter) -> None:
        self._answer = answer
        self._meter = meter
        self._replies: deque[Frame] = deque()

    def close(self) -> None:
        """Hang up."""
        self._replies.clear()

    def _send(self, frame: Frame) -> None:
        self._replies.append(encode(self._answer(decode(frame))))
        self._meter.count(frame, self._replies[-1])

    def _receive(self) -> Frame:
        return self._replies.popleft()
