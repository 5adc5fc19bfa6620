"""Parses the command line. Each command's module imports heavy libraries only when it runs."""

import argparse
import io
import os
import sys
from pathlib import Path

from flwr_split.cli import audit, check, compare, cuts, keygen, plan, predict, report, run
from flwr_split.errors import SplitError

_COMMANDS = {
    "check": check,
    "run": run,
    "compare": compare,
    "report": report,
    "predict": predict,
    "audit": audit,
    "cuts": cuts,
    "plan": plan,
    "keygen": keygen,
}


def main(argv: list[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="flwr-split", description="Split learning for Flower.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.ABOUT, description=module.ABOUT))
    arguments = parser.parse_args(argv)
    sys.path.append(str(Path.cwd()))  # The user's model may be there.
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' text may not fit a console's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = _COMMANDS[arguments.command].execute(arguments)
    except SplitError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # As with `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 130
    return status
