"""Unsplit training, for comparison: the plain loop, and the best that tuning makes of it."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F
from workloads import BATCH, CLASSES, Workload

from flwr_split.hardware import cores, keep_freed_memory

_SECONDS = 3


def plain(workload: Workload) -> float:
    """Return the steps a second of an ordinary loop with PyTorch's defaults, on all cores."""
    return _side_by_side(1, workload, tuned=False)


def tuned(workload: Workload) -> float:
    """Return those of the better of one process on all cores, and one process on each."""
    return max(_side_by_side(processes, workload, tuned=True) for processes in {1, cores()})


def _side_by_side(processes: int, workload: Workload, tuned: bool) -> float:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        arguments = (workload, tuned and cores() // processes, manager.Barrier(processes))
        runs = [pool.submit(_speed, *arguments) for _ in range(processes)]
        return sum(run.result() for run in runs)


def _speed(workload: Workload, threads: int, barrier) -> float:
    """With `threads`: channels-last, a fused optimizer, and no memory returned to the system."""
    model = workload.build()
    inputs, labels = torch.rand(BATCH, *workload.shape), torch.randint(CLASSES, (BATCH,))
    if threads:
        torch.set_num_threads(threads)
        keep_freed_memory()
        if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(inputs.dim()):
            model, inputs = model.to(memory_format=layout), inputs.to(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, 0.9, fused=bool(threads) or None)

    def speed_over(seconds: float) -> float:
        steps, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            steps += 1
        return steps / elapsed

    speed_over(1)
    barrier.wait()
    return statistics.median(speed_over(_SECONDS / 3) for _ in range(3))
