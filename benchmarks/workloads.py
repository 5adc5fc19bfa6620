"""The models that are timed, with made-up data of their shapes."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from flwr_split.nn import MODELS

CLASSES, BATCH = 10, 32


def reference() -> nn.Module:
    """Return the two-layer CNN across whose cut 512 KiB pass each way in a step."""
    head = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    body = [nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*head, *body, nn.Flatten(), nn.Linear(2048, CLASSES))


class Transformer(nn.Module):
    """A vision transformer: 64 patches, 4 layers of width 128."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 128, 4, stride=4)
        layers = (nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(4))
        self.layers, self.out = nn.Sequential(*layers), nn.Linear(128, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits."""
        return self.out(self.layers(self.patches(x).flatten(2).transpose(1, 2)).mean(1))


class Workload(NamedTuple):
    """`steps` is the length of a client's turn."""

    model: str
    cut: str
    shape: tuple[int, ...]
    steps: int

    def build(self) -> nn.Module:
        """Return a new model."""
        own: dict[str, Callable[[], nn.Module]] = {
            "workloads:reference": reference,
            "workloads:Transformer": Transformer,
        }
        return own[self.model]() if self.model in own else MODELS[self.model](self.shape, CLASSES)

    def write(self, path: Path, samples: int) -> Path:
        """Save random samples in MedMNIST's layout."""
        generator, arrays = np.random.default_rng(0), {}
        for split, count in (("train", samples), ("test", BATCH)):
            values = generator.integers(256, size=(count, *self.shape), dtype=np.uint8)
            if len(self.shape) > 1:
                values = values[:, 0] if self.shape[0] == 1 else np.moveaxis(values, 1, -1)
            arrays[f"{split}_images"] = values if len(self.shape) > 1 else values / 255
            arrays[f"{split}_labels"] = np.arange(count)[:, None] % CLASSES
        np.savez(path, **arrays)
        return path


WORKLOADS = {
    "reference": Workload("workloads:reference", "2", (3, 32, 32), 300),
    "ResNet-18": Workload("resnet18", "block1", (3, 32, 32), 12),
    "3D CNN": Workload("lenet3d", "block1", (1, 32, 32, 32), 20),
    "transformer": Workload("workloads:Transformer", "layers.0", (3, 32, 32), 20),
    "table": Workload("mlp", "block1", (16,), 2000),
}
