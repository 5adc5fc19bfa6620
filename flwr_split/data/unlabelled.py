"""Reads new files, which need no labels, in the form that a trained model takes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from flwr_split.data.agreement import FAR_APART
from flwr_split.data.arrays import Arrays, channels_first, open_npz, read_digits
from flwr_split.data.cells import SUFFIXES, Table, read_cells
from flwr_split.data.columns import categories, is_filled
from flwr_split.data.dataset import Inputs, Samples
from flwr_split.data.files import Files, Listing, named_in
from flwr_split.data.huggingface import huggingface_inputs
from flwr_split.data.reading import Reading, is_identifier, key_of, listed
from flwr_split.data.scans import decoder_for
from flwr_split.data.schema import Schema, some
from flwr_split.data.sources import locate, table_in, unknown_format
from flwr_split.data.tables import Features
from flwr_split.errors import ConfigError

Keys = dict[str, list[Any]]


class Unlabelled(NamedTuple):
    """Samples with dummy labels, the columns that tell them apart, and what was filled in."""

    samples: Samples
    keys: Keys
    notes: list[str]


def read_unlabelled(source: str, schema: Schema, reading: Reading) -> Unlabelled:
    """Read every row of a table, every file of a folder, or every sample of a data set."""
    notes: list[str] = []
    inputs, keys = _find(source, schema, reading, notes)
    encoded = inputs.encode(schema, notes)
    if isinstance(encoded, torch.Tensor) and schema.kind == "table":
        notes += _far_from_training(encoded, schema)
    return Unlabelled(Samples(encoded, torch.zeros(encoded.shape[0])), keys, notes)


def _find(source: str, schema: Schema, reading: Reading, notes: list[str]) -> tuple[Inputs, Keys]:
    path = locate(source)
    if source == "digits":
        digits = read_digits(Reading())
        return digits.inputs, {"sample": list(range(len(digits.labels.values)))}
    if path and path.is_dir() and not (listing := Listing(path)).is_hugging_face:
        if listing.scans and schema.kind != "table":
            return Files.under(path, listing.scans, reading), {"file": listing.scans}
        if table := table_in(listing):
            return _table(table, schema, reading, notes)
    if path is None or path.is_dir():
        inputs, names = huggingface_inputs(path or source, schema.fields)
        return inputs, {"sample": names}
    if decoder_for(path.name):
        return Files.under(path.parent, [path.name], reading), {"file": [path.name]}
    if path.suffix.lower() in SUFFIXES:
        return _table(path, schema, reading, notes)
    if path.suffix.lower() == ".npz":
        return _npz(path)
    raise unknown_format(path)


def _table(path: Path, schema: Schema, reading: Reading, notes: list[str]) -> tuple[Inputs, Keys]:
    values = {*schema.names, *(value for column in schema.columns for value in column.categories)}
    table = read_cells(path, [column.name for column in schema.columns], values)
    ignored = set(map(key_of, listed(reading.ignore)))
    keys: Keys = {"row": table.cells.index.tolist()}
    for key in table.cells:
        if is_identifier(table.titles[key]) or key == key_of(reading.group):
            keys[table.name(key)] = table.cells[key].tolist()
    inputs: Inputs = Features(table, reading)
    if schema.kind == "table":
        _refuse_codes(table, schema)
    else:
        listing = Listing(path.parent)
        others = [key for key in table.titles if key not in ignored]
        if files := named_in(table, others, listing if listing.scans else None, reading):
            inputs, keys["file"] = files, list(files.names)
    notes += table.notes
    return inputs, keys


def _refuse_codes(table: Table, schema: Schema) -> None:
    """Refuse numbers in place of a column's words, which would all count as unknown."""
    for column in schema.columns:
        key, known = key_of(column.name), column.categories
        if key in table.cells and column.features() and known and not any(map(_is_code, known)):
            names = categories(table, key).names
            if names and all(map(_is_code, names)):
                problem = f", where the model knows {some(known)}: write those"
                table.refuse(key, is_filled(table, key), problem)


def _is_code(name: str) -> bool:
    return name.removeprefix("-").isdecimal()


def _far_from_training(rows: torch.Tensor, schema: Schema) -> Iterator[str]:
    numeric = {column.name for column in schema.columns if column.kind == "numbers"}
    medians = rows.median(0).values.tolist()
    for name, seen, median in zip(schema.features, schema.inputs, medians, strict=True):
        typical = seen.mean + median * seen.scale if schema.standardize else median
        if name in numeric and seen.variance and abs(typical - seen.mean) > FAR_APART * seen.scale:
            yield (
                f"{name!r} is about {typical:.4g} here, but its mean in training was "
                f"{seen.mean:.4g}: are the units the same?"
            )


def _npz(path: Path) -> tuple[Inputs, Keys]:
    def choose(keys: list[str]) -> list[str]:
        if len(keys) != 1 and "test_images" not in keys:
            raise ConfigError(f"{path} has {len(keys)} arrays: name the inputs test_images.")
        return keys if len(keys) == 1 else ["test_images"]

    ((name, values),) = open_npz(path, choose).items()
    inputs = Arrays(str(path), channels_first(values, path))
    return inputs, {"sample": [f"{name}[{row}]" for row in range(len(values))]}
