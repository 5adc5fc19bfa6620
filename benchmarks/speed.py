"""Times flwr-split beside unsplit training. Each ratio's two sides come from this one run.

Usage: python benchmarks/speed.py [CASE ...] [--cifar PATH] [--gtsrb PATH]
Without a CASE it runs all whose data it has. Leave the machine alone meanwhile.
"""

import argparse
import json
import logging
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import links
import psutil
import unsplit
from common import COMMAND, HERE, QUIET, add_supernode, metrics, run, run_own_app, start
from workloads import BATCH, WORKLOADS, Workload

from flwr_split import simulate
from flwr_split.cli.superlink import own_superlink
from flwr_split.hardware import cores

REFERENCE = WORKLOADS["reference"]


def built_in(workload: Workload, preset: str, nodes: int, *flags: str, **settings) -> float:
    """Return the built-in app's steps a second, in the median round after the first."""
    with tempfile.TemporaryDirectory() as folder:
        data = workload.write(Path(folder, "data.npz"), nodes * workload.steps * BATCH)
        settings = {key.replace("_", "-"): value for key, value in settings.items()}
        settings |= {"model": workload.model, "cut": workload.cut, "dataset": data}
        settings |= {"num-server-rounds": 4, "learning-rate": 0.001}
        rows = run(preset, settings, f"--nodes={nodes}", *flags)
    return median(row["samples"] / BATCH / row["train_seconds"] for row in rows[1:])


def show(name: str, speed: float, base: float) -> None:
    """Print a row."""
    print(f"  {name:44}{speed:9,.1f} steps/s {speed / base:6.2f}", flush=True)


def simulation(_) -> None:
    """The reference workload with 4 clients, against the plain loop."""
    import own_app

    show("plain", plain := unsplit.plain(REFERENCE), plain)
    show("unsplit, tuned", unsplit.tuned(REFERENCE), plain)
    show("Ray, SplitFed v1", built_in(REFERENCE, "splitfed-v1", 4, "--ray"), plain)
    show("Ray, GSFL", built_in(REFERENCE, "gsfl", 4, "--ray", groups=2), plain)
    show("in process, SplitFed v1", built_in(REFERENCE, "splitfed-v1", 4), plain)
    settings = {"strategy": "SplitFed", "nodes": 4, "steps": REFERENCE.steps, "rounds": 4}
    with own_superlink("--simulation", PYTHONPATH=str(HERE)) as link:
        federation = f"num-supernodes=4 client-resources-num-cpus=1 init-args-num-cpus={cores()}"
        rounds = run_own_app(link, settings, "--federation-config", federation)
    steps = 4 * REFERENCE.steps
    show("Ray, your own loop", median(steps / r["seconds"] for r in rounds[1:]), plain)
    with tempfile.NamedTemporaryFile() as output:
        settings |= {"in-flight": 0, "output": output.name}
        simulate(own_app.server, own_app.client, 4, settings)
        rounds = json.load(output)
    show("in process, your own loop", median(steps / r["seconds"] for r in rounds[1:]), plain)


def methods(_) -> None:
    """Each method on the reference workload in process, against the plain loop."""
    show("plain", plain := unsplit.plain(REFERENCE), plain)
    workload = REFERENCE._replace(steps=100)
    for preset in ("fedavg", "split-learning", "splitfed-v2", "multi-site", "local-loss"):
        show(preset, built_in(workload, preset, 4), plain)
    show("fslearning", built_in(workload, "fslearning", 4, tail="7"), plain)
    for settings in (
        {"selection": "balanced"},
        {"selection": "entropy"},
        {"codec": "compact"},
        {"precision": "bfloat16"},
    ):
        name = "splitfed-v1, {}={}".format(*next(iter(settings.items())))
        show(name, built_in(workload, "splitfed-v1", 4, **settings), plain)


def models(_) -> None:
    """Other models under SplitFed v1 on Ray, against the best unsplit training."""
    for name, workload in list(WORKLOADS.items())[1:]:
        show(f"{name}, unsplit and tuned", best := unsplit.tuned(workload), best)
        show(f"{name}, split", built_in(workload, "splitfed-v1", cores(), "--ray"), best)


def deployed(_) -> None:
    """SuperNodes on loopback: speed while 4 are all training, and a round of 6 in turns."""
    show("plain", plain := unsplit.plain(REFERENCE), plain)
    with own_superlink(PYTHONPATH=str(HERE)) as link:
        for node in range(4):
            add_supernode(link, f"partition-id={node}")
        for name, in_flight in (
            ("your own loop", 0),
            ("loss on the server", 1),
            ("4 in flight", 4),
        ):
            settings = {"strategy": "SplitFed", "nodes": 4, "steps": 800, "rounds": 1}
            (turns,) = run_own_app(link, settings | {"in-flight": in_flight})
            first, last = (
                pick(m[i] for m in turns["moments"]) for pick, i in ((max, 0), (min, -1))
            )
            steps = sum(first <= moment < last for own in turns["moments"] for moment in own)
            show(f"TLS, {name}", steps / (last - first), plain)
        for node in (4, 5):
            add_supernode(link, f"partition-id={node}")
        for strategy in ("SplitFed", "SplitLearning"):
            rounds = run_own_app(link, {"strategy": strategy, "nodes": 6, "steps": 5, "rounds": 3})
            seconds = median(r["seconds"] for r in rounds)
            print(f"  {strategy}, 6 SuperNodes, 5 steps each: {seconds:.1f} s a round", flush=True)


def scale(_) -> None:
    """GSFL on Ray in 10 groups, with one step a client, over 20 rounds."""
    for nodes in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            data = REFERENCE.write(Path(folder, "data.npz"), 1000 * BATCH)
            settings = {"model": REFERENCE.model, "cut": REFERENCE.cut, "dataset": data}
            settings |= {"groups": 10, "local-steps": 1, "num-server-rounds": 20}
            process, memory = start(folder, "gsfl", settings, f"--nodes={nodes}", "--ray"), {}
            while process.poll() is None:
                if (done := len(metrics(folder))) in {2, 10, 19} - memory.keys():
                    family = psutil.Process(process.pid).children(recursive=True)
                    (server,) = (p for p in family if p.name() == "flwr-simulation")
                    memory[done] = round(server.memory_info().rss / 1e6)
                time.sleep(0.2)
            each = 1000 * median(row["train_seconds"] for row in metrics(folder)) / nodes
        print(f"  {nodes:5} clients: {each:.1f} ms each; server MB by round: {memory}", flush=True)


def startup(_) -> None:
    """Whole commands, as medians of 5."""
    for arguments in (["--help"], ["run"]):
        seconds = []
        for _ in range(5):
            with tempfile.TemporaryDirectory() as folder:
                began = time.perf_counter()
                subprocess.run([COMMAND, *arguments], cwd=folder, check=True, **QUIET)
                seconds.append(time.perf_counter() - began)
        print(f"  flwr-split {arguments[0]}: {median(seconds):.2f} s", flush=True)


def main() -> None:
    """Run the cases."""
    cases = [simulation, methods, models, deployed, scale, startup]
    cases = {case.__name__: case for case in [*cases, links.codecs, links.traffic, links.slow]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--cifar", help="CIFAR-10, in any form that the built-in app reads")
    parser.add_argument("--gtsrb", help="GTSRB at 32x32")
    options = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.WARNING)
    if unknown := set(options.cases) - cases.keys():
        parser.error(f"there is no case {min(unknown)!r}")
    for name in options.cases or cases:
        print(f"{name}: {cases[name].__doc__}", flush=True)
        cases[name](options)


if __name__ == "__main__":
    main()
