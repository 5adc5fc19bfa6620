"""Reads a Hugging Face data set, from a folder or from the Hub."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_split.data.arrays import Arrays, array_labels
from flwr_split.data.dataset import Inputs, Records
from flwr_split.data.files import Files
from flwr_split.data.reading import Reading, is_identifier, listed
from flwr_split.data.scans import File, Images
from flwr_split.errors import ConfigError, did_you_mean, one_line, require


def read_huggingface(source: Path | str, reading: Reading) -> Records:
    """Read the inputs, which are one image column or else all other columns, and the labels."""
    datasets = require("datasets", "data")
    splits = _open(datasets, source)
    if "train" not in splits:
        raise ConfigError(f"{source} has the splits {', '.join(splits)}: name one of them train.")
    splits = {"val" if name == "validation" else name: split for name, split in splits.items()}
    held_out = reading.choose_held_out(str(source), splits)
    table = datasets.concatenate_datasets([splits[name] for name in ("train", held_out) if name])
    features = table.features
    target = _choose_target(datasets, source, features, reading.target)
    group = "" if reading.group == "none" else reading.group
    if group and group not in features:
        raise ConfigError(f"{source} has no column {group!r}: correct group.")
    unused = {target, group, *listed(reading.ignore)}
    unused |= set(filter(is_identifier, features)).difference(listed(reading.keep))
    inputs = _inputs(table, source, sorted(set(features) - unused), reading)
    names = getattr(features[target], "names", ())
    labels = array_labels(str(source), _column(table, source, target), reading, names, target)
    marked = np.arange(len(table)) >= len(splits["train"])
    groups = _column(table, source, group) if group else None
    return Records(str(source), inputs, labels, marked, groups)


def huggingface_inputs(source: Path | str, fields: list[str]) -> tuple[Inputs, list[str]]:
    """Return the inputs of all splits, and a name for each."""
    datasets = require("datasets", "data")
    splits = _open(datasets, source)
    table = datasets.concatenate_datasets(list(splits.values()))
    if missing := set(fields).difference(table.features):
        raise ConfigError(f"{source} has no column {min(missing)!r}: the model needs it.")
    names = [f"{name}[{row}]" for name, split in splits.items() for row in range(len(split))]
    return _inputs(table, source, fields or list(table.features), Reading()), names


def _inputs(table: Any, source: Path | str, names: list[str], reading: Reading) -> Inputs:
    picture = require("datasets", "data").Image
    images = [name for name in names if isinstance(table.features[name], picture)]
    if len(images) > 1:
        raise ConfigError(f"{source} has several image columns, {images}: ignore all but one.")
    if not images:
        return Arrays(str(source), _numbers(table, source, names), names)
    column = table.data.column(images[0])

    def opener(sample: int) -> File:
        file = column[sample].as_py()
        return io.BytesIO(file["bytes"]) if file["bytes"] else Path(file["path"])

    return Files(source, [f"image {n}" for n in range(len(column))], Images(), reading, opener)


def _open(datasets: Any, source: Path | str) -> Any:
    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report even local folders.
    try:
        if isinstance(source, Path) and (source / "dataset_dict.json").exists():
            return datasets.load_from_disk(source)
        if isinstance(source, Path) and (source / "state.json").exists():
            return {"train": datasets.load_from_disk(source)}
        return datasets.load_dataset(str(source))
    except Exception as error:  # The library raises many kinds, for files and for the network.
        cause = one_line(error.__cause__ or error)[:300].rstrip(".")
        if isinstance(source, Path):
            problem = f"{source} cannot be read as a Hugging Face data set"
        else:
            problem = (
                f"The dataset {source!r}{did_you_mean(source, ['digits'])} is not a path under "
                f"{Path.cwd()} and did not load from the Hugging Face Hub"
            )
        raise ConfigError(f"{problem} ({cause}): check its name and its files.") from None


def _choose_target(datasets: Any, source: Path | str, features: Any, target: str) -> str:
    labelled = [name for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)]
    candidates = [target] if target else ["label"] if "label" in features else labelled
    if len(candidates) != 1 or candidates[0] not in features:
        problem = f"has no column {target!r}" if target else "has no one label column"
        raise ConfigError(f"{source} {problem}: set target to one of {', '.join(features)}.")
    return candidates[0]


def _column(table: Any, source: Path | str, name: str) -> NDArray[Any]:
    values = table.data.column(name).to_pylist()
    if None in values:
        raise ConfigError(
            f"{source} has no {name!r} in sample {values.index(None)} (counting from 0): fill it "
            "in or drop the sample."
        )
    try:
        return np.array(values)
    except ValueError:
        raise ConfigError(f"{source} has lists of unequal length in {name!r}: pad them.") from None


def _numbers(table: Any, source: Path | str, names: list[str]) -> NDArray[Any]:
    columns = {name: _column(table, source, name) for name in names}
    wrong = [name for name, column in columns.items() if column.dtype.kind not in "biuf"]
    if wrong or not columns:
        problem = f"the column {wrong[0]!r}, which is not numeric" if wrong else "only one column"
        raise ConfigError(f"{source} has {problem}: inputs are an image column, or numbers.")
    if len(columns) == 1 and columns[names[0]].ndim > 1:
        return columns[names[0]]
    return np.column_stack([column.reshape(len(column), -1) for column in columns.values()])
