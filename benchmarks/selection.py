"""Compares the rules of sample selection, at half the samples, with training on them all.

Usage: python benchmarks/selection.py CIFAR10_FOLDER [--partitions iid] [--seeds 0 1]
"""

import argparse
import itertools

from common import run

SETTINGS = {"num-server-rounds": 15, "learning-rate": 0.03, "schedule": "cosine"}
RULES = ["balanced", "random", "all", "entropy", "least-confidence"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--partitions", nargs="+", default=["iid", "dirichlet:0.5"])
parser.add_argument("--rules", nargs="+", default=RULES)
parser.add_argument("--seeds", nargs="+", type=int, default=[0])
options = parser.parse_args()

print("partition      rule              seed  accuracy  activations up  training")
for seed, partition, rule in itertools.product(options.seeds, options.partitions, options.rules):
    settings = SETTINGS | {"dataset": options.data, "partition": partition, "seed": seed}
    settings["selection"] = "" if rule == "all" else rule
    rows = run("split-learning", settings, "--nodes=10")
    sent = sum(row["traffic"]["up"]["activations"] for row in rows)
    print(
        f"{partition:14} {rule:17} {seed:4} {rows[-1]['accuracy']:9.2%} {sent / 1e9:12.3f} GB "
        f"{sum(row['train_seconds'] for row in rows):7.0f} s",
        flush=True,
    )
