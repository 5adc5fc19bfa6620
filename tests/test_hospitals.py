"""examples/hospitals, by the commands in its README."""

import io
import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path

import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer
from test_runtimes import deployment, flwr_run

from flwr_split.cli import main

EXAMPLE = Path(__file__).parent.parent / "examples/hospitals"


@pytest.fixture
def app(tmp_path, monkeypatch):
    folder = tmp_path / "hospitals"
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("data", "runs"))
    monkeypatch.chdir(folder)
    runpy.run_path("make_data.py", run_name="__main__")
    return folder


def follow_readme(kind, capsys):
    """Run the commands about one kind of data, and return what the last has printed."""
    lines = (EXAMPLE / "README.md").read_text().splitlines()
    for line in (line for line in lines if line.startswith("flwr-split") and kind in line):
        capsys.readouterr()
        words = [sorted(Path().glob(w)) if "*" in w else [w] for w in shlex.split(line)[1:]]
        assert main([str(word) for group in words for word in group]) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


def accuracy_on_tumours(found):
    data = load_breast_cancer()
    return (found.prediction == data.target_names[data.target[found.patient_id]]).mean()


def test_tables(app, capsys):
    assert accuracy_on_tumours(follow_readme("tables", capsys)) > 0.9


def test_scans(app, capsys):
    found, truth = follow_readme("scans", capsys), pd.read_csv("data/scans/new/labels.csv")
    assert (list(found.file), list(found.prediction)) == (list(truth.file), list(truth.diagnosis))


def test_the_app_declares_the_keys_that_flwr_run_is_given():
    app, *configs = (
        tomllib.loads((EXAMPLE / f"{name}.toml").read_text())
        for name in ("pyproject", "tables", "scans")
    )
    command = (EXAMPLE / "README.md").read_text().partition("\nflwr run")[2].partition("```")[0]
    given = set(re.findall(r"([\w-]+)=", command))
    assert "link-address" in given
    assert given.union(*configs) <= set(app["tool"]["flwr"]["app"]["config"])


@pytest.mark.processes
@pytest.mark.slow
def test_a_supernode_saves_a_model_that_predicts(app):
    site = f"dataset='{app}/data/tables/hospital-1.csv' state-dir='{app}/site'"
    with deployment(site) as link:
        settings = f"heads='private' min-nodes=1 num-server-rounds=1 output-dir='{app}/run'"
        status, output = flwr_run(link, app, f"{settings} batch-size=8")
    assert status == "finished:completed", output
    (model,) = app.glob("site/*/site-*.safetensors")
    assert main(["predict", str(model), "data/tables/new.csv", "-o", "found.csv"]) == 0
    assert accuracy_on_tumours(pd.read_csv("found.csv")) > 0.8
