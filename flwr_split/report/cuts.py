"""The table of a model's cuts."""

from typing import Any

from torch import Tensor, nn

from flwr_split.cut import plan_cut
from flwr_split.cut.costs import Cost, Costs
from flwr_split.cut.forms import arguments_of
from flwr_split.errors import CutError
from flwr_split.nested import find

_HEADINGS = ("cut", "parameters", "FLOPs", "memory", "up/step", "down/step", "a round", "x FedAvg")
_TAILS_TRIED = 8


def describe_cuts(model: nn.Module, batch: Any, tail: str | None, samples: int) -> str:
    """Return every cut that works with its costs, for a client with `samples` a round."""
    costs = Costs(model, batch)
    cuts, needs_tail = costs.by_cut(tail), ""
    for last in [] if cuts or tail else costs.names[: -_TAILS_TRIED - 1 : -1]:
        if cuts := costs.by_cut(last):
            tail, needs_tail = last, " No cut works without a tail."
            break
    if not cuts:
        plan_cut(model, costs.names[0] if costs.names else "", tail, batch)  # Gives the reason.
        raise CutError("No cut works.")
    shape = find(arguments_of(batch), Tensor)[0].shape

    def a_round(cost: Cost) -> float:
        return samples / shape[0] * (cost.up + cost.down) + 2 * cost.weights

    def row(name: str, cost: Cost) -> tuple[str, ...]:
        sizes = (short(n, "B") for n in (cost.memory, cost.up, cost.down, a_round(cost)))
        ratio = a_round(cost) / max(1, a_round(costs.unsplit))
        return name, f"{cost.parameters:,}", short(cost.flops, ""), *sizes, f"{ratio:,.2f}"

    rows = [_HEADINGS, row("(FedAvg)", costs.unsplit), *map(row, cuts, cuts.values())]
    fewer = sum(a_round(cost) < a_round(costs.unsplit) for cost in cuts.values())
    return "\n".join(
        [
            f"One client, with batches of {'x'.join(map(str, shape))} and {samples:,} samples a "
            f"round. Tail: {tail or 'none'}.{needs_tail}",
            "",
            *aligned(rows),
            "",
            f"{fewer} of {len(cuts)} cuts move fewer bytes than FedAvg.",
        ]
    )


def aligned(rows: list[tuple[str, ...]]) -> list[str]:
    """Return a table's lines, with names to the left and figures to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    cells = ([name.ljust(first), *map(str.rjust, rest, widths)] for name, *rest in rows)
    return ["  ".join(row).rstrip() for row in cells]


def short(number: float, unit: str) -> str:
    """Return a number with a prefix such as k or M."""
    power = min(4, (len(str(int(number))) - 1) // 3)
    return f"{number / 1000**power:.{min(power, 1)}f} {' kMGT'[power].strip()}{unit}".strip()
