"""One round: sends each turn's message when it is due, and settles turns as they end."""

import dataclasses
import secrets
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord, Message, MessageType, RecordDict

from flwr_split.errors import ConfigError, one_line
from flwr_split.hardware import threads_per
from flwr_split.link import Invitation, Meter
from flwr_split.link.network import is_loopback
from flwr_split.messages import BODY, NOTE, SEALED_BODY, SEALED_HEAD, Receipt, Ticket, select
from flwr_split.randomness import derive_seed
from flwr_split.server.hosting import Host
from flwr_split.server.lanes import Lane, LaneState, Turn
from flwr_split.server.roster import Client, failure_in

if TYPE_CHECKING:
    from flwr_split.server.engine import Engine

_POLL_SECONDS = {True: 0.01, False: 0.1}  # By whether the run is simulated.
_GATHER_SECONDS = 20
_SECONDS_TO_EXPLAIN = 15  # For a client that hung up to say why, through Flower.


@dataclass
class Outcome:
    """A finished round: the whole models to aggregate with their sample counts, and its turns."""

    models: list[tuple[ArrayRecord, float]]
    turns: list[Turn]
    meter: Meter
    seconds: float = 0.0  # From the first message to the aggregated model.
    lost: dict[int, str] = dataclasses.field(default_factory=dict)  # Why, by client id.


class Round:
    """`unanswered` has, by message id, the turns whose Flower reply has not come."""

    def __init__(
        self,
        engine: "Engine",
        number: int,
        lanes: Sequence[Lane],
        messages: Sequence[Message],
        turns_left: Mapping[Client, int],
    ) -> None:
        self._engine, self._number, self._turns_left = engine, number, turns_left
        self._setup = setup = engine.setup
        self._changed = threading.Condition()
        self._kind = messages[0].metadata.message_type
        self._training = training = self._kind.startswith(MessageType.TRAIN)
        by_node = {message.metadata.dst_node_id: message for message in messages}
        lanes = [lane for lane in lanes if lane.clients]
        self._lanes = [self._start(index, lane, by_node) for index, lane in enumerate(lanes)]
        self._turns = [turn for lane in self._lanes for turn in lane.queue]
        self._unsent = set(self._turns)
        self.unanswered: dict[str, Turn] = {}
        self._invitations: dict[Turn, Invitation] = {}

        hosted, program = engine.hosts(lanes), setup.program
        # On one machine a hosted lane keeps two processes busy, the client's and the server's.
        nearby = engine.simulated or (hosted and is_loopback(engine.link().address))
        threads = threads_per(len(self._lanes) * (2 if hosted and nearby else 1))
        self._host = (
            Host(setup, engine.frozen, threads, training, self._changed) if hosted else None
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
            "threads": threads if nearby else None,
            "agreed": setup.terms.as_dict(),
            "round": number,
            "rounds": engine.rounds,
            "key": engine.progress.key,
            "returns": setup.returns,
            "digests": engine.frozen.digests,
            "frozen": {} if hosted else engine.frozen.tensors,
            "selection": vars(setup.selection) if training and setup.selection else None,
            "local_loss": training and setup.local_loss,
            "codec": setup.codec if training or setup.codec == "none" else "fp16",
            "micro_batches": setup.micro_batches,
            "timed": training and setup.timed,
        }

    def run(self, timeout: float) -> Outcome:
        """Play the round out, in `timeout` seconds at most."""
        start = time.monotonic()
        try:
            while self._goes_on() and time.monotonic() < start + timeout:
                self._send_due()
                self._check_gathered()
                self._drop_stalled()
                replies = list(self._engine.grid.pull_messages(list(self.unanswered)))
                for reply in replies:
                    self._settle(self.unanswered.pop(reply.metadata.reply_to_message_id), reply)
                if not replies:
                    time.sleep(_POLL_SECONDS[self._engine.simulated])
        finally:
            for turn in self._turns:
                self._drop(turn, f"The round ended, or reached its timeout of {timeout:g} s.")
        meter = Meter()
        for turn in self._turns:
            if turn.reply or not self._setup.terms.dp:  # Only a receipt hides batch sizes.
                meter.add(turn.meter)
        models = [model for lane in self._lanes for model in lane.results()]
        lost = {turn.client.id: turn.failure for turn in self._turns if turn.failure}
        return Outcome(models, self._turns, meter, time.monotonic() - start, lost)

    def _start(self, index: int, lane: Lane, by_node: Mapping[int, Message]) -> LaneState:
        setup, program, engine = self._setup, self._setup.program, self._engine
        own = [by_node[client.node_id] for client in lane.clients]
        arrays = own[0].content.array_records[setup.arrays_key]

        def part(keys: list[str], sealed: str) -> ArrayRecord:
            if sealed in arrays:
                return select(arrays, [sealed])
            # The server knows private and encrypted parts only as they were at the start.
            keys = program.travelling(keys)
            return select(arrays if arrays.keys() >= set(keys) else engine.initial, keys)

        head, body = part(program.client_keys, SEALED_HEAD), part(program.body_keys, SEALED_BODY)
        state = LaneState(lane, index, head, body, setup)
        for client, message in zip(lane.clients, own, strict=True):
            has_head = setup.terms.heads == "private" and client.id in engine.progress.kept
            state.queue.append(Turn(client, message, state, has_head=has_head))
        return state

    def _goes_on(self) -> bool:
        now = time.monotonic()
        return bool(self._unsent) or any(
            turn.ended_at is None or now < turn.ended_at + self._grace(turn)
            for turn in self.unanswered.values()
        )

    def _grace(self, turn: Turn) -> float:
        """Return how long to wait for the Flower reply of a turn that has ended on the link."""
        if turn.failure:
            return _SECONDS_TO_EXPLAIN * turn.hung_up
        return max(self._engine.turn_timeout, _SECONDS_TO_EXPLAIN)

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
                self.unanswered[message_id] = turn
            else:
                self._drop(turn, "The SuperLink did not accept the message.")

    def _message_for(self, turn: Turn) -> Message:
        setup, engine, lane, original = self._setup, self._engine, turn.lane, turn.message
        loop_seed, body_seed = (
            derive_seed(setup.seed, self._number, self._kind, turn.client.id, use)
            for use in ("loop", "body")
        )
        if setup.terms.dp:  # Known dropout masks would tie each record to the rest of its batch.
            body_seed = secrets.randbits(63)
        content = RecordDict(dict(original.content))
        invitation = None
        if self._host:
            endpoint = self._host.endpoint(turn, body_seed, self._ticket["codec"])
            self._invitations[turn] = engine.link().invite(endpoint)
            invitation = dataclasses.asdict(self._invitations[turn])
            del content[setup.arrays_key]
        else:
            content[setup.arrays_key], content[BODY] = lane.head_for(turn), lane.body
        body_is_there = not self._host or (setup.terms.seals_body and not setup.terms.dp)
        ticket = Ticket(
            **self._ticket,
            loop_seed=loop_seed,
            body_seed=body_seed if body_is_there else None,
            lane=lane.index,
            order=lane.order,
            at=engine.place_of(turn.client),
            turns=self._turns_left.get(turn.client, 1),
            has_spent=bool(engine.progress.epsilons.get(turn.client.id)),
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
        try:
            if not (failure := failure_in(reply)):
                self._read(turn, reply.content)
                turn.reply = reply
        except Exception as error:
            failure = f"The client's reply is malformed ({one_line(error)})."
        self._drop(turn, failure or "The client replied without taking its turn.")
        if failure and turn.failure and turn.hung_up:  # Its own account says more.
            turn.failure = failure

    def _read(self, turn: Turn, content: RecordDict) -> None:
        receipt, arrays_key = Receipt.read(content), self._setup.arrays_key
        if receipt:
            turn.scored, turn.is_spent = int(receipt.scored), bool(receipt.is_spent)
            turn.epsilon = None if receipt.epsilon is None else float(receipt.epsilon)
            turn.trace, engine = receipt.trace, self._engine
            if not (engine.simulated and turn.client.id in engine.progress.kept):  # Across resumes.
                turn.meter.down["weights"] += engine.frozen.bytes_fetched(
                    turn.client, receipt.fetched, engine.simulated
                )
            if not self._host:
                turn.meter.add(Meter(Counter(receipt.up), Counter(receipt.down)))
                head, body = (content.array_records.get(key) for key in (arrays_key, BODY))
                turn.lane.commit(turn, receipt.weight, head if self._training else None, body)
            turn.meter.scale(receipt.factors)
        for key in (NOTE, BODY, *[arrays_key] * self._training):
            content.pop(key, None)

    def _drop(self, turn: Turn, reason: str) -> None:
        with self._changed:
            turn.lane.drop(turn, reason)
            self._changed.notify_all()
        if invitation := self._invitations.pop(turn, None):
            self._engine.link().withdraw(invitation)

    def _drop_stalled(self) -> None:
        """End the turns that are due, and from whose clients nothing has been heard."""
        engine, now = self._engine, time.monotonic()
        if not (self._host or (self._setup.turn_timeout and not engine.simulated)):
            return
        with self._changed:
            due = [
                turn
                for lane in self._lanes
                for turn in (lane.queue if lane.order == "step" else list(lane.queue)[:1])
            ]
        for turn in due:
            # A simulated client may have to wait for a worker before it can call.
            if turn.due_at is None or (engine.simulated and turn.arrived_at is None):
                turn.due_at = now
            if not turn.is_served and now > max(turn.due_at, turn.heard_at) + engine.turn_timeout:
                self._drop(turn, f"The client was silent for {engine.turn_timeout:g} s.")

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
