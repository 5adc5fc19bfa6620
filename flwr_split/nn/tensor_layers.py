"""Tensor contraction and regression layers (Kossaifi et al., arXiv:1707.08308).

Both contract their input with one small factor for each mode, and never build a full weight.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flwr_split.errors import ConfigError, require

Form = Literal["tucker", "cp"]


class TCL(nn.Module):
    """A tensor contraction layer, which shrinks a feature map along each of its modes.

    With factors U_k of shape (shape[k], rank[k]), a sample X becomes

        tucker:  Y[r_0, ..., r_n] = sum over i of X[i_0, ..., i_n] U_0[i_0, r_0] ... U_n[i_n, r_n]
        cp:      Y[r]             = sum over i of X[i_0, ..., i_n] U_0[i_0, r] ... U_n[i_n, r]

    Inputs of unit scale give outputs of unit scale at the start. The Tucker form starts as
    average pooling along the spatial modes, so that convolutions can follow it.

    Parameters
    ----------
    shape : sequence of int
        One sample's shape, channels first, such as (C, H, W) or (C, D, H, W).
    rank : int or sequence of int
        For "tucker", the output's shape; a number is the limit for every mode. For "cp", the
        number of outputs.
    form : "tucker" or "cp"
    """

    def __init__(
        self, shape: Sequence[int], rank: int | Sequence[int], form: Form = "tucker"
    ) -> None:
        super().__init__()
        self.shape, self.form = tuple(shape), form
        ranks = _ranks(self.shape, rank, form)
        self.output_shape = ranks if form == "tucker" else ranks[:1]
        factors = [torch.empty(size, r) for size, r in zip(self.shape, ranks, strict=True)]
        for mode, factor in enumerate(factors):
            if form == "cp":
                factor.normal_()
            elif mode == 0:
                nn.init.orthogonal_(factor)
            else:
                factor.copy_(F.adaptive_avg_pool1d(torch.eye(len(factor)), factor.shape[1]))
        self.factors = nn.ParameterList(F.normalize(factor, dim=0) for factor in factors)

    def forward(self, x: Tensor) -> Tensor:
        """Contract a batch of shape (N, *shape) into one of shape (N, *output_shape)."""
        first, *others = self.factors
        x = x.reshape(x.size(0), *self.shape).movedim(1, -1) @ first
        for factor in others:
            if self.form == "tucker":  # Each mode goes to the back as it is contracted.
                x = x.movedim(1, -1) @ factor
            else:
                x = torch.einsum("ni...r,ir->n...r", x, factor)
        return x

    def extra_repr(self) -> str:
        """Describe the layer."""
        return f"{self.shape} -> {self.output_shape}, form={self.form!r}"


class TRL(nn.Module):
    """A tensor regression layer: flatten-and-linear with a low-rank weight.

    Computes Y[o] = sum over i of X[i_0, ..., i_n] W[i_0, ..., i_n, o] + b[o], where W is in
    Tucker or CP form. Three submodules run in turn, and a cut can follow each: `contraction`, a
    TCL; `core`, a linear layer (None in the CP form); and `output`, a linear layer that holds the
    outputs' factor and the bias.

    Parameters
    ----------
    shape : sequence of int
        One sample's shape, channels first.
    outputs : int
    rank : int or sequence of int
        For "tucker", a rank for each mode of `shape` and one for the outputs; a number is the
        limit for all of them. For "cp", the number of components.
    form : "tucker" or "cp"
    bias : bool
    """

    def __init__(
        self,
        shape: Sequence[int],
        outputs: int,
        rank: int | Sequence[int],
        form: Form = "tucker",
        bias: bool = True,
    ) -> None:
        super().__init__()
        *ranks, last = self.ranks = _ranks((*shape, outputs), rank, form)
        self.contraction = TCL(shape, ranks if form == "tucker" else last, form)
        self.core = nn.Linear(math.prod(ranks), last, bias=False) if form == "tucker" else None
        self.output = nn.Linear(last, outputs, bias)
        if self.core is not None:
            nn.init.kaiming_normal_(self.core.weight, nonlinearity="linear")
        with torch.no_grad():
            self.output.weight.copy_(F.normalize(torch.randn(outputs, last), dim=1))
        if bias:
            nn.init.zeros_(self.output.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Map a batch of shape (N, *shape) to one of shape (N, outputs)."""
        x = self.contraction(x).flatten(1)
        return self.output(x if self.core is None else self.core(x))

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        shape: Sequence[int],
        rank: int | Sequence[int],
        form: Form = "tucker",
    ) -> Self:
        """Approximate a trained linear layer, whose inputs are flattened maps of this shape."""
        if math.prod(shape) != linear.in_features:
            raise ConfigError(
                f"A map of shape {tuple(shape)} does not flatten to the layer's "
                f"{linear.in_features} inputs: pass the shape before flattening."
            )
        layer = cls(shape, linear.out_features, rank, form, linear.bias is not None)
        weight = linear.weight.detach().T.reshape(*shape, -1).double().cpu().numpy()
        targets = [*layer.contraction.factors, layer.output.weight]
        tensorly = require("tensorly", "tensor")
        values: list[Any]
        with tensorly.backend_context("numpy", local_threadsafe=True):
            if layer.core is None:
                _, values = tensorly.decomposition.parafac(
                    weight,
                    layer.ranks[0],
                    n_iter_max=500,
                    init="random",
                    l2_reg=1e-9,
                    random_state=0,
                )
            else:
                core, factors = tensorly.decomposition.tucker(weight, list(layer.ranks))
                targets.append(layer.core.weight)
                values = [*factors, core.reshape(-1, layer.ranks[-1]).T]
        layer.to(linear.weight)
        with torch.no_grad():
            for target, value in zip(targets, values, strict=True):
                target.copy_(torch.from_numpy(value.copy()))
            if linear.bias is not None:
                layer.output.bias.copy_(linear.bias)
        return layer


def _ranks(shape: tuple[int, ...], rank: int | Sequence[int], form: str) -> tuple[int, ...]:
    if form not in ("tucker", "cp"):
        raise ConfigError(f"There is no form {form!r}: use 'tucker' or 'cp'.")
    if isinstance(rank, int | np.integer) and rank > 0:
        return tuple(int(min(rank, size) if form == "tucker" else rank) for size in shape)
    if form == "tucker" and isinstance(rank, Sequence) and len(rank) == len(shape):
        fits = all(0 < r <= size for r, size in zip(rank, shape, strict=True))
        if fits:
            return tuple(rank)
    limits = f", or one for each mode, up to {shape}" if form == "tucker" else ""
    raise ConfigError(
        f"rank={rank} does not fit the {form} form: give a whole number above 0{limits}."
    )
