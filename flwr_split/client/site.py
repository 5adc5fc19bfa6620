"""What a site keeps for itself: between a run's turns, and when the run is over."""

from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Context
from safetensors.torch import save_file

from flwr_split.errors import make_folder
from flwr_split.messages import NOTE, Delivery

DEFAULT_STATE_DIR = "~/.flwr-split"
_METADATA = f"{NOTE}.metadata"


def label_saved_models(context: Context, metadata: dict[str, str]) -> None:
    """Set the metadata of the safetensors file that this site may save when the run is over."""
    context.state[_METADATA] = ConfigRecord({**metadata})


def state_dir(context: Context) -> Path:
    """Return the folder in which a node keeps things."""
    return Path(str(context.node_config.get("state-dir", DEFAULT_STATE_DIR)))


class Site:
    """A node's own records of one run. They live in its Flower context, which stays with it."""

    def __init__(self, context: Context, run: str) -> None:
        self._context = context
        self._run = run
        self.number = int(context.node_config.get("partition-id", context.node_id))

    def recall(self, name: str) -> ArrayRecord:
        """Return what was kept under a name, which may be nothing."""
        return self._context.state.array_records.get(self._key(name), ArrayRecord())

    def keep(self, name: str, arrays: ArrayRecord) -> None:
        """Keep arrays for later turns."""
        self._context.state[self._key(name)] = arrays

    def folder(self, given: str | None) -> Path:
        """Return the folder for the site's model: the one given to a simulation, or its own."""
        return make_folder(given, "state-dir") if given else self.in_store(self._run)

    def in_store(self, name: str) -> Path:
        """Return a folder of the site's store, which outlasts runs."""
        return make_folder(state_dir(self._context) / name, "state-dir")

    def save_model(self, delivery: Delivery, body: ArrayRecord) -> Path:
        """Write the site's private part, with the body if the server released it."""
        path = self.folder(delivery.folder) / f"site-{self.number}.safetensors"
        state = ArrayRecord({**self.recall("head"), **body}).to_torch_state_dict()
        labels = self._context.state.config_records.get(_METADATA, ConfigRecord())
        metadata = {key: str(value) for key, value in labels.items()}
        save_file(
            {key: tensor.contiguous() for key, tensor in state.items()}, path, metadata or None
        )
        return path

    def _key(self, name: str) -> str:
        return f"{NOTE}.{self._run}.{name}"
