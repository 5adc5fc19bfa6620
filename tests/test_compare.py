import csv
import json
import os
from pathlib import Path

import pytest
import torch
from runs import read, run_here

from flwr_split import ConfigError
from flwr_split.app import loops
from flwr_split.app.comparing import compare
from flwr_split.app.jobs import in_process
from flwr_split.app.output import RunDirectory
from flwr_split.app.variants import Comparison
from flwr_split.cli import main
from flwr_split.strategies import SplitLearning, SplitStrategy

SMALL = {"num-server-rounds": 1, "local-steps": 1, "batch-size": 8, "nodes": 2}


class Mine(SplitLearning):
    pass


class Dying(SplitLearning):
    def start(self, *_):
        os._exit(7)


def describe(seeds=(0,), **variants):
    variants = {name: {"strategy": "split-learning"} | own for name, own in variants.items()}
    return {"common": SMALL, "variants": variants, "seeds": list(seeds)}


def started_by(description, folder):
    started = []

    def launch(config, nodes):
        started.append((Path(config.output_dir).parent.name, config.seed, config.resume))
        in_process(config, nodes)

    assert compare(description, folder, report=False, launch=launch).finished
    return started


def test_lists_are_swept_unless_a_variant_or_an_override_fixes_them():
    description = {
        "common": {"dataset": "a.npz"},
        "grid": {"codec": ["none", "int8"], "learning-rate": [0.1, 0.2]},
        "variants": {
            "Base": {"strategy": "fedavg", "codec": "none", "nodes": 9},
            "Sites": {"strategy": "multi-site", "partition": ["ratio:1:1", "ratio:8:1:1"]},
        },
    }
    variants = Comparison.parse(description, {"dataset": "b.npz", "learning-rate": "0.5"}).variants
    assert [(variant.name, variant.nodes) for variant in variants] == [
        ("Base", 9),
        ("Sites codec=none partition=ratio:1:1", 2),
        ("Sites codec=none partition=ratio:8:1:1", 3),
        ("Sites codec=int8 partition=ratio:1:1", 2),
        ("Sites codec=int8 partition=ratio:8:1:1", 3),
    ]
    assert {(v.config.dataset, v.config.learning_rate) for v in variants} == {("b.npz", 0.5)}


def test_a_method_runs_once_for_all_values_of_a_key_that_it_ignores():
    methods = ["fedavg", "split-learning", "gsfl", "my:Own"]
    grid = {"strategy": methods, "groups": [1, 2], "codec": ["int8"]}
    variants = Comparison.parse({"grid": grid}, {}).variants
    assert [variant.name for variant in variants] == [
        *("fedavg", "split-learning codec=int8"),
        *(f"{method} groups={count} codec=int8" for method in methods[2:] for count in (1, 2)),
    ]
    assert variants[0].config.codec == "none"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--strategies gsfl.toml --sweep groups 1 2", "groups cannot be swept"),
        ("--strategies fedavg --sweep codec none int8", "codec cannot be swept"),
        ("--sweep nodes 2 3 --nodes 4", "both swept and set"),
        ("--sweep codec zip --sweep codec none", "no codec 'zip'"),
        ("--strategies gsfl gsfl.toml", "Two variants are named 'gsfl'"),
    ],
)
def test_no_flag_is_dropped_in_silence(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    Path("gsfl.toml").write_text('groups = "auto"')
    assert main(["compare", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_seed_gives_all_variants_the_same_partitions_and_initial_weights(tmp_path, monkeypatch):
    parts, weights, train, start = {}, [], loops.train, SplitStrategy.start

    def watched_train(model, data, config, *rest):
        part = data.batch(torch.arange(len(data)))[0].numpy().tobytes()
        parts.setdefault((config.seed, config.strategy), set()).add(part)
        return train(model, data, config, *rest)

    def watched_start(self, grid, arrays, *rest):
        weights.append({key: array.data for key, array in arrays.items()})
        return start(self, grid, arrays, *rest)

    monkeypatch.setattr(loops, "train", watched_train)
    monkeypatch.setattr(SplitStrategy, "start", watched_start)
    methods = ["fedavg", "gsfl", "test_compare:Mine"]
    description = {"common": SMALL, "grid": {"strategy": methods}, "seeds": [0, 1]}
    results = compare(description, tmp_path, {"partition": "dirichlet:1"}, report=False)
    assert results.finished
    assert [variant.name for variant in results.variants] == methods
    assert weights == [weights[0]] * 3 + [weights[3]] * 3
    assert weights[0] != weights[3]
    assert all(parts[seed, method] == parts[seed, "fedavg"] for seed, method in parts)
    assert len(parts[0, "gsfl"] | parts[1, "gsfl"]) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"variants": {"a": {}, "b": {"cut": "nowhere"}}}, "Variant 'b'.*nowhere"),
        ({"variants": {"a": {}, "b": {"strategy": "no.such:Class"}}}, "Variant 'b'.*imported"),
        ({"variants": {"b": {"partition": "ratio:1:1:1"}}}, "Variant 'b'.*3 shares"),
        ({"variants": {"b": {"seed": 1}}}, "list seeds"),
        ({"variants": {"b": {"nodes": 0}}}, "1 or more"),
        ({"variants": {"b": "gsfl"}}, "not a table"),
        ({"grid": {"codec": ["none", "none"]}}, "Two variants"),
        ({"grid": {"codec": []}}, "empty list"),
        ({"seeds": 3}, r"\[0, 1, 2\]"),
        ({"dataset": "digits"}, r"under \[common\]"),
        ({"metric": "acuracy"}, "did you mean 'accuracy'"),
        ({"metric": "rmsle"}, "does not fit the data"),
        ({"target": 95}, "from 0 to 1"),
        ({"target": "diagnosis"}, "label column"),
    ],
)
def test_mistakes_are_found_before_anything_is_written(tmp_path, change, message):
    with pytest.raises(ConfigError, match=message):
        compare(describe(a={}) | change, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_comparison_continues_and_grows(tmp_path, monkeypatch):
    description, add_round = describe(a={}, b={"num-server-rounds": 2}), RunDirectory.add_round

    def interrupted(self, metrics, *rest):
        add_round(self, metrics, *rest)
        if metrics["round"] == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "add_round", interrupted)
        with pytest.raises(KeyboardInterrupt):
            compare(description, tmp_path / "out", report=False)
    assert started_by(description, tmp_path / "out") == [("b", 0, True)]
    settings = "strategy=split-learning num-server-rounds=2 local-steps=1 batch-size=8"
    straight, _ = run_here(tmp_path / "straight", settings, 2)
    resumed, rounds = read(tmp_path / "out/variants/b/seed-0")
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
    assert [row["round"] for row in rounds] == [1, 2]

    grown = describe([0, 1], a={}, c={})
    assert started_by(grown, tmp_path / "out") == [
        ("c", 0, False),
        ("a", 1, False),
        ("c", 1, False),
    ]
    assert started_by(describe(a={"num-server-rounds": 2}), tmp_path / "out") == [("a", 0, True)]
    for key, value in (("learning-rate", 0.5), ("nodes", 3), ("num-server-rounds", 1)):
        with pytest.raises(ConfigError, match=f"Variant 'b' has runs with {key}="):
            compare(describe(b={"num-server-rounds": 2, key: value}), tmp_path / "out")


def test_the_command_reports_a_failure_and_goes_on(tmp_path, capsys):
    name = "=../../$\\nope$"
    (tmp_path / "c.toml").write_text(
        f"seeds = [0]\ntarget = 0.01\n[variants.steep]\nlearning-rate = 1e30\n[variants.'{name}']\n"
    )
    flags = [
        "-o",
        str(tmp_path / "in/out"),
        "-c",
        "num-server-rounds=1 local-steps=3 nodes=2 network=wifi",
    ]
    assert main(["compare", str(tmp_path / "c.toml"), "--strategies", "fedavg", *flags]) == 1
    printed = capsys.readouterr()
    assert "Failed: steep, seed 0" in printed.err
    assert "To reach Accuracy ≥ 0.01" in printed.out
    assert {path.name for path in (*tmp_path.iterdir(), *(tmp_path / "in").iterdir())} == {
        *("c.toml", "in", "out")
    }
    with (tmp_path / "in/out/summary.csv").open() as file:
        rows = [(r["variant"], r["failed"], r["reached"]) for r in csv.DictReader(file)]
    assert rows == [("steep", "1", "0"), (f"'{name}", "0", "1"), ("fedavg", "0", "1")]
    for name in ("accuracy-by-time", "timeline-fedavg", "traffic"):
        assert (tmp_path / f"in/out/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
    assert "Runs that failed" in (tmp_path / "in/out/report.html").read_text()


def test_jobs_give_the_same_results_and_outlive_a_process_that_dies(tmp_path):
    description = describe(a={}, dies={"strategy": "test_compare:Dying"})
    results = compare(description, tmp_path / "jobs", jobs=2, report=False)
    assert "status 7" in results["dies"].runs[0].error
    here = compare(describe(a={}), tmp_path / "here", report=False)
    torch.testing.assert_close(*(read(r["a"].runs[0].path)[0] for r in (results, here)))
    assert json.loads((results["a"].runs[0].path / "outcome.json").read_text()) == {"rounds": 1}
