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


def test_a_command_writes_its_table_and_figure_and_repeats_no_run(tmp_path, monkeypatch, capsys):
    images = np.random.default_rng(0).integers(256, size=(80, 8, 8, 3), dtype=np.uint8)
    np.savez(tmp_path / "tiny.npz", train_images=images, train_labels=np.arange(80)[:, None] % 2)
    flags = ["--seeds", "0", "--jobs", "1", "-c", "nodes=2 num-server-rounds=1", "-o", tmp_path]
    monkeypatch.syspath_prepend(PAPERS)
    monkeypatch.setattr(sys, "argv", ["selection.py", *map(str, [tmp_path / "tiny.npz", *flags])])
    for left in (12, 0):
        runpy.run_path(str(PAPERS / "selection.py"))
        assert capsys.readouterr().out.startswith(f"{left} of 12 runs to do")
    assert "| Entropy | 1 |" in (tmp_path / "tables.md").read_text()
    assert (tmp_path / "selection.png").read_bytes().startswith(b"\x89PNG")
