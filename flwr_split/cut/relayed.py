"""A model whose forward pass runs on the client as it is written, and relays the body's calls.

This is for code that cannot be recorded, such as that of Hugging Face's models. A call of one
of the body's submodules returns placeholders, until the last call of a trip takes them all to
the server.
"""

import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from flwr_split.cut import hugging_face
from flwr_split.cut.exposure import Exposure
from flwr_split.cut.forms import call_with
from flwr_split.cut.graph import function_name
from flwr_split.cut.inspection import device_of, surroundings
from flwr_split.cut.outlines import Outline, fill, flatten, outline
from flwr_split.cut.program import BodyCode, Cross, Form, Modules, Program, modes_of
from flwr_split.cut.refusals import leak_of
from flwr_split.errors import CutError
from flwr_split.randomness import Stream, holding

_UNLIKE_THE_EXAMPLE = "pass an example= with the same arguments, and turn off layer dropping"


class RelayedProgram(Program):
    """`route` is what `Routing` worked out on the server: keys, and each mode's trips."""

    def __init__(
        self, model: nn.Module, cut: str | None, tail: str | None, route: dict[str, Any]
    ) -> None:
        super().__init__(model, cut, tail)
        self.plan["route"] = route
        self.side_inputs = route["side_inputs"]
        self._route = route
        self._paths = {s["path"] for m in ("train", "eval") for t in route[m] for s in t["steps"]}
        self._cached = [p for p, m in model.named_modules() if hugging_face.has_cache(m)]
        modules = dict(model.named_modules())
        self.body_modules = self._paths_under(self._paths & modules.keys())
        self.client_modules = modules.keys() - self.body_modules
        inner = (path for path, m in modules.items() if path and hugging_face.is_pretrained(m))
        self.entrances = [
            "",
            *(p for p in inner if all(s.startswith(f"{p}.") for s in self._paths)),
        ]
        kinds = [type(modules[path]).__name__ for path in sorted(self.body_modules)]
        self.digest = hashlib.sha256(repr(kinds).encode()).hexdigest()[:16]
        self._share_out(route["body_keys"], route["tail_keys"])

    def variant(self, form: Form) -> BodyCode:
        """Return the trip that a form describes."""
        mode, number = form["trip"]
        return _TripCode(form, self._route[mode][number])

    def run(
        self,
        modules: Modules,
        forward: Callable[..., Any],
        arguments: dict[str, Any],
        cross: Cross,
        stream: Stream | None = None,
    ) -> Any:
        """Return the model's output."""
        mode = "train" if modules[""].training else "eval"
        exposure = Exposure(forward, arguments)
        relay = _Relay(mode, self._route[mode], modes_of(modules), exposure, cross)
        changed = {
            path: hugging_face.without_cache(modules[path].forward) for path in self._cached if path
        }
        for path in self._paths:
            changed[path] = functools.partial(relay.call, path, modules[path].forward)
        if any(modules[path] is getattr(forward, "__self__", None) for path in self._cached):
            forward = hugging_face.without_cache(forward)
        try:
            with _forwards(modules, changed), holding(stream), exposure:
                output = call_with(forward, arguments)
            relay.check_finished()
        except CutError as error:
            raise CutError(
                f"{self._title} when it is called with these arguments: {error}."
            ) from None
        return output


class _TripCode(BodyCode):
    """The server's side of a trip. The client gives the arguments, but not the wiring."""

    has_blocks = True

    def __init__(self, form: Form, trip: dict[str, Any]) -> None:
        self.form = form
        self._trip = trip

    def run_body(
        self, modules: Modules, crossing: list[Any], stream: Stream | None = None
    ) -> list[Any]:
        results: list[list[Any]] = []
        takes: list[list[int]] = []

        def argument(leaf: Any) -> Any:
            match leaf:
                case ["sent", number]:
                    return crossing[number]
                case ["result", step, position]:
                    takes.append([step, position])
                    return results[step][position]
            return leaf

        for step, call in zip(self._trip["steps"], self.form["calls"], strict=True):
            takes.clear()
            args, kwargs = fill(call, argument)
            if takes != step["takes"]:
                raise CutError(f"{step['path']!r} gets other results: {_UNLIKE_THE_EXAMPLE}")
            with holding(stream):
                returned, leaves = flatten(modules[step["path"]](*args, **kwargs))
            if returned != step["returns"]:
                raise CutError(f"{step['path']!r} returns other values: {_UNLIKE_THE_EXAMPLE}")
            results.append(leaves)
        return [results[step][position] for step, position in self._trip["wanted"]]


class _Relay:
    """The client's side of one forward pass."""

    def __init__(
        self,
        mode: str,
        trips: list[dict[str, Any]],
        modes: list[int],
        exposure: Exposure,
        cross: Cross,
    ) -> None:
        self._mode, self._trips, self._modes = mode, trips, modes
        self._exposure = exposure
        self._cross = cross
        self._counts = Counter[str]()
        self._number = 0
        self._device = device_of(None)
        self._surroundings: tuple[Any, ...]
        self._crossing: bool
        self._start_trip()

    def call(self, path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stand for a submodule's `forward`."""
        self._counts[path] += not self._crossing
        if self._crossing or (path, self._counts[path]) not in self._remaining():
            return forward(*args, **kwargs)  # A layer without weights may serve both sides.
        trip, number = self._trips[self._number], len(self._calls)
        step = trip["steps"][number]
        self._surroundings = self._surroundings or surroundings()
        if step["path"] != path or self._surroundings != surroundings():
            self._skipped()
        with torch._C.DisableTorchFunction():
            self._calls.append(outline((args, kwargs), self._argument))
            if number + 1 < len(trip["steps"]):
                return fill(step["returns"], lambda position: self._placeholder(number, position))
            arrived = self._travel(trip)
            absent = _Placeholder.of(self._device, None)
            return fill(step["returns"], lambda position: arrived.get((number, position), absent))

    def check_finished(self) -> None:
        """Raise unless every trip was made."""
        if self._number < len(self._trips):
            self._skipped()

    def _start_trip(self) -> None:
        self._calls: list[Outline] = []
        self._sent: dict[int, Tensor] = {}
        self._placeholders: dict[tuple[int, int], Tensor] = {}
        self._surroundings = ()
        self._crossing = False

    def _remaining(self) -> list[tuple[str, int]]:
        return [(s["path"], s["call"]) for t in self._trips[self._number :] for s in t["steps"]]

    def _skipped(self) -> NoReturn:
        path = self._remaining()[len(self._calls)][0]
        raise CutError(f"it does not call {path!r} as it did before: {_UNLIKE_THE_EXAMPLE}")

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if isinstance(value, _Placeholder):
            if self._placeholders.get(value.place) is not value:
                value.refuse()
            return ["result", *value.place]
        if raw := self._exposure.of(value).raw:
            raise CutError(f"{leak_of(raw)}: leave it out of the call")
        self._sent.setdefault(id(value), value)
        self._device = device_of(list(self._sent.values()))
        return ["sent", list(self._sent).index(id(value))]

    def _placeholder(self, step: int, position: int) -> Tensor:
        return self._placeholders.setdefault(
            (step, position), _Placeholder.of(self._device, (step, position))
        )

    def _travel(self, trip: dict[str, Any]) -> dict[tuple[int, ...], Any]:
        """Make the trip, and turn the placeholders that are wanted into what came back."""
        form = {"eval": self._modes, "trip": [self._mode, self._number], "calls": self._calls}
        self._crossing = True
        code, sent = _TripCode(form, trip), list(self._sent.values())
        code.exact = [i for i, t in enumerate(sent) if not self._exposure.of(t).from_weights]
        results = self._cross(code, sent)
        arrived = dict(zip(map(tuple, trip["wanted"]), results, strict=True))
        self._exposure.admit(results)
        for place, placeholder in self._placeholders.items():
            if place in arrived:
                torch.utils.swap_tensors(placeholder, torch.ops.aten.alias(arrived[place]))
        self._number += 1
        self._start_trip()
        return arrived


class _Placeholder(Tensor):
    """A result that the server has yet to compute, or that stays there."""

    place: Any

    @classmethod
    def of(cls, device: torch.device, place: tuple[int, int] | None) -> "_Placeholder":
        placeholder = Tensor._make_subclass(cls, torch.empty(0, device=device))
        placeholder.place = place
        return placeholder

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function_name(func) != "device":
            cls.refuse()
        return super().__torch_function__(func, types, args, kwargs)

    @staticmethod
    def refuse() -> NoReturn:
        raise CutError(f"a value from inside the body stays on the server: {_UNLIKE_THE_EXAMPLE}")

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a value from inside the body, on the server>"


@contextmanager
def _forwards(modules: Modules, changed: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Give modules other `forward` methods within the block."""
    before = {path: vars(modules[path]).get("forward") for path in changed}
    for path, forward in changed.items():
        vars(modules[path])["forward"] = forward
    try:
        yield
    finally:
        for path, own in before.items():
            del vars(modules[path])["forward"]
            if own:
                vars(modules[path])["forward"] = own
