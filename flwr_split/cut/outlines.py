"""The nesting of a submodule's arguments or result, in plain lists that can cross the link."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from flwr_split.errors import CutError

Outline = list[Any]

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, torch.Size)}
_LEAVES = (Tensor, int, float, str, torch.dtype)


def outline(value: Any, leaf: Callable[[Any], Any]) -> Outline:
    """Describe a value, with what `leaf` makes of each tensor, number, string and dtype."""
    if value is None:
        return ["None"]
    if isinstance(value, _LEAVES):
        return ["leaf", leaf(value)]
    if type(value) is PackedSequence or type(value) in _SEQUENCES.values():
        return [type(value).__name__, [outline(item, leaf) for item in value]]
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return ["dict", {key: outline(item, leaf) for key, item in value.items()}]
    raise CutError(f"a {type(value).__name__} cannot cross the link")


def fill(shape: Outline, leaf: Callable[[Any], Any]) -> Any:
    """Return a value with this outline, and what `leaf` makes of each of its leaves."""
    match shape:
        case ["leaf", item]:
            return leaf(item)
        case ["dict", items]:
            return {key: fill(item, leaf) for key, item in items.items()}
        case ["PackedSequence", items]:
            data, sizes, *order = (fill(item, leaf) for item in items)
            return PackedSequence._make(
                [data, sizes.cpu() if type(sizes) is Tensor else sizes, *order]
            )
        case [kind, items]:
            return _SEQUENCES[kind]([fill(item, leaf) for item in items])
    return None


def flatten(value: Any) -> tuple[Outline, list[Any]]:
    """Return a value's leaves, and an outline that has their positions."""
    leaves: list[Any] = []

    def position(item: Any) -> int:
        leaves.append(item)
        return len(leaves) - 1

    return outline(value, position), leaves
