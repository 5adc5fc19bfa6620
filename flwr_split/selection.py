"""The rules by which a client chooses the samples that it trains on in a turn."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flwr_split.errors import ConfigError, did_you_mean, one_line

Scorer = Callable[[Tensor, Tensor], Tensor]
"""Takes class probabilities (N x C) and labels (N); the highest of its N scores are chosen."""


def entropy(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return -sum(p log p)."""
    return torch.special.entr(probabilities).sum(1)


def least_confidence(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return 1 - max(p)."""
    return 1 - probabilities.amax(1)


SCORERS: dict[str, Scorer] = {"entropy": entropy, "least-confidence": least_confidence}
RULES = ("balanced", "random", *SCORERS)


@dataclass(frozen=True)
class Selection:
    """A rule, by name or as "package.module:scorer", and its settings."""

    rule: str
    budget: float
    trim: float
    train_on: str

    def __post_init__(self) -> None:
        if not 0 < self.budget <= 1:
            raise ConfigError(f"A budget of {self.budget} is no share: give one above 0, up to 1.")
        if not 0 <= self.trim < 1:
            raise ConfigError(f"A trim of {self.trim} is no share: give one from 0 to below 1.")
        if self.train_on not in ("all", "selected"):
            raise ConfigError(f"There is no train_on={self.train_on!r}: use 'all' or 'selected'.")
        if self.scorer() is None and self.trim:
            raise ConfigError(
                f"The selection {self.rule!r} has no scores to trim: remove the trim."
            )

    def scorer(self) -> Scorer | None:
        """Return the rule's scorer, or None if it does without the auxiliary classifier."""
        if self.rule in RULES:
            return SCORERS.get(self.rule)
        if ":" not in self.rule:
            raise ConfigError(
                f"There is no selection {self.rule!r}{did_you_mean(self.rule, RULES)}: use "
                f"{', '.join(RULES)}, or your own scorer as package.module:function."
            )
        try:
            return pkgutil.resolve_name(self.rule)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(
                f"The scorer {self.rule!r} cannot be imported ({one_line(error)}): correct it."
            ) from None

    def size(self, count: int) -> int:
        """Return how many of `count` samples the budget allows: at least one, if there is one."""
        return min(count, max(1, round(count * self.budget)))

    def top(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return the samples with the highest scores, after trimming the very highest.

        Trimming takes at most half of any class, so that it cannot wipe out a rare one.
        """
        shuffled = torch.randperm(len(scores))  # So that ties fall at random.
        order = shuffled[scores[shuffled].argsort(descending=True, stable=True)]
        outliers = order[: int(len(order) * self.trim)]
        dropped = [
            outliers[labels[outliers] == label][: int((labels == label).sum()) // 2]
            for label in labels[outliers].unique()
        ]
        kept = order[~torch.isin(order, torch.cat([order[:0], *dropped]))]
        return kept[: self.size(len(scores))]

    def balanced(self, labels: Tensor) -> Tensor:
        """Return random samples, taken from each class in turn while it lasts."""
        places = torch.empty(len(labels))
        for label in labels.unique():
            members = labels == label
            places[members] = torch.randperm(int(members.sum())) + torch.rand(())
        return places.argsort()[: self.size(len(labels))]
