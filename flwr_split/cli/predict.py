"""`flwr-split predict`."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr_split.cli.run import add_settings, overrides
from flwr_split.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor

    from flwr_split.data import Schema

ABOUT = "Apply a trained model to new files, and write its predictions as CSV."
_SETTINGS = ("decimal", "group", "ignore")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "run", type=Path, metavar="RUN", help="a run directory, or a site's .safetensors file"
    )
    parser.add_argument("data", metavar="DATA", help="a table, a folder or a file; needs no labels")
    parser.add_argument("-o", "--output", type=Path, help="a new file (default: standard output)")
    add_settings(parser, "decimal=,")


def execute(arguments: argparse.Namespace) -> int:
    """Predict, and return the exit status."""
    import torch

    from flwr_split.app.config import RunConfig
    from flwr_split.app.saved import load_saved
    from flwr_split.data.reading import Reading
    from flwr_split.data.unlabelled import read_unlabelled
    from flwr_split.hardware import device_for
    from flwr_split.report.spreadsheet import write_rows

    output, settings = arguments.output, overrides(arguments.run_config)
    if fixed := sorted(set(settings).difference(_SETTINGS)):
        raise ConfigError(f"predict takes no {fixed[0]!r}: only {', '.join(_SETTINGS)} can be set.")
    if output and output.exists():
        raise ConfigError(f"{output} exists already: give another --output, or remove that one.")
    model, config, task = load_saved(arguments.run.expanduser().absolute())
    reading: dict[str, Any] = RunConfig.parse(config | settings).reading
    samples, keys, notes = read_unlabelled(arguments.data, task, Reading(**reading))
    model, samples = model.to(device_for(0)), samples.to(device_for(0))
    with torch.no_grad():
        outputs = torch.cat([model(samples.batch(rows)[0]).cpu() for rows in samples.in_order()])
    for note in notes:
        print(note, file=sys.stderr)
    columns = keys | _predictions(outputs, task)
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    if not output:
        write_rows(sys.stdout, rows)
        return 0
    try:
        with output.open("x", encoding="utf-8", errors="backslashreplace", newline="") as file:
            write_rows(file, rows)
    except OSError as error:
        raise ConfigError(f"{output} cannot be written: {error.strerror}.") from None
    return 0


def _predictions(outputs: "Tensor", schema: "Schema") -> dict[str, list[Any]]:
    if schema.regression:
        names = [f"prediction_{n}" for n in range(schema.outputs)]
        names = names if len(names) > 1 else ["prediction"]
        return dict(zip(names, map(list, outputs.float().numpy().T), strict=True))
    names = schema.names or [str(number) for number in range(schema.outputs)]
    chances = outputs[:, : len(names)].float().softmax(1).numpy()
    by_class = {f"p({name})": list(p) for name, p in zip(names, chances.T, strict=True)}
    return {"prediction": [names[best] for best in chances.argmax(1)], **by_class}
