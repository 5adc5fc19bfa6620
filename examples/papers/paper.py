"""What the papers' scripts share: their flags, smaller data, comparisons, tables and figures."""

import argparse
import io
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from flwr_split import files
from flwr_split.app.comparing import compare
from flwr_split.app.config import PARTITION_ID
from flwr_split.cli.run import add_settings, overrides
from flwr_split.data import load
from flwr_split.errors import SplitError
from flwr_split.report.canvas import render, styled
from flwr_split.report.quantities import Spread, shown
from flwr_split.report.results import Results


class Paper:
    """A command's options and its folder. `data` has the help for each data path."""

    def __init__(self, name: str, about: str, **data: str) -> None:
        parser = argparse.ArgumentParser(description=about)
        add = parser.add_argument
        for key, meaning in data.items():
            add(key, help=meaning)
        add("--full", action="store_true", help="all data, larger models, more rounds: for a GPU")
        add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="(default: 0 1 2)")
        add("--jobs", type=int, default=2, help="runs at once (default: 2)")
        add("-o", "--output", type=Path, help=f"(default: runs/{name}, or runs/{name}-full)")
        add_settings(parser, "num-server-rounds=2")
        self.options = options = parser.parse_args()
        self.full = options.full
        self.folder = (options.output or Path("runs", name + "-full" * self.full)).expanduser()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._tables: list[str] = []

    def reduced(self, source: str, train=None, test=None, side=None, relabel=None) -> str:
        """Save a data set with fewer samples, a shorter side or other labels, and return its path.

        The samples are the same in every run. `--full` keeps them all, at their size.
        """
        path = self.folder / f"{Path(source).stem}-{'full' if self.full else 'reduced'}.npz"
        if path.exists():
            return str(path)
        data, arrays = load(source), {}
        for name, samples, most in (("train", data.train, train), ("test", data.test, test)):
            rows = np.random.default_rng(0).permutation(len(samples))[: None if self.full else most]
            inputs, labels = samples.batch(torch.from_numpy(rows))
            if side and not self.full:
                inputs = torch.nn.functional.interpolate(inputs, side, mode="area")
            arrays[f"{name}_images"] = inputs.movedim(1, -1).squeeze(-1).mul(255).round().byte()
            arrays[f"{name}_labels"] = (relabel(labels) if relabel else labels).long()[:, None]
        _save(path, arrays)
        return str(path)

    def divided(self, source: str, count: int) -> str:
        """Save a file for each site, with its part of the training samples and all test ones."""
        pattern = str(self.folder / f"{Path(source).stem}-{PARTITION_ID}.npz")
        with np.load(source) as file:
            arrays = dict(file)
        for site in range(count):
            own = {key: rows[site::count] for key, rows in arrays.items() if "train" in key}
            _save(Path(pattern.replace(PARTITION_ID, str(site))), arrays | own)
        return pattern

    def compare(self, name: str, dataset: str, longer: int = 1, into: str = "", **full) -> Results:
        """Run what the comparison in a TOML file lacks, in a folder of its name or `into` another.

        `--full` makes its runs `longer` by a factor, and adds the settings in `full`.
        """
        description = tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text("utf-8"))
        settings = {"dataset": dataset}
        if self.full:
            settings |= {key.replace("_", "-"): value for key, value in full.items()}
            for table in (description["common"], *description.get("variants", {}).values()):
                if "num-server-rounds" in table:
                    table["num-server-rounds"] *= longer
        results = compare(
            description | {"seeds": self.options.seeds},
            self.folder / (into or name),
            settings | overrides(self.options.run_config),
            jobs=self.options.jobs,
            report=False,
        )
        if not results.finished:
            sys.exit(f"A run failed, and its log.txt under {results.path} says why.")
        return results

    def table(self, title: str, header: list[str], rows: list[list]) -> None:
        """Print a table, and add it to tables.md."""
        lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
        lines.insert(1, "|---" * len(header) + "|")
        self._tables.append("\n".join([f"## {title}", "", *lines, ""]))
        print(f"\n{self._tables[-1]}", flush=True)
        files.write(self.folder / "tables.md", "\n".join(self._tables))

    def save(self, name: str, figure) -> None:
        """Write a figure as PNG and PDF."""
        for kind, content in render(figure).items():
            files.write(self.folder / f"{name}.{kind}", content)


def _save(path: Path, arrays: dict) -> None:
    np.savez(content := io.BytesIO(), **arrays)
    files.write(path, content.getvalue())


@contextmanager
def running(name: str, about: str, **data: str) -> Iterator[Paper]:
    """Parse the command line, and end with one line if the data or a setting is refused."""
    paper = Paper(name, about, **data)
    try:
        with styled():
            yield paper
    except SplitError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command continues.")
    print(f"The tables and figures are in {paper.folder}")


def over_seeds(quantity: str, values) -> str:
    """Return the mean and standard deviation of a value for each seed."""
    return shown(quantity, Spread.of(list(values)))


def percent(values) -> str:
    """Return the same for shares, in percent."""
    mean, sd = Spread.of([100 * value for value in values])
    return f"{mean:.1f}" if sd is None else f"{mean:.1f} ± {sd:.1f}"


def finals(variant, key: str) -> list[float]:
    """Return each seed's value after the last round."""
    return [run.rounds[-1][key] for run in variant.runs]
