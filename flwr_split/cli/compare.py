"""`flwr-split compare`."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr_split.cli.report import add_goal
from flwr_split.cli.run import add_settings, overrides, read_toml
from flwr_split.errors import ConfigError, SplitError

if TYPE_CHECKING:
    from flwr_split.app.config import RunConfig

ABOUT = "Run methods and settings with several seeds, and compare them in tables and plots."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("file", nargs="?", type=Path, metavar="COMPARISON.toml", help="variants, grid and seeds")
    add(
        "--strategies",
        nargs="+",
        default=[],
        metavar="NAME",
        help="a variant for each: a method, package.module:Class, or a run config's TOML file",
    )
    add(
        "--sweep",
        nargs="+",
        action="append",
        default=[],
        metavar=("KEY VALUE", "VALUE"),
        help="a setting and its values, such as `--sweep codec none compact`; may be repeated",
    )
    add("--seeds", nargs="+", type=int, metavar="SEED", help="(default: 0 1 2)")
    add_settings(parser, "dataset=my.npz num-server-rounds=20")
    add("--nodes", type=int, help="the number of clients (default: 4)")
    add_goal(parser)
    add("-o", "--output", type=Path, help="the folder (default: runs/ and the file's name)")
    add("--jobs", type=int, default=1, help="runs at once, each in a process (default: 1)")
    add("--ray", action="store_true", help="go through Flower's Simulation Runtime")
    add("--no-report", action="store_true", help="write the CSV files, but no page or figures")


def execute(arguments: argparse.Namespace) -> int:
    """Compare, and return 1 if any run failed."""
    description, settings = _description(arguments), overrides(arguments.run_config)
    if arguments.nodes is not None:
        settings["nodes"] = arguments.nodes
    for key in (key for key, *_ in arguments.sweep if key in settings):
        raise ConfigError(f"{key} is both swept and set on the command line: remove either.")

    from flwr_split.app.comparing import compare
    from flwr_split.app.jobs import LOG, in_process
    from flwr_split.report.summary import as_text
    from flwr_split.report.writing import PAGE

    results = compare(
        description,
        arguments.output or Path("runs", arguments.file.stem if arguments.file else "comparison"),
        settings,
        jobs=arguments.jobs,
        report=not arguments.no_report,
        launch=_on_ray if arguments.ray else in_process,
    )
    written = results.path / ("summary.csv" if arguments.no_report else PAGE)
    print(f"\n{as_text(results)}\n\nThe results are in {written}", flush=True)
    for variant in results.variants:
        for run in (run for run in variant.runs if run.error):
            where = f"{variant.name}, seed {run.seed}"
            print(f"Failed: {where}: {run.error}\n  See {run.path / LOG}", file=sys.stderr)
    return int(not results.finished)


def _description(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the file's content, with what the flags add and replace."""
    if not (arguments.file or arguments.strategies or arguments.sweep):
        raise ConfigError("There is nothing to compare: give a TOML file, --strategies or --sweep.")
    description = read_toml(arguments.file)
    variants: dict[str, dict[str, Any]] = {}
    grid: dict[str, list[str]] = defaultdict(list)
    for given in arguments.strategies:
        is_file = given.endswith(".toml")
        name = Path(given).stem if is_file else given
        if name in variants:
            raise ConfigError(f"Two variants are named {name!r}: rename or remove one.")
        variants[name] = read_toml(Path(given)) if is_file else {"strategy": given}
    for key, *values in arguments.sweep:
        if not values:
            raise ConfigError(f"--sweep {key} has no values: write `--sweep codec none compact`.")
        grid[key] += values
    for key, added in (("variants", variants), ("grid", grid)):
        if isinstance(table := description.setdefault(key, {}), dict):
            table |= added
    if arguments.metric and arguments.metric != description.get("metric", arguments.metric):
        description.pop("target", None)
    given = {key: getattr(arguments, key) for key in ("seeds", "metric", "target")}
    return description | {key: value for key, value in given.items() if value is not None}


def _on_ray(config: "RunConfig", nodes: int) -> None:
    from flwr_split.cli.ray_run import run_on_ray

    if run_on_ray(config, nodes, None, None):
        raise SplitError("The run failed on Ray, and its log says why.")
