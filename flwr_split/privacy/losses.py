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
        divisors = [_divisor(node, samples) for node in reductions]
        by_hand = math.isclose(abs(pulls[0]) * samples, 1, rel_tol=1e-5)
        scale = samples if divisors[0] == 1 and by_hand else divisors[0]
        if samples > 1 and all(divisors):
            weights = [scale * p / divisor for p, divisor in zip(pulls, divisors, strict=True)]
            if self._weights is None:
                self._weights = weights
                _check_separate(loss, outputs, samples)
            pairs = zip(weights, self._weights, strict=False)
            if not all(math.isclose(*pair, rel_tol=1e-4) for pair in pairs):
                raise SplitError(f"{_TERM_BY_TERM}, times a constant: this one's factor changes.")
        return scale


def refuse_backward(*_: object) -> None:
    """Raise, because gradients would reach the weights unclipped."""
    raise SplitError(
        "Under DP-SGD gradients come from one loss.backward() for each batch, without arguments, "
        "on a loss that torch's own functions computed from the model's outputs."
    )


def _reductions(node: Any) -> Iterator[Any]:
    """Yield the nodes that make the single numbers of which a loss is composed."""
    sources = [(source, number) for source, number in node.next_functions if source]
    if any(math.prod(s._input_metadata[number].shape) > 1 for s, number in sources):
        yield node
    else:
        for source, _ in sources:
            yield from _reductions(source)


def _divisor(node: Any, samples: int) -> float:
    """Return the part of what a reduction divides by that depends on the batch."""
    if not (node.name().startswith("Mean") or getattr(node, "_saved_reduction", 0) == _MEAN):
        return 1
    if node.name().startswith("NllLoss"):  # Class weights and ignored labels count in it.
        return node._saved_total_weight.item() / node._saved_target.shape[1:].numel()
    source, number = node.next_functions[0]
    shape = source._input_metadata[number].shape
    return samples if shape[0] == samples else math.prod(shape)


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
