"""Makes the body step when, and as, the optimizer in the user's loop does."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from flwr_split.client.remote import RemoteBody
from flwr_split.errors import SplitError
from flwr_split.nested import replace

_followers: "weakref.WeakValueDictionary[int, Follower]" = weakref.WeakValueDictionary()
"""By the id of each parameter of an attached model."""


class Follower:
    """Watches the optimizers of one attached model.

    With `own_optimizer` the server has an optimizer of its own and needs only the moment.
    """

    def __init__(
        self, model: nn.Module, body: RemoteBody, replaced: list[Tensor], own_optimizer: bool
    ) -> None:
        self._body = body
        self.on_step: Callable[[list[int]], None] | None = None  # Gets the weights.
        self._own_optimizer = own_optimizer
        self._replaced = {id(tensor) for tensor in replaced}
        self._state_sizes: dict[Optimizer, int] = {}
        self._weights = [*model.parameters(), *replaced]  # Keeps their ids from being reused.
        self._numbers = {id(weight): number for number, weight in enumerate(body.weights)}
        self._optimizers: list[Optimizer] = []
        self._told: dict[int, list[dict[str, Any]]] = {}
        self._hidden: list[tuple[nn.Parameter, Tensor | None]] = []
        self.ids = set(map(id, self._weights))
        _followers.update(dict.fromkeys(self.ids, self))

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        """Queue the body's step, and keep the optimizer away from the stand-ins."""
        if optimizer not in self._optimizers and not self._own_optimizer:
            held = (id(weight) for group in optimizer.param_groups for weight in group["params"])
            if not self._replaced.isdisjoint(held):
                raise SplitError("This optimizer was made before attach: make it afterwards.")
        groups = [self._body_group(group) for group in optimizer.param_groups]
        groups = [group for group in groups if group["params"]]
        if not groups and not self._own_optimizer:
            return
        self._check(optimizer, has_closure)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
            optimizer.register_step_post_hook(self._after_step)
            optimizer.register_state_dict_pre_hook(_refuse_state_dict)
        body = self._body
        body.notice_dropped_gradients()
        if self._own_optimizer:
            body.update("step", 0)
            for weight in body.weights:
                weight.grad = None
            return
        number = self._optimizers.index(optimizer)
        if self._told.get(number) != groups:
            self._told[number] = groups
            body.update("optimizer", number, type(optimizer).__name__, groups)
        body.update("step", number)
        self._hidden = [(weight, weight.grad) for weight in body.weights]
        for weight in body.weights:
            weight.grad = None

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._state_sizes[optimizer] = len(optimizer.state)
        for weight, gradient in self._hidden:
            weight.grad = gradient
        self._hidden = []
        if self.on_step:
            groups = map(self._body_group, optimizer.param_groups)
            stepped = [number for group in groups for number in group["params"]]
            self.on_step(list(self._numbers.values()) if self._own_optimizer else stepped)

    def _body_group(self, group: dict[str, Any]) -> dict[str, Any]:
        settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
        numbers = [self._numbers[id(w)] for w in group["params"] if id(w) in self._numbers]
        return replace(settings, Tensor, Tensor.tolist) | {"params": numbers}

    def _check(self, optimizer: Optimizer, has_closure: bool) -> None:
        name = type(optimizer).__name__
        if has_closure:
            raise SplitError(
                f"The body cannot follow {name}.step(closure): compute the loss, call backward, "
                "then call step()."
            )
        if self._body.lost_gradients and any(w.requires_grad for w in self._body.weights):
            raise SplitError(
                "The body got no gradients: call loss.backward() without inputs=, in place of "
                "torch.autograd.grad."
            )
        if len(optimizer.state) < self._state_sizes.get(optimizer, 0):
            raise SplitError("The body cannot follow a reset of optimizer.state: make a new one.")
        if getattr(optimizer, "found_inf", None) is not None:
            raise SplitError("The body cannot follow GradScaler with fused=True: drop fused.")
        if not self._own_optimizer and getattr(torch.optim, name, None) is not type(optimizer):
            raise SplitError(
                f"The body cannot follow {name}, which is not in torch.optim: give the strategy "
                f"its own with optimizer=lambda params: {name}(params, ...)."
            )


def _before_any_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    ids = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    has_closure = (args[1] if args[1:] else kwargs.get("closure")) is not None
    while ids:
        if follower := _followers.get(ids.pop()):
            ids -= follower.ids
            follower.before_step(optimizer, has_closure)


def _refuse_state_dict(_: Optimizer) -> NoReturn:
    raise SplitError(
        "optimizer.state_dict() would lack the body's state, which is on the server and lasts "
        "one turn: start each turn with a new optimizer."
    )


register_optimizer_step_pre_hook(_before_any_step)
