"""Carries tensors across a cut, within a process or over the network. Knows nothing of Flower."""

from flwr_split.link.base import Endpoint, Link
from flwr_split.link.frames import Frame, Message, decode, encode
from flwr_split.link.meter import Meter
from flwr_split.link.network import Invitation, LinkServer, RemoteEndpoint

__all__ = [
    "Endpoint",
    "Frame",
    "Invitation",
    "Link",
    "LinkServer",
    "Message",
    "Meter",
    "RemoteEndpoint",
    "decode",
    "encode",
]
