"""Turns the description of a comparison into its variants. docs/comparing.md explains it."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from flwr_split.app.config import RunConfig
from flwr_split.data.partitions import parse_partition
from flwr_split.errors import ConfigError, SplitError, did_you_mean
from flwr_split.report.quantities import check_goal

_KEYS = ("title", "seeds", "metric", "target", "common", "variants", "grid")
_NOT_SETTINGS = {
    "seed": "list seeds instead",
    "output-dir": "give the comparison's folder with --output",
    "resume": "it continues by itself",
}
_NODES = 4
_OF_GROUPS, _OF_CUT = {"groups", "grouping"}, {"cut", "tail", "codec", "micro-batches"}


@dataclass(frozen=True)
class Variant:
    """A run config without its seed. `family` is the name without the swept values."""

    name: str
    family: str
    config: RunConfig
    nodes: int

    @classmethod
    def parse(cls, name: str, family: str, settings: Mapping[str, Any]) -> Self:
        """Validate run config keys and `nodes`, which by default fits a "ratio" partition."""
        with blaming(name):
            for key in _NOT_SETTINGS.keys() & settings.keys():
                raise ConfigError(f"A comparison sets {key} for each run: {_NOT_SETTINGS[key]}.")
            config = RunConfig.parse({k: v for k, v in settings.items() if k != "nodes"})
            kind, shares = parse_partition(config.partition)
            nodes = str(settings.get("nodes", len(shares) if kind == "ratio" else _NODES))
            if not nodes.isdecimal() or int(nodes) < 1:
                raise ConfigError(f"nodes={nodes} is not a number of clients: give 1 or more.")
        return cls(name, family, config, int(nodes))

    @property
    def settings(self) -> dict[str, Any]:
        """All that the variant's runs have in common."""
        config = {k: v for k, v in self.config.as_dict().items() if k not in _NOT_SETTINGS}
        return config | {"nodes": self.nodes}


@dataclass(frozen=True)
class Comparison:
    """Variants, the seeds that each is run with, and the score that they are judged by."""

    title: str
    variants: list[Variant]
    seeds: list[int]
    metric: str | None
    target: float | None

    @classmethod
    def parse(cls, values: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        """Validate what a comparison's TOML file holds. `overrides` win over all settings."""
        for key in (key for key in values if key not in _KEYS):
            raise ConfigError(
                f"A comparison has no key {key!r}{did_you_mean(key, _KEYS)}: use "
                f"{', '.join(_KEYS)}, with run config keys under [common]."
            )
        common, grid, named = (_table(values.get(k, {}), k) for k in ("common", "grid", "variants"))
        variants: list[Variant] = []
        used = set(overrides)
        for family, own in named.items() or [("", {})]:
            if named and not (family.strip() and family.isprintable()):
                raise ConfigError(f"{family!r} cannot name a variant: give one line of text.")
            settings = {**common, **grid, **_table(own, f"variants.{family}"), **overrides}
            for variant in _sweep(family, settings):
                variants.append(variant)
                used |= grid.keys() - own.keys() - _ignored_by(variant.config.strategy)
        for key in (key for key in grid if key not in used):
            raise ConfigError(
                f"{key} cannot be swept, since every variant sets it itself or has no use for it: "
                "remove it from a variant, or from the sweep."
            )
        for name, same in itertools.groupby(sorted(variant.name for variant in variants)):
            if len(list(same)) > 1:
                raise ConfigError(f"Two variants are named {name!r}: rename or remove one.")
        metric, target = values.get("metric"), values.get("target")
        check_goal(metric, target)
        seeds = _seeds(values.get("seeds", [0, 1, 2]))
        return cls(str(values.get("title", "")), variants, seeds, metric, target)


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Name a variant in the errors of a block."""
    try:
        yield
    except SplitError as error:
        raise ConfigError(f"Variant {name!r}: {error}") from None


def _sweep(family: str, settings: dict[str, Any]) -> Iterator[Variant]:
    """Yield a variant for each combination of the lists that its method has a use for."""
    swept = {key: value for key, value in settings.items() if isinstance(value, list | tuple)}
    for key in (key for key, values in swept.items() if not values):
        raise ConfigError(f"{key} is an empty list: give the values to compare.")
    for values in itertools.product(*swept.values()):
        chosen = dict(zip(swept, values, strict=True))
        method = str((settings | chosen).get("strategy", RunConfig().strategy))
        ignored = _ignored_by(method) & swept.keys()
        if any(chosen[key] != swept[key][0] for key in ignored):
            continue
        words = {key: f"{key}={value}" for key, value in chosen.items() if key not in ignored}
        if not family:
            words.pop("strategy", None)
        name = " ".join([family or method, *words.values()])
        own = {key: value for key, value in (settings | chosen).items() if key not in ignored}
        yield Variant.parse(name, family or method, own)


def _ignored_by(method: str) -> set[str]:
    """Return the keys that make no difference to a method."""
    if method == "gsfl" or ":" in method:
        return set()
    return _OF_GROUPS | _OF_CUT if method in ("centralized", "fedavg") else _OF_GROUPS


def _table(value: Any, name: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} is not a table: write [{name}], and its keys under that.")
    return value


def _seeds(value: Any) -> list[int]:
    seeds = list(value) if isinstance(value, list | tuple | range) else []
    if not seeds or not all(type(seed) is int and 0 <= seed < 2**63 for seed in seeds):
        raise ConfigError(f"seeds={value!r} is not valid: list numbers from 0, as in [0, 1, 2].")
    return list(dict.fromkeys(seeds))
