"""What sites must agree on, and what is needed to apply a model to new files."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from flwr_split.errors import ConfigError

FEWEST_FOR_A_NAME = 5
FEWEST_FOR_MOMENTS = 10


class Moments(BaseModel):
    """The mean and variance of `count` numbers. A count of 0 says that they are not known."""

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0
    bounds: tuple[float, float] | None = None  # If set, the rest comes from these alone.

    @classmethod
    def between(cls, low: float, high: float) -> Self:
        """Return the moments of numbers that are spread evenly over a range."""
        variance = (high - low) ** 2 / 12
        return cls(count=1, mean=(low + high) / 2, variance=variance, bounds=(low, high))

    @classmethod
    def pool(cls, parts: Iterable["Moments"]) -> Self:
        """Return the moments of all the parts' numbers together."""
        parts = list(parts)
        if bounds := next((part.bounds for part in parts if part.bounds), None):
            return cls.between(*bounds)
        if not (count := sum(part.count for part in parts)):
            return cls()
        mean = math.fsum(part.count * part.mean for part in parts) / count
        squares = math.fsum(p.count * (p.variance + (p.mean - mean) ** 2) for p in parts)
        return cls(count=count, mean=mean, variance=squares / count)

    @property
    def scale(self) -> float:
        """The standard deviation, or 1 for a constant."""
        return math.sqrt(self.variance) if self.variance > 1e-12 * self.mean**2 else 1.0


def clamp(rows: NDArray[Any], moments: Sequence[Moments]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return rows within their columns' bounds, and a mask of those that were outside."""
    if not any(m.bounds for m in moments):
        return rows, np.zeros(len(rows), bool)
    low, high = np.array([m.bounds or (-np.inf, np.inf) for m in moments], rows.dtype).T
    return rows.clip(low, high), ((rows < low) | (rows > high)).any(1)


class Column(BaseModel):
    """A table's column. `categories` has the number of rows with each, or 1 if they are given."""

    name: str
    kind: Literal["numbers", "categories", "empty"]
    moments: Moments = Moments()
    categories: dict[str, int] = {}

    def features(self) -> dict[str, Moments]:
        """Return the model's inputs that come from this column; none, if too little is known."""
        if self.kind == "numbers":
            return {self.name: self.moments} if self.moments.count else {}
        total = sum(self.categories.values())
        # The first category needs no input. With one, a head could be inverted though narrow.
        shares = {name: self.categories[name] / total for name in sorted(self.categories)[1:]}
        return {
            f"{self.name}={name}": Moments(count=total, mean=share, variance=share * (1 - share))
            for name, share in shares.items()
        }


class Schema(BaseModel):
    """The form of a data set. It is all that a site tells the server about its files."""

    kind: Literal["arrays", "table", "images", "volumes"]
    shape: list[int]
    outputs: int
    regression: bool
    samples: int
    names: list[str] = []  # The classes', unless they are known by number alone.
    unnamed_classes: bool = False  # Whether some are too rare at this site to be named.
    class_counts: list[int] = []
    targets: list[Moments] = []
    columns: list[Column] = []
    standardize: bool = False  # Whether a table's numbers are scaled before the model.
    absent: list[str] = []  # The names under `ignore` that this site has no column for.
    fields: list[str] = []  # The Hugging Face columns that arrays were made of.
    pixels: bool = False  # Whether arrays are uint8, and so reach the model as 0 to 1.
    rows: list[Moments] = []  # For each number of an array's row.
    window: tuple[float, float] | None = None
    dp: bool = False  # Whether it is for differential privacy, and so rests on no record's values.

    @property
    def features(self) -> list[str]:
        """The name of each of the model's inputs, if they come from a table."""
        return [name for column in self.columns for name in column.features()]

    @property
    def inputs(self) -> list[Moments]:
        """The moments of each of the model's inputs, if they are rows."""
        return self.rows or [m for column in self.columns for m in column.features().values()]

    def require(self, kind: str, source: object) -> None:
        """Refuse data of another kind."""
        if kind != self.kind:
            raise ConfigError(f"The model is for {self.kind} data, but {source} is {kind} data.")

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape))
        names = f" ({some(self.names, 12)})" if self.names else ""
        labels = f"{self.outputs} target(s)" if self.regression else f"{self.outputs} classes"
        if features := self.features or self.fields:
            shape += f" ({some(features, 20)})"
        return f"inputs of {shape} and {labels}{names}"


def some(items: Iterable[Any], most: int = 5) -> str:
    """List the first few items."""
    texts = list(map(str, items))
    return ", ".join(texts[:most]) + ", ..." * (len(texts) > most)


@dataclass(frozen=True)
class Cohort:
    """Works out statistics of some rows. If `private`, none rests on just a few patients."""

    rows: NDArray[np.intp]
    patients: NDArray[np.intp]  # A number for each of the data set's rows.
    private: bool

    def moments(self, column: NDArray[Any]) -> Moments:
        """Return the moments of a column, in which NaN is a missing value."""
        values = column[self.rows].astype(np.float64)
        known = ~np.isnan(values)
        values, patients = values[known], self.patients[self.rows][known]
        if not len(values) or self._too_few(patients, FEWEST_FOR_MOMENTS):
            return Moments()
        if self.private:
            # If nearly all have one value, mean and variance would give the others' away.
            usual = values == np.median(values)
            if self._too_few(patients[~usual], FEWEST_FOR_A_NAME):
                values = values[usual]
        return Moments(count=len(values), mean=values.mean(), variance=values.var())

    def counts(self, codes: NDArray[np.intp], size: int) -> list[int]:
        """Return the number of rows with each code, or 0 if it is rare; -1 is a missing value."""
        rows = self.rows[codes[self.rows] >= 0]
        counts = np.bincount(codes[rows], minlength=size)
        if self.private:
            pairs = np.unique(self.patients[rows].astype(np.int64) * size + codes[rows])
            counts[np.bincount(pairs % max(1, size), minlength=size) < FEWEST_FOR_A_NAME] = 0
        return counts.tolist()

    def _too_few(self, patients: NDArray[np.intp], fewest: int) -> bool:
        return self.private and int(np.count_nonzero(np.bincount(patients))) < fewest
