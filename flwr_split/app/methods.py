"""Turns a run config into a strategy. The baselines use the same engine, with no cut."""

from typing import Any

import torch
from torch import nn

from flwr_split.app.config import RunConfig
from flwr_split.app.task import Task
from flwr_split.errors import ConfigError
from flwr_split.strategies import GSFL, Client, Lane, SplitFed, SplitLearning, SplitStrategy


class _Centralized(SplitStrategy):
    """One client, which takes all the data."""

    def lanes(self, server_round: int, clients: list[Client]) -> list[Lane]:
        return [Lane(clients[:1])]


def build_strategy(
    config: RunConfig, model: nn.Module, task: Task, simulated: bool
) -> SplitStrategy:
    """Return the strategy that the config names."""
    options: dict[str, Any] = {
        "seed": config.seed,
        "fraction_train": config.fraction_train,
        "min_train_nodes": 1,
        "min_available_nodes": 1 if simulated else config.min_nodes,
        "link_address": config.link_address,
        "link_public_address": config.link_public_address or None,
        "min_evaluate_nodes": 1,
    }
    if config.strategy == "centralized":
        if task.own_data:
            raise ConfigError("The sites keep their own data, so choose a strategy that federates.")
        return _Centralized(model, None, **options)
    if config.strategy == "fedavg":
        return SplitFed(model, None, **options)
    cut = (model, config.cut, config.tail or None)
    options |= {"example": torch.zeros(2, *task.shape), "codec": config.codec}
    if config.strategy == "split-learning":
        return SplitLearning(*cut, **options)
    if config.strategy == "gsfl":
        return GSFL(*cut, groups=config.groups, **options)
    version = int(config.strategy[-1])
    return SplitFed(*cut, version=version, interleave=config.interleave, **options)
