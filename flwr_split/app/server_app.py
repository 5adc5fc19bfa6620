"""The built-in ServerApp."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.serverapp import Grid, ServerApp
from torch import nn

from flwr_split.app import loops
from flwr_split.app.config import RunConfig
from flwr_split.app.methods import build_strategy
from flwr_split.app.output import RunDirectory
from flwr_split.app.task import Task, build_model, model_name
from flwr_split.cut import split
from flwr_split.data import load, partition
from flwr_split.data.partitions import parse_partition
from flwr_split.errors import ConfigError, SplitError, one_line
from flwr_split.flower import is_simulation
from flwr_split.hardware import device_for
from flwr_split.link import Meter
from flwr_split.nn import BuiltIn
from flwr_split.randomness import Stream
from flwr_split.server.roster import Client, failure_in, wait_for_nodes

_ROUND_TIMEOUT = 12 * 3600.0  # As long as Flower keeps a message.

app = ServerApp()
_flower_log = logging.getLogger("flwr")


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Train as the run config says, and write the run directory."""
    _flower_log.addFilter(_without_traceback)
    config = RunConfig.parse(context.run_config)
    parse_partition(config.partition)
    sites = None if is_simulation(grid) else _ask_sites(grid, config)
    with closing(_Run(config, sites)) as run, _quiet_flower():
        run.start(grid)


def rehearse(config: RunConfig, nodes: int) -> None:
    """Raise what a simulation would raise before its first turn, without starting one."""
    with closing(_Run(config, None)) as run:
        partition(np.zeros(0, int), config.partition, nodes, config.seed)
        sampled = max(1, int(nodes * config.fraction_train))
        run.strategy.lanes(1, [Client(node, node) for node in range(sampled)])


class _Run:
    """Scores and saves each round's model. `sites` is what real SuperNodes said of their data."""

    def __init__(self, config: RunConfig, sites: Task | None) -> None:
        if sites and sites.own_data:
            task, self._test = sites, None
        else:
            data = load(config.dataset, config.target, config.task)
            task, self._test = Task.of(data), data.test.to(device_for(0))
        with Stream(config.seed):
            model = build_model(config, task)
        self._arrays = ArrayRecord(model.state_dict())
        _check_fit(model, config, task)
        cut = config.cut or (model.default_cut if isinstance(model, BuiltIn) else "")
        resolved = {"model": model_name(config, task), "cut": cut}
        self._config = config = config.model_copy(update=resolved)
        self._task = task
        self.strategy = build_strategy(config, model, task, simulated=sites is None)
        self.strategy.fraction_evaluate = float(task.own_data)
        self._model = model.to(device_for(0))
        self._whole = split(model, None)  # Runs channels-last where that is safe.
        self._directory = RunDirectory(config, task)

    def start(self, grid: Grid) -> None:
        config = self._config
        cut = f", cut after {config.cut}" if config.is_split else ""
        print(
            f"{config.strategy} with {config.model}{cut}: {self._task.samples:,} samples with "
            f"{self._task}",
            flush=True,
        )
        settings = ConfigRecord({"task": self._task.to_bytes()})
        rounds = config.num_server_rounds
        self.strategy.start(
            grid, self._arrays, rounds, _ROUND_TIMEOUT, settings, settings, self._after_round
        )
        print(f"The run is in {self._directory.path}", flush=True)

    def close(self) -> None:
        self._directory.close()

    def _after_round(self, number: int, arrays: ArrayRecord) -> None:
        if number == 0:
            return
        state = arrays.to_torch_state_dict()
        training = self.strategy.latest[MessageType.TRAIN]
        meter = Meter()
        if self._config.strategy != "centralized":
            for outcome in self.strategy.latest.values():
                meter.add(outcome.meter)
        trained = self._mean_metrics(MessageType.TRAIN)
        if self._test is None:
            scores = self._mean_metrics(MessageType.EVALUATE)
        else:
            self._model.load_state_dict(state)
            self._model.eval()
            with Stream(self._config.seed):
                scores = loops.evaluate(self._whole, self._test, self._task)
            scores = scores if scores.pop("num-examples") else {}
        if not all(map(math.isfinite, [*scores.values(), *trained.values()])):
            raise SplitError(
                f"Training diverged in round {number}: lower learning-rate, which is "
                f"{self._config.learning_rate:g}."
            )
        metrics = {
            "round": number,
            **scores,
            "train_loss": trained.get("loss"),
            "samples": int(sum(turn.weight or 0 for turn in training.turns)),
            "failures": sum(turn.failure is not None for turn in training.turns),
            "train_seconds": training.seconds,
            "bytes_up": meter.up.total(),
            "bytes_down": meter.down.total(),
            "traffic": {
                "up": dict(sorted((+meter.up).items())),
                "down": dict(sorted((+meter.down).items())),
            },
        }
        self._directory.add_round(metrics, state)

    def _mean_metrics(self, kind: str) -> dict[str, Any]:
        metrics = self.strategy.client_metrics(kind)
        return {key: value for key, value in metrics.items() if not key.startswith("bytes_")}


def _ask_sites(grid: Grid, config: RunConfig) -> Task:
    nodes = wait_for_nodes(grid, config.min_nodes)
    questions = [Message(RecordDict(), node, MessageType.QUERY) for node in nodes]
    tasks = []
    for reply in grid.send_and_receive(questions):
        if failure := failure_in(reply):
            raise ConfigError(f"Node {reply.metadata.src_node_id}: {failure}")
        tasks.append(Task.read(reply.content))
    return Task.merge([task for task in tasks if task])


def _check_fit(model: nn.Module, config: RunConfig, task: Task) -> None:
    advice = f"model={model_name(config, task)!r} does not fit data with {task}"
    try:
        with torch.no_grad(), Stream(0):
            shape = tuple(model.eval()(torch.zeros(2, *task.shape)).shape)
    except Exception as error:
        raise ConfigError(f"{advice} ({one_line(error)}): change either.") from None
    wide_enough = shape[1:] == (task.outputs,) or (
        not task.regression and shape[1:] > (task.outputs,)
    )
    if len(shape) != 2 or not wide_enough:
        raise ConfigError(
            f"{advice}: two samples must give shape (2, {task.outputs}), not {shape}."
        )


@contextmanager
def _quiet_flower() -> Iterator[None]:
    """Keep Flower's dozen lines a round from burying the line of progress."""
    level = _flower_log.level
    _flower_log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        _flower_log.setLevel(level)


def _without_traceback(record: logging.LogRecord) -> bool:
    """Have Flower report our errors, which explain themselves, in one line."""
    if record.exc_info and isinstance(record.exc_info[1], SplitError):
        record.msg, record.args, record.exc_info = str(record.exc_info[1]), (), None
    return True
