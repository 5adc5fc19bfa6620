"""Encrypted bodies and heads train as plaintext does, and the server sees only ciphertexts."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import initial_state, make_net, run, sgd_loop, weights
from safetensors.torch import load_file
from test_dp_sgd import CLIP, Loop, one_at_a_time
from torch import Tensor, nn

from flwr_split import ConfigError, SplitError
from flwr_split.app.saved import load_saved
from flwr_split.cli import main
from flwr_split.link import decode
from flwr_split.nested import find
from flwr_split.nn import TRL
from flwr_split.privacy import DPSGD
from flwr_split.privacy.keys import SiteKey
from flwr_split.server.hosting import HostedTurn
from flwr_split.strategies import GSFL, FSLearning, MultiSite, SplitFed, SplitLearning


def make():
    deep = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Tanh(), TRL((4, 4, 4), 6, 3))
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), deep, nn.Tanh(), nn.Linear(6, 5)).double()


def close(got, expected):
    torch.testing.assert_close(dict(got), dict(expected), rtol=0, atol=1e-4)


def adam_loop(model, data):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)
    for images, labels in data:
        optimizer.zero_grad()
        F.cross_entropy(model.train()(images), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


@pytest.fixture
def crossed(monkeypatch):
    """All the tensors that the server gets or sends on the link, by operation."""
    tensors, serve = {}, HostedTurn.serve

    def spy(turn, request):
        reply = serve(turn, request)
        for frame in (request, reply):
            tensors.setdefault(request.tree["op"], []).extend(find(decode(frame), Tensor))
        return reply

    monkeypatch.setattr(HostedTurn, "serve", spy)
    return tensors


@pytest.mark.parametrize("loop", [sgd_loop, adam_loop])
def test_fslearning_with_an_encrypted_core_follows_plaintext(loop, crossed):
    sealed = FSLearning(make(), "1", "4", encrypt="body")
    result = run(sealed, (20, 9), 3, make, loop=loop)
    assert list(result.arrays) == ["flwr-split.sealed-body"]
    assert {"sealed-forward", "sealed-backward"} < crossed.keys()
    for op, tensors in crossed.items():  # The server chose the initial weights.
        assert op in ("begin", "sealed-start") or {t.dtype for t in tensors} <= {torch.uint8}
    assert len(crossed["sealed-start"]) == 1

    plain = FSLearning(make(), "2.2.contraction", "2.2.output")
    expected = run(plain, (20, 9), 3, make, loop=loop)
    for site in (0, 1):
        close(load_file(sealed.site_models[site]), load_file(plain.site_models[site]))
    losses = (r.evaluate_metrics_clientapp[3]["loss"] for r in (result, expected))
    assert next(losses) == pytest.approx(next(losses), abs=1e-4)


@pytest.mark.parametrize(
    ("build", "encrypt"),
    [
        (lambda **o: GSFL(make_net(), "pool", "fc2", groups=2, **o), "heads"),
        (lambda **o: SplitFed(make_net(), None, **o), "heads"),
        (lambda **o: SplitFed(make_net(), "pool@2", "norm", version=2, **o), "both"),
    ],
)
def test_encrypted_heads_are_averaged_as_plaintext_ones(build, encrypt, crossed):
    SiteKey.generate("key")
    strategy = build(encrypt=encrypt)
    result = run(strategy, sites=4 * [{"key-file": "key"}])
    assert "conv1.weight" not in result.arrays
    assert {tensor.dtype for tensor in crossed.get("end", ())} <= {torch.uint8}
    expected = weights(build())
    assert len(strategy.site_models) == 4
    for path in strategy.site_models.values():
        close(load_file(path), expected)
    secret = Path("key").read_bytes()[-4096:]
    assert all(secret not in f.read_bytes() for f in strategy.run_dir.rglob("*") if f.is_file())


def test_dp_sgd_clips_an_encrypted_body_jointly():
    dp, loop = DPSGD(math.inf, clip=CLIP, noise=0), Loop()
    strategy = SplitLearning(make(), "1", "4", encrypt="both", dp=dp)
    run(strategy, (20, 9), 1, make, loop=loop)
    close(load_file(strategy.site_models[0]), one_at_a_time(loop.turns, make))


def test_a_site_with_no_key_or_another_is_left_out():
    assert main(["keygen", "ours"]) == main(["keygen", "other"]) == 0
    strategy = SplitFed(make_net(), "pool", encrypt="heads", fraction_evaluate=0)
    run(strategy, rounds=1, sites=[{"key-file": "other"}, {}, *2 * [{"key-file": "ours"}]])
    lost = strategy.latest["train"].lost
    assert lost.keys() == {0, 1}
    assert "not the other sites'" in lost[0]
    assert "flwr-split keygen" in lost[1]


def decaying(model, data):
    optimizer = torch.optim.AdamW(model.parameters())
    F.cross_entropy(model(data[0][0]), data[0][1]).backward()
    optimizer.step()


def test_values_out_of_range_and_optimizers_that_read_weights_raise():
    state = initial_state(make)
    state["2.2.core.weight"] *= 1e4
    with pytest.raises(SplitError, match="initial weights"):
        run(FSLearning(make(), "1", "4", encrypt="body"), make=make, state=state)
    state["0.bias"] += 1e9
    with pytest.raises(SplitError, match=r"0\.bias cannot be encrypted"):
        run(SplitFed(make(), "1", encrypt="heads"), make=make, state=state, loop=lambda *_: None)
    with pytest.raises(SplitError, match="weight_decay=0"):
        run(FSLearning(make(), "1", "4", encrypt="body"), make=make, loop=decaying)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SplitLearning(make(), "1", encrypt="body"), "U-shape"),
        (lambda: SplitLearning(make_net(), "pool", "fc2", encrypt="body"), "more than one"),
        (lambda: FSLearning(make(), "1", "4", encrypt="heads"), "private heads"),
        (lambda: MultiSite(make(), "1", encrypt="heads"), "sites in step"),
        (lambda: SplitFed(make(), "1", encrypt=True), "use body, heads or both"),
        (lambda: run(SplitFed(make(), "1", "4", encrypt="body"), make=make), "one lane"),
    ],
)
def test_what_cannot_be_encrypted_is_refused(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def test_the_built_in_app_learns_encrypted(tmp_path):
    common = "strategy=fslearning heads=handed-on num-server-rounds=2 batch-size=64"
    settings = f"{common} encrypt=both output-dir={tmp_path}/sealed"
    assert main(["run", "--nodes=2", "-c", settings]) == 0
    last = json.loads((tmp_path / "sealed/metrics.jsonl").read_text().splitlines()[-1])
    assert last["accuracy"] > 0.7
    assert load_saved(tmp_path / "sealed/sites/site-1.safetensors").config["encrypt"] == "both"
