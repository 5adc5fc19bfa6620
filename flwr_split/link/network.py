"""The network link: one gRPC stream over TLS for each turn, dialled by the client."""

import hashlib
import ipaddress
import queue
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

import grpc

from flwr_split.errors import ConfigError, LinkError, one_line
from flwr_split.link.base import Endpoint, Link
from flwr_split.link.frames import MAX_FRAME_BYTES, Frame, encode
from flwr_split.link.tls import SERVER_NAME, make_certificate

DEFAULT_ADDRESS = "127.0.0.1:0"
CONNECT_SECONDS = 20

_SERVICE, _METHOD = "flwr_split.v1.Link", "Turn"
_MAX_CLIENTS = 4096
_OPTIONS = [
    ("grpc.max_send_message_length", MAX_FRAME_BYTES),
    ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
    # Pings keep a waiting client's connection open and reveal a peer that has vanished.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
]


@dataclass(frozen=True)
class Invitation:
    """All that a client needs to reach the server for one turn."""

    address: str
    certificate: str
    token: str = field(repr=False)


def parse_address(address: str) -> tuple[str, int]:
    """Return the host and port of "host:port"."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ConfigError(f"{address!r} is not an address: write host:port, as in 10.0.0.5:9400.")
    return host, int(port)


def is_loopback(address: str) -> bool:
    """Whether only this machine can reach "host:port"."""
    host = parse_address(address)[0]
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def check_addresses(address: str, public_address: str | None) -> None:
    """Refuse a pair of addresses with which no client could connect."""
    parse_address(address)
    if parse_address(public_address or address)[0] in ("0.0.0.0", "[::]"):
        raise ConfigError(
            f"Clients cannot dial {public_address or address}: set the link's public address to "
            "the host:port under which they reach this machine."
        )


class LinkServer:
    """Listens on one port, and connects each invited client with its endpoint."""

    def __init__(self, address: str = DEFAULT_ADDRESS, public_address: str | None = None) -> None:
        check_addresses(address, public_address)
        key, self._certificate = make_certificate()
        self._invited: dict[bytes, Endpoint] = {}
        self._threads = ThreadPoolExecutor(_MAX_CLIENTS, "flwr-split-link")
        self._server = grpc.server(self._threads, options=[*_OPTIONS, ("grpc.so_reuseport", 0)])
        methods = {_METHOD: grpc.stream_stream_rpc_method_handler(self._converse)}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(_SERVICE, methods)]
        )
        credentials = grpc.ssl_server_credentials([(key, self._certificate)])
        try:
            port = self._server.add_secure_port(address, credentials)
        except RuntimeError:
            raise ConfigError(
                f"The link cannot listen on {address}: choose a free port on an address of this "
                "machine."
            ) from None
        self._server.start()
        self.address = public_address or f"{parse_address(address)[0]}:{port}"

    def invite(self, endpoint: Endpoint) -> Invitation:
        """Return an invitation that opens one stream to the endpoint, once."""
        token = secrets.token_urlsafe(32)
        self._invited[_digest(token)] = endpoint
        return Invitation(self.address, self._certificate.decode(), token)

    def withdraw(self, invitation: Invitation) -> None:
        """Make an unused invitation worthless."""
        self._invited.pop(_digest(invitation.token), None)

    def close(self) -> None:
        """Stop listening and end all streams."""
        self._server.stop(None).wait()
        self._threads.shutdown()

    def _converse(self, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        token = dict(context.invocation_metadata()).get("token", "")
        endpoint = self._invited.pop(_digest(token), None)
        if endpoint is None:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is wrong, used or expired")
            return
        with closing(endpoint), suppress(grpc.RpcError):
            for request in requests:
                try:
                    reply = endpoint.serve(Frame.from_bytes(request))
                except Exception as error:
                    reply = encode({"error": one_line(error)})
                yield reply.to_bytes()


class NetworkLink(Link):
    """A link to the endpoint that an invitation leads to."""

    def __init__(self, invitation: Invitation) -> None:
        super().__init__()
        self._address = invitation.address
        options = [*_OPTIONS, ("grpc.ssl_target_name_override", SERVER_NAME)]
        options.append(("grpc.enable_http_proxy", int(not is_loopback(self._address))))
        options.append(("grpc.min_reconnect_backoff_ms", CONNECT_SECONDS * 1000))
        options.append(("grpc.use_local_subchannel_pool", 1))
        credentials = grpc.ssl_channel_credentials(invitation.certificate.encode())
        self._channel = grpc.secure_channel(self._address, credentials, options)
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies = self._channel.stream_stream(f"/{_SERVICE}/{_METHOD}")(
            iter(self._requests.get, None), metadata=[("token", invitation.token)]
        )

    def _send(self, frame: Frame) -> None:
        self._requests.put(frame.to_bytes())

    def _receive(self) -> Frame:
        try:
            return Frame.from_bytes(next(self._replies))
        except StopIteration:
            raise LinkError(f"The server at {self._address} ended this turn.") from None
        except grpc.RpcError as error:
            advice = (
                ". Check that the server runs and that this machine can reach that address; "
                "by default the link listens on the server's loopback only"
            ) * (error.code() == grpc.StatusCode.UNAVAILABLE)
            raise LinkError(
                f"The link to {self._address} failed: {error.details()}{advice}."
            ) from None

    def close(self) -> None:
        """Hang up."""
        self._requests.put(None)
        self._channel.close()


def _digest(token: str) -> bytes:
    """Tokens are looked up by hash, so that timing says nothing about them."""
    return hashlib.sha256(token.encode()).digest()
