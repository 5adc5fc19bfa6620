"""A site's record of the privacy that each of its data sets has spent, across all runs."""

import bisect
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from flwr_split.errors import ConfigError
from flwr_split.privacy.accounting import History, Spending, epsilon_of, noise_for

FORMAT = 1
_AS_GOOD_AS_SPENT = 0.98  # What is left would buy nothing but noise.
_UNNAMED = "partition:"
_TABLES = (
    "CREATE TABLE IF NOT EXISTS names (name TEXT PRIMARY KEY, data TEXT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS spending (data TEXT, plan TEXT, noise REAL, rate REAL,"
    " steps INTEGER, pure REAL, PRIMARY KEY (data, plan, noise, rate))",
    f"PRAGMA user_version = {FORMAT}",
)


class Ledger:
    """One data set's account in an SQLite file. Any of its `names` finds the account again.

    Data that has no names is `unnamed`, and its account goes to the first names that are new.
    A `plan` names a run with its settings. Spending is on disk before a method returns.
    """

    def __init__(
        self, path: Path, names: Sequence[str], unnamed: str, budget: float, delta: float
    ) -> None:
        self._path, self._budget, self._delta = path, budget, delta
        with self._transaction() as file:
            known = dict(file.execute("SELECT name, data FROM names"))
            unnamed = f"{_UNNAMED}{unnamed}"
            if (
                not names
                and unnamed not in known
                and not all(n.startswith(_UNNAMED) for n in known)
            ):
                raise ConfigError(
                    "This site's ledger has accounts by name: say which data this is, with "
                    "dataset or ledger in the node config."
                )
            is_unclaimed = [name for name in known if known[name] == unnamed] == [unnamed]
            if not names or (is_unclaimed and known.keys().isdisjoint(names)):
                names = [*names, unnamed]
            accounts = [known[name] for name in names if name in known]
            self._data = accounts[0] if accounts else names[0]
            for other in set(accounts) - {self._data}:  # They have turned out to be one.
                file.execute("UPDATE names SET data = ? WHERE data = ?", (self._data, other))
                file.execute(
                    "UPDATE spending SET plan = plan || data, data = ? WHERE data = ?",
                    (self._data, other),
                )
            rows = [(name, self._data) for name in names]
            file.executemany("INSERT OR IGNORE INTO names VALUES (?, ?)", rows)

    def epsilon(self) -> float:
        """Return the ε that has been spent."""
        with self._transaction() as file:
            return epsilon_of(self._history(file), self._delta)

    def noise(self, plan: str, planned: Spending) -> float | None:
        """Return the noise at which the plan spends what is left, or None if nothing is."""
        with self._transaction() as file:
            query = "SELECT noise FROM spending WHERE data = ? AND plan = ? AND rate = ?"
            if row := file.execute(query, (self._data, plan, planned.rate)).fetchone():
                return float(row[0])
            history = self._history(file)
        if epsilon_of(history, self._delta) + planned.pure >= _AS_GOOD_AS_SPENT * self._budget:
            return None
        return noise_for(self._budget, self._delta, history, planned)

    def spend(self, plan: str, wanted: Spending) -> int:
        """Enter as many of the wanted steps as the budget allows, and return their number."""
        with self._transaction() as file:
            before = self._history(file)

            def too_many(steps: int) -> bool:
                history = _merged([*before, wanted._replace(steps=steps)])
                return epsilon_of(history, self._delta) > self._budget

            steps = wanted.steps
            if too_many(steps):
                steps = bisect.bisect(range(1, steps), False, key=too_many)
            if steps:
                self._add(file, plan, wanted._replace(steps=steps))
        return steps

    def refund(self, plan: str, unused: Spending) -> None:
        """Take back steps that were entered and never taken."""
        with self._transaction() as file:
            self._add(file, plan, unused._replace(steps=-unused.steps))

    def _add(self, file: sqlite3.Connection, plan: str, entry: Spending) -> None:
        file.execute(
            "INSERT INTO spending VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE"
            " SET steps = steps + excluded.steps, pure = pure + excluded.pure",
            (self._data, plan, *entry),
        )

    def _history(self, file: sqlite3.Connection) -> History:
        query = "SELECT noise, rate, steps, pure FROM spending WHERE data = ?"
        return _merged([Spending(*row) for row in file.execute(query, (self._data,))])

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, 600, isolation_level=None)) as file, file:
                file.execute("BEGIN IMMEDIATE")
                (version,) = file.execute("PRAGMA user_version").fetchone()
                if version > FORMAT:
                    raise sqlite3.DatabaseError("a newer flwr-split wrote it")
                for statement in () if version else _TABLES:
                    file.execute(statement)
                yield file
        except sqlite3.Error as error:
            raise ConfigError(
                f"The privacy ledger {self._path} cannot be used ({error}): restore it, since "
                "without it no ε holds."
            ) from None


def _merged(entries: list[Spending]) -> History:
    kinds = sorted({entry[:2] for entry in entries})
    groups = ([entry for entry in entries if entry[:2] == kind] for kind in kinds)
    return tuple(
        Spending(*kind, sum(e.steps for e in group), sum(e.pure for e in group))
        for kind, group in zip(kinds, groups, strict=True)
    )
