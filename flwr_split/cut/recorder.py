"""Records a forward pass without running it on data.

Inputs are symbols or, where shapes are known, tensors on the meta device. Unlike `torch.fx`
this patches nothing, so other threads can train meanwhile. A submodule that does something a
graph cannot repeat becomes one opaque node and later runs as it is written.
"""

import enum
import functools
import inspect
import operator
import random
import re
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import CodeType, EllipsisType, FrameType, NoneType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from flwr_split.cut.calls import Call
from flwr_split.cut.graph import (
    BORROWS,
    Attribute,
    Graph,
    Node,
    function_name,
    has_hooks,
    writes_first_argument,
)
from flwr_split.cut.inspection import (
    GENERATORS,
    attributes,
    freeze,
    is_layer,
    names_in,
    outside_values,
    reads_device_type,
    skip_flattening,
)
from flwr_split.cut.symbol import META, NEEDS_VALUE, Symbol, UnfollowableError, method
from flwr_split.errors import in_users_code, one_line, place_in_users_code
from flwr_split.nested import find, replace
from flwr_split.randomness import Stream

_TO_PYTHON = frozenset({"bool", "int", "float", "index", "contains", "array", "numpy"})
_ABOUT_THE_RUN = frozenset(
    {"set", "is_cuda", "is_cpu", "requires_grad", "register_hook", "retain_grad", "backward"}
)
_UNREPEATABLE = {
    vars(torch.autograd.Function)["apply"].__func__.__code__: "calls an autograd Function",
    torch.autocast.__enter__.__code__: "switches autocast",
}
_CONSTANTS = (
    *(NoneType, EllipsisType, int, float, complex, str, range, enum.Enum, np.generic, np.ndarray),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_TAKE_SIZES = re.compile(r"expand|(new_)?(zeros|ones|empty)|randn?")
_DRAWS = "draws from Python's or NumPy's random generator"
_PLUMBING = ("flwr_split.cut.", "flwr_split.nested", "torch.overrides", "torch.nn.modules.module")


def record(
    model: nn.Module, arguments: dict[str, Any], places: dict[int, Attribute], keep: frozenset[str]
) -> Graph:
    """Record one call of `model`, which is a throwaway copy on the meta device.

    `arguments` are keyed by position ("0", "1") or keyword, and `Unknown` marks those that
    become symbols. `places` names the model's tensors by id. The `torch.nn` layers in
    `keep` are followed instead of being taken whole.
    """
    # A new thread starts free of the caller's grad mode, autocast and profiler.
    with Stream(0), ThreadPoolExecutor(1) as thread:
        return thread.submit(Recorder(places, keep).run, model, arguments).result()


class Unknown:
    """Marks an argument about which nothing is known."""


class Recorder(TorchFunctionMode):
    """Builds a `Graph` from the torch calls and submodule calls of one thread."""

    def __init__(self, places: dict[int, Attribute], keep: frozenset[str]) -> None:
        super().__init__()
        self._graph = Graph()
        self._keep = keep
        self._known: dict[int, Node | Attribute] = dict(places)
        self._alive: list[Tensor] = []  # Keeps the ids in `_known` from being reused.
        self._seen: set[CodeType] = set()
        self._paused = False
        self._asking_type = False
        self.reading_sizes = False  # Whether torch is parsing the likes of `zeros(n, 4)`.
        self._obstacle: str | None = None
        self._generators = _python_generators()

    def run(self, model: nn.Module, arguments: dict[str, Any]) -> Graph:
        """Record one call of the model."""
        names = list(inspect.signature(model.forward).parameters)
        args, kwargs = [], {}
        for key, value in arguments.items():
            if find(value, (Tensor, Unknown)):
                name = names[min(int(key), len(names) - 1)] if key.isdigit() else key
                value = self._bind(value, self._add("input", name, key))
            if key.isdigit():
                args.append(value)
            else:
                kwargs[key] = value
        for path, module in model.named_modules():
            vars(module)["forward"] = functools.partial(self._visit, path, module, module.forward)
            if path and has_hooks(module):
                vars(module)["_call_impl"] = functools.partial(
                    self._visit, path, module, module._call_impl
                )
        skip_flattening(model)
        sys.setprofile(self._watch)
        try:
            with self:
                self._graph.output = self._refer(model.forward(*args, **kwargs))
        finally:
            sys.setprofile(None)
        return self._graph

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self._paused:
            return func(*args, **(kwargs or {}))
        name = function_name(func)
        if func.__name__ == f"__{name}__" and name in _TO_PYTHON and args[0].is_meta:
            self.give_up(NEEDS_VALUE)
        if name in _ABOUT_THE_RUN:
            self.give_up(f"uses a tensor's {name}" if name != "set" else "assigns to a tensor")
        return self.call(name, func, args, kwargs)

    def call(self, name: str, func: Any, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        """Record a function call and return what stands for its result."""
        if name in BORROWS and len(args) == 2:  # Needs the other tensor's form, not its values.
            name, borrowed = BORROWS[name]
            func, args = method(name), (args[0], getattr(args[1], borrowed))
        return self._emit("call", name, func, func, args, kwargs or {})

    def type_was_asked(self) -> None:
        """Note that a symbol was asked for its class."""
        if self._asking_type:
            self._note("checks a value's type")

    def give_up(self, obstacle: str) -> NoReturn:
        """Stop following the current module, even if its code catches the exception."""
        self._note(obstacle)
        raise UnfollowableError(obstacle)

    def _note(self, obstacle: str) -> None:
        if not (self._obstacle or self._paused):
            self._obstacle = obstacle + place_in_users_code(traceback.walk_stack(sys._getframe()))

    def _visit(self, path: str, module: nn.Module, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._paused:
            return run(*args, **kwargs)
        self._notice_draws()
        graph, name = self._graph, type(module).__name__
        find_nodes = operator.attrgetter("_node")
        replace((args, kwargs), Symbol, find_nodes)  # Members get nodes before the call starts.
        start, calls = len(graph.nodes), len(graph.calls)
        if path and is_layer(module) and path not in self._keep:
            result = self._emit("layer", name, path, run, args, kwargs, module)
        else:
            untouched = replace((args, kwargs), Tensor, lambda tensor: tensor)
            result, obstacle = self._follow(path, module, run, args, kwargs)
            if obstacle:
                del graph.nodes[start:], graph.calls[calls:]
                graph.obstacles[path] = obstacle
                result = self._emit("block", name, path, run, untouched[0], untouched[1], module)
        graph.calls.append(Call(path, start, len(graph.nodes)))
        return result

    def _follow(
        self, path: str, module: nn.Module, run: Any, args: Any, kwargs: Any
    ) -> tuple[Any, str | None]:
        """Record the inside of a module; return its result and what stood in the way."""
        if path and has_hooks(module):
            return None, "has hooks"
        outer, self._obstacle = self._obstacle, None
        held, result = attributes(module), None
        before = freeze(held)
        if any(isinstance(value, GENERATORS) for value in held.values()):
            self._obstacle = _DRAWS
        try:
            result = run(*args, **kwargs)
            if not path:
                self._refer(result)
        except UnfollowableError as error:
            self._obstacle = self._obstacle or str(error)
        except Exception as error:
            self._obstacle = self._obstacle or f"raises {one_line(error).rstrip('.')}"
        self._notice_draws()
        if freeze(held) != before:
            self._obstacle = self._obstacle or "changes a list, dict or object that it holds"
        obstacle, self._obstacle = self._obstacle, outer
        return result, obstacle

    def _notice_draws(self) -> None:
        if (now := _python_generators()) != self._generators:
            self._generators = now
            self._obstacle = self._obstacle or _DRAWS

    def _emit(
        self,
        kind: Any,
        name: str,
        target: Any,
        run: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        module: nn.Module | None = None,
    ) -> Any:
        """Add a node, and work out its result's shape if its arguments' shapes are known."""
        with self._pause():
            in_place = writes_first_argument(name, kwargs, module)
            result: Any = Unknown()
            if not find((args, kwargs), Symbol) and (kind != "block" or target):
                result = _evaluate(run, args, kwargs)
                if module:  # What it drew, it will draw again when it runs.
                    self._generators = _python_generators()
                if not (in_place or module or find(result, (Tensor, Unknown))):
                    return result
        node = self._add(kind, name, target, *self._refer((args, kwargs)), module=module)
        if in_place and args and isinstance(node.args[0], Tensor):
            self.give_up("changes a tensor that is not the model's")
        with self._pause():
            if in_place and args and issubclass(type(args[0]), Tensor):
                return args[0]
            return self._bind(replace(result, Tensor, lambda t: t.detach().to(META)), node)

    def _add(self, kind: Any, name: str, *details: Any, module: nn.Module | None = None) -> Node:
        node = Node(len(self._graph.nodes), kind, name, *details)
        node.module, node.no_grad = module, not torch.is_grad_enabled()
        self._graph.nodes.append(node)
        return node

    def _bind(self, value: Any, node: Node) -> Any:
        """Make `value` stand for the node's result, and its items for that result's items."""
        if isinstance(value, Unknown):
            return Symbol(self, node)
        if isinstance(value, Tensor):
            self._known[id(value)] = node
            self._alive.append(value)
            return value
        if not isinstance(value, dict | tuple | list):
            return Symbol(self, node) if find(value, (Tensor, Unknown)) else value

        def item(key: Any) -> Any:
            if not find(value[key], (Tensor, Unknown)):
                return value[key]
            taken = self._add("call", "getitem", operator.getitem, (node, key))
            return self._bind(value[key], taken)

        if isinstance(value, dict):
            value.update({key: item(key) for key in value})
            return value
        return getattr(type(value), "_make", type(value))([item(i) for i in range(len(value))])

    def _refer(self, value: Any) -> Any:
        """Put nodes and attributes in the place of the symbols and tensors they stand for."""
        nodes = self._graph.nodes

        def reference(item: Any) -> Any:
            found = item._node if issubclass(type(item), Symbol) else self._known.get(id(item))
            if found is None and not item.is_meta:
                return item
            if isinstance(found, Attribute) or (found and found in nodes[found.index :][:1]):
                return found
            raise UnfollowableError("keeps a value from inside a submodule that runs whole")

        def constant(item: Any) -> Any:
            if not isinstance(item, _CONSTANTS):
                raise UnfollowableError(f"passes on an object of type {type(item).__name__}")
            return item

        return replace(value, (Symbol, Tensor), reference, constant)

    @contextmanager
    def _pause(self) -> Iterator[None]:
        outer, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = outer

    def _watch(self, frame: FrameType, event: str, function: Any) -> None:
        """Notice what neither symbols nor torch report, and a graph would silently drop."""
        if self._paused:
            return
        code, by_model = frame.f_code, not frame.f_globals.get("__name__", "").startswith(_PLUMBING)
        if function is isinstance or function is hasattr:
            self._asking_type = event == "c_call" and by_model
        elif event.startswith("c_") and _takes_sizes(function):
            self.reading_sizes = event == "c_call"
        elif function is torch.is_grad_enabled and in_users_code(frame):
            self._note("asks whether gradients are on")
        elif event == "call" and code in _UNREPEATABLE:
            self._note(_UNREPEATABLE[code])
        elif event == "call" and code is nn.Module.__setattr__.__code__:
            module, name, value = (frame.f_locals[key] for key in ("self", "name", "value"))
            if getattr(module, name, value) is not value:
                self._note(f"assigns to the attribute {name!r}")
        elif event == "call" and in_users_code(frame):
            if code not in self._seen:
                self._seen.add(code)
                self._graph.names.update(names_in(code))
                self._graph.outside += [(t, name, t[name]) for t, name in outside_values(frame)]
            if reads_device_type(code):
                self._note("depends on the type of device")
            if any(type(frame.f_globals.get(name)) in GENERATORS for name in code.co_names):
                self._note(_DRAWS)


def _evaluate(run: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run on the meta device; the result is `Unknown` if it depends on values."""
    args, kwargs = replace((args, kwargs), Tensor, lambda tensor: tensor.to(META))
    try:
        return run(*args, **kwargs)
    except (RuntimeError, TypeError) as error:
        if isinstance(error, NotImplementedError) or "meta" in str(error).lower():
            return Unknown()
        raise


def _takes_sizes(function: Any) -> bool:
    """Whether it is a function of torch's with sizes that are listed one by one, then keywords."""
    name = function.__name__
    return bool(_TAKE_SIZES.fullmatch(name)) and (
        issubclass(type(function.__self__), Tensor) or function is getattr(torch, name, None)
    )


def _python_generators() -> tuple[Any, bytes, int]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2]
