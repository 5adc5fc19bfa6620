"""Lays matrices out as polynomials, so that multiplying polynomials multiplies matrices.

Values are coefficients, not slots, so a product sums over a tile by itself. They are placed so that
one copy of the weights serves both directions. It needs no rotations, and so no public keys.

The weights are cut into tiles of `height` outputs by `width` inputs, and W[o, i] is the
coefficient of X^(o width + i). A row of activations puts a[i] at X^(width - 1 - i), so that the
product has the sum over i at X^(o width + width - 1). A row of gradients puts g[o] at
X^((height - 1 - o) width), and the sum over o is at X^((height - 1) width + i). Further rows of a
batch follow one tile's size apart.
"""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from flwr_split.privacy.ckks import DEGREE

_USUAL_BATCH = 32
_BYTES_UP, _BYTES_DOWN = 13, 24  # For a coefficient of a factor, and of a product.


@dataclass(frozen=True)
class Direction:
    """Where the rows of a batch go, and where their products with the weights are found."""

    tiles: list[list[int]]  # For each polynomial of the product, the tile for each one sent.
    sent: Tensor  # The power of X for each row of a group and each of a tile's columns.
    received: Tensor

    def spread(self, batch: Tensor) -> Tensor:
        """Return a batch as polynomials, one group of rows after another."""
        return _spread(batch, self.sent)

    def gather(self, products: Tensor) -> Tensor:
        """Return the result, with the rows and columns that padding added."""
        return _gather(products, self.received, len(self.tiles))


class Tiling:
    """The layout of a weight matrix that makes a usual training step smallest."""

    def __init__(self, outputs: int, inputs: int) -> None:
        self._shape = outputs, inputs
        height, width = _best_tile(outputs, inputs)
        self.count = _parts(outputs, height) * _parts(inputs, width)
        tiles = torch.arange(self.count).view(-1, _parts(inputs, width))
        rows = DEGREE // (height * width)
        powers = torch.arange(rows * height * width).view(rows, height, width)
        self._powers = powers[0]
        self.forward = Direction(tiles.tolist(), powers[:, 0].flip(1), powers[:, :, -1])
        self.backward = Direction(tiles.T.tolist(), powers[:, :, 0].flip(1), powers[:, -1])

    def spread(self, weights: Tensor) -> Tensor:
        """Return the weights as `count` polynomials."""
        return _spread(weights, self._powers)

    def gather(self, polynomials: Tensor) -> Tensor:
        """Undo `spread`."""
        outputs, inputs = self._shape
        return _gather(polynomials, self._powers, len(self.backward.tiles))[:outputs, :inputs]


@functools.cache
def _best_tile(outputs: int, inputs: int) -> tuple[int, int]:
    def step_bytes(tile: tuple[int, int]) -> int:
        down, across = _parts(outputs, tile[0]), _parts(inputs, tile[1])
        groups = _parts(_USUAL_BATCH, DEGREE // (tile[0] * tile[1]))
        return groups * (down + across) * (_BYTES_UP + _BYTES_DOWN) + down * across * _BYTES_UP

    heights, widths = (sorted({_parts(n, k + 1) for k in range(n)}) for n in (outputs, inputs))
    return min(((h, w) for h in heights for w in widths if h * w <= DEGREE), key=step_bytes)


def _parts(whole: int, size: int) -> int:
    return -(-whole // size)


def _spread(matrix: Tensor, powers: Tensor) -> Tensor:
    height, width = powers.shape
    padded = F.pad(matrix, (0, -matrix.size(1) % width, 0, -len(matrix) % height))
    blocks = padded.unfold(0, height, height).unfold(1, width, width).flatten(0, 1)
    polynomials = matrix.new_zeros(len(blocks), DEGREE)
    polynomials[:, powers] = blocks
    return polynomials


def _gather(polynomials: Tensor, powers: Tensor, across: int) -> Tensor:
    blocks = polynomials[:, powers].unflatten(0, (-1, across))
    return blocks.transpose(1, 2).flatten(2).flatten(0, 1)
