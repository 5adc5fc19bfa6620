"""Multi-site: nine site ratios with shared and private heads, on CT, X-rays and a table."""

import torch
from paper import finals, over_seeds, percent, running

from flwr_split.app.saved import load_saved
from flwr_split.audit import Wiretap
from flwr_split.data import load
from flwr_split.report.canvas import COLOURS, add_legend, new_figure
from flwr_split.report.quantities import METRICS

HEADS = ("shared", "private")
ABNORMAL = 2  # The lowest such grade of a knee.


def by_ratio(results, heads: str) -> dict:
    """Return the variants with one kind of heads, by their ratios."""
    chosen = (variant for variant in results.variants if variant.settings["heads"] == heads)
    return {variant.settings["partition"].removeprefix("ratio:"): variant for variant in chosen}


def cell(results, heads: str, ratio: str) -> str:
    """Return a score over the seeds."""
    scores = finals(by_ratio(results, heads)[ratio], results.metric)
    return percent(scores) if results.metric == "accuracy" else over_seeds(results.metric, scores)


def draw_ratios(experiments: dict, ratios: list[str]):
    """Plot each data set's score for each ratio."""
    figure = new_figure(3)
    panels = figure.subplots(1, len(experiments), sharey=True)
    for axes, (name, results) in zip(panels, experiments.items(), strict=True):
        for heads, colour, shift in zip(HEADS, COLOURS, (-0.15, 0.15), strict=False):
            spreads = [v.final(results.metric) for v in by_ratio(results, heads).values()]
            means, sds = zip(*((mean, sd or 0) for mean, sd in spreads), strict=True)
            places = [place + shift for place in range(len(ratios))]
            axes.errorbar(means, places, None, sds, ".", color=colour, label=f"{heads} heads")
        axes.set(title=name, xlabel=METRICS[results.metric])
        axes.grid(axis="x")
    panels[0].set_yticks(range(len(ratios)), ratios)
    panels[0].invert_yaxis()
    add_legend(figure, *panels[0].get_legend_handles_labels())
    return figure


def draw_feature_maps(run, dataset: str):
    """Show held-out inputs beside the first channels of what a trained head sends."""
    inputs, _ = load(dataset).test.batch(torch.arange(3))
    maps = Wiretap(load_saved(run.path).model, "block1", example=inputs).activations(inputs)[:, :6]
    figure = new_figure(3.2)
    grid = figure.subplots(len(inputs), 1 + maps.shape[1])
    for row, image, channels in zip(grid, inputs, maps, strict=True):
        for axes, plane in zip(row, (image[0], *channels), strict=True):
            axes.imshow(plane, cmap="gray", interpolation="nearest")
            axes.set_axis_off()
    for number, axes in enumerate(grid[0]):
        axes.set_title(f"Channel {number}" if number else "Input", fontsize=9)
    return figure


with running(
    "multi-site",
    __doc__,
    ct="CT slices of two classes",
    knee="knee X-rays with grades from 0 to 4",
    table="a table with the column ldl",
) as paper:
    options = paper.options
    ct = paper.reduced(options.ct, side=32)
    knee = paper.reduced(options.knee, 2000, side=32, relabel=lambda grade: grade >= ABNORMAL)
    experiments = {
        "CT": paper.compare("multi-site-ct", ct, longer=10, model="ct-net"),
        "Knee X-ray": paper.compare("multi-site-knee", knee, longer=10, model="vgg19"),
        "Cholesterol": paper.compare("multi-site-table", options.table, longer=10),
    }
    ratios = list(by_ratio(experiments["CT"], "shared"))
    columns = [(name, heads) for name in experiments for heads in HEADS]
    paper.table(
        "Accuracy (%), and RMSLE for cholesterol",
        ["Ratio", *map(", ".join, columns)],
        [[r, *(cell(experiments[name], heads, r) for name, heads in columns)] for r in ratios],
    )
    paper.save("multi-site", draw_ratios(experiments, ratios))
    run = by_ratio(experiments["Knee X-ray"], "shared")[ratios[0]].runs[0]
    paper.save("feature-maps", draw_feature_maps(run, knee))
