"""The form of a call: its arguments without their data."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flwr_split.cut.recorder import Unknown
from flwr_split.cut.symbol import META


def name_arguments(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Key a call's arguments by position or keyword."""
    return {str(position): value for position, value in enumerate(args)} | dict(kwargs)


def describe_arguments(arguments: dict[str, Any], shapes: bool) -> dict[str, Any]:
    """Describe arguments in plain lists. An argument that is a plain value is kept."""

    def describe(value: Any) -> list[Any]:
        if shapes and isinstance(value, Tensor):
            return ["tensor", list(value.shape), str(value.dtype).removeprefix("torch.")]
        if type(value) is dict and all(isinstance(key, str) for key in value):
            return ["dict", {key: describe(item) for key, item in value.items()}]
        if type(value) in (list, tuple):
            return [type(value).__name__, [describe(item) for item in value]]
        return ["option", None] if value is None else ["unknown"]

    return {
        key: ["option", value] if isinstance(value, int | float | str) else describe(value)
        for key, value in arguments.items()
    }


def arguments_of(example: Any) -> dict[str, Any]:
    """Key a sample input: a tensor, a tuple of arguments or a dict of keywords."""
    if isinstance(example, Mapping):
        return name_arguments((), example)
    return name_arguments(example if isinstance(example, tuple) else (example,), {})


def call_with(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Call a function with the arguments that `name_arguments` keyed."""
    args = [value for key, value in arguments.items() if key.isdigit()]
    return function(*args, **{key: v for key, v in arguments.items() if not key.isdigit()})


def required_arguments(model: nn.Module) -> dict[str, Any]:
    """Describe a call with just the arguments that `forward` requires."""
    parameters = inspect.signature(model.forward).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    return {str(position): ["unknown"] for position in range(max(1, len(required)))}


def blank_argument(description: list[Any]) -> Any:
    """Return an argument of the described form, with no data."""
    match description:
        case ["tensor", shape, dtype]:
            return torch.empty(shape, dtype=getattr(torch, dtype), device=META)
        case ["dict", items]:
            return {key: blank_argument(item) for key, item in items.items()}
        case ["list" | "tuple" as kind, items]:
            return (list if kind == "list" else tuple)(map(blank_argument, items))
        case ["option", value]:
            return value
    return Unknown()
