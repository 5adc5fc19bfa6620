"""The client's handle on the body: calls it under autograd and tells it what the loop did."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, cast

import torch
from torch import Tensor, nn

from flwr_split.client.calls import Call
from flwr_split.client.standins import GradientStandIn
from flwr_split.cut import BodyCode
from flwr_split.cut.inspection import device_of
from flwr_split.errors import SplitError
from flwr_split.link import Link, Message
from flwr_split.nested import find, replace
from flwr_split.randomness import holding


class RemoteBody:
    """The body behind a link. Updates wait here and travel with the next request."""

    def __init__(
        self, link: Link, weights: dict[str, nn.Parameter], hide: Callable[[str, str], None]
    ) -> None:
        self._hide = hide
        self.share = 1.0  # Of the joined batch, in the latest call.
        self.on_accumulate: Callable[[], None] = lambda: None
        self.lost_gradients = False  # The last backward pass did not reach the weights.
        self.weights = list(weights.values())
        self._link: Link | None = link
        self._gradients = [
            GradientStandIn(weight, key=key, body=self, number=number)
            for number, (key, weight) in enumerate(weights.items())
        ]
        self._has_gradient: set[int] = set()
        self._updates: list[list[Any]] = []
        self._unreachable: deque[int] = deque()  # Filled by the garbage collector.
        self._open_calls: set[int] = set()
        self._call_numbers = itertools.count()
        self._variant: BodyCode | None = None
        self._frozen: list[int] = []
        self._norms: dict[float, dict[int, float]] = {}
        self._squares: Tensor | int = 0

    def call(self, variant: BodyCode, activations: list[Any], **extra: Any) -> list[Any]:
        """Return the body's results. With `loss` and `labels`, the result is that loss."""
        return self.start(variant, activations, **extra).results()

    def start(self, variant: BodyCode, activations: list[Any], **extra: Any) -> Call:
        """Send activations without waiting for the results."""
        request = self._forward_request(variant, activations, extra)
        sent = find(activations, Tensor)
        tracked = [index for index, tensor in enumerate(sent) if tensor.requires_grad]
        if torch.is_grad_enabled():
            request |= {"call": next(self._call_numbers), "tracked": tracked}
        posted = self.send(request, variant.exact)
        self._variant = variant
        inputs = [sent[index] for index in tracked]
        call = Call(self, request.get("call"), posted, inputs, device_of(sent))
        if call.number is not None:
            self._open_calls.add(call.number)
            weakref.finalize(call.exchange, self._unreachable.append, call.number)
        return call

    def post(self, variant: BodyCode, activations: list[Any], **loss: Any) -> int:
        """Have the body compute its gradients for a loss, and never wait; return the call."""
        request = self._forward_request(variant, activations, loss)
        request["call"], self._variant = next(self._call_numbers), variant
        self.send(request, variant.exact, wanted=False)
        return request["call"]

    def arrived(self, call: int | None, reply: Message) -> None:
        """Take in what a forward pass has done on the server."""
        if call is not None:
            self.share = reply.get("share", 1.0)
            if "tracked" not in reply:
                self._open_calls.discard(call)
        for path, name in reply.get("assigned", ()):
            self._hide(path, name)

    def start_backward(self, call: int, gradients: list[Tensor | None], keep: bool) -> int:
        """Send the gradients of a call's results."""
        self.lost_gradients = (
            not self._has_gradient or self.weights[min(self._has_gradient)].grad is None
        )
        request = {"op": "backward", "call": call, "gradients": gradients}
        return self.send(request | ({"keep": True} if keep else {}))

    def accumulate(self, call: int, missed: list[int], finished: bool) -> None:
        """Add a call's gradients to those of the weights, but for the `missed` ones."""
        self.notice_dropped_gradients()
        self.update("accumulate", call)
        self._norms.clear()
        self.lost_gradients = False
        self.on_accumulate()
        if finished:
            self._open_calls.discard(call)
        for number in set(range(len(self.weights))) - set(missed) - self._has_gradient:
            self.weights[number].grad = self._gradients[number]
            self._has_gradient.add(number)

    def take_squares(self) -> Tensor | int:
        """Under DP-SGD, return each sample's squared norm in the body."""
        squares, self._squares = self._squares, 0
        return squares

    def release(self, call: Call, factors: Tensor, deviation: float, divisor: float) -> None:
        """Under DP-SGD, have the body clip, noise and accumulate a batch's gradients."""
        request = {"factors": factors, "deviation": deviation, "divisor": divisor}
        self.send({"op": "clip", "call": call.number} | request, wanted=False)
        frozen = [number for number, w in enumerate(self.weights) if not w.requires_grad]
        self.accumulate(cast(int, call.number), frozen, finished=True)

    def notice_dropped_gradients(self) -> None:
        """Pass on what `zero_grad` did."""
        dropped = []
        for number, weight in enumerate(self.weights):
            gradient = weight.grad
            if gradient is None:
                dropped += [number] * (number in self._has_gradient)
            elif not isinstance(gradient, GradientStandIn) or gradient.number != number:
                self._gradients[number].refuse("an assignment")
        if dropped:
            self._has_gradient.difference_update(dropped)
            self.update("drop", *([dropped] if self._has_gradient else []))

    def norm(self, number: int, order: float) -> float:
        """Return the norm of a weight's gradient. One request fetches those of all weights."""
        if number not in self._norms.get(order, ()):
            reply = self.request({"op": "norms", "order": order})
            self._norms[order] = dict(zip(reply["numbers"], reply["norms"].tolist(), strict=True))
        return self._norms[order][number]

    def change_gradient(self, number: int, function: str, operands: list[float | None]) -> None:
        """Apply a function with scalar operands to a weight's gradient."""
        last = self._updates[-1] if self._updates else []
        if last[:2] == [function, operands] and number not in last[2]:
            last[2].append(number)
        else:
            self.update(function, operands, [number])
        for norms in self._norms.values():
            norms.pop(number, None)

    def update(self, *update: Any) -> None:
        """Queue an update of the body's gradients, weights or optimizer."""
        self._check_open()
        self._updates.append(list(update))

    def request(self, request: Message, device: torch.device | None = None) -> Message:
        """Send a request with the updates that are waiting, and return the reply."""
        return self.reply(self.send(request), device)

    def send(self, request: Message, exact: Collection[int] = (), wanted: bool = True) -> int:
        """Send a request with the updates that are waiting, and return its number."""
        with holding(None):
            return self._check_open().post(self._with_updates(request), exact, wanted)

    def reply(self, number: int, device: torch.device | None = None) -> Message:
        """Wait for the reply to a request."""
        try:
            with holding(None):
                reply = self._check_open().reply(number)
        except SplitError:
            self._variant = None  # The server may not have got as far as its form.
            raise
        self._squares = reply.get("squares", self._squares)
        if device is None or device.type == "cpu":
            return reply
        return replace(reply, Tensor, lambda tensor: tensor.to(device))

    def flush(self) -> None:
        """Send the updates that are waiting."""
        if self._updates:
            self.request({"op": "flush"})

    def close(self) -> None:
        """End the turn."""
        self._link = None
        # The collector cannot see the cycle through a gradient, and would keep the model.
        for weight in self.weights:
            weight.grad = None

    def _check_open(self) -> Link:
        if self._link is None:
            raise SplitError("This model's turn is over: call attach again for each message.")
        return self._link

    def _forward_request(
        self, variant: BodyCode, activations: list[Any], extra: Message
    ) -> Message:
        frozen = [number for number, w in enumerate(self.weights) if not w.requires_grad]
        if frozen != self._frozen:
            self._frozen = frozen
            self.update("freeze", frozen)
        request: Message = {"op": "forward", "activations": activations}
        request |= {key: value for key, value in extra.items() if value is not None}
        if self._variant is None or variant.form != self._variant.form:
            request |= {"form": variant.form, "digest": variant.digest}
        if torch.is_autocast_enabled(device := device_of(activations).type):
            return request | {"autocast": torch.get_autocast_dtype(device)}
        return request

    def _with_updates(self, request: Message) -> Message:
        while self._unreachable:
            if (call := self._unreachable.popleft()) in self._open_calls:
                self._open_calls.remove(call)
                self.update("release", call)
        if self._updates:
            request["updates"], self._updates = self._updates, []
        return request
