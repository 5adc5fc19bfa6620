"""A SuperLink of our own: on loopback, with its own home, and gone when we are done."""

import itertools
import json
import os
import re
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tomli_w

from flwr_split.errors import SplitError, require

_START_SECONDS = 60
_STOP_SECONDS = 5
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class SuperLink:
    """Starts Flower's commands in a private environment, and ends all that they started.

    With `authority`, the certificate that has signed the SuperLink's, they use TLS.
    """

    def __init__(self, home: Path, authority: str | None = None) -> None:
        self.home = home
        self.address = f"127.0.0.1:{free_port()}"
        self.environment = private_environment(home)
        self._psutil = require("psutil", "simulation")
        self._started: list[subprocess.Popen[Any]] = []
        self._descendants: set[Any] = set()
        self._trust = ("--root-certificates", authority) if authority else ("--insecure",)
        trust = {"root-certificates": authority} if authority else {"insecure": True}
        connections = {"default": "own", "own": {"address": self.address, **trust}}
        (home / ".flwr").mkdir()
        (home / ".flwr/config.toml").write_bytes(tomli_w.dumps({"superlink": connections}).encode())

    def start(
        self, command: str, *arguments: str | Path, **options: Any
    ) -> "subprocess.Popen[Any]":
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

    def start_service(
        self, name: str, is_up: Callable[[str], bool], command: str, *arguments: str | Path
    ) -> "subprocess.Popen[Any]":
        """Start a command that logs to `name`.log in the home, and wait until `is_up(log)`."""
        log = self.home / f"{name}.log"
        with log.open("wb") as output:
            process = self.start(command, *arguments, stdout=output, stderr=output)
        deadline = time.monotonic() + _START_SECONDS
        while not is_up(log.read_text(errors="replace")):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SplitError(f"{name} did not start: {_last_words(log)}")
            time.sleep(0.05)
        return process

    def start_supernode(self, name: str, *flags: str | Path) -> "subprocess.Popen[Any]":
        """Start a SuperNode, and wait until the SuperLink has admitted it."""
        own = ("--superlink", self.address, *self._trust, "--port", str(free_port()))
        return self.start_service(
            name, lambda log: "SuperNode ID" in log, "flower-supernode", *own, *flags
        )

    def flwr(self, *arguments: str | Path) -> dict[str, Any]:
        """Run a `flwr` command to its end, and return its answer."""
        process = self.start("flwr", *arguments, "--format", "json", stdout=subprocess.PIPE)
        output = process.communicate()[0].decode(errors="replace")
        try:
            answer: dict[str, Any] = json.loads(output)
        except ValueError:
            answer = {"error-message": output}
        if not answer.get("success"):
            why = " ".join(str(answer.get("error-message")).split())
            raise SplitError(f"`flwr {arguments[0]}` failed: {why}")
        return answer

    def last_status(self) -> str:
        """Return the latest run's status, such as "finished:completed"."""
        runs = self.flwr("list").get("runs")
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
def own_superlink(*flags: str | Path, **environment: str) -> Iterator[SuperLink]:
    """Run a SuperLink for the length of the block. It uses TLS if `flags` give certificates."""
    authority = dict(itertools.pairwise(flags)).get("--ssl-ca-certfile")
    with tempfile.TemporaryDirectory(prefix="flwr-split-", ignore_cleanup_errors=True) as folder:
        link = SuperLink(Path(folder), str(Path(authority).absolute()) if authority else None)
        link.environment |= environment
        host, port = link.address.split(":")
        arguments = ("--host", host, "--port", port, *flags, *["--insecure"] * (not authority))
        try:
            link.start_service(
                "SuperLink", lambda _: _listens(host, int(port)), "flower-superlink", *arguments
            )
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
    # Flower's HTTP client would take even loopback traffic to a proxy.
    unproxied = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    return {
        "XDG_CACHE_HOME": cache,
        "PYTHONUSERBASE": site.getuserbase(),
        **inherited,
        "HOME": str(home),
        "PATH": os.pathsep.join(search_path),
        "no_proxy": unproxied if unproxied == "*" else f"127.0.0.1,{unproxied}".rstrip(","),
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


def _last_words(log: Path) -> str:
    lines = _COLOUR.sub("", log.read_text(errors="replace")).splitlines()
    return " ".join([line for line in lines if line.strip() and not line.startswith("INFO")][-4:])


def _listens(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0
