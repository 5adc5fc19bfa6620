"""What all split learning strategies share."""

import logging
import random
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy
from torch import nn

from flwr_split.body import OptimizerFactory
from flwr_split.cut import check_overlap, plan_cut
from flwr_split.errors import ConfigError, SplitError, make_folder
from flwr_split.hardware import cores
from flwr_split.link import Packer
from flwr_split.link.network import DEFAULT_ADDRESS, check_addresses
from flwr_split.messages import select
from flwr_split.randomness import derive_seed
from flwr_split.selection import Scorer
from flwr_split.server import Aggregator, Client, Engine, Lane, Outcome, Roster, Setup
from flwr_split.strategies.arguments import check_arrays, selection_from


class SplitStrategy(FedAvg):
    """A split learning method. A subclass says, in `lanes`, who trains against which body.

    Parameters
    ----------
    model : nn.Module
        The whole model. Weights come from `initial_arrays`; those that are frozen in this model
        do not travel each round.
    cut : str
        The last submodule of the head.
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
    release_body : bool
        With private heads: whether sites get the finished body, to save a complete model.
    sites_dir : path, optional
        Where simulated sites save their models. By default under "runs".
    on_round : callable, optional
        Called after each round with its number and the arrays that the server has.
    seed : int
        Decides sampling, the order of turns and every random draw of a simulated turn.
    link_address : str
        The host:port on which the network link listens; port 0 takes a free one.
    link_public_address : str, optional
        The host:port that clients dial, if it is not `link_address`.
    **sampling
        FedAvg's arguments, such as `fraction_train` and `min_available_nodes`.

    Attributes
    ----------
    latest : dict
        The `Outcome` of the latest "train" and "evaluate" rounds: turns, failures and bytes.
    site_models : dict
        With private heads: the file that each site saved, by client id, once `start` returns.
    """

    heads = "sent"
    """Heads are "sent" between server and clients, "private" to each site, or "frozen"."""

    in_step = False
    local_loss = False

    def __init__(
        self,
        model: nn.Module,
        cut: str | None,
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
        release_body: bool = True,
        sites_dir: str | Path | None = None,
        on_round: Callable[[int, ArrayRecord], None] | None = None,
        seed: int = 0,
        link_address: str = DEFAULT_ADDRESS,
        link_public_address: str | None = None,
        **sampling: Any,
    ) -> None:
        super().__init__(**sampling)
        Packer(str(codec))  # Refuses a wrong name.
        if optimizer is not None and not callable(optimizer):
            raise ConfigError(
                "optimizer= takes a function of the body's parameters, such as "
                "functools.partial(torch.optim.SGD, lr=0.1)."
            )
        if self.local_loss and (tail or not cut):
            raise ConfigError(
                "With a local loss the body computes its own: give a cut and no tail."
            )
        check_addresses(link_address, link_public_address)
        chosen = selection_from(selection, selection_budget, selection_trim, selection_train_on)
        self.release_body, self.sites_dir, self.on_round = release_body, sites_dir, on_round
        self.site_models: dict[int, str] = {}
        self.seed = seed
        self.latest: dict[str, Outcome] = {}
        self._program = plan_cut(model, cut, tail, example)
        if type(micro_batches) is not int or micro_batches < 1:
            raise ConfigError(f"micro_batches={micro_batches!r} is not a count: give 1 or more.")
        if micro_batches > 1:
            check_overlap(self._program, self.local_loss or self.in_step)
        if cut:
            frozen = [key for key, weight in model.named_parameters() if not weight.requires_grad]
            self._program.freeze(frozen + self._program.head_weights * (self.heads == "frozen"))
        self._aggregator = Aggregator(aggregator)
        keys = (self.arrayrecord_key, self.weighted_by_key)
        self._setup = Setup(
            self._program,
            optimizer,
            seed,
            *keys,
            link_address,
            link_public_address,
            self.heads,
            chosen,
            self.local_loss,
            codec,
            micro_batches,
        )
        self._minimum = max((v for k, v in sampling.items() if k.startswith("min_")), default=None)
        self._round = 0
        self._lanes: list[Lane] = []

    @abstractmethod
    def lanes(self, server_round: int, clients: list[Client]) -> list[Lane]:
        """Arrange a round's clients, given in order of partition id, into lanes."""

    def shuffled(self, clients: list[Client], *purpose: object) -> list[Client]:
        """Return the clients in a random order that depends only on `seed` and `purpose`."""
        return random.Random(derive_seed(self.seed, *purpose)).sample(clients, len(clients))

    def summary(self) -> None:
        """Log the set-up."""
        program = self._program
        log(logging.INFO, "\t├──> Cut after %r; tail: %s", program.cut, program.tail or "none")
        if program.side_inputs:
            log(logging.INFO, "\t│\t└── Also sent: %s", ", ".join(program.side_inputs))
        log(logging.INFO, "\t├──> Aggregator: %s", type(self._aggregator.strategy).__name__)
        super().summary()

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run the rounds, as `Strategy.start` does.

        All arrays hold the whole model; with private heads, those after the first hold the body.
        """
        program = self._program
        check_arrays(initial_arrays, program)
        private = self.heads == "private"
        if private and evaluate_fn:
            raise ConfigError(
                "With private heads the server has no whole model for evaluate_fn: evaluate in "
                "the ClientApp, and use on_round= for anything else."
            )

        keys = program.body_keys if private else program.keys

        def after_round(number: int, trained: ArrayRecord) -> MetricRecord | None:
            arrays = engine.frozen.added_to(trained, keys)
            if number and self.on_round:
                self.on_round(number, arrays)
            return evaluate_fn(number, arrays) if evaluate_fn else None

        with closing(Engine(self._setup, grid, initial_arrays)) as engine:
            folder = None
            if private and engine.simulated:
                folder = str(
                    make_folder(self.sites_dir or f"runs/{engine.name}-sites", "sites_dir")
                )
            result = super().start(
                cast(Grid, _LaneGrid(self, engine, Roster(grid, timeout))),
                select(initial_arrays, program.travelling(keys)),
                num_rounds,
                timeout,
                train_config,
                evaluate_config,
                after_round if evaluate_fn or self.on_round else None,
            )
            trained = result.arrays or select(initial_arrays, program.travelling(keys))
            result.arrays = engine.frozen.added_to(trained, keys)
            if private:
                given = program.frozen_among(program.client_keys)
                body = engine.frozen.added_to(trained, given + keys * self.release_body)
                self.site_models = engine.deliver(body, folder, timeout)
                log(logging.INFO, "The sites saved their models: %s", self.site_models)
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Sample clients and arrange them into lanes."""
        clients = self._sample(grid, server_round, self.fraction_train, self.min_train_nodes)
        self._aggregator.begin(server_round, arrays, grid)
        self._lanes = self.lanes(server_round, clients) if clients else []
        if server_round == 1 and clients:
            cast(_LaneGrid, grid).roster.warn_of_idle_hardware(len(self._lanes))
        return self._messages(MessageType.TRAIN, server_round, arrays, config)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Sample clients to evaluate the round's model, each on its own data."""
        # Evaluation samples apart from training; a negative round tells the two draws apart.
        clients = self._sample(grid, -server_round, self.fraction_evaluate, self.min_evaluate_nodes)
        hosted = cast(_LaneGrid, grid).engine.hosts([])
        count = max(len(self._lanes), cores()) if hosted else len(clients)
        self._lanes = [Lane(clients[start::count]) for start in range(min(count, len(clients)))]
        return self._messages(MessageType.EVALUATE, server_round, arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Combine the lanes' whole models, which `replies` hold, and the clients' metrics."""
        replies = list(replies)
        if not replies:
            return None, None
        start = time.monotonic()
        arrays = self._aggregator.combine(server_round, replies)
        self.latest[MessageType.TRAIN].seconds += time.monotonic() - start
        return arrays, self.client_metrics(MessageType.TRAIN)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Combine the clients' metrics."""
        if not list(replies):
            return None
        return self.client_metrics(MessageType.EVALUATE)

    def _sample(self, grid: Grid, draw: int, fraction: float, minimum: int) -> list[Client]:
        if not isinstance(grid, _LaneGrid):
            raise ConfigError(
                f"{type(self).__name__} cannot be wrapped in another strategy, which would send "
                "the body to clients: call its own start()."
            )
        if fraction == 0:
            return []
        clients = grid.roster.clients(self._minimum)
        count = max(int(len(clients) * fraction), minimum, 1)
        chosen = set(self.shuffled(clients, "sample", draw)[:count])
        return [client for client in clients if client in chosen]

    def _messages(
        self, kind: str, server_round: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> list[Message]:
        self._round = config["server-round"] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        return [Message(content, c.node_id, kind) for lane in self._lanes for c in lane.clients]

    def _play(self, engine: Engine, messages: list[Message], timeout: float) -> list[Message]:
        """Run a round, and return the replies that `aggregate_*` expects."""
        kind = messages[0].metadata.message_type.partition(".")[0]
        outcome = self.latest[kind] = engine.run(self._round, self._lanes, messages, timeout)
        failed = [turn for turn in outcome.turns if turn.failure]
        if kind == MessageType.TRAIN and not outcome.models:
            reason = failed[0].failure if failed else "No client has any samples."
            raise SplitError(f"No client could train in round {self._round}. {reason}")
        for reason in dict.fromkeys(turn.failure for turn in failed):
            who = ", ".join(str(turn.client.id) for turn in failed if turn.failure == reason)
            log(
                logging.WARNING,
                "Round %d: client %s did not %s. %s",
                self._round,
                who,
                kind,
                reason,
            )
        if kind == MessageType.TRAIN:
            return [self._aggregator.as_reply(*model) for model in outcome.models]
        return [turn.reply for turn in outcome.turns if turn.reply and turn.weight]

    def client_metrics(self, kind: str) -> MetricRecord:
        """Return the clients' metrics of the latest "train" or "evaluate" round, and its bytes."""
        training = kind == MessageType.TRAIN
        combine = self.train_metrics_aggr_fn if training else self.evaluate_metrics_aggr_fn
        outcome = self.latest[kind]
        turns = sorted(outcome.turns, key=lambda turn: turn.client.id)
        contents = [turn.reply.content for turn in turns if turn.reply and turn.weight]
        metrics = combine(contents, self.weighted_by_key) if contents else MetricRecord()
        if training and self._setup.selection:
            metrics["scored"] = sum(turn.scored for turn in turns)
        metrics["bytes_up"] = outcome.meter.up.total()
        metrics["bytes_down"] = outcome.meter.down.total()
        return metrics


class _LaneGrid:
    """The grid that Flower's round loop sees. It plays out a round's messages as lanes."""

    def __init__(self, strategy: SplitStrategy, engine: Engine, roster: Roster) -> None:
        self._strategy = strategy
        self.engine = engine
        self.roster = roster

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine.grid, name)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float) -> list[Message]:
        messages = list(messages)
        return self._strategy._play(self.engine, messages, timeout) if messages else []
