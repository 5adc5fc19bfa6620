"""`flwr-split cuts`."""

import argparse
import re

from flwr_split.errors import ConfigError

ABOUT = "List a model's cuts, with what each costs a client, beside FedAvg."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a built-in name, or package.module:callable")
    add("--input", metavar="3x32x32", help="one sample's shape, or its number of tokens")
    add("--example", metavar="MODULE:CALLABLE", help="returns a batch, in place of --input")
    add("--tail", help="the first submodule of the tail (default: none, if a cut works without)")
    for name, default, meaning in (
        ("--batch-size", 32, "the samples of a step"),
        ("--samples", 1000, "the samples that a client trains on in a round"),
        ("--classes", 10, "the outputs of a built-in model"),
    ):
        add(name, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")


def execute(arguments: argparse.Namespace) -> int:
    """Print the table, and return the exit status."""
    from flwr_split.app.inputs import model_and_batch
    from flwr_split.report.cuts import describe_cuts

    for name in ("batch_size", "samples", "classes"):
        if (count := getattr(arguments, name)) < 1:
            raise ConfigError(f"--{name.replace('_', '-')} {count} is too few: give 1 or more.")
    shape = None
    if arguments.input is not None:
        if not re.fullmatch(r"[1-9]\d*([x,] ?[1-9]\d*)*", arguments.input):
            raise ConfigError(f"--input {arguments.input!r} is not a shape: write it as 3x32x32.")
        shape = list(map(int, re.findall(r"\d+", arguments.input)))
    model, batch = model_and_batch(
        arguments.model, shape, arguments.batch_size, arguments.classes, arguments.example
    )
    print(describe_cuts(model, batch, arguments.tail, arguments.samples))
    return 0
