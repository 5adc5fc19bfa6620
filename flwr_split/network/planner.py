"""Ranks cuts, codecs, group counts and groupings by the time of a GSFL round."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from flwr_split.cut.costs import Cost
from flwr_split.errors import ConfigError
from flwr_split.network.cuts import Cuts
from flwr_split.network.grouping import (
    GROUPINGS,
    Arrangement,
    Arranger,
    check_grouping,
    turn_seconds,
)
from flwr_split.network.loads import Load, foreseen_turn
from flwr_split.network.profiles import NetworkLike, load_network
from flwr_split.network.scripts import Script

CODECS = ("none", "fp16", "int8", "int4", "compact")

_CUTS_RANKED = 6
_MOST_STEPS = 10**6


class Choice(NamedTuple):
    """The settings that a plan decides. FedAvg has no `cut`."""

    cut: str | None
    codec: str
    groups: int
    grouping: str


class Plan(NamedTuple):
    """A choice, with a round's seconds, the groups and shares, and a client's bytes of memory."""

    choice: Choice
    seconds: float
    arrangement: Arrangement
    memory: int


@dataclass(frozen=True)
class AutoCut:
    """As a strategy's `cut`, asks for the one with the shortest round. "auto" is `AutoCut()`.

    Parameters
    ----------
    clients, groups : int
        The clients of a round, and the lanes in which they train.
    samples : int
        What a client trains on in a turn, over all its epochs.
    client_memory : float, optional
        The most megabytes that a client may need, for batches like the strategy's `example`.
    loss_on : str
        "server" if the clients' loop sends the labels.
    """

    clients: int = 16
    groups: int = 4
    samples: int = 1000
    client_memory: float | None = None
    loss_on: str = "client"


class Planner:
    """Finds the settings with the shortest round. It knows nothing of accuracy.

    Parameters
    ----------
    model : nn.Module
        The whole model.
    example : tensor, tuple of arguments or dict of keywords
        A batch of the size that clients train on.
    samples : sequence of int
        For each client, what it trains on in a turn.
    network : str, path or dict
        As for a strategy.
    tail : str, optional
        The first submodule of the tail.
    loss_on : str
        "client", or "server" for a loop that sends the labels and has half the round trips.
    cut, codec, groups, grouping : optional
        Those that are given are kept. Otherwise no cut is taken that a site would refuse as
        exactly invertible.
    client_memory : float, optional
        The most megabytes that a client may need.
    seed : int
        Places a cell's clients. Its fading is that of round 1.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        samples: Sequence[int],
        network: NetworkLike,
        *,
        tail: str | None = None,
        loss_on: str = "client",
        cut: str | None = None,
        codec: str | None = None,
        groups: int | None = None,
        grouping: str | None = None,
        client_memory: float | None = None,
        seed: int = 0,
    ) -> None:
        self.samples, self.tail, self.loss_on = list(map(int, samples)), tail, loss_on
        self._keeps_cut = bool(cut)
        self._check(groups, client_memory)
        self.network = load_network(network)
        self.cuts = Cuts(model, example, tail, cut)
        if max(self.samples) > _MOST_STEPS * self.cuts.batch_size:
            raise ConfigError(f"A turn is limited to {_MOST_STEPS:,} steps: give fewer samples.")
        self.limit = math.inf if client_memory is None else client_memory * 1e6
        self._options: dict[str, Sequence[Any]] = {
            "cut": [name for name, cost in self.cuts.costs.items() if cost.memory <= self.limit],
            "codec": [codec] if codec else CODECS,
            "groups": [groups] if groups else _group_counts(len(self.samples)),
            "grouping": [check_grouping(grouping)] if grouping else GROUPINGS,
        }
        self._devices = {i: self.network.device(i, seed) for i in range(len(self.samples))}
        self._speeds = np.array(list(self._devices.values()))
        self._loads, self.plan = functools.cache(self._loads_for), functools.cache(self._plan)

    def best(self) -> Plan:
        """Return the fastest plan: the best by estimate, improved one setting at a time."""
        cuts, codecs, counts, groupings = self._options.values()
        choices = itertools.starmap(Choice, itertools.product(cuts, codecs, counts, groupings[-1:]))
        first = self._allowed(choices, 1)
        if not first:
            raise ConfigError(self._why_no_cut())
        best = self.plan(first[0])
        while True:
            rival = min((self.ranked(best, setting)[0] for setting in self._options), key=_seconds)
            if rival.seconds >= best.seconds:
                return self.ranked(best, "grouping")[0]  # A tie goes to the simpler one.
            best = rival

    def ranked(self, plan: Plan, setting: str) -> list[Plan]:
        """Return the plans that differ from one in a setting of `Choice`, the fastest first."""
        choices = [plan.choice._replace(**{setting: value}) for value in self._options[setting]]
        if setting == "cut":
            choices = list(dict.fromkeys([plan.choice, *self._allowed(choices, _CUTS_RANKED)]))
        return sorted(map(self.plan, choices), key=_seconds)

    def fedavg(self) -> Plan:
        """Return the round in which all clients train the whole model at once."""
        return self.plan(Choice(None, "none", len(self.samples), "order"))

    def turn(self, choice: Choice, client: int) -> Script:
        """Return the script that a client would follow."""
        return self._turn(choice.cut, choice.codec, self.samples[client])._replace(client=client)

    def _turn(self, cut: str | None, codec: str, samples: int) -> Script:
        cost, size = self._cost(cut), self.cuts.batch_size
        return foreseen_turn(0, cost, samples, size, codec, bool(self.tail), self.loss_on)

    def _check(self, groups: int | None, memory: float | None) -> None:
        count = len(self.samples)
        if not any(self.samples) or min(self.samples) < 0:
            raise ConfigError("The clients have no samples, or fewer: give a count for each.")
        if groups is not None and not 1 <= groups <= count:
            raise ConfigError(f"{count} clients cannot form {groups} groups: give 1 to {count}.")
        if memory is not None and not memory > 0:
            raise ConfigError(f"A client memory of {memory} MB holds nothing: give more than 0.")
        if self.loss_on not in ("client", "server"):
            raise ConfigError(f"The loss cannot be on {self.loss_on!r}: use client or server.")
        if self.loss_on == "server" and self.tail:
            raise ConfigError("A tail keeps the labels on the client: leave the loss there too.")

    def _allowed(self, choices: Iterable[Choice], count: int) -> list[Choice]:
        """Return the best by estimate, of cuts that differ. Only those are tried for inversion."""
        found: dict[object, Choice] = {}
        slowest_first = sorted(choices, key=self._estimate, reverse=True)
        for choice in reversed(slowest_first):  # So later cuts win ties.
            cost = self._cost(choice.cut)
            if (
                len(found) < count
                and (cost.work, cost.traffic) not in found
                and self._is_safe(choice.cut)
            ):
                found[cost.work, cost.traffic] = choice
        return list(found.values())

    def _is_safe(self, cut: str | None) -> bool:
        return self._keeps_cut or not self.cuts.is_invertible(str(cut))

    def _estimate(self, choice: Choice) -> float:
        loads = self._loads(choice.cut, choice.codec)
        seconds = turn_seconds(loads, self._speeds, self.network.server_flop, choice.groups)
        return max(seconds.max(), seconds.sum() / choice.groups)

    def _plan(self, choice: Choice) -> Plan:
        loads = dict(enumerate(map(Load._make, self._loads(choice.cut, choice.codec).tolist())))
        turn = functools.partial(self.turn, choice)
        arranger = Arranger(loads, self._devices, self.network.server_flop, turn)
        arrangement = arranger.arrange(choice.groups, choice.grouping)
        return Plan(choice, arrangement.seconds, arrangement, self._cost(choice.cut).memory)

    def _cost(self, cut: str | None) -> Cost:
        return self.cuts.costs[cut] if cut else self.cuts.unsplit

    def _loads_for(self, cut: str | None, codec: str) -> Any:
        """Return a row for each client. A whole batch more always adds the same."""
        size = self.cuts.batch_size

        @functools.cache
        def load(samples: int) -> Any:
            return np.array(Load.of(self._turn(cut, codec, samples)))

        more = np.maximum(0, (np.array(self.samples) - 1) // size)
        first = np.array([load(samples) for samples in (self.samples - more * size).tolist()])
        return first + more[:, None] * (load(2 * size) - load(size))

    def _why_no_cut(self) -> str:
        costs = sorted(self.cuts.costs.items(), key=lambda item: item[1].memory)
        for name, cost in costs:
            if self._is_safe(name):
                return (
                    f"No cut fits into {self.limit / 1e6:g} MB, for {name!r} needs "
                    f"{cost.memory / 1e6:.3g}: allow more client memory, or use smaller batches."
                )
        return (
            "At every cut the server could compute the inputs exactly, which sites refuse: add a "
            "layer that pools or is narrower than the input, or name a cut."
        )


def _seconds(plan: Plan) -> float:
    return plan.seconds


def _group_counts(clients: int) -> list[int]:
    if clients <= 8:
        return list(range(1, clients + 1))
    base = 2 if clients <= 64 else 4
    powers = itertools.takewhile(lambda n: n < clients, (base**n for n in itertools.count()))
    return sorted({*powers, math.ceil(math.sqrt(clients)), clients})
