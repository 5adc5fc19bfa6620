"""A data set in memory, and the checks that every reader's arrays go through."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flwr_split.errors import ConfigError

MAX_CLASSES = 10_000
_HELD_OUT = 0.2
FEW_VALUES = 20


class Reading(NamedTuple):
    """How to read a data set. The fields are the run config's keys of the same names."""

    target: str = ""
    task: str = "auto"
    ignore: str = ""
    evaluate_on: str = "test"

    def choose_held_out(self, source: str, available: Container[str]) -> str | None:
        """Return "test" or "val", or None if the data has neither."""
        if self.evaluate_on == "val" and "val" not in available:
            raise ConfigError(f'{source} has no validation split: remove evaluate-on="val".')
        return next((name for name in (self.evaluate_on, "val") if name in available), None)


class Arrays(NamedTuple):
    """One split as a reader found it: inputs with channels first, and labels."""

    inputs: NDArray[Any]
    labels: NDArray[Any]
    groups: NDArray[Any] | None = None


@dataclass(frozen=True)
class Samples:
    """Inputs, as float32 or as uint8 pixels, and labels: class numbers or rows of targets."""

    inputs: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Tensor) -> "Samples":
        """Return some of the samples."""
        return Samples(self.inputs[indices], self.labels[indices])

    def to(self, device: torch.device) -> "Samples":
        """Return the samples on a device."""
        return Samples(self.inputs.to(device), self.labels.to(device))

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return what a model is fed: pixels run from 0 to 1, other inputs are unchanged."""
        indices = indices.to(self.inputs.device)
        inputs = self.inputs.index_select(0, indices)
        if inputs.dtype == torch.uint8:
            inputs = inputs.float().div_(255)
        return inputs, self.labels.index_select(0, indices)


@dataclass(frozen=True)
class Dataset:
    """Training and held-out samples. `names` are the classes' and `features` the columns'."""

    train: Samples
    test: Samples
    outputs: int
    names: tuple[str, ...] = ()
    features: tuple[str, ...] = ()

    @property
    def regression(self) -> bool:
        """Whether the labels are quantities."""
        return self.train.labels.is_floating_point()


def assemble(
    source: str,
    train: Arrays,
    test: Arrays | None,
    task: str,
    names: tuple[str, ...] = (),
    features: tuple[str, ...] = (),
) -> Dataset:
    """Check a reader's arrays and make a data set; without `test`, hold out a fifth."""
    splits = {"training": train} | ({"test": test} if test else {})
    for name, split in splits.items():
        _check(f"The {name} data in {source}", split, train)
    train_count = len(train.labels)
    labels = np.concatenate([_as_rows(split.labels) for split in splits.values()])
    if labels.dtype.kind in "OUS":
        found, labels = np.unique(labels.astype(str), return_inverse=True)
        names, labels = tuple(map(str, found)), labels.reshape(-1, 1)
    if _is_regression(source, labels, task, names):
        targets, outputs = torch.from_numpy(labels.astype(np.float32)), labels.shape[1]
    else:
        targets = torch.from_numpy(labels[:, 0].astype(np.int64))
        outputs = max(len(names), int(labels.max(initial=1)) + 1)
    samples = Samples(_as_tensor(train.inputs), targets[:train_count])
    if test:
        held_out = Samples(_as_tensor(test.inputs), targets[train_count:])
    else:
        held = torch.from_numpy(_hold_out(train_count, train.groups))
        samples, held_out = samples.take(~held), samples.take(held)
    return Dataset(samples, held_out, outputs, names, features)


def _check(what: str, split: Arrays, train: Arrays) -> None:
    inputs, labels, groups = split
    if groups is not None and groups.size != len(inputs):
        raise ConfigError(
            f"{what} has {len(inputs)} inputs but {groups.size} groups: give each one."
        )
    if inputs.dtype.kind not in "biuf":
        raise ConfigError(f"{what} has inputs of type {inputs.dtype}: they must be numbers.")
    if labels.ndim == 0 or len(inputs) != len(labels):
        raise ConfigError(
            f"{what} has {len(inputs)} inputs but labels of shape {labels.shape}: give each input "
            "one label."
        )
    for kind, ours, theirs in (
        ("inputs", _form(inputs), _form(train.inputs)),
        ("labels", _as_rows(labels).shape[1:], _as_rows(train.labels).shape[1:]),
    ):
        if ours != theirs:
            raise ConfigError(
                f"{what} has {kind} of {ours}, the training data of {theirs}: make them alike."
            )
    for kind, values in (("input", inputs), ("label", labels)):
        if values.dtype.kind == "f" and not (finite := _as_rows(np.isfinite(values)).all(1)).all():
            raise ConfigError(
                f"{what} has a missing or infinite {kind} in sample {finite.argmin()} (counting "
                "from 0): fill it in or drop the sample."
            )


def _form(inputs: NDArray[Any]) -> str:
    return f"shape {inputs.shape[1:]}{' (uint8 pixels)' * _are_pixels(inputs)}"


def _are_pixels(inputs: NDArray[Any]) -> bool:
    return inputs.dtype == np.uint8 and inputs.ndim > 2


def _as_rows(values: NDArray[Any]) -> NDArray[Any]:
    return values.reshape(len(values), int(np.prod(values.shape[1:])))


def _as_tensor(inputs: NDArray[Any]) -> Tensor:
    dtype = np.uint8 if _are_pixels(inputs) else np.float32
    return torch.from_numpy(np.require(inputs, dtype, ["C", "W"]))


def _is_regression(source: str, labels: NDArray[Any], task: str, names: tuple[str, ...]) -> bool:
    if task == "regression":
        if names:
            raise ConfigError(f'The labels in {source} name classes: remove task="regression".')
        return True
    whole = bool((labels == np.round(labels.astype(float))).all())
    if task == "auto" and labels.dtype.kind == "f":
        if whole and len(np.unique(labels)) <= FEW_VALUES:
            raise ConfigError(
                f"The labels in {source} are a few whole numbers stored as floats, which could be "
                'classes or quantities: set task="classification" or task="regression".'
            )
        return True
    if labels.shape[1] != 1:
        raise ConfigError(
            f"{source} has {labels.shape[1]} labels for each sample: give one class number each, "
            'or set task="regression".'
        )
    if not whole or labels.min(initial=0) < 0 or labels.max(initial=0) >= MAX_CLASSES:
        raise ConfigError(
            f"The labels in {source} run from {labels.min()} to {labels.max()}: classes are whole "
            f'numbers from 0 to {MAX_CLASSES - 1}. For quantities, set task="regression".'
        )
    return False


def _hold_out(count: int, groups: NDArray[Any] | None) -> NDArray[np.bool_]:
    """Choose the same fifth in every run, and keep each group on one side."""
    groups = np.arange(count) if groups is None else groups.reshape(count)
    shuffled = np.random.default_rng(0).permutation(np.unique(groups))
    return np.isin(groups, shuffled[: round(len(shuffled) * _HELD_OUT)])
