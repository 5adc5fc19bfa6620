"""What is to be learned, as far as the server and all clients must agree on it, and by what."""

from typing import Literal, Self

import torch
from torch import Tensor, nn

from flwr_split.app.config import RunConfig
from flwr_split.app.naming import build_named
from flwr_split.data import Dataset, Records, Schema

TASK = "task"
"""The key under which a task travels in a Flower message's config."""


class Task(Schema):
    """A data set's schema. `own_data` says that it is made of files which stay at their sites."""

    own_data: bool = False

    @classmethod
    def of(cls, data: Dataset | Records, config: RunConfig, own_data: bool = False) -> Self:
        """Describe a data set. Of a site's own data, only what may leave the site is said."""
        records = data.records if isinstance(data, Dataset) else data
        schema = records.describe(own_data, count_classes=config.class_weights == "balanced")
        # Built-in models scale their inputs themselves.
        schema.standardize = schema.kind == "table" and ":" in config.model
        return cls(**dict(schema), own_data=own_data)

    @property
    def loss(self) -> str:
        """The name of the loss."""
        return "mse" if self.regression else "cross-entropy"

    def class_weights(self) -> list[float] | None:
        """Return weights that make all classes count alike, with a mean of 1 over the samples."""
        counts = self.class_counts
        present = sum(count > 0 for count in counts)
        return [sum(counts) / (present * count) if count else 0.0 for count in counts] or None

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
    model = build_named(name, task.shape, task.outputs, task.regression)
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
