"""A site's store: what it keeps for itself between turns, across crashes, and after a run."""

import hashlib
import json
import re
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock
from flwr.app import ArrayRecord, Context
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from flwr_split import files
from flwr_split.errors import ConfigError, SplitError, make_folder
from flwr_split.flower import on_a_supernode
from flwr_split.messages import NOTE, Place
from flwr_split.privacy.dp_sgd import Budget
from flwr_split.privacy.keys import SiteKey
from flwr_split.privacy.ledger import Ledger
from flwr_split.privacy.rules import Rules

DEFAULT_STATE_DIR = "~/.flwr-split"
FORMAT = 1
_NOT_OF_THE_DATA = {"state-dir", "key-file", "ledger", "link-proxy"}


def state_dir(context: Context) -> Path:
    """Return the folder in which a node keeps things. A new one is closed to other users."""
    folder = str(context.node_config.get("state-dir", DEFAULT_STATE_DIR))
    return make_folder(folder, "state-dir", 0o700)


def is_real(context: Context) -> bool:
    """Whether a node is a site, and not one of a simulation's, whatever the server says."""
    return on_a_supernode() or bool(context.node_config.keys() - {"partition-id", "num-partitions"})


def lasting_id(context: Context) -> int:
    """Return a number that a real site keeps when it restarts, unlike its node id."""
    others = {*_NOT_OF_THE_DATA, *Rules().model_dump(by_alias=True)}
    settings = sorted(item for item in context.node_config.items() if item[0] not in others)
    secret = _open_store(state_dir(context))
    return int.from_bytes(hashlib.sha256(repr((secret, settings)).encode()).digest()[:5])


def load_key(settings: Mapping[str, Any]) -> SiteKey | None:
    """Return the key that a node's config names, if it names one."""
    path = settings.get("key-file")
    return SiteKey.load(Path(str(path)).expanduser()) if path else None


def log_sent(context: Context, **event: Any) -> None:
    """Add a line to a real site's log of what has left it."""
    line = json.dumps({"time": time.strftime("%Y-%m-%dT%H:%M:%S%z"), **event}, default=repr)
    files.append(state_dir(context) / "sent.jsonl", line)


class Site:
    """A node's part in one run. A simulated site's store is in the run's directory."""

    def __init__(self, context: Context, place: Place) -> None:
        if (place.store and is_real(context)) or not re.fullmatch(r"[\w-]+", place.run):
            raise SplitError("The server takes this SuperNode for a simulated one.")
        self.is_real = place.store is None
        self.number = int(place.client)
        self.settings = context.node_config
        self.rules = Rules.of(self.settings, strictly=True)
        self.metadata: dict[str, str] = {}  # For the model that the site may save.
        self._context, self._place = context, place
        self._root = Path(place.store or state_dir(context)).expanduser().absolute()
        self._of_run = self._root / place.run if self.is_real else self._root
        self._own = self._of_run / f"site-{self.number}"
        if self.is_real:
            _open_store(self.in_store("."))

    def in_store(self, name: str) -> Path:
        """Return a folder that outlasts a real site's runs."""
        return make_folder((self._root if self.is_real else self._own) / name, "state-dir")

    def in_run(self, name: str) -> Path:
        """Return the path of a file that is for this run alone."""
        return make_folder(self._own, "state-dir") / name

    def recall(self) -> dict[str, dict[str, Tensor]]:
        """Return, by name, what was kept in the last turn that the server counts."""
        parts: dict[str, dict[str, Tensor]] = {}
        for key, tensor in self._read().items():
            name, _, key = key.partition("/")
            parts.setdefault(name, {})[key] = tensor
        return parts

    def keep(self, server_round: int, parts: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Keep a turn's private parts, beside those of the turn before in case it is undone."""
        state = {f"{name}/{key}": t for name, part in parts.items() for key, t in part.items()}
        path = self.in_run(_name(server_round))
        _save(path, state, self.metadata | {"format": str(FORMAT)})
        for old in path.parent.glob(_name("*")):
            if old.name not in (path.name, _name(self._place.kept)):
                old.unlink()
        if not self.is_real:  # On a Ray cluster, the next turn may be on another machine.
            self._context.state[NOTE] = ArrayRecord(
                {f"{server_round}/{key}": tensor for key, tensor in state.items()}
            )

    def save_model(self, state: Mapping[str, Tensor]) -> Path:
        """Write the site's private part, with all that the server has released."""
        path = make_folder(self._of_run, "state-dir") / f"site-{self.number}.safetensors"
        _save(path, {**self.recall().get("head", {}), **state}, self.metadata)
        return path

    def ledger(self, budget: Budget) -> Ledger:
        """Return the account of the site's data."""
        path = self.in_store(".") / "privacy.sqlite"
        unnamed = str(self.settings.get("partition-id", ""))
        return Ledger(path, _names_of_data(self.settings), unnamed, budget.epsilon, budget.delta)

    def key(self) -> SiteKey:
        """Return the sites' key. Simulated sites make their own."""
        if key := load_key(self.settings):
            return key
        if self.is_real:
            raise ConfigError(
                "This site has no key to encrypt with: make one with `flwr-split keygen`, and "
                "give it to every site as key-file in its node config."
            )
        path = make_folder(self._root, "output-dir") / "sites.key"
        with FileLock(self._root / ".lock"):
            if not path.exists():
                SiteKey.generate(path)
        return SiteKey.load(path)

    def log(self, **event: Any) -> None:
        """Note what has left a real site."""
        if self.is_real:
            log_sent(self._context, run=self._place.run, site=self.number, **event)

    def _read(self) -> dict[str, Tensor]:
        kept = self._place.kept
        path = self._own / _name(kept)
        try:
            with safe_open(path, "pt") as file:
                stored = file.metadata()
                self.metadata = {k: v for k, v in stored.items() if k != "format"} | self.metadata
                return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except FileNotFoundError:
            state = self._context.state.array_records.get(NOTE, ArrayRecord()).to_torch_state_dict()
            return {k.partition("/")[2]: t for k, t in state.items() if k.startswith(f"{kept}/")}
        except (OSError, SafetensorError):
            raise ConfigError(f"{path} is damaged: restore it, or start a new run.") from None


def _name(server_round: object) -> str:
    return f"round-{server_round}.safetensors"


def _save(path: Path, state: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    # Tied tensors share memory, which safetensors refuses.
    copies = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in state.items()}
    files.write(path, save(copies, metadata or None))


def _open_store(folder: Path) -> str:
    """Return a store's secret, after making sure that this version can read the store."""
    path = folder / "store.json"
    with FileLock(folder / ".lock"):
        if not path.exists():
            files.write(path, json.dumps({"format": FORMAT, "secret": secrets.token_hex(16)}))
    try:
        about = json.loads(path.read_bytes())
        if about["format"] == FORMAT:
            return str(about["secret"])
    except (ValueError, LookupError, TypeError):
        raise ConfigError(f"{path} is damaged: restore it.") from None
    raise ConfigError(f"{folder} has format {about['format']}, not {FORMAT}: update flwr-split.")


def _names_of_data(settings: Mapping[str, Any]) -> list[str]:
    """Name a site's data by its place and by its content, so that either may change."""
    names = [f"name:{settings['ledger']}"] if "ledger" in settings else []
    if "dataset" not in settings:
        return names
    path = Path(str(settings["dataset"])).expanduser().resolve()
    if path.is_file():
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256")
    elif path.is_dir():
        sizes = sorted((f.name, f.stat().st_size) for f in path.rglob("*") if f.is_file())
        content = hashlib.sha256(repr(sizes).encode())
    else:
        return [*names, f"name:{settings['dataset']}"]
    return [*names, f"path:{path}", f"content:{content.hexdigest()}"]
