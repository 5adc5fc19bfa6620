"""Answers one client's requests during one turn. docs/design.md lists the requests."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from flwr_split.body.losses import mean_loss
from flwr_split.body.optimizers import OptimizerFactory, mirror
from flwr_split.cut import BodyCode, Program
from flwr_split.cut.frozen import Seal
from flwr_split.cut.inspection import attributes, device_of, freeze
from flwr_split.errors import DIVERGED, SplitError, one_line
from flwr_split.link import Message
from flwr_split.nested import find, replace
from flwr_split.randomness import Stream, holding


class Body:
    """One copy of the body. Without a `device`, it goes to that of the first activations."""

    is_shared = False
    """Whether several clients use it at once, so that none of them may spoil it."""

    def __init__(
        self, program: Program, state: Mapping[str, Tensor], device: torch.device | None = None
    ) -> None:
        self.program = program
        self.device = device
        self._model = program.build_body(state, device or torch.device("cpu"))
        self.modules = dict(self._model.named_modules())
        self.weights = [self._model.get_parameter(name) for name in program.body_weights]
        self._seal = Seal({key: state[key] for key in program.frozen if key in state})
        self._attributes: dict[str, dict[str, Any]] = {}
        self._setting: tuple[list[int], list[int]] | None = None

    def prepare(self, variant: BodyCode, frozen: list[int], activations: Any) -> None:
        """Take on a client's modes and frozen weights."""
        if self.device is None:
            self.device = device = device_of(activations)
            self._model._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))
        if self._setting is None and variant.has_blocks:
            paths = self.program.body_modules
            self._attributes = {path: freeze(attributes(self.modules[path])) for path in paths}
        if self._setting != (variant.form["eval"], frozen):
            self._setting = (variant.form["eval"], frozen)
            in_eval = set(variant.form["eval"])
            for index, module in enumerate(self.modules.values()):
                module.training = index not in in_eval
            for index, weight in enumerate(self.weights):
                weight.requires_grad_(index not in frozen)

    def assigned(self) -> list[list[str]]:
        """Return the attributes that have changed since they were last asked for."""
        changed = []
        for path, before in self._attributes.items():
            now = freeze(attributes(self.modules[path]))
            changed += [[path, name] for name in now if now[name] != before.get(name)]
            self._attributes[path] = now
        return changed

    def statistics(self) -> list[Tensor]:
        """Return the buffers that a forward pass may change."""
        return [buffer for buffer in self._model.buffers() if not buffer.is_meta]

    def guarding(self, tensors: Callable[[], Sequence[Tensor]]) -> AbstractContextManager[None]:
        """In a shared body, undo the block's changes if it fails or leaves them non-finite."""
        return _kept_finite(tensors()) if self.is_shared else nullcontext()

    def state(self) -> dict[str, Tensor]:
        """Return the entries that training changes, in dtypes that NumPy has."""
        state = self._model.state_dict()
        self._seal.check(state)
        trained = {key: state[key] for key in self.program.travelling(self.program.body_keys)}
        return {key: t.float() if t.dtype == torch.bfloat16 else t for key, t in trained.items()}


@contextmanager
def _kept_finite(tensors: Sequence[Tensor]) -> Iterator[None]:
    before = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
        sums = [tensor.detach().sum().float() for tensor in tensors]
        if sums and not torch.stack(sums).isfinite().all():
            pairs = zip(tensors, before, strict=True)
            if any((old.isfinite() > new.isfinite()).any() for new, old in pairs):
                raise SplitError(DIVERGED)
    except Exception:
        for tensor, old in zip(tensors, before, strict=True):
            tensor.data.copy_(old)
        raise


class Session:
    """The body's side of a turn. Gradients and optimizer state belong to the turn.

    `after_step` is called between the client's optimizer step and its next request, which is
    when another client may use the same body.
    """

    def __init__(
        self,
        body: Body,
        seed: int,
        factory: OptimizerFactory | None = None,
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        self.body = body
        self._stream = Stream(seed)
        self._factory = factory
        self._after_step = after_step
        self._variant: BodyCode | None = None
        self._frozen: list[int] = []
        self._assigned: list[list[str]] = []
        self._graphs: dict[int, tuple[list[Tensor], list[Tensor]]] = {}
        self._computed: dict[int, dict[int, Tensor]] = {}
        self._gradients: dict[int, Tensor] = {}
        self._optimizers: dict[int, Optimizer] = {}
        self._failure: str | None = None
        self._held: list[Any] = [self._graphs, self._computed, self._gradients, self._optimizers]
        self._answers: dict[str, Callable[[Message], Message]] = {
            "forward": self._forward,
            "backward": self._backward,
            "norms": self._norms,
            "flush": lambda _: {},
        }
        self._start()

    def answer(self, request: Message) -> Message:
        """Answer a request. After a failed update, the session answers nothing else."""
        try:
            with torch.inference_mode(False):
                self._apply_updates(request.get("updates", []))
                return self._answers[request["op"]](request)
        except Exception as error:
            return {"error": f"The body failed: {one_line(error)}"}

    def close(self) -> None:
        """Free what the turn held."""
        self._stream.finish()
        for held in (*self._held, self._answers):
            held.clear()

    def _start(self) -> None:
        """Finish setting up; for subclasses."""

    def _run(self, variant: BodyCode, activations: list[Any], request: Message) -> list[Any]:
        return variant.run_body(self.body.modules, activations, self._stream)

    def _sources(self, call: Any) -> Sequence[Any]:
        """Return what a backward pass finds the gradients of, beside the activations."""
        return [weight for weight in self.body.weights if weight.requires_grad]

    def _keep(self, call: Any, gradients: Sequence[Tensor | None]) -> Message:
        """Hold the gradients of `_sources`, and return what the reply says of them."""
        trained = (i for i, weight in enumerate(self.body.weights) if weight.requires_grad)
        computed = {i: g for i, g in zip(trained, gradients, strict=True) if g is not None}
        self._computed[call] = computed
        missed = [index for index in range(len(self.body.weights)) if index not in computed]
        return {"missed": missed} if missed else {}

    def _forward(self, request: Message) -> Message:
        if "form" in request:
            self._variant = self.body.program.variant(request["form"])
            if request.get("digest") not in (None, self._variant.digest):
                raise SplitError("the client's model differs from the server's: run the same code")
        variant = self._variant
        if variant is None:
            raise SplitError("the first call of a turn must give its form")
        self.body.prepare(variant, self._frozen, request["activations"])
        activations = replace(request["activations"], Tensor, self._to_device)
        arrived = find(activations, Tensor)
        inputs = [arrived[index].requires_grad_() for index in request.get("tracked", [])]
        call, lower = request.get("call"), request.get("autocast")
        device_type = device_of(activations).type
        with (
            torch.set_grad_enabled(call is not None),
            torch.autocast(device_type, lower, cache_enabled=False) if lower else nullcontext(),
            self.body.guarding(self.body.statistics),
        ):
            results = self._run(variant, activations, request)
            if "loss" in request:
                if not variant.returns_body_output:
                    raise SplitError(
                        "it can compute a loss only if its result is the model's output"
                    )
                labels = self._to_device(request["labels"])
                options = map(request.get, ("balance", "count"))
                results = [mean_loss(request["loss"], results[0], labels, *options)]
        reply: Message = {"activations": results}
        if assigned := [place for place in self.body.assigned() if place not in self._assigned]:
            self._assigned += assigned
            reply["assigned"] = assigned
        tensors = find(results, Tensor)
        tracked = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
        if call is not None and tracked:
            reply["tracked"] = tracked
            self._graphs[call] = (inputs, [tensors[index] for index in tracked])
            if "loss" in request:
                reply |= self._backward({"call": call, "gradients": [torch.ones_like(tensors[0])]})
        return reply

    def _backward(self, request: Message) -> Message:
        call, keep = request["call"], request.get("keep", False)
        if call not in self._graphs:
            raise SplitError("backward ran twice: pass retain_graph=True the first time")
        inputs, outputs = self._graphs[call] if keep else self._graphs.pop(call)
        pairs = [
            (o, g) for o, g in zip(outputs, request["gradients"], strict=True) if g is not None
        ]
        blocks = self._variant and self._variant.has_blocks  # These may recompute dropout.
        with holding(self._stream) if blocks else nullcontext():
            gradients = torch.autograd.grad(
                [output for output, _ in pairs],
                [*inputs, *self._sources(call)],
                [self._to_device(gradient) for _, gradient in pairs],
                retain_graph=keep,
                allow_unused=True,
            )
        count = len(inputs)
        return {"gradients": list(gradients[:count])} | self._keep(call, gradients[count:])

    def _norms(self, request: Message) -> Message:
        gradients = self._gradients.items()
        norms = [torch.linalg.vector_norm(g, request["order"]).double() for _, g in gradients]
        return {"numbers": list(self._gradients), "norms": torch.stack(norms)}

    def _apply_updates(self, updates: list[list[Any]]) -> None:
        if self._failure:
            raise SplitError(self._failure)
        try:
            for update in updates:
                self._apply(update)
        except Exception as error:
            self._failure = one_line(error)
            raise
        if any(update[0] == "step" for update in updates):
            self._after_step()

    def _apply(self, update: list[Any]) -> None:
        gradients = self._gradients
        match update:
            case ["freeze", indices]:
                self._frozen = indices
            case ["release", call]:
                self._graphs.pop(call, None)
                self._computed.pop(call, None)
            case ["accumulate", call]:
                # Never in place: autograd may hand out one tensor as several gradients.
                for index, new in self._computed.pop(call, {}).items():
                    gradients[index] = gradients[index] + new if index in gradients else new
            case ["drop"]:
                gradients.clear()
            case ["drop", indices]:
                self._gradients = {i: g for i, g in gradients.items() if i not in indices}
            case ["mul" | "div" | "clamp" | "zeros_like" as function, operands, indices]:
                for index in gradients.keys() & indices:
                    gradients[index] = getattr(torch, function)(gradients[index], *operands)
            case ["optimizer", number, kind, groups]:
                current = self._optimizers.get(number)
                self._optimizers[number] = mirror(current, kind, groups, self.body.weights)
            case ["step", number]:
                self._step(number)
            case _:
                raise SplitError("the client sent an update of an unknown kind")

    def _step(self, number: int) -> None:
        if not self.body.weights:
            return
        if self._factory and number not in self._optimizers:
            self._optimizers[number] = self._factory(self.body.weights)
        seen = set()
        for index, gradient in self._gradients.items():
            weight = self.body.weights[index]
            # Optimizers may write to a gradient, and fused ones expect its weight's strides.
            if not gradient.is_sparse:
                if gradient.stride() != weight.stride() or gradient.data_ptr() in seen:
                    gradient = self._gradients[index] = torch.empty_like(weight).copy_(gradient)
                seen.add(gradient.data_ptr())
            weight.grad = gradient
        with self.body.guarding(lambda: self.body.weights):
            self._optimizers[number].step()
        for weight in self.body.weights:
            weight.grad = None

    def _to_device(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.body.device)
        return tensor.clone() if tensor.is_inference() else tensor
