"""A node's data: all of its own data set, or else its part of the run's."""

import functools

import torch
from flwr.app import Context

from flwr_split.app.config import PARTITION_ID, RunConfig
from flwr_split.app.task import Task
from flwr_split.client import lane_device
from flwr_split.client.site import log_sent, state_dir
from flwr_split.data import Records, Samples, partition, read
from flwr_split.errors import ConfigError, SplitError
from flwr_split.privacy.rules import Rules
from flwr_split.privacy.terms import Terms

# The run config's keys that a node's config may add to, or set, for its own files.
_LISTS = {"ignore", "keep", "categorical"}
_SITE_KEYS = {"dataset", "target", "group", "decimal", *_LISTS}


class Node:
    """Reads what a node's config and the run config name."""

    def __init__(self, context: Context) -> None:
        settings = context.node_config
        self._at_a_site = "dataset" in settings
        own = {key: settings[key] for key in _SITE_KEYS if key in settings and self._at_a_site}
        for key in _LISTS.intersection(own):
            own[key] = f"{context.run_config.get(key, '')},{own[key]}"
        self.config = config = RunConfig.parse({**context.run_config, **own})
        if not self._at_a_site and not {"partition-id", "num-partitions"} <= settings.keys():
            raise ConfigError(
                "A SuperNode has no data: start it with --node-config 'dataset=\"PATH\"', or with "
                "'partition-id=0 num-partitions=2' for a part of the run's data set."
            )
        self._own_data = self._at_a_site or config.file_for_each_node
        self._part = int(settings.get("partition-id", 0))
        self._parts = int(settings.get("num-partitions", 1))
        if not self._own_data and not 0 <= self._part < self._parts:
            raise ConfigError(f"partition-id={self._part} is not from 0 to {self._parts - 1}.")
        self.device = lane_device()
        self._context = context

    def check_rules(self) -> None:
        """Refuse a run that breaks the site's rules on privacy, before its data is described."""
        terms = Terms(None, dp=self.config.dp, encrypt=self.config.encrypt or None)
        try:
            Rules.of(self._context.node_config, strictly=True).check(terms)
        except SplitError as error:
            log_sent(self._context, event="refused", reason=str(error))
            raise

    def describe(self, agreed: Task | None) -> Task:
        """Return what may be said of the data, after making sure that all of it can be read."""
        records = self._records()
        if agreed:
            records.encode(agreed)
            return agreed
        task = Task.of(records, self.config, own_data=True)
        if self._own_data:
            for note in records.inspect(task):
                print(f"{records.source}: {note}", flush=True)
        return task.model_copy(update={"own_data": self._own_data})

    def samples(self, task: Task, held_out: bool) -> Samples:
        """Return the node's training or held-out samples, in the task's form."""
        data = self._records().encode(task)
        samples = data.test if held_out else data.train
        if not self._own_data and self.config.strategy != "centralized":
            spec = "iid" if held_out else self.config.partition
            parts = _partition(samples.labels, spec, self._parts, self.config.seed)
            samples = samples.take(parts[self._part])
        return samples.to(self.device)

    def _records(self) -> Records:
        source, reading = self.config.dataset, self.config.reading
        if not self._own_data:
            return read(source, **reading)
        source = source.replace(PARTITION_ID, str(self._part))
        # A SuperNode starts a new process for every message.
        cache = str(state_dir(self._context) / "resized") if self._at_a_site else ""
        known, node = _records_of_run(self._context.run_id), self._context.node_id
        if node not in known:
            known[node] = read(source, **reading, one_of_several=True, cache=cache)
        return known[node]


@functools.lru_cache(maxsize=1)
def _records_of_run(_: int) -> dict[int, Records]:
    """Return the data of this process's nodes, which is kept until another run starts."""
    return {}


@functools.lru_cache(maxsize=2)
def _partition(labels: torch.Tensor, spec: str, parts: int, seed: int) -> list[torch.Tensor]:
    return [torch.from_numpy(part) for part in partition(labels.numpy(), spec, parts, seed)]
