"""Codecs: their errors, their sizes, and what bypasses them."""

import pytest
import torch
import zstandard
from families import FAMILIES, loop_of
from harness import OVER_NETWORK, assert_same, make_net, plain, run, weights
from torch import nn

from flwr_split import Codec, ConfigError, LinkError
from flwr_split.link import Frame, Packer, decode, encode
from flwr_split.link.frames import Packed
from flwr_split.strategies import MultiSite, SplitLearning

LOSSY = ["fp16", "bf16", "int8", "int5", "int2", "topk:0.2", "compact"]
SHAPES = [(8, 6, 9, 7), (3, 4, 5, 5, 5), (5, 11, 33), (37, 65), (1001,)]


def crossed(name, kind, tensor, packer=None):
    """Return a tensor after the trip, and the bytes that it took."""
    packer = packer or Packer(name, has_tail=True)
    data = encode(packer.request({"call": 0, kind: [tensor]})).to_bytes()
    return packer.unpack(decode(Frame.from_bytes(data)))[kind][0], len(data)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [1e-12, 1, 1e3])
@pytest.mark.parametrize(
    ("name", "activations", "gradients"),
    [
        ("fp16", 3e-4, 3e-4),
        ("bf16", 2e-3, 2e-3),
        ("int8", 0.01, 0.015),
        ("int4", 0.15, 0.25),
        ("int2", 0.7, 1.6),
        ("topk:0.5", 0.3, 0.3),
        ("compact", 0.25, 1.0),
    ],
)
def test_the_relative_error_is_bounded(name, activations, gradients, size, shape):
    tensor = normal(*shape) * size
    for kind, bound in (("activations", activations), ("gradients", gradients)):
        arrived, _ = crossed(name, kind, tensor)
        assert 0 < (arrived - tensor).double().norm() / tensor.double().norm() < bound


@pytest.mark.parametrize(
    ("name", "bits"), [("fp16", 16), ("bf16", 16), ("int8", 8), ("int3", 3), ("topk", 2.1)]
)
def test_sizes(name, bits):
    tensor = normal(32, 16, 16, 16)
    for kind in ("activations", "gradients"):
        assert 8 * crossed(name, kind, tensor)[1] / tensor.numel() == pytest.approx(bits, abs=0.1)


def test_compact_comes_close_to_the_entropy_and_keeps_zeros_and_outliers():
    tensor = normal(32, 16, 16, 16).relu()
    tensor[0, 0, 0, 0] = 40
    arrived, size = crossed("compact", "activations", tensor)
    levels = arrived / arrived.where(arrived > 0, torch.inf).amin((0, 2, 3), True)
    shares = levels.round().unique(return_counts=True)[1] / tensor.numel()
    assert 8 * size / tensor.numel() < -1.1 * (shares * shares.log2()).sum()
    assert not arrived[tensor == 0].any()
    assert arrived[0, 0, 0, 0] == pytest.approx(40, abs=0.5)


@pytest.mark.parametrize("name", ["int2", "compact"])
def test_gradients_are_rounded_without_bias(name):
    tensor, packer = normal(4, 4, 8, 8), Packer(name, has_tail=True)
    errors = torch.stack(
        [crossed(name, "gradients", tensor, packer)[0] - tensor for _ in range(400)]
    )
    assert errors.mean(0).norm() < 1.2 * errors[0].norm() / 400**0.5


@pytest.mark.parametrize("name", LOSSY)
def test_dtype_and_layout_stay(name):
    tensor = normal(8, 6, 9, 7).double().to(memory_format=torch.channels_last)
    for kind in ("activations", "gradients"):
        arrived, _ = crossed(name, kind, tensor)
        assert (arrived.dtype, arrived.stride()) == (tensor.dtype, tensor.stride())
    assert not crossed(name, "gradients", torch.zeros(30, 30))[0].any()


@pytest.mark.parametrize("name", LOSSY)
@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(900).view(30, 30),
        normal(30, 30) > 0,
        (normal(30, 30) > 0) / 0.9,
        normal(30, 30) + torch.full((30, 30), -1e9).triu(1),
        (normal(30, 30) + torch.full((30, 30), -1e4).triu(1)).bfloat16(),
        normal(30, 30).abs() * 1e20,
        normal(30, 30).log(),
        normal(30, 30) / 0,
        normal(7),
        torch.empty(0, 3),
    ],
)
def test_integers_masks_overflows_and_small_tensors_bypass_it(name, tensor):
    assert_same(crossed(name, "activations", tensor)[0], tensor, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", LOSSY)
def test_predictions_with_a_large_offset_cross_exactly(name):
    packer, outputs = Packer(name), 101_325 + 50 * normal(128, 1)
    reply = packer.answer(lambda _: {"activations": [outputs]}, {"call": 0})
    assert torch.equal(packer.unpack(reply)["activations"][0], outputs)


def test_a_frame_cannot_ask_for_more_memory_than_a_frame_may_have():
    half = Packed(torch.float16, [2**28], [0], True, [])
    with pytest.raises(LinkError, match="unpack to more than the limit"):
        Packer("compact").unpack({"activations": [half], "gradients": [half]})
    with pytest.raises(LinkError, match="packs a tensor that it should not"):
        Packer("none/compact").unpack({"activations": [half]})


def zeros_in_zstd(count):
    return torch.frombuffer(bytearray(zstandard.compress(bytes(count))), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "parts", "why"),
    [
        ("compact", [zeros_in_zstd(2**24), zeros_in_zstd(32), torch.ones(1)], "do not fit"),
        ("topk", [zeros_in_zstd(1), torch.ones(0)], "do not fit"),
        ("int4", [torch.zeros(4, 1, dtype=torch.uint8), torch.ones(1)], "do not fit"),
        ("compact", [zeros_in_zstd(32), zeros_in_zstd(32), torch.ones(999, 1)], "broadcast"),
        ("fp16", [], "IndexError"),
    ],
)
def test_parts_that_do_not_fit_their_shape_are_refused(name, parts, why):
    with pytest.raises(LinkError, match=f"malformed.*{why}"):
        Packer(name).unpack({"activations": [Packed(torch.float32, [64], [0], True, parts)]})


class Spy(Codec):
    seen = set()  # noqa: RUF012

    def encode(self, values, noise):
        self.seen.add((tuple(values.shape), noise is not None))
        return [values.half()]

    def decode(self, parts, shape):
        return parts[0]


def test_your_own_codec_gets_activations_and_gradients_but_no_positions_or_masks():
    class Positioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body = nn.Linear(192, 16), nn.Linear(16, 20)

        def forward(self, x):
            positions = torch.arange(x.size(0) * 20).view(-1, 20).sin()
            return self.body(self.head(x.flatten(1))) + positions

    def make():
        return Positioned().double()

    Spy.seen.clear()
    weights(SplitLearning(make(), "head", codec=f"{__name__}:Spy"), (8,), make=make)
    assert Spy.seen == {((8, 16), False), ((8, 16), True)}
    Spy.seen.clear()
    family = FAMILIES["llama"]
    strategy = SplitLearning(
        family.make(), *family.cuts[1], codec=f"{__name__}:Spy", fraction_evaluate=0
    )
    weights(strategy, (1,), 1, family.make, loop=loop_of(family))
    assert {shape[-1] for shape, _ in Spy.seen} == {16}  # The rotary tables have 8.


@pytest.mark.parametrize("name", ["int8", "compact", "bf16/int4"])
def test_both_links_give_the_same_weights_and_bytes(name):
    local, network = (
        SplitLearning(make_net(), "pool", codec=name, **link) for link in ({}, OVER_NETWORK)
    )
    assert_same(weights(local), weights(network))
    for direction in ("up", "down"):
        counts = (getattr(s.latest["train"].meter, direction) for s in (local, network))
        assert len({count["activations"] + count["gradients"] for count in counts}) == 1


@pytest.mark.parametrize("kind", [SplitLearning, MultiSite])
def test_int8_trains_almost_as_float_does_with_an_eighth_of_float64s_bytes(kind):
    exact, lossy = (kind(make_net(), "pool", codec=name) for name in ("none", "int8"))
    results = [run(strategy, (16,), 1) for strategy in (exact, lossy)]
    assert_same(dict(results[1].arrays.to_torch_state_dict()), plain([0], (16,)), atol=0.01)
    losses = [result.evaluate_metrics_clientapp[1]["loss"] for result in results]
    assert losses[1] == pytest.approx(losses[0], rel=0.01)
    sent = [strategy.latest["train"].meter.up["activations"] for strategy in (exact, lossy)]
    assert sent[1] == sent[0] / 8 + 2 * 2 * 4 * 4  # Two scales for each channel, in two steps.


@pytest.mark.parametrize("name", ["int9", "topk:2", "zip", "int8/", "no.such:Codec", "os:getpid"])
def test_a_wrong_name_is_refused(name):
    with pytest.raises(ConfigError, match="There is no codec"):
        SplitLearning(make_net(), "pool", codec=name)
