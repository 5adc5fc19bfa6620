"""Carries a turn's frames both ways, each once and in order, over one connection after another.

Both ends number the bytes of their frames, and keep a frame until the other end has confirmed
it. On a new connection, each goes on from the first byte that the other lacks.
"""

import queue
import struct
import threading
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from flwr_split.errors import LinkError, one_line
from flwr_split.link.base import MAX_UNANSWERED
from flwr_split.link.connection import Connection
from flwr_split.link.frames import MAX_FRAME_BYTES, check_size

BEAT_SECONDS = 1.0
"""An end that has nothing to send says this often what it has received."""
SILENCE_SECONDS = 10.0
"""A connection on which nothing arrives for this long is broken."""
LINGER_SECONDS = 3.0
"""An end that is leaving waits this long for a peer that takes nothing."""
MAX_LINGER_SECONDS = 30.0

RECORD = struct.Struct("<?QQ")
"""Whether it is a farewell; the bytes received; the length of the rest of a frame, or of the
farewell's text. Up to `_PIECE_BYTES` of that follow."""

_PIECE_BYTES = 1 << 18
_FAREWELL_BYTES = 512


class Channel:
    """One end of a turn. `heard` is called as frames' bytes move, and `lost` when it ends."""

    def __init__(
        self, heard: Callable[[], None] = lambda: None, lost: Callable[[], None] = lambda: None
    ) -> None:
        self.reason: str | None = None  # Why the turn has ended.
        self.is_shut = False  # Whether all that could be said has been.
        self._heard, self._lost = heard, lost
        lock = threading.RLock()
        self._changed, self._has_room = threading.Condition(lock), threading.Condition(lock)
        self._carrying = threading.Lock()
        self._connection: Connection | None = None
        self._connections = 0  # One may come and go before `wait` wakes.

        self._unconfirmed: deque[memoryview] = deque()
        self._start = self._size = 0  # The numbers of their first byte, and of the next one.
        self._confirmed = 0
        self._next: int | None = None  # What to send on this connection, once the peer has said.
        self._farewell: str | None = None
        self._flush = True  # Whether queued frames go before it.

        self._inbox: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()
        self._inbox_bytes = self._received = 0
        self._lead = 0  # Frames received, less frames confirmed.
        self._frame = self._missing = memoryview(b"")

    def send(self, frame: bytes) -> None:
        """Queue a frame."""
        with self._changed:
            if not self.is_shut:
                self._unconfirmed.append(memoryview(frame))
                self._size += len(frame)
                self._changed.notify_all()

    def receive(self) -> memoryview | None:
        """Wait for the next frame. Once the turn has ended and none is left, return None."""
        frame = self._inbox.get()
        if frame is None:
            self._inbox.put(None)
            return None
        with self._changed:
            self._inbox_bytes -= len(frame)
            self._has_room.notify()
        return frame

    def end(self, reason: str) -> None:
        """Take no more frames. The first reason counts."""
        with self._changed:
            if self.reason is not None:
                return
            self.reason = reason
            self._changed.notify_all()
        try:
            self._lost()
        finally:
            self._inbox.put(None)

    def leave(self, farewell: str, flush: bool = False) -> None:
        """Say farewell, after the queued frames if they are to be flushed, and shut."""
        deadline, confirmed = time.monotonic() + MAX_LINGER_SECONDS, -1
        with self._changed:
            self._say(farewell, flush)
            while confirmed < self._confirmed and time.monotonic() < deadline:
                confirmed = self._confirmed
                self._changed.wait_for(lambda: self.is_shut, LINGER_SECONDS)
        self.shut(farewell)

    def shut(self, reason: str) -> None:
        """End the turn without a word to the peer, and drop what is unsent."""
        with self._changed:
            self.is_shut = True
            self._unconfirmed.clear()
            self._use(None)
        self.end(reason)

    def wait(self, seconds: float) -> bool:
        """Wait for a connection, or until none is needed, and return whether either came."""
        with self._changed:
            before = self._connections
            return self._changed.wait_for(
                lambda: self.is_shut or bool(self._connection) or self._connections > before,
                seconds,
            )

    def carry(self, connection: Connection) -> None:
        """Use a connection until it breaks, another one replaces it, or the turn is over."""
        connection.socket.settimeout(SILENCE_SECONDS)
        with self._changed:
            if self.is_shut:
                return
            self._use(connection)
            self._connections += 1
        with self._carrying:
            if self._connection is not connection:
                return
            self._next = None
            writer = start_thread(self._write, connection)
            try:
                text = self._read(connection)
            except OSError:
                text = None
            except Exception as error:
                text = one_line(error)
            if text is not None:
                self._say(text, flush=False)  # Tells the peer why, or that its farewell has come.
                self.end(text)
                writer.join(BEAT_SECONDS)
                self.shut(text)
            with self._changed:
                if self._connection is connection:
                    self._use(None)
            writer.join()

    def _use(self, connection: Connection | None) -> None:
        if self._connection:
            self._connection.cut()
        self._connection = connection
        self._changed.notify_all()

    def _say(self, farewell: str, flush: bool) -> None:
        with self._changed:
            self._farewell, self._flush = self._farewell or farewell, self._flush and flush
            self._changed.notify_all()

    def _write(self, connection: Connection) -> None:
        def farewell() -> str | None:
            return None if self._flush and self._next != self._size else self._farewell

        def has_news() -> bool:
            has_data = self._next is not None and self._next < self._size
            return has_data or bool(farewell()) or self._connection is not connection

        is_farewell, rest = False, memoryview(b"")
        try:
            while True:
                head = RECORD.pack(is_farewell, self._received, len(rest))
                connection.write(head, rest[:_PIECE_BYTES])
                if is_farewell:
                    return
                rest = memoryview(b"")
                with self._changed:
                    self._changed.wait_for(has_news, BEAT_SECONDS)
                    if self._connection is not connection:
                        return
                    if text := farewell():
                        is_farewell, rest = True, memoryview(text.encode()[:_FAREWELL_BYTES])
                    else:
                        rest = self._take_piece()
        except OSError:
            connection.cut()

    def _take_piece(self) -> memoryview:
        """Return the unsent rest of a frame, and count its first piece as sent."""
        if self._next is not None:
            skip = self._next - self._start
            for frame in self._unconfirmed:
                if skip < len(frame):
                    self._next += min(len(frame) - skip, _PIECE_BYTES)
                    return frame[skip:]
                skip -= len(frame)
        return memoryview(b"")

    def _read(self, connection: Connection) -> str:
        """Take records until the peer says farewell, and return its words."""
        while True:
            is_farewell, confirmed, rest = RECORD.unpack(connection.read(RECORD.size))
            if is_farewell:
                text = connection.read(min(rest, _FAREWELL_BYTES)).decode(errors="replace")
                return text or "The peer has ended this turn."
            self._confirm(confirmed)
            if rest:
                self._read_piece(connection, rest)

    def _confirm(self, confirmed: int) -> None:
        with self._changed:
            sent = self._size if self._next is None else self._next
            if not self._confirmed <= confirmed <= sent:
                raise LinkError("The link is out of step: it confirms what was not sent.")
            has_moved, self._confirmed = confirmed > self._confirmed, confirmed
            while self._unconfirmed and self._start + len(self._unconfirmed[0]) <= confirmed:
                self._start += len(self._unconfirmed.popleft())
                self._lead -= 1
            if self._next is None:
                self._next = confirmed
                self._changed.notify_all()
        if has_moved:
            self._heard()

    def _read_piece(self, connection: Connection, rest: int) -> None:
        if not self._missing:
            self._make_room(connection, rest)
        if rest != len(self._missing):
            raise LinkError("A frame is malformed: its pieces do not add up.")
        left = min(rest, _PIECE_BYTES)
        while left:
            count = connection.read_some(self._missing[:left])
            self._missing, left = self._missing[count:], left - count
            self._received += count
            self._heard()
        if not self._missing:
            with self._changed:
                self._lead += 1
                self._inbox_bytes += len(self._frame)
                if self.reason is None:
                    self._inbox.put(self._frame)
            self._frame = self._missing = memoryview(b"")

    def _make_room(self, connection: Connection, size: int) -> None:
        """Allocate a frame, once those that wait leave room for it."""
        check_size(size)
        if self._lead >= MAX_UNANSWERED:
            raise LinkError(
                f"More than {MAX_UNANSWERED} requests are unanswered: wait for replies."
            )
        with self._has_room:
            while self._inbox_bytes + size > MAX_FRAME_BYTES and self.reason is None:
                if self._connection is not connection:
                    raise ConnectionError
                self._has_room.wait(BEAT_SECONDS)
        self._frame = self._missing = np.empty(size, np.uint8).data


def start_thread(target: Callable[..., object], *arguments: object) -> threading.Thread:
    """Start a thread that does not keep the process alive."""
    thread = threading.Thread(target=target, args=arguments, name="flwr-split-link", daemon=True)
    thread.start()
    return thread
