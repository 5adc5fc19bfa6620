"""The small classifier that a client keeps on its own activations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flwr_split.errors import SplitError
from flwr_split.nested import find

_SIDE, _HIDDEN, _BATCH, _RATE = 4, 128, 64, 2e-3


def summarise(crossing: Any) -> Tensor:
    """Return one row for each sample: the largest activation, pooled to a fixed size."""
    floats = [tensor for tensor in find(crossing, Tensor) if tensor.is_floating_point()]
    if not floats:
        raise SplitError("No activations cross this cut, so there is nothing to classify.")
    x = max(floats, key=Tensor.numel)
    if x.dim() == 3:  # Steps by features, or channels by steps: either length may vary.
        x = F.adaptive_avg_pool2d(x, (_SIDE**2, _SIDE**3))
    elif x.dim() in (4, 5):
        x = getattr(F, f"adaptive_avg_pool{x.dim() - 2}d")(x, _SIDE)
    return x.reshape(len(x), -1)


class AuxiliaryClassifier(nn.Sequential):
    """One hidden layer on the rows from `summarise`, with an optimizer of its own."""

    def __init__(self, rows: Tensor, classes: int, state: dict[str, Tensor]) -> None:
        width = rows.shape[1]
        super().__init__(
            nn.LayerNorm(width), nn.Linear(width, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, classes)
        )
        self.to(rows.device, torch.promote_types(rows.dtype, torch.float32))
        self.trained = bool(state)
        if state:
            self.load_state_dict(state)
        self.optimizer = torch.optim.Adam(self.parameters(), _RATE)

    def fit(self, rows: Tensor, labels: Tensor) -> None:
        """Train for one epoch."""
        with torch.enable_grad():
            for batch in torch.randperm(len(rows)).split(_BATCH):
                F.cross_entropy(self(rows[batch]), labels[batch]).backward()
                self.step()

    def step(self) -> None:
        """Apply the gradients that have built up."""
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.trained = True
