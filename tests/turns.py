"""An endpoint that notes what happens to it, and helpers for tests of the network link."""

import dataclasses
import threading
import time
from contextlib import closing

from flwr_split.link import NetworkLink, decode, encode


class Doubler:
    """Doubles `x`. A request that says `wait` blocks until `go` is set, or the turn is lost."""

    def __init__(self):
        self.served, self.calls, self.threads, self.times_heard = [], [], set(), 0
        self.waiting, self.go, self.closed = (threading.Event() for _ in range(3))

    def serve(self, request):
        message = decode(request)
        self.threads.add(threading.current_thread())
        self.served.append(message.get("name"))
        if message.get("wait"):
            self.waiting.set()
            assert self.go.wait(PATIENT)
        return encode({"x": message["x"] * 2})

    def heard(self):
        self.times_heard += 1

    def lost(self):
        self.calls.append("lost")
        self.go.set()

    def close(self):
        self.threads.add(threading.current_thread())
        self.calls.append("close")
        self.closed.set()

    def has_ended(self):
        return self.closed.wait(PATIENT) and self.calls == ["lost", "close"]


PATIENT = 20  # Seconds, which only a failing test waits; less than a server's default patience.


def dial(invitation, proxy=None, **changes):
    return closing(NetworkLink(dataclasses.replace(invitation, **changes), proxy))


def double(invitation, value=1, **options):
    with dial(invitation, **options) as link:
        return link.request({"x": value})["x"]


def eventually(holds):
    deadline = time.monotonic() + PATIENT
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds()
