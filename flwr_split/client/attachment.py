"""Turns the user's model into one whose body runs behind a link, and back."""

from typing import Any, NoReturn

from torch import Tensor, nn

from flwr_split.client.following import Follower
from flwr_split.client.guard import Guard
from flwr_split.client.remote import RemoteBody
from flwr_split.client.standins import StandIn
from flwr_split.cut import Program
from flwr_split.cut.forms import name_arguments
from flwr_split.errors import SplitError
from flwr_split.link import Link
from flwr_split.randomness import Stream, holding


class Attachment:
    """Replaces a model's `forward`, and the body's tensors with stand-ins, until `undo`."""

    def __init__(
        self, model: nn.Module, program: Program, link: Link, stream: Stream, own_optimizer: bool
    ) -> None:
        self.model = model
        self._program = program
        self._stream = stream
        self._modules = dict(model.named_modules())
        self._originals = self._install_stand_ins()
        self._guard = Guard(self._modules, program)
        weights = {key: model.get_parameter(key) for key in program.body_weights}
        self.body = RemoteBody(link, weights, self._guard.hide)
        replaced = [tensor for _, _, tensor in self._originals]
        self._follower = Follower(model, self.body, replaced, own_optimizer)
        self._own_forward = vars(model).get("forward")
        # An uncut model that could not be followed is one block, which runs the old forward.
        whole: Any = {"": model.forward} if "" in program.client_modules else {}
        self._runnable = self._modules | whole
        vars(model)["forward"] = self.forward
        self._hooks = [model.register_state_dict_post_hook(_without_stand_ins)]
        if program.body_keys:
            self._hooks.append(model.register_load_state_dict_pre_hook(_refuse_loading))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run head, body and tail."""
        return self._run(name_arguments(args, kwargs))

    def loss_on_server(self, inputs: Tensor, labels: Tensor, loss: str) -> Tensor:
        """Send the labels too and return the loss, for `backward` to be called on as it is."""
        return self._run({"0": inputs}, loss=loss, labels=labels)

    def undo(self) -> None:
        """Give the model its own `forward` and tensors back."""
        self.body.close()
        self._guard.undo()
        for hook in self._hooks:
            hook.remove()
        for table, name, tensor in self._originals:
            table[name] = tensor
        del vars(self.model)["forward"]
        if self._own_forward:
            vars(self.model)["forward"] = self._own_forward

    def _run(self, arguments: dict[str, Any], **loss: Any) -> Any:
        self._guard.check()
        with holding(None):
            modules = self._runnable
            variant = self._program.variant(self._program.form_of(self._modules, arguments))
            if loss and not variant.returns_body_output:
                raise SplitError(
                    "The server can compute the loss only if the body's result is the model's "
                    "output: compute it on the client."
                )
            crossing, kept = variant.run_head(modules, arguments, self._stream)
            results = self.body.call(variant, crossing, **loss) if self._program.cut else []
            return variant.run_tail(modules, results, kept, self._stream)

    def _install_stand_ins(self) -> list[tuple[dict[str, Any], str, Tensor]]:
        originals = []
        stand_ins: dict[int, Tensor] = {}
        places = []
        for key in self._program.body_keys:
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


def _without_stand_ins(_: nn.Module, state: dict[str, Any], *__: object) -> None:
    for key in [key for key, value in state.items() if isinstance(value, StandIn)]:
        del state[key]


def _refuse_loading(*_: object) -> NoReturn:
    raise SplitError(
        "load_state_dict cannot reach the body on the server. attach has loaded this turn's "
        "weights already: remove the call."
    )
