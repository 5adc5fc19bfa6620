"""`split`: a model's head, body and tail as modules that run in this process."""

from collections.abc import Callable, Iterable
from typing import Any, Self

from torch import nn

from flwr_split.cut.forms import name_arguments
from flwr_split.cut.planning import plan_cut
from flwr_split.cut.program import BodyCode, Program
from flwr_split.cut.recorded import RecordedProgram, Variant
from flwr_split.cut.stage import Values
from flwr_split.errors import CutError


class Crossing(tuple[Any, ...]):
    """The values that travel across a cut, to be passed to the next part as they are."""

    variant: Variant
    kept: Values

    @classmethod
    def of(cls, values: Iterable[Any], variant: Variant, kept: Values) -> Self:
        """Bundle the values with what stays on the client for the tail."""
        crossing = cls(values)
        crossing.variant, crossing.kept = variant, kept
        return crossing


class Part(nn.Module):
    """A head, body or tail. It shares the model's tensors, their names and its mode."""

    def __init__(self, model: nn.Module, keys: Iterable[str], run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = run
        self._set_mode = model.train
        self.training = model.training
        _adopt(self, model, set(keys))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run this part on the model's input, or on the result of the part before."""
        return self._run(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        """Switch the mode of the whole model."""
        self._set_mode(mode)
        return super().train(mode)


class Split:
    """A cut model. Calling it runs all of its parts.

    Attributes
    ----------
    head : Part
        Takes the model's arguments and returns the tuple of values that go to the server.
    body : Part
        Takes that tuple. It returns the model's output or, if there is a tail, the tuple of
        values that go back.
    tail : Part or None
        Takes the body's tuple and returns the model's output.
    side_inputs : list of str
        The masks, positions and lengths that reach the server as they are.
    """

    def __init__(self, model: nn.Module, program: Program) -> None:
        self._program = program
        self._modules = dict(model.named_modules())
        self.side_inputs = program.side_inputs
        self.head = Part(model, program.head_keys, self._head)
        self.body = Part(model, program.body_keys, self._body)
        self.tail = Part(model, program.tail_keys, self._tail) if program.tail else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return what the uncut model returns."""
        arguments = name_arguments(args, kwargs)
        return self._program.run(self._modules, self._modules[""].forward, arguments, self._cross)

    def _cross(self, code: BodyCode, values: list[Any]) -> list[Any]:
        return code.run_body(self._modules, values)

    def _head(self, *args: Any, **kwargs: Any) -> Crossing:
        if not isinstance(self._program, RecordedProgram):
            raise CutError("This model's forward pass runs in one piece: call the Split itself.")
        arguments = name_arguments(args, kwargs)
        variant = self._program.variant_for(self._modules, arguments)
        values, kept = variant.run_head(self._modules, arguments)
        return Crossing.of(values, variant, kept)

    def _body(self, up: Crossing) -> Any:
        down = Crossing.of(up.variant.run_body(self._modules, list(up)), up.variant, up.kept)
        return down if self.tail else self._tail(down)

    def _tail(self, down: Crossing) -> Any:
        return down.variant.run_tail(self._modules, list(down), down.kept)


def split(
    model: nn.Module, cut: str | None, tail: str | None = None, *, example: Any = None
) -> Split:
    """Cut a model into a head, a body and, if `tail` is given, a tail.

    Parameters
    ----------
    model : nn.Module
        An ordinary model. It is not changed, and the parts share its weights.
    cut : str
        The last submodule of the head. Later calls of a reused one are "pool@2", "pool@3".
    tail : str, optional
        The first submodule of the tail.
    example : tensor, tuple of arguments or dict of keywords, optional
        A sample batch, for a model whose Python code depends on shapes or values.

    Raises
    ------
    CutError
        If the cut cannot work. The message gives the reason and the cuts that would.
    """
    return Split(model, plan_cut(model, cut, tail, example))


def _adopt(holder: nn.Module, source: nn.Module, keys: set[str]) -> None:
    """Give `holder` the tensors of `source` that `keys` name, under the same names."""
    for name, weight in source.named_parameters(recurse=False, remove_duplicate=False):
        if name in keys:
            holder.register_parameter(name, weight)
    for name, buffer in source.named_buffers(recurse=False, remove_duplicate=False):
        if name in keys:
            holder.register_buffer(name, buffer)
    for name, child in source._modules.items():
        inside = {key.removeprefix(f"{name}.") for key in keys if key.startswith(f"{name}.")}
        if child is None or not inside:
            continue
        if inside == child.state_dict().keys():
            holder.add_module(name, child)
        else:
            holder.add_module(name, nn.Module())
            _adopt(holder.get_submodule(name), child, inside)
