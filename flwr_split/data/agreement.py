"""Makes one schema of the sites' own, or says how they differ."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from flwr_split.data.labels import in_order
from flwr_split.data.reading import fold, key_of
from flwr_split.data.schema import Column, Moments, Schema, some
from flwr_split.errors import ConfigError, did_you_mean

Kind = TypeVar("Kind", bound=Schema)
FAR_APART = 4  # Standard deviations.


def agree(sites: Mapping[str, Kind]) -> Kind:
    """Describe the union of the sites' data sets. The keys name the sites in messages."""
    (first_name, first), *others = sites.items()
    for name, other in others:
        if advice := _difference(first, other):
            raise ConfigError(
                f"The sites' data differ: {first_name} has {first.kind} with {first}, but {name} "
                f"has {other.kind} with {other}. {advice}"
            )
    schemas = list(sites.values())
    if absent := set.intersection(*(set(schema.absent) for schema in schemas)):
        raise ConfigError(f"No site has the column {min(absent)!r}: correct it under ignore.")
    found = {
        "shape": [max(sides) for sides in zip(*(s.shape for s in schemas), strict=True)],
        "samples": sum(schema.samples for schema in schemas),
        "columns": [_pool(columns) for columns in _by_column(sites)],
        "rows": [*map(Moments.pool, zip(*(s.rows for s in schemas), strict=True))],
        "targets": [*map(Moments.pool, zip(*(s.targets for s in schemas), strict=True))],
        "absent": [],
    }
    agreed = first.model_copy(update=found | ({} if first.regression else _classes(sites)))
    if agreed.kind == "table":
        agreed.shape = [len(agreed.features)]
        if not agreed.features:
            raise ConfigError("No site has enough patients to describe a column: add rows.")
    return agreed


def doubts(sites: Mapping[str, Schema]) -> Iterator[str]:
    """Yield what may be right, but looks like a difference in units or spelling."""
    for site, schema in sites.items():
        others = {fold(n) for other in sites.values() if other is not schema for n in other.names}
        if others and (alone := [name for name in schema.names if fold(name) not in others]):
            yield f"Only {site} names these classes: {some(alone)}."
    for columns in _by_column(sites):
        name = (pooled := _pool(columns)).name
        if not pooled.features():
            yield f"The column {name!r} is not used: no site has enough patients that differ in it."
        categories = {site: set(column.categories) for site, column in columns.items()}
        if odd := _stranger(categories):
            yield (
                f"No other site has the values that {odd} has in {name!r} "
                f"({some(sorted(categories[odd]))}): are they spelled alike?"
            )
        yield from _far_apart(repr(name), {site: c.moments for site, c in columns.items()})
    yield from _far_apart("the target", {n: s.targets[0] for n, s in sites.items() if s.targets})


def _difference(one: Schema, other: Schema) -> str | None:
    if one.regression != other.regression:
        return 'Set task="classification" or task="regression".'
    fixed = {"arrays": len(one.shape) + len(other.shape), "volumes": 1}.get(one.kind, 0)
    forms = [
        (s.kind, s.shape[:fixed], s.fields, s.pixels, s.outputs * s.regression, s.window)
        for s in (one, other)
    ]
    return "Prepare them alike." if forms[0] != forms[1] else None


def _by_column(sites: Mapping[str, Schema]) -> Iterator[dict[str, Column]]:
    tables = {site: {key_of(c.name): c for c in schema.columns} for site, schema in sites.items()}
    for key in sorted({key for table in tables.values() for key in table}):
        columns = {site: table[key] for site, table in tables.items() if key in table}
        owner, column = next(iter(columns.items()))
        if lacking := [site for site in tables if site not in columns]:
            own = [c.name for k, c in tables[lacking[0]].items() if k not in tables[owner]]
            raise ConfigError(
                f"The column {column.name!r} is a feature at {owner}, but not at {lacking[0]}"
                f"{did_you_mean(column.name, own)}: name them alike, or list it under ignore."
            )
        yield columns


def _pool(columns: Mapping[str, Column]) -> Column:
    name = min(column.name for column in columns.values())
    kinds = {column.kind: site for site, column in columns.items() if column.kind != "empty"}
    if len(kinds) > 1:
        raise ConfigError(
            f"The column {name!r} has numbers at {kinds['numbers']} but text at "
            f"{kinds['categories']}: write it alike, or list it under ignore."
        )
    values = sorted({value for column in columns.values() for value in column.categories})
    return Column(
        name=name,
        kind=next(iter(kinds), "empty"),
        moments=Moments.pool(column.moments for column in columns.values()),
        categories={v: sum(c.categories.get(v, 0) for c in columns.values()) for v in values},
    )


def _classes(sites: Mapping[str, Schema]) -> dict[str, Any]:
    own = {
        site: schema.names or [str(number) for number in range(schema.outputs)]
        for site, schema in sites.items()
    }
    names = next(iter(own.values()))
    if any(other != names for other in own.values()):
        folded = {site: set(map(fold, found)) for site, found in own.items()}
        names = in_order(set[str]().union(*folded.values()))
        if not all(map(str.isdigit, names)) and (site := _stranger(folded)):
            raise ConfigError(
                f"No other site has any of the classes at {site} ({some(own[site])}): spell them "
                'alike or, if they do differ, list all as classes="a,b,c".'
            )
    if len(names) < 2:
        raise ConfigError(
            f"The sites name fewer than two classes ({some(names)}), since they keep rare ones to "
            'themselves: list all as classes="a,b".'
        )
    counts = dict.fromkeys(map(fold, names), 0)
    for site, schema in sites.items():
        for name, count in zip(own[site], schema.class_counts, strict=False):
            counts[fold(name)] += count
    return {
        "names": names if any(schema.names for schema in sites.values()) else [],
        "outputs": len(names),
        "class_counts": list(counts.values()) if any(counts.values()) else [],
        "unnamed_classes": any(schema.unnamed_classes for schema in sites.values()),
    }


def _stranger(values: Mapping[str, set[str]]) -> str | None:
    """Return a site that has several values, and none in common with the others."""
    for site, own in values.items():
        others = set[str]().union(*(found for name, found in values.items() if name != site))
        if len(own) > 1 and others and not own & others:
            return site
    return None


def _far_apart(what: str, sites: Mapping[str, Moments]) -> Iterator[str]:
    known = [(site, moments) for site, moments in sites.items() if moments.variance]
    for (site, one), (other_site, other) in itertools.combinations(known, 2):
        if abs(one.mean - other.mean) > FAR_APART * (one.scale + other.scale) / 2:
            yield (
                f"The mean of {what} is {one.mean:.4g} at {site} but {other.mean:.4g} at "
                f"{other_site}: are the units the same?"
            )
            return
