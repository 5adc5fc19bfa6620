"""DP-SGD across the cut, against Opacus on the unsplit model and against one sample at a time."""

import json
import math
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from families import FAMILIES
from harness import OVER_NETWORK, assert_same, initial_state, loader_of, make_net, run, weights
from opacus import GradSampleModule
from opacus.accountants import PRVAccountant
from opacus.optimizers import DPOptimizer
from runs import run_here
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, default_collate

from flwr_split import ConfigError, SplitError, prepare, train_pipelined
from flwr_split.client.calling import current_turn
from flwr_split.nn import TCL, TRL
from flwr_split.privacy import DPSGD, with_group_norm
from flwr_split.privacy.accounting import Spending
from flwr_split.privacy.ledger import Ledger
from flwr_split.strategies import GSFL, FSLearning, LocalLoss, MultiSite, SplitFed, SplitLearning

CLIP = 2.0
EXACT = DPSGD(math.inf, clip=CLIP, noise=0)
QUIET = {"fraction_evaluate": 0}


def net():
    model = make_net()
    model.bn1, model.bn2 = nn.GroupNorm(2, 4), nn.GroupNorm(2, 6)
    return model.double()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


class Loop:
    """An ordinary loop that notes the batches which each client drew; None is an empty one."""

    def __init__(self, loss=entropy, loader=loader_of, epochs=1):
        self.loss, self.loader, self.epochs = loss, loader, epochs
        self.turns, self.by_site = [], defaultdict(list)

    def __call__(self, model, data):
        loader, optimizer, turn = prepare(model, self.loader(data)), sgd(model), current_turn.get()
        drawn = []
        self.turns.append((len(loader.dataset) / len(loader), drawn))
        self.by_site[turn.site.number].append(self.turns[-1])
        for _ in range(self.epochs):
            for batch in loader:
                drawn.append(None if turn.attachment._step.is_blank else batch)
                optimizer.zero_grad()
                self.loss(model.train(), batch).backward()
                optimizer.step()


def by_opacus(turns, make=net):
    model = make()
    model.load_state_dict(initial_state(make))
    watched = GradSampleModule(model)
    for expected, drawn in turns:
        settings = {"noise_multiplier": 0, "max_grad_norm": CLIP, "expected_batch_size": expected}
        optimizer = DPOptimizer(sgd(model), **settings)
        for batch in drawn:
            optimizer.zero_grad()
            if batch:
                entropy(watched, batch).backward()
            else:
                (0 * entropy(watched, default_collate([drawn_sample(turns)]))).backward()
            optimizer.step()
    return dict(model.state_dict())


def drawn_sample(turns):
    return next([part[0] for part in batch] for _, drawn in turns for batch in drawn if batch)


def clipped_sum(model, batch, loss):
    """Each sample goes through the unsplit model alone."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    total = [torch.zeros_like(weight) for weight in trained]
    values = list(batch.values()) if isinstance(batch, dict) else batch or [[]]
    for row in range(len(values[0])):
        one = [value[row : row + 1] for value in values]
        one = dict(zip(batch, one, strict=True)) if isinstance(batch, dict) else one
        found = torch.autograd.grad(loss(model, one), trained, materialize_grads=True)
        norm = torch.cat([gradient.flatten() for gradient in found]).norm()
        total = [t + g * min(1, CLIP / (norm + 1e-6)) for t, g in zip(total, found, strict=True)]
    return dict(zip(trained, total, strict=True))


def one_at_a_time(turns, make, loss=entropy):
    model = make()
    model.load_state_dict(initial_state(make))
    for expected, drawn in turns:
        optimizer = sgd(model)
        for batch in drawn:
            for weight, total in clipped_sum(model, batch, loss).items():
                weight.grad = total / expected
            optimizer.step()
    return dict(model.state_dict())


@pytest.mark.parametrize(
    ("cut", "tail", "options"),
    [
        ("pool", None, {}),
        ("conv1", "fc2", {}),
        ("conv2", "norm", OVER_NETWORK),
        (None, None, {}),
    ],
)
def test_without_noise_it_equals_opacus(cut, tail, options):
    loop = Loop()
    got = weights(SplitLearning(net(), cut, tail, dp=EXACT, **options), make=net, loop=loop)
    assert len({len(batch[0]) for _, drawn in loop.turns for batch in drawn if batch}) > 3
    assert_same(got, by_opacus(loop.turns))


def volumes():
    return nn.Sequential(
        nn.Conv3d(1, 4, 3, padding=1, padding_mode="reflect"),
        nn.ReLU(inplace=True),
        TCL((4, 3, 8, 8), (3, 2, 4, 4)),
        nn.Conv3d(3, 48, (1, 3, 3), stride=(1, 2, 2), padding=(0, 2, 1), dilation=(1, 2, 1)),
        nn.Conv3d(48, 6, 1, groups=2),
        nn.InstanceNorm3d(6, affine=True),
        TRL((6, 2, 2, 2), 7, 2),
        nn.PReLU(),
        nn.Linear(7, 5),
    ).double()


class Tokens(nn.Module):
    """Has weights outside layers, a weight used twice, and attention."""

    def __init__(self):
        super().__init__()
        self.embed = nn.utils.parametrizations.weight_norm(nn.Linear(64, 8))
        self.start, self.places = (
            nn.Parameter(torch.randn(1, 1, 8)),
            nn.Parameter(torch.randn(4, 8)),
        )
        self.block = nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True)
        self.twice, self.out = nn.Linear(8, 8), nn.Linear(8, 5)

    def forward(self, x):
        x = self.embed(x.flatten(2))
        x = torch.cat([self.start.expand((x.size(0), -1, -1)), x], 1)
        x += self.places
        return self.out(self.twice(self.twice(self.block(x)).relu_()[:, 0]))


def with_depth(model, batch):
    return entropy(model, (batch[0][:, None], batch[1]))


@pytest.mark.parametrize(
    ("make", "cut", "tail", "loss"),
    [
        (volumes, "2", "8", with_depth),
        (volumes, "6.contraction", "6.output", with_depth),
        (lambda: Tokens().double(), "embed", "out", entropy),
        (lambda: Tokens().double(), "block", None, entropy),
    ],
)
def test_any_layer_is_clipped_jointly(make, cut, tail, loss):
    loop = Loop(loss)
    strategy = SplitLearning(make(), cut, tail, dp=EXACT, **QUIET)
    got = weights(strategy, (20, 9), make=make, loop=loop)
    assert_same(got, one_at_a_time(loop.turns, make, loss))


@pytest.mark.parametrize(("name", "number"), [("bert", 0), ("gpt2", 1), ("lora", 0), ("vit", 1)])
def test_hugging_face_models_are_clipped_jointly(name, number):
    family = FAMILIES[name]
    data = family.batch(11, 6)
    rows = [{key: value[row] for key, value in data.items()} for row in range(11)]
    loop = Loop(family.loss, lambda _: DataLoader(rows, 4))
    options = {"example": family.example(), "dp": EXACT, **QUIET}
    strategy = SplitLearning(family.make(), *family.cuts[number], **options)
    got = weights(strategy, (1,), 1, family.make, loop=loop)

    def summed_over_tokens(model, one):
        tokens = (one["labels"][:, 1:] != -100).sum() if one["labels"].dim() == 2 else 1
        return family.loss(model, one) * tokens

    expected = one_at_a_time(loop.turns, family.make, summed_over_tokens)
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-6)  # Their loss is in float32.


BALANCE = torch.tensor([1, 2, 0.5, 3, 1]).double()


def weighted(**options):
    return lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], BALANCE, **options)


def masked(model, batch):
    outputs, known = model(batch[0]), batch[1] != 0
    targets = F.one_hot(batch[1], 5).double()
    return F.mse_loss(outputs[known], targets[known]) if known.any() else 0 * outputs.sum()


def squared(model, batch):
    return F.mse_loss(model(batch[0]), F.one_hot(batch[1], 5).double())


@pytest.mark.parametrize(
    ("loss", "alone"),
    [
        (weighted(reduction="sum"), weighted(reduction="sum")),
        (weighted(), weighted(reduction="sum")),
        (lambda m, b: weighted(reduction="none")(m, b).mean(), weighted(reduction="sum")),
        (lambda m, b: weighted(reduction="sum")(m, b) / len(b[1]), weighted(reduction="sum")),
        (lambda m, b: F.cross_entropy(m(b[0]), b[1], label_smoothing=0.1), None),
        (lambda m, b: weighted(reduction="sum")(m, b) / 7, weighted(reduction="sum")),
        (masked, None),
        (lambda m, b: entropy(m, b) + 0.3 * squared(m, b), None),
    ],
)
def test_mean_and_summed_losses_give_each_sample_its_own_gradient(loss, alone):
    loop = Loop(loss)
    got = weights(SplitLearning(net(), "pool", dp=EXACT), (20, 33), 1, net, loop=loop)
    assert_same(got, one_at_a_time(loop.turns, net, alone or loss))


def test_the_server_can_compute_the_loss():
    turns = []

    def loop(model, data):
        loader = prepare(model, loader_of(data, batch_size=11))
        turns.append((11, []))
        train_pipelined(model, (turns[0][1].append(b) or b for b in loader), sgd(model))

    got = weights(SplitLearning(net(), "pool", dp=EXACT), (33,), 1, net, loop=loop)
    assert_same(got, by_opacus(turns))


def test_sites_in_step_equal_one_step_on_the_joined_batch():
    loop, sizes = Loop(), (20, 3, 33)
    got = weights(MultiSite(net(), "pool", "fc2", dp=EXACT), sizes, 1, net, loop=loop)
    steps = zip(*(drawn for _, drawn in loop.turns), strict=True)
    joined = [[*map(torch.cat, zip(*filter(None, step), strict=True))] for step in steps]
    assert_same(got, one_at_a_time([(8, joined)], net))


@pytest.mark.parametrize("kind", [SplitLearning, MultiSite])
def test_the_noise_has_the_stated_size_in_every_part_and_follows_no_seed(kind):
    def make():
        sizes = (192, 100), (100, 200), (200, 100), (100, 5)
        return nn.Sequential(nn.Flatten(), *(nn.Linear(*size) for size in sizes)).double()

    def loop(model, data):
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for batch in prepare(model, loader_of(data, batch_size=1)):  # A third of them are empty.
            optimizer.zero_grad()
            (0 * entropy(model, batch)).backward()
            optimizer.step()

    def moves():
        strategy = kind(make(), "1", "3", dp=DPSGD(math.inf, clip=0.5, noise=3), **QUIET)
        got, start = weights(strategy, (16,), 1, make, loop=loop), initial_state(make)
        return [(got[key] - start[key]).flatten() for key in ("1.weight", "2.weight", "3.weight")]

    first, second = moves(), moves()
    for part, again in zip(first, second, strict=True):
        assert stats.kstest(part / (3 * 0.5 * math.sqrt(16)), "norm").pvalue > 1e-6
        assert part.std().item() == pytest.approx(3 * 0.5 * math.sqrt(16), rel=0.03)
        assert abs(stats.pearsonr(part, again).statistic) < 0.04


def test_batches_are_poisson_and_only_expected_sizes_are_reported():
    loop, dp = Loop(epochs=40), DPSGD(math.inf, noise=1, epochs=40)
    results = [run(SplitFed(net(), "pool", dp=dp), (20,), 1, net, loop=loop) for _ in range(2)]
    sizes = [len(batch[0]) if batch else 0 for _, drawn in loop.turns for batch in drawn]
    assert len(sizes) == 2 * 40 * 3
    assert stats.binomtest(sum(sizes), 20 * len(sizes), 1 / 3).pvalue > 1e-6
    assert stats.tvar(sizes) == pytest.approx(20 * (1 / 3) * (2 / 3), rel=0.5)
    one, other = (dict(result.train_metrics_clientapp[1]) for result in results)
    assert one == other
    assert one.keys() == {"epsilon", "bytes_up", "bytes_down"}


def opacus_epsilon(*history):
    accountant = PRVAccountant()
    for noise, rate, steps in history:
        for _ in range(steps):
            accountant.step(noise_multiplier=noise, sample_rate=rate)
    return accountant.get_epsilon(1e-5)


def epsilons(result):
    return [metrics["epsilon"] for metrics in result.train_metrics_clientapp.values()]


@pytest.mark.parametrize(
    "make",
    [
        lambda **o: GSFL(net(), "pool", groups=2, **o),
        lambda **o: SplitFed(net(), "pool", version=2, interleave="batch", **o),
        lambda **o: FSLearning(net(), "pool", "fc2", **o),
    ],
)
def test_epsilon_is_the_worst_clients_accountant_over_all_its_steps(make):
    result = run(make(dp=DPSGD(50, noise=2), **QUIET), (20, 33), 3, net, loop=Loop())
    expected = [max(opacus_epsilon((2, 1 / n, n * r)) for n in (3, 5)) for r in (1, 2, 3)]
    assert epsilons(result) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("fraction", [1.0, 0.5])
def test_the_planned_rounds_spend_the_budget(fraction):
    options = {"fraction_train": fraction, "min_train_nodes": 1, **QUIET}
    strategy = SplitFed(net(), "pool", dp=DPSGD(2, epochs=2), **options)
    spent = epsilons(run(strategy, (20, 20), 4, net, loop=Loop(epochs=2)))
    assert len(spent) == 4
    assert 1.98 < spent[-1] <= 2


def test_training_stops_at_the_budget():
    loop = Loop()
    result = run(SplitFed(net(), "pool", dp=DPSGD(3, noise=2)), (33,), 50, net, loop=loop)
    steps = sum(len(drawn) for _, drawn in loop.turns)
    assert opacus_epsilon((2, 0.2, steps)) <= 3 < opacus_epsilon((2, 0.2, steps + 1))
    assert epsilons(result)[-1] == pytest.approx(opacus_epsilon((2, 0.2, steps)))
    assert len(epsilons(result)) == math.ceil(steps / 5)


def test_a_real_sites_ledger_outlasts_runs_failures_and_renamed_files(tmp_path):
    def spent(dp, name="a.csv", loop=None):
        strategy = SplitFed(net(), "pool", dp=dp, min_available_nodes=1, min_train_nodes=1, **QUIET)
        sites = [{"dataset": str(tmp_path / name)}]
        return epsilons(run(strategy, (33,), 1, net, sites=sites, loop=loop or Loop()))[-1]

    def failing(model, batch, calls=[]):  # noqa: B006
        calls.append(1)
        return entropy(model, batch) if len(calls) < 3 else 1 / 0

    (tmp_path / "a.csv").write_text("records")
    assert spent(DPSGD(9, noise=2)) == pytest.approx(opacus_epsilon((2, 0.2, 5)))
    with pytest.raises(SplitError, match="ZeroDivisionError"):
        spent(DPSGD(9, noise=2), loop=Loop(failing))
    (tmp_path / "a.csv").rename(tmp_path / "b.csv")
    assert spent(DPSGD(9, noise=3), "b.csv") == pytest.approx(
        opacus_epsilon((2, 0.2, 7), (3, 0.2, 5))
    )
    (tmp_path / "b.csv").write_text("more records")
    assert 1.98 < spent(DPSGD(2), "b.csv") <= 2
    with pytest.raises(SplitError, match=r"Earlier runs on the same data have spent ε = (2|1.9)"):
        spent(DPSGD(2), "b.csv")
    (tmp_path / "c.csv").write_text("other patients")
    assert spent(DPSGD(9, noise=2), "c.csv") == pytest.approx(opacus_epsilon((2, 0.2, 5)))


def test_a_site_that_sits_out_for_its_budget_is_named(caplog):
    dp = DPSGD(3, noise=2)
    for count, rounds in ((1, 50), (2, 1)):  # The first run spends site 0's budget.
        strategy = SplitFed(net(), "pool", dp=dp, min_available_nodes=1, min_train_nodes=1, **QUIET)
        run(strategy, (33,) * count, rounds, net, sites=[{}] * count, loop=Loop())
        assert caplog.text.count("client 0 has no privacy budget left") == count - 1


def test_naming_a_sites_data_does_not_reset_its_ledger():
    def spend(*names):
        ledger = Ledger(Path("ledger"), names, "", 9, 1e-5)
        ledger.spend("plan", Spending(2, 0.2, 5))
        return ledger.epsilon()

    for runs, names in enumerate([(), ("a",), ("x", "a"), ("x",), ()], 1):
        assert spend(*names) == pytest.approx(opacus_epsilon((2, 0.2, 5 * runs)))
    assert spend("y") == pytest.approx(opacus_epsilon((2, 0.2, 5)))
    with pytest.raises(ConfigError, match="say which data this is"):
        Ledger(Path("ledger"), [], "7", 9, 1e-5)


def without_prepare(model, data):
    entropy(model, data[0]).backward()


def on_each(step):
    def loop(model, data):
        for batch in prepare(model, loader_of(data, batch_size=11)):
            step(model, batch)

    return loop


def pairwise(model, batch):
    outputs = model(batch[0])
    (outputs @ outputs.T).logsumexp(1).mean().backward()


def penalised(model, batch):
    (entropy(model, batch) + model.conv1.weight.square().sum()).backward()


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (without_prepare, "add loader = prepare"),
        (on_each(lambda m, b: None), "on each of its batches"),
        (on_each(lambda m, b: entropy(m, [t[1:] for t in b]).backward()), "whole and as it comes"),
        (on_each(lambda m, b: [entropy(m, b).backward() for _ in "12"]), "on each of its batches"),
        (on_each(lambda m, b: torch.autograd.backward(entropy(m, b))), "one loss.backward"),
        (on_each(lambda m, b: m.conv1(b[0]).sum().backward()), "one loss.backward"),
        (on_each(penalised), "use weight_decay"),
        (on_each(lambda m, b: m(b[0]).mean(0).sum().backward()), "over the batch last"),
        (
            on_each(lambda m, b: F.cross_entropy(m(b[0]), b[1], b[0].std() * BALANCE).backward()),
            "fixed weights",
        ),
        (on_each(pairwise), "compares the samples"),
        (on_each(lambda m, b: squared(m, b).sqrt().backward()), "compares the samples"),
    ],
)
def test_a_loop_that_would_void_the_guarantee_is_refused(loop, message):
    with pytest.raises(SplitError, match=message):
        run(SplitFed(net(), "pool", dp=EXACT), (33,), 1, net, loop=loop)


class Around(nn.Module):
    def __init__(self, before=lambda x: x, after=lambda x, _: x):
        super().__init__()
        self.head, self.body, self.out = nn.Linear(192, 9), nn.Linear(9, 9), nn.Linear(9, 5)
        self.register_buffer("mean", torch.zeros(9))
        self.before, self.after = before, after

    def forward(self, x):
        return self.out(self.after(self.body(self.head(self.before(x.flatten(1)))), self))


def remember(x, model):
    model.mean.add_(x.detach().mean(0))
    return x


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"before": lambda x: x / x.std()}, "rest of its batch"),
        ({"after": lambda x, m: x - x.mean(0) * m.training}, "rest of its batch"),
        (
            {"after": lambda x, m: F.batch_norm(x, m.mean, m.mean + 1, training=m.training)},
            "use group_norm",
        ),
        ({"after": remember}, "'mean' is set from the samples"),
    ],
)
def test_a_model_that_mixes_samples_is_refused(changes, message):
    def make():
        return Around(**changes).double()

    loop = on_each(lambda model, batch: entropy(model, batch).backward())
    with pytest.raises(SplitError, match=message):
        run(SplitFed(make(), "head", dp=EXACT), (33,), 1, make, loop=loop)


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(4, affine=False),
        nn.BatchNorm1d(4).requires_grad_(False),
        nn.InstanceNorm1d(4, track_running_stats=True),
    ],
)
def test_batch_statistics_are_refused_with_the_fix(layer):
    model = nn.Sequential(nn.Conv1d(2, 4, 1), layer, nn.Conv1d(4, 4, 1))
    with pytest.raises(ConfigError, match=r"'1'.*with_group_norm"):
        SplitFed(model, "0", dp=DPSGD(1))
    SplitFed(with_group_norm(model), "0", dp=DPSGD(1))
    assert isinstance(model[1], nn.GroupNorm)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SplitFed(net(), "pool", dp=DPSGD(1), selection="entropy"), "sample selection"),
        (lambda: LocalLoss(net(), "pool", dp=DPSGD(1)), "auxiliary classifier"),
        (lambda: SplitFed(net(), "pool", dp=DPSGD(1), codec="int8"), "a codec"),
        (lambda: SplitFed(net(), "pool", dp=DPSGD(1), micro_batches=2), "differential privacy"),
        (lambda: SplitFed(net(), "pool", dp=2), "takes a DPSGD"),
        (lambda: DPSGD(0), "epsilon=0"),
        (lambda: DPSGD(1, delta=1), "below 1"),
        (lambda: DPSGD(1, noise=0), "No budget allows"),
    ],
)
def test_unsound_settings_are_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    "settings",
    [
        "strategy=split-learning loss-on=server",
        "strategy=fedavg",
        "strategy=multi-site precision=bfloat16",
    ],
)
def test_the_built_in_app_learns_within_its_budget(tmp_path, settings):
    common = "dp-epsilon=8 num-server-rounds=4 batch-size=64 learning-rate=0.1 local-epochs=2"
    _, rows = run_here(tmp_path, f"{common} {settings}", 2)
    assert 7.9 < rows[-1]["epsilon"] <= 8
    assert rows[-1]["accuracy"] > 0.3
    assert {row["samples"] for row in rows} == {2 * 1438}
    assert len({json.dumps(row["traffic"]) for row in rows}) == 1
    assert "train_loss" not in rows[-1]


def test_the_built_in_app_learns_a_quantity_in_large_units(tmp_path):
    rows = torch.rand(4000, 4, generator=torch.Generator().manual_seed(0))
    lines = [f"{a:.3f},{b:.3f},{c:.3f},{d:.3f},{200 * (a + b):.1f}" for a, b, c, d in rows.tolist()]
    (tmp_path / "rows.csv").write_text("\n".join(["a,b,c,d,ldl", *lines]))
    settings = f"dataset={tmp_path}/rows.csv target=ldl bounds=ldl:0:400,*:0:1 dp-epsilon=3"
    _, rounds = run_here(tmp_path / "run", f"{settings} batch-size=128 local-epochs=3", 1)
    assert rounds[-1]["mae"] < 30  # The mean scores 67.
