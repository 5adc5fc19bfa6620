"""A cut model against the same model uncut."""

import copy
import random
import threading

import models
import pytest
import torch
from torch import nn

from flwr_split import CutError, split
from flwr_split.nested import find
from flwr_split.nn import LeNet3D


def images():
    return torch.randn(4, 3, 8, 8, dtype=torch.float64)


def volumes():
    return torch.randn(2, 3, 4, 8, 8, dtype=torch.float64)


def tokens():
    return torch.randint(0, 11, (3, 9))


def rows():
    return torch.randn(3, 4, dtype=torch.float64)


def assert_same(model, inputs, cut, tail=None, **options):
    """Outputs, gradients and buffers agree, in train mode, in eval mode and in train again."""
    model = model.double()
    plain = copy.deepcopy(model)
    parts = split(model, cut, tail, **options)
    for step, args in enumerate(inputs):
        results = []
        for module, run in ((plain, plain), (model, parts)):
            module.train(step != 1).zero_grad()
            torch.manual_seed(step)
            random.seed(step)
            output = run(*args)
            tensors = find(output, torch.Tensor)
            sum((tensor**2).sum() for tensor in tensors).backward()
            gradients = [weight.grad for weight in module.parameters()]
            results.append((type(output), [tensors, gradients, module.state_dict()]))
        assert results[0][0] is results[1][0]
        torch.testing.assert_close(results[1][1], results[0][1])
    return parts


@pytest.mark.parametrize(
    ("make", "data", "cut", "tail"),
    [
        (models.Net, images, "conv1", None),
        (models.Net, images, "pool", None),
        (models.Net, images, "pool@2", None),
        (models.Net, images, "bn1", "fc2"),
        (models.Net, images, "conv1", "pool@2"),
        (lambda: models.Net(dropout=0.4), images, "pool", "fc2"),
        (models.ResNet, images, "stem", None),
        (models.ResNet, images, "blocks.0.bn", None),
        (models.ResNet, images, "blocks.0.conv2", "blocks.1.relu@2"),
        (models.ResNet, images, "blocks", None),
        (models.UNet, images, "enter", "leave"),
        (models.UNet, images, "enter", "up"),
        (models.UNet, images, "down", None),
        (models.Denoiser, images, "enter", "leave"),
        (lambda: LeNet3D((3, 4, 8, 8), 2, tensor=True), volumes, "tcl", "out"),
        (models.Text, tokens, "embed", None),
        (models.Text, tokens, "first", "out"),
        (models.Text, tokens, "lstm", None),
    ],
)
def test_parts_equal_the_whole(make, data, cut, tail):
    assert_same(make(), [(data(),) for _ in range(3)], cut, tail)


@pytest.mark.parametrize(
    "layer",
    [
        "Reversal",
        "Moody",
        "Counting",
        "Typed",
        "Noisy",
        "Lottery",
        "Frozen",
        "Remembering",
        "Binary",
        "DeviceBound",
        "OwnDice",
        "Forgiving",
        "Probing",
        "weight_normed",
    ],
)
def test_code_that_a_trace_would_freeze_still_runs(layer):
    assert_same(models.around(getattr(models, layer)()), [(rows(),) for _ in range(4)], "0")


def test_hooks_still_run():
    model = models.around(nn.Sequential(nn.Tanh()))
    model[2].register_forward_hook(lambda module, args, output: output * 5)
    assert_same(model, [(rows(),)], "0")


def test_optional_arguments_and_masks():
    batch = tokens()
    parts = assert_same(models.Text(), [(batch, batch > 2), (batch,), (batch, None)], "embed")
    assert parts.side_inputs == ["a mask of tokens"]


def test_an_example_lets_code_depend_on_shapes():
    with pytest.raises(CutError, match=r"value or size in Python.*example="):
        split(models.Unrolled(), "embed")
    inputs = [(torch.randn(n, length, 4).double(),) for n, length in ((3, 5), (1, 2), (4, 7))]
    assert_same(models.Unrolled(), inputs, "embed", example=inputs[0][0])


class Tokened(nn.Module):
    def __init__(self, token):
        super().__init__()
        self.embed, self.out, self.token = nn.Linear(4, 6), nn.Linear(6, 2), token
        self.cls = nn.Parameter(torch.randn(1, 1, 6))

    def forward(self, x):
        x = self.embed(x)
        return self.out(torch.cat([self.token(self.cls, x), x], 1).cumsum(1))


@pytest.mark.parametrize(
    "token",
    [
        lambda cls, x: cls.expand(x.size(0), -1, -1),
        lambda cls, x: cls + cls.new_ones(x.shape[0], 1, x.shape[2]),
        lambda cls, x: cls + torch.randn(x.size(0), 1, 6, dtype=x.dtype, device=x.device),
    ],
)
def test_sizes_that_are_listed_one_by_one_need_no_example(token):
    inputs = [(torch.randn(n, 5, 4).double(),) for n in (3, 1, 4)]
    assert_same(Tokened(token), inputs, "embed")


def test_a_cut_inside_a_torch_transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = nn.Sequential(nn.Linear(4, 8), encoder, nn.Linear(8, 2))
    inputs = [(torch.randn(2, length, 4).double(),) for length in (3, 4, 5)]
    assert_same(model, inputs, "1.layers.0", example=inputs[0])


def test_submodule_modes_are_followed():
    model = models.Net(dropout=0.5).double()
    parts = split(model, "pool")
    model.bn2.eval()
    parts(images())
    assert (model.bn1.num_batches_tracked, model.bn2.num_batches_tracked) == (1, 0)


def test_parts_share_out_the_original_keys():
    model = models.Net()
    parts = split(model, "pool", "fc2")
    assert list(parts.tail.state_dict()) == ["fc2.weight", "fc2.bias"]
    keys = [key for part in (parts.head, parts.body, parts.tail) for key in part.state_dict()]
    assert keys == list(model.state_dict())
    assert parts.body.conv2.weight is model.conv2.weight


def test_the_size_crosses_and_not_the_input():
    activation, size = split(models.Net().double(), "pool").head(images())
    assert (activation.shape, size) == ((4, 4, 4, 4), 4)


def test_outputs_can_be_viewed():
    output = split(models.UNet().double(), "down")(images())
    assert output.view(4, -1).shape == (4, 192)


class Leaky(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.first, self.mark, self.second = nn.Linear(4, 4), nn.Identity(), nn.LazyLinear(2)
        self.token, self.mix = nn.Parameter(torch.zeros(3, 4)), mix
        self(torch.zeros(3, 4))

    def forward(self, x):
        return self.second(self.mark(self.mix(x, self.first(x), self.token)))


def written_into(x, h, _):
    h[:, :2] = x[:, :2]
    return h


@pytest.mark.parametrize(
    "mix",
    [
        lambda x, h, w: x / 255,
        lambda x, h, w: torch.cat([x, h], 1),
        lambda x, h, w: torch.cat([w, x], 1),
        lambda x, h, w: x.type_as(w),
        lambda x, h, w: x + h,
        lambda x, h, w: (x - w) / (w + 1),
        written_into,
    ],
)
@pytest.mark.parametrize("example", [None, torch.zeros(3, 4)])
def test_the_raw_input_never_crosses(mix, example):
    with pytest.raises(CutError, match="values of the input 'x' would reach the server"):
        split(Leaky(mix), "mark", example=example)


@pytest.mark.parametrize("name", ["pos", "masked_image", "body_composition", "labels"])
def test_a_second_input_is_not_taken_for_a_mask(name):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, batch):
            return self.second(self.first(batch["x"]) + batch[name])

    with pytest.raises(CutError, match="values of the input 'batch' would reach the server"):
        split(Pair(), "first")


def test_a_lambda_that_closes_over_the_model_follows_its_mode():
    model, batch = models.Closure().double(), rows()
    parts = split(model, "first")
    model.eval()
    torch.testing.assert_close(parts(batch), model(batch))


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


class TwoViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.mark, self.b = nn.Linear(4, 4), nn.Identity(), nn.Linear(4, 4)

    def forward(self, x):
        h = self.a(x)
        self.mark(h[:, :2]).mul_(2)
        return self.b(h)


@pytest.mark.parametrize(
    ("make", "cut", "tail", "message"),
    [
        (models.Net, "conv", None, r"no submodule 'conv' \(did you mean 'conv.'.*work: conv1, bn1"),
        (models.Net, "fc2", None, r"no weights for the server\. Cuts that work: conv1,.* drop@2\."),
        (
            models.Net,
            "fc1",
            "conv2",
            r"starts before the head ends.*Tails that work.*: drop@2, fc2",
        ),
        (models.Denoiser, "down", None, r"input 'x'.*Tails that work with this cut: up, leave"),
        (lambda: models.Net, "conv1", None, "pass an instance"),
        (models.Net, 1, None, "pass text"),
        (tied, "0", None, r"'0.weight' is used by both.*Cuts that work: 2\."),
        (TwoViews, "mark", None, r"in-place operation.*Cuts that work: a\."),
        (models.Text, "first.qkv", None, r"'first' uses a tensor's value.*Cuts that work: embed"),
        (
            lambda: nn.Sequential(nn.Flatten(), nn.Linear(4, 4), nn.Linear(4, 4)),
            "0",
            None,
            "work: 1",
        ),
    ],
)
def test_a_refusal_gives_the_reason_and_the_cuts_that_work(make, cut, tail, message):
    with pytest.raises(CutError, match=message) as refusal:
        split(make(), cut, tail)
    assert "\n" not in str(refusal.value)


def test_weights_may_be_tied_within_the_client():
    assert_same(tied(), [(rows(),)], "0", "2")


def test_cutting_does_not_disturb_other_threads():
    model, batch = models.Net().double().eval(), images()
    expected, results = model(batch), []
    worker = threading.Thread(target=lambda: results.extend(model(batch) for _ in range(300)))
    worker.start()
    while worker.is_alive():
        split(model, "pool")
    torch.testing.assert_close(results, [expected] * 300)


def test_cutting_leaves_the_random_generators_alone():
    model = models.around(models.Lottery())
    torch.manual_seed(1)
    random.seed(1)
    before = torch.get_rng_state(), random.getstate()
    split(model, "0")
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
