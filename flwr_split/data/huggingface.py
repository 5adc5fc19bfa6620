"""Reads a Hugging Face data set, from a folder or from the Hub."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_split.data.dataset import Arrays, Dataset, Reading, assemble
from flwr_split.errors import ConfigError, did_you_mean, one_line, require

MIXED_SIZE = (64, 64)
"""What images are resized to, if they differ in size."""


def read_huggingface(source: Path | str, reading: Reading) -> Dataset:
    """Read the inputs, which are one image column or else all other columns, and the labels."""
    datasets = require("datasets", "data")
    splits = _open(datasets, source)
    if "train" not in splits:
        raise ConfigError(f"{source} has the splits {', '.join(splits)}: name one of them train.")
    splits = {"val" if name == "validation" else name: split for name, split in splits.items()}
    held_out = reading.choose_held_out(str(source), splits)
    used = [splits[name] for name in ("train", held_out) if name]
    features = used[0].features
    target = _choose_target(datasets, source, features, reading.target)
    table = datasets.concatenate_datasets(used)
    images = [name for name, kind in features.items() if isinstance(kind, datasets.Image)]
    if len(images) > 1:
        raise ConfigError(f"{source} has several image columns, {images}: keep one of them.")
    unused = {target, *map(str.strip, reading.ignore.split(","))}
    if images:
        inputs = _pixels(table.cast_column(images[0], datasets.Image(decode=False)), images[0])
    else:
        inputs = _numbers(table, source, [name for name in features if name not in unused])
    labels = _column(table, source, target)
    count = len(used[0])
    test = Arrays(inputs[count:], labels[count:]) if used[1:] else None
    names = tuple(getattr(features[target], "names", ()))
    return assemble(str(source), Arrays(inputs[:count], labels[:count]), test, reading.task, names)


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


def _pixels(table: Any, name: str) -> NDArray[np.uint8]:
    pillow, operations = require("PIL.Image", "data"), require("PIL.ImageOps", "data")
    files = table.data.column(name).to_pylist()

    def each(convert: Any) -> list[Any]:
        results = []
        for number, file in enumerate(files):
            try:
                with pillow.open(
                    io.BytesIO(file["bytes"]) if file["bytes"] else file["path"]
                ) as image:
                    if image.mode[0] in "IF":
                        raise ValueError("it has more than 8 bits a channel")
                    results.append(convert(image))
            except (OSError, TypeError, ValueError) as error:
                raise ConfigError(
                    f"Image {number} ({file and file['path']}) cannot be read: {error}. Convert it "
                    "or remove it."
                ) from None
        return results

    def pixels(image: Any) -> NDArray[np.uint8]:
        image = operations.exif_transpose(image).convert(mode)
        return np.atleast_3d(np.asarray(image if image.size == size else image.resize(size)))

    sizes, modes = map(set, zip(*each(lambda image: (image.size, image.mode)), strict=True))
    size = sizes.pop() if len(sizes) == 1 else MIXED_SIZE
    mode = "L" if modes <= {"1", "L", "LA"} else "RGB"
    return np.moveaxis(np.stack(each(pixels)), -1, 1)
