"""Chooses how a model is cut: recorded if its code allows, and otherwise relayed."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from flwr_split.cut import hugging_face
from flwr_split.cut.forms import arguments_of, describe_arguments, required_arguments
from flwr_split.cut.program import Program
from flwr_split.cut.recorded import RecordedProgram, Recording
from flwr_split.cut.refusals import alternatives, title
from flwr_split.cut.relayed import RelayedProgram
from flwr_split.cut.routing import Routing
from flwr_split.errors import CutError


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
    refusals = []
    for survey in surveys(model, example):
        try:
            found = survey.divide(cut, tail)
        except CutError as error:
            refusals.append((survey, error))
        else:
            if isinstance(survey, Routing):
                return RelayedProgram(model, cut, tail, survey.as_plan(found))
            return RecordedProgram(model, cut, tail, survey.example, survey)
    survey, reason = refusals[-1]
    advice = alternatives(survey.divide, survey.names, cut, tail)
    if isinstance(survey, Recording) and survey.obstacles:
        advice += " With a sample batch as example=, such code can be cut too."
    raise CutError(f"{title(model, cut, tail)}: {reason}. {advice.strip() or 'No cut works.'}")


def follow_plan(model: nn.Module, plan: dict[str, Any]) -> Program:
    """Cut another copy of a model as `Program.plan` says."""
    check_model(model)
    return RelayedProgram(model, **plan) if "route" in plan else RecordedProgram(model, **plan)


def surveys(model: nn.Module, example: Any) -> Iterator[Any]:
    """Yield the ways to cut a model, the best first, until one has seen all of its code."""
    example = hugging_face.own_example(model) if example is None else example
    arguments = None if example is None else arguments_of(example)
    # Hugging Face's code branches on the values of masks, so no recording of it would last.
    if arguments is None or not any(map(hugging_face.is_pretrained, model.modules())):
        calls = [required_arguments(model)]
        calls += [describe_arguments(arguments, shapes=False)] if arguments else []
        yield (recording := Recording(model, calls))
        if arguments is None or not recording.obstacles:
            return
        yield (recording := Recording(model, [describe_arguments(arguments, shapes=True)], True))
        if not recording.obstacles:
            return
    yield Routing(model, arguments)


def check_model(model: object) -> None:
    """Refuse what is not a model with all its weights."""
    if not isinstance(model, nn.Module):
        raise CutError(f"{model!r} is not a model: pass an instance of nn.Module, such as Net().")
    if any(nn.parameter.is_lazy(weight) for weight in model.parameters()):
        raise CutError("The model has lazy layers: call it once on a batch, then cut it.")
