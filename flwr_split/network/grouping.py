"""Groups clients by speed, and gives the groups shares, so that they finish together."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flwr_split.errors import ConfigError
from flwr_split.network.clock import Track, play
from flwr_split.network.loads import Load
from flwr_split.network.profiles import Device
from flwr_split.network.scripts import Script

GROUPINGS = ("order", "speed")

_STEPS_A_TRIAL, _FEWEST_STEPS = 400, 4
_STEPS_FOR_SHARES, _MOST_TRIALS = 10_000, 12
_FEW_CLIENTS = 8  # For so few, the clock itself tries moves, swaps and favouring a group.
_LEAST_SHARE = 0.01
_CLOSE_ENOUGH = 0.995


class Arrangement(NamedTuple):
    """Groups of client ids, each one's share of bandwidth and server, and when each ends."""

    groups: list[list[int]]
    shares: list[float]
    ends: list[float]

    @property
    def seconds(self) -> float:
        """The length of the round."""
        return max(self.ends)


def check_grouping(grouping: str) -> str:
    """Return the name of a grouping."""
    if grouping not in GROUPINGS:
        raise ConfigError(f"There is no grouping={grouping!r}: use {' or '.join(GROUPINGS)}.")
    return grouping


def turn_seconds(
    loads: NDArray[Any], devices: NDArray[Any], server_flop: float, lanes: int
) -> NDArray[Any]:
    """Estimate each turn's length, from a row of `Load` and one of `Device` for each client.

    A job shares its resource with the other lanes for as much of their time as they use it.
    """
    load, device = Load(*loads.T), Device(*devices.T)
    alone = load.client_flops * device.flop + 2 * (load.trips + 1) * device.delay
    sizes = np.stack([load.up + load.weights_up, load.down + load.weights_down, load.server_flops])
    own = sizes * np.stack([device.byte_up, device.byte_down, np.zeros(len(loads))])
    shared = sizes * np.stack([device.air_up, device.air_down, np.full(len(loads), server_flop)])
    crowds = np.ones((3, 1))
    for _ in range(12):
        used = shared * crowds
        seconds = alone + np.maximum(own, used).sum(0)
        crowds = 1 + (lanes - 1) * used.sum(1, keepdims=True) / (seconds.sum() or 1)
    return seconds


class Arranger:
    """Arranges one round's clients. It times each trial on the clock.

    Turns are played in fewer steps with the same totals, unless they are short and `whole` returns
    their scripts.
    """

    def __init__(
        self,
        loads: Mapping[int, Load],
        devices: Mapping[int, Device],
        server_flop: float,
        whole: Callable[[int], Script] | None = None,
    ) -> None:
        self._loads, self._devices, self._server_flop = loads, devices, server_flop
        steps = max(_FEWEST_STEPS, _STEPS_A_TRIAL // len(loads))
        self._scripts = {client: load.script(client, steps) for client, load in loads.items()}
        if whole and sum(load.trips for load in loads.values()) <= 2 * _STEPS_A_TRIAL:
            self._scripts = {client: whole(client) for client in loads}
        self._trials = max(2, min(_MOST_TRIALS, _STEPS_FOR_SHARES // (steps * len(loads))))

    def arrange(self, count: int, grouping: str) -> Arrangement:
        """Return `count` groups: client i in group i mod `count` for "order", or by "speed"."""
        clients = list(self._loads)
        count = min(count, len(clients))
        if grouping == "order":
            return self._timed([clients[start::count] for start in range(count)])
        loads, devices = (np.array([t[c] for c in clients]) for t in (self._loads, self._devices))
        seconds = turn_seconds(loads, devices, self._server_flop, count)
        groups = [[clients[i] for i in sorted(group)] for group in _balanced(seconds, count)]
        starts = [self._timed(groups)]
        if len(clients) <= _FEW_CLIENTS:
            starts = sorted([*starts, *map(self._timed, _neighbours(groups))], key=_seconds)[:4]
            favouring = (1 + 4 * np.eye(count)) / (count + 4)
            starts += [self._timed(s.groups, row) for s in starts for row in favouring.tolist()]
            starts = sorted(starts, key=_seconds)[:3]
        return min(map(self._shared_out, starts), key=_seconds)

    def _shared_out(self, start: Arrangement) -> Arrangement:
        """Move shares from the groups that end early to those that end late."""
        best = latest = start
        for trial in range(1, self._trials):
            if min(latest.ends) >= _CLOSE_ENOUGH * latest.seconds:
                break
            lateness = np.array(latest.ends) / latest.seconds
            shares = latest.shares * lateness ** (12 / (1 + trial))
            shares = (shares / shares.max()).clip(_LEAST_SHARE)
            latest = self._timed(start.groups, (shares / shares.sum()).tolist())
            best = min(best, latest, key=_seconds)
        return best

    def _timed(self, groups: list[list[int]], shares: list[float] | None = None) -> Arrangement:
        shares = shares or [1 / len(groups)] * len(groups)
        tracks = [
            Track([self._scripts[client] for client in group], "turn", share, share)
            for group, share in zip(groups, shares, strict=True)
        ]
        return Arrangement(groups, shares, play(tracks, self._devices, self._server_flop).ends)


def _seconds(arrangement: Arrangement) -> float:
    return arrangement.seconds


def _balanced(seconds: NDArray[Any], count: int) -> list[list[int]]:
    """Deal out the longest turns first. Then move and swap while that shortens the last group."""
    place, totals = np.zeros(len(seconds), int), [(0.0, 0, group) for group in range(count)]
    for turn in np.argsort(-seconds, kind="stable"):
        total, size, place[turn] = totals[0]
        heapq.heapreplace(totals, (total + seconds[turn], size + 1, totals[0][2]))
    # Swapping with one of these empty turns is a move.
    lengths, place = np.append(seconds, np.zeros(count)), np.append(place, np.arange(count))
    for _ in range(4 * count):
        sums = np.bincount(place, lengths)
        last = sums.argmax()
        own = np.flatnonzero(place[: len(seconds)] == last)
        shifts = lengths[own, None] - lengths
        gains = np.minimum(shifts, sums[last] - sums[place] - shifts)
        mine, other = np.unravel_index(gains.argmax(), gains.shape)
        if gains[mine, other] <= 1e-4 * sums[last]:
            break
        place[own[mine]] = place[other]
        if other < len(seconds):
            place[other] = last
    return [np.flatnonzero(place[: len(seconds)] == group).tolist() for group in range(count)]


def _neighbours(groups: Sequence[Sequence[int]]) -> Iterator[list[list[int]]]:
    """Yield the groupings that one move or one swap leads to."""
    for first, second in itertools.combinations(range(len(groups)), 2):
        for pair in itertools.product([None, *groups[first]], [None, *groups[second]]):
            changed, moved = [set(group) for group in groups], {c for c in pair if c is not None}
            changed[first] ^= moved
            changed[second] ^= moved
            if all(changed) and set(map(frozenset, changed)) != set(map(frozenset, groups)):
                yield list(map(sorted, changed))
