"""What the server sees of a cut model."""

from typing import Any

import torch
from torch import Tensor, nn

from flwr_split.audit.networks import evaluating, finite, loss_of, rows_at_once
from flwr_split.cut import BodyCode, plan_cut
from flwr_split.cut.forms import name_arguments
from flwr_split.errors import CutError
from flwr_split.nested import find


class Wiretap:
    """Runs a model, cut as `flwr_split.split` cuts it, in eval mode, and keeps what crosses.

    The model is not changed. Where several tensors cross, each record's are joined into a row.
    """

    def __init__(
        self, model: nn.Module, cut: str, tail: str | None = None, *, example: Any = None
    ) -> None:
        self.tail = tail
        self._model = model
        self._program = plan_cut(model, cut, tail, example)

    @torch.no_grad()
    def activations(self, inputs: Tensor) -> Tensor:
        """Return what the head sends."""
        batches = inputs.split(rows_at_once(inputs))
        return torch.cat([_joined(self._run(batch)[0], len(batch)) for batch in batches])

    @torch.enable_grad()
    def gradients(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the body's results, and the gradient of each record's loss that answers them."""
        size, results, gradients = rows_at_once(inputs), [], []
        for batch, truth in zip(inputs.split(size), labels.split(size), strict=True):
            _, down, outputs = self._run(batch)
            loss = loss_of(outputs, truth.to(outputs.device)) * len(batch)
            answers = torch.autograd.grad(loss, down, materialize_grads=True)
            results.append(_joined(down, len(batch)))
            gradients.append(_joined(list(answers), len(batch)))
        return torch.cat(results), torch.cat(gradients)

    def _run(self, inputs: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
        modules = dict(self._model.named_modules())
        up: list[Tensor] = []
        down: list[Tensor] = []

        def tapped(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.is_floating_point()):
                return value
            down.append(value.detach().requires_grad_())
            return down[-1].clone()  # The tail may work in place.

        def cross(code: BodyCode, values: list[Any]) -> list[Any]:
            up.extend(tensor.clone() for tensor in find(values, Tensor))
            with torch.no_grad():
                results = code.run_body(modules, values)
            return list(map(tapped, results))

        with evaluating(self._model) as device:
            arguments = name_arguments((inputs.to(device, copy=True),), {})
            outputs = self._program.run(modules, self._model.forward, arguments, cross)
        return up, down, outputs


def _joined(tensors: list[Tensor], records: int) -> Tensor:
    rows = [t.detach().float().cpu() for t in tensors if t.shape[:1] == (records,)]
    if not rows:
        raise CutError("Nothing at this cut has the batch as its first dimension: audit another.")
    return finite(
        rows[0] if len(rows) == 1 else torch.hstack([t.reshape(records, -1) for t in rows])
    )
