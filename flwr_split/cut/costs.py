"""What each cut of a model costs a client, worked out from one real forward pass."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from flwr_split.cut.forms import arguments_of
from flwr_split.cut.inspection import first_keys
from flwr_split.cut.planning import Survey
from flwr_split.cut.rehearsal import Operation, Rehearsal, Value
from flwr_split.cut.routing import Route, Routing
from flwr_split.errors import CutError
from flwr_split.nested import find


class Work(NamedTuple):
    """The FLOPs of each part's forward and backward pass, for one sample."""

    head: float = 0
    head_back: float = 0
    body: float = 0
    body_back: float = 0
    tail: float = 0
    tail_back: float = 0


class Traffic(NamedTuple):
    """The bytes of a step's four messages, for one sample."""

    activations: float
    results: float
    result_gradients: float
    activation_gradients: float


@dataclass(frozen=True)
class Cost:
    """A client's share of training on batches like the example. Sizes are in bytes."""

    parameters: int
    flops: int  # Of the forward pass's convolutions and matrix products.
    memory: int  # Weights and their gradients, what backward needs, and a step's traffic.
    up: int  # In each step.
    down: int
    weights: int  # In each turn, each way.
    work: Work
    traffic: Traffic


class Costs:
    """The costs of a model's cuts. `names` are the calls that a cut or a tail may name."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        keys = first_keys(model)
        self.samples = next((len(t) for t in find(arguments_of(example), Tensor) if t.dim()), 1)
        self._state = {keys[id(t)]: t for t in model.state_dict(keep_vars=True).values()}
        # MKL-DNN's recurrent layers would count as nothing.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), _Flops() as flops:
            self._pass = Rehearsal(model, arguments_of(example), True, lambda: flops.total)
        self._survey = Survey(model, example)
        self.names = self._pass.calls.names
        self.unsplit = self._cost(set(), set(), set(), set())

    def by_cut(self, tail: str | None) -> dict[str, Cost]:
        """Return the cost of every cut that works with a tail."""
        costs = {}
        for name in self.names:
            try:
                costs[name] = self.of(name, tail)
            except CutError:
                continue
        return costs

    def of(self, cut: str, tail: str | None) -> Cost:
        """Return the cost of a cut, or raise why it does not work."""
        way, divisions = self._survey.divide(cut, tail)
        body_keys = {key for division in divisions for key in division.body_keys}
        operations = self._pass.operations
        if isinstance(way, Routing):
            trips = Route(self._pass, way.owned, cut, tail).trips
            body = {t for trip in trips for v in trip.visits for t in range(v.start, v.end)}
            up = [value for trip in trips for value in trip.sent]
            down = [value for trip in trips for value in trip.wanted.values() if value]
            return self._cost(body_keys, body, up, down)
        start, end = self._pass.calls.window(cut, tail, len(operations) - 1)
        sent = {value for value in _read_by(operations[start:end]) if value.born < start}
        returned = {value for value in _read_by(operations[end:]) if start <= value.born < end}
        return self._cost(body_keys, range(start, end), sent, returned)

    def _cost(
        self,
        body_keys: set[str],
        body: Collection[int],
        up: Collection[Value],
        down: Collection[Value],
    ) -> Cost:
        own = [op for time, op in enumerate(self._pass.operations) if time not in body]
        state = [tensor for key, tensor in self._state.items() if key not in body_keys]
        weights = [tensor for tensor in state if isinstance(tensor, nn.Parameter)]
        trained = sum(weight.nbytes for weight in weights if weight.requires_grad)
        travelling = [t for t in state if t.requires_grad or not isinstance(t, nn.Parameter)]
        saved = {memory: size for operation in own for memory, size in operation.saved.items()}
        sizes = [sum(v.size for v in way) for way in (up, down)]
        sizes += [sum(v.size for v in way if v.has_gradient) for way in (down, up)]
        sent, received = sum(sizes[::2]), sum(sizes[1::2])
        held = sum(tensor.nbytes for tensor in state) + trained + sum(saved.values())
        return Cost(
            parameters=sum(weight.numel() for weight in weights),
            flops=sum(operation.flops for operation in own),
            memory=held + sent + received,
            up=sent,
            down=received,
            weights=sum(t.nbytes * (1 + (t.dtype == torch.bfloat16)) for t in travelling),
            work=self._work(body),
            traffic=Traffic(*(size / self.samples for size in sizes)),
        )

    def _work(self, body: Collection[int]) -> Work:
        flops, start = [0, 0, 0, 0, 0, 0], min(body, default=len(self._pass.operations))
        for time, operation in enumerate(self._pass.operations):
            part = 2 if time in body else 0 if time < start else 4
            flops[part] += operation.flops
            flops[part + 1] += operation.flops * _gradients_of(operation)
        return Work(*(count / self.samples for count in flops))


def _gradients_of(operation: Operation) -> int:
    """A product's backward pass repeats its work for each factor that needs a gradient."""
    needed = [value.held for value in operation.reads if value.has_gradient]
    return min(2, any(needed) + needed.count(False))


def _read_by(operations: list[Operation]) -> set[Value]:
    return {v for op in operations if not op.only_sizes for v in op.reads if not v.held}


class _Flops(TorchDispatchMode):
    """Counts by torch's formulas. Its `FlopCounterMode` would put hooks on every module."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, aten = func(*args, **kwargs or {}), torch.ops.aten
        kind = func.overloadpacket
        if kind is aten._scaled_dot_product_flash_attention_for_cpu:
            kind = aten._scaled_dot_product_flash_attention
        if formula := flop_registry.get(kind):
            self.total += formula(*args, **kwargs or {}, out_val=result)
        return result
