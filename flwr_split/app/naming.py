"""Builds the model, or whatever else, that a user names."""

import pkgutil
from typing import Any

from torch import nn

from flwr_split.cut import check_model
from flwr_split.errors import ConfigError, did_you_mean, one_line
from flwr_split.nn import MODELS


def build_named(name: str, **arguments: Any) -> nn.Module:
    """Return a built-in model that fits the data, or the user's own as it is."""
    if ":" in name:
        model: nn.Module = call_named(name, "model")
        check_model(model)
        return model
    if name not in MODELS:
        raise ConfigError(
            f"There is no built-in model {name!r}{did_you_mean(name, MODELS)}: use "
            f"{', '.join(MODELS)}, or your own as package.module:callable."
        )
    return MODELS[name](**arguments)


def call_named(name: str, setting: str) -> Any:
    """Return the result of "package.module:callable"."""
    try:
        return pkgutil.resolve_name(name)()
    except Exception as error:
        raise ConfigError(
            f"{setting}={name!r} cannot be built ({one_line(error)}): name a callable that can be "
            "imported and takes no arguments."
        ) from None
