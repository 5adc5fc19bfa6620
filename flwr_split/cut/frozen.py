"""Tells frozen tensors apart by their values."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from flwr_split.errors import SplitError

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def digest_of(tensor: Tensor) -> str:
    """Return a name that only tensors with this shape, dtype and content have."""
    digest = hashlib.sha256(f"{list(tensor.shape)} {tensor.dtype}".encode())
    digest.update(_flat(tensor).cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Seal:
    """Notices, at the speed of a sum, that a frozen tensor was written to."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._sums = {key: _bit_sum(tensor) for key, tensor in tensors.items()}

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        """Raise if any of the sealed tensors has other values now."""
        for key, before in self._sums.items():
            if _bit_sum(tensors[key]) != before:
                raise thawed(key, "was changed")


def thawed(key: str, how: str) -> SplitError:
    """Return the error for a weight that is frozen on the server, and not in training."""
    return SplitError(
        f"{key!r} {how} in training, but the strategy's model has it frozen, so it does not "
        "travel: freeze it on the clients too, or leave it unfrozen in the strategy's model."
    )


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1)


def _bit_sum(tensor: Tensor) -> int:
    integers = _INTEGERS.get(tensor.element_size(), torch.int64)
    return int(_flat(tensor).view(integers).sum(dtype=integers))
