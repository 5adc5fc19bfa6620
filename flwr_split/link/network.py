"""What both ends of the network link agree on: addresses, invitations and the greeting."""

import hashlib
import ipaddress
import struct
from dataclasses import dataclass, field

from flwr_split.errors import ConfigError

DEFAULT_ADDRESS = "127.0.0.1:0"
VERSION = 1

# These two stay the same in every version, so that any client can be told why it is refused.
GREETING = struct.Struct("<H32s32s")
"""The client's version, the SHA-256 of its token, and the secret with which it may redial."""
VERDICT = struct.Struct("256s")
"""Why the server refuses a client, padded with zeros. It is empty for a welcome."""


@dataclass(frozen=True)
class Invitation:
    """All that a client needs to reach the server for one turn."""

    address: str
    certificate: str
    token: str = field(repr=False)
    patience: float = 30.0  # Seconds for which either side keeps a broken turn open.
    check_name: bool = False  # Whether the certificate must cover the host that is dialled.

    def digest(self) -> bytes:
        """Return the token's hash. Turns are looked up by it, so timing betrays no token."""
        return hashlib.sha256(self.token.encode()).digest()


def parse_address(address: str) -> tuple[str, int]:
    """Return the host and port of "host:port". An IPv6 host loses its brackets."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ConfigError(f"{address!r} is not an address: write host:port, as in 10.0.0.5:9400.")
    return host.strip("[]"), int(port)


def is_loopback(address: str) -> bool:
    """Whether only this machine can reach "host:port"."""
    host = parse_address(address)[0]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_addresses(address: str, public_address: str | None) -> None:
    """Refuse a pair of addresses with which no client could connect."""
    parse_address(address)
    if parse_address(public_address or address)[0] in ("0.0.0.0", "::"):
        raise ConfigError(
            f"Clients cannot dial {public_address or address}: set the link's public address to "
            "the host:port under which they reach this machine."
        )
