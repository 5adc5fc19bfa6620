"""What noise costs in ε, by Opacus's PRV accountant, and what noise a budget allows."""

import functools
import logging
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from flwr_split.errors import ConfigError, require

_LEAST_NOISE, _MOST_NOISE = 1 / 64, 2.0**20
_BEYOND_PRV = 200  # Its grid would take gigabytes.


class Spending(NamedTuple):
    """Gaussian steps on Poisson batches, and the `pure` ε of randomized labels.

    `noise` is the standard deviation over the sensitivity.
    """

    noise: float
    rate: float
    steps: int
    pure: float = 0.0


History = tuple[Spending, ...]


@functools.lru_cache(maxsize=4096)
def epsilon_of(history: History, delta: float) -> float:
    """Return an upper bound on the ε of all the spending together."""
    steps = [entry[:3] for entry in history if entry.steps]
    pure = sum(entry.pure for entry in history)
    if not steps:
        return pure
    if min(steps)[0] == 0:
        return math.inf
    if all(rate == 1 for _, rate, _ in steps):  # Gaussians compose to one, and that is exact.
        shift = math.sqrt(sum(count / noise**2 for noise, _, count in steps))
        return pure + _analytic_epsilon(shift, delta)
    if min(steps)[0] < 0.7 and (loose := _ask("rdp", steps, delta)) > _BEYOND_PRV:
        return pure + loose
    return pure + max(0.0, _ask("prv", steps, delta))


@functools.lru_cache(maxsize=4096)
def noise_for(budget: float, delta: float, history: History, planned: Spending) -> float:
    """Return the least noise, to 0.2%, with which `planned` keeps all within the budget."""

    def fits(noise: float) -> bool:
        return epsilon_of((*history, planned._replace(noise=noise)), delta) <= budget

    high = 4.0
    while not fits(high):
        high *= 4
        if high > _MOST_NOISE:
            raise ConfigError(f"No noise keeps ε at {budget:g} or less: raise the budget.")
    low = high / math.sqrt(2)
    while low > _LEAST_NOISE and fits(low):  # The accountant is slow where noise is small.
        high, low = low, low / math.sqrt(2)
    return _bisect(fits, low, high, 2e-3)


def _analytic_epsilon(shift: float, delta: float) -> float:
    """The analytic Gaussian mechanism (Balle and Wang, arXiv:1805.06530)."""

    def below(x: float) -> float:
        return math.erfc(-x / math.sqrt(2)) / 2

    def holds(epsilon: float) -> bool:
        near, far = (below(sign * shift / 2 - epsilon / shift) for sign in (1, -1))
        return near - (math.exp(epsilon + math.log(far)) if far else 0) <= delta

    return _bisect(holds, 1e-9, shift * (shift / 2 + 40), 1e-9)


def _bisect(holds: Callable[[float], bool], low: float, high: float, precision: float) -> float:
    while high > low * (1 + precision):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def _ask(mechanism: str, steps: list[tuple[float, float, int]], delta: float) -> float:
    accountant = _accountants().create_accountant(mechanism)
    accountant.history = steps
    try:
        with warnings.catch_warnings(action="ignore"):
            return float(accountant.get_epsilon(delta))
    except (ValueError, RuntimeError) as error:
        raise ConfigError(f"ε cannot be worked out for δ={delta:g} ({error}): raise δ.") from None


@functools.cache
def _accountants() -> Any:
    root, shield = logging.getLogger(), logging.NullHandler()
    root.addHandler(shield)  # Opacus sets up the root logger, and Flower's lines would double.
    try:
        return require("opacus.accountants", "dp")
    finally:
        root.removeHandler(shield)
