"""Turns the user's model into one whose body runs behind a link, and back."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from flwr_split.client.account import Account
from flwr_split.client.feed import Batches, Feed, Reader
from flwr_split.client.following import Follower
from flwr_split.client.guard import Guard
from flwr_split.client.overlap import Divider, Flight
from flwr_split.client.remote import RemoteBody
from flwr_split.client.standins import StandIn
from flwr_split.cut import BodyCode, Program, check_overlap
from flwr_split.cut.forms import call_with, name_arguments
from flwr_split.cut.frozen import Seal, thawed
from flwr_split.cut.inspection import device_of
from flwr_split.cut.program import Cross
from flwr_split.errors import SplitError
from flwr_split.link import Link
from flwr_split.messages import Ticket
from flwr_split.nested import find, replace
from flwr_split.privacy.inversion import Inversion
from flwr_split.randomness import Stream, holding
from flwr_split.selection import Selection

stop_signal: ContextVar[threading.Event | None] = ContextVar("stop_signal", default=None)
"""With this, a runtime ends the turns that run in its threads."""


class _AtTheCut(BaseException):
    """Leaves a forward pass when its head has run."""


class _Forward:
    """The `forward` of an attached model."""

    def __init__(self, run: Callable[[dict[str, Any]], Any]) -> None:
        self._run = run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(name_arguments(args, kwargs))


def is_attached(model: nn.Module) -> bool:
    """Whether a turn has the model."""
    return isinstance(vars(model).get("forward"), _Forward)


class Attachment:
    """Replaces a model's `forward`, and the body's tensors with stand-ins, until `undo`."""

    def __init__(
        self,
        model: nn.Module,
        program: Program,
        link: Link,
        stream: Stream,
        ticket: Ticket,
        memory: dict[str, Tensor],
        account: Account | None,
    ) -> None:
        self.model = model
        self.terms, self.account = ticket.terms, account
        self.if_invertible: Callable[[], None] | None = None  # Is called before anything is sent.
        self.on_pass: Callable[[dict[str, Any]], None] = lambda _: None
        self._peeking = False
        self._stop = stop_signal.get()
        self.stream = stream
        self.feed = Feed(self, Selection(**ticket.selection) if ticket.selection else None, memory)
        self.wants_batches = bool(ticket.selection or ticket.local_loss or ticket.order == "step")
        self.program = program
        self._divider = Divider(self, ticket.micro_batches, ticket.codec != "none")
        self._ticket = ticket
        self._still = self._freeze_head() if self.terms.heads == "frozen" else []
        self.modules = dict(model.named_modules())
        self._originals = self._install_stand_ins()
        self._frozen = {key: model.get_parameter(key) for key in program.frozen}
        self._seal = Seal({k: w for k, w in self._frozen.items() if not isinstance(w, StandIn)})
        self._guard = Guard(self.modules, program)
        weights = {key: model.get_parameter(key) for key in program.body_weights}
        self.body = RemoteBody(link, weights, self._guard.hide)
        replaced = [tensor for _, _, tensor in self._originals]
        self._follower = Follower(model, self.body, replaced, ticket.own_optimizer)
        entrances = [self.modules[path] for path in program.entrances]
        self._own_forwards = {module: vars(module).get("forward") for module in entrances}
        self._forward, self._in_a_pass = model.forward, False
        for module in entrances:
            # Libraries read the signature to know what they may pass.
            enter = _Forward(functools.partial(self._enter, module.forward))
            vars(module)["forward"] = functools.update_wrapper(enter, module.forward, updated=())
        absent = set(program.frozen_among(program.keys))
        self._hooks = [model.register_state_dict_post_hook(functools.partial(_without, absent))]
        if program.body_keys:
            self._hooks.append(model.register_load_state_dict_pre_hook(_refuse_loading))
        try:
            self._start()
        except SplitError:
            self.undo()
            raise

    @property
    def device(self) -> torch.device:
        """Where the head is."""
        return device_of([self.model.get_parameter(key) for key in self.program.head_weights[:1]])

    def batches(self, count: int, read: Reader, size: int, **options: Any) -> Batches:
        """Return the batches to train on, given what reads the samples with certain indices."""
        return Batches(self, count, read, size, **options)

    def expected(self, samples: float) -> tuple[float, dict[str, float]]:
        """Return the sample count that the turn reports, and factors for its traffic by kind."""
        return samples, {}

    def settle(self) -> None:
        """Bring the privacy ledger up to date, when the turn has ended."""

    def loss_on_server(self, inputs: Tensor, **loss: Any) -> Tensor:
        """Send the labels too and return the loss, for `backward` to be called on as it is."""
        return self._run({"0": inputs}, **loss)

    def launch(self, arguments: dict[str, Any], **loss: Any) -> Flight:
        """Run the head and send its activations, without waiting."""
        paced = self._ticket.order == "step" or self._ticket.local_loss or self.terms.dp
        check_overlap(self.program, bool(paced))
        self._check_inputs(arguments)
        self._prepare()
        return self._divider.launch(arguments, **loss)

    def peek(self, inputs: Any) -> list[Any]:
        """Return the head's activations in eval mode, which changes no statistics."""
        arguments = {"0": replace(inputs, Tensor, lambda tensor: tensor.to(self.device))}
        return self._peek(arguments)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the model into eval mode, without gradients, within the block."""
        modes = {module: module.training for module in self.modules.values()}
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def samples_in_step(self, count: int) -> int | None:
        """Return the samples of all the sites that this one trains in step with, if any."""
        return None

    def check_frozen(self) -> None:
        """Raise if the loop has trained or changed a weight that the server takes for frozen."""
        self._check_unthawed()
        self._seal.check({key: self.model.get_parameter(key) for key in self._frozen})

    def undo(self) -> None:
        """Give the model its own `forward` and tensors back."""
        self.body.close()
        self._guard.undo()
        for hook in self._hooks:
            hook.remove()
        for table, name, tensor in self._originals:
            table[name] = tensor
        for module, forward in self._own_forwards.items():
            del vars(module)["forward"]
            if forward:
                vars(module)["forward"] = forward

    def _start(self) -> None:
        """Finish setting up; for subclasses."""

    def _is_training(self) -> bool:
        return self.model.training and torch.is_grad_enabled()

    def _enter(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Start a pass at the model or, as PEFT's `generate` does, at the one that it wraps."""
        if self._in_a_pass:
            return call_with(forward, arguments)
        outermost, self._forward = self._forward, forward
        try:
            return self._run(arguments)
        finally:
            self._forward = outermost

    def _run(self, arguments: dict[str, Any], **extra: Any) -> Any:
        """Run head, body and tail. `extra` goes to the server with the activations."""
        if self._ticket.micro_batches > 1:
            return self.launch(arguments, **extra).land()
        self._check_inputs(arguments)
        return self._through(arguments, functools.partial(self.body.call, **extra))

    def _check_inputs(self, arguments: dict[str, Any]) -> None:
        if self.feed.selection and self._is_training():
            self.feed.check_inputs(arguments)
        if self.if_invertible and (inputs := find(arguments, Tensor)):
            with Inversion(inputs[0]) as inversion:
                crossing = self._peek(arguments)
            if inversion.gives_away(crossing):
                self.if_invertible()
            self.if_invertible = None

    def _peek(self, arguments: dict[str, Any]) -> list[Any]:
        self._peeking = True
        try:
            with self.evaluating(), holding(None):
                return self._head(arguments)[1]
        finally:
            self._peeking = False

    def _head(self, arguments: dict[str, Any]) -> tuple[BodyCode, list[Any]]:
        """Run the head alone, and return what would cross."""

        def stop(code: BodyCode, crossing: list[Any]) -> NoReturn:
            raise _AtTheCut(code, crossing)

        try:
            self._through(arguments, stop)
        except _AtTheCut as reached:
            return reached.args
        raise SplitError("The model has no cut.")

    def _prepare(self) -> None:
        if self._stop and self._stop.is_set():
            raise SplitError("The run was stopped.")
        self._guard.check()
        if self._is_training():
            self._check_unthawed()
        for module in self._still:
            module.training = False

    def _through(self, arguments: dict[str, Any], cross: Cross) -> Any:
        self._prepare()
        if not self._peeking:
            self.on_pass(arguments)
        self._in_a_pass = True
        try:
            with holding(None):
                return self.program.run(self.modules, self._forward, arguments, cross, self.stream)
        finally:
            self._in_a_pass = False

    def _check_unthawed(self) -> None:
        if key := next((key for key, weight in self._frozen.items() if weight.requires_grad), None):
            raise thawed(key, "requires a gradient")

    def _freeze_head(self) -> list[nn.Module]:
        """Stop the head's weights from training; return the layers whose statistics would."""
        for key in self.program.head_weights:
            self.model.get_parameter(key).requires_grad_(False)
        owners = {key.rpartition(".")[0] for key in self.program.head_keys}
        modules = map(self.model.get_submodule, owners)
        return [module for module in modules if getattr(module, "track_running_stats", False)]

    def _install_stand_ins(self) -> list[tuple[dict[str, Any], str, Tensor]]:
        originals = []
        stand_ins: dict[int, Tensor] = {}
        places = []
        for key in self.program.body_keys:
            path, _, name = key.rpartition(".")
            owner = self.model.get_submodule(path)
            table: dict[str, Any] = (
                owner._parameters if name in owner._parameters else owner._buffers
            )
            places.append((key, table, name, table[name]))
            if table[name]._backward_hooks or table[name]._post_accumulate_grad_hooks:
                StandIn(table[name], key=key).refuse("a hook")
        for key, table, name, tensor in places:
            if id(tensor) not in stand_ins:
                stand_in: Tensor = StandIn(tensor, key=key)
                if isinstance(tensor, nn.Parameter):
                    stand_in = nn.Parameter(stand_in, tensor.requires_grad)
                stand_ins[id(tensor)] = stand_in
            originals.append((table, name, tensor))
            table[name] = stand_ins[id(tensor)]
        return originals


def _without(
    frozen: set[str], _: nn.Module, state: dict[str, Any], prefix: str, *__: object
) -> None:
    for key in list(state):
        if isinstance(state[key], StandIn) or key.removeprefix(prefix) in frozen:
            del state[key]


def _refuse_loading(*_: object) -> NoReturn:
    raise SplitError(
        "load_state_dict cannot reach the body on the server. attach has loaded this turn's "
        "weights already: remove the call."
    )
