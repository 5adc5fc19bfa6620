"""The commands in examples/papers."""

import runpy
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from flwr_split.app.variants import Comparison
from flwr_split.nn import MODELS

PAPERS = Path(__file__).parents[1] / "examples" / "papers"


@pytest.mark.parametrize("path", sorted(PAPERS.glob("*.toml")), ids=lambda path: path.stem)
def test_each_comparison_is_valid(path):
    comparison = Comparison.parse(tomllib.loads(path.read_text()), {})
    assert len(comparison.variants) > 1
    assert {variant.config.model for variant in comparison.variants} <= {"", *MODELS}


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Return a function that runs a paper's script for one round on made-up data."""
    monkeypatch.syspath_prepend(PAPERS)
    monkeypatch.chdir(tmp_path)
    draw = np.random.default_rng(0)
    for name, shape in (("images", (80, 8, 8, 3)), ("volumes", (500, 8, 8, 8))):
        images = draw.integers(256, size=shape, dtype=np.uint8)
        labels = np.arange(len(images))[:, None] % 2
        np.savez(name, train_images=images, train_labels=labels)
    np.savez("grades", train_images=images[:, 0], train_labels=3 * labels)
    rows = np.column_stack([draw.random((200, 3)), draw.integers(3, size=200)])
    np.savetxt("table.csv", rows, "%.3f", ",", header="hdl,total,ldl,cycle", comments="")

    def run(script, *data, settings=""):
        flags = ["--seeds", "0", "--jobs", "1", "-o", "out"]
        flags += ["-c", f"num-server-rounds=1 local-epochs=1 {settings}"]
        monkeypatch.setattr(sys, "argv", [script, *data, *flags])
        runpy.run_path(str(PAPERS / script))
        return Path("out/tables.md").read_text()

    return run


def test_a_command_writes_its_table_and_figure_and_repeats_no_run(command, capsys):
    for left in (12, 0):
        assert "| Entropy | 1 |" in command("selection.py", "images.npz", settings="nodes=2")
        assert capsys.readouterr().out.startswith(f"{left} of 12 runs to do")
    assert Path("out/selection.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "last_table", "figures"),
    [
        ("gsfl.py images.npz", "To 95% accuracy", 1),
        ("fslearning.py volumes.npz", "Classes", 2),
        ("multi_site.py images.npz grades.npz table.csv", "Accuracy (%), and RMSLE", 2),
    ],
)
def test_the_other_commands_run_to_their_end(command, line, last_table, figures):
    assert f"## {last_table}" in command(*line.split())
    assert len(list(Path("out").glob("*.pdf"))) == figures
