"""`flwr-split run --ray`: the built-in app through `flwr run`."""

import importlib.util
import os
import re
import signal
import subprocess
from pathlib import Path
from typing import Any

import tomli_w
import torch

from flwr_split.app.config import RunConfig
from flwr_split.app.server_app import rehearse
from flwr_split.cli.superlink import own_superlink
from flwr_split.cli.workers import machines_of, size_on_cluster, size_workers
from flwr_split.errors import missing_extra
from flwr_split.hardware import cores
from flwr_split.link.network import is_loopback

_PATHS = ("dataset", "output-dir", "network", "link-certificate", "link-key")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_FLOWERS_OWN = re.compile(
    r"\s*$|INFO\s*:|Using SuperLink|.*Successfully (started run|installed)"
    r"|.*default simulated SuperNodes changed"
    r"|.*FutureWarning: Tip: In future versions of Ray|  warnings.warn\($|.*Manually terminating"
    r"|.*Exit Code: 700|An unhandled exception occurred when|For more information, visit"
)


def run_on_ray(config: RunConfig, nodes: int, workers: int | None, cluster: str | None) -> int:
    """Run to the end, stop everything that was started, and return the exit status."""
    if importlib.util.find_spec("ray") is None:
        raise missing_extra("ray", "simulation")
    rehearse(config, nodes)  # Flower and Ray take many seconds to report a mistake.
    for stop in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        signal.signal(stop, signal.default_int_handler)
    # The SuperLink's home is not the user's, so "~" is expanded here.
    paths = {key: config.as_dict()[key] for key in _PATHS}
    expanded = {key: str(Path(path).expanduser()) for key, path in paths.items() if path[:1] == "~"}
    # The user's own code may be in the working directory.
    own_code = ":" in config.model + config.strategy + config.codec + config.selection
    search = [os.environ.get("PYTHONPATH"), str(Path.cwd()) if own_code else None]
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, search))}
    if cluster:  # Its other machines have to reach the run.
        beyond = str(int(not is_loopback(cluster)))
        environment |= {"RAY_ADDRESS": cluster, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": beyond}
    with own_superlink("--simulation", **environment) as link:
        if cluster:
            machines = machines_of(cluster, link.environment)
            federation = size_on_cluster(config, nodes, workers, machines)
        else:
            federation = size_workers(config, nodes, workers, cores(), torch.cuda.device_count())
        app = _write_app(link.home / "app", config.as_dict() | expanded)
        arguments = ("run", str(app), "--stream", "--federation-config", federation)
        run = link.start("flwr", *arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        for raw in run.stdout or ():
            link.note_descendants()
            line = _COLOUR.sub("", raw.decode(errors="replace"))
            if not _FLOWERS_OWN.match(line):
                print(line, end="", flush=True)
        return int(link.last_status() != "finished:completed")


def _write_app(folder: Path, run_config: dict[str, Any]) -> Path:
    """Write a Flower App that points at the installed package."""
    components = {f"{side}app": f"flwr_split.app.{side}_app:app" for side in ("server", "client")}
    app = {"publisher": "flwr-split", "components": components, "config": run_config}
    project = {"name": "flwr-split-run", "version": "1.0.0", "description": "", "license": ""}
    folder.mkdir()
    text = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
    (folder / "pyproject.toml").write_text(text, encoding="utf-8")
    return folder
