"""What is to be learned, as far as the server and all clients must agree on it, and by what."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from flwr_split.app.config import RunConfig
from flwr_split.cut import check_model
from flwr_split.data import Dataset
from flwr_split.errors import ConfigError, did_you_mean, one_line
from flwr_split.messages import Note
from flwr_split.nn import MODELS

_FEWEST_FOR_MOMENTS = 10


@dataclass
class Task(Note):
    """The form of a data set.

    `moments` holds the mean and the mean square of each of the "inputs", if they are rows,
    and of each of the "labels", if they are quantities. Very small data sets give none away.
    It holds each of the "classes" share of the samples only if class weights are asked for.
    """

    shape: list[int]
    outputs: int
    regression: bool
    names: list[str]
    features: list[str]
    samples: int
    moments: dict[str, list[list[float]]]
    own_data: bool = False

    @classmethod
    def of(cls, data: Dataset, config: RunConfig, own_data: bool = False) -> Self:
        """Describe a data set."""
        inputs, labels = data.train.inputs, data.train.labels
        moments = {
            name: [rows.double().mean(0).tolist(), rows.double().square().mean(0).tolist()]
            for name, rows in (("inputs", inputs), ("labels", labels))
            if rows.dim() == 2 and len(rows) >= _FEWEST_FOR_MOMENTS
        }
        form = (list(inputs.shape[1:]), data.outputs, data.regression, list(data.names))
        if config.class_weights == "balanced" and not data.regression and len(labels):
            moments["classes"] = [(labels.bincount(minlength=data.outputs) / len(labels)).tolist()]
        return cls(*form, list(data.features), len(labels), moments, own_data)

    @classmethod
    def merge(cls, tasks: Sequence["Task"]) -> Self:
        """Describe the union of the sites' data sets."""
        first = max(tasks, key=lambda task: task.outputs)
        for task in tasks:
            first.check_covers(task)
        moments = {}
        for name in {name for task in tasks for name in task.moments}:
            known = [task for task in tasks if name in task.moments]
            shares = torch.tensor([task.samples for task in known], dtype=torch.float64)
            rows = [torch.tensor(task.moments[name], dtype=torch.float64).T for task in known]
            values = nn.utils.rnn.pad_sequence(
                rows, batch_first=True
            ).mT  # A site may lack classes.
            moments[name] = torch.tensordot(shares / shares.sum(), values, dims=1).tolist()
        form = (first.shape, first.outputs, first.regression, first.names)
        samples = sum(task.samples for task in tasks)
        return cls(*form, first.features, samples, moments, any(task.own_data for task in tasks))

    def check_covers(self, other: "Task") -> None:
        """Refuse a site's data if a model for this task cannot learn from it."""
        fits = other.outputs == self.outputs if self.regression else other.outputs <= self.outputs
        if not fits or any(
            vars(self)[k] != vars(other)[k] for k in ("shape", "regression", "names", "features")
        ):
            raise ConfigError(
                f"The sites' data differ: one has {self}, another {other}. Prepare them alike."
            )

    @property
    def loss(self) -> str:
        """The name of the loss."""
        return "mse" if self.regression else "cross-entropy"

    def class_weights(self) -> list[float] | None:
        """Return weights that make all classes count alike, with a mean of 1 over the samples."""
        if "classes" not in self.moments:
            return None
        shares = self.moments["classes"][0]
        present = sum(share > 0 for share in shares)
        return [1 / (present * share) if share else 0.0 for share in shares]

    def spread(self, name: str) -> tuple[Tensor, Tensor] | None:
        """Return the mean and standard deviation of the "inputs" or "labels", if known."""
        if name not in self.moments:
            return None
        mean, square = torch.tensor(self.moments[name], dtype=torch.float64)
        variance = square - mean.square()
        return mean, torch.where(variance > 1e-12 * square, variance.sqrt(), 1)

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape))
        names = f" ({', '.join(self.names[:12])})" if self.names else ""
        labels = f"{self.outputs} target(s)" if self.regression else f"{self.outputs} classes"
        if self.features:
            shape += f" ({', '.join(self.features[:20])}{', ...' * (len(self.features) > 20)})"
        return f"inputs of {shape} and {labels}{names}"


def model_name(config: RunConfig, task: Task) -> str:
    """Return the model that was asked for, or the built-in one that fits the data."""
    if config.model or len(task.shape) == 1:
        return config.model or "mlp"
    name = "lenet3d" if len(task.shape) == 4 else "cnn"
    return f"{name}-tensor" if config.strategy == "fslearning" else name


def build_model(config: RunConfig, task: Task) -> nn.Module:
    """Return a new model. Built-in ones carry the scaling of inputs and targets as buffers."""
    name = model_name(config, task)
    if ":" in name:
        return _build_users_model(name)
    if name not in MODELS:
        raise ConfigError(
            f"There is no built-in model {name!r}{did_you_mean(name, MODELS)}: use "
            f"{', '.join(MODELS)}, or your own as package.module:callable."
        )
    model: nn.Module = MODELS[name](task.shape, task.outputs, task.regression)
    state = model.state_dict()
    if "standardize.scale" in state and (spread := task.spread("inputs")):
        state["standardize.scale"].copy_(1 / spread[1])
        state["standardize.shift"].copy_(-spread[0] / spread[1])
    if spread := task.spread("labels"):
        state["target_units.shift"].copy_(spread[0])
        state["target_units.scale"].copy_(spread[1])
    return model


def _build_users_model(name: str) -> nn.Module:
    try:
        model = pkgutil.resolve_name(name)()
    except Exception as error:
        raise ConfigError(
            f"model={name!r} cannot be built ({one_line(error)}): name a callable that can be "
            "imported and takes no arguments."
        ) from None
    check_model(model)
    return model
