"""Chooses how a model is cut: recorded if its code allows, and otherwise relayed."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from flwr_split.cut import hugging_face
from flwr_split.cut.forms import arguments_of, describe_arguments, required_arguments
from flwr_split.cut.program import Program
from flwr_split.cut.recorded import RecordedProgram, Recording
from flwr_split.cut.refusals import alternatives, title
from flwr_split.cut.relayed import RelayedProgram
from flwr_split.cut.routing import Routing
from flwr_split.errors import ConfigError, CutError


def plan_cut(model: nn.Module, cut: str | None, tail: str | None, example: Any = None) -> Program:
    """Cut a model, or raise with the reason and the cuts that would work."""
    check_model(model)
    for name in (cut, tail):
        if not isinstance(name, str | None):
            raise CutError(
                f"A cut is a submodule's name, not a {type(name).__name__}: pass text such as "
                '"conv2".'
            )
    if cut is None:
        return RecordedProgram(model, cut, tail)
    survey = Survey(model, example)
    try:
        way, found = survey.divide(cut, tail)
    except CutError as reason:
        advice = survey.advice(cut, tail) or "No cut works."
        raise CutError(f"{title(model, cut, tail)}: {reason}. {advice}") from None
    if isinstance(way, Routing):
        return RelayedProgram(model, cut, tail, way.as_plan(found))
    return RecordedProgram(model, cut, tail, way.example, way)


def follow_plan(model: nn.Module, plan: dict[str, Any]) -> Program:
    """Cut another copy of a model as `Program.plan` says."""
    check_model(model)
    plan = dict(plan)
    frozen = plan.pop("frozen", ())
    program = (RelayedProgram if "route" in plan else RecordedProgram)(model, **plan)
    program.freeze(frozen)
    return program


class Survey:
    """The ways to cut a model, the best first. Each is prepared when it is first needed."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        example = hugging_face.own_example(model) if example is None else example
        given = None if example is None else arguments_of(example)
        calls = [required_arguments(model)]
        ways: list[Callable[[], Recording | Routing]] = [lambda: Recording(model, calls)]
        if given is not None:
            calls.append(describe_arguments(given, shapes=False))
            ways.append(lambda: Recording(model, [describe_arguments(given, shapes=True)], True))
            # Hugging Face's code branches on the values of masks, so no recording would last.
            if any(map(hugging_face.is_pretrained, model.modules())):
                ways.clear()
            ways.append(lambda: Routing(model, given))
        self._ways = list(map(functools.cache, ways))
        self._latest = self._ways[0]()

    def divide(self, cut: str | None, tail: str | None) -> tuple[Recording | Routing, Any]:
        """Return the first way that works and its result, or raise the last one's reason."""
        for way in self._ways:
            self._latest = way()
            try:
                return self._latest, self._latest.divide(cut, tail)
            except CutError:
                if way is self._ways[-1] or not self._latest.obstacles:
                    raise
        raise AssertionError

    def advice(self, cut: str | None, tail: str | None) -> str:
        """Return what would work in place of the choice that has just been refused."""
        way = self._latest
        hint = " With a sample batch as example=, such code can be cut too." * way.obstacles
        return (alternatives(way.divide, way.names, cut, tail) + hint).strip()


def check_overlap(program: Program, paced_otherwise: bool) -> None:
    """Refuse micro-batches and batches in flight where they cannot work."""
    if paced_otherwise or not (program.cut and isinstance(program, RecordedProgram)):
        raise ConfigError(
            "Micro-batches and batches in flight are not for sites in step, a local loss, "
            "differential privacy, or a model that is uncut or relayed: leave both at 1."
        )


def check_model(model: object) -> None:
    """Refuse what is not a model with all its weights."""
    if not isinstance(model, nn.Module):
        raise CutError(f"{model!r} is not a model: pass an instance of nn.Module, such as Net().")
    if any(nn.parameter.is_lazy(weight) for weight in model.parameters()):
        raise CutError("The model has lazy layers: call it once on a batch, then cut it.")
