"""Deals a data set out to simulated clients."""

import math

import numpy as np
from numpy.typing import NDArray

from flwr_split.errors import ConfigError

_TARGET_BINS = 10


def parse_partition(spec: str) -> tuple[str, list[float]]:
    """Return the kind and numbers of "iid", "dirichlet:0.5" or "ratio:8:1:1"."""
    kind, *texts = spec.split(":")
    try:
        numbers = [float(text) for text in texts]
    except ValueError:
        numbers = [math.nan]
    expected = {"iid": 0, "dirichlet": 1, "ratio": max(1, len(numbers))}.get(kind)
    if len(numbers) != expected or not all(0 < number < math.inf for number in numbers):
        raise ConfigError(
            f"partition={spec!r} is not a partition: use iid, dirichlet:0.5 or ratio:8:1:1, with "
            "numbers above 0."
        )
    return kind, numbers


def partition(
    labels: NDArray[np.generic], spec: str, parts: int, seed: int
) -> list[NDArray[np.intp]]:
    """Return each part's sample indices. Every sample is in exactly one; a part may be empty.

    "dirichlet" draws each class's shares of the parts from a Dirichlet distribution. With
    quantities for labels, the classes are the tenths of the first target's range of ranks.
    """
    kind, numbers = parse_partition(spec)
    generator = np.random.default_rng(seed)
    order = generator.permutation(len(labels))
    if kind == "iid":
        return np.array_split(order, parts)
    if kind == "ratio":
        if len(numbers) != parts:
            raise ConfigError(
                f"partition={spec!r} has {len(numbers)} shares, but there are {parts} nodes: give "
                "one share for each."
            )
        return _deal(order, np.array(numbers))
    if labels.dtype.kind == "f":
        ranks = labels[:, 0].argsort(kind="stable").argsort()
        labels = ranks * _TARGET_BINS // max(1, len(labels))
    dealt = [
        _deal(order[labels[order] == label], generator.dirichlet(numbers * parts))
        for label in np.unique(labels)
    ]
    return [np.concatenate([order[:0], *(hand[part] for hand in dealt)]) for part in range(parts)]


def _deal(indices: NDArray[np.intp], shares: NDArray[np.float64]) -> list[NDArray[np.intp]]:
    ends = np.round(shares.cumsum() / shares.sum() * len(indices)).astype(int)
    return np.split(indices, ends[:-1])
