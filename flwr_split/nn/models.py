"""Small models that size themselves to the data."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn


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


class CNN(BuiltIn):
    """Three convolution blocks and a hidden layer, for signals, images and volumes.

    `shape` is one sample's, channels first.
    """

    def __init__(self, shape: Sequence[int], outputs: int, regression: bool = False) -> None:
        channels, *sides = shape
        conv, norm, pool, average = (
            getattr(nn, f"{kind}{len(sides)}d")
            for kind in ("Conv", "BatchNorm", "MaxPool", "AdaptiveAvgPool")
        )
        layers: dict[str, nn.Module] = {}
        for number, width in enumerate((16, 32, 64), start=1):
            window = [2 if side >= 4 else 1 for side in sides]
            # Pooling first leaves less for the normalisation to do.
            layers[f"block{number}"] = nn.Sequential(
                conv(channels, width, 3, padding=1, bias=False),
                pool(window),
                norm(width),
                nn.ReLU(),
            )
            channels, sides = width, [side // n for side, n in zip(sides, window, strict=True)]
        if max(sides) > 4:
            sides = [min(side, 4) for side in sides]
            layers["shrink"] = average(sides)
        features = channels * math.prod(sides)
        layers["hidden"] = nn.Sequential(
            nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Dropout(0.3)
        )
        super().__init__(layers, 128, outputs, regression)


class MLP(BuiltIn):
    """Two hidden layers, for rows of numbers.

    The first is narrower than its input, because a wider one could be inverted exactly.
    """

    def __init__(self, shape: Sequence[int], outputs: int, regression: bool = False) -> None:
        features = math.prod(shape)
        narrow = max(1, min(features - 1, 128))
        layers: dict[str, nn.Module] = {
            "flatten": nn.Flatten(),
            "standardize": Rescale(features),
            "block1": nn.Sequential(nn.Linear(features, narrow), nn.LeakyReLU(0.2)),
            "block2": nn.Sequential(nn.Linear(narrow, 128), nn.LeakyReLU(0.2)),
        }
        super().__init__(layers, 128, outputs, regression)


MODELS: dict[str, type[CNN] | type[MLP]] = {"cnn": CNN, "mlp": MLP}
