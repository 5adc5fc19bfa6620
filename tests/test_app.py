"""The built-in app and the command line, in process."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import Moody
from runs import run_here
from safetensors.torch import load_file
from torch import nn

from flwr_split.app.config import RunConfig
from flwr_split.cli import main
from flwr_split.cli.workers import size_workers
from flwr_split.data import load, partition
from flwr_split.nn import CNN, MLP, MODELS

ROOT = Path(__file__).parent.parent
PRESETS = sorted((ROOT / "strategies").glob("*.toml"))


def own_model():
    layers = [nn.Linear(64, 20), nn.BatchNorm1d(20), nn.ReLU(), nn.Linear(20, 20)]
    return nn.Sequential(nn.Flatten(), *layers, nn.BatchNorm1d(20), Moody(), nn.Linear(20, 10))


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 10)

    def forward(self, x):
        return self.fc(x.flatten(1) / max(1, x.max().item()))


OWN = f"model={__name__}:own_model"


def test_pyproject_declares_the_defaults():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    assert declared == RunConfig().as_dict()


def test_the_docs_explain_every_key():
    text = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in RunConfig().as_dict() if f"`{key}`" not in text] == []


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_each_preset_learns_and_its_run_can_be_loaded(preset, tmp_path):
    settings = f"num-server-rounds=5 schedule=cosine output-dir='{tmp_path}'"
    assert main(["run", str(preset), "--nodes=2", "-c", settings]) == 0
    config = RunConfig.parse(tomllib.loads((tmp_path / "config.toml").read_text()))
    model = MODELS[config.model](**json.loads((tmp_path / "run.json").read_text())["model"]).eval()
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    saved = sorted(tmp_path.glob("sites/*.safetensors")) or [tmp_path / "model.safetensors"]
    test, outputs = load("digits").test, torch.empty(359, 10)
    for path, part in zip(saved, partition(test.labels.numpy(), "iid", len(saved), 0), strict=True):
        model.load_state_dict(load_file(path), strict=True)
        outputs[part] = model(test.inputs[part]).detach()
    assert rows[-1]["accuracy"] == pytest.approx((outputs.argmax(1) == test.labels).float().mean())
    assert rows[-1]["loss"] == pytest.approx(F.cross_entropy(outputs, test.labels).item(), 1e-4)
    assert rows[-1]["accuracy"] > 0.9
    samples = 720 if config.selection else 1438
    assert [(row["round"], row["samples"]) for row in rows] == [(n, samples) for n in range(1, 6)]


def test_a_run_with_private_heads_keeps_them_out_of_the_servers_files(tmp_path):
    settings = (
        f"strategy=multi-site heads=private bootstrap=5 num-server-rounds=1 output-dir='{tmp_path}'"
    )
    assert main(["run", "--nodes=2", "-c", settings]) == 0
    assert not (tmp_path / "model.safetensors").exists()
    assert not any(key.startswith("block1") for key in load_file(tmp_path / "body.safetensors"))
    sites = json.loads((tmp_path / "evaluation.json").read_text())
    assert [(name, table["samples"]) for name, table in sites.items()] == [
        ("site 0", 180),
        ("site 1", 179),
    ]
    assert sites["site 0"]["auc"]["low"] < sites["site 0"]["auc"]["high"]
    assert sites["site 1"]["classes"]["9"].keys() == {"precision", "recall", "f1", "auc"}


def test_class_weights_lift_the_rare_classs_recall(tmp_path):
    generator = np.random.default_rng(0)
    labels = (generator.random(3000) < 0.05).astype(int)
    rows = generator.normal(size=(3000, 4)) + 0.6 * labels[:, None]
    np.savez(tmp_path / "d.npz", train_images=rows, train_labels=labels)
    recalls = []
    for kind in ("none", "balanced"):
        run_here(tmp_path / kind, f"dataset={tmp_path}/d.npz class-weights={kind} local-epochs=4")
        scores = json.loads((tmp_path / kind / "evaluation.json").read_text())["all"]
        recalls.append(scores["classes"]["1"]["recall"]["value"])
    assert recalls[0] < 0.2 < 0.5 < recalls[1]


@pytest.mark.parametrize(
    ("first", "second", "nodes"),
    [
        ("strategy=splitfed-v1 cut=3", "strategy=fedavg", 3),
        ("strategy=split-learning cut=3", "strategy=split-learning cut=1 tail=7", 3),
        ("cut=3", "cut=3 loss-on=server", 3),
        (
            "strategy=multi-site cut=3 class-weights=balanced",
            "strategy=multi-site cut=3 class-weights=balanced loss-on=server",
            3,
        ),
        ("strategy=splitfed-v1 cut=3 optimizer=adam", "strategy=fedavg optimizer=adam", 2),
    ],
)
def test_methods_that_should_agree_do(tmp_path, first, second, nodes):
    runs = [
        run_here(tmp_path / name, f"{OWN} {s}", nodes) for name, s in (("a", first), ("b", second))
    ]
    torch.testing.assert_close(runs[0][0], runs[1][0], rtol=1e-4, atol=1e-5)
    assert runs[0][1][0]["train_loss"] == pytest.approx(runs[1][1][0]["train_loss"], rel=1e-5)
    own_model().load_state_dict(runs[0][0], strict=True)


def test_a_baseline_takes_a_model_that_cannot_be_cut(tmp_path):
    settings = f"model={__name__}:Untraceable strategy=fedavg local-epochs=3"
    assert run_here(tmp_path, settings)[1][0]["accuracy"] > 0.7


def test_bytes_by_hand(tmp_path):
    smashed, logits = 1438 * 16 * 4 * 4 * 4, 1438 * 10 * 4
    head = 3 * ((16 * 9 + 4 * 16) * 4 + 8)
    whole = 3 * sum(tensor.nbytes for tensor in CNN([1, 8, 8], 10).state_dict().values())
    expected = {
        "": {"activations": smashed, "gradients": logits, "weights": head},
        "loss-on=server": {"activations": smashed, "labels": 1438 * 8, "weights": head},
        "strategy=fedavg": {"weights": whole},
        "strategy=centralized": {},
    }
    for number, (settings, up) in enumerate(expected.items()):
        (row,) = run_here(tmp_path / str(number), settings)[1]
        assert row["bytes_up"] == sum(row["traffic"]["up"].values())
        assert row["traffic"]["up"].pop("control", 0) < 0.02 * smashed
        assert row["traffic"]["up"] == up


@pytest.mark.parametrize(
    "strategy", ["gsfl", "splitfed-v2 interleave=batch", "fedavg", "local-loss", "multi-site cut=1"]
)
def test_clients_with_0_1_or_33_samples(tmp_path, strategy):
    settings = f"{OWN} cut=3 strategy={strategy} partition=ratio:1404:0.01:1:33"
    (row,) = run_here(tmp_path, settings, 4)[1]
    assert (row["samples"], row["failures"]) == (1438, 0)


def test_a_turn_can_be_a_number_of_batches(tmp_path):
    assert (
        run_here(tmp_path, "local-steps=2 batch-size=5 fraction-train=0.5", 4)[1][0]["samples"]
        == 20
    )


def test_a_budget_alone_selects(tmp_path):
    assert run_here(tmp_path, "selection-budget=0.5", 1)[1][0]["samples"] == 719


def test_regression_in_the_targets_own_units(tmp_path):
    rows = np.random.default_rng(0).normal(size=(2000, 5)) * [1, 10, 100, 0.1, 0] + 50
    targets = 500 + rows @ [30, 3, -0.3, 300, 0]
    np.savez(tmp_path / "d.npz", train_images=rows, train_labels=targets)
    weights, metrics = run_here(tmp_path / "run", f"dataset={tmp_path}/d.npz num-server-rounds=5")
    assert "accuracy" not in metrics[-1]
    assert metrics[-1]["loss"] < 0.02 * targets.var()
    model = MLP([5], 1, regression=True)
    model.load_state_dict(weights)
    errors = model(torch.tensor(rows).float()).detach().numpy()[:, 0] - targets
    assert np.abs(errors).mean() == pytest.approx(metrics[-1]["mae"], rel=0.3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("grups=2", "no key 'grups' (did you mean 'groups'?)"),
        ("strategy=gfsl", "strategy='gfsl' is not valid: it should be 'centralized', "),
        ("batch-size=0", "batch-size='0' is not valid: it should be greater than 0."),
        ("groups=0", "groups='0' is not valid: it should be greater than 0 or 'auto'."),
        ("groups=5", "groups=5 is more than the 4 clients"),
        ("groups 5", "not a list of key=value"),
        ("cut=blok1", "(did you mean 'block1'?). Cuts that work: block1.0, "),
        ("tail=block1", "Tails that work with this cut: "),
        ("tail=out loss-on=server", "A tail keeps the labels on the client"),
        (OWN, "head's last submodule. Cuts that work: 1, 2, 3"),
        ("model=resnet", "no built-in model 'resnet'"),
        ("model=nowhere:net", "No module named 'nowhere'"),
        ("model=models:Net cut=pool", "does not fit data with inputs of 1x8x8"),
        ("dataset=gone.npz", "gone.npz does not exist"),
        ("dataset=/no/such/folder", "/no/such/folder does not exist"),
        ("dataset=.", "cannot be read as a Hugging Face data set"),
        ("partition=dirichlet", "use iid, dirichlet:0.5 or ratio:8:1:1"),
        ("partition=ratio:1:1", "has 2 shares, but there are 4 nodes"),
        ("output-dir=/dev/null/run", "cannot be written"),
        (
            "learning-rate=1e9",
            "in round 1. Training diverged, for values are no longer finite: lower the",
        ),
        ("heads=private", 'heads is for "multi-site" and "fslearning"'),
        ("strategy=multi-site heads=averaged", "use shared, private or frozen"),
        ("selection=entrophy", "did you mean 'entropy'"),
        ("selection-trim=0.05", "has no scores to trim"),
        ("evaluate-on=val", "has no validation split"),
        ("gone.toml", "gone.toml cannot be read"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_nothing(
    settings, message, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    assert main(["run", "-c", settings]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_a_run_is_never_overwritten(tmp_path, capsys):
    run_here(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["run", str(tmp_path / "config.toml")]) == 1
    assert "holds a run already" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("settings", "cpus", "gpus", "ending"),
    [
        ({"groups": 6}, 2, 0, "init-args-num-cpus=2"),
        ({"groups": 6}, 64, 4, "init-args-num-cpus=6 client-resources-num-gpus=0.5"),
        ({"groups": 3}, 64, 1, "init-args-num-cpus=3 client-resources-num-gpus=0.3333"),
        (
            {"strategy": "split-learning"},
            8,
            2,
            "init-args-num-cpus=1 client-resources-num-gpus=1.0",
        ),
        ({"strategy": "multi-site"}, 8, 4, "init-args-num-gpus=3 client-resources-num-gpus=0.1"),
        ({"strategy": "splitfed-v2", "interleave": "batch"}, 2, 0, "init-args-num-cpus=30"),
    ],
)
def test_ray_workers_are_sized_to_the_machine(settings, cpus, gpus, ending):
    assert size_workers(RunConfig.parse(settings), 30, None, cpus, gpus).endswith(ending)


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("cli", "torch flwr"),
        ("cut, flwr_split.nn, flwr_split.link, flwr_split.body", "flwr"),
        ("client", "flwr_split.server flwr_split.app ray sklearn datasets"),
        ("strategies", "flwr_split.client flwr_split.app ray sklearn datasets"),
    ],
)
def test_imports_point_one_way(module, absent):
    code = f"import sys, flwr_split.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert set(absent.split()) & set(loaded) == set()
