"""The placeholder for a value that is not known while a forward pass is recorded."""

import dis
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from flwr_split.cut.graph import Node

if TYPE_CHECKING:
    from flwr_split.cut.recorder import Recorder

META = torch.device("meta")
"""Stands for "the device that this part runs on" in a recorded graph."""

NEEDS_VALUE = "uses a tensor's value or size in Python (in an if, a range, len or math)"


class UnfollowableError(TypeError):
    """The forward pass did something that a graph cannot repeat."""


class Symbol:
    """Adds a node to the graph for everything that is done with it."""

    _recorder: "Recorder"
    _node: Node

    def __init__(self, recorder: "Recorder", node: Node) -> None:
        vars(self).update(_recorder=recorder, _node=node)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._recorder.type_was_asked()
        return META if name == "device" else _Member(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._recorder.give_up(f"assigns to a tensor's {name}")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        self._recorder.type_was_asked()
        return Symbol

    @property
    def __torch_function__(self) -> Callable[..., Any]:
        """Lets symbols through to the recorder, by being there."""
        if self._poses_as_int():  # Or torch would take the first size for the whole list.
            raise AttributeError
        return self._decline

    @classmethod
    def _decline(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented

    def __iter__(self) -> Iterator[Any]:
        frame = sys._getframe(1)
        step = next(i for i in dis.get_instructions(frame.f_code) if i.offset >= frame.f_lasti)
        if step.opname != "UNPACK_SEQUENCE":
            self._recorder.give_up(NEEDS_VALUE)
        items = range(step.argval)
        return iter([self._recorder.call("getitem", operator.getitem, (self, i)) for i in items])

    def __index__(self) -> int:
        if self._poses_as_int():  # torch only checks it, and hands the recorder the symbol.
            return 1
        raise UnfollowableError(NEEDS_VALUE)  # torch probes for this and copes, so it is not noted.

    def _poses_as_int(self) -> bool:
        return self._recorder.reading_sizes and type(self) is Symbol and self._node.is_size

    def _unknown(self, *_: object) -> NoReturn:
        self._recorder.give_up(NEEDS_VALUE)

    __bool__ = __len__ = __int__ = __float__ = __contains__ = _unknown


class _Member(Symbol):
    """`symbol.name`, which is a method if it gets called and a value if it gets used."""

    def __init__(self, owner: Symbol, name: str) -> None:
        vars(self).update(_recorder=owner._recorder, _owner=owner, _name=name)

    @functools.cached_property
    def _node(self) -> Node:  # type: ignore[override]
        value = self._recorder.call(self._name, operator.attrgetter(self._name), (self._owner,))
        node: Node = value._node
        return node

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._recorder.call(self._name, method(self._name), (self._owner, *args), kwargs)


def method(name: str) -> Callable[..., Any]:
    """Return a function that calls the named method of its first argument."""
    return lambda owner, *args, **kwargs: getattr(owner, name)(*args, **kwargs)


def _define(special: str, function: Callable[..., Any], order: int = 1) -> None:
    def record(*args: Any) -> Any:
        return args[0]._recorder.call(function.__name__, function, args[::order])

    setattr(Symbol, f"__{special}__", record)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    _define(_name, getattr(operator, f"__{_name}__"))
    _define(f"r{_name}", getattr(operator, f"__{_name}__"), order=-1)
    _define(f"i{_name}", getattr(operator, f"__i{_name}__"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "matmul"):
    _define(_name, getattr(operator, _name))
_define("getitem", operator.getitem)
_define("setitem", operator.setitem)
