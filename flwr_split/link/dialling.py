"""The client's end of the network link."""

import secrets
import ssl
import time
from contextlib import ExitStack, closing

from flwr_split.errors import LinkError, one_line
from flwr_split.link.base import Link
from flwr_split.link.channel import Channel, start_thread
from flwr_split.link.connection import Connection
from flwr_split.link.frames import Frame
from flwr_split.link.network import GREETING, VERDICT, VERSION, Invitation, parse_address
from flwr_split.link.routes import find_proxy, open_socket
from flwr_split.link.tls import client_context

CONNECT_SECONDS = 8.0
"""How long a client tries to reach the server at first, and the limit of any later attempt."""

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_CLOSE_SECONDS = 0.25  # Lets the farewell out of a process that is about to exit.


class NetworkLink(Link):
    """A link to the endpoint that an invitation leads to. It dials, and redials, by itself.

    `proxy`, as in "http://user:password@host:3128", replaces the environment's.
    """

    def __init__(self, invitation: Invitation, proxy: str | None = None) -> None:
        super().__init__()
        self._invitation = invitation
        self._proxy = find_proxy(invitation.address, proxy)
        self._route = invitation.address
        if self._proxy:
            self._route += f" through the proxy {self._proxy.address}"
        self._tls = client_context(invitation.certificate, invitation.check_name)
        self._greeting = GREETING.pack(VERSION, invitation.digest(), secrets.token_bytes(32))
        self._channel = Channel()
        start_thread(self._stay_connected)

    def close(self) -> None:
        """End the turn."""
        self._channel.end("The link is closed.")
        start_thread(self._channel.leave, "The client has left.").join(_CLOSE_SECONDS)

    def _send(self, frame: Frame) -> None:
        self._channel.send(frame.to_bytes())

    def _receive(self) -> Frame:
        if (data := self._channel.receive()) is None:
            raise LinkError(self._channel.reason)
        return Frame.from_bytes(data)

    def _stay_connected(self) -> None:
        seconds = CONNECT_SECONDS
        failure = f"The server at {self._route} cannot be reached"
        advice = (
            "check that it runs, and open that TCP port from this machine to it; by default the "
            "link listens on the server's loopback only"
        )
        try:
            while connection := self._dial(time.monotonic() + seconds):
                with closing(connection):
                    self._channel.carry(connection)
                seconds = self._invitation.patience
                failure = f"The link to {self._route} broke, and was not back in {seconds:g} s"
                advice = "check the network, and that the server still runs"
        except ssl.SSLCertVerificationError as error:
            self._channel.shut(
                f"The certificate of {self._route} is refused ({error.verify_message.rstrip('.')}"
                "): dial a host that it covers, check this machine's clock, and let no proxy "
                "inspect the link."
            )
        except OSError as error:
            self._channel.shut(f"{failure} ({error.strerror or error}): {advice}.")
        except Exception as error:
            self._channel.shut(one_line(error))

    def _dial(self, deadline: float) -> Connection | None:
        """Try until the deadline, unless the turn is over."""
        pause = _FIRST_PAUSE
        while not self._channel.is_shut:
            try:
                return self._greet(min(deadline, time.monotonic() + CONNECT_SECONDS))
            except ssl.SSLCertVerificationError:
                raise
            except OSError:
                if time.monotonic() >= deadline:
                    raise
            self._channel.wait(min(pause, deadline - time.monotonic()))
            pause = min(2 * pause, _LONGEST_PAUSE)
        return None

    def _greet(self, deadline: float) -> Connection:
        invitation = self._invitation
        with ExitStack() as on_failure:
            sock = on_failure.enter_context(open_socket(invitation.address, self._proxy, deadline))
            connection = Connection(sock, self._tls, parse_address(invitation.address)[0])
            connection.shake_hands()
            connection.write(self._greeting)
            if refusal := connection.read(VERDICT.size).rstrip(b"\0").decode(errors="replace"):
                raise LinkError(f"The server at {self._route} refused this client: {refusal}.")
            on_failure.pop_all()
        return connection
