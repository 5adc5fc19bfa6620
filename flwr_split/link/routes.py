"""How a client gets a socket to the server: directly, or through an HTTP CONNECT proxy."""

import base64
import ipaddress
import os
import queue
import re
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote_to_bytes

from flwr_split.errors import ConfigError, LinkError
from flwr_split.link.channel import start_thread
from flwr_split.link.network import is_loopback, parse_address

# Flower follows https_proxy and no_proxy, in either case. The first that is set counts.
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "HTTPS_PROXY", "http_proxy")
_BYPASS_VARIABLES = ("no_grpc_proxy", "no_proxy", "NO_PROXY")
_PROXY = re.compile(r"(?:http://|(?!\w+://))(?:(.*)@)?([\w.-]+|\[[\w:.]+\])(?::(\d{1,5}))?/?")
_MAX_ANSWER_BYTES = 1 << 14
_REFUSALS = {403: "have it allow CONNECT to that port", 407: "check its user and password"}


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy."""

    address: str
    login: str | None = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> "Proxy":
        """Read a proxy's URL."""
        if not (match := _PROXY.fullmatch(url)) or int(match[3] or 0) > 65535:
            raise ConfigError(
                "The link's proxy is not valid: write http://[user:password@]host:port."
            )
        return cls(f"{match[2]}:{match[3] or 443}", match[1])


def find_proxy(address: str, url: str | None) -> Proxy | None:
    """Return the proxy at `url`, or else the one that the environment has for an address."""
    if url:
        return Proxy.parse(url)
    host = parse_address(address)[0].lower()
    exceptions = _first_set(_BYPASS_VARIABLES).lower().replace(",", " ").split()
    if not is_loopback(address) and not any(_covers(entry, host) for entry in exceptions):
        with suppress(ConfigError):
            return Proxy.parse(_first_set(_PROXY_VARIABLES))
    return None


def open_socket(address: str, proxy: Proxy | None, deadline: float) -> socket.socket:
    """Return a socket that leads to an address, or raise an OSError soon after the deadline."""
    problem = OSError()
    places = _look_up(proxy.address if proxy else address, deadline)
    for tried, (family, kind, protocol, _, place) in enumerate(places):
        try:
            with ExitStack() as on_failure:
                sock = on_failure.enter_context(socket.socket(family, kind, protocol))
                sock.settimeout(_left(deadline) / (len(places) - tried))
                sock.connect(place)
                if proxy:
                    _tunnel(sock, address, proxy, deadline)
                sock.settimeout(_left(deadline))
                on_failure.pop_all()
                return sock
        except OSError as error:
            problem = error
    raise problem


def _first_set(variables: tuple[str, ...]) -> str:
    return next((os.environ[name] for name in variables if name in os.environ), "")


def _covers(entry: str, host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    return entry == "*" or f".{host}".endswith(f".{entry.lstrip('.')}")


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 1.0)


def _look_up(address: str, deadline: float) -> list[Any]:
    """Resolve an address on a thread of its own, since the resolver takes no timeout."""
    answers: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()

    def ask() -> None:
        with suppress(OSError, ValueError):
            answers.put(socket.getaddrinfo(*parse_address(address), type=socket.SOCK_STREAM))
        answers.put([])

    start_thread(ask)
    with suppress(queue.Empty):
        if places := answers.get(timeout=_left(deadline)):
            return places
    raise OSError("the host's name was not found")


def _tunnel(sock: socket.socket, address: str, proxy: Proxy, deadline: float) -> None:
    lines = [f"CONNECT {address} HTTP/1.1", f"Host: {address}"]
    if proxy.login:
        login = base64.b64encode(unquote_to_bytes(proxy.login)).decode()
        lines.append(f"Proxy-Authorization: Basic {login}")
    sock.sendall("\r\n".join([*lines, "", ""]).encode())
    answer = b""
    while b"\r\n\r\n" not in answer and len(answer) < _MAX_ANSWER_BYTES:
        sock.settimeout(_left(deadline))
        if not (more := sock.recv(_MAX_ANSWER_BYTES)):
            break
        answer += more
    # Only the status is repeated, since a proxy's words may quote the request.
    if not (match := re.match(rb"HTTP/\d\.\d (\d{3})", answer)):
        raise ConnectionError("the proxy did not answer in HTTP")
    if advice := _REFUSALS.get(status := int(match[1])):
        raise LinkError(f"The proxy {proxy.address} refuses {address} ({status}): {advice}.")
    if status // 100 != 2:
        raise ConnectionError(f"the proxy answered {status}")
