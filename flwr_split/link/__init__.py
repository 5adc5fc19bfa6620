"""Carries tensors across a cut, within a process or over the network. Knows nothing of Flower."""

from flwr_split.link.base import Endpoint, Link, LocalLink
from flwr_split.link.codecs import Codec
from flwr_split.link.dialling import NetworkLink
from flwr_split.link.frames import Frame, Message, decode, encode
from flwr_split.link.listening import LinkServer
from flwr_split.link.meter import Meter
from flwr_split.link.network import Invitation
from flwr_split.link.packing import Packer
from flwr_split.link.tls import check_certificate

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
    "check_certificate",
    "decode",
    "encode",
]
