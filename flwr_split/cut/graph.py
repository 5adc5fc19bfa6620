"""The record of one forward pass, and what is known about each of its operations."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from flwr_split.cut import hugging_face
from flwr_split.cut.calls import Call
from flwr_split.nested import find

SIZES = frozenset({"size", "shape", "dim", "ndim", "numel", "dtype"})
SHAPED_LIKE = re.compile(r"(zeros|ones|empty|full)_like|new_(zeros|ones|empty|full)")
BORROWS = {  # What these take from their second tensor, and the method that does without it.
    "view_as": ("view", "shape"),
    "reshape_as": ("reshape", "shape"),
    "expand_as": ("expand", "shape"),
    "type_as": ("to", "dtype"),
}
_IN_PLACE = re.compile(r"[^_].*_|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)|setitem")
_ALIASES = re.compile(r"getitem|data|T|mT|float|Identity|Flatten|Unflatten|.*[dD]ropout.*")
_DRAWS = re.compile(
    r"rand|dropout|bernoulli|normal_?$|uniform|multinomial|poisson|gumbel|exponential|cauchy"
    r"|geometric|gamma|dirichlet|binomial|rrelu|fractional|attention|transformer|rnn|lstm|gru",
    re.IGNORECASE,
)


Outside = tuple[Mapping[str, Any], str, Any]
"""Where a global or a class's attribute is, its name, and the value that a record took."""


class Reference:
    """Stands in a node's arguments for a value that is known only when the graph runs."""


@dataclass(frozen=True)
class Attribute(Reference):
    """A tensor that the model holds, read by whichever side needs it."""

    module: str
    name: str

    @property
    def key(self) -> str:
        """The name as `state_dict` spells it."""
        return f"{self.module}.{self.name}" if self.module else self.name


@dataclass(eq=False)
class Node(Reference):
    """One input or operation. Its arguments hold other nodes, attributes and constants.

    A *layer* is a `torch.nn` module. A *block* is a user's module whose inside could not be
    followed. Both run as they are; `target` is their path in the model.
    """

    index: int
    kind: Literal["input", "call", "layer", "block"]
    name: str
    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    module: nn.Module | None = None
    no_grad: bool = False

    def __repr__(self) -> str:
        return f"%{self.index}"

    @functools.cached_property
    def inputs(self) -> list["Node"]:
        """The nodes that this one reads."""
        return nodes_in((self.args, self.kwargs))

    @functools.cached_property
    def attributes(self) -> list[Attribute]:
        """The model's tensors that this one reads directly."""
        return [r for r in find((self.args, self.kwargs), Reference) if isinstance(r, Attribute)]

    @functools.cached_property
    def is_size(self) -> bool:
        """Whether the value is a shape, a dtype or arithmetic on them."""
        if self.kind != "call" or self.name in SIZES:
            return self.kind == "call"
        arithmetic = getattr(self.target, "__module__", None) == "_operator"
        return arithmetic and not self.attributes and all(node.is_size for node in self.inputs)

    @property
    def reads_only_sizes(self) -> bool:
        """Whether the result says nothing about the values in its inputs."""
        return self.is_size or bool(SHAPED_LIKE.fullmatch(self.name))

    @functools.cached_property
    def changes(self) -> list["Node"]:
        """The nodes whose tensors this one may change in place."""
        if self.kind == "block":
            return [node for node in self.inputs if not node.is_size]
        if self.is_size:
            return []
        if writes_first_argument(self.name, self.kwargs, self.module):
            return nodes_in(self.args[:1])
        return nodes_in(self.kwargs.get("out"))

    @property
    def aliases(self) -> list["Node"]:
        """The nodes whose memory the result may share."""
        if self.kind in ("input", "block") or self.is_size:
            return []
        return nodes_in(self.args[:1]) if _returns_view(self.name) else self.changes

    @functools.cached_property
    def draws(self) -> bool:
        """Whether it may draw random numbers."""
        hooked = self.module is not None and has_hooks(self.module)
        return self.kind == "block" or hooked or bool(_DRAWS.search(self.name))


@dataclass
class Graph:
    """A forward pass. `obstacles` says, for each block, what kept it from being followed."""

    nodes: list[Node] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    obstacles: dict[str, str] = field(default_factory=dict)
    output: Any = None
    names: set[str] = field(default_factory=set)  # The attributes that its code may read.
    outside: list[Outside] = field(default_factory=list)


def nodes_in(value: Any) -> list[Node]:
    """Return the nodes in a nested value."""
    return [item for item in find(value, Reference) if isinstance(item, Node)]


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than call its `forward`."""
    return count_hooks(module) > 0


def count_hooks(module: nn.Module) -> int:
    """Count a module's hooks, but for those with which Hugging Face collects hidden states."""
    hooks = (hook for table in hook_tables(module) for hook in table.values())
    return sum(not hugging_face.is_theirs(hook) for hook in hooks)


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Return the tables that hold the module's forward and backward hooks."""
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return [vars(module)[f"_{kind}_hooks"] for kind in kinds]


def function_name(function: Any) -> str:
    """Name what `__torch_function__` was given: "add" for `__add__`, "shape" for its getter."""
    name: str = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    return name.strip("_") if name.startswith("__") else name


def writes_first_argument(name: str, kwargs: dict[str, Any], module: nn.Module | None) -> bool:
    """Tell an in-place operation by PyTorch's conventions."""
    flagged = kwargs.get("inplace") is True or getattr(module, "inplace", False)
    return bool(flagged or (_IN_PLACE.fullmatch(name) and name not in ("and_", "or_")))


@functools.cache
def _returns_view(name: str) -> bool:
    if _ALIASES.fullmatch(name):
        return True
    operator: Any = getattr(torch.ops.aten, name, None)
    overloads = operator.overloads() if hasattr(operator, "overloads") else []
    return any(getattr(operator, overload).is_view for overload in overloads)
