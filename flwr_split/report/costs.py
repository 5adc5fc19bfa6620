"""A report's sections on what training took: traffic, time and lost clients."""

import itertools
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

from flwr_split.report.blocks import Block, Chart, Fold, Note, Table
from flwr_split.report.charts import DOINGS, KINDS, WAYS, Traffic, draw_timeline, draw_traffic
from flwr_split.report.quantities import shown
from flwr_split.report.results import Results, Run, Variant, slug

_UNCUT = ("centralized", "fedavg")


def traffic(results: Results) -> Iterator[Block]:
    """Yield a round's bytes by way and kind."""
    by_variant = {v.name: _traffic_of(v) for v in results.variants if v.counted}
    found = {kind for own in by_variant.values() for way in own.values() for kind in way}
    if not found:
        yield from [Note("Nothing crosses a network.")] * bool(by_variant)
        return
    kinds = [kind for kind in dict.fromkeys([*KINDS, *sorted(found)]) if kind in found]
    caption = "All clients' traffic in a mean round. The body's results count as activations."
    yield Chart("traffic", caption, draw_traffic(by_variant, kinds))
    rows = [["Variant", *map(str.capitalize, kinds), "All up", "All down"]]
    for name, own in by_variant.items():
        sizes = [sum(way.get(kind, 0) for way in own.values()) for kind in kinds]
        sizes += [sum(way.values()) for way in own.values()]
        rows.append([name, *(shown("bytes", size or None) for size in sizes)])
    yield Table(rows, "Traffic in a mean round")


def timelines(results: Results) -> Iterator[Block]:
    """Yield who computes and who waits in the latest round of each variant's first seed."""
    begun = [(variant.name, variant.counted[0]) for variant in results.variants if variant.counted]
    timed = [(n, run, t) for n, run in begun if (t := run.json("timeline.json")).get("seconds")]
    if not timed:
        yield Note(
            "For a timeline and simulated times, run with a network: -c network=wifi, or lan, 4g, "
            "cell or a TOML file."
        )
        return
    rows = [["Variant", "The round", *(f"Clients {doing}" for doing in DOINGS), "Server computes"]]
    for name, _, timeline in timed:
        shares = [_share(timeline, doing, server=False) for doing in DOINGS]
        seconds = shown("seconds", timeline["seconds"])
        rows.append([name, seconds, *shares, _share(timeline, "compute", server=True)])
    yield Table(rows, "Shares of the latest round, as means over the rows drawn")
    cut = [v.name for v in results.variants if v.settings.get("strategy") not in _UNCUT]
    opened = next((name for name, _, _ in timed if name in cut), timed[0][0])
    for name, run, timeline in timed:
        caption = "Who computes and who waits."
        if left_out := timeline.get("rows_left_out"):
            caption += f" A sample of the rows; {left_out:,} more are left out."
        own = f"-{slug(name)}" * results.is_comparison
        chart = Chart(f"timeline{own}", caption, draw_timeline(timeline))
        yield Fold(f"{name}, seed {run.seed}", [chart], name == opened) if own else chart


def lost_clients(results: Results) -> Iterator[Block]:
    """Yield who missed which rounds, and why."""
    rows = [["Variant", "Seed", "Clients", "Rounds", "In", "Reason"]]
    for variant in results.variants:
        rows += [[variant.name, str(run.seed), *row] for run in variant.runs for row in _lost(run)]
    if len(rows) > 1:
        yield Table([row[0 if results.is_comparison else 2 :] for row in rows], words=6)
    elif results.has("round"):
        yield Note("No client was lost in any round.")


def _traffic_of(variant: Variant) -> Traffic:
    rounds = [row.get("traffic", {}) for run in variant.counted for row in run.rounds]
    means: dict[str, dict[str, float]] = {way: {} for way in WAYS}
    for row, way in itertools.product(rounds, WAYS):
        for kind, size in row.get(way, {}).items():
            means[way][kind] = means[way].get(kind, 0) + size / len(rounds)
    return means


def _share(timeline: dict[str, Any], doing: str, server: bool) -> str:
    rows = [row for row in timeline["rows"] if (row["who"] == "server") == server]
    seconds = [row["totals"].get(doing, 0) for row in rows]
    return f"{fmean(seconds) / timeline['seconds']:.1%}" if seconds else "-"


def _lost(run: Run) -> Iterator[list[str]]:
    """Yield a row for all clients that missed the same rounds for the same reason."""
    rounds: dict[tuple[int, str, str], list[int]] = {}
    for row in run.rounds:
        for lost in row.get("lost", ()):
            rounds.setdefault((lost["client"], lost["in"], lost["reason"]), []).append(row["round"])
    clients: dict[tuple[str, ...], list[int]] = {}
    for (client, kind, reason), missed in rounds.items():
        clients.setdefault((_ranges(missed), kind, reason), []).append(client)
    yield from ([_ranges(who), *what] for what, who in clients.items())


def _ranges(numbers: Iterable[int]) -> str:
    """Return numbers as in "1 to 4, 7"."""
    steps = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = [[str(number) for _, number in pairs] for _, pairs in steps]
    return ", ".join(f"{run[0]} to {run[-1]}" if run[2:] else ", ".join(run) for run in runs)
