"""A report's sections on what was learned: the results, the curves and each class's scores."""

from collections.abc import Iterator
from typing import Any

from flwr_split.report.blocks import Block, Chart, Facts, Fold, Note, Table
from flwr_split.report.charts import Scores, draw_finals, draw_scores
from flwr_split.report.curves import draw_curves
from flwr_split.report.quantities import METRICS, shown
from flwr_split.report.results import Results, Run, slug
from flwr_split.report.summary import final_table, goal, target_table

_AGAINST = {
    "round": ("round", "after each round"),
    "bytes": ("bytes", "against all traffic so far, up and down"),
    "simulated_seconds": ("time", "against time on the simulated network"),
}
_HEADLINE = ("accuracy", "auc", "rmsle", "rmse", "mae")
_MOST_DRAWN = 50


def outcome(results: Results) -> Iterator[Block]:
    """Yield how far the runs are, and where they ended."""
    runs = [(variant, run) for variant in results.variants for run in variant.runs]
    failed = [[variant.name, str(run.seed), run.error] for variant, run in runs if run.error]
    rows, (first, run) = final_table(results, _HEADLINE), runs[0]
    if not results.is_comparison:
        if not run.finished:
            planned = first.settings.get("num-server-rounds")
            done = f"This run has done {len(run.rounds)} of its {planned} rounds."
            yield Note(f"{done} {run.error or ''}".strip(), alert=True)
        yield Facts(dict(zip(rows[0][2:], rows[1][2:], strict=True)), large=True)
    else:
        if not results.finished:
            yield Note(
                f"Runs finished: {sum(run.finished for _, run in runs)} of {len(runs)}. Failed: "
                f"{len(failed)}. Means are over a variant's finished runs or, until it has one, "
                "over those under way.",
                alert=True,
            )
        yield Table(rows, "After the last round: mean ± standard deviation over seeds")
    if needed := target_table(results):
        over = ", over the seeds that did" * results.is_comparison
        yield Table(needed, f"To reach {goal(results)}{over}")
    if failed and results.is_comparison:
        yield Table([["Variant", "Seed", "Reason"], *failed], "Runs that failed", words=3)
    if len(results.variants) > 1 and results.has(results.metric):
        caption = "Mean ± standard deviation, with a tick for each seed."
        yield Chart(f"{results.metric}-final", caption, draw_finals(results))


def curves(results: Results) -> Iterator[Block]:
    """Yield the metric against each cost, and the losses against rounds."""
    if not results.is_comparison and len(results.variants[0].runs[0].rounds) < 2:
        yield Note("A curve needs two rounds or more.")
        return
    if any(len(variant.counted) > 1 for variant in results.variants):
        yield Note("Lines are means over seeds, and bands one standard deviation either side.")
    pairs = [(results.metric, cost) for cost in _AGAINST] + [("loss", "round")]
    for key, cost in dict.fromkeys([*pairs, ("train_loss", "round")]):
        if figure := draw_curves(results, key, cost):
            name, words = _AGAINST[cost]
            caption = f"{METRICS.get(key, 'Training loss')} {words}."
            yield Chart(f"{key.replace('_', '-')}-by-{name}", caption, figure)


def details(results: Results) -> Iterator[Block]:
    """Yield the latest scores with their intervals, overall and for each class and site."""
    scored = [variant for variant in results.variants if variant.counted]
    if scored and not any(variant.settings.get("bootstrap") for variant in scored):
        yield Note("For 95% intervals, run with bootstrap=1000.")
    elif scored:
        yield Note("Brackets and bars are 95% bootstrap intervals, made in a run's last round.")
    for variant in scored:
        first, *others = variant.counted
        if not results.is_comparison:
            yield from _scores_of(first, "scores")
            continue
        blocks = list(_scores_of(first, f"scores-{slug(variant.name)}"))
        blocks += [Fold(f"Seed {run.seed}", list(_scores_of(run, None))) for run in others]
        yield Fold(f"{variant.name}, seed {first.seed}", blocks, len(scored) == 1)


def _scores_of(run: Run, chart: str | None) -> Iterator[Block]:
    """Yield a run's tables, and a figure if `chart` names one."""
    if not (evaluation := run.json("evaluation.json")):
        return
    rows = {
        f"{who.capitalize()} ({table['samples']:,} samples)": table
        for who, table in evaluation.items()
    }
    yield _table("Held out", rows)
    if "all" not in evaluation:
        yield from _chart(chart, "site", {who.capitalize(): t for who, t in evaluation.items()})
    for who, table in evaluation.items():
        if classes := table.get("classes"):
            by_class = _table("Class", classes)
            if who != "all":
                yield Fold(f"Classes at {who}", [by_class])
                continue
            drawn = list(_chart(chart, "class", classes))
            yield from drawn
            is_long = drawn and len(classes) > 12
            yield (
                Fold(f"All {len(classes)} classes as a table", [by_class]) if is_long else by_class
            )


def _chart(name: str | None, what: str, rows: Scores) -> Iterator[Chart]:
    caption, keys = f"Scores of each {what}.", [key for key in _keys(rows) if key != "loss"][:4]
    if not (name and keys):
        return
    if len(rows) > _MOST_DRAWN:
        order = sorted(rows, key=lambda row: rows[row].get("f1", {}).get("value", 1))
        caption += f" Of {len(rows):,}, {_MOST_DRAWN} are drawn, the lowest F1 first."
        rows = {row: rows[row] for row in order[:_MOST_DRAWN]}
    yield Chart(name, caption, draw_scores(rows, keys))


def _keys(rows: Scores) -> list[str]:
    return [key for key in METRICS if any(key in row for row in rows.values())]


def _table(heading: str, rows: Scores) -> Table:
    keys = _keys(rows)
    cells = [[name, *(_cell(key, row.get(key)) for key in keys)] for name, row in rows.items()]
    return Table([[heading, *(METRICS[key] for key in keys)], *cells])


def _cell(key: str, score: dict[str, Any] | None) -> str:
    if not score or "low" not in score:
        return shown(key, score["value"] if score else None)
    value, low, high = (shown(key, score[part]) for part in ("value", "low", "high"))
    return f"{value} [{low}, {high}]"
