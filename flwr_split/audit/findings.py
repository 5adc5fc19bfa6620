"""What an audit returns, and the bootstrap behind its intervals."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 1000

Rows = NDArray[np.intp]
Values = NDArray[np.float64]


class Estimate(NamedTuple):
    """A score, the ends of its 95% interval, and what an attack that learns nothing scores."""

    value: float
    low: float
    high: float
    chance: float

    @property
    def beats_chance(self) -> bool:
        """Whether the whole interval lies above chance."""
        return self.low > self.chance


@dataclass(frozen=True)
class Finding:
    """An attack's scores on a number of `records`. Those `aside` have no say in the verdict."""

    scores: dict[str, Estimate]
    records: int
    aside: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def flagged(self) -> bool:
        """Whether the attack beats chance. If it does not, a stronger one still may."""
        return any(s.beats_chance for name, s in self.scores.items() if name not in self.aside)

    def as_dict(self) -> dict[str, Any]:
        """Return the finding as plain numbers, for JSON."""
        scores = {name: estimate._asdict() for name, estimate in self.scores.items()}
        about = {"flagged": self.flagged, "records": self.records, "aside": list(self.aside)}
        return about | {"scores": scores}


def estimate(
    statistic: Callable[..., Mapping[str, float]],
    patients: Sequence[Rows],
    chance: Mapping[str, float],
    seed: int,
    debias: bool = False,
) -> dict[str, Estimate]:
    """Return scores with percentile intervals, from a bootstrap over patients.

    `patients` has an array for each independent sample, with each record's patient, and
    `statistic` takes row numbers for each sample. `debias` moves the intervals by the amount
    that resampling itself adds to a score.
    """
    generator = np.random.default_rng(seed)
    numbers = [np.unique(sample, return_inverse=True)[1] for sample in patients]

    def resample(of: Rows) -> Rows:
        count = of.max() + 1
        times = np.bincount(generator.integers(count, size=count), minlength=count)
        return np.repeat(np.arange(len(of)), times[of])

    draws = [statistic(*map(resample, numbers)) for _ in range(RESAMPLES)]
    found = {}
    for name, value in statistic(*(np.arange(len(of)) for of in numbers)).items():
        values = np.array([draw[name] for draw in draws])
        low, high = np.percentile(values, [2.5, 97.5]) - debias * (values.mean() - value)
        found[name] = Estimate(float(value), float(low), float(high), float(chance[name]))
    return found
