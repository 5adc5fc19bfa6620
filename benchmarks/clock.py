"""Holds the simulated clock against real runs, and measures the planner.

python benchmarks/clock.py [proxy] [planner] [grouping] [plans] [overhead]     (default: proxy)
"""

import argparse
import itertools
import random
import tempfile
import time
from pathlib import Path
from statistics import mean

import numpy as np
import tomli_w
import torch
import torch.nn.functional as F
from common import run
from shaping import shaped
from workloads import BATCH, WORKLOADS

from flwr_split.cli.superlink import free_port
from flwr_split.cut.costs import Costs
from flwr_split.hardware import using_threads
from flwr_split.network import Planner, load_network
from flwr_split.network.clock import Track, play
from flwr_split.network.grouping import Arranger
from flwr_split.network.loads import Load, foreseen_turn
from flwr_split.network.profiles import PRESETS
from flwr_split.nn import MODELS

MEGABITS, ROUND_TRIP, STEPS, SEEDS = 20, 0.04, 8, 10
SHAPE, CLASSES = (3, 32, 32), 43
SPREADS = {"log-even": np.geomspace(0.1, 1, 30), "a fifth slow": np.repeat([0.1, 1], [6, 24])}
METHODS = {  # With their nodes and settings.
    "split-learning": (2, {}),
    "gsfl": (4, {"groups": 2}),
    "multi-site": (2, {"local-steps": 2 * STEPS}),
    "local-loss": (2, {"local-steps": 2 * STEPS}),
    "splitfed-v1": (2, {"local-steps": 4 * STEPS, "codec": "int4", "loss-on": "server"}),
}


def gflops_of(model: torch.nn.Module) -> float:
    """Return what one core of this machine achieves in a plain training step."""
    inputs, labels = torch.rand(BATCH, *SHAPE), torch.zeros(BATCH, dtype=torch.long)
    flops, times = BATCH * sum(Costs(model, inputs).unsplit.work), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with using_threads(1):
        for _ in range(40):
            began = time.perf_counter()
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            times.append(time.perf_counter() - began)
    return flops / float(np.median(times)) / 1e9


def proxy() -> None:
    """The second round of real runs through the shaping proxy, beside the clock's."""
    workload = WORKLOADS["reference"]
    gflops = gflops_of(workload.build())
    print(f"  {MEGABITS} Mbit/s, {1000 * ROUND_TRIP:g} ms, {gflops:.1f} GFLOP/s on each side")
    network = {"uplink-mbps": MEGABITS, "downlink-mbps": MEGABITS, "rtt-ms": 1000 * ROUND_TRIP}
    network |= {"client-gflops": gflops, "server-gflops": gflops}
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "network.toml")).write_text(tomli_w.dumps(network))
        data = workload.write(Path(folder, "data.npz"), 8 * STEPS * BATCH)
        base = {"dataset": data, "model": workload.model, "cut": workload.cut, "network": file}
        # A timeout keeps the body on the server, behind the network link.
        base |= {"local-steps": STEPS, "num-server-rounds": 2, "turn-timeout": 600}
        for method, (nodes, own) in METHODS.items():
            port = free_port()
            with shaped(port, MEGABITS, ROUND_TRIP) as address:
                link = {"link-address": f"127.0.0.1:{port}", "link-public-address": address}
                settings = base | own | link | {"strategy": method}
                first, second = run("fedavg", settings, f"--nodes={nodes}", "--workers=2")
            real = second["train_seconds"]
            clock = second["simulated_seconds"] - first["simulated_seconds"]
            line = f"  {method:16}real {real:5.2f} s, clock {clock:5.2f} s: {clock / real - 1:+.1%}"
            print(line, flush=True)


def planner() -> None:
    """Processor seconds to plan for 1,000 clients, and the plan's time on the full clock."""
    samples = np.random.default_rng(0).integers(100, 2000, 1000).tolist()
    for name, preset in itertools.product(("cnn", "resnet18"), ("wifi", "4g", "cell")):
        model, batch = MODELS[name](SHAPE, CLASSES), torch.rand(BATCH, *SHAPE)
        network = load_network({"preset": preset, "client-gflops": np.geomspace(2, 20, 7).tolist()})
        began = time.process_time()
        best = (made := Planner(model, batch, samples, network)).best()
        seconds = time.process_time() - began
        turns = [made.turn(best.choice, client) for client in range(len(samples))]
        full = _round(turns, network, 0, *best.arrangement[:2])
        print(
            f"  {name:9}{preset:5}{seconds:5.1f} s; {best.seconds:.1f} s a round, fully {full:.1f}"
        )


def grouping() -> None:
    """Time saved against random groups with equal shares: 30 clients, speeds spread tenfold."""
    cost = Costs(MODELS["cnn"](SHAPE, CLASSES), torch.rand(BATCH, *SHAPE)).of("block1", None)
    for preset, spread, data, count in itertools.product(
        ("4g", "wifi", "cell"), SPREADS, ("equal", "unequal"), (6, 10)
    ):
        gains = []
        for seed in range(SEEDS):
            draw = np.random.default_rng(seed)
            network = _slowed(preset, draw.permutation(SPREADS[spread]))
            sizes = draw.multinomial(9600, draw.dirichlet([2] * 30))
            sizes = [320] * 30 if data == "equal" else sizes.tolist()
            turns = [foreseen_turn(i, cost, n, BATCH, "none", False) for i, n in enumerate(sizes)]
            devices = {client: network.device(client, seed) for client in range(30)}
            arranger = Arranger(dict(enumerate(map(Load.of, turns))), devices, network.server_flop)
            groups, shares, _ = arranger.arrange(count, "speed")
            chance = _round(turns, network, seed, _random_groups(count, seed))
            planned = (_round(turns, network, seed, groups, own) for own in (shares, None))
            gains.append([1 - seconds / chance for seconds in planned])
        both, alone = zip(*gains, strict=True)
        print(
            f"  {preset:5}{spread:13}{data:8}{count:3} groups: {mean(both):4.0%} "
            f"({min(both):.0%} to {max(both):.0%}); without shares {mean(alone):.0%}",
            flush=True,
        )


def plans() -> None:
    """The same for whole plans, which choose the cut too: log-even, equal data, 6 groups."""
    model, batch = MODELS["cnn"](SHAPE, CLASSES), torch.rand(BATCH, *SHAPE)
    for preset in ("4g", "wifi", "cell"):
        gains = []
        for seed in range(SEEDS):
            network = _slowed(preset, np.random.default_rng(seed).permutation(SPREADS["log-even"]))
            made = Planner(model, batch, [320] * 30, network, codec="none", groups=6, seed=seed)
            best, chance = made.best(), _random_groups(6, seed)
            planned, default = (
                [made.turn(choice, client) for client in range(30)]
                for choice in (best.choice, best.choice._replace(cut="block1"))
            )
            seconds = _round(planned, network, seed, *best.arrangement[:2])
            gains.append(
                [1 - seconds / _round(t, network, seed, chance) for t in (default, planned)]
            )
        default, same = zip(*gains, strict=True)
        print(
            f"  {preset:5}{mean(default):4.0%} ({min(default):.0%} to {max(default):.0%}) against "
            f"the default cut, {mean(same):.0%} against its own",
            flush=True,
        )


def overhead() -> None:
    """Processor time that the clock takes for a training step."""
    cost = Costs(MODELS["cnn"](SHAPE, CLASSES), torch.rand(BATCH, *SHAPE)).of("block1", None)
    for clients, steps in ((1, 5000), (1000, 30)):
        turns = [
            foreseen_turn(i, cost, steps * BATCH, BATCH, "none", False) for i in range(clients)
        ]
        began = time.process_time()
        _round(turns, load_network("cell"), 0, [[client] for client in range(clients)])
        each = (time.process_time() - began) / clients / steps
        print(f"  {clients} lane(s) of {steps} steps: {1e6 * each:.0f} microseconds a step")


def _slowed(preset, speeds):
    base = PRESETS[preset]
    keys = base.keys() & {"client-gflops", "uplink-mbps", "downlink-mbps"}
    return load_network(base | {key: (base[key] * speeds).tolist() for key in keys})


def _random_groups(count, seed) -> list[list[int]]:
    order = random.Random(seed).sample(range(30), 30)
    return [order[i::count] for i in range(count)]


def _round(turns, network, seed, groups, shares=None) -> float:
    tracks = [
        Track([turns[client] for client in group], "turn", share, share)
        for group, share in zip(groups, shares or [1] * len(groups), strict=True)
    ]
    devices = {turn.client: network.device(turn.client, seed) for turn in turns}
    return play(tracks, devices, network.server_flop).seconds


if __name__ == "__main__":
    cases = {case.__name__: case for case in (proxy, planner, grouping, plans, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["proxy"], metavar="|".join(cases))
    for name in parser.parse_args().cases:
        print(cases[name].__doc__, flush=True)
        cases[name]()
