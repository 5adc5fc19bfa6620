"""`flwr-split cuts`."""

import argparse
import re
from typing import Any

from flwr_split.errors import ConfigError

ABOUT = "List a model's cuts, with what each costs a client, beside FedAvg."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_model_arguments(parser)
    parser.add_argument(
        "--tail", help="the first submodule of the tail (default: none, if a cut works without)"
    )
    _add_count(parser, "--samples", 1000, "the samples that a client trains on in a round")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare what `model_and_example` reads."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a built-in name, or package.module:callable")
    add("--input", metavar="3x32x32", help="one sample's shape, or its number of tokens")
    add("--example", metavar="MODULE:CALLABLE", help="returns a batch, in place of --input")
    _add_count(parser, "--batch-size", 32, "the samples of a step")
    _add_count(parser, "--classes", 10, "the outputs of a built-in model")


def execute(arguments: argparse.Namespace) -> int:
    """Print the table, and return the exit status."""
    from flwr_split.report.cuts import describe_cuts

    _check_counts(arguments, "samples")
    print(describe_cuts(*model_and_example(arguments), arguments.tail, arguments.samples))
    return 0


def model_and_example(arguments: argparse.Namespace) -> tuple[Any, Any]:
    """Return the model that the arguments name, and a batch that fits it."""
    from flwr_split.app.inputs import model_and_batch

    _check_counts(arguments, "batch_size", "classes")
    shape = None
    if arguments.input is not None:
        if not re.fullmatch(r"[1-9]\d*([x,] ?[1-9]\d*)*", arguments.input):
            raise ConfigError(f"--input {arguments.input!r} is not a shape: write it as 3x32x32.")
        shape = list(map(int, re.findall(r"\d+", arguments.input)))
    return model_and_batch(
        arguments.model, shape, arguments.batch_size, arguments.classes, arguments.example
    )


def _add_count(parser: argparse.ArgumentParser, name: str, default: int, meaning: str) -> None:
    about = f"{meaning} (default: {default})"
    parser.add_argument(name, type=int, default=default, metavar="N", help=about)


def _check_counts(arguments: argparse.Namespace, *names: str) -> None:
    for name in names:
        if (count := getattr(arguments, name)) < 1:
            raise ConfigError(f"--{name.replace('_', '-')} {count} is too few: give 1 or more.")
