"""The names and units of what a run measures."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from flwr_split.errors import ConfigError, did_you_mean

OF_CLASSES = {
    "accuracy": "Accuracy",
    "auc": "AUC",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
}
"""Scores from 0 to 1, of which higher is better. Of all others, lower is better."""

OF_QUANTITIES = {"rmsle": "RMSLE", "rmse": "RMSE", "mae": "MAE"}
METRICS = {**OF_CLASSES, **OF_QUANTITIES, "loss": "Loss"}
COSTS = {"round": "Rounds", "bytes": "Traffic", "simulated_seconds": "Simulated time"}
"""What a run has used up by the end of a round."""

_SECONDS = ((1e-3, "ms"), (1.0, "s"), (60.0, "min"), (3600.0, "h"))
_BYTES = ((1.0, "B"), (1e3, "kB"), (1e6, "MB"), (1e9, "GB"), (1e12, "TB"))


class Spread(NamedTuple):
    """A mean over seeds, and their sample standard deviation if there are several."""

    mean: float
    sd: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread | None":
        """Return the spread of some values, if there are any."""
        return cls(fmean(values), stdev(values) if len(values) > 1 else None) if values else None


def check_goal(metric: str | None, target: float | None) -> None:
    """Refuse a metric that no run has, or a target that it cannot take."""
    if metric is not None and (not isinstance(metric, str) or metric not in METRICS):
        hint = did_you_mean(str(metric), METRICS)
        raise ConfigError(f"There is no metric {metric!r}{hint}: use {', '.join(METRICS)}.")
    if target is None:
        return
    if type(target) not in (int, float) or not 0 <= target < math.inf:
        raise ConfigError(
            f"target={target!r} is not a score to reach: give a number such as 0.95. A table's "
            "label column goes among the run config's keys."
        )
    if metric in OF_CLASSES and target > 1:
        raise ConfigError(
            f"{metric} goes from 0 to 1, so it cannot reach {target:g}: lower target."
        )


def unit_of(quantity: str, size: float) -> tuple[float, str]:
    """Return the factor and name of the unit that suits bytes or seconds of this size."""
    if quantity.endswith("seconds"):
        return next((u for u in _SECONDS[:1:-1] if size >= 5 * u[0]), _SECONDS[not 0 < size < 0.1])
    if quantity.startswith("bytes"):
        return next((unit for unit in reversed(_BYTES) if size >= unit[0]), _BYTES[0])
    return 1.0, ""


def shown(quantity: str, value: Spread | float | None) -> str:
    """Return a value as a person reads it, such as "1.25 ± 0.03 GB"."""
    if value is None:
        return "-"
    mean, sd = value if isinstance(value, Spread) else (value, None)
    factor, unit = unit_of(quantity, mean)
    figures = 4 if quantity in OF_QUANTITIES else 3
    places = _places(mean / factor, figures)
    if sd:
        places = min(places, _places(sd / factor, 2))
    if quantity in OF_CLASSES:
        places = 3
    elif quantity == "round" or unit == "B":
        places = int(bool(sd) or round(mean, 1) % 1 > 0)
    numbers = [mean, sd] if sd and round(sd / factor, places) else [mean]
    return f"{' ± '.join(f'{number / factor:,.{places}f}' for number in numbers)} {unit}".strip()


def _places(number: float, figures: int) -> int:
    """Return the decimal places that show a number with so many significant figures."""
    return max(0, figures - 1 - math.floor(math.log10(abs(number) or 1)))
