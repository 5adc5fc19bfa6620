"""What the two ends of a link expect of each other, and the link within one process."""

from typing import Protocol

from flwr_split.errors import SplitError
from flwr_split.link.frames import Frame, Message, decode, encode


class Endpoint(Protocol):
    """The server's end of one client's turn."""

    def serve(self, request: Frame) -> Frame:
        """Answer one request."""

    def close(self) -> None:
        """Note that no more requests will come."""


class Link:
    """The client's end. With an endpoint in this process, it is the local link."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def request(self, message: Message) -> Message:
        """Send a message and return the reply."""
        reply = decode(self._endpoint.serve(encode(message)))
        if "error" in reply:
            raise SplitError(reply["error"])
        return reply

    def close(self) -> None:
        """Hang up."""
        self._endpoint.close()
