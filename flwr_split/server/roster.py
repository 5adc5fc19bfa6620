"""Who the nodes are. Flower's node ids are random, so order and seeds go by partition id."""

import logging
import time
from collections import Counter
from dataclasses import dataclass, replace

from flwr.app import Message, MessageType, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from flwr_split.errors import ConfigError, SplitError, one_line
from flwr_split.flower import SimulationGrid, is_simulation
from flwr_split.hardware import device_for, threads_per
from flwr_split.messages import Failure, Hello

_POLL_SECONDS = 0.2
_SECONDS_FOR_A_TWIN = 30


@dataclass(frozen=True)
class Client:
    """A node. `partition` is the "partition-id" of its node config, if it has one."""

    node_id: int
    partition: int | None
    site: int | None = None

    @property
    def id(self) -> int:
        """The partition id, or else a number that the site keeps across restarts.

        Clients are ordered and seeded by it.
        """
        return next(i for i in (self.site, self.partition, self.node_id) if i is not None)


class Roster:
    """Asks each node once who it is."""

    def __init__(self, grid: Grid, timeout: float) -> None:
        self._grid = grid
        self._timeout = timeout
        self._known: dict[int, Client] = {}
        self._gone: set[int] = set()  # Flower lists a node for a while after it has died.
        self._last = Hello()
        self.keys = Counter[str]()  # The fingerprints of the sites' keys.

    @property
    def partitions(self) -> int | None:
        """The number of nodes in a simulation."""
        return self._last.partitions if is_simulation(self._grid) else None

    @property
    def seen(self) -> set[int]:
        """The ids of all the clients that have ever answered."""
        return {client.id for client in self._known.values()}

    def clients(self, minimum: int | None) -> list[Client]:
        """Wait for enough nodes and return all that are connected, in order.

        A simulation waits for all of its nodes, and a deployment for two by default.
        """
        simulated = is_simulation(self._grid)
        wanted = self._last.partitions or 1 if simulated else minimum or 2
        nodes = wait_for_nodes(self._grid, wanted)
        self._greet([node for node in nodes if node not in self._known], nodes)
        nodes = [node for node in nodes if node not in self._gone]
        if simulated and len(nodes) < (self._last.partitions or 0):  # Flower is still adding them.
            return self.clients(minimum)
        if simulated and len(nodes) < (minimum or 0):
            raise ConfigError(
                f"The strategy waits for {minimum} nodes, but the simulation has {len(nodes)}: "
                "lower the strategy's min_* arguments, or simulate more nodes."
            )
        clients = (self._known[node] for node in nodes if node in self._known)
        return sorted(clients, key=lambda client: (client.id, client.node_id))

    def warn_of_idle_hardware(self, lanes: int) -> None:
        """Name the flag with which Flower's Ray workers would use the whole machine."""
        if not is_simulation(self._grid) or isinstance(self._grid, SimulationGrid):
            return
        advice = "%s: pass --federation-config 'client-resources-%s' to flwr run."
        if device_for(0).type == "cuda" and not self._last.has_gpu:
            log(logging.WARNING, advice, "The clients see no GPU", "num-gpus=0.25")
        elif self._last.threads > (share := threads_per(lanes)):
            log(logging.WARNING, advice, "More lanes could run at once", f"num-cpus={share}")

    def _ask(self, nodes: list[int], timeout: float) -> list[Message]:
        # Mods run only for registered handlers, so this poses as a training message.
        hello = Hello(is_simulation(self._grid))
        messages = [Message(hello.write(RecordDict()), node, MessageType.TRAIN) for node in nodes]
        return list(self._grid.send_and_receive(messages, timeout=timeout)) if nodes else []

    def _tell_apart(self, new: list[int], connected: list[int]) -> None:
        """A node with another's id has restarted, unless that other one still answers."""
        ids = {self._known[node].id for node in new}
        older = [n for n in connected if n in self._known and n not in {*new, *self._gone}]
        twins = [node for node in older if self._known[node].id in ids]
        replies = self._ask(twins, min(self._timeout, _SECONDS_FOR_A_TWIN))
        self._gone |= set(twins) - {r.metadata.src_node_id for r in replies if r.has_content()}
        taken = {self._known[node].id for node in older if node not in self._gone}
        for node in sorted(new):
            if self._known[node].id in taken:
                self._known[node] = replace(self._known[node], site=node)
            taken.add(self._known[node].id)

    def _greet(self, nodes: list[int], connected: list[int]) -> None:
        if not nodes:
            return
        reasons = []
        for reply in self._ask(nodes, self._timeout):
            try:
                if answer := reply.has_content() and Hello.read(reply.content):
                    node = reply.metadata.src_node_id
                    ids = (None if i is None else int(i) for i in (answer.partition, answer.site))
                    self._known[node], self._last = Client(node, *ids), answer
                    self.keys.update([str(answer.key)] * bool(answer.key))
                else:
                    reasons.append(failure_in(reply))
            except Exception as error:
                reasons.append(one_line(error))
        self._tell_apart([node for node in nodes if node in self._known], connected)
        if missing := sum(node not in self._known for node in nodes):
            problem = (
                f"{missing} of {len(nodes)} nodes did not answer as split learning clients "
                f"({next(filter(None, reasons), 'no answer')}): the ClientApp needs "
                "mods=[split_mod], with split_mod first, and an @app.train() handler."
            )
            if not self._known:
                raise SplitError(problem)
            log(logging.WARNING, "%s", problem)


def wait_for_nodes(grid: Grid, wanted: int) -> list[int]:
    """Return the ids of the connected nodes, once there are enough."""
    seen = None
    while len(nodes := list(grid.get_node_ids())) < wanted:
        if len(nodes) != seen and not is_simulation(grid):
            log(logging.WARNING, "Waiting for nodes: %d of %d connected.", len(nodes), wanted)
        seen = len(nodes)
        time.sleep(_POLL_SECONDS)
    return nodes


def failure_in(reply: Message) -> str | None:
    """Return, in one line, why a reply is a failure, or None if it is not."""
    if reply.has_error():
        return (reply.error.reason or "").strip().rpartition("\n")[2] or "unknown error"
    failure = Failure.read(reply.content)
    return str(failure.reason) if failure else None
