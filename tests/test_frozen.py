"""Frozen weights stay where they are, and a client needs no memory for the body."""

import pytest
import torch
from families import FAMILIES, loop_of, lora
from flwr.app import MetricRecord
from flwr.serverapp.strategy import FedAvg
from harness import (
    OVER_NETWORK,
    assert_same,
    batches,
    initial_state,
    make_net,
    plain,
    run,
    sgd_loop,
    weights,
)
from safetensors.torch import load_file
from torch import nn

from flwr_split import SplitError
from flwr_split.client.loading import kept_in
from flwr_split.cut.frozen import digest_of
from flwr_split.strategies import GSFL, MultiSite, SplitFed, SplitLearning

SIZES = (20, 9)


def frozen(*names):
    def make():
        net = make_net()
        for name in names:
            net.get_submodule(name).requires_grad_(False)
        return net

    return make


def on_meta(make):
    def build():
        with torch.device("meta"):
            return make()

    return build


def run_with(strategy, server, client, sizes=SIZES, rounds=2, **options):
    return run(strategy, sizes, rounds, client, state=initial_state(server), **options)


@pytest.mark.parametrize("link", [{}, OVER_NETWORK])
@pytest.mark.parametrize("meta", [False, True])
@pytest.mark.parametrize(
    "names", [("conv1", "fc1"), ("conv1", "bn1", "conv2", "bn2", "fc1", "norm")]
)
def test_frozen_layers_give_what_fedavg_gives(names, meta, link):
    make, seen = frozen(*names), []

    def evaluate_fn(number, arrays):
        seen.append(dict(arrays.to_torch_state_dict()))
        return MetricRecord()

    strategy = SplitFed(make(), "pool", "fc2", **link)
    client = on_meta(make) if meta else make
    result = run_with(strategy, make, client, start={"evaluate_fn": evaluate_fn})
    expected = weights(FedAvg(), SIZES, make=make, split=False)
    for got in (dict(result.arrays.to_torch_state_dict()), seen[-1]):
        assert list(got) == list(expected)
        assert_same(got, {key: t.to(got[key].dtype) for key, t in expected.items()})


@pytest.mark.parametrize("link", [{}, OVER_NETWORK])
def test_a_frozen_head_travels_once_and_gets_no_gradients(link):
    def make():
        layers = [nn.Flatten(), nn.Linear(192, 7).requires_grad_(False), nn.Linear(7, 5)]
        return nn.Sequential(*layers).double()

    def note(*_):
        meters.append(strategy.latest["train"].meter)

    meters = []
    strategy = SplitLearning(make(), "1", on_round=note, **link)
    assert_same(weights(strategy, SIZES, make=make), plain([0, 1, 0, 1], SIZES, make=make))
    assert [meter.down["weights"] for meter in meters] == [2 * 193 * 7 * 8, 0]
    assert [(meter.up["weights"], meter.down["gradients"]) for meter in meters] == [(0, 0)] * 2


@pytest.mark.parametrize("meta", [False, True])
def test_only_adapters_travel(meta):
    family = FAMILIES["lora"]
    strategy = GSFL(family.make(), *family.cuts[1], groups=1, fraction_evaluate=0)
    client = on_meta(family.make) if meta else family.make
    result = run_with(strategy, family.make, client, rounds=1, loop=loop_of(family))
    expected = plain([0, 1], SIZES, loop=loop_of(family), make=family.make)
    assert_same(dict(result.arrays.to_torch_state_dict()), expected)
    adapters = sum(t.nbytes for k, t in expected.items() if "layers.2" in k and "lora" in k)
    meter = strategy.latest["train"].meter
    assert meter.up["weights"] == 2 * adapters
    assert (meter.down["weights"] > 2 * adapters) == meta  # Otherwise it has the rest.


def test_a_large_frozen_body_stays_on_the_server():
    def make():
        return lora(intermediate_size=30_000, vocab_size=40_000).double()

    def spy(msg, context, call_next):
        sizes.append(sum(record.count_bytes() for record in msg.content.values()))
        return call_next(msg, context)

    family, sizes = FAMILIES["lora"], []
    strategy = SplitLearning(make(), *family.cuts[0], fraction_evaluate=0)
    options = {"loop": loop_of(family)}
    result = run_with(strategy, make, on_meta(make), (1,), 1, outer_mods=[spy], **options)
    assert_same(dict(result.arrays.to_torch_state_dict()), plain([0], make=make, **options))
    assert max(sizes) < 100_000


def test_a_tied_weight_travels_once_and_stays_tied():
    family = FAMILIES["gpt2"]
    strategy = SplitLearning(family.make(), *family.cuts[0], fraction_evaluate=0)
    result = run_with(strategy, family.make, on_meta(family.make), (1,), 1, loop=loop_of(family))
    got = dict(result.arrays.to_torch_state_dict())
    assert_same(got, plain([0], loop=loop_of(family), make=family.make))
    sent = got["lm_head.weight"].nbytes + got["transformer.wpe.weight"].nbytes
    assert strategy.latest["train"].meter.up["weights"] == sent


@pytest.mark.parametrize("names", [("conv1", "conv2"), ("conv1", "bn1", "fc2")])
def test_a_private_site_saves_the_frozen_weights_too(names, tmp_path):
    make = frozen(*names)
    options = {"heads": "private", "output_dir": tmp_path}
    strategy = MultiSite(make(), "pool", "fc2", **options)
    run(strategy, (16,), make=make)
    assert_same(load_file(strategy.site_models[0]), plain([0, 0], (16,), make=make))


def test_sites_in_step_share_a_tail_behind_a_frozen_body():
    def make():
        layers = [nn.Linear(192, 7), nn.Linear(7, 7)]
        return nn.Sequential(nn.Flatten(), *layers).requires_grad_(False).append(nn.Linear(7, 5))

    def double():
        return make().double()

    got = weights(MultiSite(double(), "1", "3"), (16, 16), 1, double)
    joined = [
        map(torch.cat, zip(*pair, strict=True))
        for pair in zip(batches(0, 16), batches(1, 16), strict=True)
    ]
    assert_same(got, plain([0], make=double, loop=lambda model, _: sgd_loop(model, joined)))


def thaw(name):
    return lambda model, data: sgd_loop(model.get_submodule(name).requires_grad_() and model, data)


def by_hand(model, data):
    sgd_loop(model, data)
    model.conv1.bias.data.add_(1e-9)


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (thaw("conv1"), "'conv1.weight' requires a gradient in training"),
        (thaw("fc1"), "'fc1.weight' requires a gradient in training"),
        (by_hand, "'conv1.bias' was changed in training"),
    ],
)
def test_training_what_the_server_froze_raises(loop, message):
    make = frozen("conv1", "fc1")
    with pytest.raises(SplitError, match=message):
        weights(SplitLearning(make(), "pool"), make=make, loop=loop)


@pytest.mark.parametrize("link", [{}, OVER_NETWORK])
def test_a_body_that_writes_to_a_frozen_weight_raises(link):
    class Drifting(nn.Linear):
        def forward(self, x):
            if x.sum() != 0:
                self.bias.data.mul_(0.9)
            return super().forward(x)

    def make():
        layers = [nn.Linear(192, 7), Drifting(7, 5).requires_grad_(False)]
        return nn.Sequential(nn.Flatten(), *layers).double()

    with pytest.raises(SplitError, match=r"'2\.bias' was changed in training"):
        weights(SplitLearning(make(), "1", **link), make=make)


def test_what_a_meta_model_cannot_be_given_raises():
    def make():
        net = make_net()
        net.table = torch.ones(3)
        return net

    with pytest.raises(SplitError, match="'table' is on the meta device: register it"):
        run_with(SplitLearning(make(), "pool"), make, on_meta(make))


def test_a_store_fetches_a_tensor_once_unless_it_is_damaged(tmp_path):
    tensor, fetches = torch.randn(5, 3).bfloat16(), []

    def get():
        return kept_in(tmp_path, digest_of(tensor), lambda: fetches.append(1) or tensor).clone()

    assert_same([get(), get()], [tensor] * 2)
    assert len(fetches) == 1
    (path,) = tmp_path.iterdir()
    for damaged in (path.read_bytes()[:-2] + b"xx", b"short"):
        path.write_bytes(damaged)
        assert_same(get(), tensor)
    assert len(fetches) == 3


@pytest.mark.parametrize("link", [{}, OVER_NETWORK])
def test_a_bfloat16_model_trains_as_unsplit(link):
    def make():
        layers = [nn.Linear(192, 7), nn.Tanh(), nn.Linear(7, 7).requires_grad_(False)]
        return nn.Sequential(nn.Flatten(), *layers, nn.Linear(7, 5)).bfloat16()

    def loop(model, data):
        sgd_loop(model, [(images.bfloat16(), labels) for images, labels in data])

    strategy = SplitLearning(make(), "1", fraction_evaluate=0, **link)
    got = weights(strategy, SIZES, make=make, loop=loop)
    expected = plain([0, 1, 0, 1], SIZES, make=make, loop=loop)
    assert_same({key: tensor.bfloat16() for key, tensor in got.items()}, expected)
