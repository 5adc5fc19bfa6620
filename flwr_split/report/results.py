"""Reads the directory of a run or of a comparison, finished or not."""

import hashlib
import json
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr_split.errors import ConfigError, one_line
from flwr_split.report.quantities import METRICS, OF_CLASSES, Spread, check_goal

FORMAT = 1
COMPARISON, OUTCOME = "comparison.json", "outcome.json"

Round = dict[str, Any]
"""A line of `metrics.jsonl`, and `bytes`: all traffic, both ways, up to the end of the round."""


@dataclass(frozen=True)
class Run:
    """One seed of a variant. `error` says why it failed, if it did."""

    path: Path
    seed: int
    rounds: list[Round]
    finished: bool
    error: str | None = None

    def json(self, name: str) -> dict[str, Any]:
        """Return one of the run's JSON files, which is empty if the run has none."""
        return read_json(self.path / name)

    def reaching(self, metric: str, target: float) -> Round | None:
        """Return the first round whose score is as good as the target."""
        sign = 1 if metric in OF_CLASSES else -1
        scored = (row for row in self.rounds if metric in row)
        return next((row for row in scored if sign * row[metric] >= sign * target), None)


@dataclass(frozen=True)
class Variant:
    """One choice of settings and its runs. `family` is its name without the swept values."""

    name: str
    family: str
    settings: dict[str, Any]
    runs: list[Run]

    @property
    def counted(self) -> list[Run]:
        """The runs that means are taken of: the finished ones or, until there is one, the begun."""
        begun = [run for run in self.runs if run.rounds]
        return [run for run in begun if run.finished] or [run for run in begun if not run.error]

    def curve(self, key: str) -> list[Spread]:
        """Return a key's spread in each round, as far as all counted runs have it."""
        spreads = []
        for rows in zip(*(run.rounds for run in self.counted), strict=False):
            if any(row.get(key) is None for row in rows):
                break
            spreads.append(Spread.of([row[key] for row in rows]))
        return [spread for spread in spreads if spread]

    def final(self, key: str) -> Spread | None:
        """Return a key's spread in the runs' last rounds."""
        return _spread([run.rounds[-1] for run in self.counted], key)

    def reached(self, metric: str, target: float) -> list[Round]:
        """Return the round in which each run reached the target, of those that did."""
        return [row for run in self.counted if (row := run.reaching(metric, target))]

    def to_target(self, cost: str, metric: str, target: float) -> Spread | None:
        """Return the "round", "bytes" or "simulated_seconds" of the runs that reached a target."""
        return _spread(self.reached(metric, target), cost)


@dataclass(frozen=True)
class Results:
    """A comparison, or a run as a comparison of one variant with one seed."""

    path: Path
    title: str
    variants: list[Variant]
    metric: str
    target: float | None
    is_comparison: bool

    def __getitem__(self, name: str) -> Variant:
        return {variant.name: variant for variant in self.variants}[name]

    @property
    def finished(self) -> bool:
        """Whether every run came to its end."""
        return all(run.finished for variant in self.variants for run in variant.runs)

    def has(self, key: str) -> bool:
        """Whether any variant has measured a key."""
        return any(variant.final(key) for variant in self.variants)

    def varied(self) -> list[str]:
        """Return the settings in which the variants differ."""
        keys = dict.fromkeys(key for variant in self.variants for key in variant.settings)
        return [key for key in keys if len({v.settings.get(key) for v in self.variants}) > 1]


def load(path: str | Path, metric: str | None = None, target: float | None = None) -> Results:
    """Read the directory of a run or a comparison.

    `metric` and `target` replace a comparison's own. Without any, the metric is the first of
    accuracy, RMSLE, RMSE and loss that the runs have.
    """
    path = Path(path).expanduser().absolute()
    about = read_json(path / COMPARISON)
    if about and about.get("format") != FORMAT:
        raise ConfigError(f"{path} has format {about.get('format')}: update flwr-split.")
    if about:
        variants = [_variant(path, about["seeds"], **variant) for variant in about["variants"]]
    else:
        variants = [_only_variant(path)]
    found = [name for name in METRICS if any(variant.final(name) for variant in variants)]
    own = about.get("metric") or next(iter(found), "loss")
    if target is None and metric in (None, own):
        target = about.get("target")
    check_goal(metric or (own if found else None), target)
    if metric and found and metric not in found:
        raise ConfigError(f"No run in {path} has {metric}: use {', '.join(found)}.")
    title = about.get("title") or path.name
    return Results(path, title, variants, metric or own, target, bool(about))


def slug(name: str) -> str:
    """Return a file name that is safe everywhere, and differs for different names."""
    plain = "-".join(re.findall("[a-z0-9]+", name.lower()))[:60]
    digest = hashlib.sha256(name.encode()).hexdigest()[:6]
    return name if plain == name else f"{plain}_{digest}"


def variant_folder(comparison: Path, name: str) -> Path:
    """Return the folder that holds a variant's runs."""
    return comparison / "variants" / slug(name)


def run_folder(comparison: Path, name: str, seed: int) -> Path:
    """Return the run directory of a variant's seed."""
    return variant_folder(comparison, name) / f"seed-{seed:d}"


def read_json(path: Path) -> dict[str, Any]:
    """Return a JSON file's object, which is empty if there is no such file."""
    return dict(_parsed(path, lambda text: dict(json.loads(text))))


def _variant(
    path: Path, seeds: list[int], name: str, family: str, settings: dict[str, Any]
) -> Variant:
    runs = [_run(run_folder(path, name, seed), seed, settings) for seed in seeds]
    configs = [_parsed(run.path / "config.toml", tomllib.loads) for run in runs if run.rounds]
    for used in configs:  # A run fills in its model and its cut.
        settings |= {key: used.get(key, "") for key, value in settings.items() if value == ""}
    if settings.get("cut") == "auto" and (cuts := {c["cut"] for c in configs if c.get("cut")}):
        settings["cut"] = f"auto ({', '.join(sorted(cuts))})"
    return Variant(name, family, settings, runs)


def _only_variant(path: Path) -> Variant:
    if not (settings := _parsed(path / "config.toml", tomllib.loads)):
        raise ConfigError(f"{path} holds no run and no comparison: give the directory of one.")
    settings["nodes"] = read_json(path / "run.json").get("nodes") or ""
    name, run = settings.get("strategy", "run"), _run(path, settings.get("seed", 0), settings)
    return Variant(name, name, settings, [run])


def _run(path: Path, seed: int, settings: dict[str, Any]) -> Run:
    rounds, outcome = list(_parsed(path / "metrics.jsonl", _rounds)), read_json(path / OUTCOME)
    # A run that spends its privacy budget ends early.
    done = max(outcome.get("rounds", 0), len(rounds)) >= settings.get("num-server-rounds", 1)
    return Run(path, seed, rounds, done and "error" not in outcome, outcome.get("error"))


def _rounds(text: str) -> list[Round]:
    *whole_lines, _ = text.split("\n")
    rounds, total = [json.loads(line) for line in whole_lines], 0
    for row in rounds:
        row["bytes"] = total = total + row["bytes_up"] + row["bytes_down"]
    return rounds


def _parsed(path: Path, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(path.read_text(encoding="utf-8"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{path} cannot be read ({one_line(error)}): restore it.") from None


def _spread(rows: list[Round], key: str) -> Spread | None:
    return Spread.of([row[key] for row in rows if row.get(key) is not None])
