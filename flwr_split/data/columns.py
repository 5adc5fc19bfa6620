"""Reads a column of text cells as numbers or as categories, and refuses what could be either."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flwr_split.data.cells import Table
from flwr_split.data.reading import Reading, fold

_SPREADSHEET_ERRORS = ["#n/a", "#nv", "#null!", "#div/0!", "#value!", "#wert!", "#num!", "#ref!"]
_MISSING = ["", "na", "n/a", "nan", "null", "<na>", ".", "?", *_SPREADSHEET_ERRORS]
_NO_NUMBER = [*_MISSING, "none", "-", "\N{EN DASH}", "\N{EM DASH}"]
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_LIKE_A_NUMBER = rf"[^\w<>]*[0-9][0-9.,{_SPACES}]*(e[-+]?[0-9]+)?[^\w+]*"
_WITH_A_UNIT = r"^[-+]?[0-9][0-9.,]*\s*([^\W\d].*)$"
_OTHER = {".": ",", ",": "."}


class Categories(NamedTuple):
    """Each row's place among the names, or -1 if its cell is missing."""

    codes: NDArray[np.intp]
    names: list[str]


def categories(table: Table, key: str) -> Categories:
    """Read a column as categories."""
    codes, texts = table.column(key).factorize()
    folded = [fold(text) for text in texts.tolist()]
    places = {name: place for place, name in enumerate(sorted(set(folded).difference(_MISSING)))}
    return Categories(np.array([places.get(name, -1) for name in folded])[codes], list(places))


def is_filled(table: Table, key: str) -> NDArray[np.bool_]:
    """Mark the rows whose cell is not missing."""
    return ~table.column(key).str.lower().isin(_MISSING).to_numpy()


class Numbers:
    """Reads a table's numbers. `decimal` settles what a cell such as 1,234 means."""

    def __init__(self, table: Table, reading: Reading) -> None:
        self._table, self._decimal, self._dp = table, reading.decimal, bool(reading.dp_epsilon)

    def are_in(self, key: str) -> bool:
        """Whether anything in a column looks like a number."""
        cells = self._table.column(key)
        if cells.str.fullmatch(_LIKE_A_NUMBER, case=False).any():
            return True
        texts = cells.drop_duplicates()
        units = texts[~texts.str.lower().isin(_NO_NUMBER)].str.extract(_WITH_A_UNIT, expand=False)
        return bool(units.notna().all() and units.nunique() == 1)

    def read(self, key: str, advice: str) -> NDArray[np.float64]:
        """Return a column's numbers, with NaN for missing cells."""
        table, cells = self._table, self._cells(key)
        fits = _fits(cells)
        table.refuse(key, ~fits["."] & ~fits[","], f", which is not a plain number: {advice}")
        marks = [mark for mark, fit in fits.items() if fit.all()]
        if not marks:
            rarer = min(fits.values(), key=lambda fit: (~fit).sum())
            table.refuse(key, ~rarer, ", where others have another decimal mark: use one")
        mark = marks[0]
        if len(marks) > 1 or self._dp:  # With `dp`, no cell may decide how another is read.
            mark = self._settle(key, cells.where(fits["."] & fits[","])) or mark
            table.refuse(key, ~fits[mark], f", where the decimal mark is {mark!r}: set decimal")
        plain = cells.str.replace(f"[{_OTHER[mark]}{_SPACES}]", "", regex=True)
        plain = plain.str.replace(mark, ".").str.removeprefix("+")
        values = plain.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan)
        table.refuse(key, np.abs(values) > np.finfo(np.float32).max, ", which is too large")
        return values

    def _cells(self, key: str) -> Any:
        cells = self._table.column(key).str.lower().str.replace("\N{MINUS SIGN}", "-")
        return cells.mask(cells.isin(_NO_NUMBER))

    def _settle(self, key: str, cells: Any) -> str:
        """Choose the mark, if any, of cells that both would fit. Thousands are never guessed."""
        marked = cells.str.contains("[.,]")
        if not marked.any():
            return ""
        if self._decimal:
            return self._decimal
        usual = {"."} if self._table.separator == "," else set()
        used = {mark for mark in _OTHER if cells.str.contains(mark, regex=False).any()}
        if len(used) > 1 or (usual if self._dp else self._evident or usual) != used:
            problem = ', which could have decimals or thousands: set decimal="." or decimal=","'
            self._table.refuse(key, marked, problem)
        return used.pop()

    @functools.cached_property
    def _evident(self) -> set[str]:
        """The decimal marks that the table's other columns leave no doubt about."""
        found = set()
        for key in self._table.cells:
            marks = [mark for mark, fit in _fits(self._cells(key)).items() if fit.all()]
            found |= set(marks) if len(marks) == 1 else set()
        return found


def _fits(cells: Any) -> dict[str, Any]:
    """Mark the cells that are missing or are numbers, for each decimal mark."""
    fits = {}
    for mark, other in _OTHER.items():
        plain = rf"([0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)(e[-+]?[0-9]+)?"
        grouped = rf"[1-9][0-9]{{0,2}}([{other}{_SPACES}][0-9]{{3}})+([{mark}][0-9]*)?"
        fits[mark] = cells.str.fullmatch(rf"[-+]?({plain}|{grouped})") | cells.isna()
    return fits
