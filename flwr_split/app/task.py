"""What is to be learned, as far as the server and all clients must agree on it, and by what."""

from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from flwr_split.app.config import RunConfig
from flwr_split.app.naming import build_named
from flwr_split.data import Dataset, Records, Schema
from flwr_split.errors import ConfigError
from flwr_split.nn import BuiltIn

TASK = "task"
"""The key under which a task travels in a Flower message's config."""


class Task(Schema):
    """A data set's schema. `own_data` says that it is made of files which stay at their sites."""

    own_data: bool = False
    weights: tuple[float, ...] = ()  # The classes', if the run config lists them.

    @classmethod
    def of(cls, data: Dataset | Records, config: RunConfig, own_data: bool = False) -> Self:
        """Describe a data set. Of a site's own data, only what may leave the site is said."""
        records = data.records if isinstance(data, Dataset) else data
        balanced = config.class_weights == "balanced"
        if config.dp_epsilon and balanced:
            raise ConfigError(
                'class-weights="balanced" counts the records\' classes, which dp-epsilon forbids: '
                'give a number for each class, as in "1,3.5".'
            )
        if config.dp_epsilon and not records.reading.dp_epsilon:
            raise ConfigError(f"{records.source} was read without dp-epsilon: read it with it.")
        schema = records.describe(own_data, count_classes=balanced)
        # Built-in models scale their inputs themselves.
        schema.standardize = schema.kind == "table" and ":" in config.model
        weights = (
            [] if balanced or config.class_weights == "none" else config.class_weights.split(",")
        )
        return cls(**dict(schema), own_data=own_data, weights=tuple(map(float, weights)))

    def model_arguments(self) -> dict[str, Any]:
        """Return what a built-in model is made with. BatchNorm mixes records, so `dp` has none."""
        return self.model_dump(include={"shape", "outputs", "regression"}) | {"group_norm": self.dp}

    @property
    def loss(self) -> str:
        """The name of the loss."""
        return "mse" if self.regression else "cross-entropy"

    def class_weights(self) -> list[float] | None:
        """Return the listed weights, or balanced ones with a mean of 1 over the samples."""
        if self.weights:
            if self.regression or len(self.weights) != self.outputs or not any(self.weights):
                raise ConfigError(
                    f"class-weights has {len(self.weights)} numbers for data with {self}: give one "
                    "for each class, not all 0, or remove it."
                )
            return list(self.weights)
        counts = self.class_counts
        present = sum(count > 0 for count in counts)
        return [sum(counts) / (present * count) if count else 0.0 for count in counts] or None

    def gradient_unit(self, model: nn.Module) -> float:
        """Return what scales a built-in model's gradients, as it predicts in the target's units."""
        spread = self.spread("labels") if isinstance(model, BuiltIn) else None
        return spread[1].square().mean().item() if spread else 1.0

    def spread(self, name: Literal["inputs", "labels"]) -> tuple[Tensor, Tensor] | None:
        """Return the mean and standard deviation of rows of inputs, or of quantities."""
        if not (moments := self.inputs if name == "inputs" else self.targets):
            return None
        mean, scale = torch.tensor([[m.mean, m.scale] for m in moments], dtype=torch.float64).T
        return mean, scale


def model_name(config: RunConfig, task: Task) -> str:
    """Return the model that was asked for, or the built-in one that fits the data."""
    if config.model or len(task.shape) == 1:
        return config.model or "mlp"
    name = "lenet3d" if len(task.shape) == 4 else "cnn"
    return f"{name}-tensor" if config.strategy == "fslearning" else name


def build_model(config: RunConfig, task: Task) -> nn.Module:
    """Return a new model. Built-in ones carry the scaling of inputs and targets as buffers."""
    name = model_name(config, task)
    task.class_weights()  # Only now are all sites' classes known, and no turn has started.
    model = build_named(name, **task.model_arguments())
    if ":" in name:
        return model
    state = model.state_dict()
    if "standardize.scale" in state and (spread := task.spread("inputs")):
        state["standardize.scale"].copy_(1 / spread[1])
        state["standardize.shift"].copy_(-spread[0] / spread[1])
    if spread := task.spread("labels"):
        state["target_units.shift"].copy_(spread[0])
        state["target_units.scale"].copy_(spread[1])
    return model
