"""Draws inputs, their activations and what was rebuilt from those, side by side."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from flwr_split.audit.reconstruction import Reconstruction
from flwr_split.errors import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RECORDS = 6
_TABLE_RECORDS = 20
_COLUMNS = 30
_CHANNELS = 16
_NAME = 28


def draw(
    found: Reconstruction, classes: Sequence[str] = (), columns: Sequence[str] = ()
) -> "Figure":
    """Return a matplotlib figure of the first few records, which are real ones.

    `classes` and `columns` name the labels and a table's features. A volume is shown by its
    middle slice, and a feature map by up to 16 of its channels.
    """
    figure = require("matplotlib.figure", "plots").Figure(layout="constrained", dpi=130)
    r2 = found.scores["r2"]
    figure.suptitle(
        f"Real records: handle like the data itself\nR² {r2.value:.2f} "
        f"({r2.low:.2f} to {r2.high:.2f}) on {found.records:,} records; the mean input scores 0",
        fontsize=10,
    )
    if found.inputs.ndim == 2:
        axes = _table(figure, found, columns)
    else:
        axes = _records(figure, found, classes)
    for panel, title in zip(axes, ("Input", "What the server sees", "Rebuilt"), strict=True):
        panel.set_title(title, fontsize=10)
    return figure


def _records(figure: "Figure", found: Reconstruction, classes: Sequence[str]) -> Any:
    signals = found.inputs.ndim == 3
    figure.set_size_inches(10 if signals else 6, 1.8 * _RECORDS + 0.8)
    grid = figure.subplots(_RECORDS, 3, subplot_kw={"xticks": [], "yticks": []})
    for number, (left, middle, right) in enumerate(grid):
        record, seen = found.inputs[number], found.activations[number]
        low, span = record.min(), (record.max() - record.min()).clamp(min=1e-12)
        for panel, values in ((left, record), (right, found.rebuilt[number])):
            values = (values - low) / span
            if signals:
                panel.plot(values[:_CHANNELS].T.numpy(), linewidth=0.8)
                panel.set_ylim(-0.1, 1.1)
            else:
                planes = _planes(values).clamp(0, 1)
                image = planes.permute(1, 2, 0) if len(planes) == 3 else _tiled(planes)
                panel.imshow(image.numpy(), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        feature_map = _tiled(_planes(seen)) if seen.ndim > 2 else torch.atleast_2d(seen)
        aspect = "equal" if seen.ndim > 2 else "auto"
        middle.imshow(feature_map.numpy(), aspect=aspect, interpolation="nearest")
        if classes:
            left.set_ylabel(
                _short(classes[int(found.labels[number])]), parse_math=False, fontsize=8
            )
    return grid[0]


def _table(figure: "Figure", found: Reconstruction, columns: Sequence[str]) -> Any:
    """Draw a record in each column, and the best rebuilt features first."""
    inputs, rebuilt = _standardized(found.inputs), _standardized(found.rebuilt, found.inputs)
    varied = inputs.var(0) > 0
    r2 = torch.where(varied, 1 - (rebuilt - inputs).square().sum(0) / inputs.square().sum(0), 0)
    best = r2.argsort(descending=True, stable=True)[:_COLUMNS]
    seen = _standardized(found.activations.flatten(1))[:, :_COLUMNS]
    figure.set_size_inches(11, 2.2 + 0.22 * len(best))
    axes = figure.subplots(1, 3, subplot_kw={"xticks": [], "yticks": []})
    for panel, values in zip(axes, (inputs[:, best], seen, rebuilt[:, best]), strict=True):
        shown = values[:_TABLE_RECORDS].T.numpy()
        image = panel.imshow(shown, cmap="RdBu_r", vmin=-3, vmax=3, aspect="auto")
        panel.set_xlabel(f"{shown.shape[1]} records", fontsize=8)
    figure.colorbar(image, ax=axes, label="deviations from the mean")
    names = [_short(columns[n]) if columns else f"feature {n}" for n in best.tolist()]
    axes[0].set_yticks(range(len(best)), names, parse_math=False, fontsize=8)
    axes[2].set_yticks(range(len(best)), [f"R² {value:.2f}" for value in r2[best]], fontsize=8)
    axes[2].yaxis.tick_right()
    return axes


def _standardized(values: Tensor, like: Tensor | None = None) -> Tensor:
    like = values if like is None else like
    return (values - like.mean(0)) / like.std(0).clamp(min=1e-12)


def _planes(values: Tensor) -> Tensor:
    """Return channels of pictures, taking the middle slice along any further dimension."""
    while values.ndim > 3:
        values = values[..., values.shape[-1] // 2]
    return values


def _tiled(planes: Tensor) -> Tensor:
    """Lay the first channels out in a square."""
    planes = planes[:_CHANNELS]
    across = math.ceil(math.sqrt(len(planes)))
    blanks = planes.new_full((-len(planes) % across, *planes.shape[1:]), np.nan)
    rows = torch.cat([planes, blanks]).split(across)
    return torch.vstack([torch.hstack(list(row)) for row in rows])


def _short(name: str) -> str:
    return name if len(name) <= _NAME else f"{name[: _NAME - 1]}…"
