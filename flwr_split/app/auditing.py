"""Loads a run with its data, and applies the audits that bear on it."""

import functools
import json
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flwr_split import audit
from flwr_split.app.config import PARTITION_ID, RunConfig
from flwr_split.app.saved import load_saved
from flwr_split.app.task import Task, build_model
from flwr_split.audit import Examples, Finding
from flwr_split.audit.examples import FEWEST_PATIENTS, some_patients
from flwr_split.audit.findings import Rows
from flwr_split.data import Dataset, Samples, partition, read
from flwr_split.data.schema import some
from flwr_split.data.sources import locate
from flwr_split.errors import ConfigError, one_line
from flwr_split.privacy.local import LocalDP

_MOST_VALUES = 2**26  # In the inputs or the activations of one set of records.
_FEWEST_CAPPED = 100


@dataclass(frozen=True)
class Subject:
    """A trained model and its data. `members` are the rows of `data.train` that are audited."""

    path: Path
    site: int | None
    model: nn.Module
    config: RunConfig
    task: Task
    data: Dataset
    members: Rows
    epsilon: float | None

    @property
    def shows_cut(self) -> bool:
        """Whether the server sees activations in the clear."""
        return self.config.is_split and not _is_encrypted(self.config)


def load_subject(
    run: Path, settings: Mapping[str, Any], site: int | None, nodes: int | None
) -> Subject:
    """Load a run directory or a model's file. `settings` override the run's config."""
    if "model" in settings:
        raise ConfigError("An audit is of the model that was saved: remove the setting model.")
    path, site = _find_model(run, site)
    if nodes and site is None:
        raise ConfigError("--nodes serves to find one site's records: give --site too.")
    model, saved, task = load_saved(path)
    folder = path.parent.parent if path.parent.name == "sites" else path.parent
    stated = _run_config(folder / "config.toml") | saved | dict(settings)
    config = RunConfig.parse(stated)
    at_real_sites = task.own_data and not config.file_for_each_node
    if "dataset" not in stated or (at_real_sites and "dataset" not in settings):
        raise ConfigError(f"{run} does not say where its records are: give them with --dataset.")
    data = _read(config, task, site)
    members = np.arange(len(data.train))
    if site is not None and not task.own_data and config.strategy != "centralized":
        nodes = nodes or _count_sites(folder)
        if site >= nodes:
            raise ConfigError(f"The run had {nodes} sites: give --site from 0 to {nodes - 1}.")
        members = partition(data.train.labels.numpy(), config.partition, nodes, config.seed)[site]
    return Subject(path, site, model, config, task, data, members, _epsilon(config, folder))


def measure(
    subject: Subject, samples: int, shadows: int, seed: int
) -> Iterator[tuple[str, Finding]]:
    """Yield each finding by its name, as soon as it is known."""
    model, config, data = subject.model, subject.config, subject.data
    generator, sizes = np.random.default_rng(seed), [torch.Size(subject.task.shape).numel()]
    wiretap = None
    if subject.shows_cut:
        example = torch.zeros(2, *subject.task.shape)
        wiretap = audit.Wiretap(model, config.cut, config.tail or None, example=example)
        sizes.append(wiretap.activations(example)[0].numel())
    most = min(samples, max(_FEWEST_CAPPED, _MOST_VALUES // max(sizes)))

    def sample(side: Samples, rows: Rows, patients: Rows) -> Examples:
        rows = generator.permutation(rows)[:most]
        return Examples(*side.batch(torch.from_numpy(rows)), patients[rows])

    trained, held_out = (data.records.patients[r] for r in (data.records.train, data.records.test))
    for name, patients, fewest in (
        ("held-out", held_out, FEWEST_PATIENTS),
        ("training", trained[subject.members], FEWEST_PATIENTS * (2 if wiretap else 1)),
    ):
        if (count := len(np.unique(patients))) < fewest:
            raise ConfigError(
                f"{data.records.source} has {name} records of {count} patient(s), too few for an "
                f"interval: an audit needs a run with {fewest} or more."
            )
    members = sample(data.train, subject.members, trained)
    outsiders = sample(data.test, np.arange(len(held_out)), held_out)
    yield "membership_loss", audit.loss_attack(model, members, outsiders, seed)
    if shadows:
        build = functools.partial(build_model, config, subject.task)
        found = audit.shadow_attack(model, build, members, outsiders, shadows, seed=seed)
        yield "membership_shadow", found
    yield "total_variation", audit.total_variation(model, members, outsiders, seed)
    if not wiretap:
        return
    chosen = some_patients(trained[subject.members], 0.5, generator)
    known, victims = (
        sample(data.train, subject.members[half], trained) for half in (chosen, ~chosen)
    )
    head, labels = _sent(subject, wiretap, victims)
    yield "reconstruction", audit.reconstruct(head, known, victims, seed)
    if labels is None:
        yield "label_recovery", audit.recover_labels(wiretap, known, victims, seed)
    else:
        yield "label_recovery", audit.sent_labels(labels, victims, seed)


def notes(subject: Subject) -> Iterator[str]:
    """Yield what a reader needs to know about this run to read its findings."""
    config, task, records = subject.config, subject.task, len(subject.data.train)
    if not task.own_data and records != task.samples:
        yield (
            f"The run trained on {task.samples:,} records and this data set has {records:,}: if it "
            "is not the same, the membership results mean nothing."
        )
    if config.fraction_train < 1 or config.local_steps or config.selecting:
        yield "The run may have skipped training records, which weakens the membership attacks."
    if not config.is_split:
        yield f"{config.strategy} has no cut, so reconstruction and label recovery do not apply."
    elif _is_encrypted(config):
        yield "The server sees only ciphertexts, so reconstruction and label recovery do not apply."
    else:
        if config.dp_epsilon and config.dp_mode == "local":
            yield "What crosses is audited with fresh local DP noise, which no seed repeats."
        elif _sends_labels(config):
            yield "The run sent its labels to the server, which therefore needs no attack."
        if config.dp_epsilon and config.dp_mode == "sgd":
            yield "DP-SGD protects the trained model; the server still sees clean activations."
        if config.codec != "none":
            yield f"What crosses is audited as it is before codec={config.codec!r} compresses it."


def _sent(
    subject: Subject, wiretap: audit.Wiretap, victims: Examples
) -> tuple[Callable[[Tensor], Tensor], Tensor | None]:
    """Return what gives the activations that the server gets, and any labels that it gets."""
    config = subject.config
    if not config.dp_epsilon or config.dp_mode != "local":
        return wiretap.activations, victims.labels if _sends_labels(config) else None
    budget = LocalDP(config.dp_epsilon, config.dp_delta, config.dp_clip)
    send = functools.partial(budget.privatize, classes=subject.task.outputs)
    return (
        lambda inputs: send(wiretap.activations(inputs), torch.zeros(len(inputs)).long())[0],
        send(torch.zeros(len(victims), 1), victims.labels)[1],
    )


def _sends_labels(config: RunConfig) -> bool:
    return config.loss_on == "server" or config.strategy == "local-loss"


def _is_encrypted(config: RunConfig) -> bool:
    return config.encrypt in ("body", "both")


def _find_model(run: Path, site: int | None) -> tuple[Path, int | None]:
    if not run.exists():
        raise ConfigError(f"{run} does not exist: give a run directory or a model's file.")
    if not run.is_dir():
        named = re.fullmatch(r"site-([0-9]+)", run.stem)
        return run, int(named[1]) if named and site is None else site
    if (whole := run / "model.safetensors").exists():
        return whole, site
    if site is not None and (own := run / "sites" / f"site-{site}.safetensors").exists():
        return own, site
    if files := sorted(path.stem for path in run.glob("sites/site-*.safetensors")):
        raise ConfigError(
            f"{run} has a model for each site ({some(files)}): give one's number with --site."
        )
    raise ConfigError(
        f"{run} holds no whole model: give a run directory, or a site's own site-N.safetensors "
        "from its state-dir."
    )


def _run_config(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read ({one_line(error)}): restore it.") from None


def _read(config: RunConfig, task: Task, site: int | None) -> Dataset:
    if config.file_for_each_node and site is None:
        raise ConfigError("Each site of this run has its own data: choose one with --site N.")
    source = config.dataset.replace(PARTITION_ID, str(site))
    try:
        locate(source)
    except ConfigError:
        raise ConfigError(
            f"The run's data is not at {Path(source).absolute()}: give its path with --dataset."
        ) from None
    return read(source, **config.reading, one_of_several=task.own_data).encode(task)


def _count_sites(folder: Path) -> int:
    """Return a simulation's number of nodes, or that of the real sites that evaluated."""
    try:
        if nodes := json.loads((folder / "run.json").read_bytes()).get("nodes"):
            return int(nodes)
        names = json.loads((folder / "evaluation.json").read_text(encoding="utf-8"))
        return 1 + max(int(name.removeprefix("site ")) for name in names)
    except (OSError, ValueError):
        raise ConfigError(
            "The run does not say among how many sites its data was dealt out: give --nodes."
        ) from None


def _epsilon(config: RunConfig, folder: Path) -> float | None:
    """Return the ε that the run spent or, where it has no record of that, its budget."""
    if not config.dp_epsilon:
        return None
    try:
        last = (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()[-1]
        return float(json.loads(last)["epsilon"])
    except (OSError, LookupError, TypeError, ValueError):
        return config.dp_epsilon
