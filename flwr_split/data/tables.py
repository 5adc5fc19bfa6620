"""Reads a plain CSV file: a header line, commas, and decimal points."""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from flwr_split.data.dataset import FEW_VALUES, Arrays, Dataset, Reading, assemble
from flwr_split.errors import ConfigError, did_you_mean, one_line, require

MAX_CATEGORIES = 32
_IDENTIFIER = re.compile(r"(.*[_ -])?id|unnamed: \d+|index")
_MISSING = ["", "na", "n/a", "#n/a", "nan", "null"]
_LIKE_A_NUMBER = r"[^\w<>]*\d[\d.,'\s]*\W*"
_WITH_A_UNIT = r"^[-+]?\d[\d.,]*\s*([^\W\d].*)$"


def read_csv(path: Path, reading: Reading) -> Dataset:
    """Read rows of features and a target. Names and categories are compared in lower case."""
    pandas = require("pandas", "data")
    table = _cells(pandas, path)
    ignored = [name.strip().casefold() for name in reading.ignore.split(",") if name.strip()]
    target = reading.target.strip().casefold()
    for name in (target, *ignored):
        if name not in table:
            problem = (
                f"has no column {name!r}{did_you_mean(name, table)}" if name else "needs a target"
            )
            raise ConfigError(f"{path} {problem}: its columns are {', '.join(table)}.")
    unused = {target, "split", *ignored}
    features: dict[str, Any] = {}
    for name in table:
        if name not in unused and not _IDENTIFIER.fullmatch(name):
            features |= _features(_values(pandas, path, table[name]), path)
    if not features:
        raise ConfigError(f"{path} has no column to learn from besides {target!r}: add some.")
    inputs = np.column_stack(list(features.values()))
    labels = _values(pandas, path, table[target]).to_numpy()
    if reading.task == "auto" and labels.dtype.kind in "if":
        reading = reading._replace(task=_task(path, target, labels))
    train, test = Arrays(inputs, labels), None
    if "split" in table and "split" not in ignored:
        rows, held_out = _split(path, table, reading)
        train = Arrays(inputs[rows], labels[rows])
        test = Arrays(inputs[held_out], labels[held_out]) if held_out.any() else None
    else:
        reading.choose_held_out(str(path), ())
    return assemble(str(path), train, test, reading.task, features=tuple(features))


def _cells(pandas: Any, path: Path) -> Any:
    """Return the cells as text, indexed by line number, without empty rows and columns."""
    options = {"header": None, "dtype": str, "keep_default_na": False, "skip_blank_lines": False}
    advice = "save it as UTF-8, with commas, and with the column names on the first line"
    try:
        with warnings.catch_warnings(action="error"):
            cells = pandas.read_csv(path, **options).fillna("")
    except (OSError, ValueError, Warning) as error:
        raise ConfigError(f"{path} cannot be read ({one_line(error)}): {advice}.") from None
    cells = cells.apply(lambda column: column.str.strip().str.casefold())
    cells.index += 1
    cells = cells.loc[(cells != "").any(axis=1), (cells != "").any(axis=0)]
    if cells.shape[0] < 2 or cells.shape[1] < 2:
        raise ConfigError(f"{path} is not a table of several columns and rows: {advice}.")
    names = [name or f"unnamed: {place}" for place, name in enumerate(cells.iloc[0])]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"{path} has two columns named {twice[0]!r}: rename one.")
    if odd := [name for name in names[1:] if name.startswith("unnamed: ")]:
        raise ConfigError(f"{path} has no name for column {names.index(odd[0]) + 1}: {advice}.")
    return cells.iloc[1:].set_axis(names, axis=1)


def _values(pandas: Any, path: Path, column: Any) -> Any:
    """Return a column as numbers, or as text if nothing in it looks like a number."""
    numbers = pandas.to_numeric(column, errors="coerce")
    units = column.str.extract(_WITH_A_UNIT, expand=False)
    one_unit = units.notna().all() and units.nunique() == 1
    numeric = numbers.notna().any() or one_unit or column.str.fullmatch(_LIKE_A_NUMBER).any()
    wrong = ~np.isfinite(numbers) if numeric else column.isin(_MISSING)
    if wrong.any():
        line = wrong.idxmax()
        found = "no value" if column[line] in _MISSING else f"{column[line]!r}, not a plain number,"
        raise ConfigError(
            f"{path} has {found} in line {line}, column {column.name!r}: correct the cell, drop "
            "the row or, if it is a feature, list the column under ignore."
        )
    return numbers if numeric else column


def _features(column: Any, path: Path) -> dict[str, Any]:
    if column.dtype.kind in "iuf":
        return {column.name: column.to_numpy(float)}
    categories = sorted(column.unique())
    if len(categories) > MAX_CATEGORIES or len(categories) == len(column):
        raise ConfigError(
            f"{path} has {len(categories)} different texts in the column {column.name!r}, too many "
            f'for categories: set ignore="{column.name}".'
        )
    # The first category needs no column. With one, a head could be inverted though narrow.
    return {f"{column.name}={name}": (column == name).to_numpy(float) for name in categories[1:]}


def _task(path: Path, target: str, labels: Any) -> str:
    """Text has no dtypes, so the values must tell classes from quantities."""
    values = np.unique(labels)
    numbered = values[0] in (0, 1) and bool((np.diff(values) == 1).all())
    if numbered and len(values) <= FEW_VALUES:
        return "classification"
    if (values % 1).any() or (len(values) > FEW_VALUES and not numbered):
        return "regression"
    raise ConfigError(
        f"The column {target!r} of {path} could hold classes or quantities: set "
        'task="classification" or task="regression".'
    )


def _split(path: Path, table: Any, reading: Reading) -> tuple[Any, Any]:
    parts = table["split"].replace("validation", "val")
    if (odd := ~parts.isin(["train", "val", "test"])).any():
        raise ConfigError(
            f"{path} has {parts[odd.idxmax()]!r} in line {odd.idxmax()}, column 'split': write "
            'train, val or test, or set ignore="split".'
        )
    held_out = reading.choose_held_out(str(path), set(parts))
    return (parts == "train").to_numpy(), (parts == held_out).to_numpy()
