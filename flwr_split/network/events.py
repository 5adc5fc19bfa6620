"""Discrete events, and the capacity that several jobs share."""

import heapq
import itertools
from collections.abc import Callable

Callback = Callable[[], None]


class Events:
    """Calls functions in the order of their times, and then of their scheduling."""

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()

    def at(self, time: float, callback: Callback) -> None:
        """Schedule a call."""
        heapq.heappush(self._due, (time, next(self._order), callback))

    def run(self) -> None:
        """Go on until nothing is scheduled."""
        while self._due:
            self.now, _, callback = heapq.heappop(self._due)
            callback()


class Shared:
    """Capacity that the jobs under way divide in proportion to their shares.

    All jobs advance alike in work per share, so one running total tells when each ends.
    """

    def __init__(self, events: Events) -> None:
        self._events = events
        self._jobs: list[tuple[float, int, float, Callback]] = []
        self._shares = self._served = self._since = 0.0
        self._changes = 0

    def use(self, seconds: float, share: float, done: Callback) -> None:
        """Start a job that would take `seconds` if it were alone."""
        if self._jobs:
            self._served += (self._events.now - self._since) / self._shares
        else:
            self._shares = self._served = 0.0
        self._shares += share
        heapq.heappush(self._jobs, (self._served + seconds / share, self._changes, share, done))
        self._schedule()

    def _schedule(self) -> None:
        self._since = now = self._events.now
        self._changes = changes = self._changes + 1
        if self._jobs:
            left = max(0.0, self._jobs[0][0] - self._served) * self._shares
            self._events.at(now + left, lambda: self._finish(changes))

    def _finish(self, changes: int) -> None:
        if changes == self._changes:
            self._served, _, share, done = heapq.heappop(self._jobs)
            self._shares -= share
            self._schedule()
            done()
