"""The total variation distance between a model's outputs for members and for outsiders."""

import numpy as np
from torch import nn

from flwr_split.audit.examples import Examples, matched, quantile_bins, some_patients
from flwr_split.audit.findings import RESAMPLES, Finding, Rows, estimate
from flwr_split.audit.networks import confidence

_BINS = 10


def total_variation(
    model: nn.Module, members: Examples, outsiders: Examples, seed: int = 0
) -> Finding:
    """Compare histograms of the probability given to the true class, or of a quantity's error.

    The score "distance" is half the sum of the differences between ten equally full bins, from
    0 to 1. Two samples of one distribution score above 0, so chance is the mean distance when
    patients are dealt to the two sides at random.
    """
    inside, outside = matched(members, outsiders, seed)
    members, outsiders = members.take(inside), outsiders.take(outside)
    sure = np.concatenate([confidence(model, members), confidence(model, outsiders)])
    bins = quantile_bins(sure, _BINS)
    ours, theirs = np.split(bins, 2)
    patients = np.concatenate([members.patients, -1 - outsiders.patients])
    share = len(np.unique(members.patients)) / len(np.unique(patients))
    generator = np.random.default_rng(seed)
    deals = (some_patients(patients, share, generator) for _ in range(RESAMPLES))
    chance = float(np.mean([_distance(bins[side], bins[~side]) for side in deals]))
    found = estimate(
        lambda first, second: {"distance": _distance(ours[first], theirs[second])},
        [members.patients, outsiders.patients],
        {"distance": chance},
        seed,
        debias=True,
    )["distance"]
    within = found._replace(low=max(0.0, found.low), high=min(1.0, found.high))
    return Finding({"distance": within}, len(bins))


def _distance(first: Rows, second: Rows) -> float:
    ours, theirs = (np.bincount(side, minlength=_BINS) / len(side) for side in (first, second))
    return float(np.abs(ours - theirs).sum() / 2)
