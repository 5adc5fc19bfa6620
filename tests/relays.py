"""A TCP forwarder and an HTTP CONNECT proxy on loopback, which can break what they carry."""

import base64
import math
import socket
import threading
import time
from contextlib import suppress

from flwr_split.link.network import is_loopback, parse_address

_PIECE = 1 << 14


class Relay:
    """Forwards `address` to `target`, which may be set later. Use it in a `with` block.

    `rate` limits each direction of a connection, in bytes a second. While `refusing`, new
    connections are closed at once. `connections` counts those that were forwarded, and `carried`
    the bytes "up" and "down".
    """

    def __init__(self, target=None, rate=math.inf):
        self.target, self.rate, self.refusing = target, rate, False
        self.connections, self.carried = 0, {"up": 0, "down": 0}
        self._cut_at = {"up": math.inf, "down": math.inf}
        self._sockets, self._frozen, self._threads = set(), {}, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(0.1)
        self._closed = threading.Event()
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed.set()
        _shut(self._listener)
        self._acceptor.join()
        self._listener.close()
        self.cut()
        for thread in self._threads:
            thread.join()

    def cut(self):
        """Break the present connections, so that both ends notice."""
        for sock in list(self._sockets):
            _shut(sock)
        while self._frozen:
            self._frozen.popitem()[1].set()

    def cut_after(self, count, direction="up"):
        """Cut once, when so many more bytes have gone in a direction."""
        self._cut_at[direction] = self.carried[direction] + count

    def freeze(self):
        """Silently carry nothing more on the present connections, not even their closing."""
        for sock in list(self._sockets):
            self._frozen.setdefault(sock, threading.Event())

    def _accept(self):
        while not self._closed.is_set():
            with suppress(OSError):
                near = self._listener.accept()[0]
                self._sockets.add(near)
                self._threads.append(threading.Thread(target=self._join, args=[near], daemon=True))
                self._threads[-1].start()

    def _join(self, near):
        with near, suppress(OSError):
            if not self.refusing and (far := self._reach(near)):
                with far:
                    self.connections += 1
                    self._sockets.add(far)
                    back = threading.Thread(target=self._carry, args=(far, near, "down"))
                    back.start()
                    self._carry(near, far, "up")
                    back.join()
                self._sockets.discard(far)
        self._sockets.discard(near)

    def _reach(self, near):
        return socket.create_connection(parse_address(self.target))

    def _carry(self, source, sink, direction):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(_PIECE):
                self._wait_if_frozen(source)
                data = data[: min(len(data), self._cut_at[direction] - self.carried[direction])]
                self.carried[direction] += len(data)
                time.sleep(len(data) / self.rate)
                sink.sendall(data)
                if self.carried[direction] >= self._cut_at[direction]:
                    self._cut_at[direction] = math.inf
                    self.cut()
        self._wait_if_frozen(source)
        _shut(source)
        _shut(sink)

    def _wait_if_frozen(self, sock):
        if thawed := self._frozen.get(sock):
            thawed.wait()


class Proxy(Relay):
    """A CONNECT proxy at `url`, which wants `login` ("user:password") if there is one.

    It leads to `target` if that is given, and otherwise to loopback addresses only. `asked`
    lists the addresses that clients asked for.
    """

    def __init__(self, target=None, login=None):
        self._login, self.asked = login, []
        super().__init__(target)
        self.url = f"http://{f'{login}@' if login else ''}{self.address}"

    def _reach(self, near):
        with near.makefile("rb", buffering=0) as lines:
            request = b"".join(iter(lambda: lines.readline().replace(b"\r\n", b" ").lstrip(), b""))
        if not request:
            return None
        self.asked.append(request.split()[1].decode())
        target = self.target or self.asked[-1]
        if self._login and b"Basic " + base64.b64encode(self._login.encode()) not in request:
            near.sendall(b"HTTP/1.1 407 " + request + b"\r\n\r\n")
        elif not is_loopback(target):
            near.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        else:
            far = socket.create_connection(parse_address(target))
            near.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            return far
        return None


def _shut(sock):
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
