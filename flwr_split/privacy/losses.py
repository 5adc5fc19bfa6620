"""Sees how a loop turns a model's outputs into its loss, and takes over its `backward`.

Clipping bounds a record's influence only if the loss is a sum over records in which no term
depends on the rest of the batch. A mean is such a sum once its divisor is undone.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from flwr_split.cut.graph import function_name
from flwr_split.errors import SplitError
from flwr_split.nested import find

_MEAN = 1  # torch's number for that reduction.
_TERM_BY_TERM = "DP-SGD needs a loss that is the mean or the sum of one term for each sample"


class Watched(Tensor):
    """A model's output, or anything that is computed from it and has a gradient."""

    on_backward: Callable[[Tensor], None]

    @classmethod
    def watch(cls, value: Any, on_backward: Callable[[Tensor], None]) -> None:
        """Turn the tensors in a nested value into this kind."""
        for tensor in find(value, Tensor):
            if type(tensor) is Tensor and tensor.requires_grad:
                tensor.__class__ = cls
                vars(tensor)["on_backward"] = on_backward

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        on_backward = find((args, kwargs), cls)[-1].on_backward
        with torch._C.DisableTorchFunctionSubclass():
            if func is Tensor.backward:
                if args[1:] or any(kwargs[key] is not None for key in ("gradient", "inputs")):
                    refuse_backward()
                return on_backward(args[0])
            if func is Tensor.__format__:
                return format(args[0].detach(), *args[1:])
            result = func(*args, **kwargs)
            if (
                function_name(func) == "mean"
                and result.numel() > 1
                and result.requires_grad
                and _over_rows(*args[1:], **kwargs)
            ):
                raise SplitError(f"{_TERM_BY_TERM}: take the mean over the batch last.")
            strangers = (t for t in find((args, kwargs), Tensor) if not isinstance(t, cls))
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in strangers):
                raise SplitError(
                    "Under DP-SGD a loss may depend on weights only through the model's outputs: "
                    "return what it needs from forward, and use weight_decay for a penalty."
                )
            cls.watch(result, on_backward)
        return result


class LossShape:
    """Makes sure that a turn's losses weigh every sample alike, whatever else is in its batch."""

    def __init__(self) -> None:
        self._weights: list[float] | None = None

    def scale(self, loss: Tensor, outputs: list[Tensor], samples: int) -> float:
        """Return what turns a batch's loss into a sum over its samples."""
        reductions = list(dict.fromkeys(_reductions(loss.grad_fn)))
        if not reductions:  # A single sample needs none.
            return 1.0
        edges = [GradientEdge(node, 0) for node in reductions]
        pulls = [pull.item() for pull in torch.autograd.grad(loss, edges, retain_graph=True)]
        counts, divisors = zip(*map(_divisors, reductions), strict=True)
        if not (all(divisors) and pulls[0]):
            return 1.0
        whole = round(1 / abs(pulls[0]))  # A sum over this is a mean that was written by hand.
        by_hand = counts[0] == 1 and math.isclose(abs(pulls[0]) * whole, 1, rel_tol=1e-5)
        scales = [counts[0]]
        if by_hand:
            scales.insert(0 if whole > 2 or whole == samples else 1, whole)
        if samples == 1:
            return scales[0]
        classes = [weight for node in reductions for weight in _class_weights(node)]
        for scale in scales:
            weights = [scale * p / d for p, d in zip(pulls, divisors, strict=True)] + classes
            if self._weights is None:
                self._weights = weights
                _check_separate(loss, outputs, samples)
            pairs = zip(weights, self._weights, strict=False)
            if all(math.isclose(*pair, rel_tol=1e-4) for pair in pairs):
                return scale
        raise SplitError(f"{_TERM_BY_TERM}, with fixed weights: this one's change with the batch.")


def refuse_backward(*_: object) -> None:
    """Raise, because gradients would reach the weights unclipped."""
    raise SplitError(
        "Under DP-SGD gradients come from one loss.backward() for each batch, without arguments, "
        "on a loss that torch's own functions computed from the model's outputs."
    )


def _over_rows(dim: Any = None, *_: object, **options: Any) -> bool:
    dim = options.get("axis", dim)
    return 0 in (dim if isinstance(dim, tuple | list) else [dim])


def _reductions(node: Any) -> Iterator[Any]:
    """Yield the nodes that make the single numbers of which a loss is composed."""
    sources = [(source, number) for source, number in node.next_functions if source]
    if any(math.prod(s._input_metadata[number].shape) > 1 for s, number in sources):
        yield node
    else:
        for source, _ in sources:
            yield from _reductions(source)


def _divisors(node: Any) -> tuple[float, float]:
    """Return the rows that a reduction averages over, and all that it divides by."""
    if not (node.name().startswith("Mean") or getattr(node, "_saved_reduction", 0) == _MEAN):
        return 1, 1
    if node.name().startswith("NllLoss"):  # Class weights and ignored labels count in it.
        total = node._saved_total_weight.item()
        return total / node._saved_target.shape[1:].numel(), total
    source, number = node.next_functions[0]
    shape = source._input_metadata[number].shape
    return shape[0], math.prod(shape)


def _class_weights(node: Any) -> list[float]:
    name = "_saved_weight" if node.name().startswith("NllLoss") else "_saved_pos_weight"
    weights = getattr(node, name, None)
    return [] if weights is None else weights.flatten().tolist()


def _check_separate(loss: Tensor, outputs: list[Tensor], samples: int) -> None:
    """The first sample's gradient must not depend on the other samples' outputs."""
    outputs = [output for output in outputs if output.shape[:1] == (samples,)]
    if not outputs:
        return
    found = torch.autograd.grad(loss, outputs, create_graph=True, allow_unused=True)
    firsts = [g[0].flatten() for g in found if g is not None and g.requires_grad]
    if not firsts:
        return
    pull = torch.cat(firsts) @ torch.linspace(1, 2, sum(map(len, firsts))).to(firsts[0])
    second = torch.autograd.grad(pull, outputs, retain_graph=True, allow_unused=True)
    if any(g is not None and g[1:].any() for g in second):
        raise SplitError(f"{_TERM_BY_TERM}, but this one compares the samples of a batch.")
