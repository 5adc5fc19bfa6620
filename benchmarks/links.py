"""The cases of `speed.py` that are about traffic."""

import time
from statistics import mean, median

import torch
from common import run
from shaping import shaped
from workloads import BATCH, reference

from flwr_split.cli.superlink import free_port
from flwr_split.hardware import using_threads
from flwr_split.link import Frame, Packer, decode, encode

MEGABITS, ROUND_TRIP, STEPS, SEEDS = 20, 0.04, 100, 3


def codecs(_) -> None:
    """Packing and unpacking the reference workload's activations and gradients, on one core."""
    model = reference()
    activations = model[:3](torch.rand(BATCH, 3, 32, 32).to(memory_format=torch.channels_last))
    (gradients,) = torch.autograd.grad(model[3:](activations).square().mean(), activations)
    message = {"call": 0, "activations": [activations], "gradients": [gradients]}
    plain = None
    for name in ("none", "fp16", "bf16", "int8", "int4", "int2", "topk", "compact"):
        packer, times = Packer(name, has_tail=True), []
        for _ in range(51):
            with using_threads(1):
                began = time.perf_counter()
                data = encode(packer.request(message)).to_bytes()
                packer.unpack(decode(Frame.from_bytes(data)))
                times.append(time.perf_counter() - began)
        size, seconds = plain = plain or (len(data), median(times))
        line = f"  {name:8}{size / len(data):5.1f} times fewer bytes {1000 * median(times):5.2f} ms"
        if name != "none":
            rate = 8 * (size - len(data)) / max(1e-9, median(times) - seconds) / 1e9
            line += f"; pays below {rate:.1f} Gbit/s"
        print(line, flush=True)


def traffic(options) -> None:
    """All bytes, and test accuracy as a mean of 3 seeds: GSFL, 10 clients, 2 groups, 8 rounds."""
    for path in filter(None, (options.cifar, options.gtsrb)):
        for codec in ("none", "compact"):
            settings = {"dataset": path, "codec": codec, "groups": 2, "schedule": "cosine"}
            runs = [
                run("gsfl", settings | {"num-server-rounds": 8, "seed": seed}, "--nodes=10")
                for seed in range(SEEDS)
            ]
            size = mean(sum(r["bytes_up"] + r["bytes_down"] for r in rows) for rows in runs)
            scores = [round(100 * rows[-1]["accuracy"], 2) for rows in runs]
            print(
                f"  {path} {codec:8}{size / 1e6:8,.0f} MB {mean(scores):.2f}% {scores}", flush=True
            )


def slow(options) -> None:
    """CIFAR-10 at 20 Mbit/s and 40 ms: time to within a point of the uncompressed accuracy."""
    if not options.cifar:
        return
    base = {"dataset": options.cifar, "loss-on": "server"}
    fast = {"codec": "compact", "in-flight": 4}
    seconds = []
    for settings in ({}, {"micro-batches": 4}, {"codec": "compact"}, fast):
        port = free_port()
        with shaped(port, MEGABITS, ROUND_TRIP) as address:
            # With one client, alternating by batch does nothing but use the network link.
            link = {"link-address": f"127.0.0.1:{port}", "link-public-address": address}
            link |= {"interleave": "batch", "local-steps": STEPS, "num-server-rounds": 2}
            rows = run("splitfed-v2", base | settings | link, "--nodes=1")
        seconds.append(rows[-1]["train_seconds"] / STEPS)
        print(f"  {settings or 'float32, stop and wait'}: {1000 * seconds[-1]:.1f} ms a step")
    base |= {"schedule": "cosine", "num-server-rounds": 8}
    exact, lossy = (run("split-learning", base | own, "--nodes=5") for own in ({}, fast))
    goal = exact[-1]["accuracy"] - 0.01
    for rows, step in ((exact, seconds[0]), (lossy, seconds[-1])):
        rounds = next((row["round"] for row in rows if row["accuracy"] >= goal), float("nan"))
        total = rounds * rows[0]["samples"] / BATCH * step
        ending = f"ends at {rows[-1]['accuracy']:.2%}"
        print(f"  {goal:.2%} in round {rounds}, after {total:,.0f} s; {ending}", flush=True)
