"""Parses the command line. Each command's module imports heavy libraries only when it runs."""

import argparse
import sys
from pathlib import Path

from flwr_split.cli import cuts, run
from flwr_split.errors import SplitError

_COMMANDS = {
    "run": run,
    "cuts": cuts,
}


def main(argv: list[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="flwr-split", description="Split learning for Flower.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.ABOUT, description=module.ABOUT))
    arguments = parser.parse_args(argv)
    sys.path.append(str(Path.cwd()))  # The user's model may be there.
    try:
        status: int = _COMMANDS[arguments.command].execute(arguments)
    except SplitError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 130
    return status
