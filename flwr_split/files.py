"""Reads users' settings, and writes files so that a crash leaves the old or the new one, whole."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flwr_split.errors import ConfigError


def read_toml(path: Path) -> dict[str, Any]:
    """Return a TOML file's keys. The caller explains a file that cannot be opened."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} has another encoding than UTF-8: save it as UTF-8.") from None
    except ValueError as error:
        raise ConfigError(f'{path} is not TOML ({error}): write key = 1 or key = "text".') from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which takes the file's place when the block ends."""
    draft = path.with_name(f"{path.name}.partial")
    try:
        yield draft
        _sync(draft, os.O_RDWR)
        draft.replace(path)
        if os.name == "posix":
            _sync(path.parent, os.O_RDONLY)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written ({error.strerror}).") from None
    finally:
        draft.unlink(missing_ok=True)


def write(path: Path, content: str | bytes) -> None:
    """Replace a file's content."""
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def append(path: Path, line: str) -> None:
    """Add a line to a file."""
    with path.open("a", encoding="utf-8") as file:
        file.write(f"{line}\n")
    _sync(path, os.O_RDWR)


def _sync(path: Path, flags: int) -> None:
    handle = os.open(path, flags)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
