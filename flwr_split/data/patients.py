"""Finds each sample's patient, in a table's column or in the path of its file."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_split.data.cells import Table
from flwr_split.data.columns import categories, is_filled
from flwr_split.data.reading import Reading, key_of, listed, names_a_case, names_a_patient

_FEWEST_TO_TELL = 10  # Fewer folders or studies are more likely to be kinds than patients.
_IN_A_PATH = re.compile(
    r"(?<![a-z])sub-(?P<bids>[a-z0-9]+)"
    r"|((?<![a-z])(patient|subject|subj|sub|participant|person|case|pat)|(?<![^/])p)"
    r"([ _-][a-z]?)?(?P<number>[0-9]+)"
)


def patient_column(table: Table, reading: Reading, target: str) -> str | None:
    """Return the column that names the patient or, failing that, a case or a study."""
    if reading.group:
        return None if reading.group == "none" else table.find(reading.group, "correct group")
    taken = {target, *map(key_of, listed(f"{reading.keep},{reading.categorical}"))}
    keys = [key for key in sorted(table.cells) if key not in taken]
    found = [key for key in keys if names_a_patient(key) and is_filled(table, key).any()]
    if all(numbers_rows(table, key) for key in found):
        found += [
            key
            for key in filter(names_a_case, keys)
            if is_filled(table, key).all() and table.cells[key].nunique() >= _FEWEST_TO_TELL
        ]
    return min(found, key=lambda key: table.cells[key].nunique(), default=None)


def numbers_rows(table: Table, key: str) -> bool:
    """Whether a column that could name the patient may be no more than the row's number."""
    return key in ("id", "recordid") and table.cells[key].is_unique


def patients_in_column(table: Table, key: str) -> NDArray[Any]:
    """Return a number for each row's patient."""
    codes, names = categories(table, key)
    table.refuse(key, codes < 0, ', which names the patient: fill it in, or set group="none"')
    table.notes.append(f"Rows with the same {table.name(key)!r} are held out together.")
    # A spreadsheet drops leading zeros.
    return np.unique([name.lstrip("0") for name in names], return_inverse=True)[1][codes]


def patients_in_names(paths: Sequence[str], notes: list[str]) -> NDArray[Any] | None:
    """Return the patients that paths such as `sub-01_T1w.nii` name, if any has several."""
    found = [_IN_A_PATH.search(path.casefold()) for path in paths]
    if not (example := next(filter(None, found), None)):
        return None
    names = [m and (m["bids"] or m["number"]).lstrip("0") for m in found]
    patients = np.array([f"/{p}" if n is None else n for p, n in zip(paths, names, strict=True)])
    if len(set(patients)) in (1, len(set(paths))):  # One for all is only the start of a name.
        return None
    notes.append(f"Files whose paths name one patient, as {example[0]!r}, are held out together.")
    return patients


def patients_in_folders(paths: Sequence[str], notes: list[str]) -> NDArray[Any] | None:
    """Take the outermost level with many folders for patients. Paths start within a class."""
    folders = [path.split("/")[:-1] for path in paths]
    for level in range(max(map(len, folders), default=0)):
        if len({parts[level] for parts in folders if parts[level:]}) >= _FEWEST_TO_TELL:
            notes.append("The folders within the classes are patients, held out as a whole.")
            return np.array([p[level] if p[level:] else f"/{n}" for n, p in enumerate(folders)])
    return None
