"""A comparison's numbers: a table to read, and CSV to work with."""

import io
from collections.abc import Iterable
from typing import Any

from flwr_split.report.quantities import COSTS, METRICS, OF_CLASSES, shown
from flwr_split.report.results import Results
from flwr_split.report.spreadsheet import write_rows


def goal(results: Results) -> str:
    """Return the target in words, such as "Accuracy ≥ 0.95"."""
    sign = "≥" if results.metric in OF_CLASSES else "≤"
    return f"{METRICS[results.metric]} {sign} {results.target:g}"


def final_table(results: Results, others: Iterable[str] = ()) -> list[list[str]]:
    """Return headings, and each variant's metric, `others` and costs after its last round."""
    names = {key: METRICS[key] for key in (results.metric, *others, "loss")}
    names |= {"epsilon": "ε", **COSTS}
    keys = [key for key in names if results.has(key)]
    rows = [["Variant", "Finished", *(names[key] for key in keys)]]
    for variant in results.variants:
        finished = f"{sum(run.finished for run in variant.runs)} of {len(variant.runs)}"
        rows.append([variant.name, finished, *(shown(key, variant.final(key)) for key in keys)])
    return rows


def target_table(results: Results) -> list[list[str]]:
    """Return headings, and what each variant needed to reach the target, if there is one."""
    if results.target is None:
        return []
    aim, costs = (results.metric, results.target), list(filter(results.has, COSTS))
    rows = [["Variant", "Reached", *(COSTS[cost] for cost in costs)]]
    for variant in results.variants:
        reached = f"{len(variant.reached(*aim))} of {len(variant.runs)}"
        rows.append([variant.name, reached, *(shown(c, variant.to_target(c, *aim)) for c in costs)])
    return rows


def as_text(results: Results) -> str:
    """Return both tables for a terminal."""
    over = " (mean ± standard deviation over seeds)" * results.is_comparison
    lines = [f"After the last round{over}"]
    lines += _aligned(final_table(results))
    if rows := target_table(results):
        over = " (over the seeds that did)" * results.is_comparison
        lines += ["", f"To reach {goal(results)}{over}", *_aligned(rows)]
    return "\n".join(lines)


def summary_csv(results: Results) -> str:
    """Return a row for each variant, with the settings that vary."""
    records, varied = [], results.varied()
    keys = list(filter(results.has, [*METRICS, "epsilon", *COSTS]))
    for variant in results.variants:
        record = {"variant": variant.name, **{key: variant.settings.get(key) for key in varied}}
        record["seeds"] = len(variant.runs)
        record["finished"] = sum(run.finished for run in variant.runs)
        record["failed"] = sum(run.error is not None for run in variant.runs)
        spreads = {key: variant.final(key) for key in keys}
        if results.target is not None:
            aim = (results.metric, results.target)
            record[f"target_{results.metric}"] = results.target
            record["reached"] = len(variant.reached(*aim))
            spreads |= {f"{c}_to_target": variant.to_target(c, *aim) for c in COSTS if c in keys}
        for key, spread in spreads.items():
            record[f"{key}_mean"], record[f"{key}_sd"] = spread or (None, None)
        records.append(record)
    return _csv(records)


def rounds_csv(results: Results) -> str:
    """Return a row for each round of each run, with the numbers of `metrics.jsonl`."""
    records, varied = [], results.varied()
    for variant in results.variants:
        about = {"variant": variant.name, **{key: variant.settings.get(key) for key in varied}}
        for run in variant.runs:
            for row in run.rounds:
                record = {**about, "seed": run.seed, **row, "lost": len(row.get("lost", ()))}
                for way, kinds in record.pop("traffic", {}).items():
                    record |= {f"{kind}_{way}": size for kind, size in kinds.items()}
                records.append(record)
    return _csv(records)


def _csv(records: list[dict[str, Any]]) -> str:
    keys = list(dict.fromkeys(key for record in records for key in record))
    write_rows(text := io.StringIO(), [keys, *(map(record.get, keys) for record in records)])
    return text.getvalue()


def _aligned(rows: list[list[str]]) -> Iterable[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows)
