"""`flwr-split report`."""

import argparse
from pathlib import Path

ABOUT = "Write an HTML page, figures and tables for a run or a comparison, finished or not."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("path", type=Path, metavar="PATH", help="the directory of a run or a comparison")
    add_goal(parser)
    add("-o", "--output", type=Path, help="a folder for the report (default: PATH)")
    add("--with-records", action="store_true", help="add audits' pictures of real records")


def add_goal(parser: argparse.ArgumentParser) -> None:
    """Declare `--metric` and `--target`."""
    add = parser.add_argument
    add("--metric", help="accuracy, auc, f1, rmsle, loss, ... (default: fits the data)")
    add("--target", type=float, metavar="SCORE", help="show what it takes to reach this score")


def execute(arguments: argparse.Namespace) -> int:
    """Write the report, and return the exit status."""
    from flwr_split.report import load, write_report
    from flwr_split.report.summary import as_text

    results = load(arguments.path, arguments.metric, arguments.target)
    page = write_report(results, arguments.output, with_records=arguments.with_records)
    print(f"{as_text(results)}\n\nThe report is {page}")
    return 0
