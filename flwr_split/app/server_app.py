"""The built-in ServerApp."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, cast

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, MessageType
from flwr.serverapp import Grid, ServerApp
from torch import nn

from flwr_split.app import scoring
from flwr_split.app.config import PARTITION_ID, RunConfig
from flwr_split.app.methods import build_strategy, planned_cut
from flwr_split.app.output import RunDirectory, check_unchanged, stored_run
from flwr_split.app.sites import ask_sites, count_nodes
from flwr_split.app.task import TASK, Task, build_model, model_name
from flwr_split.cut import split
from flwr_split.data import agree, partition, read
from flwr_split.data.partitions import parse_partition
from flwr_split.errors import ConfigError, SplitError, one_line
from flwr_split.flower import is_simulation
from flwr_split.hardware import server_device
from flwr_split.link import Meter
from flwr_split.nn import BuiltIn
from flwr_split.randomness import Stream
from flwr_split.server.roster import Client

_ROUND_TIMEOUT = 12 * 3600.0  # As long as Flower keeps a message.

app = ServerApp()
_flower_log = logging.getLogger("flwr")


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Train as the run config says, and write the run directory."""
    _flower_log.addFilter(_without_traceback)
    config = RunConfig.parse(context.run_config)
    parse_partition(config.partition)
    sites = _sites_of_stored_run(config) if config.resume else ask_sites(grid, config)
    nodes = count_nodes(grid) if config.cut == "auto" and not config.resume else 1
    with closing(_Run(config, sites, is_simulation(grid), nodes)) as run, _quiet_flower():
        run.start(grid)


def rehearse(config: RunConfig, nodes: int) -> None:
    """Raise what a simulation would raise before its first turn, without starting one."""
    sites = _sites_of_stored_run(config) if config.resume else None
    if config.file_for_each_node and not sites:
        sources = [config.dataset.replace(PARTITION_ID, str(node)) for node in range(nodes)]
        records = (read(source, **config.reading, one_of_several=True) for source in sources)
        sites = agree({site.source: Task.of(site, config, own_data=True) for site in records})
    with closing(_Run(config, sites, True, nodes)) as run:
        partition(np.zeros(0, int), config.partition, nodes, config.seed)
        sampled = max(1, int(nodes * config.fraction_train))
        run.strategy.lanes(1, [Client(node, node) for node in range(sampled)])


def _sites_of_stored_run(config: RunConfig) -> Task | None:
    """Return what the sites once agreed on, if they have their own data. Some may be away now."""
    stored, about = stored_run(config.output_dir)
    check_unchanged(config, stored)
    task = Task.model_validate(about["task"])
    return task if task.own_data else None


class _Run:
    """Scores and saves each round's model. `sites` describes the sites' own data, if any."""

    def __init__(self, config: RunConfig, sites: Task | None, simulated: bool, nodes: int) -> None:
        data = None
        if sites:
            task = sites
        else:
            records = read(config.dataset, **config.reading)
            task = Task.of(records, config)
            data = records.encode(task)
        self._notes = data.notes if data else []
        with Stream(config.seed):
            model = build_model(config, task)
        self._arrays = ArrayRecord(model.state_dict())
        _check_fit(model, config, task)
        self._config = config = _with_defaults(config, model, task, nodes)
        self._task = task
        self.strategy = strategy = build_strategy(config, model, task, simulated)
        at_sites = data is None or strategy.setup.terms.whole_at_sites
        self._test = data.test.to(server_device()) if data and not at_sites else None
        self._model = model.to(server_device())
        self._whole = split(model, None)  # Runs channels-last where that is safe.
        self._directory = RunDirectory(config, task, not strategy.setup.terms.whole_at_sites)
        strategy.fraction_evaluate = float(at_sites)
        strategy.on_start, strategy.on_round = self._directory.begin, self._after_round
        strategy.output_dir = self._directory.path

    def start(self, grid: Grid) -> None:
        config = self._config
        cut = f", cut after {self.strategy.setup.terms.cut}" if config.is_split else ""
        print(
            f"{config.strategy} with {config.model}{cut}: {self._task.samples:,} samples with "
            f"{self._task}",
            flush=True,
        )
        for note in self._notes:
            print(note, flush=True)
        if config.strategy != "centralized":
            sent = self.strategy.statement(labels=config.loss_on == "server")
            described = ["a description of its data, once"] * self._task.own_data
            print("\n  - ".join(["Each site sends:", *described, *sent]), flush=True)
        settings = ConfigRecord({TASK: self._task.model_dump_json()})
        rounds = config.num_server_rounds
        self.strategy.start(grid, self._arrays, rounds, _ROUND_TIMEOUT, settings, settings)
        for site, path in self.strategy.site_models.items():
            print(f"Site {site} has its model in {path}", flush=True)
        print(f"The run is in {self._directory.path}", flush=True)

    def close(self) -> None:
        self._directory.close()

    def _after_round(self, number: int, arrays: ArrayRecord) -> None:
        state = arrays.to_torch_state_dict()
        training = self.strategy.latest[MessageType.TRAIN]
        meter, clock = Meter(), self.strategy.clock
        if self._config.strategy != "centralized":
            for outcome in self.strategy.latest.values():
                meter.add(outcome.meter)
        trained = self.strategy.client_metrics(MessageType.TRAIN)
        reports = self._evaluate(number, state)
        scores = scoring.summarise(reports.values())
        if not all(map(math.isfinite, [*scores.values(), cast(float, trained.get("loss", 0))])):
            raise SplitError(
                f"Training diverged in round {number}: lower learning-rate, which is "
                f"{self._config.learning_rate:g}."
            )
        metrics = {
            "round": number,
            **scores,
            **{
                "epsilon" if self._config.dp else "train_loss": trained.get(
                    "epsilon", trained.get("loss")
                )
            },
            "samples": round(sum(turn.weight or 0 for turn in training.turns)),
            **({"scored": trained["scored"]} if "scored" in trained else {}),
            "failures": sum(turn.failure is not None for turn in training.turns),
            "lost": [
                {"client": client, "in": kind, "reason": reason}
                for kind, outcome in self.strategy.latest.items()
                for client, reason in sorted(outcome.lost.items())
            ],
            "train_seconds": training.seconds,
            **({"simulated_seconds": clock.seconds} if clock else {}),
            "bytes_up": meter.up.total(),
            "bytes_down": meter.down.total(),
            "traffic": {
                "up": dict(sorted((+meter.up).items())),
                "down": dict(sorted((+meter.down).items())),
            },
        }
        tables = {who: scoring.as_table(report, self._task) for who, report in reports.items()}
        if clock:
            self._directory.add_timeline({"round": number, **clock.timeline.as_dict()})
        self._directory.add_round(metrics, state, tables)

    def _evaluate(self, number: int, state: dict[str, torch.Tensor]) -> dict[str, Any]:
        if self._test is None:
            outcome = self.strategy.latest.get(MessageType.EVALUATE)
            turns = sorted(outcome.turns if outcome else [], key=lambda t: t.client.id)
            return {f"site {t.client.id}": t.reply.content["metrics"] for t in turns if t.reply}
        self._model.load_state_dict(state)
        self._model.eval()
        with Stream(self._config.seed):
            return {
                "all": scoring.evaluate(self._whole, self._test, self._config, self._task, number)
            }


def _with_defaults(config: RunConfig, model: nn.Module, task: Task, nodes: int) -> RunConfig:
    """Fill in the keys whose defaults depend on the data and the model."""
    found = {"model": model_name(config, task)}
    if isinstance(model, BuiltIn):
        found["cut"] = config.cut or model.default_cut
        found["tail"] = config.tail or ("out" if config.strategy == "fslearning" else "")
    config = config.model_copy(update=found)
    if config.cut != "auto":
        return config
    cut = planned_cut(config, model, task, nodes) if config.is_split else ""
    decided = config.model_copy(update={"cut": cut, "client_memory": ""})
    return _with_defaults(decided, model, task, nodes)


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
