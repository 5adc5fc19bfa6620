"""`flwr-split run`."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from flwr_split import files
from flwr_split.errors import ConfigError

ABOUT = "Train in a simulation, and write the model and its metrics to a run directory."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("config", nargs="?", type=Path, metavar="CONFIG.toml", help="a run config")
    add_settings(parser, "strategy=gsfl groups=2")
    parser.add_argument("--nodes", type=int, help="the number of clients (default: 4)")
    parser.add_argument(
        "--ray",
        action="store_true",
        help="go through `flwr run` and Flower's Simulation Runtime, instead of this process",
    )
    parser.add_argument(
        "--ray-address", metavar="HOST:PORT", help="as --ray, on a Ray cluster that is running"
    )
    parser.add_argument(
        "--workers", type=int, help="clients that run at once (default: one a core)"
    )


def add_settings(parser: argparse.ArgumentParser, example: str) -> None:
    """Declare `-c`."""
    parser.add_argument(
        "-c",
        "--run-config",
        action="append",
        default=[],
        metavar="'KEY=VALUE ...'",
        help=f"settings, such as '{example}', or a TOML file of them; later ones win",
    )


def execute(arguments: argparse.Namespace) -> int:
    """Train, and return the exit status."""
    from flwr_split.app.config import RunConfig

    given, nodes = read_toml(arguments.config) | overrides(arguments.run_config), None
    if str(given.get("resume")).lower() == "true":  # What is not given stays as it was.
        from flwr_split.app.output import stored_run

        stored, about = stored_run(str(given.get("output-dir", "")))
        given, nodes = stored | given, about["nodes"]
    config = RunConfig.parse(given)
    arguments.nodes = nodes or 4 if arguments.nodes is None else arguments.nodes
    for name in ("nodes", "workers"):
        if (count := getattr(arguments, name)) is not None and count < 1:
            raise ConfigError(f"--{name} {count} is too few: give 1 or more.")
    if arguments.ray or arguments.ray_address:
        from flwr_split.cli.ray_run import run_on_ray

        return run_on_ray(config, arguments.nodes, arguments.workers, arguments.ray_address)
    from flwr_split.app import client_app, server_app
    from flwr_split.app.runtime import simulate

    apps = (server_app.app, client_app.app)
    simulate(*apps, arguments.nodes, config.as_dict(), workers=arguments.workers)
    return 0


def read_toml(path: Path | None) -> dict[str, Any]:
    """Return a file's settings, or none."""
    try:
        return files.read_toml(path) if path else {}
    except OSError as error:
        raise ConfigError(
            f"The run config {Path(error.filename).absolute()} cannot be read ({error.strerror}): "
            "give a TOML file, and settings after -c."
        ) from None


def overrides(lines: list[str]) -> dict[str, Any]:
    """Parse `key=value` words. Values stay text, for the config to convert."""
    values: dict[str, Any] = {}
    for line in lines:
        if line.endswith(".toml") and "=" not in line:  # As `flwr run` takes it.
            values |= read_toml(Path(line))
            continue
        try:
            values |= dict(word.split("=", 1) for word in shlex.split(line))
        except ValueError:
            raise ConfigError(
                f"-c {line!r} is not a list of key=value: put no spaces around =, and quotes "
                "around values that have spaces."
            ) from None
    return values
