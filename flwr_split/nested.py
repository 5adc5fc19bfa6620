"""Walking the tuples, lists, dicts, slices and dataclasses that hold a call's values."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_PLAIN = frozenset({int, float, bool, str, type(None)})
_SEQUENCES = (tuple, list)


def replace(
    value: Any,
    kind: type[T] | tuple[type[T], ...],
    change: Callable[[T], Any],
    other: Callable[[Any], Any] | None = None,
) -> Any:
    """Return `value` with `change` applied to items of one kind, and `other` to the rest."""
    container = type(value)
    if issubclass(container, kind):
        return change(value)
    if container in _PLAIN:
        return other(value) if other else value
    if issubclass(container, _SEQUENCES):
        items = [replace(item, kind, change, other) for item in value]
        return container._make(items) if hasattr(container, "_make") else container(items)
    if issubclass(container, dict):
        entries = container.__new__(container)  # A subclass's constructor may want anything.
        for key, item in value.items():
            entries[key] = replace(item, kind, change, other)
        return entries
    if container is slice:
        return slice(*replace((value.start, value.stop, value.step), kind, change, other))
    if hasattr(container, "__dataclass_fields__"):
        return container(**replace(vars(value), kind, change, other))
    return other(value) if other else value


def find(value: Any, kind: type[T] | tuple[type[T], ...]) -> list[T]:
    """Return the items of one kind, in the order in which `replace` visits them."""
    container = type(value)
    if issubclass(container, kind):
        return [value]
    if container in _PLAIN:
        return []
    if issubclass(container, dict):
        value = value.values()
    elif container is slice:
        value = (value.start, value.stop, value.step)
    elif not issubclass(container, _SEQUENCES):
        value = vars(value).values() if hasattr(container, "__dataclass_fields__") else ()
    found = []
    for item in value:
        found += find(item, kind)
    return found
