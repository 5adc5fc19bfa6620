"""Watches a forward pass, so that its backward pass gives each sample's own gradients.

It works on operations, since a cut model's modules may never be called. Wherever the samples
meet a weight, a linear layer or a convolution keeps its input; any other operation is run under
`vmap`, with a view of the weight for each sample.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import grad
from torch.overrides import TorchFunctionMode

from flwr_split.cut.exposure import memory_of
from flwr_split.cut.graph import BORROWS, SHAPED_LIKE, function_name, writes_first_argument
from flwr_split.errors import SplitError, one_line
from flwr_split.nested import find, replace
from flwr_split.privacy.clipping import Products, SampleGradients

_ROW_BY_ROW = frozenset(
    prefix + name + suffix
    for name in ("add", "sub", "mul", "div", "truediv", "cat", "concat", "stack", "where", "bmm")
    for prefix, suffix in (("", ""), ("i", ""), ("r", ""), ("", "_"))
)
_ATTENTION = "multi_head_attention_forward"  # The batch is the second dimension of its sequences.
_BATCH_FIRST = "keep the batch as the first dimension wherever a weight is used"


class _Use(NamedTuple):
    edge: GradientEdge
    collect: Callable[[SampleGradients, Tensor], None]


class Tape(TorchFunctionMode):
    """The uses of weights in one pass over a batch. `inputs` hold the samples."""

    def __init__(self, samples: int, inputs: Any) -> None:
        super().__init__()
        self.samples = samples
        self.paused = False
        self._data = weakref.WeakSet[Any]()
        self._uses: list[_Use] = []
        self._checked = 0
        self.mark(inputs)

    @property
    def edges(self) -> list[GradientEdge]:
        """What `collect` needs the gradients of."""
        return [use.edge for use in self._uses]

    def collect(self, into: SampleGradients, gradients: Sequence[Tensor | None]) -> None:
        """Work out the samples' gradients from those of the `edges`."""
        for use, gradient in zip(self._uses, gradients, strict=True):
            if gradient is not None:
                use.collect(into, gradient)

    def mark(self, value: Any) -> None:
        """Take the tensors in a nested value to depend on the samples."""
        self._data.update(map(memory_of, find(value, Tensor)))

    def holds(self, tensor: Tensor) -> bool:
        """Whether a tensor depends on the samples."""
        return not isinstance(tensor, nn.Parameter) and memory_of(tensor) in self._data

    def check_results(self, results: Any, thoroughly: bool) -> None:
        """Refuse results whose gradients could not be told apart by sample."""
        tracked = [tensor for tensor in find(results, Tensor) if tensor.requires_grad]
        if not all(map(self.holds, tracked)):
            _refuse("a weight is passed on by itself", "apply it to the samples in the same part")
        uses, self._checked = self._uses[self._checked :], len(self._uses)
        # A size that occurs twice may be chance, as in a recurrent layer's state.
        firsts = [
            t[0] for t in tracked if self.samples in t.shape[:1] and self.samples not in t.shape[1:]
        ]
        if thoroughly and uses and firsts:
            pulls = [torch.linspace(1, 2, t.numel()).to(t).view(t.shape) for t in firsts]
            edges = [use.edge for use in uses]
            found = torch.autograd.grad(firsts, edges, pulls, retain_graph=True, allow_unused=True)
            if any(g is not None and g.reshape(self.samples, -1)[1:].any() for g in found):
                refuse_mixing()

    def check_state(self, model: nn.Module) -> None:
        """Refuse a model that has stored something of the samples."""
        for key, tensor in (*model.named_buffers(), *model.named_parameters()):
            if type(tensor) in (Tensor, nn.Parameter) and memory_of(tensor) in self._data:
                _refuse(f"{key!r} is set from the samples, unclipped", "leave that out")

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.paused or SHAPED_LIKE.fullmatch(name := function_name(func)):
            return func(*args, **kwargs)
        if name == "to" and len(args) == 1 and kwargs == {"memory_format": torch.channels_last}:
            return args[0]  # Each sample's gradient takes longer in that layout.
        read = find(args[:1] if name in BORROWS or name == "to" else (args, kwargs), Tensor)
        others = [tensor for tensor in read if not self.holds(tensor)]
        if len(others) == len(read):
            return func(*args, **kwargs)
        if name == "batch_norm" or (name == "instance_norm" and _has_statistics(args, kwargs)):
            _refuse(f"{name} uses statistics of the batch", "use group_norm")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in others):
            result = self._meet(name, func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        self.mark(args[0] if name == "setitem" else result)
        return result

    def _meet(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rule = _RULES.get(name)
        plain = rule and not kwargs and [*map(self.holds, args[:2])] == [True, False]
        if not (rule and plain and not find(args[3:], str) and self._fits(args[0], 0)):
            return self._one_by_one(name, func, args, kwargs)
        result = func(*args)
        # A later change in place would take a view's edge out of the graph.
        result = result.clone() if result._is_view() else result
        inputs, weight, bias, *settings = (*args, None) if len(args) == 2 else args
        collect = functools.partial(_collect, rule, inputs.detach(), weight, bias, settings)
        self._uses.append(_Use(get_gradient_edge(result), collect))
        return result

    def _one_by_one(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = list({id(t): t for t in find((args, kwargs), Tensor)}.values())
        rank = max(t.dim() for t in tensors if self.holds(t))
        dims = [self._batch_dim(name, tensor, rank) for tensor in tensors]
        if any(dim is not None and not self._fits(t, dim) for t, dim in zip(tensors, dims)):  # noqa: B905
            _refuse(f"{name} gets the samples in another order", _BATCH_FIRST)
        given = list(map(self._spread, tensors, dims))
        in_place = name == "setitem" or writes_first_argument(name, kwargs, None)
        layout: list[Any] = []

        def run(*own: Tensor) -> list[Tensor]:
            by_id = {id(old): new for old, new in zip(tensors, own, strict=True)}
            first, rest, options = replace(
                (args[:1], args[1:], kwargs), Tensor, lambda t: by_id[id(t)]
            )
            first = (first[0].clone(),) if in_place else first
            result = func(*first, *rest, **options)
            layout.append(first[0] if in_place else result)
            return find(layout[0], Tensor)

        in_dims = tuple(0 if t.requires_grad and d is None else d for t, d in zip(tensors, dims))  # noqa: B905
        try:
            results = torch.vmap(run, in_dims, randomness="different")(*given)
        except RuntimeError as error:
            _refuse(f"{name} cannot run sample by sample ({one_line(error)})", "freeze its weights")
        if name == _ATTENTION:
            results[0] = results[0].movedim(0, 1).flatten(1, 2)
        joined = (r if name == _ATTENTION and r is results[0] else r.flatten(0, 1) for r in results)
        result = replace(layout[0], Tensor, lambda _: next(joined))
        return args[0].copy_(result) if in_place else result

    def _batch_dim(self, name: str, tensor: Tensor, rank: int) -> int | None:
        if self.holds(tensor):
            return int(name == _ATTENTION and tensor.dim() == 3)
        in_rows = name in _ROW_BY_ROW and tensor.dim() == rank and len(tensor) == self.samples
        return 0 if in_rows else None

    def _fits(self, tensor: Tensor, dim: int) -> bool:
        return tensor.dim() > dim and tensor.shape[dim] % self.samples == 0

    def _spread(self, tensor: Tensor, dim: int | None) -> Tensor:
        """Return what `vmap` takes for a tensor: for a weight, one that keeps its gradients."""
        if tensor.requires_grad and not self.holds(tensor):
            add = SampleGradients.add if dim is None else SampleGradients.add_by_row
            source, tensor = tensor, tensor.detach()
            if dim is None:
                tensor = tensor.expand(self.samples, *tensor.shape)
            edge = get_gradient_edge(tensor.requires_grad_())
            self._uses.append(_Use(edge, lambda into, gradient: add(into, source, gradient)))
        return tensor if dim is None else tensor.unflatten(dim, (self.samples, -1))


def _collect(
    rule: Callable[..., tuple[Tensor | Products, Tensor]],
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: list[Any],
    into: SampleGradients,
    gradient: Tensor,
) -> None:
    exact = torch.promote_types(weight.dtype, torch.float32)
    inputs, gradient = (t.to(exact).unflatten(0, (into.samples, -1)) for t in (inputs, gradient))
    of_weight, of_bias = rule(inputs, gradient, weight, *settings)
    for source, gradients in ((weight, of_weight), (bias, of_bias)):
        if source is not None and source.requires_grad:
            into.add(source, gradients)


def _linear(inputs: Tensor, gradient: Tensor, weight: Tensor) -> tuple[Tensor | Products, Tensor]:
    products = Products(gradient.flatten(1, -2), inputs.flatten(1, -2))
    pay = Products.pay(products.inputs.shape[1], weight)
    return products if pay else products.multiplied(weight), products.outputs.sum(1)


def _convolution(
    inputs: Tensor,
    gradient: Tensor,
    weight: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> tuple[Tensor | Products, Tensor]:
    """`inputs` and `gradient` are (samples, rows of each, channels, *sides)."""
    samples, kernel = len(inputs), weight.shape[2:]
    stride, padding, dilation = (
        torch.tensor(v).expand(len(kernel)).tolist() for v in (stride, padding, dilation)
    )
    of_bias = gradient.sum((1, *range(3, gradient.dim())))
    pay = Products.pay(gradient[0, :, 0].numel(), weight)
    if groups == 1 and (pay or len(kernel) < 3):  # A volume's patches would be large.
        patches = F.pad(inputs, [side for side in reversed(padding) for _ in range(2)])
        for dim, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), 3):
            patches = patches.unfold(dim, gap * (size - 1) + 1, step)[..., ::gap]
        last = range(-len(kernel), 0)
        patches = patches.movedim((2, *last), tuple(range(1, 2 + len(kernel))))
        rows = patches.reshape(samples, weight[0].numel(), -1).mT
        products = Products(gradient.transpose(1, 2).flatten(2).mT, rows)
        return products if pay else products.multiplied(weight), of_bias
    # Each sample is a group of one large convolution.
    backward = getattr(grad, f"conv{len(kernel)}d_weight")
    inputs, gradient = (t.transpose(0, 1).flatten(1, 2) for t in (inputs, gradient))
    shape = (samples * len(weight), *weight.shape[1:])
    found = backward(inputs, shape, gradient, stride, padding, dilation, samples * groups)
    return found.unflatten(0, (samples, -1)), of_bias


_RULES: dict[str, Callable[..., tuple[Tensor | Products, Tensor]]] = {
    "linear": _linear,
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
}


def _has_statistics(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return (args[1] if args[1:] else kwargs.get("running_mean")) is not None


def refuse_mixing() -> NoReturn:
    """Raise, because one sample's result depends on the others."""
    _refuse(
        "a sample's result depends on the rest of its batch",
        f"treat samples one by one, and {_BATCH_FIRST}",
    )


def _refuse(problem: str, fix: str) -> NoReturn:
    raise SplitError(f"DP-SGD cannot train this model, as {problem}: {fix}.") from None
