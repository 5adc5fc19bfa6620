"""Runs the nodes of one part: a head, a body or a tail."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from flwr_split.cut.division import Analysis
from flwr_split.cut.graph import Attribute, Node, Reference
from flwr_split.cut.symbol import META, method
from flwr_split.errors import SplitError
from flwr_split.nested import find, replace
from flwr_split.randomness import Stream, holding

Values = dict[int, Any]
"""The results computed so far, by node index."""

_COPIES_OR_VIEWS = frozenset({"view", "reshape", "flatten", "Flatten", "contiguous", "ravel"})
_SEES_STRIDES = frozenset({"as_strided", "stride", "is_contiguous", "view_as_complex"})
_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CHANNELS_LAST = {("Conv2d", 4): _LAYOUTS[4], ("Conv3d", 5): _LAYOUTS[5]}
_RELU, _MAX_POOL = re.compile("ReLU|relu_?"), re.compile(r"MaxPool\dd|max_pool\dd")
_LATE = (Reference, torch.device)
_reshape = method("reshape")


def allows_channels_last(analysis: Analysis) -> bool:
    """Whether the graph has convolutions, and nothing in it depends on memory layout."""
    nodes = analysis.graph.nodes
    for node in nodes:
        if node.kind == "block" or node.name in _SEES_STRIDES:
            return False
        if node.name == "view" and isinstance(node.args[-1], torch.dtype):
            return False
        if node.name in _COPIES_OR_VIEWS:
            # Whether it copies depends on the layout, which shows if memory is changed later.
            memory = analysis.memory[node]
            changed = any(write.index > node.index for write in analysis.writes.get(memory, ()))
            twins = (n for n in nodes[: node.index] if analysis.memory[n] is memory)
            if changed and any(analysis.last_use.get(n, 0) > node.index for n in twins):
                return False
    return any(isinstance(node.module, nn.Conv2d | nn.Conv3d) for node in nodes)


class Stage:
    """A part's nodes, ready to run on any copy of the model."""

    def __init__(self, nodes: list[Node], needed_later: list[Node], channels_last: bool):
        self.nodes = [node for node in nodes if node.kind != "input"]
        self.channels_last = channels_last
        self.has_blocks = any(node.kind == "block" for node in nodes)
        self._pools_first = _relus_before_pooling(self.nodes, needed_later)
        self._plain_arguments = {  # Most nodes take nothing but other nodes.
            node: [source.index for source in node.args]
            for node in self.nodes
            if all(type(source) is Node for source in node.args)
        }
        last_reader = {source: node for node in nodes for source in node.inputs}
        for node in needed_later:
            last_reader.pop(node, None)
        self._spent: dict[Node, list[int]] = {node: [] for node in nodes}
        for source, reader in last_reader.items():
            self._spent[reader].append(source.index)

    def run(
        self,
        modules: Mapping[str, nn.Module],
        values: Values,
        device: torch.device,
        stream: Stream | None = None,
    ) -> None:
        """Add the nodes' results to `values`. Random draws come from `stream`, if given."""
        for node in self.nodes:
            if (indices := self._plain_arguments.get(node)) is None:
                args = resolve(node.args, modules, values, device)
            else:
                args = [values[index] for index in indices]
            kwargs = resolve(node.kwargs, modules, values, device) if node.kwargs else {}
            function = node.target if node.kind == "call" else modules[node.target]
            if node in self._pools_first:
                function = self._pools_first[node](function)
            if self.channels_last and args and isinstance(args[0], Tensor):
                if node.name in _COPIES_OR_VIEWS:
                    function = _reshape if node.name == "view" else function
                    _keep_layout_of_gradient(args[0])
                elif layout := _CHANNELS_LAST.get((node.name, args[0].dim())):
                    args = (args[0].to(memory_format=layout), *args[1:])
                elif node.draws and not node.changes:  # Masks are drawn in memory order.
                    args = (args[0].contiguous(), *args[1:])
            if node.draws or node.no_grad:
                values[node.index] = _run_with_care(node, function, args, kwargs, stream)
            else:
                values[node.index] = function(*args, **kwargs)
            for index in self._spent[node]:
                del values[index]


def _relus_before_pooling(nodes: list[Node], needed_later: list[Node]) -> dict[Node, Any]:
    """Return wrappers that swap a ReLU with the max pooling after it, which changes no value.

    The ReLU then has a fraction of the values to go through, forward and backward.
    """
    readers = Counter([*needed_later, *(source for node in nodes for source in node.inputs)])
    wrappers: dict[Node, Any] = {}
    for relu, pool in itertools.pairwise(nodes):
        if not (_is(relu, _RELU) and _is(pool, _MAX_POOL) and pool.args[:1] == (relu,)):
            continue
        source = relu.args[0] if relu.args else None
        # In place, it would also change what others read.
        alone = type(source) is Node and (not relu.changes or _is_fresh(source, nodes, readers))
        if alone and readers[relu] == 1 and not getattr(pool.module, "return_indices", False):
            wrappers[relu] = lambda _: lambda x, *_, **__: x
            # Unlike `relu`, this keeps its input, so that its result may be changed in place.
            wrappers[pool] = lambda run: lambda *a, **k: torch.threshold(run(*a, **k), 0, 0)
    return wrappers


def _is(node: Node, names: re.Pattern[str]) -> bool:
    plain = node.kind != "block" and not (node.draws or node.no_grad)
    return plain and bool(names.fullmatch(node.name))


def _is_fresh(node: Node, nodes: list[Node], readers: Counter[Node]) -> bool:
    return node.kind == "layer" and node in nodes and not node.aliases and readers[node] == 1


def _keep_layout_of_gradient(tensor: Tensor) -> None:
    """Flattening would hand the layers before it a gradient that each of them has to convert."""
    layout = _LAYOUTS.get(tensor.dim())
    if layout and tensor.grad_fn and tensor.is_contiguous(memory_format=layout):
        tensor.register_hook(lambda g: g if g is None else g.contiguous(memory_format=layout))


def resolve(
    template: Any, modules: Mapping[str, nn.Module], values: Values, device: torch.device
) -> Any:
    """Put the values in the place of a template's references."""

    def look_up(item: Any) -> Any:
        if type(item) is Node:
            return values[item.index]
        if type(item) is Attribute:
            return getattr(modules[item.module], item.name)
        return device if item == META else item

    return replace(template, _LATE, look_up)


def _run_with_care(node: Node, function: Any, args: Any, kwargs: Any, stream: Stream | None) -> Any:
    before = [id(tensor) for tensor in find((args, kwargs), Tensor)]
    with ExitStack() as stack:
        if node.no_grad:
            stack.enter_context(torch.no_grad())
        if node.draws and stream:
            stack.enter_context(holding(stream))
        result = function(*args, **kwargs)
    if before != [id(tensor) for tensor in find((args, kwargs), Tensor)] and node.target:
        raise SplitError(
            f"{node.target!r} changes a list or dict that its caller passed in, which a cut "
            "model cannot follow: return the new values instead."
        )
    return result
