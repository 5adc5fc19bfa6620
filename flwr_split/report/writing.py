"""Writes the tables and figures of a run or a comparison."""

from pathlib import Path

from flwr_split import files
from flwr_split.errors import make_folder
from flwr_split.report.canvas import render, styled
from flwr_split.report.curves import draw_curves
from flwr_split.report.results import Results
from flwr_split.report.summary import rounds_csv, summary_csv

_AGAINST = {"round": "round", "bytes": "bytes", "simulated_seconds": "time"}


def write_tables(results: Results, folder: Path) -> None:
    """Write `summary.csv` and `rounds.csv`."""
    files.write(folder / "summary.csv", summary_csv(results))
    files.write(folder / "rounds.csv", rounds_csv(results))


def write_report(results: Results) -> Path:
    """Write the tables and the figures, and return the figures' folder."""
    write_tables(results, results.path)
    folder = make_folder(results.path / "figures", "--output")
    with styled():
        for cost, name in _AGAINST.items():
            if figure := draw_curves(results, results.metric, cost):
                for kind in ("png", "pdf"):
                    files.write(folder / f"{results.metric}-by-{name}.{kind}", render(figure, kind))
    return folder
