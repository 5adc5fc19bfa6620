"""Finds a data set by name or path, and chooses its reader."""

import functools
import re
import threading
from pathlib import Path
from typing import Any

from flwr_split.data.arrays import read_digits, read_npz
from flwr_split.data.cells import SUFFIXES
from flwr_split.data.dataset import Dataset, Records
from flwr_split.data.files import Files, Listing, read_class_folders
from flwr_split.data.huggingface import read_huggingface
from flwr_split.data.reading import Reading
from flwr_split.data.schema import some
from flwr_split.data.tables import read_table
from flwr_split.errors import ConfigError

_HUB_NAME = re.compile(r"([\w-][\w.-]*/)?[\w-][\w.-]*")
_FILE_SUFFIXES = (*SUFFIXES, ".npz", ".npy", ".pt", ".zip", ".gz", ".nii", ".png", ".jpg", ".xls")
_lock = threading.Lock()


def load(source: str, **reading: Any) -> Dataset:
    """Return "digits", a `.npz` file, a table, a folder or a Hugging Face data set as tensors.

    The keywords are the fields of `Reading`.
    """
    records = read(source, **reading)
    return records.encode(records.describe())


def read(source: str, **reading: Any) -> Records:
    """Return a data set as it was found. The latest is kept until its file changes."""
    path, how = locate(source), Reading(**reading)
    with _lock:
        records = _read(source, path, path and path.stat().st_mtime_ns, how)
        records.reading = how
    if (how.size or how.window) and not isinstance(records.inputs, Files):
        key = "size" if how.size else "window"
        raise ConfigError(
            f"{key} is for image and NIfTI files, and {records.source} is used as it is stored: "
            f"remove {key}."
        )
    return records


def locate(source: str) -> Path | None:
    """Return the absolute path that `source` names, or None if it is a name."""
    path = Path(source).expanduser().absolute()
    if source == "digits":
        return None
    if path.exists():
        return path
    in_a_folder = "/" in source and path.parent.is_dir()
    is_a_file = path.suffix.lower() in _FILE_SUFFIXES
    if _HUB_NAME.fullmatch(source) and not in_a_folder and not is_a_file:
        return None
    raise ConfigError(
        f"The dataset {path} does not exist: give the absolute path of a file or a folder, "
        'a Hugging Face name, or "digits".'
    )


def table_in(listing: Listing) -> Path | None:
    """Return a folder's one table. Parquet files with no images are Hugging Face's to read."""
    if listing.scans:
        tables = [name for name in listing.tables if "/" not in name]
    else:
        tables = [name for name in listing.tables if not name.lower().endswith(".parquet")]
    if len(tables) > 1:
        raise ConfigError(
            f"{listing.root} has several tables ({some(tables)}): give the path of one. It may "
            "have a split column."
        )
    return listing.root / tables[0] if tables else None


def unknown_format(path: Path) -> ConfigError:
    """Return the error for a file that no reader takes."""
    return ConfigError(
        f"The dataset {path} cannot be read: give a table ({', '.join(SUFFIXES)}), a .npz file, "
        "or a folder of images, of NIfTI volumes or of a Hugging Face data set."
    )


@functools.lru_cache(maxsize=1)
def _read(source: str, path: Path | None, _: int | None, reading: Reading) -> Records:
    if path is None:
        return read_digits(reading) if source == "digits" else read_huggingface(source, reading)
    if path.is_dir():
        listing = Listing(path)
        if listing.is_hugging_face:
            return read_huggingface(path, reading)
        if table := table_in(listing):
            return read_table(table, reading, listing if listing.scans else None)
        if listing.scans:
            return read_class_folders(listing, reading)
        return read_huggingface(path, reading)
    if path.suffix.lower() in SUFFIXES:
        return read_table(path, reading)
    if path.suffix.lower() == ".npz":
        return read_npz(path, reading)
    raise unknown_format(path)
