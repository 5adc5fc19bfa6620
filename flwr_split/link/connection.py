"""A TLS connection that one thread may read while another writes."""

import socket
import ssl
import threading
from contextlib import suppress

_READ_BYTES = 1 << 18


class Connection:
    """TLS on a connected socket, whose timeout limits the wait for the peer's next bytes.

    Every failure is an OSError. Only a client gives the `host`.
    """

    def __init__(
        self, sock: socket.socket, context: ssl.SSLContext, host: str | None = None
    ) -> None:
        self.socket = sock
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, host is None, host)
        self._using_tls = threading.Lock()

    def shake_hands(self) -> None:
        """Set up TLS."""
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            try:
                self._tls.do_handshake()
                return self.write()
            except ssl.SSLWantReadError:
                self.write()
                self._fetch()

    def write(self, *parts: bytes | memoryview) -> None:
        """Send the parts, however long that takes."""
        with self._using_tls:
            for part in filter(None, parts):
                self._tls.write(part)
            data = memoryview(self._outgoing.read())
        while data:
            with suppress(TimeoutError):  # The reader decides whether the peer is gone.
                data = data[self.socket.send(data) :]

    def read(self, size: int) -> bytearray:
        """Return exactly `size` bytes."""
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            rest = rest[self.read_some(rest) :]
        return data

    def read_some(self, into: memoryview) -> int:
        """Wait for bytes, put those that have come into a buffer, and return their number."""
        count, size = 0, len(into)
        while True:
            with self._using_tls, suppress(ssl.SSLWantReadError):
                while count < size and (self._incoming.pending or self._tls.pending()):
                    more: int = self._tls.read(size - count, into[count:])  # type: ignore[assignment]
                    if not more:
                        raise ConnectionError("the connection was closed")
                    count += more
            if count:
                return count
            self._fetch()

    def cut(self) -> None:
        """Make all reading and writing fail, from any thread."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Free the socket."""
        self.cut()  # Forked data loaders hold copies of it.
        self.socket.close()

    def _fetch(self) -> None:
        if not (data := self.socket.recv(_READ_BYTES)):
            raise ConnectionError("the connection was closed")
        with self._using_tls:
            self._incoming.write(data)
