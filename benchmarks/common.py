"""Runs the built-in app, or the benchmarks' own, and returns what it measured."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tomli_w

from flwr_split.cli.superlink import SuperLink, free_port

HERE = Path(__file__).absolute().parent
COMMAND = Path(sys.executable).with_name("flwr-split")
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def start(folder: Path | str, preset: str, settings: dict, *flags: str) -> subprocess.Popen:
    """Start a preset with other settings."""
    words = [f"-c{key}='{value}'" for key, value in {**settings, "output-dir": folder}.items()]
    command = [COMMAND, "run", HERE.parent / f"strategies/{preset}.toml", *flags, *words]
    search = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search}
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)


def metrics(folder: Path | str) -> list[dict]:
    """Return the rounds that a run has finished."""
    path = Path(folder, "metrics.jsonl")
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def run(preset: str, settings: dict, *flags: str, folder: str | None = None) -> list[dict]:
    """Run a preset with other settings, and return the rounds' metrics."""
    with tempfile.TemporaryDirectory() as scratch:
        if start(folder or scratch, preset, settings, *flags).wait():
            raise SystemExit(f"{preset} failed with {settings}.")
        return metrics(folder or scratch)


def add_supernode(link: SuperLink, config: str) -> None:
    """Connect a SuperNode with a node config."""
    flags = ("--superlink", link.address, "--port", str(free_port()), "--node-config", config)
    link.start("flower-supernode", "--insecure", *flags, **QUIET)


def run_own_app(link: SuperLink, settings: dict, *flags: str) -> list[dict]:
    """Run `own_app` through `flwr run`."""
    with tempfile.TemporaryDirectory() as folder:
        app = {
            "publisher": "benchmarks",
            "components": {"serverapp": "own_app:server", "clientapp": "own_app:client"},
            "config": {"in-flight": 0, "output": f"{folder}/rounds"} | settings,
        }
        project = {"name": "own-app", "version": "1.0.0", "description": "", "license": ""}
        text = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
        Path(folder, "pyproject.toml").write_text(text)
        heard = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        output, _ = link.start("flwr", "run", folder, "--stream", *flags, **heard).communicate()
        if not Path(folder, "rounds").exists():
            raise SystemExit(output)
        return json.loads(Path(folder, "rounds").read_text())
