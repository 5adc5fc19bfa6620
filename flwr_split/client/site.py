"""What a site keeps for itself: between a run's turns, and when the run is over."""

from pathlib import Path

from flwr.app import ArrayRecord, Context
from safetensors.torch import save_file

from flwr_split.errors import SplitError
from flwr_split.messages import NOTE, Delivery

DEFAULT_STATE_DIR = "~/.flwr-split"


class Site:
    """A node's own records of one run. They live in its Flower context, which stays with it."""

    def __init__(self, context: Context, run: str) -> None:
        self._context = context
        self._run = run

    def recall(self, name: str) -> ArrayRecord:
        """Return what was kept under a name, which may be nothing."""
        return self._context.state.array_records.get(self._key(name), ArrayRecord())

    def keep(self, name: str, arrays: ArrayRecord) -> None:
        """Keep arrays for later turns."""
        self._context.state[self._key(name)] = arrays

    def save_model(self, delivery: Delivery, body: ArrayRecord) -> Path:
        """Write the site's private part, with the body if the server released it."""
        settings = self._context.node_config
        folder = Path(str(settings.get("state-dir", DEFAULT_STATE_DIR))) / self._run
        folder = Path(delivery.folder) if delivery.folder else folder
        name = f"site-{settings.get('partition-id', self._context.node_id)}.safetensors"
        path = folder.expanduser().absolute() / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            state = ArrayRecord({**self.recall("head"), **body}).to_torch_state_dict()
            save_file({key: tensor.contiguous() for key, tensor in state.items()}, path)
        except OSError as error:
            raise SplitError(f"The site cannot save its model ({error}): set state-dir.") from None
        return path

    def _key(self, name: str) -> str:
        return f"{NOTE}.{self._run}.{name}"
