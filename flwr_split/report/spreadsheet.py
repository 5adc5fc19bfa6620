"""CSV that is safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable
from typing import Any, TextIO

_FORMULA = re.compile(r"(?!-[0-9]+$)\s*[-+=@]")


def write_rows(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    """Write CSV in which no text can be taken for a formula."""
    writer = csv.writer(file, lineterminator="\n")
    for row in rows:
        writer.writerow(f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in row)
