"""The records that an audit is run on, and fair ways to choose among them."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from flwr_split.audit.findings import Rows
from flwr_split.errors import ConfigError

FEWEST_PATIENTS = 20
"""With fewer on a side, a bootstrap interval is too narrow to be trusted."""

_TARGET_BINS = 10


class Examples:
    """Records, as the model takes them.

    Parameters
    ----------
    inputs : Tensor
        One record in each row.
    labels : Tensor
        Class numbers or, as floats, quantities.
    patients : array-like, optional
        Each record's patient. Intervals then resample whole patients, and no attack learns
        from a patient on whom it is scored.
    """

    def __init__(self, inputs: Tensor, labels: Tensor, patients: ArrayLike | None = None) -> None:
        names = np.arange(len(inputs)) if patients is None else np.asarray(patients)
        if not len(inputs) == len(labels) == len(names):
            raise ConfigError(
                f"There are {len(inputs)} inputs, {len(labels)} labels and {len(names)} patients: "
                "give one of each for every record."
            )
        self.regression = labels.is_floating_point()
        self.inputs, labels = inputs.detach().cpu(), labels.detach().cpu()
        if self.regression:
            self.labels = labels[:, None] if labels.ndim == 1 else labels
        elif labels.numel() == len(labels):
            self.labels = labels.flatten().long()
        else:
            raise ConfigError(f"The labels have shape {tuple(labels.shape)}: give class numbers.")
        self.patients: Rows = np.unique(names, return_inverse=True)[1]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Rows) -> "Examples":
        """Return some of the records."""
        return Examples(self.inputs[rows], self.labels[rows], self.patients[rows])

    def divide(self, share: float = 0.5, seed: int = 0) -> tuple["Examples", "Examples"]:
        """Return the records of a random `share` of the patients, and those of the rest."""
        chosen = some_patients(self.patients, share, np.random.default_rng(seed))
        return self.take(np.flatnonzero(chosen)), self.take(np.flatnonzero(~chosen))


def some_patients(
    patients: Rows, share: float, generator: np.random.Generator
) -> np.typing.NDArray[np.bool_]:
    """Mark the records of a random share of the patients."""
    everyone = np.unique(patients)
    return np.isin(patients, generator.permutation(everyone)[: round(share * len(everyone))])


def check_enough(patients: Rows, what: str) -> None:
    """Refuse a sample that is too small for an interval."""
    if (count := len(np.unique(patients))) < FEWEST_PATIENTS:
        raise ConfigError(
            f"The {what} come from {count} patient(s), too few for an interval: audit with "
            f"{FEWEST_PATIENTS} or more."
        )


def matched(members: Examples, outsiders: Examples, seed: int) -> tuple[Rows, Rows]:
    """Choose equally many of each class from both; for quantities, of each tenth of their range.

    A model is surer of some classes than of others, so a different mix would pass for leakage.
    """
    check_enough(members.patients, "training records")
    check_enough(outsiders.patients, "held-out records")
    kinds = torch.cat([members.labels, outsiders.labels]).numpy()
    if members.regression:
        kinds = quantile_bins(kinds[:, 0], _TARGET_BINS)
    sides, generator = np.split(kinds, [len(members)]), np.random.default_rng(seed)
    pairs = [
        pair
        for kind in np.unique(kinds)
        for pair in zip(
            *(generator.permutation(np.flatnonzero(side == kind)) for side in sides), strict=False
        )
    ]
    inside, outside = np.array(pairs, np.intp).reshape(-1, 2).T
    for patients in (members.patients[inside], outsiders.patients[outside]):
        check_enough(patients, "training and held-out records with matching labels")
    return inside, outside


def quantile_bins(values: ArrayLike, bins: int) -> Rows:
    """Return each value's bin, among bins that are as equally full as ties allow."""
    values = np.asarray(values)
    return np.searchsorted(np.quantile(values, np.linspace(0, 1, bins + 1)[1:-1]), values)
