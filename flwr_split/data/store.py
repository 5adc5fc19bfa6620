"""Inputs that stay on disk, so that a data set may be larger than memory."""

import math
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flwr_split.errors import ConfigError, make_folder
from flwr_split.hardware import cores

_MOST_DECODERS = 4  # Each holds one file at its full size.
_WORTH_A_THREAD = 2**14  # Bytes in a sample; smaller ones spend their time in Python.


class Store:
    """Decodes each sample once, into a file: a flag for each sample, then their values.

    Without a `path` the file has no name, and is gone when the process ends.
    """

    def __init__(
        self,
        count: int,
        blank: NDArray[Any],
        decode: Callable[[int], NDArray[Any]],
        path: Path | None,
    ) -> None:
        self.count, self.blank, self._decode = count, blank, decode
        self._folder = path.parent if path else tempfile.gettempdir()
        self._lock = threading.Lock()
        try:
            self._file = _open(path) if path else tempfile.TemporaryFile()  # noqa: SIM115
        except OSError as error:
            raise self._unwritable(error) from None
        weakref.finalize(self, self._file.close)
        self._ready = bytearray(self._file.read(count).ljust(count, b"\0"))

    def prepare(self, samples: list[int]) -> None:
        """Decode those of the samples that are not in the file yet."""
        missing = [sample for sample in samples if not self._ready[sample]]
        if len(missing) < 2 or self.blank.nbytes < _WORTH_A_THREAD:
            for sample in missing:
                self._add(sample)
            return
        with ThreadPoolExecutor(min(cores(), _MOST_DECODERS)) as pool:
            for start in range(0, len(missing), 256):
                list(pool.map(self._add, missing[start : start + 256]))

    def read(self, samples: list[int]) -> NDArray[Any]:
        """Return a batch."""
        self.prepare(samples)
        batch = np.empty((len(samples), *self.blank.shape), self.blank.dtype)
        with self._lock:
            for sample, row in zip(samples, batch, strict=True):
                self._file.seek(self.count + sample * row.nbytes)
                self._file.readinto(row)  # type: ignore[attr-defined]
        return batch

    def _add(self, sample: int) -> None:
        values = self._decode(sample).astype(self.blank.dtype).tobytes()
        try:
            with self._lock:
                for place, data in ((self.count + sample * len(values), values), (sample, b"\1")):
                    self._file.seek(place)
                    self._file.write(data)
                    self._file.flush()
        except OSError as error:
            raise self._unwritable(error) from None
        self._ready[sample] = 1

    def _unwritable(self, error: OSError) -> ConfigError:
        size = math.ceil(self.count * self.blank.nbytes / 1e6)
        return ConfigError(
            f"The resized images ({size:,} MB) cannot be written to {self._folder} "
            f"({error.strerror}): make room, lower size, or set TMPDIR (at a site, state-dir)."
        )


def _open(path: Path) -> IO[bytes]:
    """Open a file that only this user can read, in place of its folder's earlier ones."""
    for stale in set(make_folder(path.parent, "state-dir").iterdir()) - {path}:
        stale.unlink(missing_ok=True)
    flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)
    return os.fdopen(os.open(path, flags, 0o600), "r+b")


@dataclass(frozen=True)
class Stored:
    """Some of a store's samples, with the few methods of a tensor that `Samples` needs."""

    store: Store
    samples: Tensor
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    @property
    def shape(self) -> torch.Size:
        """The number of samples, then one sample's shape."""
        return torch.Size((len(self.samples), *self.store.blank.shape))

    def __getitem__(self, indices: Tensor | slice) -> "Stored":
        return replace(self, samples=self.samples[indices])

    def to(self, device: torch.device) -> "Stored":
        """Decode the samples now, and deliver later batches to a device."""
        self.store.prepare(self.samples.tolist())
        return replace(self, device=device)

    def index_select(self, _: int, indices: Tensor) -> Tensor:
        """Read a batch."""
        batch = self.store.read(self.samples[indices.cpu()].tolist())
        return torch.from_numpy(batch).to(self.device)
