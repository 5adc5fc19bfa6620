"""Turns a run config into a strategy. The baselines use the same engine, with no cut."""

import math
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from inspect import isabstract
from typing import Any

import torch
from flwr.app import MetricRecord
from torch import nn

from flwr_split.app.config import RunConfig
from flwr_split.app.task import Task
from flwr_split.errors import ConfigError, one_line
from flwr_split.network import AutoCut
from flwr_split.privacy.terms import Terms
from flwr_split.strategies import (
    GSFL,
    Client,
    FSLearning,
    Lane,
    LocalLoss,
    MultiSite,
    SplitFed,
    SplitLearning,
    SplitStrategy,
)
from flwr_split.strategies.auto_cut import auto_cut

_PLAIN: dict[str, Callable[..., SplitStrategy]] = {
    "split-learning": SplitLearning,
    "multi-site": MultiSite,
    "fslearning": FSLearning,
    "local-loss": LocalLoss,
}


class _Centralized(SplitStrategy):
    """One client, which takes all the data."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, None, **options)
        if self.clock:
            self.clock.on_server = True

    def lanes(self, server_round: int, clients: list[Client]) -> list[Lane]:
        return [Lane(clients[:1])]


def build_strategy(
    config: RunConfig, model: nn.Module, task: Task, simulated: bool
) -> SplitStrategy:
    """Return the strategy that the config names."""
    dp = config.dp
    options: dict[str, Any] = {
        "seed": config.seed,
        "fraction_train": config.fraction_train,
        "min_train_nodes": 1,
        "min_available_nodes": 1 if simulated else config.min_nodes,
        "link_address": config.link_address,
        "link_public_address": config.link_public_address or None,
        "link_certificate": config.link_certificate or None,
        "link_key": config.link_key or None,
        "turn_timeout": config.turn_timeout or None,
        "min_turns": config.min_turns,
        "resume": config.resume,
        "dp": dp and replace(dp, clip=dp.clip * task.gradient_unit(model)),
        "encrypt": config.encrypt or None,
        "network": config.network or None,
        "example": torch.zeros(2, *task.shape),
        "min_evaluate_nodes": 1,
        "evaluate_metrics_aggr_fn": lambda *_: MetricRecord(),  # The app reads each site's own.
    }
    if config.dp_epsilon and config.dp_mode == "local" and task.regression:
        raise ConfigError('Local DP randomizes classes, not quantities: use dp-mode="sgd".')
    if config.strategy == "centralized":
        if task.own_data:
            raise ConfigError("The sites keep their own data, so choose a strategy that federates.")
        return _Centralized(model, **options)
    if config.strategy == "fedavg":
        return SplitFed(model, None, **options)
    cut = (model, config.cut, config.tail or None)
    options |= {"codec": config.codec, "micro_batches": config.micro_batches}
    if config.selecting and task.regression:
        raise ConfigError("Selection is for classes, not for quantities: remove selection.")
    options |= config.selecting
    if config.heads:
        options["heads"] = config.heads
    if config.strategy == "local-loss" and task.regression:
        raise ConfigError("local-loss is for classes, not for quantities: choose another strategy.")
    if ":" in config.strategy:
        options |= {} if config.groups == "auto" else {"groups": config.groups}
        options |= {} if config.grouping == "order" else {"grouping": config.grouping}
        try:
            return _users_strategy(config.strategy)(*cut, **options)
        except TypeError as error:
            raise ConfigError(
                f"strategy={config.strategy!r} cannot be built ({error}): let it take the "
                "arguments of SplitStrategy, and set no key that it lacks."
            ) from None
    if config.strategy in _PLAIN:
        return _PLAIN[config.strategy](*cut, **options)
    if config.strategy == "gsfl":
        return GSFL(*cut, groups=config.groups, grouping=config.grouping, **options)
    version = int(config.strategy[-1])
    return SplitFed(*cut, version=version, interleave=config.interleave, **options)


def planned_cut(config: RunConfig, model: nn.Module, task: Task, nodes: int) -> str:
    """Return what `cut="auto"` stands for, if the nodes have equal parts of the data."""
    clients = max(1, int(nodes * config.fraction_train))
    by_root = (config.strategy, config.groups) == ("gsfl", "auto")
    groups = math.ceil(math.sqrt(clients)) if by_root else config.lanes(clients)
    share = (config.selection_budget or 0.5) if config.selecting else 1
    whole = math.ceil(task.samples / nodes * share) * config.local_epochs
    samples = config.local_steps * config.batch_size or whole or AutoCut.samples
    return auto_cut(
        AutoCut(clients, groups, samples, config.client_memory or None, config.loss_on),
        model,
        torch.zeros(config.batch_size, *task.shape),
        Terms(None, config.tail or None, encrypt=config.encrypt or None),
        config.codec,
        config.network or None,
        config.seed,
        config.output_dir if config.resume else None,
    )


def _users_strategy(name: str) -> type[SplitStrategy]:
    try:
        kind = pkgutil.resolve_name(name)
    except Exception as error:
        raise ConfigError(f"strategy={name!r} cannot be imported ({one_line(error)}).") from None
    if not (isinstance(kind, type) and issubclass(kind, SplitStrategy)) or isabstract(kind):
        raise ConfigError(f"strategy={name!r} is no subclass of SplitStrategy that has lanes().")
    return kind
