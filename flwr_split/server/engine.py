"""The one engine that runs every method's rounds."""

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from flwr.app import ArrayRecord, Message, MessageType, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from flwr_split.body import name_factory
from flwr_split.cut.recorded import RecordedProgram
from flwr_split.errors import SplitError
from flwr_split.flower import is_simulation
from flwr_split.link import LinkServer
from flwr_split.messages import BODY, SEALED_BODY, Delivery, Hello, Place, select
from flwr_split.server.checkpoints import SITES, Progress
from flwr_split.server.frozen import FrozenPart
from flwr_split.server.lanes import Lane
from flwr_split.server.roster import Client, Roster, failure_in
from flwr_split.server.rounds import Outcome, Round
from flwr_split.server.setup import Setup

TURN_TIMEOUT = 600.0
_TIMEOUTS_TO_SIT_OUT = 5


class Engine:
    """Runs rounds on a grid. It opens the network link when a round first needs it."""

    def __init__(
        self,
        setup: Setup,
        grid: Grid,
        initial: ArrayRecord,
        progress: Progress,
        folder: Path,
        rounds: int,
    ) -> None:
        self.setup, self.grid, self.progress, self.rounds = setup, grid, progress, rounds
        self.initial = initial
        self.frozen = FrozenPart(setup.program, initial)
        self.simulated = is_simulation(grid)
        self.turn_timeout = setup.turn_timeout or TURN_TIMEOUT
        self.roster = Roster(grid, max(self.turn_timeout, TURN_TIMEOUT * self.simulated, 60))
        self.factory_name = setup.optimizer and name_factory(setup.optimizer)
        self._store = str(folder / SITES) if self.simulated else None
        self._link: LinkServer | None = None
        self._unanswered: dict[str, tuple[Client, float]] = {}

    def hosts(self, lanes: Sequence[Lane]) -> bool:
        """Whether the bodies of these lanes run on the server."""
        setup = self.setup
        if setup.program.cut is None:
            return False
        return bool(
            not self.simulated
            or any(lane.order != "turn" for lane in lanes)
            or self.frozen.is_large
            or (setup.optimizer and not self.factory_name)
            or setup.turn_timeout  # Only the link shows that a client is still at work.
            or setup.terms.seals_body
            # A relayed model's own thread cannot watch the body's operations.
            or (setup.terms.dp and not isinstance(setup.program, RecordedProgram))
        )

    def link(self) -> LinkServer:
        """Return the run's link server."""
        if self._link is None:
            reach = self.setup.reach
            self._link = LinkServer(
                reach.address, reach.public_address, certificate=reach.certificate, key=reach.key
            )
        return self._link

    def place_of(self, client: Client) -> tuple[object, ...]:
        """Return where a site finds what it keeps."""
        kept = self.progress.kept.get(client.id)
        return tuple(Place(self.progress.name, client.id, self._store, kept))

    def stalled(self) -> set[Client]:
        """Return the clients that still seem to be at work on a turn that was given up."""
        if self._unanswered:
            replies = self.grid.pull_messages(list(self._unanswered))
            answered = {reply.metadata.reply_to_message_id for reply in replies}
            free = {self._unanswered[k][0] for k in answered}
            since = time.monotonic() - _TIMEOUTS_TO_SIT_OUT * self.turn_timeout
            self._unanswered = {
                k: v for k, v in self._unanswered.items() if v[0] not in free and v[1] > since
            }
        return {client for client, _ in self._unanswered.values()}

    def run(
        self,
        number: int,
        lanes: Sequence[Lane],
        messages: Sequence[Message],
        turns_left: Mapping[Client, int],
        timeout: float,
    ) -> Outcome:
        """Run one round. Each message holds all that is trained, and is never sent as it is."""
        played = Round(self, number, lanes, messages, turns_left)
        outcome = played.run(timeout)
        for message_id, turn in played.unanswered.items():
            # A node that restarts will never answer that message. A SuperNode takes one message
            # at a time, so its answer to a later one also shows that it is free.
            note = Hello(simulated=False).write(RecordDict())
            hello = Message(note, turn.client.node_id, MessageType.TRAIN)
            later = [] if self.simulated else self.grid.push_messages([hello])
            for awaited in filter(None, (message_id, *later)):
                self._unanswered[awaited] = (turn.client, time.monotonic())
        for turn in outcome.turns:
            if turn.epsilon is not None:
                self.progress.epsilons[turn.client.id] = turn.epsilon
        spent = ", ".join(str(turn.client.id) for turn in outcome.turns if turn.is_spent)
        if spent and outcome.models:  # Otherwise the run ends, and says why.
            log(logging.WARNING, "Round %d: client %s has no privacy budget left.", number, spent)
        return outcome

    def readable(self, trained: ArrayRecord) -> ArrayRecord:
        """Return all that the server has of the model: `state_dict` entries and ciphertexts."""
        sealed = select(trained, [name for name in self.setup.sealed if name in trained])
        return ArrayRecord({**self.frozen.added_to(trained, self.setup.readable), **sealed})

    def deliver(self, release_body: bool, timeout: float) -> dict[int, str]:
        """Have each site that has trained save its model; return the paths by client id."""
        program, trained = self.setup.program, self.progress.arrays
        withheld = set() if release_body else {*program.body_keys, SEALED_BODY}
        given = self.frozen.added_to(trained, program.frozen_among(program.client_keys))
        arrays = {**given, **self.readable(trained)}
        released = ArrayRecord({k: a for k, a in arrays.items() if k not in withheld})
        sealed = {
            name: {k: (program.blank_state[k].shape, program.blank_state[k].dtype) for k in keys}
            for name, keys in self.setup.sealed.items()
        }
        kept = self.progress.kept
        sites = {c.node_id: c for c in self.roster.clients(1) if c.id in kept}
        messages = [
            Message(
                Delivery(self.place_of(site), sealed, program.tied).write(
                    RecordDict({BODY: released})
                ),
                node,
                MessageType.TRAIN,
            )
            for node, site in sites.items()
        ]
        paths, reasons = {}, dict.fromkeys(kept, "It did not answer: resume the run to try again.")
        for reply in self.grid.send_and_receive(messages, timeout=min(timeout, TURN_TIMEOUT)):
            site = sites.get(reply.metadata.src_node_id)
            if site and (failure := failure_in(reply)):
                reasons[site.id] = failure
            elif site and (answer := Delivery.read(reply.content)):
                paths[site.id] = answer.path
        for number in sorted(reasons.keys() - paths.keys()):
            log(logging.ERROR, "Client %s did not save its model. %s", number, reasons[number])
        if kept and not paths:
            raise SplitError("No site could save its model: see the errors above.")
        return dict(sorted(paths.items()))

    def close(self) -> None:
        """Stop listening."""
        if self._link:
            self._link.close()
