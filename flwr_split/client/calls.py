"""Puts a call of the body into the client's autograd graph.

A call has two nodes: one sends the gradients of its results, and the other waits for those of
its activations. Autograd runs later nodes first, so several calls that were started together all
send before any of them waits.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from flwr_split.errors import SplitError
from flwr_split.link import Message
from flwr_split.nested import find, replace

if TYPE_CHECKING:
    from flwr_split.client.remote import RemoteBody


class Call:
    """A forward request that has been sent. It has a `number` if gradients are wanted."""

    def __init__(
        self,
        body: "RemoteBody",
        number: int | None,
        posted: int,
        inputs: list[Tensor],
        device: torch.device,
    ) -> None:
        self.number = number
        self._body, self._posted, self._device = body, posted, device
        if number is not None:
            self.exchange = _Exchange(body, number, device)
            # This leaf gets a gradient exactly when autograd accumulates into weights.
            self.anchor = anchor = torch.empty(0, requires_grad=True)
            anchor.register_post_accumulate_grad_hook(self.exchange.accumulate)
            self._token = _Receive.apply(self.exchange, anchor, *inputs)

    def results(self) -> list[Any]:
        """Wait for the body's results."""
        reply = self._body.reply(self._posted, self._device)
        self._body.arrived(self.number, reply)
        if "tracked" not in reply:
            return reply["activations"]
        if "gradients" in reply:  # A server that computed the loss has run the backward pass.
            self.exchange.early = {k: v for k, v in reply.items() if k != "activations"}
        results = find(reply["activations"], Tensor)
        outputs = [results[index] for index in reply["tracked"]]
        linked = _Send.apply(self.exchange, outputs, self._token)
        by_identity = {id(output): new for output, new in zip(outputs, linked, strict=True)}
        return replace(reply["activations"], Tensor, lambda t: by_identity.get(id(t), t))


class _Exchange:
    """A call's backward passes. The server keeps its graph for as long as this object lives."""

    def __init__(self, body: "RemoteBody", number: int, device: torch.device) -> None:
        self.early: Message | None = None
        self.accumulated = False  # Ahead of the reply.
        self._body, self._number, self._device = body, number, device
        self._posted = 0
        self._missed: list[int] = []
        self._finished = True

    def send(self, gradients: list[Tensor | None]) -> None:
        if self.early is None:
            self._finished = not torch._C._autograd._get_current_graph_task_keep_graph()
            self._posted = self._body.start_backward(self._number, gradients, not self._finished)

    def receive(self) -> list[Tensor | None]:
        reply = self.early or self._body.reply(self._posted, self._device)
        self._missed = reply.get("missed", [])
        return reply["gradients"]

    def accumulate(self, _: object = None) -> None:
        if not self.accumulated:
            self._body.accumulate(self._number, self._missed, self._finished)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: _Exchange, outputs: list[Tensor], _: Tensor) -> Any:
        ctx.exchange = exchange
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise SplitError("Second derivatives cannot cross the link: drop create_graph=True.")
        ctx.exchange.send(list(gradients))
        return None, None, torch.empty(0)


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: _Exchange, *_: Tensor) -> Tensor:
        ctx.exchange = exchange
        return torch.empty(0)

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> Any:
        return None, token, *ctx.exchange.receive()
