"""Recognises columns that can be read, but would make a model's scores meaningless."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_split.data.labels import Labels

_ENOUGH_TO_TELL = 20  # Rows, or different numbers.
_FEWEST_IN_A_CLASS = 5
_CODES = (99, 999, 9999, 99999)


def count_records(values: NDArray[np.float64]) -> bool:
    """Whether numbers run on one by one, or are long without being rounded."""
    values = values[~np.isnan(values)]
    found = np.unique(values)
    if len(found) < _ENOUGH_TO_TELL or (found % 1).any():
        return False
    long = np.median(found) >= 1e5 and (found % 10).any()
    return bool(long or (len(found) == len(values) and found[-1] - found[0] < 1.1 * len(found)))


def coded_as_missing(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Mark numbers such as -99 and 999 that lie apart from all others."""
    coded = np.isin(np.abs(values), _CODES)
    others = values[~coded & ~np.isnan(values)]
    if len(others) < _ENOUGH_TO_TELL:
        return np.zeros_like(coded)
    low, high = others.min(), others.max()
    apart = coded & ((values < 2 * low - high) | (values > 2 * high - low))
    return (apart & (apart.sum() > 1)) | (coded & (values < 0) & (low >= 0))


def repeats(values: NDArray[Any], labels: Labels) -> bool:
    """Whether a column is the label in other words or units. NaN is a missing value."""
    known = ~np.isnan(values)
    values, truth = values[known], labels.values[known].ravel()
    if len(values) < _ENOUGH_TO_TELL or not np.ptp(values) or not np.ptp(truth):
        return False
    if labels.regression:
        return bool(abs(np.corrcoef(values, truth)[0, 1]) > 0.999)
    if len(np.unique(values[:1000])) > len(labels.names):  # Spares sorting most columns.
        return False
    _, first, codes, counts = np.unique(truth, True, True, True)
    common = (counts >= _FEWEST_IN_A_CLASS).sum()
    one_each = len(np.unique(values[first])) == len(first)
    return bool(common > 1 and one_each and (values == values[first][codes]).all())
