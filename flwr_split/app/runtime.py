"""Runs a ServerApp and its ClientApp in this process, with no daemon and no socket."""

import copy
import logging
import secrets
import threading
import uuid
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import log
from flwr.serverapp import Grid, ServerApp

from flwr_split.client.attachment import stop_signal
from flwr_split.errors import ConfigError, one_line
from flwr_split.flower import SERVER_NODE_ID, SimulationGrid, outside_a_runtime, set_message_id
from flwr_split.hardware import cores
from flwr_split.messages import Ticket
from flwr_split.randomness import Stream

_CLIENT_APP_RAISED = 2  # Flower's error code.


def simulate(
    server_app: ServerApp,
    client_app: ClientApp,
    num_nodes: int,
    run_config: Mapping[str, Any] | None = None,
    *,
    workers: int | None = None,
    node_configs: Sequence[Mapping[str, Any]] | None = None,
) -> None:
    """Run a Flower app in this process. What the ServerApp raises is raised here.

    Parameters
    ----------
    server_app, client_app : ServerApp, ClientApp
        The same apps that `flwr run` would load.
    num_nodes : int
        Each node's config has its "partition-id" and "num-partitions".
    run_config : mapping, optional
        Becomes `context.run_config`.
    workers : int, optional
        How many clients run at once, each in a thread; by default one for each core. Every
        client has random generators of its own, so the threads take turns in the ClientApp's
        own code and run in parallel inside the attached model.
    node_configs : sequence of mappings, optional
        One for each node, in place of its partition. The nodes then act as real sites, with
        their rules and stores, and reach the body over the network link.
    """
    if num_nodes < 1 or (workers is not None and workers < 1):
        raise ConfigError("A simulation needs at least one node and one worker.")
    if node_configs is not None and len(node_configs) != num_nodes:
        raise ConfigError(f"node_configs has {len(node_configs)} entries, for {num_nodes} nodes.")
    config = dict(run_config or {})
    partitions = [{"partition-id": i, "num-partitions": num_nodes} for i in range(num_nodes)]
    with outside_a_runtime(secrets.randbits(63)) as run:
        if node_configs is None:
            grid: _InProcessGrid = _SimulatedGrid(
                client_app, run, partitions, config, workers or cores()
            )
        else:
            # All sites run at once, and messages for one that has stalled wait in threads too.
            grid = _InProcessGrid(client_app, run, node_configs, config, 4 * num_nodes)
        try:
            server_app(grid, Context(run.run_id, SERVER_NODE_ID, {}, RecordDict(), config))
        finally:
            grid.close()


class _InProcessGrid(Grid):
    """Delivers copies of messages to a ClientApp that runs in threads."""

    def __init__(
        self,
        app: ClientApp,
        run: Any,
        nodes: Sequence[Mapping[str, Any]],
        config: dict[str, Any],
        workers: int,
    ) -> None:
        self._app = app
        self._run = run
        self._nodes: dict[int, tuple[Context, threading.Lock]] = {}
        self._stop = threading.Event()
        for node, node_config in enumerate(nodes, SERVER_NODE_ID + 1):
            context = Context(run.run_id, node, dict(node_config), RecordDict(), dict(config))
            self._nodes[node] = (context, threading.Lock())
        self._workers = ThreadPoolExecutor(workers, "flwr-split-client")
        self._unlimited = ThreadPoolExecutor(len(nodes), "flwr-split-client")
        self._pending: dict[str, Future[Message]] = {}

    def set_run(self, run: Any) -> None:
        self._run = run

    @property
    def run(self) -> Any:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return list(self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message in messages:
            ids.append(uuid.uuid4().hex)
            set_message_id(message, ids[-1])
            ticket = Ticket.read(message.content)
            pool = self._unlimited if ticket and ticket.order != "turn" else self._workers
            self._pending[ids[-1]] = pool.submit(self._deliver, copy.deepcopy(message))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        done = [i for i in message_ids if i in self._pending and self._pending[i].done()]
        return [self._pending.pop(i).result() for i in done]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        ids = list(self.push_messages(messages))
        wait([self._pending[i] for i in ids], timeout)
        return self.pull_messages(ids)

    def close(self) -> None:
        self._stop.set()
        for pool in (self._workers, self._unlimited):
            pool.shutdown(cancel_futures=True)

    def _deliver(self, message: Message) -> Message:
        context, busy = self._nodes[message.metadata.dst_node_id]
        stop_signal.set(self._stop)
        try:
            # Like a process of its own, a client starts with unseeded generators.
            with busy, Stream(secrets.randbits(63)):
                return self._app(message, context)
        except Exception as error:
            log(logging.ERROR, "The ClientApp raised an exception", exc_info=error)
            return Message(Error(_CLIENT_APP_RAISED, one_line(error)), reply_to=message)


class _SimulatedGrid(_InProcessGrid, SimulationGrid):
    """The same, with nodes that may hold the body."""
