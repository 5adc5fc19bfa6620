"""Local differential privacy: each record is noised once, before anything is sent."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from flwr_split.errors import ConfigError
from flwr_split.privacy.accounting import Spending, noise_for
from flwr_split.privacy.dp_sgd import Budget
from flwr_split.privacy.noise import gaussian, uniform


@dataclass(frozen=True)
class LocalDP(Budget):
    """Protects each record from the server too, at a high price in accuracy.

    The head is frozen, and must never have seen the private data.

    Parameters
    ----------
    epsilon, delta : float
        Each client's budget, for any number of rounds. At a real site it includes earlier runs
        on the same data.
    clip : float
        The bound on the norm of each record's activations.
    label_share : float
        The part of ε that is spent on the labels.
    """

    label_share: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 < self.label_share < 1 and self.epsilon < math.inf):
            raise ConfigError("LocalDP needs a finite epsilon, and label_share between 0 and 1.")

    def planned(self, spent: float = 0.0) -> Spending:
        """Return the one release that takes what is left of the budget, without its noise."""
        return Spending(0.0, 1.0, 1, self.label_share * max(0.0, self.epsilon - spent))

    def privatize(
        self, activations: Tensor, labels: Tensor, classes: int, cost: Spending | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return clipped, noised activations and randomized labels, for `cost` or all of ε."""
        if cost is None:
            cost = self.planned()
            cost = cost._replace(noise=noise_for(self.epsilon, self.delta, (), cost))
        rows = activations.double().reshape(len(activations), -1).nan_to_num(0, 0, 0)
        rows = rows * (self.clip / rows.norm(dim=1, keepdim=True)).clamp(max=1)
        rows += gaussian(rows, cost.noise * 2 * self.clip)  # Two records differ by up to 2 clips.
        lies = classes / (classes + math.expm1(min(cost.pure, 30)))  # A lie may be the truth.
        drawn = (uniform(len(labels)) * classes).to(labels)
        labels = torch.where((uniform(len(labels)) < lies).to(labels.device), drawn, labels)
        return rows.to(activations.dtype).view(activations.shape), labels
