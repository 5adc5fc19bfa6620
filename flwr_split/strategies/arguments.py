"""Checks what users pass to a strategy."""

import math
from dataclasses import replace
from typing import Any, cast

from flwr.app import ArrayRecord
from torch import nn

from flwr_split.body import name_factory
from flwr_split.cut import Program, check_overlap, plan_cut
from flwr_split.errors import ConfigError, require
from flwr_split.link import Packer
from flwr_split.link.network import check_addresses
from flwr_split.link.tls import check_certificate
from flwr_split.nn import TRL
from flwr_split.privacy import DPSGD, LocalDP
from flwr_split.privacy.dp_sgd import check_layers
from flwr_split.privacy.encrypted_linear import EncryptedWeights
from flwr_split.privacy.terms import Terms
from flwr_split.selection import Scorer, Selection
from flwr_split.server import Lane, Setup


def check_count(name: str, value: int) -> int:
    """Return a whole number above 0."""
    if type(value) is not int or value < 1:
        raise ConfigError(f"{name}={value!r} is not a count: give 1 or more.")
    return value


def cut_for(model: nn.Module, terms: Terms, example: Any) -> tuple[Program, Terms]:
    """Cut a model. For an encrypted body, all but the core of its last TRL moves to the sites."""
    if terms.labels and (terms.tail or not terms.cut):
        raise ConfigError("With a local loss the body computes its own: give a cut and no tail.")
    if terms.seals_body and not (terms.cut and terms.tail):
        raise ConfigError("An encrypted body needs a U-shape: give a cut and a tail.")
    program = plan_cut(model, terms.cut, terms.tail, example)
    if terms.seals_body and not program.sole_linear():
        layers = (path for path, layer in model.named_modules() if isinstance(layer, TRL))
        if paths := [path for path in layers if f"{path}.core.weight" in program.body_keys]:
            program = plan_cut(model, f"{paths[-1]}.contraction", f"{paths[-1]}.output", example)
    if terms.cut:
        frozen = [key for key, weight in model.named_parameters() if not weight.requires_grad]
        program.freeze(frozen + program.head_weights * (terms.heads == "frozen"))
    return program, replace(
        terms, cut=program.cut, tail=program.tail, side_inputs=program.side_inputs
    )


def check_setup(setup: Setup, model: nn.Module, aggregator: object) -> None:
    """Refuse settings that are wrong, or that do not go together."""
    reach, terms = setup.reach, setup.terms
    Packer(str(setup.codec))  # Refuses a wrong name.
    check_addresses(reach.address, reach.public_address)
    if reach.certificate or reach.key:
        check_certificate(reach.certificate, reach.key, reach.public_address or reach.address)
    if setup.optimizer is not None and not callable(setup.optimizer):
        raise ConfigError(
            "optimizer= takes a function of the body's parameters, such as "
            "functools.partial(torch.optim.SGD, lr=0.1)."
        )
    timeout = setup.turn_timeout
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= math.inf):
        raise ConfigError(f"turn_timeout={timeout!r} is not valid: give seconds, above 0.")
    if setup.micro_batches > 1:
        check_overlap(setup.program, bool(setup.local_loss or terms.in_step or terms.dp))
    if terms.dp is not None:
        _check_dp(setup, model)
    if terms.encrypt is not None:
        _check_encryption(setup, aggregator)


def check_lanes(lanes: list[Lane], terms: Terms) -> None:
    """Refuse lanes that cannot be run, or that encryption does not allow."""
    for order in {lane.order for lane in lanes} - {"turn", "batch", "step"}:
        raise ConfigError(f"A lane has no order {order!r}: use turn, batch or step.")
    if terms.seals_body and (len(lanes) > 1 or any(lane.order != "turn" for lane in lanes)):
        raise ConfigError(
            "An encrypted body takes one lane, turn by turn: use FSLearning, SplitLearning or "
            "SplitFed v2."
        )


def _check_dp(setup: Setup, model: nn.Module) -> None:
    terms = setup.terms
    if not isinstance(terms.dp, DPSGD | LocalDP):
        raise ConfigError("dp= takes a DPSGD or a LocalDP, from flwr_split.privacy.")
    problems: dict[str, Any] = {
        "sample selection, since its choice depends on the data: remove selection": setup.selection,
        "a local loss, whose auxiliary classifier learns without noise: choose another strategy": (
            setup.local_loss
        ),
    }
    if terms.is_local:
        problems |= {
            "a tail or private heads, since nothing may learn at the site: remove them": (
                terms.tail or terms.heads == "private"
            ),
            "an uncut model: choose a strategy that splits": not terms.cut,
            "encryption, since only noise leaves a site: remove encrypt": terms.encrypt,
        }
    else:
        problems["a codec, which rounds each sample by the others: remove it"] = (
            setup.codec != "none"
        )
    _refuse_any("Local DP" if terms.is_local else "DP-SGD", problems)
    if not terms.is_local:
        check_layers(model)


def _check_encryption(setup: Setup, aggregator: object) -> None:
    terms, body = setup.terms, setup.terms.seals_body
    if terms.encrypt not in ("body", "heads", "both"):
        raise ConfigError(f"encrypt={terms.encrypt!r} is not valid: use body, heads or both.")
    problems = {
        "sites in step, whose batches the server joins: choose another strategy": terms.in_step,
        "an aggregator, which reads the weights: remove it": aggregator,
        'private heads, which never leave: use encrypt="body", or heads that are averaged': (
            terms.seals_heads and terms.heads == "private"
        ),
        "a body with more than one nn.Linear to train: put a TRL into it, or cut round one": (
            body and not setup.program.sole_linear()
        ),
        "a codec or optimizer=: remove them": body and (setup.codec != "none" or setup.optimizer),
    }
    _refuse_any(f'encrypt="{terms.encrypt}"', problems)
    require("tenseal", "he")
    if body:
        EncryptedWeights(*setup.program.linear_shape())  # Refuses a layer that is too large.


def _refuse_any(mode: str, problems: dict[str, Any]) -> None:
    if problem := next((text for text, present in problems.items() if present), None):
        raise ConfigError(f"{mode} does not go with {problem}.")


def selection_from(
    rule: str | Scorer | None, budget: float | None, trim: float, train_on: str
) -> Selection | None:
    """Return the selection that any of these arguments asks for."""
    if (rule, budget, trim, train_on) == (None, None, 0, "all"):
        return None
    return Selection(_rule_name(rule), 0.5 if budget is None else budget, trim, train_on)


def check_arrays(arrays: ArrayRecord, program: Program) -> None:
    """Refuse initial arrays that are not the model's."""
    odd = sorted(set(arrays) ^ set(program.keys)) or [
        key
        for key, tensor in program.blank_state.items()
        if tuple(arrays[key].shape) != tensor.shape
        or (tensor.is_floating_point() and not arrays[key].dtype.startswith("float"))
    ]
    if odd:
        raise ConfigError(
            f"initial_arrays and the model disagree on the key {odd[0]!r}: pass "
            "ArrayRecord(model.state_dict())."
        )


def _rule_name(selection: str | Scorer | None) -> str:
    if not callable(selection):
        return selection or "balanced"
    named = name_factory(cast(Any, selection))
    if named is None or named["keywords"]:
        raise ConfigError(
            "Clients cannot import this scorer by name: define it as a function in a module, or "
            "pass it in the ClientApp, as prepare(model, loader, scorer=...)."
        )
    return str(named["name"])
