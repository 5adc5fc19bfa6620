"""`flwr-split audit`."""

import argparse
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr_split.cli.run import add_settings, overrides
from flwr_split.errors import ConfigError, make_folder, require

if TYPE_CHECKING:
    from flwr_split.audit import Finding

ABOUT = "Attack a trained model and its cut, to measure what they give away about their data."
FORMAT = 1
_ROW = "{:24}{:15}{:>6}  {:>16}  {:>6}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run directory, or a site's .safetensors file")
    add("--dataset", metavar="DATA", help="the data that was trained on (default: the run's)")
    add("--site", type=int, metavar="N", help="audit this site's model and records")
    add("--nodes", type=int, help="with --site: the number of sites that shared one data set")
    add("--samples", type=int, default=2000, help="the most records on a side (default: 2000)")
    add("--shadows", type=int, default=4, help="shadow models to train, or 0 (default: 4)")
    add("--seed", type=int, default=0, help="for samples, attacks and intervals (default: 0)")
    add("-o", "--output", type=Path, help="a folder for audit.json and audit.png (default: RUN)")
    add_settings(parser, "cut=block1 tail=out")


def execute(arguments: argparse.Namespace) -> int:
    """Audit, and return the exit status, which does not depend on the verdicts."""
    from flwr_split import audit
    from flwr_split.app.auditing import load_subject, measure, notes

    for name, least in (("site", 0), ("nodes", 1), ("samples", 50), ("seed", 0)):
        if (number := getattr(arguments, name)) is not None and number < least:
            raise ConfigError(f"--{name} {number} is too low: give {least} or more.")
    if arguments.shadows < 0 or arguments.shadows == 1:
        raise ConfigError(f"--shadows {arguments.shadows} cannot work: give 2 or more, or 0.")
    run, settings = arguments.run.expanduser().absolute(), overrides(arguments.run_config)
    settings |= {"dataset": arguments.dataset} if arguments.dataset else {}
    subject = load_subject(run, settings, arguments.site, arguments.nodes)
    config, task = subject.config, subject.task
    if subject.shows_cut:
        require("matplotlib", "plots")
    folder = make_folder(arguments.output or (run if run.is_dir() else run.parent), "--output")
    cut = {"cut": config.cut, "tail": config.tail or None} if subject.shows_cut else {}
    where = f", cut after {config.cut}, tail {config.tail or 'none'}" if cut else ""
    findings: dict[str, Finding] = {}
    for name, finding in measure(subject, arguments.samples, arguments.shadows, arguments.seed):
        if not findings:
            whose = "" if subject.site is None else f", site {subject.site}'s records"
            print(f"{config.model}{where}, on {subject.data.records.source}{whose}\n")
            print(_ROW.format("", "", "score", "95% interval", "chance", "verdict"))
        findings[name] = finding
        print("\n".join(_rows(name, finding)), flush=True)
    remarks = ['Always guessing "member" scores F1 0.67.', *notes(subject)]
    report: dict[str, Any] = {
        "format": FORMAT,
        "model": str(subject.path),
        "dataset": subject.data.records.source,
        **{"site": subject.site, **cut, "shadows": arguments.shadows, "seed": arguments.seed},
        "measures": {name: finding.as_dict() for name, finding in findings.items()},
        "notes": remarks,
    }
    if subject.epsilon is not None:
        bound = audit.most_true_positives(subject.epsilon, config.dp_delta)
        report["dp"] = {"epsilon": subject.epsilon, "delta": config.dp_delta, "tpr_bound": bound}
        remarks.insert(
            0,
            f"With epsilon {subject.epsilon:.3g} and delta {config.dp_delta:g}, no attack on one "
            f"record can have a TPR above {bound:.3f} at 1% FPR."
            if round(bound, 3) < 1
            else f"An epsilon of {subject.epsilon:.3g} puts no bound on the TPR at 1% FPR.",
        )
    print("", *remarks, "An attack that fails proves nothing: a stronger one may not.", sep="\n")
    _write(folder / "audit.json", (json.dumps(report, indent=2) + "\n").encode())
    print(f"\nThe scores are in {folder / 'audit.json'}")
    if isinstance(found := findings.get("reconstruction"), audit.Reconstruction):
        audit.draw(found, task.names, task.features).savefig(png := io.BytesIO(), format="png")
        _write(folder / "audit.png", png.getvalue(), mode=0o600)
        print(f"Warning: {folder / 'audit.png'} shows real records. Handle it like the data.")
    return 0


def _rows(measure: str, finding: "Finding") -> Iterator[str]:
    from flwr_split.report.exposure import MEASURES, SCORES

    title = MEASURES[measure]
    for name, score in finding.scores.items():
        value, low, high, chance = score
        verdict = "FLAGGED" if score.beats_chance else "not flagged"
        verdict = "" if name in finding.aside else verdict
        numbers = f"{value:.3f}", f"{low:.3f} to {high:.3f}", f"{chance:.3f}"
        yield _ROW.format(title, SCORES.get(name, name), *numbers, verdict).rstrip()
        title = ""


def _write(path: Path, content: bytes, mode: int = 0o666) -> None:
    try:
        path.unlink(missing_ok=True)  # A file that exists would keep its mode.
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written ({error.strerror}): set --output.") from None
