"""Writes the page, the tables and the figures of a run or a comparison."""

from pathlib import Path

from flwr_split import files
from flwr_split.errors import make_folder
from flwr_split.report.blocks import Chart
from flwr_split.report.canvas import render, styled
from flwr_split.report.page import as_html, sections_of, shows_records
from flwr_split.report.results import Results
from flwr_split.report.summary import rounds_csv, summary_csv

PAGE = "report.html"


def write_tables(results: Results, folder: Path) -> None:
    """Write `summary.csv` and `rounds.csv`."""
    files.write(folder / "summary.csv", _encoded(summary_csv(results)))
    files.write(folder / "rounds.csv", _encoded(rounds_csv(results)))


def write_report(
    results: Results, output: str | Path | None = None, *, with_records: bool = False
) -> Path:
    """Write `report.html`, the tables and the figures, and return the page's path.

    Parameters
    ----------
    results : Results
        What `load` or `compare` returned.
    output : str or Path, optional
        The folder to write to; by default the results' own.
    with_records : bool
        Include audits' pictures, which show real records. Only its owner can read such a page.
    """
    folder = make_folder(output or results.path, "--output")

    def save(chart: Chart) -> bytes:
        rendered = render(chart.figure)
        for kind, content in rendered.items():
            files.write(
                make_folder(folder / "figures", "--output") / f"{chart.name}.{kind}", content
            )
        return rendered["png"]

    write_tables(results, folder)
    with styled():
        sections = sections_of(results, with_records)
        page = as_html(results, sections, save)
    with files.replacing(folder / PAGE) as draft:
        draft.unlink(missing_ok=True)
        draft.touch(0o600 if any(map(shows_records, sections.values())) else 0o666)
        draft.write_bytes(_encoded(page))
    return folder / PAGE


def _encoded(text: str) -> bytes:
    """Encode text that may hold a file name's undecodable bytes."""
    return text.encode(errors="backslashreplace")
