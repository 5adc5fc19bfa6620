"""A cut model's code, apart from its weights. Client and server each derive the same one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flwr_split.cut import hugging_face
from flwr_split.cut.graph import Attribute, Outside, count_hooks
from flwr_split.cut.inspection import attributes, copy_model, first_keys, freeze
from flwr_split.cut.refusals import title
from flwr_split.cut.symbol import META
from flwr_split.errors import CutError
from flwr_split.nested import replace
from flwr_split.randomness import Stream

Form = dict[str, Any]
"""What selects the body's code: the modules in eval mode, and a call without its data."""

Modules = Mapping[str, nn.Module]

_MAX_SETTING = 500


class BodyCode(ABC):
    """What the server runs for one request."""

    form: Form
    digest: str | None = None
    exact: Collection[int] = ()
    """The positions of the crossing values that no weight has shaped: masks and positions."""
    has_blocks: bool
    """Whether it runs the user's modules as they are written."""

    @abstractmethod
    def run_body(
        self, modules: Modules, crossing: list[Any], stream: Stream | None = None
    ) -> list[Any]:
        """Return the values that cross back. Those that came in are left unchanged."""

    @property
    def returns_body_output(self) -> bool:
        """Whether the model's output is the one value that the body sends back."""
        return False


Cross = Callable[[BodyCode, list[Any]], list[Any]]
"""Takes values to the body, and returns its results."""


class Program(ABC):
    """How a model is cut. `plan` is what another copy of the model needs to be cut alike."""

    digest: str
    side_inputs: list[str]
    body_weights: list[str]
    body_modules: set[str]
    client_modules: set[str]  # Those that run on the client as they are written.
    body_attributes: Collection[Attribute] = ()
    names_read: Collection[str] = ()  # The attributes that recorded code took for constants.
    outside: Collection[Outside] = ()
    entrances: Collection[str] = ("",)  # The modules that a loop may call.

    def __init__(self, model: nn.Module, cut: str | None, tail: str | None) -> None:
        self.cut, self.tail = cut, tail
        self.plan: dict[str, Any] = {"cut": cut, "tail": tail}
        self._title = title(model, cut, tail)
        self._sources: dict[int, Tensor] = {}
        self._skeleton = copy_model(model, self._to_meta)
        self.blank_state = self._skeleton.state_dict(keep_vars=True)
        self.keys = list(self.blank_state)
        first = first_keys(self._skeleton) if cut else {}
        # A tied tensor travels under its first key alone.
        self.tied = {
            k: first[id(t)] for k, t in self.blank_state.items() if first.get(id(t), k) != k
        }
        self.frozen: list[str] = []

    @abstractmethod
    def variant(self, form: Form) -> BodyCode:
        """Return the body's code for a form."""

    @abstractmethod
    def run(
        self,
        modules: Modules,
        forward: Callable[..., Any],
        arguments: dict[str, Any],
        cross: Cross,
        stream: Stream | None = None,
    ) -> Any:
        """Run the client's side, and return the model's output. `forward` is the model's own."""

    def freeze(self, keys: Collection[str]) -> None:
        """Take these weights to stay as they are for a whole run, so that they need not travel."""
        named = {self.tied.get(key, key) for key in keys}
        self.frozen = self.plan["frozen"] = [key for key in self.keys if key in named]
        self.body_weights = [key for key in self.body_weights if key not in named]

    def frozen_among(self, keys: list[str]) -> list[str]:
        """Return the keys that name a frozen weight, by its first name or another."""
        frozen = set(self.frozen)
        return [key for key in keys if self.tied.get(key, key) in frozen]

    def travelling(self, keys: list[str]) -> list[str]:
        """Return the keys that are neither frozen nor a tied tensor's second name."""
        staying = {*self.frozen, *self.tied}
        return [key for key in keys if key not in staying]

    def sole_linear(self) -> str | None:
        """Return the path of the linear layer that has all of the body's weights, if one has."""
        paths = {key.rpartition(".")[0] for key in self.body_keys}
        alone = len(paths) == 1 and self.body_weights == self.body_keys
        path = paths.pop() if alone else None
        return path if path and type(self._skeleton.get_submodule(path)) is nn.Linear else None

    def linear_shape(self) -> tuple[int, int, bool]:
        """Return that layer's numbers of inputs and outputs, and whether it has a bias."""
        outputs, inputs = self.blank_state[self.body_keys[0]].shape
        return inputs, outputs, len(self.body_keys) > 1

    def constants(self) -> dict[str, Tensor]:
        """Return the buffers that `state_dict` leaves out."""
        buffers = self._skeleton.named_buffers()
        found = {k: self._sources[id(t)].detach() for k, t in buffers if k not in self.blank_state}
        return {k: t for k, t in found.items() if t.layout == torch.strided and not t.is_meta}

    def build_body(self, state: Mapping[str, Tensor], device: torch.device) -> nn.Module:
        """Return a copy of the model in which only the body has weights: those of `state`."""
        given = {id(self.blank_state[key]): state[key] for key in self.body_keys if key in state}
        stored = {id(tensor) for tensor in self.blank_state.values()}

        def fill(tensor: Tensor) -> Tensor:
            if id(tensor) in given:
                return given[id(tensor)].to(device, tensor.dtype)
            if id(tensor) in stored:
                return tensor.detach()
            return self._sources[id(tensor)].detach().to(device, copy=True)

        body = copy_model(self._skeleton, fill)
        for key in self.frozen:
            body.get_parameter(key).requires_grad_(False)
        return body

    def output_width(self, inputs: Any) -> int:
        """Return the last dimension of the model's output, worked out from shapes alone."""
        model = copy_model(self._skeleton, lambda tensor: tensor).eval()
        try:
            with torch.no_grad():
                output = model(replace(inputs, Tensor, lambda tensor: tensor.to(META)))
            return int(getattr(output, "logits", output).shape[-1])
        except (RuntimeError, TypeError, AttributeError):  # Its code needs values.
            widths = [m.out_features for m in model.modules() if isinstance(m, nn.Linear)]
        if not widths:
            raise CutError("The number of classes is not known: end the model with nn.Linear.")
        return widths[-1]

    def settings(self) -> dict[str, str]:
        """Return what two copies of the model must agree on, besides `digest`."""
        found = layout(self.blank_state)
        for path, module in self._skeleton.named_modules():
            if path in self.body_modules:
                found[f"the number of hooks on {path}"] = str(count_hooks(module))
            for name, value in attributes(module).items():
                place = Attribute(path, name)
                if path not in self.body_modules and place not in self.body_attributes:
                    continue
                entries = {place.key: value}
                if hugging_face.is_config(value):
                    entries = {f"{name}.{k}": v for k, v in hugging_face.significant(value).items()}
                for key, entry in entries.items():
                    found[key] = str(freeze(entry, self._summarise))[:_MAX_SETTING]
        return found

    def _share_out(self, body: Collection[str], tail: Collection[str]) -> None:
        """Sort the keys by part. A tied tensor goes where any of its keys does."""
        state = self.blank_state.items()
        in_body, in_tail = ({id(t) for k, t in state if k in part} for part in (body, tail))
        self.body_keys = [key for key, tensor in state if id(tensor) in in_body]
        self.client_keys = [key for key, tensor in state if id(tensor) not in in_body]
        self.tail_keys = [key for key, tensor in state if id(tensor) in in_tail]
        self.head_keys = [key for key, t in state if id(t) not in in_body and id(t) not in in_tail]
        weights = dict(self._skeleton.named_parameters())
        self.head_weights = [key for key in self.head_keys if key in weights]
        self.body_weights = [key for key in self.body_keys if key in weights]

    def _paths_under(self, tops: Collection[str]) -> set[str]:
        under = (self._skeleton.get_submodule(top).named_modules(prefix=top) for top in tops)
        return {path for modules in under for path, _ in modules}

    def _summarise(self, tensor: Tensor) -> str:
        """Describe a constant, roughly enough for two machines' rounding to agree."""
        tensor = self._sources.get(id(tensor), tensor).detach()
        if tensor.is_meta:
            return f"a tensor of shape {list(tensor.shape)}"
        values = tensor.cpu().flatten().abs().double()
        mark = (values * torch.linspace(1, 2, len(values))).sum()
        return f"a tensor of shape {list(tensor.shape)} and checksum {mark:.5g}"

    def _to_meta(self, tensor: Tensor) -> Tensor:
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device=META)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(blank, tensor.requires_grad)
        self._sources[id(blank)] = tensor
        return blank


def layout(state: Mapping[str, Tensor]) -> dict[str, str]:
    """Return the shape and dtype of each entry of a `state_dict`."""
    return {key: f"{list(tensor.shape)} {tensor.dtype}" for key, tensor in state.items()}


def modes_of(modules: Modules) -> list[int]:
    """Return the numbers of the modules that are in eval mode."""
    return [number for number, module in enumerate(modules.values()) if not module.training]
