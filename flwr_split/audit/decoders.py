"""Learns to read records, or their quantities, from what the server sees."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from flwr_split.audit.examples import some_patients
from flwr_split.audit.findings import Estimate, Rows, estimate
from flwr_split.audit.networks import fit, in_batches
from flwr_split.randomness import Stream, derive_seed

_STEPS = 600
_STEP_VALUES = 2**17
_PENALTIES = torch.logspace(-6, 1, 15)  # Relative to the largest eigenvalue.

_Decoder = Callable[[Tensor], Tensor]


def decode(seen: Tensor, wanted: Tensor, patients: Rows, unknown: Tensor, seed: int) -> Tensor:
    """Learn `wanted` from `seen`, and return the guesses for `unknown`.

    Ridge regression and a small network are fitted on four fifths of the patients, and the one
    that does better on the rest guesses.
    """
    centre, spread, mean, scale = seen.mean(0), _scale_of(seen), wanted.mean(0), _scale_of(wanted)
    seen, wanted = (seen - centre).div_(spread), (wanted - mean).div_(scale)
    aside = torch.from_numpy(some_patients(patients, 0.2, np.random.default_rng(seed)))
    x, y, x_aside, y_aside = seen[~aside], wanted[~aside], seen[aside], wanted[aside]
    batch_size = min(32, max(2, _STEP_VALUES // max(x[0].numel(), y[0].numel())))
    with Stream(derive_seed(seed, "decoder")):
        network = fit(_network(x.shape[1:], y.shape[1:]), x, y, _STEPS, batch_size, 5e-3)
    decoders = [_ridge(x, y, x_aside, y_aside), lambda values: in_batches(network, values)]
    best = min(decoders, key=lambda decoder: float(decoder(x_aside).dist(y_aside)))
    return best((unknown - centre).div_(spread)) * scale + mean


def variance_explained(
    guesses: Tensor, truth: Tensor, known: Tensor, patients: Rows, seed: int
) -> Estimate:
    """Return R²: the share of the squared error of guessing `known`'s mean that is removed."""
    errors, baseline = (
        ((guess - truth) / _scale_of(known)).square().flatten(1).sum(1).double().numpy()
        for guess in (guesses, known.mean(0))
    )

    def statistic(rows: Rows) -> dict[str, float]:
        total = baseline[rows].sum()
        return {"r2": 1 - errors[rows].sum() / total if total else 0.0}

    return estimate(statistic, [patients], {"r2": 0.0}, seed)["r2"]


def _scale_of(values: Tensor) -> Tensor:
    """Return the deviation of each column of rows, or one deviation for all pixels."""
    variance = values.var(0) if values.ndim == 2 else values.var(0).mean()
    return torch.where(variance > 0, variance.sqrt(), 1.0)


def _ridge(x: Tensor, y: Tensor, x_aside: Tensor, y_aside: Tensor) -> _Decoder:
    """Solve in the dual, where one decomposition serves every penalty and every pixel."""
    rows = x.flatten(1)
    eigenvalues, vectors = torch.linalg.eigh(rows @ rows.T)
    rotated, largest = vectors.T @ y.flatten(1), eigenvalues[-1].clamp(min=1)

    def likeness(values: Tensor) -> Tensor:
        return values.flatten(1) @ rows.T @ vectors

    def guess(alike: Tensor, penalty: Tensor) -> Tensor:
        weights = alike / (eigenvalues.clamp(min=0) + penalty * largest)
        return (weights @ rotated).unflatten(1, y.shape[1:])

    aside = likeness(x_aside)
    best = min(_PENALTIES, key=lambda penalty: float(guess(aside, penalty).dist(y_aside)))
    return lambda values: guess(likeness(values), best)


def _network(seen: torch.Size, wanted: torch.Size) -> nn.Module:
    """Return convolutions from a feature map to its signal, image or volume, or else an MLP."""
    sides = wanted[1:]
    if len(seen) != len(wanted) or not 1 <= len(sides) <= 3:
        return nn.Sequential(
            nn.Flatten(),
            nn.Linear(seen.numel(), 128),
            nn.GELU(),
            nn.Linear(128, wanted.numel()),
            nn.Unflatten(1, wanted),
        )
    conv, enlarge = (getattr(nn, f"{kind}{len(sides)}d") for kind in ("Conv", "ConvTranspose"))
    factors = [math.ceil(side / small) for side, small in zip(sides, seen[1:], strict=True)]
    return nn.Sequential(
        conv(seen[0], 48, 3, padding=1),
        nn.GELU(),
        enlarge(48, wanted[0], factors, factors),
        nn.Upsample(tuple(sides)),
    )
