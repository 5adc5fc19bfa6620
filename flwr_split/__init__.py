"""Split learning for Flower.

Names are imported when they are first used, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flwr_split.app.runtime import simulate
    from flwr_split.client import attach, lane_device, prepare, split_mod, train_pipelined
    from flwr_split.cut import split
    from flwr_split.errors import ConfigError, CutError, LinkError, SplitError
    from flwr_split.link import Codec

__all__ = [
    "Codec",
    "ConfigError",
    "CutError",
    "LinkError",
    "SplitError",
    "attach",
    "lane_device",
    "prepare",
    "simulate",
    "split",
    "split_mod",
    "train_pipelined",
]

_HOMES = {
    "attach": "client",
    "lane_device": "client",
    "prepare": "client",
    "split_mod": "client",
    "train_pipelined": "client",
    "Codec": "link",
    "simulate": "app.runtime",
    "split": "cut",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'errors')}"), name)
