"""Running the built-in app, and reading what it wrote."""

import json

from safetensors.torch import load_file

from flwr_split.cli import main


def run_here(folder, settings="", nodes=3, *flags):
    """Run in this process, and return the weights and the metrics."""
    settings = f"num-server-rounds=1 output-dir='{folder}' {settings}"
    assert main(["run", "--nodes", str(nodes), *flags, "-c", settings]) == 0
    return read(folder)


def read(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return load_file(folder / "model.safetensors"), [json.loads(line) for line in lines]


def traffic(rows):
    return [(row["samples"], row["bytes_up"], row["bytes_down"]) for row in rows]
