"""Inputs that are arrays already: `.npz` files and the built-in digits."""

import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flwr_split.data.dataset import Records
from flwr_split.data.given import Given
from flwr_split.data.labels import FEW_VALUES, MAX_CLASSES, SET_TASK, Labels
from flwr_split.data.reading import Reading
from flwr_split.data.schema import Cohort, Schema, clamp
from flwr_split.errors import ConfigError, one_line, require

_KINDS = ("images", "labels")
_TRUE_OF_ARRAYS = {("target", "label"), ("group", "none")}


class Arrays:
    """Inputs with channels first. `fields` are the columns that they were made of, if any."""

    def __init__(self, source: str, values: NDArray[Any], fields: Sequence[str] = ()) -> None:
        if values.dtype.kind not in "biuf":
            raise ConfigError(f"{source} has inputs of type {values.dtype}: they must be numbers.")
        _require_finite(source, "input", values)
        self._source, self._fields = source, list(fields)
        dtype = np.uint8 if _are_pixels(values) else np.float32
        self._values = np.require(values, dtype, ["C", "W"])

    def describe(self, cohort: Cohort, given: Given) -> dict[str, Any]:
        """Return the shape, and the moments of rows."""
        values, rows = self._values, []
        if values.ndim == 2:
            width = values.shape[1]
            names = self._fields if len(self._fields) == width else ["*"] * width
            rows = [given.moments(n) or cohort.moments(values[:, i]) for i, n in enumerate(names)]
        form = {"shape": values.shape[1:], "fields": self._fields, "pixels": _are_pixels(values)}
        return {"kind": "arrays", "rows": rows, **form}

    def encode(self, schema: Schema, notes: list[str]) -> Tensor:
        """Return the arrays, which must have the schema's form."""
        schema.require("arrays", self._source)
        ours = _form(self._values.shape[1:], _are_pixels(self._values), self._fields)
        if ours != (wanted := _form(schema.shape, schema.pixels, schema.fields)):
            raise ConfigError(f"{self._source} has inputs of {ours}, but the model takes {wanted}.")
        values, outside = clamp(self._values, schema.rows)
        if outside.any():
            notes.append(f"The inputs are clamped to their bounds in {outside.sum():,} sample(s).")
        return torch.from_numpy(values)


class _Split(NamedTuple):
    inputs: NDArray[Any]
    labels: NDArray[Any]


def read_digits(reading: Reading) -> Records:
    """Read scikit-learn's handwritten digits."""
    _refuse_columns("digits", reading)
    reading.choose_held_out("digits", ())
    digits = require("sklearn.datasets", "data").load_digits()
    inputs = Arrays("digits", digits.images[:, None] / 16)
    return Records("digits", inputs, array_labels("digits", digits.target, reading))


def read_npz(path: Path, reading: Reading) -> Records:
    """Read a file in MedMNIST's layout."""
    source, names = str(path), ["train"]
    _refuse_columns(source, reading)

    def choose(keys: list[str]) -> list[str]:
        held_out = reading.choose_held_out(source, [key.removesuffix("_images") for key in keys])
        names.extend(filter(None, [held_out]))
        wanted = [f"{name}_{kind}" for name in names for kind in _KINDS]
        if missing := [key for key in wanted if key not in keys]:
            raise ConfigError(
                f"{path} has no array {missing[0]!r}, only {', '.join(keys) or 'none'}: name them "
                "train_images, train_labels, test_images and test_labels."
            )
        return wanted + ["train_groups"] * ("train_groups" in keys and reading.group != "none")

    arrays = open_npz(path, choose)
    splits = [
        _Split(channels_first(arrays.pop(f"{name}_images"), path), arrays[f"{name}_labels"])
        for name in names
    ]
    for name, split in zip(names, splits, strict=True):
        _check(f"The {name} data in {path}", split, splits[0])
    count, groups = len(splits[0].labels), arrays.get("train_groups")
    if groups is not None and groups.size != count:
        raise ConfigError(f"{path} has {count} inputs but {groups.size} groups: give each one.")
    labels = array_labels(source, np.concatenate([_as_rows(s.labels) for s in splits]), reading)
    inputs = np.empty((len(labels.values), *splits[0].inputs.shape[1:]), _common_type(splits))
    np.concatenate([split.inputs for split in splits], out=inputs)
    held_out = np.arange(len(inputs)) >= count
    if groups is not None:  # Each held-out sample counts as a patient of its own.
        codes = np.unique(groups.reshape(count), return_inverse=True)[1]
        groups = np.concatenate([codes, np.arange(count, len(inputs))])
    return Records(source, Arrays(source, inputs), labels, held_out, groups)


def _refuse_columns(source: str, reading: Reading) -> None:
    """Refuse the settings for a table, which most often mean that `dataset` was forgotten."""
    for key in ("target", "group", "ignore", "keep", "categorical"):
        if (value := getattr(reading, key)) and (key, value) not in _TRUE_OF_ARRAYS:
            raise ConfigError(
                f"{key}={value!r} names a column, and the dataset {source} has none: set dataset "
                f"to your table, or remove {key}."
            )


def open_npz(path: Path, choose: Callable[[list[str]], Iterable[str]]) -> dict[str, NDArray[Any]]:
    """Return the arrays that `choose` picks from a file's names."""
    try:
        with path.open("rb") as handle, np.lib.npyio.NpzFile(handle) as file:
            return {key: file[key] for key in choose(file.files)}
    except ConfigError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(
            f"{path} cannot be read ({one_line(error)}): save plain arrays with numpy.savez."
        ) from None


def channels_first(images: NDArray[Any], path: Path) -> NDArray[Any]:
    """Convert from MedMNIST's layout: colour comes last, and grey has no channel axis."""
    if images.ndim == 2:
        return images
    if images.ndim in (4, 5) and images.shape[-1] <= 4:
        return np.moveaxis(images, -1, 1)
    if images.ndim == 3 or (images.ndim == 4 and images.shape[1] > 4):
        return images[:, None]
    raise ConfigError(
        f"{path} has images of shape {images.shape}: save rows as NxF, images as NxHxW and "
        "volumes as NxDxHxW, with any colour channels last."
    )


def array_labels(
    source: str,
    labels: NDArray[Any],
    reading: Reading,
    names: Sequence[str] = (),
    title: str = "label",
) -> Labels:
    """Read typed labels: text names classes, integers number them, and floats are quantities."""

    def place(sample: int) -> str:
        return f"Sample {sample} of {source} (counting from 0)"

    labels = _as_rows(labels)
    _require_finite(source, "label", labels)
    text = labels.dtype.kind in "OUS"
    if not (text or names) and _are_quantities(source, labels, Given(reading).task(title)):
        return Labels(labels.astype(np.float64), place, title=title)
    if labels.shape[1] != 1:
        raise ConfigError(
            f"{source} has {labels.shape[1]} labels for each sample: give one class each, or set "
            'task="regression".'
        )
    if text:
        return Labels.of_texts(labels[:, 0].astype(str).tolist(), place, reading)
    if (labels % 1).any() or labels.min(initial=0) < 0 or labels.max(initial=0) >= MAX_CLASSES:
        raise ConfigError(
            f"The labels in {source} run from {labels.min()} to {labels.max()}: classes are whole "
            f'numbers from 0 to {MAX_CLASSES - 1}. For quantities, set task="regression".'
        )
    codes = labels[:, 0].astype(np.intp)
    found = Labels.named(codes, names, place, reading)
    return replace(found, declared=True) if reading.dp_epsilon else found  # Names are metadata.


def _are_quantities(source: str, labels: NDArray[Any], task: str) -> bool:
    if task != "auto" or labels.dtype.kind != "f":
        return task == "regression"
    if not (labels % 1).any() and len(np.unique(labels)) <= FEW_VALUES:
        raise ConfigError(
            f"The labels in {source} are a few whole numbers stored as floats, which could be "
            f"classes or quantities: {SET_TASK}."
        )
    return True


def _check(what: str, split: _Split, train: _Split) -> None:
    inputs, labels = split
    if labels.ndim == 0 or len(inputs) != len(labels):
        raise ConfigError(
            f"{what} has {len(inputs)} inputs but labels of shape {labels.shape}: give each input "
            "one label."
        )
    for kind, ours, theirs in (
        ("inputs", *(_form(s.inputs.shape[1:], _are_pixels(s.inputs)) for s in (split, train))),
        ("labels", *(_form(_as_rows(s.labels).shape[1:]) for s in (split, train))),
    ):
        if ours != theirs:
            raise ConfigError(
                f"{what} has {kind} of {ours}, the training data of {theirs}: make them alike."
            )


def _require_finite(source: str, kind: str, values: NDArray[Any]) -> None:
    if values.dtype.kind == "f" and not (finite := _as_rows(np.isfinite(values)).all(1)).all():
        raise ConfigError(
            f"{source} has a missing or infinite {kind} in sample {finite.argmin()} (counting "
            "from 0, training samples first): fill it in or drop the sample."
        )


def _common_type(splits: list[_Split]) -> Any:
    return np.result_type(*(split.inputs for split in splits))


def _form(shape: Sequence[int], pixels: bool = False, fields: Sequence[str] = ()) -> str:
    details = ", ".join([*fields, *["uint8 pixels"] * pixels])
    return f"shape {tuple(shape)}" + f" ({details})" * bool(details)


def _are_pixels(inputs: NDArray[Any]) -> bool:
    return inputs.dtype == np.uint8 and inputs.ndim > 2


def _as_rows(values: NDArray[Any]) -> NDArray[Any]:
    return values.reshape(len(values), int(np.prod(values.shape[1:])))
