"""Micro-batches and batches in flight, against plain PyTorch."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from families import FAMILIES
from harness import assert_same, make_net, plain, weights
from torch import nn

from flwr_split import ConfigError, SplitError, train_pipelined
from flwr_split.link import NetworkLink
from flwr_split.strategies import LocalLoss, MultiSite, SplitFed, SplitLearning

SIZES = (37,)


class Skipping(nn.Module):
    """Has no batch statistics."""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 9))
        self.body = nn.Sequential(nn.LayerNorm(9), nn.Linear(9, 9))
        self.out = nn.Linear(9, 5)

    def forward(self, x):
        x = self.head(x)
        return self.out(self.body(x) + x)


def make():
    return Skipping().double()


def strategy(network, *cut, **options):
    link = {"version": 2, "interleave": "batch"} if network else {}
    return SplitFed(make(), *cut, fraction_evaluate=0, **link, **options)


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9)


@pytest.mark.parametrize("network", [False, True])
@pytest.mark.parametrize("tail", [None, "out"])
@pytest.mark.parametrize("parts", [3, 100])
def test_micro_batches_are_exact(parts, tail, network):
    got = weights(strategy(network, "head", tail, micro_batches=parts), SIZES, 1, make)
    assert_same(got, plain([0], SIZES, make=make))


def test_micro_batches_are_all_sent_before_any_is_awaited(monkeypatch):
    events = []
    for name, letter in (("_send", ">"), ("_receive", "<")):

        def spy(*args, real=getattr(NetworkLink, name), letter=letter):  # noqa: B008
            events.append(letter)
            return real(*args)

        monkeypatch.setattr(NetworkLink, name, spy)
    weights(strategy(True, "head", "out", micro_batches=4), (8,), 1, make)
    assert ">>>><<<<" * 2 in "".join(events)


def delayed(in_flight):
    """The body steps at once; the head takes each gradient `in_flight - 1` steps late."""

    def loop(model, data):
        head, body = sgd(model.head), sgd(nn.ModuleList([model.body, model.out]))
        late = []

        def step_head():
            for weight, gradient in zip(model.head.parameters(), late.pop(0), strict=True):
                weight.grad = gradient
            head.step()

        for images, labels in data:
            model.zero_grad()
            losses.append(F.cross_entropy(model(images), labels, reduction="none"))
            losses[-1].mean().backward()
            body.step()
            late.append(copy.deepcopy([weight.grad for weight in model.head.parameters()]))
            if len(late) == in_flight:
                step_head()
        while late:
            step_head()

    losses = []
    return plain([0], SIZES, loop=loop, make=make), torch.cat(losses).mean().item()


@pytest.mark.parametrize("network", [False, True])
@pytest.mark.parametrize(("in_flight", "parts"), [(1, 1), (1, 2), (3, 1), (3, 2), (16, 1)])
def test_batches_in_flight_delay_the_head_alone(in_flight, parts, network):
    def loop(model, data):
        means.append(train_pipelined(model, data, sgd(model), in_flight=in_flight))

    means = []
    got = weights(strategy(network, "head", micro_batches=parts), SIZES, 1, make, loop=loop)
    expected, mean = delayed(in_flight)
    assert_same(got, expected)
    assert means == [pytest.approx(mean)]


def test_where_nothing_can_overlap_it_is_refused():
    family = FAMILIES["bert"]
    for kind, model, cut in (
        (MultiSite, make(), "head"),
        (LocalLoss, make(), "head"),
        (SplitLearning, family.make(), "bert.embeddings"),
    ):
        with pytest.raises(ConfigError, match="leave both at 1"):
            kind(model, cut, micro_batches=2)
    with pytest.raises(SplitError, match="With a tail"):
        weights(
            SplitLearning(make_net(), "pool", "fc2"),
            loop=lambda model, data: train_pipelined(model, data, sgd(model)),
        )


@pytest.mark.parametrize(
    "change", [lambda out: out.sum(0), lambda out: out.cumsum(0), lambda out: out / out.size(0)]
)
def test_a_model_that_mixes_samples_is_refused(change):
    class Mixing(Skipping):
        def forward(self, x):
            return change(super().forward(x))

    with pytest.raises(SplitError, match="another result in micro-batches"):
        weights(
            SplitLearning(Mixing().double(), "head", micro_batches=2),
            make=lambda: Mixing().double(),
        )


def test_ignored_labels_and_a_reused_buffer_change_nothing():
    def ignoring(data):
        return [(images, labels.masked_fill(torch.arange(8) < 3, -100)) for images, labels in data]

    def reusing(model, data):
        buffer = torch.empty_like(data[0][0])
        batches = ({"label": y, "x": buffer.copy_(x)} for x, y in ignoring(data))
        train_pipelined(model, batches, sgd(model), in_flight=3)

    def fresh(model, data):
        train_pipelined(model, ignoring(data), sgd(model), in_flight=3)

    got = weights(strategy(False, "head", micro_batches=4), (32,), 1, make, loop=reusing)
    assert_same(got, weights(strategy(False, "head"), (32,), 1, make, loop=fresh))


def test_a_step_with_the_loss_on_the_server_leaves_no_tensors_behind():
    def loop(model, data):
        for steps in (2, 20):
            train_pipelined(model, data[:1] * steps, sgd(model), in_flight=2)
            counts.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))

    counts = []
    gc.collect()
    gc.disable()
    try:
        weights(strategy(False, "head"), SIZES, 1, make, loop=loop)
    finally:
        gc.enable()
    assert counts[1] - counts[0] < 18
