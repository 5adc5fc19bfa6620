"""Says why a cut cannot work, and which ones would."""

from collections.abc import Callable, Iterable

from torch import nn

from flwr_split.errors import CutError

Divide = Callable[[str | None, str | None], object]
"""Takes a cut and a tail, and raises `CutError` if they do not work."""

_MAX_LISTED = 12


def works(divide: Divide, cut: str | None, tail: str | None) -> bool:
    """Whether a cut and a tail work together."""
    try:
        divide(cut, tail)
    except CutError:
        return False
    return True


def alternatives(divide: Divide, names: list[str], cut: str | None, tail: str | None) -> str:
    """Return sentences that list the working choices nearest to a cut and a tail."""
    options = []
    if cuts := [name for name in names if works(divide, name, tail)]:
        options.append(f"Cuts that work{' with this tail' * bool(tail)}: {_list(cuts)}.")
    if tails := [name for name in names if works(divide, cut, name)]:
        options.append(f"Tails that work with this cut: {_list(tails)}.")
    if not options and tail and (cuts := [name for name in names if works(divide, name, None)]):
        options.append(f"Cuts that work without a tail: {_list(cuts)}.")
    pairs = ((first, last) for last in reversed(names[-8:]) for first in names)
    if not options and (pair := next((p for p in pairs if works(divide, *p)), None)):
        options.append(f"This works: cut={pair[0]!r}, tail={pair[1]!r}.")
    return " ".join(options)


def title(model: nn.Module, cut: str | None, tail: str | None) -> str:
    """Return how a refusal starts."""
    at = f" at {cut!r}" if cut else ""
    return f"Cannot cut {type(model).__name__}{at}{f' with the tail {tail!r}' if tail else ''}"


def refuse_shared(keys: Iterable[str]) -> None:
    """Refuse a cut that needs these weights, if there are any, on both sides."""
    if shared := sorted(keys):
        raise CutError(f"{shared[0]!r} is used by both the client and the server")


def leak_of(names: Iterable[str]) -> str:
    """Say that the first of these inputs would cross."""
    return (
        f"the values of the input {min(names)!r} would reach the server without having passed a "
        "layer with weights"
    )


def _list(names: list[str]) -> str:
    if len(names) <= _MAX_LISTED:
        return ", ".join(names)
    shallow = sorted(names, key=lambda name: name.count("."))[:_MAX_LISTED]
    listed = ", ".join(name for name in names if name in shallow)
    return f"{listed} and {len(names) - _MAX_LISTED} more"
