"""Finds the table in a CSV, TSV, Excel or Parquet file, and returns its cells as text."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from flwr_split.data.reading import fold, key_of, name_of
from flwr_split.data.schema import some
from flwr_split.errors import ConfigError, did_you_mean, one_line, require

SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_HEADER_WITHIN = 50  # Rows.
_CHUNK = 20_000
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|mean|average|median)( \(.*\))?:?")
_LIKE_THOUSANDS = r"^(-?[0-9]{1,3}\.[0-9]{3})$"

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    """`cells` is a DataFrame of text, by row number in the file and by column key."""

    path: Path
    cells: Any
    titles: dict[str, str]
    separator: str = ""
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.cells)

    def name(self, key: str) -> str:
        """Return a column's name, as it is shown."""
        return name_of(self.titles[key])

    def find(self, title: str, advice: str) -> str:
        """Return the key of a column that has to be there."""
        if key_of(title) not in self.titles:
            names = list(map(self.name, self.titles))
            raise ConfigError(
                f"{self.path} has no column {title!r}{did_you_mean(name_of(title), names)}, only "
                f"{some(names, 30)}: {advice}."
            )
        return key_of(title)

    def column(self, key: str) -> Any:
        """Return a column's cells."""
        if key not in self.cells:
            raise ConfigError(
                f"{self.path} has neither numbers nor text in the column {self.name(key)!r}: list "
                "it under ignore or, for a Hugging Face data set, give its folder."
            )
        return self.cells[key]

    def take(self, rows: Any) -> "Table":
        """Return the rows that a mask chooses."""
        return replace(self, cells=self.cells[rows])

    def place(self, sample: int) -> str:
        """Say where a sample is."""
        return f"{self.path}, row {self.cells.index[sample]},"

    def refuse(self, key: str, wrong: Any, problem: str) -> None:
        """Raise an error about the first of a column's cells that a mask marks, if any."""
        if wrong.any():
            sample = int(wrong.argmax())
            cell = self.cells[key].iloc[sample]
            found = repr(cell[:60]) if cell else "no value"
            raise ConfigError(
                f"{self.place(sample)} has {found} in the column {self.name(key)!r}{problem}."
            )


def read_cells(path: Path, expected: Collection[str], values: Collection[str] = ()) -> Table:
    """Read a table. Its header is the row that has the most of the `expected` titles.

    `values` are known categories, which do not mark a row of totals even if one is "average".
    """
    keys = set(map(key_of, expected))
    reader = {".xlsx": _read_workbook, ".parquet": _read_parquet}.get(path.suffix.lower())
    try:
        table = (reader or _read_text)(path, keys)
    except UnicodeDecodeError:
        raise ConfigError(f'{path} is not UTF-8 text: save it as "CSV UTF-8".') from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror or error}.") from None
    if not len(table):
        raise ConfigError(f"{path} has no rows below its column names: export it again.")
    _refuse_totals(table, values)
    return table


def _read_text(path: Path, keys: set[str]) -> Table:
    with path.open(encoding="utf-8-sig", newline="") as file:
        start = list(itertools.islice(file, _HEADER_WITHIN))

        def fit(separator: str) -> tuple[int, int]:
            rows = _rows(path, start, separator, strict=False)
            return max((_fit(cells, keys) for _, cells in rows), default=(0, 0))

        separator = max(",;\t|", key=fit)
        rows = _rows(path, itertools.chain(start, file), separator, strict=True)
        return _assemble(path, rows, keys, separator)


def _rows(path: Path, lines: Iterable[str], separator: str, strict: bool) -> Iterator[Row]:
    """Yield the rows that are not empty, each with the line on which it starts."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(
            f"{path}, row {line}, cannot be read ({error}): check its quotation marks."
        ) from None


def _read_workbook(path: Path, keys: set[str]) -> Table:
    library = require("python_calamine", "data")
    sheets: dict[str, list[Row]] = {}
    try:
        with path.open("rb") as file, library.load_workbook(file) as book:
            for name in book.sheet_names:
                sheet = book.get_sheet_by_name(name, load_merged_cells=False)
                values = sheet.to_python(skip_empty_area=False)
                rows = enumerate(([*map(_as_text, row)] for row in values), start=1)
                sheets[name] = [row for row in rows if any(map(str.strip, row[1]))]
    except library.CalamineError as error:
        raise ConfigError(f"{path} is not an Excel workbook ({error}): save it again.") from None
    fits = {
        name: max((_fit(cells, keys) for _, cells in rows[:_HEADER_WITHIN]), default=(0, 0))
        for name, rows in sheets.items()
    }
    best = max(fits, key=fits.__getitem__)
    found, width = fits[best]
    # A narrow sheet that has the same titles is likely to be their legend.
    alike = [name for name, fit in fits.items() if fit[0] == found and fit[1] > width / 2]
    if found and len(alike) > 1:
        raise ConfigError(
            f"{path} has the wanted columns on several sheets ({some(alike)}): save the one that "
            "you mean as a file of its own."
        )
    table = _assemble(path, iter(sheets[best]), keys, "")
    if len(sheets) > 1:
        table.notes.append(f"Only the sheet {best!r} is read.")
    return table


def _as_text(value: object) -> str:
    """Write a typed cell so that its decimal point cannot be taken to group thousands."""
    if not isinstance(value, float):
        return str(value)
    text = repr(value).removesuffix(".0")
    return text + "0" * (text[-4:-3] == "." and "e" not in text)


def _read_parquet(path: Path, _: set[str]) -> Table:
    arrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    try:
        with parquet.ParquetFile(path) as file:
            typed = file.read()
    except arrow.ArrowException as error:
        raise ConfigError(f"{path} is not a Parquet file ({one_line(error)[:200]}).") from None
    titles = _titles(path, typed.column_names)
    cells = require("pandas", "data").DataFrame(index=range(1, len(typed) + 1))
    for key, column in zip(titles, typed.columns, strict=True):
        try:
            text = column.cast(arrow.string()).fill_null("").to_pandas().str.strip()
        except arrow.ArrowException:
            continue  # `Table.column` says so, if the column is wanted.
        if arrow.types.is_floating(column.type) or arrow.types.is_decimal(column.type):
            text = text.mask(text.str.match(_LIKE_THOUSANDS), text + "0")
        cells[key] = text.array
    return Table(path, cells, titles)


def _fit(cells: list[str], keys: set[str]) -> tuple[int, int]:
    """Rate a row as the header: by the expected titles that it has, then by its width."""
    found = len(keys.intersection(map(key_of, cells)))
    return found, max(place for place, cell in enumerate(cells, 1) if cell.strip())


def _assemble(path: Path, rows: Iterator[Row], keys: set[str], separator: str) -> Table:
    pandas = require("pandas", "data")
    start = list(itertools.islice(rows, _HEADER_WITHIN))
    if not start:
        raise ConfigError(f"{path} is empty: export it again.")
    above = max(range(len(start)), key=lambda place: _fit(start[place][1], keys))
    line, header = start[above]
    widths = Counter(len(cells) for _, cells in start[above + 1 :])
    width = max(widths, key=widths.__getitem__, default=len(header))
    if width < _fit(header, keys)[1] or len(header) in widths:
        width = len(header)
    rows, chunks = itertools.chain(start[above + 1 :], rows), []
    while chunk := dict(itertools.islice(rows, _CHUNK)):
        for number, row in chunk.items():
            if len(row) != width:
                raise ConfigError(
                    f"{path}, row {number}, has {len(row)} cell(s), but the header in row {line} "
                    f"has {len(header)}: remove the row, or put quotes around cells that hold "
                    f"{separator!r}."
                )
        chunks.append(pandas.DataFrame(list(chunk.values()), list(chunk), dtype="str"))
    if not chunks:
        return Table(path, pandas.DataFrame(), {})
    cells = pandas.concat(chunks).apply(lambda column: column.str.strip())
    if len(header) == width - 1 and (cells[width - 1] != "").all():
        raise ConfigError(
            f"{path} has one more cell in each row than names in row {line}, as R's write.table "
            "saves it: use row.names=FALSE, or add the name that is missing."
        )
    header = [title.strip() for title in [*header, *[""] * width][:width]]
    places = [place for place in range(width) if header[place] or (cells[place] != "").any()]
    # An unnamed first column is the row numbers that pandas and R write.
    if unnamed := [place for place in places[1:] if not header[place]]:
        raise ConfigError(
            f"{path}, row {(cells[unnamed[0]] != '').idxmax()}, has a value in column "
            f"{unnamed[0] + 1}, which has no name in row {line}: name the column or remove it."
        )
    titles = _titles(path, [header[place] or f"unnamed: {place}" for place in places])
    notes = [f"The column names are in row {line}; what is above is skipped."] if above else []
    return Table(path, cells[places].set_axis(list(titles), axis=1), titles, separator, notes)


def _titles(path: Path, header: list[str]) -> dict[str, str]:
    titles: dict[str, str] = {}
    for title in header:
        if key_of(title) in titles:
            raise ConfigError(f"{path} has two columns named {name_of(title)!r}: rename one.")
        titles[key_of(title)] = title
    return titles


def _refuse_totals(table: Table, values: Collection[str]) -> None:
    for _, row in table.cells.tail(3).iterrows():
        for key, cell in row.items():
            marks = _TOTAL.fullmatch(fold(cell)) and fold(cell) not in values
            if marks and (same := table.cells[key] == cell).sum() == 1:
                table.refuse(key, same, ", so it is a summary and not a sample: remove the row")
