"""A strategy's rounds, from the first or from a checkpoint.

Flower's own loop always counts from round 1, and cannot end early.
"""

import hashlib
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from flwr_split.errors import ConfigError, SplitError
from flwr_split.messages import payload_bytes, select
from flwr_split.randomness import HOST
from flwr_split.server import Client, Engine, Outcome
from flwr_split.server.checkpoints import Progress, changed, choose_folder, occupying

if TYPE_CHECKING:
    from flwr_split.strategies.base import SplitStrategy

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]

_MOST_FROZEN_TO_STORE = 32 << 20


class Run:
    """Plays a strategy's rounds on an engine, and saves a checkpoint after each."""

    def __init__(self, strategy: "SplitStrategy", engine: Engine, folder: Path) -> None:
        self.engine, self.folder = engine, folder
        self._strategy, self._progress = strategy, engine.progress
        self._has_gathered = False
        self._absent: dict[int, str] = {}
        self._present: list[Client] = []

    def clients(self) -> list[Client]:
        """Return the clients that can take a turn. Only the start waits for FedAvg's minimum."""
        engine, progress = self.engine, self._progress
        minimum, fewest = self._strategy.min_nodes, self._strategy.min_turns
        wanted = fewest if self._has_gathered or (minimum or 2) < fewest else minimum
        connected, self._has_gathered = engine.roster.clients(wanted), True
        partitions = engine.roster.partitions
        if progress.round and partitions != progress.partitions and engine.simulated:
            raise changed("the number of nodes", progress.partitions, partitions)
        progress.partitions = partitions
        if engine.setup.terms.encrypt and not progress.key:
            progress.key = next((key for key, _ in engine.roster.keys.most_common(1)), None)
        stalled = engine.stalled()
        if len(set(connected) - stalled) < fewest:
            stalled = set()
        gone = (engine.roster.seen | progress.kept.keys()) - {client.id for client in connected}
        self._absent = dict.fromkeys(sorted(gone), "The client is not connected.")
        self._absent |= {c.id: "The client is still busy with an earlier turn." for c in stalled}
        self._present = [client for client in connected if client not in stalled]
        return self._present

    def play(
        self,
        configs: tuple[ConfigRecord, ConfigRecord],
        evaluate: EvaluateFn | None,
        timeout: float,
    ) -> Result:
        """Run the rounds that are left, or as many as the privacy budget allows.

        The strategy's `on_start` gets the first one's number, and a simulation's count of nodes.
        """
        strategy, progress, engine = self._strategy, self._progress, self.engine
        if engine.simulated:
            self.clients()
        if strategy.on_start:
            strategy.on_start(progress.round + 1, progress.partitions)
        if not progress.round:
            self._note("server", 0, evaluate and evaluate(0, engine.readable(progress.arrays)))
            self._save()
        for number in range(progress.round + 1, engine.rounds + 1):
            log(logging.INFO, "[ROUND %d/%d]", number, engine.rounds)
            strategy.latest.clear()
            if not self._train(number, configs[0], timeout):
                log(logging.WARNING, "The privacy budget is spent after round %d.", number - 1)
                break
            asked = strategy.configure_evaluate(number, progress.arrays, configs[1], engine.grid)
            outcome = self._exchange(number, list(asked), timeout)
            replies = [t.reply for t in outcome.turns if t.reply and t.weight] if outcome else []
            self._note("evaluate", number, strategy.aggregate_evaluate(number, replies))
            arrays = engine.readable(progress.arrays)
            if strategy.on_round:
                strategy.on_round(number, arrays)
            self._note("server", number, evaluate and evaluate(number, arrays))
            progress.round = number
            self._save()
        metrics = (progress.metrics.get(kind, {}) for kind in ("train", "evaluate", "server"))
        return Result(engine.readable(progress.arrays), *metrics)

    def _train(self, number: int, config: ConfigRecord, timeout: float) -> bool:
        strategy, progress = self._strategy, self._progress
        messages = list(strategy.configure_train(number, progress.arrays, config, self.engine.grid))
        if not (outcome := self._exchange(number, messages, timeout)):
            return True
        trained = [turn for turn in outcome.turns if turn.weight] if outcome.models else []
        if len(trained) < strategy.min_turns:
            able = sum(not turn.is_spent for turn in outcome.turns if turn.weight != 0)
            spent = any(turn.is_spent for turn in outcome.turns)
            if progress.round and spent and able < strategy.min_turns:
                return False
            raise SplitError(self._too_few(number, len(trained), outcome))
        if strategy.clock:
            strategy.clock.advance(number, strategy.round_lanes, outcome.turns)
        replies = [strategy.aggregator.as_reply(*model) for model in outcome.models]
        arrays, metrics = strategy.aggregate_train(number, replies)
        progress.arrays = progress.arrays if arrays is None else arrays
        progress.kept |= {turn.client.id: number for turn in trained}
        self._note("train", number, metrics)
        return True

    def _exchange(self, number: int, messages: list[Message], timeout: float) -> Outcome | None:
        if not messages:
            return None
        strategy, kind = self._strategy, messages[0].metadata.message_type.partition(".")[0]
        left = strategy.turns_left(number, self.engine.rounds, self._present)
        outcome = self.engine.run(number, strategy.round_lanes, messages, left, timeout)
        strategy.latest[kind] = outcome
        if kind == MessageType.TRAIN:
            outcome.lost |= self._absent
        if outcome.models or kind != MessageType.TRAIN:
            _warn_of(outcome.lost, f"Round {number}", kind)
        return outcome

    def _too_few(self, number: int, count: int, outcome: Outcome) -> str:
        reason = next(
            iter(outcome.lost.values()),
            "The others have no samples." if count else "No client has any samples.",
        )
        spent = [turn.epsilon or 0 for turn in outcome.turns if turn.is_spent]
        if spent and not outcome.lost:
            reason = (
                f"Earlier runs on the same data have spent ε = {max(spent):.3g} of the budget, "
                "which covers them all."
            )
        who = f"Only {count} of the {self._strategy.min_turns} clients needed" * bool(count)
        kept = f" The run can be resumed from round {number - 1}." * (number > 1)
        return f"{who or 'No client'} could train in round {number}. {reason}{kept}"

    def _note(self, kind: str, number: int, metrics: MetricRecord | None) -> None:
        if metrics is not None:
            log(logging.INFO, "\t└──> %s: %s", kind, metrics)
            self._progress.metrics.setdefault(kind, {})[number] = metrics

    def _save(self) -> None:
        progress, strategy = self._progress, self._strategy
        progress.aggregator, progress.strategy = strategy.aggregator.state(), strategy.state
        progress.generators = HOST.state()
        progress.save(self.folder)


def _warn_of(lost: dict[int, str], when: str, kind: str) -> None:
    for reason in dict.fromkeys(lost.values()):
        who = ", ".join(str(client) for client, why in lost.items() if why == reason)
        log(logging.WARNING, "%s: client %s did not %s. %s", when, who, kind, reason)


@contextmanager
def opening(
    strategy: "SplitStrategy", grid: Grid, initial: ArrayRecord, rounds: int, config: ConfigRecord
) -> Iterator[Run]:
    """Take a run's directory, and start afresh or from its checkpoint."""
    folder = choose_folder(strategy.output_dir, type(strategy).__name__, strategy.resume)
    with occupying(folder, strategy.resume):
        progress = _new_progress(strategy, initial, config)
        if strategy.resume:
            settings, progress = progress.settings, Progress.load(folder)
            progress.check(settings)
            if rounds < progress.round:
                raise ConfigError(f"The run has had {progress.round} rounds: ask for no fewer.")
            strategy.aggregator.restore(progress.aggregator)
            strategy.state = progress.strategy
            HOST.restore(progress.generators)
        if strategy.clock:
            strategy.clock.state = progress.clock
        initial = ArrayRecord({**initial, **progress.initial})
        with closing(Engine(strategy.setup, grid, initial, progress, folder, rounds)) as engine:
            yield Run(strategy, engine, folder)


def _new_progress(
    strategy: "SplitStrategy", initial: ArrayRecord, config: ConfigRecord
) -> Progress:
    setup, program = strategy.setup, strategy.setup.program
    trained = program.travelling(setup.readable)
    others = sorted(set(program.travelling(program.keys)) - set(trained))
    settings: dict[str, Any] = strategy.settings() | dict(config)
    settings.pop("server-round", None)
    frozen = select(initial, program.frozen)
    if payload_bytes(frozen) > _MOST_FROZEN_TO_STORE:
        digests = [hashlib.sha256(array.data).digest() for array in frozen.values()]
        settings["a frozen weight"] = hashlib.sha256(b"".join(digests)).hexdigest()
    else:
        others += program.frozen
    return Progress(
        f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}",
        {name: repr(value) for name, value in settings.items()},
        select(initial, trained),
        select(initial, others),
    )
