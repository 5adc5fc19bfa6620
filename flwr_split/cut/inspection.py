"""Looks at what a model holds and what its code does, apart from its weights."""

import copy
import dis
import functools
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FrameType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flwr_split.cut import hugging_face
from flwr_split.cut.graph import Attribute
from flwr_split.errors import CutError, one_line
from flwr_split.nested import find

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)

SCALARS = (int, float, str, tuple, NoneType)

_BOOKKEEPING = frozenset(vars(nn.Module())) | {"forward", "_call_impl", "flatten_parameters"}
_DEPTH = 3
_CPU = torch.device("cpu")


def is_layer(module: nn.Module) -> bool:
    """Whether the module is one of `torch.nn`'s own, other than a container."""
    return type(module).__module__.startswith("torch.nn.") and not isinstance(module, nn.Sequential)


def attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's own attributes and the buffers that `state_dict` leaves out."""
    found = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
    if is_layer(module):  # Its private attributes and loose tensors derive from its weights.
        found = {k: v for k, v in found.items() if k[0] != "_" and not isinstance(v, Tensor)}
    return found | {name: module._buffers[name] for name in module._non_persistent_buffers_set}


def freeze(value: Any, tensor: Callable[[Tensor], Any] = id, depth: int = _DEPTH) -> Any:
    """Return something that equals another such result if the value has not changed."""
    kind = type(value)
    if value is None or issubclass(kind, int | float | str):
        return repr(value)
    if issubclass(kind, Tensor):
        return tensor(value)
    if issubclass(kind, np.ndarray):
        return value.tolist()
    if depth and issubclass(kind, list | tuple | deque):
        return [freeze(item, tensor, depth - 1) for item in value]
    if depth and issubclass(kind, dict):
        return {str(key): freeze(item, tensor, depth - 1) for key, item in value.items()}
    if issubclass(kind, FunctionType | type(len)):
        return value.__name__
    plain = (
        not issubclass(kind, nn.Module | ModuleType | type) and "flwr_split" not in kind.__module__
    )
    if depth and plain and hasattr(value, "__dict__"):
        entries = hugging_face.significant(value) if hugging_face.is_config(value) else vars(value)
        return freeze(entries, tensor, depth - 1)
    return kind.__name__


@functools.cache
def reads_device_type(code: CodeType) -> bool:
    """Whether the code has `something.device.type`, which a record cannot know."""
    if "device" not in code.co_names:
        return False
    steps = itertools.pairwise(step.argval for step in dis.get_instructions(code))
    return ("device", "type") in list(steps)


def names_in(code: CodeType) -> list[str]:
    """Return the names of the attributes and keys that some code may read."""
    return [*code.co_names, *(value for value in code.co_consts if isinstance(value, str))]


def outside_values(frame: FrameType) -> Iterator[tuple[Mapping[str, Any], str]]:
    """Yield where a function may read numbers from that its module does not hold."""
    code, scope = frame.f_code, frame.f_globals
    holders = [scope, *map(scope.get, code.co_names), *map(frame.f_locals.get, code.co_freevars)]
    for holder in holders + list(type(frame.f_locals.get("self")).__mro__):
        if (
            not issubclass(type(holder), Tensor | nn.Module)
            and "flwr_split" not in type(holder).__module__
        ):
            table = holder if type(holder) is dict else getattr(holder, "__dict__", {})
            found = (name for name in names_in(code) if name in table)
            yield from ((table, name) for name in found if issubclass(type(table[name]), SCALARS))


def skip_flattening(model: nn.Module) -> None:
    """Make `flatten_parameters`, which only tidies cuDNN's memory, do nothing in a copy."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = lambda: None


def tensors_of(model: nn.Module) -> Iterator[tuple[Attribute, Tensor]]:
    """Yield every tensor that a module of the model holds directly."""
    for path, module in model.named_modules():
        for table in (module._parameters, module._buffers, vars(module)):
            for name, value in table.items():
                if isinstance(value, Tensor):
                    yield Attribute(path, name), value


def first_keys(model: nn.Module) -> dict[int, str]:
    """Return the `state_dict` key of each tensor, by its id. A tied one goes by its first."""
    return {id(tensor): key for key, tensor in reversed(model.state_dict(keep_vars=True).items())}


def device_of(value: Any) -> torch.device:
    """Return the device of the first tensor in a nested value."""
    tensors = find(value, Tensor)
    return tensors[0].device if tensors else _CPU


def surroundings() -> tuple[bool, ...]:
    """Return whether gradients and autocast are on."""
    return (torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda")))


def copy_model(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """Copy a model, with each of its tensors converted instead of copied."""
    memo: dict[int, Any] = {}
    for _, tensor in tensors_of(model):
        if id(tensor) not in memo:
            fresh = convert(tensor)
            if isinstance(tensor, nn.Parameter) and not isinstance(fresh, nn.Parameter):
                fresh = nn.Parameter(fresh, tensor.requires_grad)
            memo[id(tensor)] = fresh
    held = [value for module in model.modules() for value in vars(module).values()]
    memo |= {id(value): value for value in held if type(value) is ModuleType}
    try:
        twin = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise CutError(
            f"The model cannot be copied ({one_line(error)}): keep that object outside it."
        ) from None
    # A copied lambda would still see the original model.
    closures = {id(value) for value in held if type(value) is FunctionType and value.__closure__}
    for module in twin.modules() if closures else ():
        for name, value in vars(module).items():
            if id(value) in closures:
                cells = [
                    CellType(memo.get(id(c.cell_contents), c.cell_contents))
                    for c in value.__closure__
                ]
                parts = (value.__code__, value.__globals__, value.__name__, value.__defaults__)
                vars(module)[name] = rebound = FunctionType(*parts, tuple(cells))
                rebound.__kwdefaults__ = value.__kwdefaults__
    return twin
