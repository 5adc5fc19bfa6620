"""Encrypted averaging: sites seal their weights, and the server averages them without a key.

The 91 bits of a coefficient hold 44 for the scale, 24 for the values and 22 for the weights of
the average. The last one is spare, so that a wrong key shows.
"""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from flwr_split.errors import SplitError
from flwr_split.privacy.ckks import DEGREE, Ciphertext, malformed, pack, scheme, unpack
from flwr_split.privacy.keys import SiteKey

MAX_VALUE = 2.0**24
"""The largest floating-point value that can be sealed. Integers may be 256 times larger."""

_SCALE = 2.0**44
_GRID = 2.0**-34  # 320 standard deviations of the noise.
_INTEGER_UNIT = 256
_WEIGHT_BITS = 22


def seal(key: SiteKey, state: Mapping[str, Tensor]) -> Tensor:
    """Encrypt a state dict into one uint8 tensor, of 13 bytes for each value."""
    parts = [torch.empty(0, dtype=torch.float64)]
    for name, tensor in sorted(state.items()):
        if tensor.is_complex():
            raise SplitError(f"{name} is complex and cannot be encrypted: store it as real pairs.")
        parts.append(tensor.detach().cpu().double().flatten() / _unit(tensor))
        if not (parts[-1].abs() <= MAX_VALUE).all():
            raise SplitError(
                f"{name} cannot be encrypted, because a value is not finite or is beyond "
                f"±{MAX_VALUE * _unit(tensor):,.0f}: lower the learning rate, or rescale the data."
            )
    values = torch.cat(parts).div_(_GRID).round_().mul_(_GRID)
    polynomials = F.pad(values, (0, -len(values) % DEGREE)).view(-1, DEGREE)
    return pack(key.encrypt(polynomials, _SCALE), len(values))


def unseal(key: SiteKey, blob: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Decrypt a sealed or averaged state into CPU tensors with the shapes and dtypes of `like`."""
    count, ciphertexts = _read(blob, _count(like), scale=None)
    values = key.decrypt(ciphertexts, 1.01 * MAX_VALUE, _GRID).flatten()[:count]
    names = sorted(like)
    parts = dict(zip(names, values.split([like[name].numel() for name in names]), strict=True))
    return {name: _restore(parts[name], tensor) for name, tensor in like.items()}


def check(blob: Tensor, like: Mapping[str, Tensor]) -> None:
    """Raise a SplitError unless a blob is as `seal` makes it for a state of this size."""
    _read(blob, _count(like), _SCALE)


def average(blobs: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Return the weighted mean of sealed states, which only a site can open.

    Whole weights that add up to less than 2^22 count exactly, and others to 2^-22 of their sum.
    The result cannot be averaged with others again.
    """
    if len(blobs) == len(weights) == 1:
        return blobs[0]
    if len(blobs) != len(weights) or not 0 < sum(weights) < math.inf or min(weights) < 0:
        raise SplitError(
            f"{len(blobs)} sealed states cannot be averaged with the weights {list(weights)}: "
            "give each its count of samples, and at least one a count above 0."
        )
    shift = _WEIGHT_BITS - math.frexp(sum(weights))[1]
    shares = [round(math.ldexp(weight, shift)) for weight in weights]
    total, count, mean = sum(shares), None, list[Ciphertext]()
    for blob, share in zip(blobs, shares, strict=True):
        count, ciphertexts = _read(blob, count, _SCALE)
        if share:
            terms = [scheme().times(ciphertext, share, total) for ciphertext in ciphertexts]
            mean = list(map(scheme().add, mean, terms)) if mean else terms
    return pack(mean, count or 0)


def _read(blob: Tensor, expected: int | None, scale: float | None) -> tuple[int, list[Ciphertext]]:
    (count,), ciphertexts = unpack(blob, 1, scale)
    if expected is not None and count != expected:
        raise malformed(f"it holds {count:,} values and not {expected:,}")
    if len(ciphertexts) != -(-count // DEGREE):
        raise malformed("its length does not match its header")
    return count, ciphertexts


def _count(state: Mapping[str, Tensor]) -> int:
    return sum(tensor.numel() for tensor in state.values())


def _unit(tensor: Tensor) -> int:
    return 1 if tensor.is_floating_point() else _INTEGER_UNIT


def _restore(values: Tensor, like: Tensor) -> Tensor:
    values = values.view(like.shape) * _unit(like)
    if like.dtype == torch.bool:
        return values > 0.5
    if not like.is_floating_point():  # Truncated as in plain averaging, but 2.99999 is 3.
        values += 1e-4 * values.sign()
    return values.to(like.dtype)
