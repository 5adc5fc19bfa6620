"""What the run config says of the data, in place of what would be learned from the records."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from flwr_split.data.reading import Reading, fold, key_of, listed
from flwr_split.data.schema import Moments
from flwr_split.errors import ConfigError, did_you_mean

_LARGEST = float(np.finfo(np.float32).max)


class Given:
    """Answers for one description. Under `dp`, it collects what the config does not say."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self.dp = reading, bool(reading.dp_epsilon)
        self._bounds = _parse_bounds(reading.bounds)
        self._asked: set[str] = set()
        self._lacking = defaultdict[str, dict[str, None]](dict)

    def bounds_name(self, name: str) -> bool:
        """Whether `bounds` has an entry for this very column."""
        return key_of(name) in self._bounds

    def task(self, target: str) -> str:
        """Return `task`. Left open, a target with bounds of its own is a quantity."""
        task = self.reading.task
        return "regression" if task == "auto" and self.bounds_name(target) else task

    def moments(self, name: str) -> Moments | None:
        """Return the moments that a column's bounds stand for, or None to have them learned."""
        self._asked.add(name)
        if found := self._bounds.get(key_of(name)) or self._bounds.get("*"):
            return Moments.between(*found[1:])
        return Moments() if self.lacks("bounds", f"{name}:LOW:HIGH") else None

    def categories(self, keys: Collection[str]) -> dict[str, list[str]]:
        """Return the categories of those of a table's columns that have them listed."""
        found = {}
        for entry in listed(self.reading.categories):
            parts = entry.split(":")  # Both a name and a value may have colons.
            names = [key_of(":".join(parts[:end])) for end in range(len(parts))]
            end = max((end for end, name in enumerate(names) if name in keys), default=0)
            values = sorted({fold(value) for value in ":".join(parts[end:]).split("|")} - {""})
            if not end or len(values) < 2 or names[end] in found:
                raise ConfigError(
                    f"categories has {entry!r}{did_you_mean(parts[0], keys) * (not end)}: name "
                    'each of the features once, with two or more values, as in "sex:F|M".'
                )
            found[names[end]] = values
        return found

    def lacks(self, setting: str, template: str) -> bool:
        """Whether a setting that is not there has to be. If so, `check` asks for it."""
        if self.dp:
            self._lacking[setting][template] = None
        return self.dp

    def check(self) -> None:
        """Refuse bounds that nothing took, then ask for all that is lacking."""
        known = {"*", *map(key_of, [*self._asked, *listed(self.reading.ignore)])}
        for key, (name, _, _) in self._bounds.items():
            if key not in known:
                raise ConfigError(
                    f"bounds has {name!r}{did_you_mean(name, self._asked)}, which is neither a "
                    "numeric feature nor a quantity to predict: correct it or remove it."
                )
        if self._lacking:
            wanted = " ".join(f'{key}="{",".join(parts)}"' for key, parts in self._lacking.items())
            raise ConfigError(
                "With dp-epsilon, the data's form may not be learned from the records: fill in, "
                f"from what is known without them, and add {wanted}."
            )


def _parse_bounds(setting: str) -> dict[str, tuple[str, float, float]]:
    found = {}
    for entry in listed(setting):
        name, *ends = entry.rsplit(":", 2)
        try:
            low, high = map(float, ends)
        except ValueError:
            low = high = 0
        if not -_LARGEST < low < high < _LARGEST or key_of(name) in found:
            raise ConfigError(
                f"bounds has {entry!r}: name each column once, with a lower and a higher number, "
                'as in "age:0:100,bmi:12.5:60".'
            )
        found[key_of(name)] = (name, low, high)
    return found
