"""The built-in ClientApp."""

import functools
from typing import cast

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from flwr_split.app import loops, scoring
from flwr_split.app.config import RunConfig
from flwr_split.app.task import Task, build_model
from flwr_split.client import attach, split_mod
from flwr_split.data import Dataset, Samples, load, partition
from flwr_split.errors import ConfigError, SplitError
from flwr_split.hardware import device_for, keep_freed_memory
from flwr_split.messages import Failure

app = ClientApp(mods=[split_mod])


@app.query()
def describe(msg: Message, context: Context) -> Message:
    """Tell the server the form of this node's data."""
    try:
        node = _Node(context)
        content = Task.of(node.data, node.config, node.own_data).write(RecordDict())
    except SplitError as error:
        content = Failure(str(error)).write(RecordDict())
    return Message(content, reply_to=msg)


@app.train()
def train(msg: Message, context: Context) -> Message:
    """Take one turn."""
    keep_freed_memory()
    node = _Node(context)
    samples = node.share(node.data.train, node.config.partition)
    model, task = node.attach(msg)
    metrics = loops.train(model, samples, node.config, task, _round_of(msg))
    arrays = ArrayRecord(model.state_dict())
    return Message(
        RecordDict({"arrays": arrays, "metrics": MetricRecord({**metrics})}), reply_to=msg
    )


@app.evaluate()
def evaluate(msg: Message, context: Context) -> Message:
    """Evaluate the round's model on this node's held-out data."""
    node = _Node(context)
    samples = node.share(node.data.test, "iid")
    model, task = node.attach(msg)
    metrics = scoring.evaluate(model.eval(), samples, node.config, task, _round_of(msg))
    return Message(RecordDict({"metrics": MetricRecord({**metrics})}), reply_to=msg)


def _round_of(msg: Message) -> int:
    return cast(int, msg.content["config"]["server-round"])


class _Node:
    """A node's data: all of its own data set, or else its part of the run's."""

    def __init__(self, context: Context) -> None:
        self.config = config = RunConfig.parse(context.run_config)
        settings = context.node_config
        self.own_data = "dataset" in settings
        if not self.own_data and not {"partition-id", "num-partitions"} <= settings.keys():
            raise ConfigError(
                "A SuperNode has no data: start it with --node-config 'dataset=\"PATH\"', or with "
                "'partition-id=0 num-partitions=2' for a part of the run's data set."
            )
        self._part = int(settings.get("partition-id", 0))
        self._parts = int(settings.get("num-partitions", 1))
        if not self.own_data and not 0 <= self._part < self._parts:
            raise ConfigError(f"partition-id={self._part} is not from 0 to {self._parts - 1}.")
        self._device = device_for(self._part)
        source = str(settings.get("dataset", config.dataset))
        self.data: Dataset = load(source, **config.reading)

    def share(self, samples: Samples, spec: str) -> Samples:
        if self.own_data or self.config.strategy == "centralized":
            return samples.to(self._device)
        parts = _partition(samples.labels, spec, self._parts, self.config.seed)
        return samples.take(parts[self._part]).to(self._device)

    def attach(self, msg: Message) -> tuple[nn.Module, Task]:
        task = Task.from_bytes(msg.content["config"]["task"])  # type: ignore[arg-type]
        if self.own_data:
            task.check_covers(Task.of(self.data, self.config))
        return attach(build_model(self.config, task), msg).to(self._device), task


@functools.lru_cache(maxsize=2)
def _partition(labels: torch.Tensor, spec: str, parts: int, seed: int) -> list[torch.Tensor]:
    return [torch.from_numpy(part) for part in partition(labels.numpy(), spec, parts, seed)]
