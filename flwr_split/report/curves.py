"""Draws each variant's mean and spread against rounds, bytes or simulated time."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from flwr_split.errors import require
from flwr_split.report.canvas import COLOURS, add_legend, new_figure
from flwr_split.report.quantities import METRICS, OF_CLASSES, unit_of
from flwr_split.report.results import Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARKERS = "osD^vPX<>"
_DASHES = ("-", "--", ":", "-.")
_MOST_MARKERS = 12
_WIDE = 15  # Curves whose ends differ by this factor get a logarithmic axis.
_AXES = {"round": "Round", "bytes": "Traffic so far", "simulated_seconds": "Simulated time"}
_OTHERS = {"train_loss": "Training loss", "epsilon": "Privacy spent (ε)"}


def draw_curves(results: Results, key: str, cost: str) -> "Figure | None":
    """Plot a metric against "round", "bytes" or "simulated_seconds", if any variant has both.

    Centralized training uses no network, so against bytes and time it is a level line.
    """
    lines: list[tuple[Any, ...]] = []
    levels = []
    for variant, style in zip(results.variants, styles(results), strict=True):
        points = zip(variant.curve(cost), variant.curve(key), strict=False)
        values = np.array([(x.mean, y.mean, y.sd or 0) for x, y in points])
        if not len(values):
            continue
        if cost != "round" and variant.curve("bytes")[-1].mean == 0:
            levels.append((variant.name, style, values[-1, 1]))
        else:
            lines.append((variant.name, style, *values.T))
    if not lines:
        return None
    figure = new_figure(3.7)
    axes = figure.subplots()
    ends = [float(x[-1]) for _, _, x, _, _ in lines]
    logarithmic = cost != "round" and max(ends) > _WIDE * min(ends)
    factor, unit = unit_of(cost, min(ends) * _WIDE if logarithmic else max(ends))
    handles, names = [], [line[0] for line in lines]
    for _, style, x, mean, sd in lines:
        x, colour = x / factor, style["color"]
        marked = range(len(x) - 1, -1, -max(1, round(len(x) / _MOST_MARKERS)))
        handles += axes.plot(x, mean, **style, markevery=list(marked), markersize=4, linewidth=1.5)
        low, high = (mean - sd).clip(0), (mean + sd).clip(0, 1 if key in OF_CLASSES else None)
        if len(x) == 1:
            axes.vlines(x, low, high, colour, alpha=0.5)
        else:
            axes.fill_between(x, low, high, color=colour, alpha=0.14, linewidth=0)
    for name, style, score in levels:
        handles.append(axes.axhline(score, color=style["color"], ls=style["linestyle"], lw=1))
        names.append(f"{name}, at its end")
    if key == results.metric and results.target is not None:
        handles.append(axes.axhline(results.target, color="#888888", linewidth=1, dashes=(1, 2)))
        names.append(f"Target: {results.target:g}")
    _label_costs(axes, cost, unit, max(ends), logarithmic)
    axes.set_ylabel(_OTHERS.get(key) or f"{METRICS[key]}, held out")
    means = np.concatenate([line[3] for line in lines])
    if key == "epsilon":
        axes.set_ylim(0, 1.06 * axes.dataLim.y1)
    elif key not in OF_CLASSES and 0 < _WIDE * means.min() < means.max():
        axes.set_yscale("log")
        axes.set_ylabel(f"{axes.get_ylabel()} (logarithmic)")
        axes.set_ylim(means.min() / 1.5, means.max() * 1.5)
        _label_logarithms(axes.yaxis)
    axes.grid()
    if results.is_comparison or len(names) > 1:
        add_legend(figure, handles, names)
    return figure


def _label_costs(axes: "Axes", cost: str, unit: str, end: float, logarithmic: bool) -> None:
    axes.set_xlabel(_AXES[cost] + (f" ({unit}{', logarithmic' * logarithmic})" if unit else ""))
    if logarithmic:
        axes.set_xscale("log")
        _label_logarithms(axes.xaxis)
    elif cost != "round":
        axes.set_xlim(0, axes.dataLim.x1 * 1.04)
    elif end == 1:
        axes.set_xticks([1])
    else:
        axes.locator_params(axis="x", integer=True, steps=[1, 2, 5, 10])


def _label_logarithms(axis: Any) -> None:
    low, high = axis.get_view_interval()
    steps = (1, 2, 5) if high < 300 * low else (1,)
    axis.set_major_locator(require("matplotlib.ticker", "plots").LogLocator(subs=steps))
    axis.set_major_formatter("{x:,.12g}")
    axis.set_minor_formatter("")


def styles(results: Results) -> list[dict[str, Any]]:
    """Give a family one colour and its swept values a dash each, where there are enough."""
    families = [list(g) for _, g in itertools.groupby(results.variants, lambda v: v.family)]
    if 1 < len(families) <= len(COLOURS) and max(map(len, families)) <= len(_DASHES):
        places = [(n, k, n + k) for n, family in enumerate(families) for k in range(len(family))]
    else:
        places = [(n, n // len(COLOURS), n) for n in range(len(results.variants))]
    return [
        {
            "color": COLOURS[colour % len(COLOURS)],
            "linestyle": _DASHES[dash % len(_DASHES)],
            "marker": _MARKERS[marker % len(_MARKERS)],
        }
        for colour, dash, marker in places
    ]
