"""Draws what has a row for each variant, class or machine."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from flwr_split.report.canvas import COLOURS, add_legend, name_rows, new_figure, rows_height
from flwr_split.report.curves import styles
from flwr_split.report.quantities import METRICS, OF_CLASSES, unit_of
from flwr_split.report.results import Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DOINGS = {"compute": COLOURS[0], "send": COLOURS[4], "receive": COLOURS[2], "wait": "#E4E4E4"}
WAYS = {"up": "Up, to the server", "down": "Down, to the clients"}
KINDS = {
    "activations": COLOURS[0],
    "gradients": COLOURS[4],
    "weights": COLOURS[2],
    "labels": COLOURS[3],
    "control": "#999999",
}

Traffic = Mapping[str, Mapping[str, float]]
"""Bytes by way and kind."""

Scores = Mapping[str, Mapping[str, Any]]
"""For each row, its scores as `evaluation.json` has them."""


def draw_finals(results: Results) -> "Figure":
    """Plot each variant's last score: every seed's, and their mean and spread."""
    names, metric = [variant.name for variant in results.variants], results.metric
    figure = new_figure(0.8 + rows_height(names))
    axes = figure.subplots()
    for row, (variant, style) in enumerate(zip(results.variants, styles(results), strict=True)):
        if spread := variant.final(metric):
            own = [run.rounds[-1][metric] for run in variant.counted if metric in run.rounds[-1]]
            axes.plot(own, [row] * len(own), "|", color="#555555", markersize=11)
            look = {"color": style["color"], "marker": style["marker"]}
            axes.errorbar(spread.mean, row, xerr=spread.sd, **look, markersize=6, linewidth=2)
    axes.set_xlabel(f"{METRICS[metric]} after the last round, held out")
    axes.locator_params(axis="x", nbins=6)
    axes.grid(axis="y")
    name_rows(axes, names)
    return figure


def draw_traffic(traffic: Mapping[str, Traffic], kinds: list[str]) -> "Figure":
    """Stack the kinds of traffic in each variant's round, for each way."""
    panels = {
        title: {name: own[way] for name, own in traffic.items()} for way, title in WAYS.items()
    }
    if len(traffic) == 1:
        panels = {"": {title: next(iter(rows.values())) for title, rows in panels.items()}}
    names = list(next(iter(panels.values())))
    most = max(sum(row.values()) for rows in panels.values() for row in rows.values())
    factor, unit = unit_of("bytes", most)
    figure = new_figure(0.95 + rows_height(names))
    grid = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, rows) in zip(grid, panels.items(), strict=True):
        left, bars = np.zeros(len(names)), []
        for kind in kinds:
            sizes = np.array([row.get(kind, 0) for row in rows.values()]) / factor
            colour = KINDS.get(kind, COLOURS[-1])
            bars.append(axes.barh(range(len(names)), sizes, 0.66, left, color=colour))
            left = left + sizes
        axes.set_title(title, fontsize=10)
        axes.set_xlim(0, 1.04 * most / factor)
        axes.set_xlabel(f"{unit} a round")
        name_rows(axes, names)
    add_legend(figure, bars, kinds)
    return figure


def draw_timeline(timeline: Mapping[str, Any]) -> "Figure":
    """Show what each machine does during a round, with a line between lanes."""
    rows, (factor, unit) = timeline["rows"], unit_of("seconds", timeline["seconds"])
    several = len({row["lane"] for row in rows}) > 1
    names = [
        f"server, lane {row['lane']}" if row["who"] == "server" and several else row["who"]
        for row in rows
    ]
    figure = new_figure(0.7 + len(rows) * (0.26 if len(rows) < 14 else 0.165))
    axes, bars = figure.subplots(), {}
    for place, row in enumerate(rows):
        for doing, colour in DOINGS.items():
            spans = [(a / factor, (b - a) / factor) for a, b, what in row["spans"] if what == doing]
            bars[doing] = axes.broken_barh(
                spans, (place - 0.36, 0.72), facecolor=colour, snap=False
            )
        if place and row["lane"] != rows[place - 1]["lane"]:
            axes.axhline(place - 0.5, color="#777777", linewidth=0.6)
    axes.set_xlim(0, timeline["seconds"] / factor)
    axes.set_xlabel(f"Simulated time in round {timeline['round']} ({unit})")
    name_rows(axes, names)
    axes.grid(False)
    add_legend(figure, list(bars.values()), list(bars))
    return figure


def draw_scores(rows: Scores, keys: list[str]) -> "Figure":
    """Plot each class's or site's scores, with their intervals."""
    figure = new_figure(0.8 + rows_height(list(rows)) * (1 if len(rows) < 14 else 0.8))
    shared = all(key in OF_CLASSES for key in keys)
    grid = figure.subplots(1, len(keys), sharex=shared, sharey=True, squeeze=False)[0]
    for axes, key in zip(grid, keys, strict=True):
        found = {place: row[key] for place, row in enumerate(rows.values()) if key in row}
        ends = [[s.get(end, s["value"]) for s in found.values()] for end in ("low", "high")]
        axes.hlines(list(found), *ends, color=COLOURS[5], linewidth=2)
        axes.plot([s["value"] for s in found.values()], list(found), "o", color=COLOURS[0], ms=4)
        axes.set_title(METRICS[key], fontsize=10)
        axes.locator_params(axis="x", nbins=3, steps=[1, 2, 5, 10])
        axes.tick_params(axis="x", labelsize=9)
        axes.grid(axis="y")
        name_rows(axes, list(rows))
    return figure
