"""The server's side of agreeing on one task for the sites' own files."""

import logging
from typing import cast

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from flwr_split.app.config import RunConfig
from flwr_split.app.task import TASK, Task
from flwr_split.data import agree, doubts
from flwr_split.errors import ConfigError
from flwr_split.flower import is_simulation
from flwr_split.server.roster import Roster, failure_in, wait_for_nodes

_HELLO_TIMEOUT = 600.0


def ask_sites(grid: Grid, config: RunConfig) -> Task | None:
    """Return the task that the sites' own data make together, or None if they have none."""
    if not is_simulation(grid):
        names = {node: f"node {node}" for node in sorted(wait_for_nodes(grid, config.min_nodes))}
    elif config.file_for_each_node:
        names = {c.node_id: f"site {c.id}" for c in Roster(grid, _HELLO_TIMEOUT).clients(None)}
    else:
        return None
    tasks = _ask(grid, names, RecordDict())
    if not any(task.own_data for task in tasks.values()):
        return None
    agreed = agree(tasks).model_copy(update={"own_data": True})
    for doubt in doubts(tasks):
        log(logging.WARNING, "%s", doubt)
    # A site's rare classes may be among those that others named. Only the site can tell.
    unsure = {node: name for node, name in names.items() if tasks[name].unnamed_classes}
    if unsure:
        _ask(grid, unsure, RecordDict({"config": ConfigRecord({TASK: agreed.model_dump_json()})}))
    return agreed


def count_nodes(grid: Grid) -> int:
    """Return the number of a simulation's nodes, or of those that are connected now."""
    if is_simulation(grid):
        return len(Roster(grid, _HELLO_TIMEOUT).clients(None))
    return len(wait_for_nodes(grid, 1))


def _ask(grid: Grid, names: dict[int, str], content: RecordDict) -> dict[str, Task]:
    questions = [Message(content, node, MessageType.QUERY) for node in names]
    replies = {reply.metadata.src_node_id: reply for reply in grid.send_and_receive(questions)}
    tasks = {}
    for node, name in names.items():
        if failure := (failure_in(replies[node]) if node in replies else "It did not answer."):
            raise ConfigError(f"{name.capitalize()}: {failure}")
        tasks[name] = Task.model_validate_json(cast(str, replies[node].content["config"][TASK]))
    return tasks
