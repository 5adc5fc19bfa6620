"""The few things that Flower's public API does not offer. Nothing else uses its private names."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

SERVER_NODE_ID = 1


class SimulationGrid(Grid):
    """A Grid whose nodes all run on the server's behalf, so that they may hold the body."""


def is_simulation(grid: Grid) -> bool:
    """Whether a grid's nodes are simulated. The server decides this; no client is asked."""
    kind = f"{type(grid).__module__}.{type(grid).__name__}"
    return isinstance(grid, SimulationGrid) or kind.endswith(".inmemory_grid.InMemoryGrid")


def on_a_supernode() -> bool:
    """Whether this process runs a ClientApp for a SuperNode, whatever the server says."""
    return hasattr(sys.modules["__main__"], "flwr_clientapp")


@contextmanager
def outside_a_runtime(run_id: int) -> Iterator[Run]:
    """Let messages be made within the block, as Flower's own runtimes do."""
    before = (TaskIdentity._task_id, TaskIdentity._run_id, TaskIdentity._node_id)
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, run_id, SERVER_NODE_ID
    try:
        yield Run.create_empty(run_id)
    finally:
        TaskIdentity._task_id, TaskIdentity._run_id, TaskIdentity._node_id = before


def set_message_id(message: Message, message_id: str) -> None:
    """Give a message the id that its reply will quote."""
    vars(message.metadata)["_message_id"] = message_id


def flowers_mods_in(call_next: Any) -> Iterator[str]:
    """Yield the names of Flower's own mods among those that a mod's `call_next` will run."""
    while inspect.isfunction(call_next) and call_next.__module__.startswith("flwr."):
        held = inspect.getclosurevars(call_next).nonlocals
        mod, call_next = held.get("_mod"), held.get("_ffn")
        kinds = [mod] if inspect.isfunction(mod) else type(mod).__mro__
        yield from (kind.__name__ for kind in kinds if kind.__module__.startswith("flwr."))


class AwaitedArrays(ArrayRecord):
    """An ArrayRecord that is fetched when it is first read."""

    def __init__(self, fetch: Callable[[], ArrayRecord]) -> None:
        super().__init__()
        contents = vars(self).pop("_data")

        class Attributes(dict[str, Any]):
            def __missing__(self, key: str) -> Any:
                if key != "_data":
                    raise KeyError(key)
                contents.update(fetch())
                return self.setdefault(key, contents)

        self.__dict__ = Attributes(vars(self))
