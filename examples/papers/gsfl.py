"""GSFL: 30 clients in 6 groups on GTSRB, by rounds and by simulated time in a wireless cell."""

from paper import finals, over_seeds, percent, running

from flwr_split.report.canvas import COLOURS, add_legend, new_figure

BASELINES = ("Split learning", "Split learning, compact")
COSTS = ("bytes", "simulated_seconds")
LOWER_TARGET = 0.9  # FedAvg is slow to reach the comparison's own.


def to_target(variant, cost: str) -> dict[int, float]:
    """Return each seed's cost of reaching the target, or nothing unless all reached it."""
    reached = {run.seed: run.reaching(results.metric, results.target) for run in variant.runs}
    return {seed: row[cost] for seed, row in reached.items()} if all(reached.values()) else {}


def saving(variant, baseline) -> str:
    """Return by how much a variant's delay to the target is less, seed by seed."""
    ours, theirs = (to_target(v, "simulated_seconds") for v in (variant, baseline))
    if not (ours and theirs) or variant is baseline:
        return ""
    return percent(1 - ours[seed] / theirs[seed] for seed in ours.keys() & theirs.keys())


def rounds_to(variant, target: float) -> str:
    """Return the round in which each seed reached an accuracy."""
    cells = []
    for run in variant.runs:
        found = run.reaching(results.metric, target)
        cells.append(str(found["round"]) if found else f"> {len(run.rounds)}")
    return ", ".join(cells)


def tabulate() -> None:
    """Tabulate the rounds to both targets, and then the delays."""
    goal = f"{results.target:.0%}"
    targets = results.target, LOWER_TARGET
    by_round, by_time = [], []
    for variant in results.variants:
        last = len(variant.runs[0].rounds), percent(finals(variant, "accuracy"))
        by_round.append([variant.name, *last, *(rounds_to(variant, each) for each in targets)])
        costs = (over_seeds(key, to_target(variant, key).values()) for key in COSTS)
        by_time.append([variant.name, *costs, *(saving(variant, results[n]) for n in BASELINES)])
    header = ["Method", "Rounds", "Accuracy (%)", f"Round at {goal}", f"At {LOWER_TARGET:.0%}"]
    paper.table("Rounds", header, by_round)
    savings = [f"Less than {name.lower()} (%)" for name in BASELINES]
    paper.table(f"To {goal} accuracy", ["Method", "Traffic", "Delay", *savings], by_time)


def draw():
    """Plot accuracy against rounds and against simulated time."""
    figure = new_figure(3)
    by_round, by_time = figure.subplots(1, 2, sharey=True)
    for variant, colour in zip(results.variants, COLOURS, strict=False):
        for axes, cost in ((by_round, "round"), (by_time, "simulated_seconds")):
            if axes is by_round or variant.settings["strategy"] != "centralized":
                x = [spread.mean for spread in variant.curve(cost)]
                means, sds = zip(
                    *((m, sd or 0) for m, sd in variant.curve("accuracy")), strict=True
                )
                axes.errorbar(x, means, sds, fmt=".-", color=colour, label=variant.name, lw=1.2)
    for axes in (by_round, by_time):
        axes.axhline(results.target, color="#888888", linewidth=1, dashes=(1, 2))
        axes.grid()
    by_round.set(xlabel="Round", ylabel="Accuracy, held out")
    by_round.locator_params(axis="x", integer=True)
    by_time.set(xlabel="Simulated time (s, logarithmic)", xscale="log")
    by_time.xaxis.set_major_formatter("{x:,.12g}")
    by_time.xaxis.set_minor_formatter("")
    add_legend(figure, *by_round.get_legend_handles_labels())
    return figure


with running("gsfl", __doc__, gtsrb="GTSRB, such as gtsrb32.npz") as paper:
    results = paper.compare("gsfl", paper.options.gtsrb, longer=5, model="resnet18")
    tabulate()
    paper.save("gsfl", draw())
