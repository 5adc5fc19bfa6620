"""Compares FSLearning with and without its tensor layers, on volumes in a .npz file.

Each site's saved model is scored on the whole held-out split, and the sites' AUCs are averaged.

Usage: python benchmarks/fslearning.py DATA.npz [--split val] [--set key=value ...]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
from common import run
from safetensors.torch import load_file

from flwr_split.data import load
from flwr_split.nn import MODELS
from flwr_split.report import scores

SETTINGS = {"num-server-rounds": 8, "schedule": "cosine"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--split", default="test", choices=["test", "val"])
parser.add_argument("--models", nargs="+", default=["lenet3d", "lenet3d-tensor"])
parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
options = parser.parse_args()

data = load(options.data, evaluate_on=options.split)
inputs, labels = data.test.batch(torch.arange(len(data.test)))
print("model             mean AUC  up a round  label bytes  AUC by seed")
for name in options.models:
    model, by_seed = MODELS[name](inputs.shape[1:], data.outputs, False).eval(), []
    for seed in options.seeds:
        settings = SETTINGS | {"dataset": options.data, "evaluate-on": options.split}
        settings |= {"model": name, "seed": seed} | dict(s.split("=") for s in options.set)
        by_site = []
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            last = run("fslearning", settings, "--nodes=3", folder=folder)[-1]
            for path in Path(folder).glob("sites/*.safetensors"):
                model.load_state_dict(load_file(path))
                outputs = torch.cat([model(batch) for batch in inputs.split(16)])
                by_site.append(scores(outputs, labels)["auc"])
        by_seed.append(statistics.mean(by_site))
    print(
        f"{name:17} {statistics.mean(by_seed):8.3f} {last['bytes_up'] / 1e6:8.1f} MB "
        f"{last['traffic']['up'].get('labels', 0):12}  {' '.join(f'{a:.3f}' for a in by_seed)}",
        flush=True,
    )
