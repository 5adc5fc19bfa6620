"""A model that notes where it is built. As a script: a Ray cluster of two machines."""

import os
import signal
import sys
import time
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

from flwr_split.nn import CNN


def model():
    if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        place = f"{ray.get_runtime_context().get_node_id()}-{os.environ['CUDA_VISIBLE_DEVICES']}"
        Path(os.environ["PLACES"], place).touch()
        time.sleep(0.5)  # So that the other workers get turns too.
    return CNN([1, 8, 8], 10)


if __name__ == "__main__":
    cluster = Cluster()
    for visible in sys.argv[1:]:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible  # Ray takes the GPUs on trust.
        cluster.add_node(num_cpus=2, num_gpus=visible.count(",") + 1, include_dashboard=False)
    print(cluster.address, flush=True)
    signal.pause()
