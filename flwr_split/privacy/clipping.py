"""Holds each sample's gradient of a part's weights, until they are clipped, summed and noised."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flwr_split.errors import DIVERGED, SplitError
from flwr_split.privacy.noise import gaussian


@dataclass
class Products:
    """Each sample's `outputs.T @ inputs`, left unmultiplied; both are (samples, terms, width)."""

    outputs: Tensor
    inputs: Tensor

    @staticmethod
    def pay(terms: int, weight: Tensor) -> bool:
        """Whether norms are cheaper from the factors (Li et al., arXiv:2110.05679)."""
        return 4 * terms**2 < weight.numel()

    def multiplied(self, like: Tensor) -> Tensor:
        """Return the gradients themselves."""
        return (self.outputs.mT @ self.inputs).view(-1, *like.shape)


class SampleGradients:
    """The gradients of one batch. Row i of everything that is added belongs to sample i."""

    def __init__(self, weights: list[Tensor], samples: int) -> None:
        self._weights, self.samples = weights, samples
        self._numbers = {id(weight): number for number, weight in enumerate(weights)}
        self._held: dict[int, Tensor | Products] = {}

    def add(self, source: Tensor, gradients: Tensor | Products) -> None:
        """Add the gradients of a weight, or of a tensor that was computed from weights alone."""
        number = self._numbers.get(id(source))
        if number is not None and number not in self._held:
            self._held[number] = gradients
        elif number is not None:
            self._held[number] = _dense(self._held[number], source) + _dense(gradients, source)
        else:
            rows = _dense(gradients, source).to(source.dtype)
            found = self._through(source, rows, is_grads_batched=True)
            for weight, gradient in found:
                self.add(weight, gradient)

    def add_by_row(self, source: Tensor, gradient: Tensor) -> None:
        """Add the gradient of a tensor that weights alone give, with a row for each sample."""
        by_sample = [self._through(row, own) for row, own in zip(source, gradient, strict=True)]
        for pairs in zip(*by_sample, strict=True):
            self.add(pairs[0][0], torch.stack([own for _, own in pairs]))

    def squares(self) -> Tensor:
        """Return each sample's squared norm, in float64 on the CPU."""
        parts = [
            ((g.outputs @ g.outputs.mT) * (g.inputs @ g.inputs.mT)).sum((1, 2)).clamp(min=0)
            if isinstance(g, Products)
            else torch.linalg.vector_norm(g.reshape(self.samples, -1), dim=1).square()
            for g in self._held.values()
        ]
        if not parts:
            return torch.zeros(self.samples, dtype=torch.float64)
        return torch.stack([part.double() for part in parts]).sum(0).cpu()

    def release(self, factors: Tensor, deviation: float) -> dict[int, Tensor]:
        """Return, by number, each trained weight's noised sum of gradients times `factors`."""
        sums = {}
        for number, weight in enumerate(self._weights):
            if not weight.requires_grad:
                continue
            total = gaussian(weight, deviation) if deviation else torch.zeros_like(weight)
            if isinstance(held := self._held.get(number), Products):
                scaled = held.outputs * factors.to(held.outputs).view(-1, 1, 1)
                total += (scaled.flatten(0, 1).T @ held.inputs.flatten(0, 1)).view(weight.shape)
            elif held is not None:
                total += (factors.to(held) @ held.reshape(self.samples, -1)).view(weight.shape)
            sums[number] = total
        return sums

    def _through(
        self, source: Tensor, gradient: Tensor, **how: bool
    ) -> list[tuple[Tensor, Tensor]]:
        trained = [weight for weight in self._weights if weight.requires_grad]
        found = trained and torch.autograd.grad(
            source, trained, gradient, retain_graph=True, allow_unused=True, **how
        )
        return [(w, g) for w, g in zip(trained, found, strict=True) if g is not None]


def clip_factors(squares: Tensor, clip: float) -> Tensor:
    """Return what brings each sample's norm down to `clip`."""
    if not squares.isfinite().all():
        raise SplitError(DIVERGED)
    return (clip / (squares.sqrt() + 1e-6)).clamp(max=1)


def _dense(gradients: Tensor | Products, like: Tensor) -> Tensor:
    return gradients.multiplied(like) if isinstance(gradients, Products) else gradients
