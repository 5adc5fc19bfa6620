"""A table's roles: its labels, split and patients, and the columns that are features."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flwr_split.data.cells import Table, read_cells
from flwr_split.data.columns import Categories, Numbers, categories, is_filled
from flwr_split.data.dataset import Records
from flwr_split.data.files import Files, Listing, named_in
from flwr_split.data.given import Given
from flwr_split.data.labels import FEW_VALUES, SET_TASK, Labels
from flwr_split.data.patients import (
    numbers_rows,
    patient_column,
    patients_in_column,
    patients_in_names,
)
from flwr_split.data.reading import Reading, is_identifier, key_of, listed, split_of
from flwr_split.data.schema import Cohort, Column, Schema, clamp, some
from flwr_split.data.suspects import coded_as_missing, count_records, repeats
from flwr_split.errors import ConfigError

MAX_CATEGORIES = 32
_CODED = ", which looks like a code for a missing value: empty such cells, or list it under keep"
_NOT_A_NUMBER = "correct the cell, or list the column under categorical or ignore"


def read_table(path: Path, reading: Reading, listing: Listing | None = None) -> Records:
    """Read a table of features, or one that labels the images or volumes which it names."""
    title = reading.target or "label"
    table = read_cells(path, [title])
    target = table.find(title, "set target to the column to predict")
    ignored = set(map(key_of, listed(reading.ignore)))
    if not reading.one_of_several:
        for name in listed(reading.ignore):
            table.find(name, "correct it under ignore")
    if not (labelled := is_filled(table, target)).any():
        raise ConfigError(f"{path} has no values in the column {title!r}: fill them in.")
    if not labelled.all():
        table.notes.append(f"Left out for want of a label: {_rows(table, ~labelled)}.")
    table, held_out = _split(table.take(labelled), reading, ignored | {target})
    coded = Given(reading).categories(table.titles)
    reading = reading._replace(categorical=",".join([reading.categorical, *coded]))
    group = patient_column(table, reading, target)
    others = [key for key in table.titles if key not in {target, *ignored}]
    files = named_in(table, others, listing, reading)
    groups = _patients(table, group, files, reading)
    labels = _labels(table, target, reading)
    others = [key for key in others if key not in ("split", group)]
    inputs = files or _features(table, others, labels, reading)
    return Records(str(path), inputs, labels, held_out, groups, table.notes)


class Features:
    """The columns that a model learns from. Each is read as the schema says."""

    def __init__(self, table: Table, reading: Reading) -> None:
        self._table, self._reading = table, reading
        self._numbers, self._given = Numbers(table, reading), Given(reading)
        self._categorical = set(map(key_of, listed(reading.categorical)))
        self._found: dict[str, NDArray[np.float64] | Categories] = {}

    def add(self, key: str, labels: Labels) -> None:
        """Read a column as what it seems to be."""
        table, reading = self._table, self._reading
        categorical = key in self._categorical
        vouched_for = categorical or key in map(key_of, listed(reading.keep))
        if not categorical and (self._given.bounds_name(key) or self._numbers.are_in(key)):
            self._found[key] = numbers = self._numbers.read(key, _NOT_A_NUMBER)
            if not vouched_for and count_records(numbers):
                raise ConfigError(
                    f"{table.path} has what look like identifiers in the column "
                    f"{table.name(key)!r}: list it under ignore or, if it is a feature, under keep."
                )
            if not vouched_for:
                table.refuse(key, coded_as_missing(numbers), _CODED)
            self._refuse_label(key, numbers, labels)
            return
        self._found[key] = found = categories(table, key)
        if not vouched_for and len(found.names) > min(MAX_CATEGORIES, max(4, len(table) / 2)):
            raise ConfigError(
                f"{table.path} has {len(found.names):,} different texts in the column "
                f"{table.name(key)!r}, as identifiers, dates and free text do: list it under "
                "ignore or, if they are categories, under categorical."
            )
        if not labels.regression:
            self._refuse_label(key, np.where(found.codes < 0, np.nan, found.codes), labels)

    def _refuse_label(self, key: str, values: NDArray[Any], labels: Labels) -> None:
        if key not in map(key_of, listed(self._reading.keep)) and repeats(values, labels):
            raise ConfigError(
                f"{self._table.path} has the target again in the column {self._table.name(key)!r}: "
                "list it under ignore or, if it is known before the target is, under keep."
            )

    def describe(self, cohort: Cohort, given: Given) -> dict[str, Any]:
        """Return the columns, in the order of their names."""
        columns, known = [], given.categories(self._table.titles)
        for key, values in sorted(self._found.items()):
            column = Column(name=(name := self._table.name(key)), kind="empty")
            if not isinstance(values, Categories):
                column.kind, column.moments = (
                    "numbers",
                    given.moments(name) or cohort.moments(values),
                )
            elif key in known:
                column.kind, column.categories = "categories", dict.fromkeys(known[key], 1)
            elif not values.names and key not in self._categorical:
                if moments := given.moments(name):
                    column.kind, column.moments = "numbers", moments
            elif not given.lacks("categories", f"{name}:A|B") and values.names:
                counts = zip(
                    values.names, cohort.counts(values.codes, len(values.names)), strict=True
                )
                column.kind, column.categories = "categories", {v: n for v, n in counts if n}
            columns.append(column)
        absent = [n for n in listed(self._reading.ignore) if key_of(n) not in self._table.titles]
        shape = [sum(len(column.features()) for column in columns)]
        return {"kind": "table", "shape": shape, "columns": columns, "absent": absent}

    def encode(self, schema: Schema, notes: list[str]) -> Tensor:
        """Return the rows. What is missing or unknown becomes the schema's mean."""
        table = self._table
        schema.require("table", table.path)
        if not schema.features:
            raise ConfigError(f"{table.path} has no column to learn from: add some.")
        inputs, start = np.empty((len(table), len(schema.features)), np.float32), 0
        for column in schema.columns:
            if not (moments := list(column.features().values())):
                notes.append(f"The column {column.name!r} is not used: too few rows differ in it.")
                continue
            values = self._values(table.find(column.name, "the model needs it"), column)
            values, outside = clamp(values, moments)
            if outside.any():
                notes.append(f"{column.name!r} is clamped to its bounds: {_rows(table, outside)}.")
            means = np.array([m.mean for m in moments])
            if (gaps := np.isnan(values[:, 0])).any():
                what = "missing" if column.kind == "numbers" else "missing, rare or unknown"
                middle = "middle" if column.moments.bounds else "mean"
                notes.append(
                    f"The {middle} stands in where {column.name!r} is {what}: {_rows(table, gaps)}."
                )
                values = np.where(gaps[:, None], means, values)
            if schema.standardize:
                values = (values - means) / [m.scale for m in moments]
            inputs[:, start : start + len(moments)] = values
            start += len(moments)
        return torch.from_numpy(inputs)

    def _values(self, key: str, column: Column) -> NDArray[Any]:
        found = self._found.get(key)
        if column.kind == "numbers":
            if not isinstance(found, np.ndarray):
                found = self._numbers.read(key, "correct the cell")
            return found[:, None]
        codes, names = found if isinstance(found, Categories) else categories(self._table, key)
        agreed = {name: place for place, name in enumerate(sorted(column.categories))}
        places = np.array([*(agreed.get(name, -1) for name in names), -1])[codes, None]
        return np.where(places < 0, np.nan, places == np.arange(1, len(agreed)))


def _features(table: Table, keys: list[str], labels: Labels, reading: Reading) -> Features:
    features = Features(table, reading)
    named = [*listed(reading.keep), *listed(reading.categorical)]
    kept = {table.find(name, "correct it under keep or categorical") for name in named}
    identifiers = [key for key in keys if is_identifier(table.titles[key]) and key not in kept]
    if identifiers:
        table.notes.append(f"Left out as identifiers: {', '.join(map(table.name, identifiers))}.")
    for key in keys:
        if key not in identifiers:
            features.add(key, labels)
    return features


def _rows(table: Table, mask: NDArray[np.bool_]) -> str:
    return f"{mask.sum():,} row(s) ({some(table.cells.index[mask][:6])})"


def _labels(table: Table, key: str, reading: Reading) -> Labels:
    numbers, task = Numbers(table, reading), Given(reading).task(key)
    if task == "classification" or reading.classes or not numbers.are_in(key):
        return Labels.of_texts(table.column(key).tolist(), table.place, reading)
    values = numbers.read(key, 'correct the cell, or set task="classification"')
    table.refuse(key, np.isnan(values), ", which is not a number: correct the cell or empty it")
    if key not in map(key_of, listed(reading.keep)):
        table.refuse(key, coded_as_missing(values), _CODED)
    found, quantities = (
        np.unique(values),
        Labels(values[:, None], table.place, title=table.name(key)),
    )
    if task == "regression" or (found % 1).any():
        return quantities
    if found[0] >= -1 and found[-1] <= FEW_VALUES:  # A site may lack some of the classes.
        return Labels.of_texts(values.astype(int).astype(str).tolist(), table.place, reading)
    if len(found) > FEW_VALUES and (found[0] > 1 or (np.diff(found) > 1).any()):
        return quantities
    raise ConfigError(
        f"The column {table.name(key)!r} of {table.path} could hold classes or quantities: "
        f"{SET_TASK}."
    )


def _split(table: Table, reading: Reading, taken: set[str]) -> tuple[Table, Any]:
    """Return the rows that the run uses, and which of them the table says to hold out."""
    if "split" not in table.titles or "split" in taken:
        reading.choose_held_out(str(table.path), ())
        return table, None
    codes, names = categories(table, "split")
    parts = np.array([split_of(name) or "" for name in [*names, ""]])[codes]
    table.refuse("split", parts == "", ': write train, val or test, or set ignore="split"')
    held_out = reading.choose_held_out(str(table.path), set(np.unique(parts)))
    used = (parts == "train") | (parts == held_out)
    if not used.all():
        table.notes.append(f"Not used, being in another split: {_rows(table, ~used)}.")
    return table.take(used), (parts == held_out)[used]


def _patients(
    table: Table, key: str | None, files: Files | None, reading: Reading
) -> NDArray[Any] | None:
    found = patients_in_column(table, key) if key else None
    if files and not reading.group and (not key or numbers_rows(table, key)):
        named = patients_in_names(files.names, table.notes)
        found = found if named is None else named
    if found is None and not reading.group:
        table.notes.append("No column names the patient, so each row counts as one: see group.")
    if not files:
        return found
    _, first, file = np.unique(files.names, return_index=True, return_inverse=True)
    if found is None:
        return file
    if key:
        problem = ", but an earlier row gives its file to another: set group, or remove one row"
        table.refuse(key, found != found[first][file], problem)
    return found
