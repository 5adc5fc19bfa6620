"""DP-SGD across the cut beside unsplit Opacus: accuracy on CIFAR-10, and the cost of a step.

python benchmarks/dp.py accuracy cifar10 [--runs 3]
python benchmarks/dp.py step
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import common
import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import CLASSES, WORKLOADS

from flwr_split.data import load

EPSILON, DELTA, CLIP, EPOCHS, BATCH, RATE = 2, 1e-5, 1.0, 4, 500, 1.5


def small() -> nn.Module:
    """Return a CNN with GroupNorm and 29,000 weights."""

    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(convolution, nn.AvgPool2d(2), nn.GroupNorm(4, outputs), nn.Tanh())

    blocks = (block(3, 16), block(16, 32), block(32, 48))
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(768, CLASSES))


def by_opacus(model: nn.Module, data: TensorDataset, size: int, epochs: int, **how: str) -> float:
    """Train as Opacus's tutorials do, and return the seconds of a step without its loading."""
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    criterion = nn.CrossEntropyLoss()
    model, optimizer, *rest = PrivacyEngine().make_private_with_epsilon(
        module=model,
        optimizer=optimizer,
        criterion=criterion,
        data_loader=DataLoader(data, size),
        target_epsilon=EPSILON,
        target_delta=DELTA,
        epochs=epochs,
        max_grad_norm=CLIP,
        **how,
    )
    criterion, loader = rest if len(rest) == 2 else (criterion, *rest)
    schedule, seconds = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs), []
    for _ in range(epochs):
        for images, labels in loader:
            start = time.perf_counter()
            optimizer.zero_grad()
            criterion(model(images.float() / 255), labels).backward()
            optimizer.step()
            seconds.append(time.perf_counter() - start)
        schedule.step()
    return statistics.mean(seconds[len(loader) :])


def by_us(dataset: object, model: str, cut: str, size: int, epochs: int, seed: int) -> list[dict]:
    """Train one client split, an epoch in each round."""
    settings = {"dataset": dataset, "model": model, "cut": cut, "seed": seed, "momentum": 0}
    settings |= {"dp-epsilon": EPSILON, "dp-delta": DELTA, "dp-clip": CLIP, "batch-size": size}
    settings |= {"learning-rate": RATE, "schedule": "cosine", "num-server-rounds": epochs}
    return common.run("split-learning", settings, "--nodes=1")


def accuracy(path: str, runs: int) -> None:
    """Print both sides' test accuracy."""
    data, ours, theirs = load(path), [], []
    for seed in range(runs):
        last = by_us(path, "dp:small", "0", BATCH, EPOCHS, seed)[-1]
        ours.append(last["accuracy"])
        torch.manual_seed(seed)
        model = small()
        by_opacus(model, TensorDataset(data.train.inputs[:], data.train.labels), BATCH, EPOCHS)
        with torch.no_grad():
            parts = map(data.test.batch, data.test.in_order())
            right = torch.cat([model.eval()(x).argmax(1) == y for x, y in parts])
        theirs.append(right.float().mean().item())
        print(
            f"split {ours[-1]:.4f} at ε {last['epsilon']:.3f}, Opacus {theirs[-1]:.4f}", flush=True
        )
    print(f"means: split {statistics.mean(ours):.4f}, Opacus {statistics.mean(theirs):.4f}")


def step() -> None:
    """Print the milliseconds of a step. Ours include loading and each turn's set-up."""
    cases = {
        "small CNN": (small, "dp:small", "0", WORKLOADS["reference"], BATCH, 20),
        "lenet3d": (WORKLOADS["3D CNN"].build, "lenet3d", "block1", WORKLOADS["3D CNN"], 32, 8),
    }
    for name, (build, model, cut, workload, size, steps) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            path = workload.write(Path(folder, "data.npz"), size * steps)
            rounds = by_us(path, model, cut, size, 3, 0)[1:]
            train = load(str(path)).train
        ours = statistics.mean(row["train_seconds"] for row in rounds) / steps
        data = TensorDataset(train.inputs, train.labels)
        modes = {
            m: by_opacus(build(), data, size, 2, grad_sample_mode=m) for m in ("hooks", "ghost")
        }
        theirs = ", ".join(f"{mode} {1e3 * seconds:.1f}" for mode, seconds in modes.items())
        ratio = ours / min(modes.values())
        print(f"{name}: split {1e3 * ours:.1f}, Opacus {theirs}; ratio {ratio:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=("accuracy", "step"))
    parser.add_argument("cifar", nargs="?")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    accuracy(arguments.cifar, arguments.runs) if arguments.case == "accuracy" else step()
