"""A model whose forward pass is recorded as a graph, which is divided at the cut."""

import hashlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flwr_split.cut.division import BODY, HEAD, TAIL, Analysis, Division
from flwr_split.cut.forms import blank_argument, describe_arguments, required_arguments
from flwr_split.cut.graph import Attribute, Node, nodes_in
from flwr_split.cut.inspection import copy_model, device_of, is_layer, tensors_of
from flwr_split.cut.program import BodyCode, Cross, Form, Modules, Program, modes_of
from flwr_split.cut.recorder import record
from flwr_split.cut.refusals import refuse_shared
from flwr_split.cut.stage import Stage, Values, allows_channels_last, resolve
from flwr_split.cut.symbol import META
from flwr_split.errors import CutError
from flwr_split.nested import replace
from flwr_split.randomness import Stream, holding

_MAX_VARIANTS = 256


class Variant(BodyCode):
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
        self.exact = [i for i, node in enumerate(division.up) if node not in analysis.learned]
        self.has_blocks = self.body.has_blocks
        self._inputs = [node for node in head if node.kind == "input"]
        self._kept = {node.index for node in for_client}
        code = repr([division.up, division.down, *map(_describe, body)])
        self.digest = hashlib.sha256(code.encode()).hexdigest()[:16]

    def run_head(
        self,
        modules: Modules,
        arguments: dict[str, Any],
        stream: Stream | None = None,
    ) -> tuple[list[Any], Values]:
        """Return the values that cross to the body, and those kept for the tail."""
        values = {node.index: arguments[node.target] for node in self._inputs}
        self.head.run(modules, values, device_of(arguments), stream)
        crossing = [values[node.index] for node in self.division.up]
        return crossing, {index: value for index, value in values.items() if index in self._kept}

    def run_body(
        self, modules: Modules, crossing: list[Any], stream: Stream | None = None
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
        modules: Modules,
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


class Recording:
    """Records of a model in both modes, for each of some `calls`, as `forms` describes them."""

    def __init__(
        self, model: nn.Module, calls: list[dict[str, Any]], with_shapes: bool = False
    ) -> None:
        self.example = calls[0] if with_shapes else None
        self._model = model
        everything = list(range(len(list(model.modules()))))
        forms = [{"eval": modes, "arguments": call} for call in calls for modes in ([], everything)]
        self.forms = list({repr(form): form for form in forms}.values())
        self._analyses: dict[frozenset[str], list[Analysis]] = {}
        self._latest: list[Analysis] = []

    @property
    def names(self) -> list[str]:
        """The submodule calls that a cut or a tail may name."""
        return (self._latest or self.analyses(None, None))[0].calls.names

    @property
    def obstacles(self) -> bool:
        """Whether some code could not be followed."""
        return any(a.graph.obstacles for a in self._latest or self.analyses(None, None))

    def analyses(self, cut: str | None, tail: str | None) -> list[Analysis]:
        """Return the records in which the `torch.nn` layers around a cut are followed."""
        keep = _layers_around(self._model, cut, tail)
        if keep not in self._analyses:
            self._analyses[keep] = [_analyse(self._model, form, keep) for form in self.forms]
        self._latest = self._analyses[keep]
        return self._latest

    def divide(self, cut: str | None, tail: str | None) -> list[Division]:
        """Divide each record."""
        divisions = [analysis.divide(cut, tail) for analysis in self.analyses(cut, tail)]
        refuse_shared(
            {key for division in divisions for key in division.body_keys}
            & {key for division in divisions for key in division.client_keys}
        )
        return divisions


class RecordedProgram(Program):
    """Has a `Variant` for each mode and form of call that it meets.

    With an `example`, which describes the arguments of one call, forms include shapes. Without
    a `cut` the whole model is head.
    """

    def __init__(
        self,
        model: nn.Module,
        cut: str | None,
        tail: str | None,
        example: dict[str, Any] | None = None,
        recording: Recording | None = None,
    ) -> None:
        super().__init__(model, cut, tail)
        self.example = self.plan["example"] = example
        self._lock = threading.Lock()
        self._keep = _layers_around(model, cut, tail)
        recording = recording or Recording(model, [example or required_arguments(model)])
        try:
            divisions = recording.divide(cut, tail)[:2]
        except CutError as error:
            raise CutError(f"{self._title}: {error}. Build the server's model here too.") from None
        analyses = recording.analyses(cut, tail)[:2]
        variants = list(map(Variant, recording.forms, analyses, divisions))
        self._variants = {repr(variant.form): variant for variant in variants}
        self._body_keys = divisions[0].body_keys | divisions[1].body_keys
        self._share_out(self._body_keys, divisions[0].tail_keys)
        self.side_inputs = divisions[0].side_inputs
        self.digest = str(variants[0].digest)

        def run_in(*parts: int) -> set[str]:
            nodes = (node for d in divisions for part in parts for node in d.stages[part])
            return self._paths_under({node.target for node in nodes if node.module})

        self.body_modules = run_in(BODY)
        self.client_modules = run_in(HEAD, TAIL) - self.body_modules
        self.body_attributes = {a for d in divisions for n in d.stages[BODY] for a in n.attributes}
        self.names_read = analyses[0].graph.names | analyses[1].graph.names
        # What the pass itself has changed is a counter, not a setting.
        read = analyses[0].graph.outside + analyses[1].graph.outside
        self.outside = [(t, name, value) for t, name, value in read if t.get(name) is value]

    def variant_for(self, modules: Modules, arguments: dict[str, Any]) -> Variant:
        """Return the variant for a call, as the model's modes stand."""
        described = describe_arguments(arguments, bool(self.example))
        return self.variant({"eval": modes_of(modules), "arguments": described})

    def variant(self, form: Form) -> Variant:
        """Return the variant for a form, recording it when it is first met."""
        key = repr(form)
        if variant := self._variants.get(key):
            return variant
        with holding(None), self._lock:
            analysis = _analyse(self._skeleton, form, self._keep)
            try:
                division = analysis.divide(self.cut, self.tail)
                refuse_shared(self._body_keys & division.client_keys)
                refuse_shared(division.body_keys - self._body_keys)
            except CutError as error:
                raise CutError(
                    f"{self._title} when it is called with these arguments: {error}. "
                    "Choose another cut or tail, or pass the same arguments as example=."
                ) from None
            if len(self._variants) >= _MAX_VARIANTS:
                del self._variants[next(iter(self._variants))]
            variant = self._variants[key] = Variant(form, analysis, division)
        return variant

    def run(
        self,
        modules: Modules,
        forward: Callable[..., Any],
        arguments: dict[str, Any],
        cross: Cross,
        stream: Stream | None = None,
    ) -> Any:
        """Run head and tail, and return the model's output."""
        variant = self.variant_for(modules, arguments)
        if "" in self.client_modules:  # An uncut model that could not be followed is one block.
            modules = {**modules, "": forward}  # type: ignore[dict-item]
        crossing, kept = variant.run_head(modules, arguments, stream)
        return variant.run_tail(modules, cross(variant, crossing) if self.cut else [], kept, stream)


def _layers_around(model: nn.Module, cut: str | None, tail: str | None) -> frozenset[str]:
    named = [name.split(".") for name in (cut, tail) if name]
    paths = {".".join(parts[:count]) for parts in named for count in range(1, len(parts))}
    return frozenset(path for path, m in model.named_modules() if path in paths and is_layer(m))


def _analyse(original: nn.Module, form: Form, keep: frozenset[str]) -> Analysis:
    model = copy_model(
        original, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device=META)
    )
    in_eval = set(form["eval"])
    for index, module in enumerate(model.modules()):
        module.training = index not in in_eval
    places = {id(tensor): place for place, tensor in reversed(list(tensors_of(model)))}
    arguments = {key: blank_argument(value) for key, value in form["arguments"].items()}
    return Analysis(record(model, arguments, places, keep), model)


def _describe(node: Node) -> tuple[Any, ...]:
    constants = replace((node.args, node.kwargs), (Node, Attribute, Tensor), _describe_constant)
    return node, node.name, node.module and node.target, constants, node.no_grad


def _describe_constant(item: Any) -> Any:
    return item.tolist() if isinstance(item, Tensor) else item


def _standard_layout(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.dim() > 1 else tensor
