"""The errors that flwr-split raises. Each is one line that gives the cause and the fix."""

import difflib
import importlib
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FrameType, ModuleType

_LIBRARIES = {"flwr_split", "flwr", "torch", "numpy", *sys.stdlib_module_names}

DIVERGED = "Training diverged, for values are no longer finite: lower the learning rate."


class SplitError(RuntimeError):
    """The base of every error that flwr-split raises."""


class CutError(SplitError, ValueError):
    """The model cannot be cut where it was asked to be."""


class ConfigError(SplitError, ValueError):
    """A setting, a path or a data set is wrong."""


class LinkError(SplitError):
    """The link could not be reached, refused a request or broke."""


def did_you_mean(wrong: str, choices: Iterable[str]) -> str:
    """Return a parenthesis that suggests the closest choice, or nothing."""
    close = difflib.get_close_matches(wrong, list(choices), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def one_line(error: BaseException) -> str:
    """Return the error's text on one line, after its type unless it is one of ours."""
    text = " ".join(str(error).split())
    return text if isinstance(error, SplitError) else f"{type(error).__name__}: {text}"


def in_users_code(frame: FrameType) -> bool:
    """Whether a frame runs anything but Python's, torch's, NumPy's, Flower's or our own code."""
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


def place_in_users_code(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Name the first of these lines that is the user's, in place of a traceback."""
    for frame, line in frames:
        if in_users_code(frame):
            return f" ({Path(frame.f_code.co_filename).name}, line {line})"
    return ""


def make_folder(folder: str | Path, setting: str, mode: int = 0o777) -> Path:
    """Create a folder and return its absolute path, or name the setting that is to blame."""
    path = Path(folder).expanduser().absolute()
    try:
        path.mkdir(mode, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written ({error.strerror}): set {setting}.") from None
    return path


def missing_extra(library: str, extra: str) -> ConfigError:
    """Return the error for an optional library that is not installed."""
    return ConfigError(
        f"This needs {library}, which is not installed: install flwr-split with its "
        f"{extra!r} extra (in a clone: pip install '.[{extra}]')."
    )


def require(module: str, extra: str) -> ModuleType:
    """Import an optional library, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name or module, extra) from error
