"""Carries tensors across a cut, within a process or over the network. Knows nothing of Flower."""

from flwr_split.link.base import Endpoint, Link, LocalLink
from flwr_split.link.codecs import Codec
from flwr_split.link.frames import Frame, Message, decode, encode
from flwr_split.link.meter import Meter
from flwr_split.link.network import Invitation, LinkServer, NetworkLink
from flwr_split.link.packing import Packer

__all__ = [
    "Codec",
    "Endpoint",
    "Frame",
    "Invitation",
    "Link",
    "LinkServer",
    "LocalLink",
    "Message",
    "Meter",
    "NetworkLink",
    "Packer",
    "decode",
    "encode",
]
