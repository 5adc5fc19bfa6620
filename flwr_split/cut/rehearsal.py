"""Runs a copy of a model on a sample batch, and notes which code touches which tensor."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from flwr_split.cut import hugging_face
from flwr_split.cut.calls import Call, Calls
from flwr_split.cut.exposure import Exposure, Shown, memory_of
from flwr_split.cut.forms import call_with
from flwr_split.cut.graph import SHAPED_LIKE, SIZES, has_hooks, writes_first_argument
from flwr_split.cut.inspection import (
    attributes,
    copy_model,
    device_of,
    first_keys,
    freeze,
    skip_flattening,
    surroundings,
    tensors_of,
)
from flwr_split.cut.outlines import Outline, fill, flatten
from flwr_split.cut.refusals import leak_of
from flwr_split.errors import CutError, one_line
from flwr_split.nested import find, replace
from flwr_split.randomness import Stream

_LOSS = re.compile(r".*(loss|cross_entropy).*|kl_div")


@dataclass(eq=False)
class Value:
    """A tensor of the pass. `key` names it if it is in the model's `state_dict`."""

    born: int
    size: int  # In bytes.
    has_gradient: bool
    key: str | None = None
    held: bool = False  # By the model, as a weight or a constant.
    same_as: "Value | None" = None  # Each submodule's results count as new values.


@dataclass
class Operation:
    """A call of a torch function, or a look at a tensor's attribute."""

    reads: list[Value]
    only_sizes: bool
    writes: bool
    flops: int
    saved: dict[Any, int]  # The bytes that it keeps for the backward pass, by memory.


@dataclass
class Visit:
    """A call of a submodule. With an `obstacle`, it cannot run on the server as a whole."""

    path: str
    start: int
    surroundings: tuple[Any, ...]
    shown: Shown
    reads: list[Value]
    items: list["Visit | Operation"] = field(default_factory=list)
    end: int = 0
    outline: Outline = field(default_factory=list)
    results: list[Value | None] = field(default_factory=list)  # None for what is no tensor.
    obstacle: str | None = None
    assigns: bool = False
    takes_labels: bool = False  # A loss inside it takes what passed for a mask.
    skips_padding: bool = False  # As `nn.TransformerEncoder` does, unless it is watched.

    def visits(self) -> Iterator["Visit"]:
        """Yield the calls inside this one, and this one, in the order in which they end."""
        for item in self.items:
            if isinstance(item, Visit):
                yield from item.visits()
        yield self


class Rehearsal(Exposure):
    """One pass. Time is counted in `operations`; `count_flops` returns a running total."""

    def __init__(
        self,
        model: nn.Module,
        arguments: dict[str, Any],
        training: bool,
        count_flops: Callable[[], int] = int,
    ) -> None:
        twin = copy_model(model, lambda tensor: tensor.detach().clone()).train(training)
        skip_flattening(twin)
        device = device_of(list(twin.parameters()))
        arguments = replace(arguments, Tensor, lambda tensor: tensor.to(device, copy=True))
        super().__init__(twin.forward, arguments)
        self.operations: list[Operation] = []
        self._values = WeakIdKeyDictionary()
        self._count_flops, self._flops = count_flops, count_flops()
        self._saved: dict[Any, int] = {}
        self._memories: dict[Any, object] = WeakIdKeyDictionary()  # type: ignore[assignment]
        keys = first_keys(twin)
        for _, tensor in tensors_of(twin):
            value = self._value(tensor)
            value.key, value.held = keys.get(id(tensor)), True
            self._memories[memory_of(tensor)] = None
        self.root = Visit("", 0, (), Shown(), [])
        self._open = [self.root]
        for path, module in twin.named_modules():
            forward = module.forward
            if hugging_face.has_cache(module):
                forward = hugging_face.without_cache(forward)
            if path:
                forward = functools.partial(self._visit, path, module, forward)
            vars(module)["forward"] = forward
        saving = torch.autograd.graph.saved_tensors_hooks(self._save, lambda nothing: nothing)
        with Stream(0), torch.inference_mode(False), torch.enable_grad(), saving, self:
            try:
                output = call_with(twin.forward, arguments)
            except Exception as error:
                raise CutError(
                    f"{type(model).__name__} fails on its example ({one_line(error)}): pass a "
                    "sample batch as example=, with the arguments that the loop will use."
                ) from None
        self.note("return", (output,), {}, None)
        self.root.end = len(self.operations)
        calls = (Call(visit.path, visit.start, visit.end) for visit in self.root.visits())
        self.calls = Calls(twin, calls, {})
        del self._values, self._memories

    def note(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Take in one operation that has run."""
        super().note(name, args, kwargs, result)
        if name == "device":
            return
        if _LOSS.fullmatch(name) and self.of((args, kwargs)).side:
            for visit in self._open:
                visit.takes_labels = True
        before, self._flops = self._flops, self._count_flops()
        reads = [self._value(tensor) for tensor in find((args, kwargs), Tensor)]
        only_sizes = name in (*SIZES, "len", "requires_grad") or bool(SHAPED_LIKE.fullmatch(name))
        writes = writes_first_argument(name, kwargs, None) or "out" in kwargs
        self._record(Operation(reads, only_sizes, writes, self._flops - before, self._saved))
        self._saved = {}
        for tensor in find(result, Tensor):
            self._value(tensor, len(self.operations) - 1)

    def _record(self, operation: Operation) -> None:
        self.operations.append(operation)
        self._open[-1].items.append(operation)

    def _value(self, tensor: Tensor, born: int = -1) -> Value:
        if tensor not in self._values:
            size = tensor.numel() * tensor.element_size()
            self._values[tensor] = Value(born, size, tensor.requires_grad)
        value: Value = self._values[tensor]
        return value

    def _save(self, tensor: Tensor) -> None:
        """Count what autograd would keep, apart from weights, and let go of it."""
        memory = memory_of(tensor)
        if token := self._memories.setdefault(memory, object()):
            self._saved[token] = memory.nbytes()

    def _visit(self, path: str, module: nn.Module, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        def state() -> list[Any]:
            tensors = find((args, kwargs), Tensor)
            return [[(id(t), t._version) for t in tensors], freeze(attributes(module))]

        with torch._C.DisableTorchFunction():
            reads = [self._value(tensor) for tensor in find((args, kwargs), Tensor)]
            shown, before = self.of((args, kwargs)), state()
            visit = Visit(path, len(self.operations), surroundings(), shown, reads)
        padding = kwargs.get("src_key_padding_mask", args[2] if args[2:] else None)
        visit.skips_padding = getattr(module, "use_nested_tensor", False) and padding is not None
        self._open[-1].items.append(visit)
        self._open.append(visit)
        self._record(Operation([], True, False, 0, {}))  # So that no call is empty.
        try:
            result = run(*args, **kwargs)
        finally:
            self._open.pop()
        visit.end = len(self.operations)
        with torch._C.DisableTorchFunction():
            changes, assigns = (old != new for old, new in zip(before, state(), strict=True))
            visit.assigns = assigns or any(inner.assigns for inner in visit.visits())
            obstacles = {
                "it changes its arguments in place": changes,
                "it changes its attributes": visit.assigns,
                "it computes a loss": visit.takes_labels,
                "it has hooks": has_hooks(module),
                leak_of(shown.raw or [""]): bool(shown.raw),
            }
            visit.obstacle = next((text for text, found in obstacles.items() if found), None)
            try:
                flatten((args, kwargs))
                visit.outline, leaves = flatten(result)
            except CutError as error:
                visit.obstacle = visit.obstacle or str(error)
            return result if visit.obstacle else self._renew(visit, leaves)

    def _renew(self, visit: Visit, leaves: list[Any]) -> Any:
        """Return the result in new tensors, so that its uses are told from an argument's."""
        for place, leaf in enumerate(leaves):
            visit.results.append(None)
            if isinstance(leaf, Tensor):
                leaves[place] = torch.ops.aten.alias(leaf)
                value = visit.results[place] = self._value(leaves[place], visit.end - 1)
                value.same_as = self._value(leaf)
        return fill(visit.outline, leaves.__getitem__)
