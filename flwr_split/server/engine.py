"""The one engine that runs every method's rounds."""

import dataclasses
import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, Message, MessageType, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from flwr_split.body import OptimizerFactory, name_factory
from flwr_split.cut import Program
from flwr_split.errors import ConfigError, SplitError
from flwr_split.flower import is_simulation
from flwr_split.hardware import threads_per
from flwr_split.link import Invitation, LinkServer, Meter
from flwr_split.link.network import is_loopback
from flwr_split.messages import BODY, NOTE, Delivery, Receipt, Ticket, select
from flwr_split.randomness import derive_seed
from flwr_split.selection import Selection
from flwr_split.server.frozen import FrozenPart
from flwr_split.server.hosting import Host
from flwr_split.server.lanes import Lane, LaneState, Turn
from flwr_split.server.roster import Client, failure_in

_POLL_SECONDS = {True: 0.01, False: 0.25}  # By whether the run is simulated.
_GATHER_SECONDS = 20


@dataclass(frozen=True)
class Setup:
    """What stays the same throughout a run."""

    program: Program
    optimizer: OptimizerFactory | None
    seed: int
    arrays_key: str
    weight_key: str
    link_address: str
    link_public_address: str | None
    heads: str
    selection: Selection | None
    local_loss: bool
    codec: str
    micro_batches: int

    @property
    def returns(self) -> list[str]:
        """The keys that clients send back."""
        by_heads = {"sent": self.program.client_keys, "frozen": self.program.tail_keys}
        return self.program.travelling(by_heads.get(self.heads, []))


@dataclass
class Outcome:
    """A finished round: the whole models to aggregate with their sample counts, and its turns."""

    models: list[tuple[ArrayRecord, float]]
    turns: list[Turn]
    meter: Meter
    seconds: float = 0.0  # From the first message to the aggregated model.


class Engine:
    """Runs rounds on a grid. It opens the network link when a round first needs it."""

    def __init__(self, setup: Setup, grid: Grid, initial: ArrayRecord) -> None:
        self.setup = setup
        self.name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        self.initial = initial
        self.frozen = FrozenPart(setup.program, initial)
        self.private_sites: set[Client] = set()  # Those that hold a head of their own.
        self.grid = grid
        self.simulated = is_simulation(grid)
        self.factory_name = setup.optimizer and name_factory(setup.optimizer)
        self._link: LinkServer | None = None

    def hosts(self, lanes: Sequence[Lane]) -> bool:
        """Whether the bodies of these lanes run on the server."""
        if self.setup.program.cut is None:
            return False
        stuck_here = self.frozen.is_large or bool(self.setup.optimizer and not self.factory_name)
        return not self.simulated or stuck_here or any(lane.order != "turn" for lane in lanes)

    def link(self) -> LinkServer:
        """Return the run's link server."""
        if self._link is None:
            self._link = LinkServer(self.setup.link_address, self.setup.link_public_address)
        return self._link

    def run(
        self, number: int, lanes: Sequence[Lane], messages: Sequence[Message], timeout: float
    ) -> Outcome:
        """Run one round. Each message holds all that is trained, and is never sent as it is."""
        outcome = _Round(self, number, lanes, messages).run(timeout)
        if self.setup.heads == "private" and outcome.models:
            self.private_sites |= {turn.client for turn in outcome.turns if turn.weight}
        return outcome

    def deliver(self, body: ArrayRecord, folder: str | None, timeout: float) -> dict[int, str]:
        """Have each site save its private part with `body`; return the paths by client id."""
        sites = {site.node_id: site.id for site in self.private_sites}
        content = Delivery(self.name, folder).write(RecordDict({BODY: body}))
        messages = [Message(content, node, MessageType.TRAIN) for node in sites]
        paths = {}
        for reply in self.grid.send_and_receive(messages, timeout=timeout):
            site = sites.get(reply.metadata.src_node_id, reply.metadata.src_node_id)
            if failure := failure_in(reply):
                log(logging.ERROR, "Client %s did not save its model. %s", site, failure)
            elif answer := Delivery.read(reply.content):
                paths[site] = str(answer.folder)
        if sites and not paths:
            raise SplitError("No site could save its model: see the errors above.")
        return dict(sorted(paths.items()))

    def close(self) -> None:
        """Stop listening."""
        if self._link:
            self._link.close()


class _Round:
    """Sends each turn's message when it is due, and settles turns as their replies come in."""

    def __init__(
        self, engine: Engine, number: int, lanes: Sequence[Lane], messages: Sequence[Message]
    ) -> None:
        self._engine = engine
        self._setup = setup = engine.setup
        self._changed = threading.Condition()
        self._kind = messages[0].metadata.message_type
        self._number = number
        self._lanes: list[LaneState] = []
        self._unsent: set[Turn] = set()
        self._awaited: dict[str, Turn] = {}
        self._invitations: list[Invitation] = []
        by_node = {message.metadata.dst_node_id: message for message in messages}
        program = setup.program
        head_keys, body_keys = map(program.travelling, (program.client_keys, program.body_keys))
        for index, lane in enumerate(lane for lane in lanes if lane.clients):
            own = [by_node[client.node_id] for client in lane.clients]
            arrays = own[0].content.array_records[setup.arrays_key]
            # The server knows private heads only as they were at the start.
            head = select(engine.initial if setup.heads == "private" else arrays, head_keys)
            state = LaneState(lane, index, head, select(arrays, body_keys), setup.returns)
            for client, message in zip(lane.clients, own, strict=True):
                state.queue.append(
                    Turn(client, message, state, has_head=client in engine.private_sites)
                )
            self._lanes.append(state)
        self._turns = [turn for lane in self._lanes for turn in lane.queue]
        self._unsent.update(self._turns)

        hosted = engine.hosts(lanes)
        # On one machine a hosted lane keeps two processes busy, the client's and the server's.
        nearby = engine.simulated or (hosted and is_loopback(engine.link().address))
        threads = threads_per(len(self._lanes) * (2 if hosted and nearby else 1))
        self._training = training = self._kind.startswith(MessageType.TRAIN)
        self._host = None
        if hosted:
            self._host = Host(
                program, engine.frozen, setup.optimizer, threads, training, self._changed
            )
        self._ticket: dict[str, Any] = {
            "plan": program.plan,
            "digest": program.digest,
            "keys": program.keys,
            "settings": program.settings(),
            "arrays_key": setup.arrays_key,
            "weight_key": setup.weight_key,
            "own_optimizer": setup.optimizer is not None,
            "factory": None if hosted else engine.factory_name,
            "simulated": engine.simulated,
            "threads": threads if nearby else None,
            "run": engine.name,
            "heads": setup.heads,
            "returns": setup.returns,
            "digests": engine.frozen.digests,
            "frozen": {} if hosted else engine.frozen.tensors,
            "selection": vars(setup.selection) if training and setup.selection else None,
            "local_loss": training and setup.local_loss,
            "codec": setup.codec if training or setup.codec == "none" else "fp16",
            "micro_batches": setup.micro_batches,
        }

    def run(self, timeout: float) -> Outcome:
        start = time.monotonic()
        try:
            while (self._unsent or self._awaited) and time.monotonic() < start + timeout:
                self._send_due()
                self._check_gathered()
                replies = list(self._engine.grid.pull_messages(list(self._awaited)))
                for reply in replies:
                    self._settle(self._awaited.pop(reply.metadata.reply_to_message_id), reply)
                if not replies:
                    time.sleep(_POLL_SECONDS[self._engine.simulated])
        finally:
            for invitation in self._invitations:
                self._engine.link().withdraw(invitation)
            for turn in self._turns:
                self._drop(turn, f"The round ended, or reached its timeout of {timeout:g} s.")
        meter = Meter()
        for turn in self._turns:
            meter.add(turn.meter)
        models = [model for lane in self._lanes for model in lane.results()]
        return Outcome(models, self._turns, meter, time.monotonic() - start)

    def _send_due(self) -> None:
        # Real nodes all start at once and wait on the link. A simulated client that waited
        # would hold a worker, so it starts when it is due.
        at_once = self._host is not None and not self._engine.simulated
        with self._changed:
            due = [
                turn
                for lane in self._lanes
                for turn in (
                    lane.queue if at_once or lane.order != "turn" else list(lane.queue)[:1]
                )
                if turn in self._unsent
            ]
        if not due:
            return
        self._unsent.difference_update(due)
        ids = list(self._engine.grid.push_messages([self._message_for(turn) for turn in due]))
        for turn, message_id in zip(due, ids or [""] * len(due), strict=True):
            if message_id:
                self._awaited[message_id] = turn
            else:
                self._drop(turn, "The SuperLink did not accept the message.")

    def _message_for(self, turn: Turn) -> Message:
        setup, lane, original = self._setup, turn.lane, turn.message
        loop_seed, body_seed = (
            derive_seed(setup.seed, self._number, self._kind, turn.client.id, use)
            for use in ("loop", "body")
        )
        content = RecordDict(dict(original.content))
        invitation = None
        if self._host:
            self._invitations.append(
                self._engine.link().invite(
                    self._host.endpoint(turn, body_seed, self._ticket["codec"])
                )
            )
            invitation = dataclasses.asdict(self._invitations[-1])
            del content[setup.arrays_key]
        else:
            content[setup.arrays_key], content[BODY] = lane.head_for(turn), lane.body
        ticket = Ticket(
            **self._ticket,
            loop_seed=loop_seed,
            body_seed=None if self._host else body_seed,
            lane=lane.index,
            order=lane.order,
            invitation=invitation,
        )
        about = original.metadata
        return Message(
            ticket.write(content),
            about.dst_node_id,
            about.message_type,
            ttl=about.ttl,
            group_id=about.group_id,
        )

    def _settle(self, turn: Turn, reply: Message) -> None:
        if failure := failure_in(reply):
            self._drop(turn, failure)
            if turn.failure:  # The client's own account says more than a closed stream.
                turn.failure = failure
            return
        content = reply.content
        receipt = Receipt.read(content)
        if receipt:
            turn.scored = receipt.scored
            turn.meter.down["weights"] += self._engine.frozen.bytes_fetched(
                turn.client, receipt.fetched, self._engine.simulated
            )
        if receipt and not self._host:
            turn.meter.add(Meter(Counter(receipt.up), Counter(receipt.down)))
            head, body = (content.array_records.get(key) for key in (self._setup.arrays_key, BODY))
            turn.lane.commit(turn, receipt.weight, head if self._training else None, body)
        self._drop(turn, "The client replied without taking its turn.")
        for key in (NOTE, BODY, *[self._setup.arrays_key] * self._training):
            content.pop(key, None)
        turn.reply = reply

    def _drop(self, turn: Turn, reason: str) -> None:
        with self._changed:
            turn.lane.drop(turn, reason)
            self._changed.notify_all()

    def _check_gathered(self) -> None:
        """Clients that must all run at once each hold a worker; too few would wait forever."""
        for lane in self._lanes:
            if not (lane.order != "turn" and self._engine.simulated):
                continue
            with self._changed:
                arrivals = [turn.arrived_at for turn in lane.queue]
            here = [moment for moment in arrivals if moment is not None]
            if here and None in arrivals and time.monotonic() - max(here) > _GATHER_SECONDS:
                raise ConfigError(
                    f"This method needs a Ray worker for each of the {len(arrivals)} "
                    f"clients, but only {len(here)} started: add --federation-config "
                    f"'client-resources-num-cpus=1 init-args-num-cpus={len(self._turns)}' to "
                    "flwr run."
                )
