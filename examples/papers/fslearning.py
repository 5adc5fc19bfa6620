"""FSLearning: three architectures against FedAvg, 1 to 10 sites, and DP against encryption."""

import json
import sys
import tempfile
import time
from statistics import fmean

import torch
from paper import finals, over_seeds, percent, running

from flwr_split import files
from flwr_split.app.auditing import load_subject, measure
from flwr_split.app.config import RunConfig
from flwr_split.app.jobs import Job, attempt
from flwr_split.app.output import stored_run
from flwr_split.app.saved import load_saved
from flwr_split.data import load
from flwr_split.report import scores, scores_with_intervals
from flwr_split.report.canvas import COLOURS, add_legend, name_rows, new_figure
from flwr_split.report.quantities import Spread, shown

ATTACKS = {
    "Attack's AUC": ("membership_loss", "auc", "value"),
    "Attack's F1": ("membership_loss", "f1", "value"),
    "Distance": ("total_variation", "distance", "value"),
    "Distance by chance": ("total_variation", "distance", "chance"),
}


def kept(work, run):
    """Return `work(run)`, which is stored in the run's directory until the run goes on."""
    path = run.path / f"{work.__name__}-{len(run.rounds)}.json"
    if not path.exists():
        files.write(path, json.dumps(work(run)))
    return json.loads(path.read_text())


def models(run) -> list:
    """Return the paths of the run's whole model, or of each site's."""
    return sorted(run.path.glob("sites/site-*.safetensors")) or [run.path / "model.safetensors"]


@torch.no_grad()
def outputs(path):
    """Return a saved model's outputs for all held-out samples."""
    model = load_saved(path).model
    return torch.cat([model(held_out.batch(rows)[0]) for rows in held_out.in_order()])


def site_scores(run) -> list[dict]:
    """Return each of a run's models' scores on all held-out samples."""
    return [scores(outputs(path), held_out.labels) for path in models(run)]


def intervals(run) -> dict:
    """Return the first of them, with bootstrap intervals."""
    return scores_with_intervals(outputs(models(run)[0]), held_out.labels)


def scored(variant, metric: str) -> list[float]:
    """Return each seed's score, as a mean over its models."""
    return [fmean(site[metric] for site in kept(site_scores, run)) for run in variant.runs]


def quality(variant) -> list[str]:
    """Return the accuracy and the AUC."""
    return [percent(scored(variant, "accuracy")), over_seeds("auc", scored(variant, "auc"))]


def cpu_seconds(run) -> float:
    """Return the CPU time of such a run with one round, at all ends, as the lesser of two tries."""
    (settings, about), times = stored_run(str(run.path)), []
    for _ in range(2):
        with tempfile.TemporaryDirectory() as folder:
            config = RunConfig.parse(settings | {"num-server-rounds": 1, "output-dir": folder})
            start = time.process_time()
            if error := attempt(Job("", config, about["nodes"])):
                sys.exit(error)
            times.append(time.process_time() - start)
    return min(times)


def attacked(run) -> dict:
    """Return the membership findings for site 0's model and records."""
    found = {}
    for name, finding in measure(load_subject(run.path, {}, 0, None), 2000, 0, run.seed):
        found[name] = finding.as_dict()["scores"]
        if name == "total_variation":
            break
    return found


def architectures(results) -> None:
    """Tabulate and plot each model's quality, size and traffic."""
    rows, figure = [], new_figure(2.2)
    by_auc, by_upload = figure.subplots(1, 2, sharey=True)
    for place, variant in enumerate(results.variants):
        run = variant.runs[0]
        weights = sum(weight.nbytes for weight in load_saved(models(run)[0]).model.parameters())
        upload = run.rounds[0]["bytes_up"] / variant.settings["nodes"]
        sizes = [shown("bytes", size) for size in (weights, upload)]
        rows.append([variant.name, *quality(variant), *sizes])
        (mean, sd), colour = Spread.of(scored(variant, "auc")), COLOURS[variant.family != "FedAvg"]
        by_auc.errorbar(mean, place, xerr=sd, fmt="o", color=colour)
        by_upload.barh(place, upload / 1e6, color=colour)
    header = ["Method", "Accuracy (%)", "AUC", "Model", "A site's upload in a round"]
    paper.table("Architectures", header, rows)
    name_rows(by_auc, [variant.name.replace(" model=", ", ") for variant in results.variants])
    by_auc.set_xlabel("AUC, held out")
    by_upload.set_xlabel("A site's upload in a round (MB)")
    paper.save("architectures", figure)


def sites(experiments: dict) -> None:
    """Tabulate and plot quality and time against the number of sites."""
    rows, figure = [], new_figure(2.8)
    panels = figure.subplots(1, 2)
    for colour, (name, results) in zip(COLOURS, experiments.items(), strict=False):
        counts = [variant.settings["nodes"] for variant in results.variants]
        aucs = [scored(variant, "auc") for variant in results.variants]
        times = [finals(variant, "simulated_seconds") for variant in results.variants]
        rows += [
            [name, count, *quality(variant), over_seeds("seconds", seconds)]
            for count, variant, seconds in zip(counts, results.variants, times, strict=True)
        ]
        for axes, values in zip(panels, (aucs, times), strict=True):
            means, sds = zip(*((s.mean, s.sd or 0) for s in map(Spread.of, values)), strict=True)
            axes.errorbar(counts, means, sds, marker=".", color=colour, capsize=3, label=name)
    paper.table("Sites", ["Data", "Sites", "Accuracy (%)", "AUC", "Simulated time"], rows)
    for axes, name in zip(panels, ("AUC, held out", "Simulated time (s)"), strict=True):
        axes.set(xlabel="Sites", ylabel=name, xticks=counts)
        axes.grid()
    panels[1].set_ylim(bottom=0)
    add_legend(figure, *panels[0].get_legend_handles_labels())
    paper.save("sites", figure)


def membership(results) -> None:
    """Tabulate each protection's quality, and what membership inference finds."""
    rows = []
    for variant in results.variants:
        runs = [kept(attacked, run) for run in variant.runs]
        attacks = [over_seeds("auc", (r[a][b][c] for r in runs)) for a, b, c in ATTACKS.values()]
        rows.append([variant.name, *quality(variant), *attacks])
    paper.table("Membership", ["Protection", "Accuracy (%)", "AUC", *ATTACKS], rows)


def costs(variants) -> None:
    """Tabulate each protection's time and traffic."""
    rows = []
    for variant in variants:
        run = variant.runs[0]
        seconds = shown("seconds", kept(cpu_seconds, run))
        rows.append([variant.name, seconds, shown("bytes", run.rounds[0]["bytes"])])
    paper.table("Costs of one round", ["Protection", "CPU time", "Traffic"], rows)


def classes(variants) -> None:
    """Tabulate each class's scores for one model of each protection."""
    rows, metrics = [], ("precision", "recall", "f1", "auc")
    for variant in variants:
        found = kept(intervals, variant.runs[0])
        for label in held_out.labels.unique().tolist():
            cells = ("{:.2f} ({:.2f} to {:.2f})".format(*found[f"{m}:{label}"]) for m in metrics)
            rows.append([variant.name, label, *cells])
    header = ["Protection", "Class", "Precision", "Recall", "F1", "AUC"]
    paper.table("Classes: site 0 of the first seed, with 95% bootstrap intervals", header, rows)


with running("fslearning", __doc__, volumes="labelled volumes, such as adrenal3d_32.npz") as paper:
    data = paper.reduced(paper.options.volumes, side=16)
    held_out = load(data).test
    architectures(paper.compare("fslearning-models", data, longer=5))
    full, tenths = {"longer": 5, "model": "resnet3d-tensor"}, paper.divided(data, 10)
    divided = paper.compare("fslearning-sites", data, **full)
    growing = paper.compare("fslearning-sites", tenths, into="fslearning-tenths", **full)
    sites({"The sites divide all data": divided, "Each site brings a tenth": growing})
    protected = paper.compare("fslearning-privacy", data, **full)
    membership(protected)
    fewest = protected.variants[0].settings["nodes"]
    smallest = [variant for variant in protected.variants if variant.settings["nodes"] == fewest]
    costs(smallest)
    classes(smallest)
