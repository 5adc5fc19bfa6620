"""What the two ends of a link expect of each other, and the link within one process."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection
from typing import Protocol

from flwr_split.errors import SplitError
from flwr_split.link.frames import Frame, Message, decode, encode
from flwr_split.link.meter import Meter
from flwr_split.link.packing import Packer

MAX_UNANSWERED = 64


class Endpoint(Protocol):
    """The server's end of one client's turn."""

    def serve(self, request: Frame) -> Frame:
        """Answer one request."""

    def heard(self) -> None:
        """Note, in any thread, that bytes have moved."""

    def lost(self) -> None:
        """Note, in any thread, that the turn is given up, though `serve` may be waiting."""

    def close(self) -> None:
        """Note that no more requests will come."""


class Observer(Protocol):
    """Is told when a client sends, and when it waits."""

    def posted(self, number: int, request: Frame, wanted: bool) -> None:
        """Note a request that has been sent."""

    def received(self, number: int, reply: Frame) -> None:
        """Note a reply that has been waited for."""


class Link(ABC):
    """The client's end. Replies come in the order of their requests."""

    def __init__(self) -> None:
        self.packer = Packer()
        self.before_sending: Callable[[Frame], None] = lambda _: None
        self.observer: Observer | None = None
        self._sent = self._received = 0
        self._wanted: dict[int, Message | None] = {}

    def request(self, message: Message) -> Message:
        """Send a message and return the reply."""
        return self.reply(self.post(message))

    def post(self, message: Message, exact: Collection[int] = (), wanted: bool = True) -> int:
        """Send a message without waiting, and return its number.

        `exact` has the positions of activations that bypass the codec. If a message whose reply
        is not `wanted` fails, a later call raises.
        """
        if self._sent - self._received >= MAX_UNANSWERED:
            self._next_reply()
        frame = encode(self.packer.request(message, exact))
        self.before_sending(frame)
        self._send(frame)
        self._sent += 1
        if self.observer:
            self.observer.posted(self._sent, frame, wanted)
        if wanted:
            self._wanted[self._sent] = None
        return self._sent

    def reply(self, number: int) -> Message:
        """Wait for the reply to a message."""
        while (reply := self._wanted[number]) is None:
            self._next_reply()
        del self._wanted[number]
        return self.packer.unpack(_checked(reply))

    @abstractmethod
    def close(self) -> None:
        """Hang up."""

    @abstractmethod
    def _send(self, frame: Frame) -> None: ...

    @abstractmethod
    def _receive(self) -> Frame: ...

    def _next_reply(self) -> None:
        reply = decode(frame := self._receive())
        self._received += 1
        if self.observer:
            self.observer.received(self._received, frame)
        if self._received in self._wanted:
            self._wanted[self._received] = reply
        else:
            _checked(reply)


def _checked(reply: Message) -> Message:
    if "error" in reply:
        raise SplitError(reply["error"])
    return reply


class LocalLink(Link):
    """A link to a function in this process. Frames are made and metered, but copy nothing."""

    def __init__(self, answer: Callable[[Message], Message], meter: Meter) -> None:
        super().__init__()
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
