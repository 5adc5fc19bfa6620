"""Private random streams for clients and bodies that share a process.

torch, NumPy and ``random`` each have one global generator, so threads that draw from them
get results that depend on timing. A `Stream` is a private state of all three. One thread at
a time *holds* a stream, which loads it into the globals; a thread lets go while it computes
or waits without drawing, and that is when lanes run in parallel.
"""

import hashlib
import random
import threading
from typing import Any

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    """Return a 63-bit seed that depends on all the parts, the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


class Stream:
    """A state of the global generators, which starts from `seed`.

    As a context manager, it is held for the block and then finished.
    """

    def __init__(self, seed: int, *, torch_only: bool = False) -> None:
        self._seed = seed
        self._torch_only = torch_only
        self._state: tuple[Any, ...] | None = None

    def __enter__(self) -> "Stream":
        self._outer = _hold(self)
        return self

    def __exit__(self, *_: object) -> None:
        _hold(self._outer or HOST)
        _hold(self._outer)

    def finish(self) -> None:
        """Give the globals back to the process, if this stream was the last to draw."""
        if _loaded is self:
            with holding(HOST):
                pass

    def state(self) -> tuple[Any, ...]:
        """Return the generators' states."""
        with holding(self):
            self._save()
        return self._state or ()

    def restore(self, state: tuple[Any, ...]) -> None:
        """Put the generators back into such states. Other GPUs keep theirs."""
        with holding(self):
            self._state = (state[0], state[1][: torch.cuda.device_count()], *state[2:])
            self._load()

    def _save(self) -> None:
        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_available() else []
        self._state = (torch.get_rng_state(), cuda, np.random.get_state(), random.getstate())

    def _load(self) -> None:
        if self._state is None:
            # Seeding an absent accelerator takes a millisecond.
            (torch if torch.accelerator.is_available() else torch.default_generator).manual_seed(
                self._seed
            )
            if not self._torch_only:
                np.random.seed(self._seed % 2**32)
                random.seed(self._seed)
            return
        cpu, cuda, numpy_state, python_state = self._state
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(cuda)
        np.random.set_state(numpy_state)
        random.setstate(python_state)


HOST = Stream(0)
"""The process's own generators. It starts out loaded, so its seed is never used."""

_loaded = HOST
_lock = threading.Lock()
_thread = threading.local()


class holding:  # noqa: N801
    """Draw from `stream` within the block; with None, let other threads draw."""

    def __init__(self, stream: Stream | None) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        self._outer = _hold(self._stream)

    def __exit__(self, *_: object) -> None:
        _hold(self._outer)


def _hold(stream: Stream | None) -> Stream | None:
    global _loaded
    outer: Stream | None = getattr(_thread, "held", None)
    if stream is outer:
        return outer
    if outer is None:
        _lock.acquire()
    _thread.held = stream
    if stream is None:
        _lock.release()
    elif stream is not _loaded:
        _loaded._save()
        stream._load()
        _loaded = stream
    return outer
