"""A site's side of encryption: of its head and tail, and of a body that is one linear layer."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flwr_split.body import Body, Session
from flwr_split.cut import Program
from flwr_split.errors import SplitError
from flwr_split.link import Link, LocalLink, Message, Meter
from flwr_split.messages import SEALED_BODY, SEALED_HEAD, Delivery
from flwr_split.privacy.encrypted_linear import EncryptedLinear, open_weights
from flwr_split.privacy.keys import SiteKey
from flwr_split.privacy.sealed import unseal
from flwr_split.randomness import holding

_NEVER_READ_WEIGHTS = re.compile("SGD|[NR]?Adam|AdamW|Ada(max|delta|grad)|R(MS)?prop")


class SealedBody(LocalLink):
    """Runs the body at the site, but for the products with its weights, which the server has.

    Here the layer's weights are zero. So they get the true gradients, and after an optimizer's
    step they hold its update, which is encrypted and sent.
    """

    def __init__(
        self, program: Program, key: SiteKey, server: Link, kind: type[Session], seed: int
    ):
        super().__init__(self._answer_here, Meter())
        path, self._server = str(program.sole_linear()), server
        zeros = {
            k: torch.zeros_like(program.blank_state[k], device="cpu") for k in program.body_keys
        }
        body = Body(program, zeros)
        self._layer: Any = body.modules[path]
        vars(self._layer)["forward"] = self._forward
        self._remote = EncryptedLinear(key, self._request, *program.linear_shape())
        self._session = kind(body, seed, after_step=self._send_update)
        if initial := self._request({"op": "sealed-start"})["weights"]:
            self._remote.upload(initial[f"{path}.weight"], initial.get(f"{path}.bias"))

    def flush(self) -> None:
        """Send the last update."""
        self._remote.flush()

    def close(self) -> None:
        """Free the body."""
        self._session.close()

    def _answer_here(self, request: Message) -> Message:
        for _, _, name, groups in (u for u in request.get("updates", ()) if u[0] == "optimizer"):
            decays = any(group.get("weight_decay") for group in groups)
            if decays or not _NEVER_READ_WEIGHTS.fullmatch(name):
                raise SplitError(
                    f"{name} would have to read the encrypted body's weights: use SGD or Adam, "
                    "with weight_decay=0 for that layer."
                )
        return self._session.answer(request)

    def _forward(self, inputs: Tensor) -> Tensor:
        zero = F.linear(inputs.detach(), self._layer.weight, self._layer.bias)
        return _Product.apply(self._remote, inputs, zero)

    def _send_update(self) -> None:
        self._remote.update(self._layer.weight, self._layer.bias)
        for weight in self._layer.parameters():
            weight.detach().zero_()

    def _request(self, request: Message) -> Message:
        with holding(None):
            return self._server.request(request)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, remote: EncryptedLinear, inputs: Tensor, zero: Tensor) -> Tensor:
        ctx.remote, ctx.shape = remote, inputs.shape
        return zero + remote.forward(inputs.flatten(0, -2)).to(zero).view(zero.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if not ctx.needs_input_grad[1]:
            return None, None, gradient
        return None, ctx.remote.backward(gradient.flatten(0, -2)).view(ctx.shape), gradient


def opened(state: Mapping[str, Tensor], delivery: Delivery, key: SiteKey) -> dict[str, Tensor]:
    """Return a finished model's weights, decrypted."""
    state = dict(state)
    for name in state.keys() & delivery.sealed.keys():
        like = {
            k: torch.empty(s, dtype=t, device="meta") for k, (s, t) in delivery.sealed[name].items()
        }
        if name == SEALED_HEAD:
            state |= unseal(key, state.pop(name), like)
        elif name == SEALED_BODY:
            outputs, inputs = next(iter(like.values())).shape
            found = open_weights(key, state.pop(name), inputs, outputs, len(like) > 1)
            state |= {
                k: t.to(like[k].dtype) for k, t in zip(like, found, strict=False) if t is not None
            }
    return state | {twin: state[first] for twin, first in delivery.tied.items() if first in state}
