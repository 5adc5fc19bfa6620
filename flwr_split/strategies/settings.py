"""The settings of a strategy that a resumed run must keep."""

import hashlib
from typing import TYPE_CHECKING, Any

from flwr.serverapp.strategy import Strategy

from flwr_split.body import name_factory
from flwr_split.cut.program import layout

if TYPE_CHECKING:
    from flwr_split.strategies.base import SplitStrategy

_MAY_CHANGE = {
    "output_dir",
    "resume",
    "release_body",
    "min_turns",
    "min_nodes",
    "min_available_nodes",
}


def lasting_settings(strategy: "SplitStrategy") -> dict[str, Any]:
    """Return them by the names that an error would give."""
    setup, program = strategy.setup, strategy.setup.program
    model = repr([program.digest, layout(program.blank_state), program.frozen])
    return {
        "the strategy": type(strategy).__name__,
        **{key: getattr(setup.terms, key) for key in ("cut", "tail", "heads", "dp", "encrypt")},
        "the model": hashlib.sha256(model.encode()).hexdigest(),
        **{key: getattr(setup, key) for key in ("selection", "codec", "micro_batches")},
        "optimizer": setup.optimizer and (name_factory(setup.optimizer) or "a function"),
        "aggregator": (type(inner := strategy.aggregator.strategy).__name__, _numbers_in(inner)),
        **{key: v for key, v in _numbers_in(strategy).items() if key not in _MAY_CHANGE},
        "groups": getattr(strategy, "groups", None),
        **({"the network": strategy.clock.network} if strategy.clock else {}),
    }


def _numbers_in(strategy: Strategy) -> dict[str, Any]:
    values = vars(strategy).items()
    return {k: v for k, v in values if k[0] != "_" and isinstance(v, int | float | str)}
