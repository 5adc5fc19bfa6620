"""A data set: first as a reader found it, then as tensors under a schema."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flwr_split.data.given import Given
from flwr_split.data.labels import Labels
from flwr_split.data.reading import Reading
from flwr_split.data.schema import Cohort, Schema
from flwr_split.data.store import Stored
from flwr_split.errors import ConfigError

_HELD_OUT = 0.2
_BATCH_VALUES = 2**18  # Input values in a batch for scoring; larger ones leave the cache.
_FOR_EACH_RECORD = (
    "A patient has several training records: the privacy guarantee is for each record, not for "
    "each patient."
)


@dataclass(frozen=True)
class Samples:
    """Inputs, as float32 or as uint8 pixels, and labels: class numbers or rows of targets."""

    inputs: Tensor | Stored
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Tensor | slice) -> "Samples":
        """Return some of the samples."""
        return Samples(self.inputs[indices], self.labels[indices])

    def to(self, device: torch.device) -> "Samples":
        """Return the samples, ready to be fed on a device. Files are decoded by now."""
        return Samples(self.inputs.to(device), self.labels.to(device))

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return what a model is fed: pixels run from 0 to 1, other inputs are unchanged."""
        indices = indices.to(self.inputs.device)
        inputs = self.inputs.index_select(0, indices)
        if inputs.dtype == torch.uint8:
            inputs = inputs.float().div_(255)
        return inputs, self.labels.index_select(0, indices)

    def in_order(self) -> tuple[Tensor, ...]:
        """Return the indices of batches that cover the samples, for scoring."""
        size = max(1, _BATCH_VALUES // self.inputs.shape[1:].numel())
        return torch.arange(len(self)).split(size)


class Inputs(Protocol):
    """A table's columns, files or arrays, not yet in the form that a model takes."""

    def describe(self, cohort: Cohort, given: Given) -> dict[str, Any]:
        """Return the inputs' part of the schema."""

    def encode(self, schema: Schema, notes: list[str]) -> Tensor | Stored:
        """Return all inputs in the schema's form, and note what had to be filled in."""


@dataclass(frozen=True)
class Dataset:
    """Training and held-out samples. `notes` say what was left out or filled in."""

    train: Samples
    test: Samples
    schema: Schema
    records: "Records"
    notes: list[str]

    @property
    def outputs(self) -> int:
        """The number of classes or targets."""
        return self.schema.outputs

    @property
    def regression(self) -> bool:
        """Whether the labels are quantities."""
        return self.schema.regression


@dataclass
class Records:
    """What a reader found. If `held_out` does not mark any samples, a fifth is held out."""

    source: str
    inputs: Inputs
    labels: Labels
    held_out: NDArray[np.bool_] | None = None
    groups: NDArray[Any] | None = None
    notes: list[str] = field(default_factory=list)
    reading: Reading = field(default_factory=Reading)

    def __post_init__(self) -> None:
        count = len(self.labels.values)
        groups = np.arange(count) if self.groups is None else self.groups
        found, self.patients = np.unique(groups, return_inverse=True)
        held_out = self.held_out
        if held_out is None or not held_out.any():  # The same in every run.
            shuffled = np.random.default_rng(0).permutation(len(found))
            held_out = np.isin(self.patients, shuffled[: round(len(found) * _HELD_OUT)])
        self.train, self.test = np.flatnonzero(~held_out), np.flatnonzero(held_out)
        if not len(self.test):
            self.notes.append("There are too few patients to hold any out, so nothing is scored.")
        both = self.test[np.isin(self.patients[self.test], self.patients[self.train])]
        if len(both):
            raise ConfigError(
                f"{self.labels.place(both[0])} is held out, but its patient is among the training "
                "samples too: put each patient on one side, or remove the split. If they are "
                'different patients, set group="none".'
            )
        self._latest: Dataset | None = None

    def describe(self, private: bool = False, count_classes: bool = False) -> Schema:
        """Return the schema. A `private` one is fit to leave the site."""
        cohort = Cohort(self.train, self.patients, private)
        given = Given(self.reading)
        parts = self.inputs.describe(cohort, given)
        parts |= self.labels.describe(cohort, given, count_classes)
        given.check()
        return Schema(samples=len(self.train), dp=given.dp, **parts)

    def inspect(self, schema: Schema) -> list[str]:
        """Decode every file, so that a damaged one is found before training; return the notes."""
        notes = self._notes(schema)
        if schema.kind == "table":  # A site's own columns may be too small to tell the server of.
            schema = self.describe()
        self.inputs.encode(schema, notes).to(torch.device("cpu"))
        if schema.regression:
            self.labels.encode(schema, self.train, notes)
        return notes

    def encode(self, schema: Schema) -> Dataset:
        """Return the samples in a schema's form: their own, or one that sites agreed on."""
        data = self._latest
        if data is None or data.schema != schema:
            notes = self._notes(schema)
            inputs = self.inputs.encode(schema, notes)
            samples = Samples(inputs, self.labels.encode(schema, self.train, notes))
            train, test = (samples.take(_without_copy(rows)) for rows in (self.train, self.test))
            self._latest = data = Dataset(train, test, schema, self, notes)
        return data

    def _notes(self, schema: Schema) -> list[str]:
        several = schema.dp and len(np.unique(self.patients[self.train])) < len(self.train)
        return [*self.notes, *[_FOR_EACH_RECORD] * several]


def _without_copy(rows: NDArray[np.intp]) -> Tensor | slice:
    adjacent = len(rows) and rows[-1] - rows[0] + 1 == len(rows)
    return slice(rows[0], rows[-1] + 1) if adjacent else torch.from_numpy(rows)
