"""The body's optimizer: a mirror of the client's, or one from the strategy's factory."""

import functools
import json
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from flwr_split.errors import SplitError

OptimizerFactory = Callable[[Iterable[nn.Parameter]], Optimizer]


def mirror(
    current: Optimizer | None, kind: str, groups: list[dict[str, Any]], weights: list[nn.Parameter]
) -> Optimizer:
    """Return a `torch.optim` optimizer with these groups and the state of `current`."""
    groups = [group | {"params": [weights[i] for i in group["params"]]} for group in groups]
    if current is None:
        chosen = getattr(torch.optim, kind, None)
        if not (isinstance(chosen, type) and issubclass(chosen, Optimizer)):
            raise SplitError(f"The server's torch.optim has no optimizer {kind!r}: update torch.")
        return chosen(groups)  # type: ignore[call-arg]
    for known, group in zip(current.param_groups, groups, strict=False):
        known.update(group)
    for group in groups[len(current.param_groups) :]:
        current.add_param_group(group)
    return current


def name_factory(factory: OptimizerFactory) -> dict[str, Any] | None:
    """Return what `find_factory` needs in another process, or None if it cannot be imported."""
    function: Any = factory
    keywords = {}
    if isinstance(factory, functools.partial) and not factory.args:
        function, keywords = factory.func, factory.keywords
    try:
        name = f"{function.__module__}:{function.__qualname__}"
        json.dumps(keywords)
        importable = function.__module__ != "__main__" and pkgutil.resolve_name(name) is function
    except (AttributeError, ImportError, TypeError, ValueError):
        return None
    return {"name": name, "keywords": keywords} if importable else None


def find_factory(named: dict[str, Any]) -> OptimizerFactory:
    """Import the factory that `name_factory` named."""
    return functools.partial(pkgutil.resolve_name(named["name"]), **named["keywords"])
