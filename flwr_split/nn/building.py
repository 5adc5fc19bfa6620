"""What the built-in models are made of. Each sizes itself to one sample's shape."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flwr_split.errors import ConfigError
from flwr_split.nn.tensor_layers import TCL, TRL

MAX_UPLOAD = 4096
"""The most numbers that a built-in model's TCL lets through for one sample."""


class Rescale(nn.Module):
    """Computes `x * scale + shift`. Both are fixed, and saved with the model."""

    scale: Tensor
    shift: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(size))
        self.register_buffer("shift", torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        """Rescale the last dimension."""
        return x * self.scale + self.shift


class BuiltIn(nn.Sequential):
    """A built-in model: `block1`, which is its default head, more blocks, then `out`."""

    default_cut = "block1"

    def __init__(
        self, layers: dict[str, nn.Module], width: int, outputs: int, regression: bool
    ) -> None:
        super().__init__(OrderedDict(layers, out=nn.Linear(width, outputs)))
        if regression:
            self.add_module("target_units", Rescale(outputs))


class Layers:
    """Makes layers of the right dimension, and keeps track of the shape that they produce."""

    def __init__(self, shape: Sequence[int], batch_norm: bool) -> None:
        self.channels, *self.sides = shape
        self._batch_norm = batch_norm
        self._pooled_already = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape after the layers made so far."""
        return (self.channels, *self.sides)

    def conv(self, width: int, kernel: int = 3, stride: int = 1, bias: bool = False) -> nn.Module:
        """Return a convolution that keeps the size, apart from its stride."""
        layer = self._sized("Conv")(self.channels, width, kernel, stride, kernel // 2, bias=bias)
        self.channels, self.sides = width, [-(-side // stride) for side in self.sides]
        return layer

    def pool(self) -> nn.Module:
        """Return max pooling that halves the sides of 4 or more, unless a TCL just has."""
        if self._pooled_already:
            self._pooled_already = False
            return nn.Identity()
        window = [2 if side >= 4 else 1 for side in self.sides]
        self.sides = [side // n for side, n in zip(self.sides, window, strict=True)]
        return self._sized("MaxPool")(window)

    def norm(self) -> nn.Module:
        """Return BatchNorm or GroupNorm."""
        if self._batch_norm:
            return self._sized("BatchNorm")(self.channels)
        return nn.GroupNorm(math.gcd(self.channels, 4), self.channels)

    def block(self, width: int, kernel: int = 3, stride: int = 1, pool: bool = True) -> nn.Module:
        """Return convolution, pooling, normalisation and ReLU; pooling early saves work."""
        layers = [self.conv(width, kernel, stride), *([self.pool()] if pool else [])]
        return nn.Sequential(*layers, self.norm(), nn.ReLU())

    def shrink(self, limit: int) -> nn.Module:
        """Return average pooling to sides of at most `limit`."""
        self.sides = [min(side, limit) for side in self.sides]
        return self._sized("AdaptiveAvgPool")(self.sides)

    def contract(self) -> nn.Module:
        """Return a TCL that leaves a sixteenth of the numbers: at least 64, at most 4,096."""
        rank = list(self.shape)
        while math.prod(rank) > min(MAX_UPLOAD, max(64, math.prod(self.shape) // 16)):
            largest = rank.index(max(rank))
            rank[largest] = -(-rank[largest] // 2)
        layer = TCL(self.shape, rank)
        self._pooled_already = rank[1:] != self.sides
        self.channels, *self.sides = rank
        return layer

    def _sized(self, kind: str) -> Any:
        return getattr(nn, f"{kind}{len(self.sides)}d")


class ConvNet(BuiltIn):
    """Convolution blocks and a hidden layer, for signals, images and volumes.

    `shape` is one sample's, channels first. With `tensor`, a TCL named `tcl` follows the first
    block and ends the default head, and the hidden layer is a TRL. `group_norm` puts GroupNorm in
    place of BatchNorm.
    """

    batch_norm = True
    hidden_width = 128
    final_side = 4

    def __init__(
        self,
        shape: Sequence[int],
        outputs: int,
        regression: bool = False,
        tensor: bool = False,
        group_norm: bool = False,
    ) -> None:
        if not 2 <= len(shape) <= 4:
            raise ConfigError(
                f"{type(self).__name__} takes signals, images and volumes, not inputs of shape "
                f'{tuple(shape)}: use model="mlp".'
            )
        make, width = Layers(shape, self.batch_norm and not group_norm), self.hidden_width
        layers: dict[str, nn.Module] = {}
        for number, block in enumerate(self.blocks(make), start=1):
            layers[f"block{number}"] = block
            if tensor and number == 1:
                layers["tcl"] = make.contract()
        if max(make.sides) > self.final_side:
            layers["shrink"] = make.shrink(self.final_side)
        features = math.prod(make.shape)
        if width:
            linear = (
                [TRL(make.shape, width, 32)]
                if tensor
                else [nn.Flatten(), nn.Linear(features, width)]
            )
            layers["hidden"] = nn.Sequential(*linear, nn.ReLU(), nn.Dropout(0.3))
        else:
            layers["flatten"] = nn.Flatten()
        super().__init__(layers, width or features, outputs, regression)
        self.default_cut = "tcl" if tensor else "block1"

    @staticmethod
    def blocks(make: Layers) -> Iterator[nn.Module]:
        """Yield the convolution blocks, one at a time."""
        raise NotImplementedError
