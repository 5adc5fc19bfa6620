"""A saved model carries, as safetensors metadata, all that is needed to apply it."""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from torch import nn

from flwr_split.app.config import RunConfig
from flwr_split.app.task import Task, build_model, model_name
from flwr_split.errors import ConfigError, one_line

_KEY = "flwr-split"
_FOR_AUDITS = ("strategy", "cut", "tail", "loss-on", "codec", "encrypt", "dp-")


class _Recipe(BaseModel):
    format: Literal[1] = 1
    config: dict[str, str]
    task: Task


class Saved(NamedTuple):
    """A trained model in eval mode, and the settings and task with which it was trained."""

    model: nn.Module
    config: dict[str, str]
    task: Task


def recipe(config: RunConfig, task: Task) -> dict[str, str]:
    """Return the metadata for a model's file."""
    changed = config.model_dump(by_alias=True, exclude_defaults=True)
    settings = {key: str(value) for key, value in changed.items() if key.startswith(_FOR_AUDITS)}
    settings |= {"model": model_name(config, task), "group": config.group, "ignore": config.ignore}
    return {_KEY: _Recipe(config=settings, task=task).model_dump_json()}


def load_saved(run: Path) -> Saved:
    """Load a run directory's model, or a model's file."""
    path = run / "model.safetensors" if run.is_dir() else run
    if not path.exists() and (run / "body.safetensors").exists():
        raise ConfigError(
            f"{run} has private or encrypted parts: give a site's own site-N.safetensors, which "
            "is under sites/ after a simulation and otherwise in the site's state-dir."
        )
    try:
        with safe_open(path, "pt") as file:
            saved = _Recipe.model_validate_json((file.metadata() or {}).get(_KEY, ""))
            state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"{path} cannot be read ({one_line(error)}): give a run directory or a model's file."
        ) from None
    except ValidationError:
        raise ConfigError(
            f"{path} does not say how its data was read: give a model that this version's "
            "built-in app saved."
        ) from None
    model = build_model(RunConfig.parse(saved.config), saved.task)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ConfigError(
            f"{path} is not the whole of {saved.config['model']!r} ({one_line(error)[:200]}): "
            "give the run's or a site's model, and leave the model's code as it was."
        ) from None
    return Saved(model.eval(), saved.config, saved.task)
