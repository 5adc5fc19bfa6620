"""The apps in examples/, through `flwr run`."""

import difflib

import peft
import pytest
import torch
import transformers as hf
from families import llama
from runs import read, run_here
from safetensors.torch import load_file
from test_runtimes import ROOT, deployment, flwr_run

from flwr_split.cli.superlink import own_superlink

EXAMPLES = ROOT / "examples"


def test_the_split_app_differs_from_the_fedavg_app_by_six_lines_at_most():
    changed = {}
    for path in (EXAMPLES / "fedavg").rglob("*.[pt][yo]*"):
        if path.suffix != ".pyc":
            twin = EXAMPLES / "split" / path.relative_to(EXAMPLES / "fedavg")
            lines = (file.read_text().splitlines() for file in (path, twin))
            edits = difflib.SequenceMatcher(None, *lines).get_opcodes()
            changed[path.name] = sum(max(b - a, d - c) for t, a, b, c, d in edits if t != "equal")
    assert changed["task.py"] == 0
    assert 0 < sum(changed.values()) <= 6


@pytest.mark.processes
def test_the_split_app_gives_the_weights_of_the_fedavg_app(tmp_path):
    with own_superlink("--simulation") as link:
        for name in ("fedavg", "split"):
            status, output = flwr_run(link, EXAMPLES / name, f"output='{tmp_path / name}'")
            assert status == "finished:completed", output
    assert float(output.rpartition("'accuracy': '")[2].partition("'")[0]) > 0.8
    results = (load_file(tmp_path / name) for name in ("split", "fedavg"))
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


@pytest.mark.processes
@pytest.mark.slow
def test_lora_on_supernodes_learns_and_saves_an_adapter(tmp_path):
    base, text = tmp_path / "base", tmp_path / "text.txt"
    llama(vocab_size=384, tie_word_embeddings=True, initializer_range=0.3).save_pretrained(base)
    hf.ByT5Tokenizer().save_pretrained(base)
    text.write_text("to and fro, " * 300)
    nodes = (f"text='{text}' state-dir='{tmp_path / str(node)}'" for node in range(2))
    settings = f"model='{base}' output='{tmp_path / 'out'}' num-server-rounds=1 learning-rate=0.02"
    with deployment(*nodes) as link:
        status, output = flwr_run(link, EXAMPLES / "lora", settings)
    assert status == "finished:completed", output
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    rows = hf.ByT5Tokenizer()(["to and fro, " * 5], return_tensors="pt").input_ids
    with tuned.disable_adapter():
        before = tuned(input_ids=rows, labels=rows).loss
    assert tuned(input_ids=rows, labels=rows).loss < before - 0.1
    kept = [load_file(path)["tensor"] for path in (tmp_path / "0/frozen").iterdir()]
    layers = tuned.base_model.model.model.layers
    for number, layer in enumerate(layers):
        assert any(torch.equal(t, layer.mlp.up_proj.weight) for t in kept) == (number == 0)


@pytest.mark.processes
def test_the_new_method_runs_as_a_flower_app_and_in_process(tmp_path, monkeypatch):
    app, settings = EXAMPLES / "method", "num-server-rounds=2"
    assert len((app / "regrouped.py").read_text().splitlines()) < 40
    with own_superlink("--simulation") as link:
        own = f"{settings} output-dir='{tmp_path}/ray'"
        status, output = flwr_run(link, app, own, "num-supernodes=5")
    assert status == "finished:completed", output
    monkeypatch.syspath_prepend(app)
    settings += " partition=dirichlet:0.5 strategy="
    weights, _ = run_here(tmp_path / "here", f"{settings}regrouped:Regrouped", 5)
    torch.testing.assert_close(read(tmp_path / "ray")[0], weights)
    fixed, _ = run_here(tmp_path / "fixed", f"{settings}gsfl groups=2", 5)
    assert not torch.allclose(fixed["out.weight"], weights["out.weight"])
