"""What an earlier version stored still opens. Never rewrite `stored/`: add a folder to it."""

import json
import shutil
from pathlib import Path

import pytest

from flwr_split import simulate
from flwr_split.app import client_app, server_app
from flwr_split.cli import main

SETTINGS = {"strategy": "fslearning", "dataset": "rows.csv", "bounds": "*:0:9", "dp-epsilon": 4}
SETTINGS |= {"num-server-rounds": 2, "min-nodes": 1, "output-dir": "run"}


def train(**settings):
    rows = (f"{n % 10},{n % 7},{n % 3},{int(n % 10 > 4)}" for n in range(100))
    Path("rows.csv").write_text("\n".join(["a,b,c,label", *rows]))
    site = {"partition-id": 0, "num-partitions": 1, "state-dir": "site"}
    simulate(server_app.app, client_app.app, 1, SETTINGS | settings, node_configs=[site])


@pytest.mark.parametrize("folder", sorted(Path(__file__).with_name("stored").iterdir()))
def test_a_run_that_was_stopped_after_a_round_goes_on(folder):
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    first = Path("run/metrics.jsonl").read_text()
    train(resume=True)
    lines = Path("run/metrics.jsonl").read_text().splitlines(keepends=True)
    assert lines[0] == first
    assert json.loads(first)["epsilon"] < 3.9 < json.loads(lines[1])["epsilon"] <= 4
    (model,) = Path("site").glob("*/site-0.safetensors")
    assert main(["predict", str(model), "rows.csv"]) == main(["report", "run"]) == 0
