"""Lets one of Flower's own strategies combine the lanes' models."""

from typing import Any

import numpy as np
import torch
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAdam, FedAvg, FedAvgM, Strategy

from flwr_split.errors import ConfigError, SplitError
from flwr_split.flower import SERVER_NODE_ID
from flwr_split.messages import SEALED_BODY, SEALED_HEAD
from flwr_split.privacy import sealed

_ASKS_NOTHING_OF_CLIENTS = {kind.configure_train for kind in (FedAvg, FedAvgM, FedAdam)}


class Aggregator:
    """Wraps a Flower strategy that acts on the server alone."""

    def __init__(self, strategy: Strategy | None) -> None:
        strategy = strategy or FedAvg()
        if isinstance(strategy, type):
            raise ConfigError(f"The aggregator is a class: pass {strategy.__name__}().")
        configure = getattr(type(strategy), "configure_train", None)
        if not isinstance(strategy, FedAvg) or configure not in _ASKS_NOTHING_OF_CLIENTS:
            raise ConfigError(
                f"{type(strategy).__name__} cannot be the aggregator, because the body would "
                "miss what it asks of clients: pass an instance of FedAvg, FedAvgM, FedAdam, "
                "FedAdagrad, FedYogi, FedMedian or FedTrimmedAvg."
            )
        self.strategy = strategy
        self._start = ArrayRecord()

    def begin(self, server_round: int, arrays: ArrayRecord, grid: Grid) -> None:
        """Show it the round's starting weights, without letting it sample nodes."""
        self._start = arrays
        fraction, self.strategy.fraction_train = self.strategy.fraction_train, 0.0
        try:
            self.strategy.configure_train(server_round, arrays, ConfigRecord(), grid)
        finally:
            self.strategy.fraction_train = fraction

    def combine(self, server_round: int, replies: list[Message]) -> ArrayRecord:
        """Return the next weights, with the keys, order and dtypes of the round's first."""
        if not self._start:  # All is private or encrypted.
            return ArrayRecord()
        arrays, _ = self.strategy.aggregate_train(server_round, replies)
        if arrays is None:
            raise SplitError(f"{type(self.strategy).__name__} returned no weights.")
        return ArrayRecord({key: _as(arrays[key], old.dtype) for key, old in self._start.items()})

    def state(self) -> dict[str, Any]:
        """Return what it carries from round to round, such as momentum."""
        kinds = (list, dict, ArrayRecord, np.ndarray)
        return {name: v for name, v in vars(self.strategy).items() if isinstance(v, kinds)}

    def restore(self, state: dict[str, Any]) -> None:
        """Take back what `state` returned."""
        vars(self.strategy).update(state)

    def as_reply(self, model: ArrayRecord, weight: float) -> Message:
        """Dress a lane's model as a client's reply."""
        arrays = ArrayRecord({key: model[key] for key in self._start})
        metrics = MetricRecord({self.strategy.weighted_by_key: weight})
        request = Message(RecordDict(), SERVER_NODE_ID, MessageType.TRAIN)
        content = RecordDict({self.strategy.arrayrecord_key: arrays, "metrics": metrics})
        return Message(content, reply_to=request)


def combine_sealed(models: list[tuple[ArrayRecord, float]]) -> dict[str, Array]:
    """Return the mean of encrypted heads, and the one lane's encrypted body."""
    first, weights = models[0][0], [weight for _, weight in models]
    found = {SEALED_BODY: first[SEALED_BODY]} if SEALED_BODY in first else {}
    if SEALED_HEAD in first:
        blobs = [torch.from_numpy(model[SEALED_HEAD].numpy()) for model, _ in models]
        found[SEALED_HEAD] = Array(sealed.average(blobs, weights))
    return found


def _as(array: Array, dtype: str) -> Array:
    if array.dtype == dtype:
        return array
    values = array.numpy()
    if np.issubdtype(dtype, np.integer):
        # Loading would truncate an averaged counter; the nudge keeps 2.9999999 from becoming 2.
        values = np.trunc(values + np.copysign(1e-6, values))
    elif dtype == "bool":
        values = values > 0.5
    return Array(np.asarray(values, dtype))
