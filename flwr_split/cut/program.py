"""A cut model's code, apart from its weights. Client and server each derive the same one."""

import hashlib
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flwr_split.cut.division import BODY, HEAD, TAIL, Analysis, Division
from flwr_split.cut.forms import blank_argument, describe_arguments, required_arguments
from flwr_split.cut.graph import Attribute, Node, hook_tables, nodes_in
from flwr_split.cut.inspection import attributes, copy_model, freeze, tensors_of
from flwr_split.cut.recorder import record
from flwr_split.cut.stage import Stage, Values, allows_channels_last, resolve
from flwr_split.cut.symbol import META
from flwr_split.errors import CutError
from flwr_split.nested import find, replace
from flwr_split.randomness import Stream, holding

Form = dict[str, Any]
"""What selects a variant: the modules in eval mode, and the arguments without their data."""

_MAX_VARIANTS = 256
_MAX_LISTED = 12
_MAX_SETTING = 500


class Variant:
    """The three stages for one form of call."""

    def __init__(self, form: Form, analysis: Analysis, division: Division) -> None:
        self.form = form
        self.division = division
        self._graph = graph = analysis.graph
        self._channels_last = allows_channels_last(analysis)
        head, body, tail = division.stages
        for_client = [source for node in tail for source in node.inputs] + nodes_in(graph.output)
        self.head = Stage(head, division.up + for_client, self._channels_last)
        self.body = Stage(body, division.down, self._channels_last)
        self.tail = Stage(tail, nodes_in(graph.output), self._channels_last)
        self._inputs = [node for node in head if node.kind == "input"]
        self._kept = {node.index for node in for_client}
        code = repr([division.up, division.down, *map(_describe, body)])
        self.digest = hashlib.sha256(code.encode()).hexdigest()[:16]

    def run_head(
        self,
        modules: Mapping[str, nn.Module],
        arguments: dict[str, Any],
        stream: Stream | None = None,
    ) -> tuple[list[Any], Values]:
        """Return the values that cross to the body, and those kept for the tail."""
        values = {node.index: arguments[node.target] for node in self._inputs}
        self.head.run(modules, values, device_of(arguments), stream)
        crossing = [values[node.index] for node in self.division.up]
        return crossing, {index: value for index, value in values.items() if index in self._kept}

    def run_body(
        self, modules: Mapping[str, nn.Module], crossing: list[Any], stream: Stream | None = None
    ) -> list[Any]:
        """Return the values that cross back. Those that came in are left unchanged."""
        values = {}
        for node, value in zip(self.division.up, crossing, strict=True):
            changed = node in self.division.changed_by_body
            values[node.index] = replace(value, Tensor, Tensor.clone) if changed else value
        self.body.run(modules, values, device_of(crossing), stream)
        return [values[node.index] for node in self.division.down]

    def run_tail(
        self,
        modules: Mapping[str, nn.Module],
        crossing: list[Any],
        kept: Values,
        stream: Stream | None = None,
    ) -> Any:
        """Return the model's output."""
        values = kept | {n.index: v for n, v in zip(self.division.down, crossing, strict=True)}
        device = device_of(values)
        self.tail.run(modules, values, device, stream)
        output = resolve(self._graph.output, modules, values, device)
        return replace(output, Tensor, _standard_layout) if self._channels_last else output

    @property
    def returns_body_output(self) -> bool:
        """Whether the model's output is the one value that the body sends back."""
        return not self.tail.nodes and self.division.down == [self._graph.output]


class Program:
    """How a model is cut, with a `Variant` for each mode and form of call that it meets.

    `example` is the form of the arguments, from `describe_example`. It is used only if the
    model cannot be cut without knowing shapes; there is then a variant for each shape.
    Without a `cut` the whole model is head.
    """

    def __init__(
        self, model: nn.Module, cut: str | None, tail: str | None = None, example: Any = None
    ) -> None:
        check_model(model)
        for name in (cut, tail):
            if not isinstance(name, str | None):
                raise CutError(
                    f"A cut is a submodule's name, not a {type(name).__name__}: pass text such as "
                    '"conv2".'
                )
        self.cut, self.tail = cut, tail
        self._sources: dict[int, Tensor] = {}
        self._skeleton = copy_model(model, self._to_meta)
        self._skeleton_state = self._skeleton.state_dict(keep_vars=True)
        self._variants: dict[str, Variant] = {}
        self._lock = threading.Lock()
        self.example = None
        try:
            self._start(required_arguments(model))
        except CutError:
            if example is None:
                raise
            self.example = example
            self._start(example)

    def _start(self, arguments: dict[str, Any]) -> None:
        everything = list(range(len(list(self._skeleton.modules()))))
        forms = [{"eval": modes, "arguments": arguments} for modes in ([], everything)]
        analyses = [self._analyse(form) for form in forms]
        try:
            divisions = _divide_all(analyses, self.cut, self.tail)
        except CutError as error:
            raise CutError(self._explain(str(error), analyses)) from None
        self._body_state = divisions[0].body_state | divisions[1].body_state
        for form, analysis, division in zip(forms, analyses, divisions, strict=True):
            self._variants[repr(form)] = Variant(form, analysis, division)
        state = self._skeleton_state.items()
        self.keys = list(self._skeleton_state)
        self.body_keys = [key for key, tensor in state if id(tensor) in self._body_state]
        self.client_keys = [key for key, tensor in state if id(tensor) not in self._body_state]
        self.tail_keys = [key for key, tensor in state if id(tensor) in divisions[0].tail_state]
        self.head_keys = [key for key in self.client_keys if key not in self.tail_keys]
        weights = dict(self._skeleton.named_parameters())
        self.head_weights = [key for key in self.head_keys if key in weights]
        self.body_weights = [key for key in self.body_keys if key in weights]
        self.side_inputs = divisions[0].side_inputs
        self.digest = self._variants[repr(forms[0])].digest
        self.body_modules = _paths_under(self._skeleton, divisions, [BODY])
        self.body_attributes = {a for d in divisions for n in d.stages[BODY] for a in n.attributes}
        self.names_read = analyses[0].graph.names | analyses[1].graph.names
        self.client_modules = (
            _paths_under(self._skeleton, divisions, [HEAD, TAIL]) - self.body_modules
        )

    def form_of(self, modules: Mapping[str, nn.Module], arguments: dict[str, Any]) -> Form:
        """Return the form of a call, as the model's modes stand."""
        modes = [i for i, module in enumerate(modules.values()) if not module.training]
        return {"eval": modes, "arguments": describe_arguments(arguments, bool(self.example))}

    def variant(self, form: Form) -> Variant:
        """Return the variant for a form, recording it when it is first met."""
        key = repr(form)
        if variant := self._variants.get(key):
            return variant
        with holding(None), self._lock:
            analysis = self._analyse(form)
            try:
                division = analysis.divide(self.cut, self.tail)
                analysis.refuse_shared(self._body_state, division.client_state)
                analysis.refuse_shared(division.body_state, division.body_state - self._body_state)
            except CutError as error:
                raise CutError(
                    f"{self._title()} when it is called with these arguments: {error}. "
                    "Choose another cut or tail, or pass the same arguments as example=."
                ) from None
            if len(self._variants) >= _MAX_VARIANTS:
                del self._variants[next(iter(self._variants))]
            variant = self._variants[key] = Variant(form, analysis, division)
        return variant

    def build_body(self, state: Mapping[str, Tensor], device: torch.device) -> nn.Module:
        """Return a copy of the model in which only the body has weights: those of `state`."""
        given = {id(self._skeleton_state[key]): state[key] for key in self.body_keys}
        stored = {id(tensor) for tensor in self._skeleton_state.values()}

        def fill(tensor: Tensor) -> Tensor:
            if id(tensor) in given:
                return given[id(tensor)].to(device, tensor.dtype)
            if id(tensor) in stored:
                return tensor.detach()
            return self._sources[id(tensor)].detach().to(device, copy=True)

        return copy_model(self._skeleton, fill)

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
        found = {key: f"{list(t.shape)} {t.dtype}" for key, t in self._skeleton_state.items()}
        for path, module in self._skeleton.named_modules():
            if path in self.body_modules:
                found[f"the number of hooks on {path}"] = str(sum(map(len, hook_tables(module))))
            for name, value in attributes(module).items():
                place = Attribute(path, name)
                if path in self.body_modules or place in self.body_attributes:
                    found[place.key] = str(freeze(value, self._summarise))[:_MAX_SETTING]
        return found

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

    def _analyse(self, form: Form) -> Analysis:
        model = copy_model(self._skeleton, lambda tensor: tensor)
        in_eval = set(form["eval"])
        for index, module in enumerate(model.modules()):
            module.training = index not in in_eval
        places = {id(tensor): place for place, tensor in reversed(list(tensors_of(model)))}
        named = [name.split(".") for name in (self.cut, self.tail) if name]
        keep = {".".join(parts[:n]) for parts in named for n in range(1, len(parts))}
        arguments = {key: blank_argument(value) for key, value in form["arguments"].items()}
        return Analysis(record(model, arguments, places, keep), model)

    def _title(self) -> str:
        tail = f" with the tail {self.tail!r}" if self.tail else ""
        at = f" at {self.cut!r}" if self.cut else ""
        return f"Cannot cut {type(self._skeleton).__name__}{at}{tail}"

    def _explain(self, reason: str, analyses: list[Analysis]) -> str:
        """Return a refusal that ends with the cuts that would work."""

        def works(cut: str | None, tail: str | None) -> bool:
            try:
                return bool(_divide_all(analyses, cut, tail))
            except CutError:
                return False

        names = analyses[0].call_names()
        late_tails = ((cut, tail) for tail in reversed(names[-8:]) for cut in names)
        options = []
        if cuts := [name for name in names if works(name, self.tail)]:
            options.append(f"Cuts that work{' with this tail' * bool(self.tail)}: {_list(cuts)}.")
        if tails := [name for name in names if works(self.cut, name)]:
            options.append(f"Tails that work with this cut: {_list(tails)}.")
        if not options and self.tail and (cuts := [name for name in names if works(name, None)]):
            options.append(f"Cuts that work without a tail: {_list(cuts)}.")
        if not options and (pair := next((p for p in late_tails if works(*p)), None)):
            options.append(f"This works: cut={pair[0]!r}, tail={pair[1]!r}.")
        if analyses[0].graph.obstacles and not self.example:
            options.append("If only shapes are at stake, pass a sample batch as example=.")
        advice = " ".join(options) or "No cut works: move that code into a submodule."
        return f"{self._title()}: {reason}. {advice}"


def check_model(model: object) -> None:
    """Refuse what is not a model with all its weights."""
    if not isinstance(model, nn.Module):
        raise CutError(f"{model!r} is not a model: pass an instance of nn.Module, such as Net().")
    if any(nn.parameter.is_lazy(weight) for weight in model.parameters()):
        raise CutError("The model has lazy layers: call it once on a batch, then cut it.")


def device_of(value: Any) -> torch.device:
    """Return the device of the first tensor in a nested value."""
    return next((tensor.device for tensor in find(value, Tensor)), torch.device("cpu"))


def _divide_all(analyses: list[Analysis], cut: str | None, tail: str | None) -> list[Division]:
    train, evaluate = (analysis.divide(cut, tail) for analysis in analyses)
    analyses[0].refuse_shared(
        train.body_state | evaluate.body_state, train.client_state | evaluate.client_state
    )
    return [train, evaluate]


def _paths_under(model: nn.Module, divisions: list[Division], parts: list[int]) -> set[str]:
    """Return the paths of the layers and blocks that the parts run, with their submodules."""
    run = {n.target for d in divisions for part in parts for n in d.stages[part] if n.module}
    return {path for top in run for path, _ in model.get_submodule(top).named_modules(prefix=top)}


def _describe(node: Node) -> tuple[Any, ...]:
    constants = replace((node.args, node.kwargs), (Node, Attribute, Tensor), _describe_constant)
    return node, node.name, node.module and node.target, constants, node.no_grad


def _describe_constant(item: Any) -> Any:
    return item.tolist() if isinstance(item, Tensor) else item


def _standard_layout(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.dim() > 1 else tensor


def _list(names: list[str]) -> str:
    if len(names) > _MAX_LISTED:
        depth = min(name.count(".") for name in names)
        shallow = sorted(names, key=lambda name: name.count(".") > depth)[:_MAX_LISTED]
        listed = ", ".join(name for name in names if name in shallow)
        return f"{listed} and {len(names) - _MAX_LISTED} more"
    return ", ".join(names)
