"""What all split learning strategies share."""

import logging
import random
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy
from torch import nn

from flwr_split.body import OptimizerFactory
from flwr_split.errors import ConfigError
from flwr_split.hardware import cores
from flwr_split.link.network import DEFAULT_ADDRESS
from flwr_split.messages import select
from flwr_split.network import AutoCut
from flwr_split.network.profiles import NetworkLike, load_network
from flwr_split.privacy import DPSGD, LocalDP
from flwr_split.privacy.terms import Terms
from flwr_split.randomness import derive_seed
from flwr_split.selection import Scorer
from flwr_split.server import Aggregator, Client, Lane, Outcome, Reach, Setup
from flwr_split.server.aggregation import combine_sealed
from flwr_split.strategies.arguments import (
    check_arrays,
    check_count,
    check_lanes,
    check_setup,
    cut_for,
    selection_from,
)
from flwr_split.strategies.auto_cut import auto_cut
from flwr_split.strategies.run import EvaluateFn, Run, opening
from flwr_split.strategies.settings import lasting_settings
from flwr_split.strategies.timing import Clock


class SplitStrategy(FedAvg):
    """A split learning method. A subclass says, in `lanes`, who trains against which body.

    Parameters
    ----------
    model : nn.Module
        The whole model. Weights come from `initial_arrays`; those that are frozen in this model
        do not travel each round.
    cut : str or AutoCut
        The last submodule of the head. "auto" takes the fastest on the `network`, or on Wi-Fi,
        and needs an `example`.
    tail : str, optional
        The first submodule of the tail, which stays on the client (a U-shape).
    example : tensor, tuple of arguments or dict of keywords, optional
        A sample batch, for a model whose Python code depends on shapes or values.
    optimizer : callable, optional
        Makes the body's optimizer from its parameters. By default the body follows the
        optimizer in the client's loop.
    aggregator : Strategy, optional
        A Flower strategy that combines the lanes' models. By default FedAvg.
    codec : str
        How activations and gradients travel: "none" (exact), "fp16", "bf16", "int8" down to
        "int2", "topk:0.1", "compact", or a `Codec` of yours as "package.module:Class".
    micro_batches : int
        Each batch crosses in this many parts, so that computing and sending overlap. That is
        exact for models without batch statistics.
    selection : str or callable, optional
        Clients train on some of their samples only: those chosen by "balanced", "random",
        "entropy", "least-confidence" or a scorer of yours. Giving only a budget means "balanced".
    selection_budget : float, optional
        The share of its samples that a client chooses for a turn. By default 0.5.
    selection_trim : float
        The share with the very highest scores, which is dropped first as outliers.
    selection_train_on : str
        Whether the auxiliary classifier learns from "all" samples or the "selected" ones.
    dp : DPSGD or LocalDP, optional
        Differential privacy. The client's loop then takes its batches from `prepare`.
    encrypt : str, optional
        Keeps the "body", the "heads" and tails, or "both" encrypted on the server.
    network : str, path or dict, optional
        For the simulated clock: "lan", "wifi", "4g", "cell", a TOML file or a dict of its keys.
        The train metrics gain the cumulative `simulated_seconds`.
    release_body : bool
        With private heads or encryption: whether sites get the finished body, to save a
        complete model.
    output_dir : path, optional
        Where the checkpoint goes, and what simulated sites keep. By default under "runs".
    resume : bool
        Whether to continue the run in `output_dir`.
    turn_timeout : float, optional
        The seconds for which a client whose turn is due may be silent. By default 600 on the
        network link, and no limit without it.
    min_turns : int
        A round in which fewer clients train raises, and leaves the checkpoint as it was.
    on_round : callable, optional
        Called after each round with its number and the arrays that the server has.
    seed : int
        Decides sampling, the order of turns and every random draw of a simulated turn.
    link_address : str
        The host:port on which the network link listens; port 0 takes a free one.
    link_public_address : str, optional
        The host:port that clients dial, if it is not `link_address`.
    link_certificate, link_key : path, optional
        PEM files for the link, in place of a certificate that the run makes.
    **sampling
        FedAvg's arguments, such as `fraction_train` and `min_available_nodes`.

    Attributes
    ----------
    latest : dict
        The `Outcome` of the latest "train" and "evaluate" rounds: turns, failures and bytes.
    site_models : dict
        With private heads or encryption: the file that each site saved, by client id.
    clock : Clock or None
        With a `network`: the simulated `seconds` so far, and the latest round's `timeline`.
    run_dir : Path
        The absolute path of the run's directory, once it has started.
    state : dict
        Numbers, text and arrays that a subclass needs again when a run is resumed.
    """

    heads = "sent"
    """Heads are "sent" between server and clients, "private" to each site, or "frozen"."""

    in_step = False
    local_loss = False

    def __init__(
        self,
        model: nn.Module,
        cut: str | AutoCut | None,
        tail: str | None = None,
        *,
        example: Any = None,
        optimizer: OptimizerFactory | None = None,
        aggregator: Strategy | None = None,
        codec: str = "none",
        micro_batches: int = 1,
        selection: str | Scorer | None = None,
        selection_budget: float | None = None,
        selection_trim: float = 0.0,
        selection_train_on: str = "all",
        dp: DPSGD | LocalDP | None = None,
        encrypt: str | None = None,
        network: NetworkLike | None = None,
        release_body: bool = True,
        output_dir: str | Path | None = None,
        resume: bool = False,
        turn_timeout: float | None = None,
        min_turns: int = 1,
        on_round: Callable[[int, ArrayRecord], None] | None = None,
        seed: int = 0,
        link_address: str = DEFAULT_ADDRESS,
        link_public_address: str | None = None,
        link_certificate: str | Path | None = None,
        link_key: str | Path | None = None,
        **sampling: Any,
    ) -> None:
        super().__init__(**sampling)
        self.release_body, self.output_dir, self.resume = release_body, output_dir, resume
        self.min_turns, self.seed = check_count("min_turns", min_turns), seed
        self.on_start: Callable[[int, int | None], None] | None = None  # See `Run.play`.
        self.on_round = on_round
        self.site_models: dict[int, str] = {}
        self.latest: dict[str, Outcome] = {}
        self.state: dict[str, Any] = {}
        self.round_lanes: list[Lane] = []
        self.aggregator = Aggregator(aggregator)
        heads = "frozen" if isinstance(dp, LocalDP) and self.heads == "sent" else self.heads
        terms = Terms(None, tail, heads, self.in_step, self.local_loss or None, True, dp, encrypt)
        if isinstance(cut, AutoCut) or (cut == "auto" and not hasattr(model, "auto")):
            earlier = output_dir if resume else None
            cut = auto_cut(cut, model, example, terms, codec, network, seed, earlier)
        program, terms = cut_for(model, replace(terms, cut=cut), example)
        self.setup = Setup(
            program,
            terms,
            Reach(link_address, link_public_address, link_certificate, link_key),
            optimizer,
            seed,
            self.arrayrecord_key,
            self.weighted_by_key,
            selection_from(selection, selection_budget, selection_trim, selection_train_on),
            self.local_loss,
            codec,
            check_count("micro_batches", micro_batches),
            turn_timeout,
            network is not None,
        )
        check_setup(self.setup, model, aggregator)
        self.clock = None
        if network is not None:
            self.clock = Clock(load_network(network), self.setup, model, example)
        minima = (v for k, v in sampling.items() if k.startswith("min_"))
        self.min_nodes = max(minima, default=None)
        self._run: Run | None = None

    @abstractmethod
    def lanes(self, server_round: int, clients: list[Client]) -> list[Lane]:
        """Arrange a round's clients, given in order of partition id, into lanes."""

    def shuffled(self, clients: list[Client], *purpose: object) -> list[Client]:
        """Return the clients in a random order that depends only on `seed` and `purpose`."""
        return random.Random(derive_seed(self.seed, *purpose)).sample(clients, len(clients))

    def statement(self, labels: bool | None = None) -> list[str]:
        """Return all that leaves a site. `labels` says whether the clients' loop sends them."""
        terms = self.setup.terms
        evaluates = bool(self.fraction_evaluate) and not terms.is_local
        return replace(terms, labels=terms.labels or labels, evaluates=evaluates).statement()

    def summary(self) -> None:
        """Log the set-up."""
        program = self.setup.program
        log(logging.INFO, "\t├──> Cut after %r; tail: %s", program.cut, program.tail or "none")
        log(logging.INFO, "\t├──> Each site sends:")
        for line in self.statement():
            log(logging.INFO, "\t│\t- %s", line)
        log(logging.INFO, "\t├──> Aggregator: %s", type(self.aggregator.strategy).__name__)
        super().summary()

    def settings(self) -> dict[str, Any]:
        """Return what must not change when a run is resumed."""
        return lasting_settings(self)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
    ) -> Result:
        """Run the rounds, as `Strategy.start` does.

        All arrays hold the whole model; with private heads or encryption, those after the first
        hold what the server has of it.
        """
        terms = self.setup.terms
        check_arrays(initial_arrays, self.setup.program)
        if terms.whole_at_sites and evaluate_fn:
            raise ConfigError(
                "With private heads or encryption the server has no whole model for evaluate_fn: "
                "evaluate in the ClientApp, and use on_round= for anything else."
            )
        evaluates = bool(self.fraction_evaluate) and not terms.is_local
        self.setup = replace(self.setup, terms=replace(terms, evaluates=evaluates))
        configs = (train_config or ConfigRecord(), evaluate_config or ConfigRecord())
        with opening(self, grid, initial_arrays, num_rounds, configs[0]) as run:
            self._run, self.run_dir = run, run.folder
            log(
                logging.INFO, "Starting %s, with checkpoints in %s", type(self).__name__, run.folder
            )
            self.summary()
            try:
                result = run.play(configs, evaluate_fn, timeout)
            finally:
                self._run = None
            log(logging.INFO, "Final results:\n%s", result)
            if terms.whole_at_sites:
                self.site_models = run.engine.deliver(self.release_body, timeout)
                log(logging.INFO, "The sites saved their models: %s", self.site_models)
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Sample clients and arrange them into lanes."""
        clients = self._sample(server_round, self.fraction_train, self.min_train_nodes)
        readable = [key for key in arrays if key not in self.setup.sealed]
        self.aggregator.begin(server_round, select(arrays, readable), grid)
        self.round_lanes = self.lanes(server_round, clients) if clients else []
        check_lanes(self.round_lanes, self.setup.terms)
        if server_round == 1 and clients:
            self._running.engine.roster.warn_of_idle_hardware(len(self.round_lanes))
        return self._messages(MessageType.TRAIN, server_round, arrays, config)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Sample clients to evaluate the round's model, each on its own data."""
        fraction = self.fraction_evaluate * self.setup.terms.evaluates
        # Evaluation samples apart from training; a negative round tells the two draws apart.
        clients = self._sample(-server_round, fraction, self.min_evaluate_nodes)
        hosted = self._running.engine.hosts([])
        count = max(len(self.round_lanes), cores()) if hosted else len(clients)
        self.round_lanes = [Lane(clients[i::count]) for i in range(min(count, len(clients)))]
        return self._messages(MessageType.EVALUATE, server_round, arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Combine the lanes' whole models, which `replies` hold, and the clients' metrics."""
        replies = list(replies)
        if not replies:
            return None, None
        start, outcome = time.monotonic(), self.latest[MessageType.TRAIN]
        arrays = self.aggregator.combine(server_round, replies)
        arrays.update(combine_sealed(outcome.models))
        outcome.seconds += time.monotonic() - start
        return arrays, self.client_metrics(MessageType.TRAIN)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Combine the clients' metrics."""
        if not list(replies):
            return None
        return self.client_metrics(MessageType.EVALUATE)

    def turns_left(self, server_round: int, rounds: int, clients: list[Client]) -> Counter[Client]:
        """Count each client's turns from this round on, over which DP-SGD spreads its budget."""
        if not isinstance(self.setup.terms.dp, DPSGD):
            return Counter()
        if self.fraction_train >= 1:
            return Counter(dict.fromkeys(clients, rounds - server_round + 1))
        share = (self.fraction_train, self.min_train_nodes)
        draws = range(server_round, rounds + 1)
        return Counter(c for draw in draws for c in self._draw(clients, draw, *share))

    @property
    def _running(self) -> Run:
        if self._run is None:
            raise ConfigError(
                f"{type(self).__name__} cannot be wrapped in another strategy, which would send "
                "the body to clients: call its own start()."
            )
        return self._run

    def _sample(self, draw: int, fraction: float, minimum: int) -> list[Client]:
        run = self._running
        return self._draw(run.clients(), draw, fraction, minimum) if fraction else []

    def _draw(
        self, clients: list[Client], draw: int, fraction: float, minimum: int
    ) -> list[Client]:
        count = max(int(len(clients) * fraction), minimum, 1)
        chosen = set(self.shuffled(clients, "sample", draw)[:count])
        return [client for client in clients if client in chosen]

    def _messages(
        self, kind: str, server_round: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> list[Message]:
        config["server-round"] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        return [
            Message(content, c.node_id, kind) for lane in self.round_lanes for c in lane.clients
        ]

    def client_metrics(self, kind: str) -> MetricRecord:
        """Return the clients' metrics of the latest "train" or "evaluate" round, and its bytes."""
        training = kind == MessageType.TRAIN
        combine = self.train_metrics_aggr_fn if training else self.evaluate_metrics_aggr_fn
        outcome = self.latest[kind]
        turns = sorted(outcome.turns, key=lambda turn: turn.client.id)
        contents = [turn.reply.content for turn in turns if turn.reply and turn.weight]
        metrics = combine(contents, self.weighted_by_key) if contents else MetricRecord()
        if training and self.setup.selection:
            metrics["scored"] = sum(turn.scored for turn in turns)
        if training and self.setup.terms.dp:
            metrics["epsilon"] = max(self._running.engine.progress.epsilons.values(), default=0.0)
        if training and self.clock:
            metrics["simulated_seconds"] = self.clock.seconds
        if outcome.lost:
            metrics["lost"] = sorted(outcome.lost)
        metrics["bytes_up"] = outcome.meter.up.total()
        metrics["bytes_down"] = outcome.meter.down.total()
        return metrics
