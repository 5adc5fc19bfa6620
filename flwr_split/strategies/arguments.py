"""Checks what users pass to a strategy."""

from typing import Any, cast

from flwr.app import ArrayRecord

from flwr_split.body import name_factory
from flwr_split.cut import Program
from flwr_split.errors import ConfigError
from flwr_split.selection import Scorer, Selection


def selection_from(
    rule: str | Scorer | None, budget: float | None, trim: float, train_on: str
) -> Selection | None:
    """Return the selection that any of these arguments asks for."""
    if (rule, budget, trim, train_on) == (None, None, 0, "all"):
        return None
    return Selection(_rule_name(rule), 0.5 if budget is None else budget, trim, train_on)


def check_arrays(arrays: ArrayRecord, program: Program) -> None:
    """Refuse initial arrays that are not the model's."""
    odd = sorted(set(arrays) ^ set(program.keys)) or [
        key
        for key, tensor in program.blank_state.items()
        if tuple(arrays[key].shape) != tensor.shape
        or (tensor.is_floating_point() and not arrays[key].dtype.startswith("float"))
    ]
    if odd:
        raise ConfigError(
            f"initial_arrays and the model disagree on the key {odd[0]!r}: pass "
            "ArrayRecord(model.state_dict())."
        )


def _rule_name(selection: str | Scorer | None) -> str:
    if not callable(selection):
        return selection or "balanced"
    named = name_factory(cast(Any, selection))
    if named is None or named["keywords"]:
        raise ConfigError(
            "Clients cannot import this scorer by name: define it as a function in a module, or "
            "pass it in the ClientApp, as prepare(model, loader, scorer=...)."
        )
    return str(named["name"])
