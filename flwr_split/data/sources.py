"""Finds a data set by name or path, and reads the built-in digits and `.npz` files."""

import functools
import re
import threading
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_split.data.dataset import Arrays, Dataset, Reading, assemble
from flwr_split.data.huggingface import read_huggingface
from flwr_split.data.tables import read_csv
from flwr_split.errors import ConfigError, one_line, require

_HUB_NAME = re.compile(r"([\w-][\w.-]*/)?[\w-][\w.-]*")
_FILE_SUFFIXES = (".npz", ".npy", ".csv", ".tsv", ".xlsx", ".parquet", ".pt", ".zip", ".gz")
_KINDS = ("images", "labels")
_lock = threading.Lock()


def load(source: str, **reading: str) -> Dataset:
    """Return "digits", a `.npz` or `.csv` file, or a Hugging Face data set by folder or name.

    The keywords are the fields of `Reading`. It is read once for each process, and again
    if the file has changed.
    """
    path = locate(source)
    with _lock:
        return _read(source, path, path and path.stat().st_mtime_ns, Reading(**reading))


def locate(source: str) -> Path | None:
    """Return the absolute path that `source` names, or None if it is a name."""
    path = Path(source).expanduser().absolute()
    if source == "digits":
        return None
    if path.exists():
        return path
    in_a_folder = "/" in source and path.parent.is_dir()
    if _HUB_NAME.fullmatch(source) and not in_a_folder and path.suffix not in _FILE_SUFFIXES:
        return None
    raise ConfigError(
        f"The dataset {path} does not exist: give the absolute path of a file or a folder, "
        'a Hugging Face name, or "digits".'
    )


@functools.lru_cache(maxsize=1)
def _read(source: str, path: Path | None, _: int | None, reading: Reading) -> Dataset:
    if source == "digits":
        reading.choose_held_out(source, ())
        digits = require("sklearn.datasets", "data").load_digits()
        return assemble(
            source, Arrays(digits.images[:, None] / 16, digits.target), None, reading.task
        )
    if path is None or path.is_dir():
        return read_huggingface(path or source, reading)
    if path.suffix.lower() == ".csv":
        return read_csv(path, reading)
    if path.suffix.lower() != ".npz":
        raise ConfigError(
            f"The dataset {path} cannot be read: give a .npz or .csv file, or the "
            "folder of a Hugging Face data set."
        )
    return _read_npz(path, reading)


def _read_npz(path: Path, reading: Reading) -> Dataset:
    try:
        with path.open("rb") as handle, np.lib.npyio.NpzFile(handle) as file:
            keys = file.files
            held_out = reading.choose_held_out(str(path), [k.removesuffix("_images") for k in keys])
            wanted = [
                f"{split}_{kind}" for split in ("train", held_out) if split for kind in _KINDS
            ]
            arrays = {key: file[key] for key in (*wanted, "train_groups") if key in keys}
    except ConfigError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(
            f"{path} cannot be read ({one_line(error)}): save plain arrays with numpy.savez."
        ) from None
    if missing := [key for key in wanted if key not in arrays]:
        raise ConfigError(
            f"{path} has no array {missing[0]!r}, only {', '.join(keys) or 'none'}: name them "
            "train_images, train_labels, test_images and test_labels."
        )

    def split(name: str) -> Arrays:
        inputs = _channels_first(arrays[f"{name}_images"], path)
        return Arrays(inputs, arrays[f"{name}_labels"], arrays.get(f"{name}_groups"))

    return assemble(str(path), split("train"), split(held_out) if held_out else None, reading.task)


def _channels_first(images: NDArray[Any], path: Path) -> NDArray[Any]:
    """Convert from MedMNIST's layout: colour comes last, and grey has no channel axis."""
    if images.ndim == 2:
        return images
    if images.ndim in (4, 5) and images.shape[-1] <= 4:
        return np.moveaxis(images, -1, 1)
    if images.ndim == 3 or (images.ndim == 4 and images.shape[1] > 4):
        return images[:, None]
    raise ConfigError(
        f"{path} has images of shape {images.shape}: save rows as NxF, images as NxHxW and "
        "volumes as NxDxHxW, with any colour channels last."
    )
