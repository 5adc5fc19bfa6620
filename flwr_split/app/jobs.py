"""Carries out a comparison's runs, in this process or in several of their own."""

import json
import os
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

from flwr_split.app import client_app, server_app
from flwr_split.app.config import RunConfig
from flwr_split.app.runtime import simulate
from flwr_split.errors import SplitError, make_folder, one_line

LOG = "log.txt"

Launch = Callable[[RunConfig, int], None]
"""Runs a config on a number of nodes, and raises if that fails."""


class Job(NamedTuple):
    """One run."""

    title: str
    config: RunConfig
    nodes: int


def in_process(config: RunConfig, nodes: int) -> None:
    """Run the built-in app in this process."""
    simulate(server_app.app, client_app.app, nodes, config.as_dict())


def attempt(job: Job, launch: Launch = in_process) -> str | None:
    """Run a job with its output in its log, and return why it failed, if it did."""
    path = make_folder(job.config.output_dir, "--output") / LOG
    with path.open("a", 1, "utf-8", "backslashreplace") as log, redirect_stdout(log):
        try:
            launch(job.config, job.nodes)
        except Exception as error:
            print(error if isinstance(error, SplitError) else traceback.format_exc())
            return one_line(error)
    return None


Attempt = Callable[[Job], str | None]


def in_processes(jobs: Sequence[Job], count: int, do: Callable[[Job, Attempt], None]) -> None:
    """Call `do` for each job, `count` at a time, with a function that attempts it in a process."""
    workers = [_Worker(place, count) for place in range(count)]
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def take(job: Job) -> None:
        worker = idle.get()
        try:
            do(job, worker.attempt)
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(count)
    try:
        list(pool.map(take, jobs))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop()
        pool.shutdown()


class _Worker:
    """A process that takes one job after another, and so imports and reads data once."""

    def __init__(self, place: int, count: int) -> None:
        self._place, self._count = place, count
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped, self._lock = False, threading.Lock()

    def attempt(self, job: Job) -> str | None:
        with self._lock:
            if self._stopped:
                raise KeyboardInterrupt
            process = self._process = self._process or self._start()
        assert process.stdin
        assert process.stdout
        with suppress(OSError):
            process.stdin.write(json.dumps([job.config.as_dict(), job.nodes]).encode() + b"\n")
            process.stdin.flush()
            if answer := process.stdout.readline():
                error: str | None = json.loads(answer)
                return error
        if self._stopped:
            raise KeyboardInterrupt
        self._end()
        return (
            f"Its process ended with status {process.returncode}: if memory ran out, lower --jobs."
        )

    def stop(self) -> None:
        self._stopped = True
        self._end()

    def _end(self) -> None:
        with self._lock:
            process, self._process = self._process, None
            if process:
                with suppress(OSError), process:
                    process.kill()

    def _start(self) -> "subprocess.Popen[bytes]":
        search = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"OMP_WAIT_POLICY": "PASSIVE", **os.environ, "PYTHONPATH": search},
            start_new_session=True,  # Ctrl-C is for the comparison, which ends its workers.
        )
        if hasattr(os, "sched_setaffinity"):  # A run sizes its threads to the cores that it sees.
            cores = sorted(os.sched_getaffinity(0))
            share = max(1, len(cores) // self._count)
            first = self._place * share % len(cores)
            with suppress(OSError):
                os.sched_setaffinity(process.pid, cores[first : first + share])
        return process


def _serve() -> None:
    """Answer each line of input with a run's outcome, and end at once when the input does."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    # A user's code that starts processes would wait for this thread's lock on `sys.stdin`.
    requests = os.fdopen(os.dup(0))

    def listen() -> None:
        for line in requests:
            lines.put(line)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        config, nodes = json.loads(lines.get())
        print(
            json.dumps(attempt(Job("", RunConfig.parse(config), nodes))), file=answers, flush=True
        )


if __name__ == "__main__":
    _serve()
