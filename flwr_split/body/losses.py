"""The losses that the server can compute."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from flwr_split.errors import SplitError


def mean_loss(
    name: str,
    outputs: Tensor,
    labels: Tensor,
    balance: list[float] | None = None,
    count: Tensor | int | None = None,
) -> Tensor:
    """Return the "mse" or "cross-entropy" of a batch; `balance` weights the classes.

    For part of a batch, `count` is the whole's `count_labels`. Unlike torch's weighted mean this
    never divides by the weights, so that batches add up.
    """
    outputs = outputs.float() if outputs.dtype.itemsize < 4 else outputs
    if name == "mse" and outputs.shape != labels.shape:
        shapes = f"{tuple(labels.shape)}, and the outputs {tuple(outputs.shape)}"
        raise SplitError(f"the labels have shape {shapes}: make them alike")
    function: Callable[..., Tensor] = F.mse_loss if name == "mse" else F.cross_entropy
    if balance is None and count is None:
        return function(outputs, labels)
    weighted = (
        {"weight": _constant(tuple(balance), outputs.dtype, outputs.device)} if balance else {}
    )
    total = function(outputs, labels, reduction="sum", **weighted)
    return total / (count_labels(name, labels) if count is None else count)


def count_labels(name: str, labels: Tensor) -> Tensor | int:
    """Return the number of terms that a loss is the mean of."""
    if not labels.is_floating_point():
        return (labels != -100).sum()
    return labels.numel() // (1 if name == "mse" else labels.shape[1])


@functools.lru_cache(maxsize=64)
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)
