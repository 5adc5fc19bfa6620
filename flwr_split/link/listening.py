"""The server's end of the network link."""

import hmac
import logging
import math
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field

from flwr_split.errors import ConfigError, one_line
from flwr_split.link.base import Endpoint
from flwr_split.link.channel import LINGER_SECONDS, Channel, start_thread
from flwr_split.link.connection import Connection
from flwr_split.link.frames import Frame, encode
from flwr_split.link.network import (
    DEFAULT_ADDRESS,
    GREETING,
    VERDICT,
    VERSION,
    Invitation,
    check_addresses,
    parse_address,
)
from flwr_split.link.tls import File, server_context

MAX_OPEN_TURNS = 4096
MAX_STRANGERS = 128
"""Connections that have shown no token yet, beyond one for each invitation."""
GREETING_SECONDS = 20.0
"""How long a connection may take to show one."""
INVITATION_SECONDS = 12 * 3600.0

_SWEEP_SECONDS = 0.5
_ENDED = "The server has ended this turn."
_log = logging.getLogger(__name__)


@dataclass
class _Turn:
    channel: Channel
    secret: bytes = field(repr=False)  # The first caller's.


class LinkServer:
    """Listens on one port, and connects each invited client with its endpoint.

    A turn whose connection breaks stays open for `patience` seconds. Without the PEM files
    `certificate` and `key`, the server makes its own.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        public_address: str | None = None,
        *,
        patience: float = Invitation.patience,
        certificate: File = None,
        key: File = None,
    ) -> None:
        check_addresses(address, public_address)
        if not 0 <= patience < threading.TIMEOUT_MAX:
            raise ConfigError(f"The link's patience is {patience}: give seconds, from 0 up.")
        self._patience, self._check_name = patience, bool(certificate)
        self._tls, self._certificate = server_context(certificate, key, public_address or address)
        self._listener = _listen(address)
        port = self._listener.getsockname()[1]
        self.address = public_address or f"{address.rpartition(':')[0]}:{port}"
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._invited: dict[bytes, tuple[Endpoint, float]] = {}  # With the time of expiry.
        self._turns: dict[bytes, _Turn] = {}
        self._strangers: dict[Connection, tuple[str, float]] = {}  # Their host, and likewise.
        self._threads: set[threading.Thread] = set()
        self._acceptor = start_thread(self._accept)

    def invite(self, endpoint: Endpoint, seconds: float = INVITATION_SECONDS) -> Invitation:
        """Return an invitation that opens one turn at the endpoint, once, within `seconds`."""
        token = secrets.token_urlsafe(32)
        invitation = Invitation(
            self.address, self._certificate, token, self._patience, self._check_name
        )
        with self._lock:
            self._invited[invitation.digest()] = (endpoint, time.monotonic() + seconds)
        return invitation

    def withdraw(self, invitation: Invitation) -> None:
        """Make an invitation worthless, and end its turn after the reply that is being served.

        It does not wait for that.
        """
        with self._lock:
            self._invited.pop(invitation.digest(), None)
            turn = self._turns.get(invitation.digest())
        if turn:
            turn.channel.end(_ENDED)

    def close(self) -> None:
        """Stop listening, end all turns, and wait until their endpoints are closed."""
        self._closed.set()
        with closing(self._listener):
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._acceptor.join()
        with self._lock:
            self._sweep(math.inf)
            channels, threads = [turn.channel for turn in self._turns.values()], [*self._threads]
        for channel in channels:
            channel.end(_ENDED)
        deadline = time.monotonic() + LINGER_SECONDS
        for thread in threads:
            thread.join(deadline - time.monotonic())
        for channel in channels:
            channel.shut(_ENDED)
        for thread in threads:
            thread.join()

    def _accept(self) -> None:
        swept = time.monotonic()
        while not self._closed.is_set():
            try:
                sock, (host, *_) = self._listener.accept()
                self._let_in(Connection(sock, self._tls), host)
            except (TimeoutError, ConnectionError):
                pass
            except (OSError, RuntimeError):  # The process is out of file handles or threads.
                self._evict()
                self._closed.wait(0.01)
            if time.monotonic() >= swept + _SWEEP_SECONDS:
                self._sweep(swept := time.monotonic())

    def _let_in(self, connection: Connection, host: str) -> None:
        with self._lock:
            if len(self._strangers) >= MAX_STRANGERS + len(self._invited) + len(self._turns):
                self._evict()
            self._start(self._converse, connection)
            self._strangers[connection] = (host, time.monotonic() + GREETING_SECONDS)

    def _evict(self) -> None:
        """Drop the oldest stranger of the host that has the most."""
        with self._lock:
            crowds = Counter(host for host, _ in self._strangers.values())
            if self._strangers:
                self._drop(max(self._strangers, key=lambda one: crowds[self._strangers[one][0]]))

    def _drop(self, stranger: Connection) -> None:
        del self._strangers[stranger]
        stranger.cut()

    def _sweep(self, now: float) -> None:
        with self._lock:
            self._invited = {key: own for key, own in self._invited.items() if own[1] > now}
            self._threads = {thread for thread in self._threads if thread.is_alive()}
            for stranger in [one for one, (_, due) in self._strangers.items() if due <= now]:
                self._drop(stranger)

    def _start(self, target: Callable[..., None], *arguments: object) -> None:
        self._threads.add(start_thread(target, *arguments))

    def _converse(self, connection: Connection) -> None:
        channel = None
        with closing(connection), suppress(OSError):
            try:
                connection.shake_hands()
                verdict = self._admit(*GREETING.unpack(connection.read(GREETING.size)))
            finally:
                with self._lock:
                    self._strangers.pop(connection, None)
            if isinstance(verdict, str):
                connection.write(VERDICT.pack(verdict.encode()))
                return
            channel = verdict
            connection.write(VERDICT.pack(b""))
            channel.carry(connection)
        if channel and not channel.wait(self._patience):
            channel.shut(f"The client's connection was not back in {self._patience:g} s.")

    def _admit(self, version: int, key: bytes, secret: bytes) -> Channel | str:
        """Return the caller's channel, or why it is refused."""
        with self._lock:
            turn = self._turns.get(key)
            if turn and hmac.compare_digest(secret, turn.secret) and not turn.channel.is_shut:
                return turn.channel
            is_invited = key in self._invited and time.monotonic() < self._invited[key][1]
            if version != VERSION:
                problem = (
                    f"the client speaks version {version} of the link's protocol and the server "
                    f"version {VERSION}, so install the same flwr-split on both"
                )
            elif not is_invited:
                problem = "the token is wrong, used or expired, or its turn is over"
            elif len(self._turns) >= MAX_OPEN_TURNS:
                problem = f"{MAX_OPEN_TURNS} turns are open, so use fewer clients in a round"
            else:
                return self._open(key, secret)
        if is_invited:  # Strangers must not be able to fill the log.
            _log.warning("The link refused a client: %s.", problem)
        return problem

    def _open(self, key: bytes, secret: bytes) -> Channel:
        endpoint = self._invited.pop(key)[0]
        channel = Channel(*(getattr(endpoint, name, lambda: None) for name in ("heard", "lost")))
        self._start(self._serve, key, endpoint, channel)
        self._turns[key] = _Turn(channel, secret)
        return channel

    def _serve(self, key: bytes, endpoint: Endpoint, channel: Channel) -> None:
        try:
            with closing(endpoint):
                while (request := channel.receive()) is not None:
                    if channel.reason is None:
                        channel.send(_answer(endpoint, request))
        finally:
            channel.leave(channel.reason or _ENDED, flush=True)
            with self._lock:
                del self._turns[key]


def _answer(endpoint: Endpoint, request: memoryview) -> bytes:
    try:
        return endpoint.serve(Frame.from_bytes(request)).to_bytes()
    except Exception as error:
        return encode({"error": one_line(error)}).to_bytes()


def _listen(address: str) -> socket.socket:
    host, port = parse_address(address)
    try:
        listener = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            backlog=MAX_OPEN_TURNS,
            dualstack_ipv6=host == "::",
        )
    except (OSError, ValueError):
        raise ConfigError(
            f"The link cannot listen on {address}: choose a free port on an address of this "
            "machine."
        ) from None
    listener.settimeout(_SWEEP_SECONDS)
    return listener
