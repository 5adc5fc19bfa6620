"""What all figures share: their look, and text that is never taken for a formula."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from flwr_split.errors import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222")
"""Okabe and Ito's palette for colour-blind readers, without its faint yellow."""

WIDTH = 7.0
_STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#777777",
    "axes.formatter.useoffset": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 10,
    "grid.color": "#E8E8E8",
    "legend.fontsize": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "text.parse_math": False,
}


@contextmanager
def styled() -> Iterator[None]:
    """Draw and render within this block, whatever the user's own matplotlib settings are."""
    require("matplotlib", "plots")
    style = require("matplotlib.style", "plots")
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        yield


def new_figure(height: float) -> "Figure":
    """Return an empty figure of the common width, with its height in inches."""
    figure: Figure = require("matplotlib.figure", "plots").Figure(
        (WIDTH, height), layout="constrained"
    )
    return figure


def label(text: str, width: int = 36) -> str:
    """Return a user's text in at most three short lines."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    if len(text) > 3 * width - 12:  # Names differ most at their ends.
        text = f"{text[:width]}…{text[-width:]}"
    return textwrap.fill(text, width, break_on_hyphens=False)


def add_legend(figure: "Figure", handles: Sequence[Any], names: Sequence[str]) -> None:
    """Put a legend under the axes, and make the figure taller by as much."""
    texts = [label(name, 44) for name in names]
    longest = max(len(line) for text in texts for line in text.split("\n"))
    most = max(2, 96 // (longest + 9))
    rows = -(-len(texts) // most)
    # A label that starts with an underscore would be left out, so the texts are set afterwards.
    legend = figure.legend(
        handles,
        ["name"] * len(texts),
        loc="outside lower center",
        ncols=-(-len(texts) // rows),
        handlelength=2.8,
    )
    for place, text in zip(legend.get_texts(), texts, strict=True):
        place.set_text(text)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def name_rows(axes: "Axes", names: Sequence[str]) -> None:
    """Name the rows of a horizontal chart, from the top."""
    axes.set_yticks(range(len(names)), [label(name) for name in names], fontsize=9)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")


def rows_height(names: Sequence[str]) -> float:
    """Return the inches that a horizontal chart needs for rows with these names."""
    return len(names) * (0.22 + 0.12 * max(label(name).count("\n") for name in names))


def render(figure: "Figure") -> dict[str, bytes]:
    """Return a figure as "png" and as "pdf"."""
    figure.savefig(png := io.BytesIO(), format="png", dpi=170)
    figure.set_layout_engine(None)  # The layout is slow, and is done.
    figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}
