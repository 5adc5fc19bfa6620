"""The cuts that a plan may use."""

from typing import Any

import torch
from torch import Tensor, nn

from flwr_split.cut import BodyCode, plan_cut
from flwr_split.cut.costs import Cost, Costs
from flwr_split.cut.forms import arguments_of
from flwr_split.cut.inspection import copy_model, device_of
from flwr_split.nested import find, replace
from flwr_split.privacy.inversion import Inversion
from flwr_split.randomness import Stream


class Cuts:
    """The cuts that work with a tail. Of those that cost the same, the last stands for all."""

    def __init__(self, model: nn.Module, example: Any, tail: str | None, only: str | None) -> None:
        self._model, self._example, self._tail = model, example, tail
        costs = Costs(model, example)
        self.batch_size, self.unsplit = costs.samples, costs.unsplit
        self.shape = find(arguments_of(example), Tensor)[0].shape
        found = {} if only else costs.by_cut(tail)
        if not found:
            only = only or next(iter(costs.names), "")
            plan_cut(model, only, tail, example)  # Says why a cut does not work.
            found = {only: costs.of(only, tail)}
        last = {cost: name for name, cost in found.items()}
        self.costs: dict[str, Cost] = {name: cost for cost, name in last.items()}
        self._invertible: dict[str, bool] = {}

    def is_invertible(self, cut: str) -> bool:
        """Whether a real site would refuse the cut, since its inputs follow from what crosses."""
        if cut not in self._invertible:
            self._invertible[cut] = self._gives_away(cut)
        return self._invertible[cut]

    def _gives_away(self, cut: str) -> bool:
        model, crossed = copy_model(self._model, Tensor.detach).eval(), []
        program = plan_cut(model, cut, self._tail, self._example)
        device, modules = device_of(list(model.parameters())), dict(model.named_modules())

        def few(tensor: Tensor) -> Tensor:
            return tensor[:2] if tensor.shape[:1] == (self.batch_size,) else tensor

        arguments = replace(
            arguments_of(self._example), Tensor, lambda t: few(t).to(device).clone()
        )

        def cross(code: BodyCode, crossing: list[Any]) -> list[Any]:
            crossed.append(crossing)
            return code.run_body(modules, crossing)

        with Stream(0), torch.no_grad(), Inversion(find(arguments, Tensor)[0]) as inversion:
            program.run(modules, model.forward, arguments, cross)
        return inversion.gives_away(crossed)
