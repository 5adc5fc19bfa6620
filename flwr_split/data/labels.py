"""Labels as a reader found them, and their codes under an agreed schema."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flwr_split.data.given import Given
from flwr_split.data.reading import Reading, fold, listed
from flwr_split.data.schema import FEWEST_FOR_A_NAME, Cohort, Schema, clamp, some
from flwr_split.errors import ConfigError

MAX_CLASSES = 10_000
FEW_VALUES = 20
SET_TASK = 'set task="classification" or task="regression"'


@dataclass(frozen=True)
class Labels:
    """Rows of quantities, or class numbers. `place` says where a sample's label is written."""

    values: NDArray[Any]
    place: Callable[[int], str]
    names: tuple[str, ...] = ()
    declared: bool = False  # Whether the names are known without the records.
    title: str = "label"  # What `bounds` calls quantities.

    @classmethod
    def named(
        cls, codes: NDArray[Any], names: Sequence[str], place: Callable[[int], str], how: Reading
    ) -> "Labels":
        """Return classes with these names, or those that the run config declares."""
        if how.task == "regression":
            raise ConfigError(f'{place(0)} names a class: remove task="regression".')
        labels = cls(codes, place, tuple(names))
        if declared := listed(how.classes):
            return cls(labels._codes(declared), place, tuple(declared), declared=True)
        if len(names) > MAX_CLASSES or len(names) > max(FEW_VALUES, len(codes) / 2):
            raise ConfigError(
                f"{place(0)} is one of {len(names):,} different labels in {len(codes):,} samples, "
                "too many for classes: choose another target."
            )
        return labels

    @classmethod
    def of_texts(cls, texts: Sequence[str], place: Callable[[int], str], how: Reading) -> "Labels":
        """Return the classes that these texts name."""
        folded = {text: fold(text) for text in set(texts)}
        codes = {name: code for code, name in enumerate(in_order(set(folded.values())))}
        return cls.named(np.array([codes[folded[t]] for t in texts]), list(codes), place, how)

    @property
    def regression(self) -> bool:
        """Whether the labels are quantities."""
        return self.values.dtype.kind == "f"

    def describe(self, cohort: Cohort, given: Given, count_classes: bool) -> dict[str, Any]:
        """Return the labels' part of the schema."""
        if self.regression:
            targets = [given.moments(self.title) or cohort.moments(c) for c in self.values.T]
            return {"regression": True, "outputs": len(targets), "targets": targets}
        if given.dp and self.names and not self.declared:
            return {"regression": False, "outputs": self._numbered(given)}
        size = len(self.names) or int(self.values.max(initial=1)) + 1
        told = list(range(size))
        if self.names and cohort.private and not self.declared:
            everyone = replace(cohort, rows=np.arange(len(self.values)))
            told = np.flatnonzero(everyone.counts(self.values, size)).tolist()
        counts = np.bincount(self.values[cohort.rows], minlength=size)
        return {
            "regression": False,
            "outputs": len(told),
            "names": [self.names[code] for code in told] if self.names else [],
            "unnamed_classes": len(told) < size,
            "class_counts": counts[told].tolist() if count_classes else [],
        }

    def _numbered(self, given: Given) -> int:
        """Return the number of classes, which must be named 0, 1, 2 and so on, with any gaps."""
        numbers = {str(n): n for n in range(max(FEW_VALUES, len(self.names)) + 1)}
        if not numbers.keys() >= set(self.names):
            given.lacks("classes", "A,B")
        return max(1, *(numbers.get(name, 0) for name in self.names)) + 1

    def encode(self, schema: Schema, train: NDArray[np.intp], notes: list[str]) -> Tensor:
        """Return the labels as the model learns them. Held-out ones may be out of bounds."""
        if self.regression != schema.regression:
            raise ConfigError(f"{self.place(0)} is not the run's kind of label: {SET_TASK}.")
        if self.regression:
            values = self.values.astype(np.float32)
            values[train], outside = clamp(values[train], schema.targets)
            if outside.any():
                notes.append(f"The target is clamped in {outside.sum():,} training sample(s).")
            return torch.from_numpy(values)
        agreed = schema.names or [str(number) for number in range(schema.outputs)]
        return torch.from_numpy(self._codes(agreed))

    def _codes(self, agreed: Sequence[str]) -> NDArray[np.int64]:
        own = self.names or [str(number) for number in range(self.values.max(initial=0) + 1)]
        if list(own) == list(agreed):
            return self.values.astype(np.int64)
        known = {fold(name): code for code, name in enumerate(agreed)}
        codes = np.array([known.get(fold(name), -1) for name in own], np.int64)[self.values]
        if (codes < 0).any():
            sample = int(codes.argmin())
            raise ConfigError(
                f"{self.place(sample)} has the label {own[self.values[sample]]!r}, which is not "
                f"among the run's classes ({some(agreed, 12)}): correct it, or list all as "
                f'classes="a,b,c". No site names a class of under {FEWEST_FOR_A_NAME} patients.'
            )
        return codes


def in_order(names: Collection[str]) -> list[str]:
    """Sort class names: by value if all are whole numbers, and otherwise as text."""
    if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names):
        return sorted(sorted(names), key=int)
    return sorted(names)
