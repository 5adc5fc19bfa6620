"""What a report is made of. All text is plain, and the page's template escapes it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Note:
    """A sentence or two. An `alert` stands out."""

    text: str
    alert: bool = False


@dataclass(frozen=True)
class Table:
    """Headings, then rows. The first `words` columns hold text, and the others numbers."""

    rows: list[list[str]]
    caption: str = ""
    words: int = 1
    marked: tuple[int, ...] = ()  # Rows that stand out.


@dataclass(frozen=True)
class Facts:
    """Names and their values. `large` ones are headline figures."""

    values: dict[str, str]
    large: bool = False


@dataclass(frozen=True)
class Chart:
    """A figure, which is also saved under its `name`."""

    name: str
    caption: str
    figure: "Figure"


@dataclass(frozen=True)
class Picture:
    """A PNG image that goes into the page alone."""

    caption: str
    png: bytes


@dataclass(frozen=True)
class Fold:
    """Blocks that the reader can open and close."""

    title: str
    blocks: "list[Block]"
    is_open: bool = False


Block: TypeAlias = Note | Table | Facts | Chart | Picture | Fold
