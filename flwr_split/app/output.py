"""A run's directory, and the line of progress that goes with each of its rounds."""

import importlib.metadata
import json
import time
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w
from safetensors.torch import save
from torch import Tensor

from flwr_split import files
from flwr_split.app.config import RunConfig
from flwr_split.app.saved import recipe
from flwr_split.app.task import Task
from flwr_split.errors import ConfigError, one_line
from flwr_split.server.checkpoints import CHECKPOINT, changed, choose_folder

FORMAT = 1
# These say how long a run is and how its machines meet, and change no round's result.
_MAY_CHANGE = ("num-server-rounds", "resume", "output-dir", "min-", "turn-timeout", "link-")


def stored_run(output_dir: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the run config and the `run.json` of a run that is to be resumed."""
    path = choose_folder(output_dir, "", resume=True)
    try:
        config = tomllib.loads((path / "config.toml").read_text(encoding="utf-8"))
        about = json.loads((path / "run.json").read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{path} is no whole run of the built-in app ({one_line(error)})."
        ) from None
    if about.get("format") != FORMAT:
        raise ConfigError(f"{path} has format {about.get('format')}: update flwr-split.")
    return config, about


def check_unchanged(config: RunConfig, stored: dict[str, Any]) -> None:
    """Refuse to resume with other settings. A model, cut or tail that is left open is the run's."""
    now, then = config.as_dict(), RunConfig.parse(stored).as_dict()
    for key, value in now.items():
        by_default = key in ("model", "cut", "tail") and not value
        by_default |= config.cut == "auto" and key in ("cut", "client-memory")
        if value != then[key] and not (by_default or key.startswith(_MAY_CHANGE)):
            raise changed(key, repr(then[key]), repr(value))


class RunDirectory:
    """Writes a run's model and metrics. The strategy writes its checkpoint after them."""

    def __init__(self, config: RunConfig, task: Task, whole_model: bool) -> None:
        self._weights = "model.safetensors" if whole_model else "body.safetensors"
        self._config = config
        self._task = task
        self._metadata = recipe(config, task)
        self._first: tuple[int, float] | None = None  # A round, and when it ended.
        self._has_begun = False
        label = config.strategy.rpartition(":")[2]
        self.path = choose_folder(config.output_dir, label, config.resume)

    def begin(self, first_round: int, nodes: int | None) -> None:
        """Describe the run, and forget a round that was written but has no checkpoint."""
        self._has_begun, task = True, self._task
        about = {
            "format": FORMAT,
            "versions": {name: importlib.metadata.version(name) for name in ("flwr", "torch")},
            "nodes": nodes,
            "model": task.model_arguments(),
            "classes": task.names,
            "features": task.features,
            "task": task.model_dump(),
        }
        _write_json(self.path / "run.json", about)
        config = self._config.as_dict() | {"output-dir": str(self.path), "resume": False}
        files.write(self.path / "config.toml", tomli_w.dumps(config))
        if (metrics := self.path / "metrics.jsonl").exists():
            lines = metrics.read_bytes().splitlines(keepends=True)
            files.write(metrics, b"".join(lines[: first_round - 1]))

    def add_round(
        self, metrics: dict[str, Any], state: dict[str, Tensor], evaluation: dict[str, Any]
    ) -> None:
        """Save the model and the round's metrics, and report progress."""
        state = {key: tensor.contiguous() for key, tensor in state.items()}
        files.write(self.path / self._weights, save(state, self._metadata))
        _write_json(self.path / "evaluation.json", evaluation)
        files.append(self.path / "metrics.jsonl", json.dumps(metrics))
        print(self._progress(metrics), flush=True)

    def add_timeline(self, timeline: dict[str, Any]) -> None:
        """Save who did what in a round on the simulated clock."""
        files.write(self.path / "timeline.json", json.dumps(timeline) + "\n")

    def close(self) -> None:
        """Give the directory up if it has nothing to resume."""
        if self._has_begun and not (self.path / CHECKPOINT).exists():
            for name in ("run.json", "config.toml", ".lock"):
                (self.path / name).unlink(missing_ok=True)
        if not self._config.output_dir:
            with suppress(OSError):
                self.path.rmdir()

    def _progress(self, metrics: dict[str, Any]) -> str:
        done, rounds, now = metrics["round"], self._config.num_server_rounds, time.monotonic()
        first, ended = self._first = self._first or (done, now)
        # The first round includes start-up, so later ones predict better.
        pace = (now - ended) / (done - first) if done > first else metrics["train_seconds"]
        minutes, seconds = divmod(round(pace * (rounds - done)), 60)
        scores = [
            f"{key} {metrics[key]:.4f}"
            for key in ("loss", "accuracy", "auc", "mae", "rmsle", "epsilon")
            if key in metrics
        ]
        simulated = metrics.get("simulated_seconds")
        return "  ".join(
            [
                f"Round {done:{len(str(rounds))}}/{rounds}",
                *scores,
                f"{metrics['samples'] / metrics['train_seconds']:,.0f} samples/s",
                f"{metrics['bytes_up'] / 1e6:,.1f} MB up",
                f"{metrics['bytes_down'] / 1e6:,.1f} MB down",
                *([] if simulated is None else [f"{simulated:,.2f} s simulated"]),
                f"{minutes}:{seconds:02} left",
            ]
        )


def _write_json(path: Path, value: Any) -> None:
    files.write(path, json.dumps(value, indent=2) + "\n")
