"""Local DP: all that the server sees was noised once, at the stated size."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import OVER_NETWORK, assert_same, batches, initial_state, loader_of, run, sgd_loop
from runs import run_here
from safetensors.torch import load_file
from scipy import optimize, stats
from torch import nn

from flwr_split import ConfigError, SplitError, prepare
from flwr_split.body import Session
from flwr_split.privacy import LocalDP
from flwr_split.privacy.accounting import Spending, epsilon_of
from flwr_split.strategies import FSLearning, MultiSite, SplitFed, SplitLearning

ONE = {"min_available_nodes": 1, "min_train_nodes": 1}


def make():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 40), nn.ReLU(), nn.Linear(40, 5)).double()


def loop(model, data):
    sgd_loop(model, prepare(model, loader_of(data)))


def gaussian_delta(epsilon, noise):
    """The hockey-stick divergence of two Gaussians one unit apart, by numerical integration."""
    x = torch.linspace(-30 * noise, 30 * noise + 1, 400_001, dtype=torch.float64).numpy()
    gap = stats.norm.pdf(x, 1, noise) - math.exp(epsilon) * stats.norm.pdf(x, 0, noise)
    return gap.clip(0).sum() * (x[1] - x[0])


@pytest.mark.parametrize("noise", [0.3, 1, 7])
def test_the_gaussian_mechanism_is_analytic(noise):
    epsilon = epsilon_of((Spending(noise, 1.0, 1),), 1e-5)
    assert gaussian_delta(epsilon, noise) == pytest.approx(1e-5, rel=1e-3)


def test_noise_and_labels_are_as_stated():
    dp, count = LocalDP(8, clip=3), 20_000
    rows, labels = dp.privatize(torch.full((count, 4), 100.0), torch.full((count,), 2), 5)
    needed = optimize.brentq(lambda noise: gaussian_delta(0.7 * 8, noise) - 1e-5, 0.2, 5)
    assert stats.kstest((rows.flatten() - 1.5) / (2 * 3 * needed), "norm").pvalue > 1e-6
    assert rows.std().item() == pytest.approx(2 * 3 * needed, rel=0.015)
    odds = torch.tensor([1, 1, math.exp(0.3 * 8), 1, 1], dtype=torch.float64)
    assert stats.chisquare(labels.bincount(), count * odds / odds.sum()).pvalue > 1e-6


@pytest.fixture
def seen(monkeypatch):
    """Every row of activations that reaches a body."""
    rows, answer = [], Session.answer

    def spy(session, request):
        rows.extend(tuple(row.tolist()) for row in request.get("activations", [[]])[0])
        return answer(session, request)

    monkeypatch.setattr(Session, "answer", spy)
    return rows


@pytest.mark.parametrize(("kind", "options"), [(SplitLearning, {}), (MultiSite, OVER_NETWORK)])
def test_the_body_learns_from_the_cache_alone(kind, options, seen):
    strategy = kind(make(), "2", dp=LocalDP(4), output_dir="run", **options)
    result = run(strategy, (24,), 3, make, loop=loop)
    (path,) = Path("run").glob("sites/site-0/noised/*")
    cache = load_file(path)
    assert seen == 3 * [tuple(row.tolist()) for row in cache["activations"]]
    assert (cache["labels"] != torch.cat([labels for _, labels in batches(0, 24)])).any()

    model = make()
    model.load_state_dict(initial_state(make))
    for _ in range(3):
        sgd_loop(
            model[3], zip(cache["activations"].split(8), cache["labels"].split(8), strict=True)
        )
    assert_same(dict(result.arrays.to_torch_state_dict()), dict(model.state_dict()))
    spent = [metrics["epsilon"] for metrics in result.train_metrics_clientapp.values()]
    assert spent == 3 * [pytest.approx(3.99, abs=0.01)]
    assert not result.evaluate_metrics_clientapp


def test_a_real_site_never_noises_a_record_twice_for_one_budget(seen):
    def train(state=None, epsilon=4):
        seen.clear()
        strategy = SplitFed(make(), "2", dp=LocalDP(epsilon), **ONE)
        result = run(strategy, (24,), 1, make, loop=loop, sites=[{}], state=state)
        return list(seen), result.train_metrics_clientapp[1]["epsilon"]

    first = train()
    assert train() == first
    with pytest.raises(SplitError, match="Earlier runs on the same data"):
        train(make().state_dict())
    assert not seen
    rows, spent = train(make().state_dict(), epsilon=6)
    assert set(rows).isdisjoint(first[0])
    assert 5.9 < spent <= 6


def validating(model, data):
    loop(model, data)
    with torch.no_grad():
        model.eval()(data[0][0])


def scaling(model, data):
    for inputs, labels in prepare(model, loader_of(data)):
        F.cross_entropy(model(inputs / 255), labels).backward()


@pytest.mark.parametrize(
    ("loop", "message"),
    [(sgd_loop, "without noise"), (validating, "without noise"), (scaling, "as they are")],
)
def test_data_that_is_not_from_the_cache_is_never_sent(loop, message, seen):
    with pytest.raises(SplitError, match=message):
        run(SplitFed(make(), "2", dp=LocalDP(4)), (24,), 1, make, loop=loop)
    assert all(min(row) < 0 for row in seen)  # No ReLU gives that.


def test_a_tail_is_refused():
    with pytest.raises(ConfigError, match="a tail or private heads"):
        FSLearning(make().append(nn.Linear(5, 5)), "2", "4", dp=LocalDP(4))


def test_the_built_in_app_learns_with_a_wide_budget(tmp_path):
    settings = "dp-mode=local dp-epsilon=400 dp-clip=5 model=mlp num-server-rounds=5"
    _, rows = run_here(tmp_path, f"{settings} strategy=split-learning learning-rate=0.05", 2)
    assert rows[-1]["accuracy"] > 0.5
    assert 398 < rows[0]["epsilon"] == rows[-1]["epsilon"] <= 400
