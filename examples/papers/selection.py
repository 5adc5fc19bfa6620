"""Sample selection: half of CIFAR-10 by each rule, at equal rounds and at equal bytes."""

from paper import finals, over_seeds, percent, running

from flwr_split.report.canvas import COLOURS, add_legend, new_figure

with running("selection", __doc__, cifar="CIFAR-10, in any form that flwr-split reads") as paper:
    data = paper.reduced(paper.options.cifar, train=10_000, test=4_000)
    results = paper.compare("selection", data, longer=8, model="resnet18")

    families = {}
    for variant in results.variants:
        families.setdefault(variant.family, []).append(variant)
    partitions = [variant.settings["partition"] for variant in families["Random"]]
    rows = []
    for family, variants in families.items():
        row = [family, len(variants[0].runs[0].rounds)]
        row.append(over_seeds("bytes", finals(variants[0], "bytes")))
        for variant, random in zip(variants, families["Random"], strict=True):
            ours, theirs = finals(variant, "accuracy"), finals(random, "accuracy")
            gains = [a - b for a, b in zip(ours, theirs, strict=True)]
            row += [percent(ours), "" if variant is random else percent(gains)]
        rows.append(row)
    columns = [name for partition in partitions for name in (partition, "Against random")]
    paper.table("Accuracy (%)", ["Selection", "Rounds", "Traffic", *columns], rows)

    figure = new_figure(3)
    panels = figure.subplots(1, len(partitions), sharey=True, squeeze=False)[0]
    for colour, variants in zip(COLOURS, families.values(), strict=False):
        for axes, variant in zip(panels, variants, strict=True):
            traffic = [spread.mean / 1e9 for spread in variant.curve("bytes")]
            accuracy = [spread.mean for spread in variant.curve("accuracy")]
            axes.plot(traffic, accuracy, color=colour, label=variant.family)
            axes.errorbar(traffic[-1], *variant.final("accuracy"), color=colour, capsize=3)
            axes.set(title=variant.settings["partition"], xlabel="Traffic so far (GB)")
            axes.grid(True)
    panels[0].set_ylabel("Accuracy, held out")
    add_legend(figure, *panels[0].get_legend_handles_labels())
    paper.save("selection", figure)
