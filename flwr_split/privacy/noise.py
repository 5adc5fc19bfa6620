"""Random draws that nobody can repeat: from OpenSSL's generator, which the system seeds.

torch's own generator keeps 32 bits of a seed, and its state can be worked out from its output.
"""

import math
import ssl

import numpy as np
import torch
from torch import Tensor

_AT_A_TIME = 1 << 18


def uniform(count: int) -> Tensor:
    """Return numbers strictly between 0 and 1, in float64."""
    bits = np.frombuffer(ssl.RAND_bytes(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy(bits.astype(np.float64)).add_(0.5).mul_(2.0**-52)


def gaussian(like: Tensor, deviation: float) -> Tensor:
    """Return normal noise with the shape, dtype and device of `like`."""
    noise = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    for part in noise.view(-1).split(_AT_A_TIME):
        part.copy_(uniform(len(part)).mul_(2).sub_(1).erfinv_().mul_(deviation * math.sqrt(2)))
    return noise


def poisson_batch(count: int, rate: float) -> Tensor:
    """Return the indices of a batch that each of `count` records joins with chance `rate`."""
    chosen = (uniform(count) < rate).nonzero().flatten()
    return chosen[uniform(len(chosen)).argsort()]
