"""A report's sections on privacy: the budget that was spent, and what audits found."""

from collections.abc import Iterator
from typing import Any

from flwr_split.errors import ConfigError
from flwr_split.report.blocks import Block, Chart, Fold, Note, Picture, Table
from flwr_split.report.curves import draw_curves
from flwr_split.report.quantities import shown
from flwr_split.report.results import Results, Run

MEASURES = {
    "membership_loss": "Membership, by loss",
    "membership_shadow": "Membership, calibrated",
    "total_variation": "Total variation",
    "reconstruction": "Reconstruction",
    "label_recovery": "Label recovery",
}
SCORES = {"auc": "AUC", "tpr": "TPR at 1% FPR", "f1": "F1", "r2": "R2"}
_MODES = {"sgd": "DP-SGD", "local": "Local DP"}


def privacy(results: Results) -> Iterator[Block]:
    """Yield each variant's protection, and the ε that it has spent."""
    if not any(v.settings.get("dp-epsilon") or v.settings.get("encrypt") for v in results.variants):
        yield Note("No differential privacy (dp-epsilon), and no encryption beyond TLS (encrypt).")
        return
    rows = [["Variant", "Differential privacy", "Encrypted", "ε spent", "Budget", "δ"]]
    for variant in results.variants:
        settings, kind, numbers = variant.settings, "none", ["-"] * 3
        if budget := settings.get("dp-epsilon"):
            spent = [row.get("epsilon") or 0 for run in variant.runs for row in run.rounds]
            kind = _MODES[settings.get("dp-mode", "sgd")]
            delta = settings["dp-delta"]
            numbers = [shown("epsilon", max(spent, default=None)), f"{budget:g}", f"{delta:g}"]
        rows.append([variant.name, kind, settings.get("encrypt") or "nothing", *numbers])
    yield Table(rows, words=3)
    if figure := draw_curves(results, "epsilon", "round"):
        yield Note(
            "ε is for one record, at the client and in the run that spent most. Releasing the "
            "results of several runs on the same data spends more."
        )
        yield Chart("epsilon-by-round", "Privacy spent after each round.", figure)


def audits(results: Results, with_records: bool) -> Iterator[Block]:
    """Yield the findings of every run that was audited."""
    runs = [(variant.name, run) for variant in results.variants for run in variant.runs]
    audited = [(name, run, audit) for name, run in runs if (audit := run.json("audit.json"))]
    if not audited:
        yield Note("No audit was made. For one, give flwr-split audit a run's directory.")
        return
    yield Note(
        "An attack is flagged if a score's whole interval lies above chance; precision, recall and "
        "F1 have no say. An attack that fails proves nothing: a stronger one may not."
    )
    for place, (name, run, audit) in enumerate(audited):
        blocks = list(_audit(run, audit, with_records))
        if results.is_comparison:
            blocks = [Fold(f"{name}, seed {run.seed}", blocks, not place)]
        yield from blocks


def _audit(run: Run, audit: dict[str, Any], with_records: bool) -> Iterator[Block]:
    if audit.get("format") != 1:
        raise ConfigError(f"{run.path / 'audit.json'} has another format: update flwr-split.")
    rows = [["Attack", "Verdict", "Score", "Value", "95% interval", "Chance"]]
    for name, finding in audit["measures"].items():
        about = [MEASURES.get(name, name), "FLAGGED" if finding["flagged"] else "not flagged"]
        for key, score in finding["scores"].items():
            numbers = "{value:.3f}|{low:.3f} to {high:.3f}|{chance:.3f}".format_map(score)
            rows.append([*about, SCORES.get(key, key), *numbers.split("|")])
            about = ["", ""]
    known = [key for key in ("site", "cut", "tail") if audit.get(key) is not None]
    caption = ", ".join([f"On {audit['dataset']}", *(f"{key} {audit[key]}" for key in known)])
    flagged = tuple(place for place, row in enumerate(rows) if row[1] == "FLAGGED")
    yield Table(rows, caption, words=3, marked=flagged)
    if audit["notes"]:
        yield Note(" ".join(audit["notes"]))
    # An audit that draws nothing leaves an earlier one's picture in place.
    if "reconstruction" not in audit["measures"] or not (run.path / "audit.png").exists():
        return
    if not with_records:
        yield Note("The audit's picture shows real records, so it is added only by --with-records.")
        return
    try:
        png = (run.path / "audit.png").read_bytes()
    except OSError as error:
        raise ConfigError(
            f"{error.filename} cannot be read ({error.strerror}): remove --with-records."
        ) from None
    yield Picture("Real records, their activations, and what an attacker rebuilds.", png)
