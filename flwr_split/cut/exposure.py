"""Which inputs a value still shows: the rules, and a watcher that applies them to a real pass."""

import inspect
import re
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from flwr_split.cut.graph import BORROWS, SHAPED_LIKE, function_name
from flwr_split.nested import find

MAY_CROSS = re.compile(
    r"(?!(gt|label|seg|start|end)_)(\w+_)?(masks?|lens|lengths|positions|(position|pos|token_type)_ids)"
    r"|seq_len|cache_position|num_items_in_batch"
)
MIXES_IN_WEIGHTS = re.compile(  # Not elementwise arithmetic: that leaves each value readable.
    r"linear|bilinear|conv.*|r?matmul|b?mm|addmm|einsum|tensordot|embedding.*|.*_norm|prelu"
    r"|lstm|gru|rnn.*|multi_head_attention_forward"
)
_EXPORTS = frozenset({"tolist", "numpy", "array"})
_IMPORTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})


class Shown(NamedTuple):
    """The private inputs, and the masks and the like, whose values a tensor shows."""

    raw: frozenset[str] = frozenset()
    side: frozenset[str] = frozenset()
    from_input: bool = False
    from_weights: bool = False

    @staticmethod
    def by(parts: Iterable["Shown"]) -> "Shown":
        """Return what the parts show together."""
        raw, side, from_input, from_weights = zip(Shown(), *parts, strict=True)
        names = (frozenset[str]().union(*sets) for sets in (raw, side))
        return Shown(next(names), next(names), any(from_input), any(from_weights))


class Exposure(TorchFunctionMode):
    """Follows the values of a call's inputs through memory, so that views and writes count."""

    def __init__(self, forward: Any, arguments: dict[str, Any]) -> None:
        super().__init__()
        self._shown = weakref.WeakKeyDictionary[Any, Shown]()
        self._exported = Shown()  # What went into lists and NumPy arrays, and may come back.
        names = list(inspect.signature(forward).parameters)
        for key, value in arguments.items():
            name = names[min(int(key), len(names) - 1)] if key.isdigit() else key
            self._mark_input(value, name, main=key == "0")

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.note(function_name(func), args, kwargs or {}, result)
        return result

    def note(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Take in one operation that has run."""
        made = [args[0]] if name == "setitem" else find(result, Tensor)
        if not made and name not in _EXPORTS:
            return
        read = find(args[:1] if name in BORROWS or name == "to" else (args, kwargs), Tensor)
        parts = [] if SHAPED_LIKE.fullmatch(name) else list(map(self._of, read))
        shown = Shown.by([*parts, self._exported] if name in _IMPORTS else parts)
        if name in _EXPORTS:
            self._exported = Shown.by([self._exported, shown])
        weighted = any(part.from_weights and not part.from_input for part in parts)
        if weighted and MIXES_IN_WEIGHTS.fullmatch(name):
            shown = Shown(from_input=shown.from_input, from_weights=True)
        elif name in ("eq", "ne") and len(read) == 1:
            masks = {f"a mask of {input_name}" for input_name in shown.raw}
            shown = shown._replace(raw=frozenset(), side=shown.side | masks)
        for tensor in made:
            self._add(tensor, shown)

    def of(self, value: Any) -> Shown:
        """Return what the tensors in a nested value show."""
        return Shown.by(map(self._of, find(value, Tensor)))

    def admit(self, value: Any) -> None:
        """Take in the body's results."""
        for tensor in find(value, Tensor):
            self._add(tensor, Shown(from_input=True, from_weights=True))

    def _of(self, tensor: Tensor) -> Shown:
        if isinstance(tensor, nn.Parameter):
            return Shown(from_weights=True)
        return self._shown.get(memory_of(tensor), self._exported)

    def _add(self, tensor: Tensor, shown: Shown) -> None:
        memory = memory_of(tensor)
        known = self._shown.get(memory)
        self._shown[memory] = Shown.by([known, shown]) if known else shown

    def _mark_input(self, value: Any, name: str, main: bool) -> None:
        if isinstance(value, Mapping):
            for key, item in value.items():
                self._mark_input(item, str(key), main=False)
            return
        names, side = frozenset({name}), not main and MAY_CROSS.fullmatch(name)
        for tensor in find(value, Tensor):
            self._add(
                tensor,
                Shown(side=names, from_input=True) if side else Shown(names, from_input=True),
            )


def memory_of(tensor: Tensor) -> Any:
    """Return the storage that a tensor shares with its views."""
    with torch._C.DisableTorchFunction():
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()
