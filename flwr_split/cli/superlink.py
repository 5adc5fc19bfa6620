"""A SuperLink of our own: on loopback, with its own home, and gone when we are done."""

import json
import os
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from flwr_split.errors import SplitError, require

_START_SECONDS = 60
_STOP_SECONDS = 5


class SuperLink:
    """Starts Flower's commands in a private environment, and ends all that they started."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.address = f"127.0.0.1:{free_port()}"
        self.environment = private_environment(home)
        self._psutil = require("psutil", "simulation")
        self._started: list[subprocess.Popen[Any]] = []
        self._descendants: set[Any] = set()
        connection = f'[superlink.own]\naddress = "{self.address}"\ninsecure = true\n'
        (home / ".flwr").mkdir()
        (home / ".flwr/config.toml").write_text(f'[superlink]\ndefault = "own"\n{connection}')

    def start(self, command: str, *arguments: str, **options: Any) -> "subprocess.Popen[Any]":
        """Start one of Flower's commands, out of reach of the terminal's Ctrl-C."""
        program = Path(sysconfig.get_path("scripts")) / command
        process = subprocess.Popen(
            [program if program.exists() else command, *arguments],
            env=self.environment,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            **options,
        )
        self._started.append(process)
        return process

    def last_status(self) -> str:
        """Return the latest run's status, such as "finished:completed"."""
        listing = self.start("flwr", "list", "--format", "json", stdout=subprocess.PIPE)
        runs = json.loads(listing.communicate()[0]).get("runs")
        return max(runs, key=lambda run: run["pending-at"])["status"] if runs else "not started"

    def note_descendants(self) -> None:
        """Remember the processes under ours now, in case their parents die before them."""
        for process in self._started:
            if process.poll() is None:
                with suppress(self._psutil.Error):
                    parent = self._psutil.Process(process.pid)
                    self._descendants |= {parent, *parent.children(recursive=True)}

    def stop(self) -> None:
        """End the processes that were started here, and their descendants, by id."""
        self.note_descendants()
        for end in ("terminate", "kill"):
            for process in self._descendants:
                with suppress(self._psutil.Error):
                    getattr(process, end)()
            deadline = time.monotonic() + _STOP_SECONDS
            while any(map(self._runs, self._descendants)) and time.monotonic() < deadline:
                time.sleep(0.05)
        for process in self._started:
            process.wait()

    def _runs(self, process: Any) -> bool:
        with suppress(self._psutil.Error):
            return process.is_running() and process.status() != self._psutil.STATUS_ZOMBIE
        return False


@contextmanager
def own_superlink(*flags: str, **environment: str) -> Iterator[SuperLink]:
    """Run a SuperLink for the length of the block."""
    with tempfile.TemporaryDirectory(prefix="flwr-split-", ignore_cleanup_errors=True) as folder:
        link = SuperLink(Path(folder))
        link.environment |= environment
        host, port = link.address.split(":")
        log = link.home / "superlink.log"
        try:
            with log.open("wb") as output:
                arguments = ("--insecure", "--host", host, "--port", port, *flags)
                process = link.start("flower-superlink", *arguments, stdout=output, stderr=output)
            deadline = time.monotonic() + _START_SECONDS
            while not _listens(host, int(port)):
                if process.poll() is not None or time.monotonic() > deadline:
                    last_words = " ".join(log.read_text(errors="replace").splitlines()[-3:])
                    raise SplitError(f"Flower's SuperLink did not start: {last_words}")
                time.sleep(0.05)
            yield link
        finally:
            link.stop()


def private_environment(home: Path) -> dict[str, str]:
    """Return an environment in which Flower and Ray contact nobody and install nothing.

    Ray asks cloud metadata services where it runs unless its home has a bootstrap config, and
    listens on all interfaces unless its cluster mode is off.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    inherited = {key: os.path.expanduser(value) for key, value in os.environ.items()}  # noqa: PTH111
    search_path = [
        sysconfig.get_path("scripts"),
        str(Path(sys.executable).parent),
        *os.get_exec_path(),
    ]
    return {
        "XDG_CACHE_HOME": cache,
        "PYTHONUSERBASE": site.getuserbase(),
        **inherited,
        "HOME": str(home),
        "PATH": os.pathsep.join(search_path),
        "FLWR_HOME": str(home / ".flwr"),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_TELEMETRY_ENABLED": "0",
        "PYTHONUNBUFFERED": "1",
        "RAY_ADDRESS": "local",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }


def free_port() -> int:
    """Return a loopback port that is free now."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    return port


def _listens(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0
