"""Runs every variant with every seed, and continues where an earlier attempt stopped."""

import functools
import json
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from flwr_split import files
from flwr_split.app.config import PARTITION_ID, RunConfig
from flwr_split.app.jobs import Attempt, Job, Launch, attempt, in_process, in_processes
from flwr_split.app.server_app import rehearse
from flwr_split.app.task import Task
from flwr_split.app.variants import Comparison, Variant, blaming
from flwr_split.data import read
from flwr_split.errors import ConfigError, make_folder, require
from flwr_split.report.quantities import OF_CLASSES, OF_QUANTITIES, check_goal, shown
from flwr_split.report.results import (
    COMPARISON,
    FORMAT,
    OUTCOME,
    Results,
    load,
    read_json,
    run_folder,
    variant_folder,
)
from flwr_split.report.writing import write_report, write_tables
from flwr_split.server.checkpoints import CHECKPOINT

_VARIANT = "variant.json"
_ROUNDS = "num-server-rounds"


def compare(
    description: Mapping[str, Any],
    output: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    jobs: int = 1,
    report: bool = True,
    launch: Launch = in_process,
) -> Results:
    """Run what a comparison still lacks, and write its tables and its report.

    All settings are checked first. A run that fails has its `error` in the results.

    Parameters
    ----------
    description : mapping
        What a comparison's TOML file holds: "common", "variants", "grid", "seeds", "metric",
        "target" and "title".
    output : str or Path
        The comparison's folder. Finished runs in it are kept, and half-done ones resumed.
    overrides : mapping, optional
        Settings that win over all others.
    jobs : int
        How many runs go at once, each in a process with its share of the cores.
    report : bool
        Whether to write the report and its figures, which need matplotlib.
    launch : callable
        Runs a `RunConfig` on a number of nodes, in place of the in-process runtime.
    """
    comparison = Comparison.parse(description, overrides or {})
    if jobs < 1:
        raise ConfigError(f"--jobs {jobs} is too few: give 1 or more.")
    if jobs > 1 and launch is not in_process:
        raise ConfigError("Ray gives one run all the cores: remove --jobs or --ray.")
    if report:
        require("matplotlib", "plots")
        require("jinja2", "plots")
    folder = Path(output).expanduser().absolute()
    if (folder / "config.toml").exists() and (folder / "run.json").exists():
        raise ConfigError(f"{folder} holds a single run: give another --output.")
    _check(comparison, folder)
    with _occupying(make_folder(folder, "--output")):
        pending = _begin(comparison, folder)
        total = len(comparison.variants) * len(comparison.seeds)
        print(f"{len(pending)} of {total} runs to do, in {folder}", flush=True)
        do = functools.partial(_do, pending, comparison.metric)
        if jobs > 1:
            in_processes(pending, min(jobs, max(1, len(pending))), do)
        else:
            for job in pending:
                do(job, functools.partial(attempt, launch=launch))
        results = load(folder)
        if report:
            write_report(results)
        else:
            write_tables(results, folder)
    return results


@contextmanager
def _occupying(folder: Path) -> Iterator[None]:
    try:
        lock = FileLock(folder / ".lock", blocking=False).acquire()
    except Timeout:
        raise ConfigError(f"A comparison is going on in {folder}: stop it first.") from None
    with lock:
        yield


def _check(comparison: Comparison, folder: Path) -> None:
    """Raise what any variant would raise before its first turn."""
    for variant in comparison.variants:
        _check_unchanged(variant, variant_folder(folder, variant.name))
    regression = set()
    for variant in sorted(comparison.variants, key=_data_of):
        if all(_is_done(variant, folder, seed) for seed in comparison.seeds):
            about = read_json(run_folder(folder, variant.name, comparison.seeds[0]) / "run.json")
            regression.add(about["model"]["regression"])
            continue
        with blaming(variant.name), tempfile.TemporaryDirectory() as scratch:
            config = variant.config.model_copy(update={"output_dir": scratch})
            rehearse(config, variant.nodes)
            regression.add(_is_regression(config))
    fitting = [*OF_CLASSES] * (False in regression) + [*OF_QUANTITIES] * (True in regression)
    if comparison.metric not in (None, "loss", *fitting):
        raise ConfigError(
            f"metric={comparison.metric!r} does not fit the data: use {', '.join(fitting)} or loss."
        )
    check_goal(comparison.metric or fitting[0], comparison.target)


def _is_regression(config: RunConfig) -> bool:
    several = config.file_for_each_node
    records = read(
        config.dataset.replace(PARTITION_ID, "0"), **config.reading, one_of_several=several
    )
    return Task.of(records, config, own_data=several).regression


def _check_unchanged(variant: Variant, folder: Path) -> None:
    """Refuse to mix runs of different settings. More rounds are fine if earlier ones stay valid."""
    if not (stored := read_json(folder / _VARIANT)) or not any(folder.glob("*/*.safetensors")):
        return
    now, then = variant.settings, Variant.parse(variant.name, variant.family, stored).settings
    changed = [key for key in now if now[key] != then[key]]
    extensible = variant.config.schedule == "constant" and not variant.config.dp_epsilon
    if extensible and now[_ROUNDS] > then[_ROUNDS]:
        changed.remove(_ROUNDS)
    if changed:
        key = changed[0]
        raise ConfigError(
            f"Variant {variant.name!r} has runs with {key}={then[key]!r}, not {now[key]!r}: set it "
            f"back, rename the variant, give another --output, or delete {folder}."
        )


def _is_done(variant: Variant, folder: Path, seed: int) -> bool:
    outcome = read_json(run_folder(folder, variant.name, seed) / OUTCOME)
    return outcome.get("rounds") == variant.config.num_server_rounds


def _data_of(variant: Variant) -> str:
    """Return a key that puts variants with the same data together, since the latest is kept."""
    return repr((variant.config.dataset, variant.config.reading))


def _begin(comparison: Comparison, folder: Path) -> list[Job]:
    """Describe the comparison in its folder, and return the runs to do, seed by seed."""
    for variant in comparison.variants:
        own = make_folder(variant_folder(folder, variant.name), "--output")
        _write_json(own / _VARIANT, variant.settings)
    variants = [
        {"name": v.name, "family": v.family, "settings": v.settings} for v in comparison.variants
    ]
    _write_json(folder / COMPARISON, {"format": FORMAT, **vars(comparison), "variants": variants})
    pairs = [(variant, seed) for seed in comparison.seeds for variant in comparison.variants]
    pending = []
    for variant, seed in sorted(pairs, key=lambda pair: _data_of(pair[0])):
        if not _is_done(variant, folder, seed):
            path = run_folder(folder, variant.name, seed)
            (path / OUTCOME).unlink(missing_ok=True)
            own_keys = {"seed": seed, "output_dir": str(path)}
            own_keys["resume"] = (path / CHECKPOINT).exists()
            config = variant.config.model_copy(update=own_keys)
            pending.append(Job(f"{variant.name}, seed {seed}", config, variant.nodes))
    return pending


def _do(pending: list[Job], metric: str | None, job: Job, attempt: Attempt) -> None:
    """Attempt a run, and note and say how it went."""
    title, start = f"[{pending.index(job) + 1}/{len(pending)}] {job.title}", time.monotonic()
    print(f"{title}: {'resumed' if job.config.resume else 'started'}\n", end="", flush=True)
    error = attempt(job)
    path = make_folder(job.config.output_dir, "--output")
    outcome = {"rounds": job.config.num_server_rounds} if error is None else {"error": error}
    _write_json(path / OUTCOME, outcome)
    said = f"FAILED. {error}"
    if error is None:
        run = load(path)
        metric = metric if metric and run.has(metric) else run.metric
        score = shown(metric, run.variants[0].final(metric))
        said = f"{metric} {score}, in {shown('seconds', time.monotonic() - start)}"
    print(f"{title}: {said}\n", end="", flush=True)


def _write_json(path: Path, value: Any) -> None:
    files.write(path, json.dumps(value, indent=2) + "\n")
