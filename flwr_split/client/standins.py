"""Tensors that stand for the body's weights and gradients on a client.

They have the real shapes and no values. What a training loop usually does with gradients is
passed on to the server; anything else raises, so that no loop is silently different.
"""

from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from torch import Tensor

from flwr_split.errors import SplitError
from flwr_split.nested import find

if TYPE_CHECKING:
    from flwr_split.client.remote import RemoteBody

_REPLAYED = {"mul_": "mul", "div_": "div", "clamp_": "clamp", "zero_": "zeros_like"}
_SAME_SHAPE = frozenset({"zeros_like", "ones_like", "empty_like", "full_like"})


class StandIn(Tensor):
    """A weight or buffer that lives on the server."""

    key: str

    def __new__(cls, like: Tensor, **attributes: Any) -> Self:
        """Return a stand-in with the shape, dtype and device of `like`."""
        device = torch.device("cpu") if like.is_meta else like.device
        self = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)
        vars(self).update(attributes)
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self._subject()}, shape {tuple(self.shape)}, on the server>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        self = find((args, kwargs), StandIn)[0]
        keeps_dtype = kwargs.get("dtype") in (None, self.dtype)
        if name in ("detach", "alias") or (name == "_to_copy" and keeps_dtype):
            return type(self)(self, **vars(self))
        if name in _SAME_SHAPE:
            return func(torch.empty(self.shape, dtype=self.dtype), *args[1:], **kwargs)
        return self._pass_on(name, func, args, kwargs)

    @property
    def data(self) -> Tensor:
        """The same stand-in, detached."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if type(value) is not type(self) or value.key != self.key:  # `model.to` assigns twins.
            self.refuse("an assignment")

    def _pass_on(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        self.refuse(repr(name))

    def _subject(self) -> str:
        return repr(self.key)

    def refuse(self, use: str) -> NoReturn:
        """Raise, because of a use that needs the values."""
        raise SplitError(
            f"{self._subject()} is on the server, so {use} cannot use it here. Call the model "
            "itself, update it with a torch.optim optimizer, and keep other code to the "
            "tensors in model.state_dict(); or move this layer into the head or tail."
        )

    def _refuse_copy(self, *_: object) -> NoReturn:
        self.refuse("a copy of the model")

    def _refuse_hook(self, *_: object) -> NoReturn:
        self.refuse("a hook")

    def __len__(self) -> int:
        return self.shape[0] if self.shape else self.refuse("len")

    def __iter__(self) -> NoReturn:
        self.refuse("a loop")

    __deepcopy__ = __reduce_ex__ = _refuse_copy
    register_hook = register_post_accumulate_grad_hook = _refuse_hook


class GradientStandIn(StandIn):
    """The gradient of a weight on the server. It can be measured, scaled, clamped and zeroed."""

    body: "RemoteBody"
    number: int

    def _subject(self) -> str:
        return f"The gradient of {self.key!r}"

    def _pass_on(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            gradients, found_inf, factor = args
            for remote in find(gradients, GradientStandIn):
                if not torch.linalg.vector_norm(remote, float("inf")).isfinite():
                    found_inf.fill_(1)
                remote.mul_(factor.reshape(()))
            local = [gradient for gradient in gradients if not isinstance(gradient, StandIn)]
            return func(local, found_inf, factor) if local else None
        if name == "_foreach_zero_":
            for gradient in args[0]:
                gradient.zero_()
            return None
        if args[0] is self and not kwargs and not find(args[1:], StandIn):
            if name == "linalg_vector_norm" and len(args) <= 2:
                norm = self.body.norm(self.number, args[1] if args[1:] else 2)
                return torch.tensor(norm, dtype=self.dtype, device=self.device)
            if name in _REPLAYED and all(t.numel() == 1 for t in find(args[1:], Tensor)):
                operands = [None if operand is None else float(operand) for operand in args[1:]]
                self.body.change_gradient(self.number, _REPLAYED[name], operands)
                return self
        self.refuse(repr(name))
