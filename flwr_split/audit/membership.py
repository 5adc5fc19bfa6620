"""Membership inference: telling from its outputs whether a model was trained on a record."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from flwr_split.audit.examples import Examples, matched, some_patients
from flwr_split.audit.findings import Finding, Rows, Values, estimate
from flwr_split.audit.networks import confidence, fit
from flwr_split.errors import ConfigError, require
from flwr_split.randomness import Stream, derive_seed

FALSE_POSITIVES = 0.01
_BATCH_SIZE = 32


def loss_attack(model: nn.Module, members: Examples, outsiders: Examples, seed: int = 0) -> Finding:
    """Call a record a member if its loss is low.

    `members` are training records and `outsiders` held-out ones. The scores are "auc"; "tpr",
    the true-positive rate at 1% false positives; and "precision", "recall" and "f1" with the
    members' mean loss as the threshold. The verdict rests on "auc" and, with 100 or more
    held-out patients, on "tpr".
    """
    inside, outside = matched(members, outsiders, seed)
    members, outsiders = members.take(inside), outsiders.take(outside)
    ours, theirs = confidence(model, members), confidence(model, outsiders)
    if members.regression:
        threshold = -math.sqrt(np.square(ours).mean())
    else:
        loss = max(np.logaddexp(0, -ours).mean(), math.ulp(0))
        threshold = -loss - math.log(-math.expm1(-loss))  # The log-odds that have this loss.
    return _score(ours, theirs, threshold, [members.patients, outsiders.patients], seed)


def shadow_attack(
    model: nn.Module,
    build: Callable[[], nn.Module],
    members: Examples,
    outsiders: Examples,
    shadows: int = 4,
    epochs: int = 12,
    seed: int = 0,
) -> Finding:
    """Call a record a member if the model is surer of it than its difficulty explains.

    `build` returns an untrained model. Each of the `shadows` is trained with Adam on half of
    the patients, members or not, and a record's difficulty is the mean confidence of those that
    did not see it. The attack ranks records by what is left of the model's confidence after a
    straight-line fit to that. The scores are those of `loss_attack`, with 0 as the threshold.
    """
    if shadows < 2:
        raise ConfigError(
            f"{shadows} shadow model(s) cannot leave every record out: use 2 or more."
        )
    inside, outside = matched(members, outsiders, seed)
    pool = Examples(
        torch.cat([members.inputs, outsiders.inputs]),
        torch.cat([members.labels, outsiders.labels]),
        np.concatenate([members.patients, -1 - outsiders.patients]),
    )
    rows = np.concatenate([inside, len(members) + outside])
    scored, generator = pool.take(rows), np.random.default_rng(derive_seed(seed, "halves"))
    sure = confidence(model, scored)
    halves = [some_patients(pool.patients, 0.5, generator) for _ in range(0, shadows, 2)]
    seen = np.array([side for half in halves for side in (half, ~half)][:shadows])
    opinions = []
    for number, half in enumerate(seen):
        data = pool.take(np.flatnonzero(half))
        steps = epochs * max(1, len(data) // _BATCH_SIZE)
        with Stream(derive_seed(seed, "shadow", number)):
            shadow = fit(build(), data.inputs, data.labels, steps, _BATCH_SIZE, 3e-3)
        opinions.append(confidence(shadow, scored))
    expected = np.average(opinions, axis=0, weights=~seen[:, rows])
    line = np.column_stack([expected, np.ones_like(expected)])
    ours, theirs = np.split(sure - line @ np.linalg.lstsq(line, sure)[0], 2)
    return _score(ours, theirs, 0.0, np.split(scored.patients, 2), seed)


def most_true_positives(epsilon: float, delta: float, rate: float = FALSE_POSITIVES) -> float:
    """Return the true-positive rate that (ε, δ)-DP allows any attack at a false-positive `rate`."""
    factor = math.exp(min(epsilon, 100))
    return min(1.0, factor * rate + delta, 1 - (1 - rate - delta) / factor)


def _score(
    ours: Values, theirs: Values, threshold: float, patients: list[Rows], seed: int
) -> Finding:
    """Score an attack that gives members higher values than outsiders."""
    metrics = require("sklearn.metrics", "data")

    def statistic(inside: Rows, outside: Rows) -> dict[str, float]:
        values = np.concatenate([ours[inside], theirs[outside]])
        truth = np.arange(len(values)) < len(inside)
        fpr, tpr, _ = metrics.roc_curve(truth, values, drop_intermediate=False)
        # From rates, since patients of unequal size leave a resample's sides unequal.
        recall, mistaken = np.mean(ours[inside] >= threshold), np.mean(theirs[outside] >= threshold)
        return {
            "auc": metrics.auc(fpr, tpr),
            "tpr": tpr[fpr <= FALSE_POSITIVES].max(),
            "precision": recall / (recall + mistaken) if recall else 0.0,
            "recall": recall,
            "f1": 2 * recall / (1 + recall + mistaken),
        }

    chance = {
        "auc": 0.5,
        "tpr": (math.floor(FALSE_POSITIVES * len(theirs)) + 1) / (len(theirs) + 1),
        "precision": 0.5,
        "recall": float(np.mean(theirs >= threshold)),
        "f1": 2 / 3,  # Always guessing "member".
    }
    aside: tuple[str, ...] = ("precision", "recall", "f1")
    if len(np.unique(patients[1])) * FALSE_POSITIVES < 1:  # The threshold rests on one patient.
        aside += ("tpr",)
    return Finding(estimate(statistic, patients, chance, seed), 2 * len(theirs), aside=aside)
