"""Who the nodes are. Flower's node ids are random, so order and seeds go by partition id."""

import logging
import time
from dataclasses import dataclass

from flwr.app import Message, MessageType, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from flwr_split.errors import ConfigError, SplitError
from flwr_split.flower import SimulationGrid, is_simulation
from flwr_split.hardware import device_for, threads_per
from flwr_split.messages import Failure, Hello

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Client:
    """A node. `partition` is the "partition-id" of its node config, if it has one."""

    node_id: int
    partition: int | None

    @property
    def id(self) -> int:
        """The partition id or else the node id; clients are ordered and seeded by it."""
        return self.node_id if self.partition is None else self.partition


class Roster:
    """Asks each node once who it is."""

    def __init__(self, grid: Grid, timeout: float) -> None:
        self._grid = grid
        self._timeout = timeout
        self._known: dict[int, Client] = {}
        self._last = Hello()

    def clients(self, minimum: int | None) -> list[Client]:
        """Wait for enough nodes and return all that are connected, in order.

        A simulation waits for all of its nodes, and a deployment for two by default.
        """
        simulated = is_simulation(self._grid)
        wanted = self._last.partitions or 1 if simulated else minimum or 2
        nodes = wait_for_nodes(self._grid, wanted)
        self._greet([node for node in nodes if node not in self._known])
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

    def _greet(self, nodes: list[int]) -> None:
        if not nodes:
            return
        # Mods run only for registered handlers, so this poses as a training message.
        messages = [Message(Hello().write(RecordDict()), node, MessageType.TRAIN) for node in nodes]
        reasons = []
        for reply in self._grid.send_and_receive(messages, timeout=self._timeout):
            if answer := reply.has_content() and Hello.read(reply.content):
                node = reply.metadata.src_node_id
                self._known[node] = Client(node, answer.partition)
                self._last = answer
            else:
                reasons.append(failure_in(reply))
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
    return failure.reason if failure else None
