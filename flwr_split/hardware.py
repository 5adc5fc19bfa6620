"""Shares this machine's cores and GPUs among lanes."""

import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_per(lanes: int) -> int:
    """Return each lane's share of the cores.

    It ignores how many workers there are, because a thread count changes the order of sums
    and with it the last bits of the weights.
    """
    return max(1, cores() // lanes)


def device_for(lane: int) -> torch.device:
    """Return a lane's device: the visible GPUs in turn, or the CPU."""
    gpus = torch.cuda.device_count()
    return torch.device("cuda", lane % gpus) if gpus else torch.device("cpu")


def server_device(lane: int = 0) -> torch.device:
    """Return where the server runs a lane. It counts from the last GPU, which Ray fills last."""
    return device_for(-1 - lane)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Limit torch's threads, for the calling thread, within the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(count, cores()))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from returning each step's tensors to the system, only to fault them in again.

    This changes the whole process, so it is for the built-in app alone.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, megabytes in ((trim_threshold, 512), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(option, megabytes << 20)
