"""Keeps client, link and server busy at once: with micro-batches, and with batches in flight."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flwr_split.body import count_labels
from flwr_split.client.feed import batch_size, pair_of
from flwr_split.cut.inspection import surroundings
from flwr_split.cut.recorded import RecordedProgram
from flwr_split.errors import LinkError, SplitError
from flwr_split.nested import find, replace
from flwr_split.randomness import holding

if TYPE_CHECKING:
    from flwr_split.client.attachment import Attachment

MAX_IN_FLIGHT = 16


class Flight:
    """A batch whose head has run, part by part, and whose activations are on their way."""

    def __init__(
        self, attachment: "Attachment", arguments: dict[str, Any], parts: int, /, **loss: Any
    ) -> None:
        self._attachment, self._has_loss = attachment, bool(loss)
        program, modules = cast(RecordedProgram, attachment.program), attachment.modules
        self.size = batch_size(arguments)
        count = max(1, min(parts, self.size // 2))  # BatchNorm needs two samples.
        whole = {"count": count_labels(loss["loss"], loss["labels"])} if loss and count > 1 else {}
        self._parts = []
        for start, end in itertools.pairwise(self.size * n // count for n in range(count + 1)):
            own, extra = (self._rows(value, start, end) for value in (arguments, loss))
            attachment.on_pass(own)
            with holding(None):
                variant = program.variant_for(modules, own)
                crossing, kept = variant.run_head(modules, own, attachment.stream)
            call = attachment.body.start(variant, crossing, **extra, **whole)
            self._parts.append((variant, kept, call))

    def train_body_now(self) -> None:
        """Let the body have its gradients, which the server has computed, before they return."""
        for _, _, call in self._parts:
            call.exchange.accumulate()
            call.exchange.accumulated = True

    def land(self) -> Any:
        """Wait for the body, run the tail, and return the whole batch's output."""
        modules, stream = self._attachment.modules, self._attachment.stream
        with holding(None):
            outputs = [
                variant.run_tail(modules, call.results(), kept, stream)
                for variant, kept, call in self._parts
            ]
        if self._has_loss or len(outputs) == 1:
            return sum(outputs[1:], outputs[0])
        joined = map(torch.cat, zip(*(find(output, Tensor) for output in outputs), strict=True))
        return replace(outputs[0], Tensor, lambda _: next(joined))

    def _rows(self, value: Any, start: int, end: int) -> Any:
        return replace(value, Tensor, lambda t: t[start:end] if t.shape[:1] == (self.size,) else t)


class Divider:
    """Makes sure, once for each form of call, that a model treats samples one by one."""

    def __init__(self, attachment: "Attachment", parts: int, lossy: bool) -> None:
        self._attachment, self._parts, self._lossy = attachment, parts, lossy
        self._checked: set[tuple[bool, ...]] = set()

    def launch(self, arguments: dict[str, Any], **loss: Any) -> Flight:
        """Run the head on each micro-batch, and send its activations."""
        size = batch_size(arguments)
        divided = tuple(tensor.shape[:1] == (size,) for tensor in find(arguments, Tensor))
        if self._parts > 1 and size >= 4 and divided not in self._checked:
            self._check(arguments)
            self._checked.add(divided)
        return Flight(self._attachment, arguments, self._parts, **loss)

    def _check(self, arguments: dict[str, Any]) -> None:
        leaves: Any = (Tensor, int, float)
        with self._attachment.evaluating():
            whole = find(Flight(self._attachment, arguments, 1).land(), leaves)
            try:
                joined = find(Flight(self._attachment, arguments, self._parts).land(), leaves)
                same = all(map(self._alike, whole, joined))
            except LinkError:
                raise
            except (RuntimeError, ValueError, IndexError):
                same = False
        if not same:
            raise SplitError(
                "The model gives another result in micro-batches: make the batch the first "
                "dimension of all its inputs and outputs, or drop micro_batches."
            )

    def _alike(self, whole: Any, joined: Any) -> bool:
        if not (isinstance(whole, Tensor) and whole.is_floating_point()):
            return torch.equal(torch.as_tensor(whole), torch.as_tensor(joined))
        rough = self._lossy or whole.element_size() < 4 or any(surroundings()[1:])
        size = whole.nan_to_num(0, 0, 0).abs().max().item() * (0.05 if rough else 0.002)
        return whole.shape == joined.shape and whole.allclose(joined, 0, size, equal_nan=True)


@torch.enable_grad()
def train_on_server(
    attachment: "Attachment",
    batches: Iterable[Any],
    optimizer: Optimizer,
    in_flight: int,
    autocast: AbstractContextManager[Any],
    **loss: Any,
) -> float:
    """Take a step for each batch with the loss on the server, and return its mean."""
    device = attachment.device
    on_device = ((inputs.to(device), labels.to(device)) for inputs, labels in map(pair_of, batches))
    total, samples = torch.zeros((), device=device), 0
    optimizer.zero_grad()
    for mean, size in _losses(attachment, on_device, in_flight, autocast, loss):
        if size:
            mean.backward()
            total.add_(mean.detach(), alpha=size)
            samples += size
        optimizer.step()
        optimizer.zero_grad()
    return total.item() / max(1, samples)


def _losses(
    attachment: "Attachment",
    batches: Iterable[tuple[Tensor, Tensor]],
    in_flight: int,
    autocast: AbstractContextManager[Any],
    loss: dict[str, Any],
) -> Iterator[tuple[Tensor, int]]:
    """Yield what each step learns from. Until the first reply, the body alone learns."""
    if in_flight == 1:
        for inputs, labels in batches:
            with autocast:
                mean = attachment.loss_on_server(inputs, labels=labels, **loss)
            yield mean, len(labels)
        return
    flying = deque[Flight]()
    for inputs, labels in batches:
        with autocast, torch.autograd.graph.saved_tensors_hooks(_stashed, lambda tensor: tensor):
            # The loader may reuse its memory before this batch's backward pass.
            flying.append(attachment.launch({"0": inputs.clone()}, labels=labels, **loss))
        flying[-1].train_body_now()
        if len(flying) < in_flight:
            yield torch.zeros(()), 0
        else:
            yield flying[0].land(), flying.popleft().size
    yield from ((flight.land(), flight.size) for flight in flying)


def _stashed(tensor: Tensor) -> Tensor:
    """Keep a weight as the forward pass saw it, since later steps come before its backward pass."""
    is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
    return tensor.detach().clone() if is_weight else tensor.detach()
