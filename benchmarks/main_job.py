"""Times GSFL through `flwr run` beside a plain PyTorch loop on the same model, data and cores.

Usage: python benchmarks/main_job.py DATA.npz [--rounds 10] [--seeds 3]
"""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from common import run

from flwr_split.data import load
from flwr_split.nn import CNN

CLIENTS, GROUPS, BATCH = 30, 6, 32


def plain_speed(source: str, epochs: int = 3) -> float:
    """Return the samples a second of the unsplit model in an ordinary loop, in a median epoch."""
    data = load(source)
    inputs, labels = data.train.batch(torch.arange(len(data.train)))
    model = CNN(inputs.shape[1:], data.outputs)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    seconds = []
    for _ in range(epochs):
        start = time.perf_counter()
        for batch in torch.randperm(len(labels)).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()
        seconds.append(time.perf_counter() - start)
    return len(labels) / statistics.median(seconds)


def split_run(source: str, rounds: int, seed: int, runtime: list[str]) -> tuple[list[dict], float]:
    """Return a GSFL run's metrics and the whole command's wall time."""
    settings = {"dataset": source, "groups": GROUPS, "num-server-rounds": rounds, "seed": seed}
    start = time.perf_counter()
    rows = run("gsfl", settings, f"--nodes={CLIENTS}", *runtime)
    return rows, time.perf_counter() - start


def main() -> None:
    """Print a row for each seed and runtime."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print("runtime     seed  samples/s  plain  ratio  accuracy  95% in round  command")
    for seed in range(options.seeds):
        plain = plain_speed(options.data)
        for name, runtime in (("flwr run", ["--ray"]), ("in process", [])):
            rows, seconds = split_run(options.data, options.rounds, seed, runtime)
            speed = sum(row["samples"] for row in rows) / sum(row["train_seconds"] for row in rows)
            reached = next((row["round"] for row in rows if row["accuracy"] >= 0.95), "-")
            print(
                f"{name:10} {seed:5} {speed:10,.0f} {plain:6,.0f} {speed / plain:6.2f} "
                f"{rows[-1]['accuracy']:9.2%} {reached:>13} {seconds:6.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
