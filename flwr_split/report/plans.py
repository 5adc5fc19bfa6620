"""The tables of `flwr-split plan`."""

import shlex
from collections.abc import Mapping

from flwr_split.network.planner import Choice, Plan, Planner
from flwr_split.report.cuts import aligned, short

_MOST_CLIENTS_LISTED = 40
_CAUTION = (
    "This ranks the time of a round, not accuracy. More groups and stronger codecs shorten a\n"
    "round, but it may then teach the model less. Keep what you trust with --groups, --codec,\n"
    "--cut or --grouping, and measure the time to an accuracy with flwr-split compare."
)


def describe_plans(planner: Planner, given: Mapping[str, object]) -> str:
    """Return the fastest plan and FedAvg, and each setting's ranking with the others kept.

    `given` has the run config keys that the plan assumes, but does not choose.
    """
    best, fedavg, samples = planner.best(), planner.fedavg(), planner.samples

    def row(name: object, plan: Plan) -> tuple[str, ...]:
        times = (_time(plan.seconds), f"{plan.seconds / fedavg.seconds:,.2f}")
        return str(name), *times, short(plan.memory, "B")

    rows = [("", "a round", "x FedAvg", "client memory"), row("FedAvg", fedavg)]
    rows.append(row("the fastest plan", best))
    for setting in Choice._fields:
        if len(plans := planner.ranked(best, setting)) > 1:
            rows += [("",) * 4, (f"by {setting}", "", "", "")]
            rows += [row(f"  {getattr(plan.choice, setting)}", plan) for plan in plans]
    settings = {"strategy": "gsfl", **best.choice._asdict(), **given}
    words = shlex.join(f"{key}={value}" for key, value in settings.items() if value)
    notes = [f"The fastest plan: {words}", *_groups_of(best, len(samples))]
    if fedavg.memory > planner.limit:
        notes.append("FedAvg needs more client memory than is allowed.")
    if planner.cuts.is_invertible(str(best.choice.cut)):
        notes.append("The server could compute the inputs exactly at this cut, which sites refuse.")
    about = (
        f"{len(samples):,} client(s) with {sum(samples):,} samples a round, in batches of "
        f"{'x'.join(map(str, planner.cuts.shape))}.\n"
        "Each ranking changes one setting of the fastest plan."
    )
    return "\n".join([about, "", *aligned(rows), "", *notes, "", _CAUTION])


def _groups_of(plan: Plan, clients: int) -> list[str]:
    groups, shares, _ = plan.arrangement
    if clients > _MOST_CLIENTS_LISTED or len(groups) in (1, clients):
        return []
    return [
        f"  {share:4.0%} of bandwidth and server for client {', '.join(map(str, group))}"
        for group, share in zip(groups, shares, strict=True)
    ]


def _time(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:#.3g} s"
