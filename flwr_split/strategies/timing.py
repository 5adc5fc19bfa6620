"""Puts a strategy's rounds on the simulated clock."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flwr_split.cut.costs import Costs, Work
from flwr_split.cut.forms import blank_argument
from flwr_split.errors import ConfigError, one_line
from flwr_split.nested import find, replace
from flwr_split.network.clock import Track, play, play_on_server
from flwr_split.network.grouping import Arrangement, Arranger
from flwr_split.network.loads import Load
from flwr_split.network.profiles import Network
from flwr_split.network.scripts import Act, Entry, Script, actions_of
from flwr_split.network.timeline import Timeline
from flwr_split.server import Lane, Setup
from flwr_split.server.lanes import Turn

_MOST_NUMBERS = 2**28
_USUAL_LOAD = Load(2e9, 2e10, 1e7, 1e7, 64, 1e4, 1e4)  # A small CNN's, on 1,000 samples.


class Clock:
    """Times the training of each round.

    Attributes
    ----------
    timeline : Timeline
        The latest round's.
    state : dict
        What a checkpoint keeps: the "seconds" so far, a sample's "work", and the "loads" of
        the clients' latest turns.
    on_server : bool
        Whether the clients stand for a server that has all the data.
    """

    def __init__(self, network: Network, setup: Setup, model: nn.Module, example: Any) -> None:
        if setup.terms.dp and example is None:
            raise ConfigError(
                "Under differential privacy no site describes its batches, so the clock cannot "
                "count their FLOPs: pass a sample batch as example=."
            )
        self.network, self.on_server = network, False
        self.timeline = Timeline([], [])
        self.state: dict[str, Any] = {}
        self._setup, self._model, self._example = setup, model, example

    @property
    def seconds(self) -> float:
        """The simulated time of all rounds so far."""
        return float(self.state.get("seconds", 0))

    def advance(self, server_round: int, lanes: Sequence[Lane], turns: Sequence[Turn]) -> None:
        """Add a round's time. Turns that failed take none."""
        ended = [turn for turn in turns if turn.weight is not None]
        work = self._work([turn.trace for turn in ended if turn.trace])
        lanes = [lane for lane in lanes if lane.clients]
        scripts: list[list[Script]] = [[] for _ in lanes]
        for turn in ended:
            scripts[turn.lane.index].append(script := _script(turn, work))
            self.state.setdefault("loads", {})[turn.client.id] = list(Load.of(script))
        network, seed = self.network, self._setup.seed
        if self.on_server:
            flops = sum(action.flops for own in scripts for s in own for action in s.actions)
            self.timeline = play_on_server(flops, network.server_flop)
        else:
            tracks = [
                Track(own, lane.order, lane.bandwidth_share, lane.compute_share)
                for own, lane in zip(scripts, lanes, strict=True)
            ]
            devices = {t.client.id: network.device(t.client.id, seed, server_round) for t in ended}
            self.timeline = play(tracks, devices, network.server_flop)
        self.state["seconds"] = self.seconds + self.timeline.seconds

    def by_speed(self, server_round: int, clients: Sequence[int], count: int) -> Arrangement:
        """Group clients by their devices and latest turns. A newcomer counts as an average one."""
        network, known = self.network, self.state.get("loads", {})
        usual = np.mean(list(known.values()), 0).tolist() if known else _USUAL_LOAD
        loads = {client: Load(*known.get(client, usual)) for client in clients}
        devices = {c: network.device(c, self._setup.seed, server_round) for c in clients}
        return Arranger(loads, devices, network.server_flop).arrange(count, "speed")

    def _work(self, traces: list[dict[str, Any]]) -> Work:
        """Count a sample's FLOPs, once, on a batch of the form that a client has reported."""
        if "work" not in self.state and any(len(trace["entries"]) for trace in traces):
            form = next(filter(None, (trace["form"] for trace in traces)), None)
            try:
                work = self._count(_batch_like(form) if form else self._example)
            except Exception as error:
                if self._example is None:
                    raise ConfigError(
                        f"The clock cannot count the model's FLOPs ({one_line(error)}): pass a "
                        "sample batch as example=."
                    ) from None
                work = self._count(self._example)
            self.state["work"] = list(work)
        return Work(*self.state.get("work", ()))

    def _count(self, batch: Any) -> Work:
        program, costs = self._setup.program, Costs(self._model, batch)
        work = (costs.of(program.cut, program.tail) if program.cut else costs.unsplit).work
        return work._replace(head_back=0) if self._setup.terms.heads == "frozen" else work


def _script(turn: Turn, work: Work) -> Script:
    entries = [Entry(Act.HEAD, max(0, turn.scored))]
    down, up = turn.meter.down["weights"], turn.meter.up["weights"]
    if trace := turn.trace:  # Weights that cross at every step are no part of the hand-over.
        entries += trace["entries"].tolist()
        down, up = max(0, down - trace["weights"][0]), max(0, up - trace["weights"][1])
    return Script(turn.client.id, actions_of(entries, work), down, up)


def _batch_like(form: dict[str, Any]) -> dict[str, Any]:
    """Return arguments of a form, with two samples."""
    blank = {key: blank_argument(description) for key, description in form.items()}
    rows = next(len(tensor) for tensor in find(blank, Tensor) if tensor.dim())

    def fill(tensor: Tensor) -> Tensor:
        shape = torch.Size([2, *tensor.shape[1:]] if tensor.shape[:1] == (rows,) else tensor.shape)
        if shape.numel() > _MOST_NUMBERS:
            raise ConfigError("a client reports samples that are too large")
        return torch.ones(shape, dtype=tensor.dtype)

    return replace(blank, Tensor, fill)
