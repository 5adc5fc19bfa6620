"""Describes in words how a data set was read."""

from collections.abc import Iterator

import numpy as np

from flwr_split.data import Records, Schema
from flwr_split.data.schema import Column, Moments, some

_KINDS = {"table": "a table", "arrays": "arrays", "images": "images", "volumes": "NIfTI volumes"}


def overview(records: Records, told: Schema) -> list[str]:
    """Return the lines of `flwr-split check`. `told` is what would leave the site."""
    own = records.describe()
    notes = records.inspect(own)
    lines = [f"Read as {_KINDS[own.kind]}."]
    for name, rows in (("Training", records.train), ("Held out", records.test)):
        patients = len(np.unique(records.patients[rows]))
        of_whom = f" of {patients:,} patients" if patients < len(rows) else ""
        lines.append(f"{name}: {len(rows):,} samples{of_whom}")
    lines += [*_labels(records, own), *_inputs(own), *notes, *_kept_back(own, told)]
    return [records.source, *(f"  {line}" for line in lines)]


def _labels(records: Records, schema: Schema) -> Iterator[str]:
    if schema.regression:
        yield f"Target: {'; '.join(map(_spread, schema.targets))}"
        return
    counts = np.bincount(
        records.labels.encode(schema, records.train, []).numpy(), minlength=schema.outputs
    )
    classes = zip(schema.names or range(schema.outputs), counts, strict=True)
    yield f"Classes: {some((f'{name} ({count:,})' for name, count in classes), 50)}"
    if np.count_nonzero(counts) < 2:
        yield "There is only one class here: other sites must have the rest."


def _inputs(schema: Schema) -> Iterator[str]:
    if schema.kind == "table":
        yield "Features, in the training rows:"
        width = max(len(column.name) for column in schema.columns)
        yield from (f"  {column.name:{width}}  {_column(column)}" for column in schema.columns)
        return
    yield f"Inputs: {'x'.join(map(str, schema.shape))}, channels first"
    if schema.fields:
        yield f"Made of the columns {some(schema.fields, 50)}."
    if schema.kind == "volumes":
        window = schema.window
        scaling = f"cut to {window[0]:g}..{window[1]:g}" if window else "standardized"
        yield f"Each volume is turned to RAS and resized; its values are {scaling}."


def _column(column: Column) -> str:
    if column.kind == "numbers":
        return f"numbers: {_spread(column.moments)}"
    counted = set(column.categories.values()) != {1}  # Those from the run config are not.
    counts = (name + f" ({count:,})" * counted for name, count in column.categories.items())
    return f"categories: {some(counts, 12)}" if column.categories else "empty"


def _spread(moments: Moments) -> str:
    if moments.bounds:
        return f"from {moments.bounds[0]:g} to {moments.bounds[1]:g}"
    return f"mean {moments.mean:.6g}, deviation {moments.variance**0.5:.4g}"


def _kept_back(own: Schema, told: Schema) -> Iterator[str]:
    said = ["the number of training samples", "the inputs' shape"]
    said += ["the class names"] * bool(told.names) + ["the class counts"] * bool(told.class_counts)
    if told.dp:
        said += ["the columns' names"] * bool(told.columns)
        said += ["the number of classes"] * (not told.names and not told.regression)
    else:
        said += ["the columns' names and category counts"] * bool(told.columns)
        said += ["means and variances"] * bool(told.inputs or told.targets)
    yield f"A site would tell the server {', '.join(said)} (--json shows them)."
    rare = [f"the class {name!r}" for name in own.names if name not in told.names]
    for whole, part in zip(own.columns, told.columns, strict=True):
        if hidden := len(whole.categories) - len(part.categories):
            rare.append(f"{hidden} value(s) of {whole.name!r}")
        if whole.moments.count and not part.moments.count:
            rare.append(f"the mean of {whole.name!r}")
    if rare:
        yield f"Too few patients have these for the site to tell: {some(rare, 12)}."
    if told.absent:
        yield f"Listed under ignore, but not in this table: {some(told.absent, 12)}."
