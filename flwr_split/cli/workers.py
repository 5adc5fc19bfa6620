"""Sizes Ray's workers to this machine, or to a cluster, as a `--federation-config`."""

import json
import math
import socket
import subprocess
import sys

from flwr_split.app.config import RunConfig
from flwr_split.errors import ConfigError
from flwr_split.link.network import parse_address

_LIST_MACHINES = """
import json, ray
ray.init(logging_level="error")
print(json.dumps([node["Resources"] for node in ray.nodes() if node["Alive"]]))
"""


def size_workers(config: RunConfig, nodes: int, workers: int | None, cpus: int, gpus: int) -> str:
    """Give each lane a worker, up to one for each core."""
    workers = _count(config, nodes, workers, cpus)
    settings = f"num-supernodes={nodes} client-resources-num-cpus=1 init-args-num-cpus={workers}"
    if config.all_at_once and gpus > 1:  # The server runs the body, on the last GPU.
        gpus -= 1
        settings += f" init-args-num-gpus={gpus}"
    return settings + _gpu_share(workers, gpus)


def size_on_cluster(
    config: RunConfig, nodes: int, workers: int | None, machines: list[tuple[int, int]]
) -> str:
    """Spread the lanes' workers over machines, given as their CPUs and GPUs."""
    machines = [machine for machine in machines if machine[1]] or machines
    cpus, gpus = map(min, zip(*machines, strict=True))
    each = math.ceil(_count(config, nodes, workers, cpus * len(machines)) / len(machines))
    if each > cpus:
        raise ConfigError(
            f"The run needs {each} workers on each of the cluster's {len(machines)} machines, but "
            f"one has {cpus} CPUs: use fewer, or start Ray there with a higher --num-cpus."
        )
    return (
        f"num-supernodes={nodes} client-resources-num-cpus={cpus // each}{_gpu_share(each, gpus)}"
    )


def machines_of(cluster: str, environment: dict[str, str]) -> list[tuple[int, int]]:
    """Return the CPUs and GPUs of each of a cluster's machines that can run workers."""
    host, port = parse_address(cluster)
    advice = "give the address of its head, and run this on one of its machines"
    try:
        socket.create_connection((host.strip("[]"), port), timeout=10).close()  # Ray would retry.
        command = [sys.executable, "-c", _LIST_MACHINES]
        listing = subprocess.run(command, env=environment, capture_output=True, timeout=60)
        found = json.loads(listing.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, IndexError, ValueError):
        raise ConfigError(f"No Ray cluster answers at {cluster}: {advice}.") from None
    machines = [
        (int(own["CPU"]), int(own.get("GPU", 0))) for own in found if own.get("CPU", 0) >= 1
    ]
    if not machines:
        raise ConfigError(f"The Ray cluster at {cluster} has no CPUs: add a machine to it.")
    return machines


def _count(config: RunConfig, nodes: int, workers: int | None, cpus: int) -> int:
    return max(nodes if config.all_at_once else 1, workers or min(cpus, config.lanes(nodes)))


def _gpu_share(workers: int, gpus: int) -> str:
    if not gpus:
        return ""
    # Ray packs fractions onto one GPU until it is full, and counts in ten-thousandths.
    return f" client-resources-num-gpus={math.floor(10_000 / math.ceil(workers / gpus)) / 10_000}"
