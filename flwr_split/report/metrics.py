"""The papers' metrics, from scikit-learn, with bootstrap intervals."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flwr_split.errors import ConfigError, require


def scores(outputs: ArrayLike, labels: ArrayLike) -> dict[str, float]:
    """Score a model's outputs: logits against class numbers, or quantities against floats.

    For classes: "accuracy"; "precision", "recall", "f1" and one-against-rest "auc" of each
    class, as in "f1:2"; and, under the bare names, their means over the classes in `labels`.
    For quantities: "mae", "rmse" and, if no label is negative, "rmsle", for which negative
    outputs count as 0. A score that the data leaves undefined is left out.
    """
    library = require("sklearn.metrics", "data")
    outputs, labels = np.asarray(outputs, np.float64), np.asarray(labels)
    if labels.dtype.kind == "f":
        found = {
            "mae": library.mean_absolute_error(labels, outputs),
            "rmse": math.sqrt(library.mean_squared_error(labels, outputs)),
        }
        if labels.min() >= 0:
            found["rmsle"] = library.root_mean_squared_log_error(labels, outputs.clip(min=0))
        return found
    if outputs.ndim != 2 or outputs.shape[1] <= labels.max():
        raise ConfigError(
            f"Outputs of shape {outputs.shape} do not score the classes 0 to {labels.max()}: give "
            "one column for each class, or labels as floats for quantities."
        )
    predicted, classes = outputs.argmax(1), np.unique(labels)
    table = library.precision_recall_fscore_support(
        labels, predicted, labels=classes, zero_division=0
    )
    by_class: dict[str, Any] = dict(zip(("precision", "recall", "f1"), table, strict=False))
    if len(classes) > 1:
        chances = require("scipy.special", "data").log_softmax(outputs, axis=1)
        by_class["auc"] = [library.roc_auc_score(labels == c, chances[:, c]) for c in classes]
    found = {"accuracy": float(library.accuracy_score(labels, predicted))}
    for name, values in by_class.items():
        found[name] = float(np.mean(values))
        found |= {f"{name}:{c}": float(value) for c, value in zip(classes, values, strict=True)}
    return found


def scores_with_intervals(
    outputs: ArrayLike, labels: ArrayLike, resamples: int = 1000, seed: int = 0
) -> dict[str, tuple[float, float, float]]:
    """Return each score with the ends of its 95% percentile bootstrap interval over samples."""
    outputs, labels = np.asarray(outputs), np.asarray(labels)
    generator = np.random.default_rng(seed)
    draws = (generator.integers(len(labels), size=len(labels)) for _ in range(resamples))
    resampled = [scores(outputs[rows], labels[rows]) for rows in draws]
    found = {}
    for name, value in scores(outputs, labels).items():
        values = [other[name] for other in resampled if name in other] or [value]
        low, high = np.percentile(values, [2.5, 97.5]).tolist()
        found[name] = (value, low, high)
    return found
