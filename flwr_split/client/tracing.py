"""Notes the order in which a turn computes, sends and waits, for the simulated clock."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch

from flwr_split.client.feed import batch_size
from flwr_split.cut.forms import describe_arguments
from flwr_split.link import Frame
from flwr_split.link.meter import bytes_in
from flwr_split.network.scripts import Act, Entry


@dataclass
class _Pass:
    """A call of the model. A relayed model may make several trips to the body."""

    samples: float
    learns: bool
    trips: int = 0


@dataclass
class _Exchange:
    act: Act
    op: str
    of: _Pass | None
    wanted: bool
    steps: bool
    up: dict[str, Any]
    down: dict[str, Any] = field(default_factory=dict)


class Trace:
    """Observes a link, and is told of each call of the model."""

    def __init__(self) -> None:
        self._log: list[tuple[str, Any]] = []
        self._form: dict[str, Any] | None = None
        self._latest: _Pass | None = None
        self._calls: dict[int, _Pass | None] = {}
        self._unanswered: dict[int, _Exchange] = {}

    def note_pass(self, arguments: dict[str, Any]) -> None:
        """Note that the head is about to run."""
        self._form = self._form or describe_arguments(arguments, shapes=True)
        self._latest = _Pass(batch_size(arguments), torch.is_grad_enabled())
        self._log.append(("pass", self._latest))

    def posted(self, number: int, request: Frame, wanted: bool) -> None:
        """Note a request. Those that only the network link has are left out, as by the meter."""
        tree, act, of = request.tree, Act.ASK, None
        if tree["op"] == "end":
            self._unanswered.clear()
        if tree["op"] in ("end", "spent"):
            return
        if tree["op"] == "forward" and (of := self._latest):
            of.trips += 1
            self._calls[tree.get("call", -1)] = of
            act = Act.BOTH if "loss" in tree and of.learns else Act.FORWARD
        elif tree["op"] == "backward" and (of := self._calls.get(tree["call"])):
            act = Act.BACKWARD
        steps = any(update[0] == "step" for update in tree.get("updates", ()))
        exchange = _Exchange(act, tree["op"], of, wanted, steps, bytes_in(request))
        self._unanswered[number] = exchange
        self._log.append(("post", exchange))

    def received(self, number: int, reply: Frame) -> None:
        """Note that the client has waited for a reply."""
        if exchange := self._unanswered.pop(number, None):
            exchange.down = bytes_in(reply)
            self._log.append(("wait", exchange))

    def report(self, factors: dict[str, float], private: bool) -> dict[str, Any]:
        """Return the entries, their bytes of weights and, unless `private`, a batch's form.

        With `factors`, which turn traffic into expected traffic, all steps are made alike.
        """
        sent = [item for what, item in self._log if what == "post"]
        weights = [sum(getattr(e, way).get("weights", 0) for e in sent) for way in ("down", "up")]
        if factors:
            self._hide_sizes(factors)
        entries = [entry for event in self._log for entry in _entries(*event)]
        table = torch.tensor(entries, dtype=torch.float64).reshape(-1, len(Entry._fields))
        return {"entries": table, "weights": weights, "form": None if private else self._form}

    def _hide_sizes(self, factors: dict[str, float]) -> None:
        log, self._log, stepped = self._log, [], False
        alike: dict[str, list[Any]] = defaultdict(list)
        for what, item in log:
            of = item if what == "pass" else item.of
            stepped |= what == "post" and item.steps
            if of and not of.learns:  # When the checks take place depends on the batches' sizes.
                continue
            self._log.append((what, item))
            if what == "post":
                item.steps, stepped = stepped, False
            if what != "wait":
                alike[item.op if what == "post" else what].append(item)
        passes = alike.pop("pass", [])
        samples = _expected([one.samples * factors["activations"] for one in passes])
        for one in passes:
            one.samples = samples
        for exchanges in alike.values():
            for way in ("up", "down"):
                sizes = (getattr(exchange, way).items() for exchange in exchanges)
                size = _expected([sum(n * factors.get(k, 1) for k, n in own) for own in sizes])
                for exchange in exchanges:
                    setattr(exchange, way, {"expected": size})


def _expected(values: list[float]) -> float:
    """Return the mean, without the last digits, in which rounding could betray the values."""
    return float(f"{fmean(values or [0]):.9g}")


def _entries(what: str, item: Any) -> list[Entry]:
    if what == "pass":
        whole = [Act.TAIL, *[Act.TAIL_BACK, Act.HEAD_BACK] * item.learns]
        return [Entry(act, item.samples) for act in [Act.HEAD, *([] if item.trips else whole)]]
    samples = item.of.samples / item.of.trips if item.of else 0
    returns_gradients = item.act in (Act.BACKWARD, Act.BOTH)
    if what == "wait":
        then = [Act.TAIL] * (item.act == Act.FORWARD) + [Act.HEAD_BACK] * returns_gradients
        return [Entry(Act.WAIT), *(Entry(act, samples) for act in then if item.wanted)]
    sizes = (sum(item.up.values()), sum(item.down.values()))
    return [
        *[Entry(Act.TAIL_BACK, samples)] * (item.act == Act.BACKWARD),
        Entry(item.act, samples, *sizes, item.steps),
        *[Entry(Act.HEAD_BACK, samples)] * (returns_gradients and not item.wanted),
    ]
