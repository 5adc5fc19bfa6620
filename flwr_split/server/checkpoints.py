"""All that the server needs to continue a run, in one file that is replaced after each round."""

import itertools
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from flwr.app import Array, ArrayRecord, MetricRecord
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from flwr_split import files
from flwr_split.errors import ConfigError, SplitError, make_folder, one_line

FORMAT = 1
CHECKPOINT, SITES = "checkpoint.safetensors", "sites"
_OF_A_RUN = (CHECKPOINT, "metrics.jsonl", "model.safetensors", "body.safetensors")
_KINDS: dict[str, Any] = {
    **{"array": Array, "numpy": np.asarray, "tensor": torch.tensor},
    **{"arrays": ArrayRecord, "metrics": MetricRecord, "dict": dict},
}


@dataclass
class Progress:
    """A run after its latest whole round. Clients are known by their ids."""

    name: str
    settings: dict[str, str]
    arrays: ArrayRecord
    initial: ArrayRecord  # What a new model might not start with again: see `Engine`.
    round: int = 0
    kept: dict[int, int] = field(default_factory=dict)  # The round of each one's last turn.
    epsilons: dict[int, float] = field(default_factory=dict)
    key: str | None = None
    partitions: int | None = None
    metrics: dict[str, dict[int, MetricRecord]] = field(default_factory=dict)
    aggregator: dict[str, Any] = field(default_factory=dict)
    strategy: dict[str, Any] = field(default_factory=dict)
    clock: dict[str, Any] = field(default_factory=dict)
    generators: tuple[Any, ...] = ()

    def save(self, folder: Path) -> None:
        """Replace the folder's checkpoint."""
        arrays: dict[str, Any] = {}
        tree = json.dumps(_to_tree(vars(self), "", arrays))
        files.write(folder / CHECKPOINT, save(arrays, {"format": str(FORMAT), "progress": tree}))

    @classmethod
    def load(cls, folder: Path) -> "Progress":
        """Read a folder's checkpoint."""
        path = folder / CHECKPOINT
        try:
            with safe_open(path, "np") as file:
                if (found := file.metadata()["format"]) != str(FORMAT):
                    raise ConfigError(f"{path} has format {found}: update flwr-split.")
                return cls(**_from_tree(json.loads(file.metadata()["progress"]), file))
        except ConfigError:
            raise
        except (OSError, SafetensorError, ValueError, LookupError, TypeError) as error:
            raise ConfigError(f"{path} cannot be read ({one_line(error)}).") from None

    def check(self, settings: dict[str, str]) -> None:
        """Refuse to continue with other settings."""
        for name in sorted(settings.keys() | self.settings.keys()):
            if (now := settings.get(name)) != (then := self.settings.get(name)):
                raise changed(name, then, now)


def changed(name: str, then: object, now: object) -> ConfigError:
    """Return the error for a setting that differs from that of the run to resume."""
    values = f", from {then} to {now}" if len(f"{then}{now}") < 120 else ""
    return ConfigError(
        f"The run cannot be resumed, since {name} has changed{values}: set it back, or start a "
        "new run."
    )


def choose_folder(given: str | Path | None, label: str, resume: bool) -> Path:
    """Return the absolute path of a run's directory, which is made if it is new."""
    if resume:
        folder = Path(given or "").expanduser().absolute()
        if not given or not (folder / CHECKPOINT).exists():
            where = f"{folder} holds no checkpoint" if given else "No directory is given"
            raise ConfigError(f"{where}: set output-dir to the run to resume, or remove resume.")
        return folder
    if given:
        return _unused(make_folder(given, "another output-dir"))
    stem = make_folder("runs", "output-dir") / f"{time.strftime('%Y%m%d-%H%M%S')}-{label}"
    for name in itertools.chain([str(stem)], (f"{stem}-{n}" for n in itertools.count(2))):
        try:
            Path(name).mkdir()
        except FileExistsError:
            continue
        return Path(name)
    raise AssertionError


@contextmanager
def occupying(folder: Path, resume: bool) -> Iterator[None]:
    """Keep other runs out of a directory. One that fails in its first round leaves nothing."""
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise ConfigError(f"A run is going on in {folder}: stop it first.") from None
    try:
        had_sites = (folder if resume else _unused(folder)).joinpath(SITES).exists()
        try:
            yield
        except SplitError:
            if not resume and (folder / CHECKPOINT).exists() and not Progress.load(folder).round:
                (folder / CHECKPOINT).unlink()
                if not had_sites:
                    shutil.rmtree(folder / SITES, ignore_errors=True)
            raise
    finally:
        lock.release()


def _unused(folder: Path) -> Path:
    if any((folder / name).exists() for name in _OF_A_RUN):
        raise ConfigError(f"{folder} holds a run already: set another output-dir, or resume it.")
    return folder


def _to_tree(value: Any, path: str, arrays: dict[str, Any]) -> Any:
    """Return a value as JSON can hold it, and move its arrays into `arrays`."""
    if isinstance(value, Array | torch.Tensor | np.ndarray | np.generic):
        kind = "array" if isinstance(value, Array) else "numpy"
        if isinstance(value, torch.Tensor):
            kind, value = "tensor", value.detach().cpu()
        path += "'" * (path in arrays)
        arrays[path] = np.asarray(value if kind == "numpy" else value.numpy(), order="C")
        return {kind: path}
    if isinstance(value, ArrayRecord | MetricRecord | dict):
        kind = "metrics" if isinstance(value, MetricRecord) else "dict"
        pairs = [[k, _to_tree(v, f"{path}/{k}".lstrip("/"), arrays)] for k, v in value.items()]
        return {"arrays" if isinstance(value, ArrayRecord) else kind: pairs}
    if isinstance(value, list | tuple):
        items = [_to_tree(item, f"{path}/{place}", arrays) for place, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, int | float | str | None):
        return value
    raise ConfigError(
        f"A checkpoint cannot hold the {type(value).__name__} in {path}: keep numbers, text, "
        "arrays, and lists and dicts of them."
    )


def _from_tree(tree: Any, file: Any) -> Any:
    if isinstance(tree, list):
        return [_from_tree(item, file) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if isinstance(content, str):
        return _KINDS[kind](file.get_tensor(content))
    if kind == "tuple":
        return tuple(_from_tree(content, file))
    entries = {key: _from_tree(value, file) for key, value in content}
    return _KINDS[kind](entries)
