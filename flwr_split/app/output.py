"""A run's directory, and the line of progress that goes with each of its rounds."""

import importlib.metadata
import itertools
import json
import time
from pathlib import Path
from typing import Any

import tomli_w
from safetensors.torch import save_file
from torch import Tensor

from flwr_split.app.config import RunConfig
from flwr_split.app.saved import recipe
from flwr_split.app.task import Task
from flwr_split.errors import ConfigError, make_folder

FORMAT = 1
_FILES = ("run.json", "config.toml", "metrics.jsonl", "model.safetensors", "body.safetensors")


class RunDirectory:
    """Writes a run. Nothing is written before the first round has succeeded."""

    def __init__(self, config: RunConfig, task: Task, whole_model: bool) -> None:
        self._weights = "model.safetensors" if whole_model else "body.safetensors"
        self._config = config
        self._task = task
        self._metadata = recipe(config, task)
        self._first_round_ended = 0.0
        self.path = _claim(config)

    def add_round(
        self, metrics: dict[str, Any], state: dict[str, Tensor], evaluation: dict[str, Any]
    ) -> None:
        """Save the model and the round's metrics, and report progress."""
        if metrics["round"] == 1:
            self._describe_run()
        partial = self.path / f"{self._weights}.partial"
        save_file(
            {key: tensor.contiguous() for key, tensor in state.items()}, partial, self._metadata
        )
        partial.replace(self.path / self._weights)
        _write_json(self.path / "evaluation.json", evaluation)
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")
        print(self._progress(metrics), flush=True)

    def close(self) -> None:
        """Give the directory up if no round was written."""
        if not (self.path / "metrics.jsonl").exists():
            (self.path / "run.json").unlink()
            if not any(self.path.iterdir()) and not self._config.output_dir:
                self.path.rmdir()

    def _describe_run(self) -> None:
        task = self._task
        about = {
            "format": FORMAT,
            "versions": {name: importlib.metadata.version(name) for name in ("flwr", "torch")},
            "model": {"shape": task.shape, "outputs": task.outputs, "regression": task.regression},
            "classes": task.names,
            "features": task.features,
        }
        _write_json(self.path / "run.json", about)
        config = self._config.as_dict() | {"output-dir": str(self.path)}
        (self.path / "config.toml").write_text(tomli_w.dumps(config), encoding="utf-8")

    def _progress(self, metrics: dict[str, Any]) -> str:
        done, rounds, now = metrics["round"], self._config.num_server_rounds, time.monotonic()
        if done == 1:  # The first round includes start-up, so later ones predict better.
            self._first_round_ended, pace = now, metrics["train_seconds"]
        else:
            pace = (now - self._first_round_ended) / (done - 1)
        minutes, seconds = divmod(round(pace * (rounds - done)), 60)
        scores = [
            f"{key} {metrics[key]:.4f}"
            for key in ("loss", "accuracy", "auc", "mae", "rmsle")
            if key in metrics
        ]
        return "  ".join(
            [
                f"Round {done:{len(str(rounds))}}/{rounds}",
                *scores,
                f"{metrics['samples'] / metrics['train_seconds']:,.0f} samples/s",
                f"{metrics['bytes_up'] / 1e6:,.1f} MB up",
                f"{metrics['bytes_down'] / 1e6:,.1f} MB down",
                f"{minutes}:{seconds:02} left",
            ]
        )


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _claim(config: RunConfig) -> Path:
    """Create a directory's `run.json`, so that no other run can take the same directory."""
    stem = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{config.strategy.rpartition(':')[2]}"
    fresh = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    for name in [config.output_dir] if config.output_dir else fresh:
        path = make_folder(name, "another output-dir")
        if not any((path / file).exists() for file in _FILES):
            (path / "run.json").touch(exist_ok=False)
            return path
    raise ConfigError(f"{path} holds a run already: set another output-dir, or remove that one.")
