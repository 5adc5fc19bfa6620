"""What training loops do with an attached model gives the unsplit result, or raises."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from flwr.clientapp.mod import (
    message_size_mod,
)
from harness import assert_same, make_net, plain, sgd_loop, weights
from models import Net, Text, Unrolled, Variational, around, weight_normed
from torch import nn, optim

from flwr_split import SplitError
from flwr_split.strategies import SplitFed, SplitLearning

SIZES = (33,)


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def loop_with(make_optimizer=None, before_step=None, before=None, loss=loss_of, **zero):
    def loop(model, data):
        if before:
            before(model)
        optimizer = (make_optimizer or (lambda m: optim.SGD(m.parameters(), 0.05, 0.9)))(model)
        for batch in data:
            optimizer.zero_grad(**zero)
            loss(model, batch).backward()
            if before_step:
                before_step(model)
            optimizer.step()

    return loop


def groups_by_shape(model):
    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    others = [weight for weight in model.parameters() if weight.ndim <= 1]
    return optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], eps=1e-3)


def one_cycle(model, data):
    optimizer = optim.SGD(model.named_parameters(), lr=0.1, momentum=0.9)
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=len(data))
    for batch in data:
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def accumulation(model, data):
    optimizer = optim.SGD(model.parameters(), lr=0.05)
    for step, batch in enumerate(data):
        loss_of(model, batch).backward()
        if step % 2:
            optimizer.step()
            model.zero_grad()


def never_zeroed(model, data):
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    for batch in data:
        loss_of(model, batch).backward()
        optimizer.step()


def scaled(model, data):
    optimizer, scaler = optim.SGD(model.parameters(), lr=0.05), torch.amp.GradScaler("cpu")
    for step, batch in enumerate(data):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch) * (float("inf") if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()


def two_optimizers(model, data):
    first = optim.SGD([*model.conv1.parameters(), *model.fc1.parameters()], lr=0.05)
    second = optim.RMSprop(model.conv2.parameters(), eps=1e-3)
    for batch in data:
        model.zero_grad()
        loss_of(model, batch).backward()
        first.step()
        second.step()


def twice_backward(model, batch):
    loss = loss_of(model, batch)
    loss.backward(retain_graph=True)
    return loss * 2


def adversarial(model, batch):
    images = batch[0].clone().requires_grad_()
    (direction,) = torch.autograd.grad(loss_of(model, (images, batch[1])), images)
    return loss_of(model, (images + direction, batch[1]))


def with_a_peek(model, batch):
    model.eval()(batch[0])
    return loss_of(model.train(), batch)


def freeze(*names):
    return lambda model: [model.get_submodule(name).requires_grad_(False) for name in names]


def clip(function, *args):
    return loop_with(before_step=lambda model: function(model.parameters(), *args))


WORKS = {
    "groups": loop_with(groups_by_shape),
    "adagrad": loop_with(lambda m: optim.Adagrad(m.parameters(), eps=1e-3)),
    "fused": loop_with(lambda m: optim.Adam(m.parameters(), eps=1e-3, fused=True)),
    "foreach": loop_with(lambda m: optim.SGD(m.parameters(), 0.1, foreach=True), set_to_none=False),
    "head only": loop_with(lambda m: optim.SGD(m.conv1.parameters(), 0.1)),
    "schedule": one_cycle,
    "accumulation": accumulation,
    "never zeroed": never_zeroed,
    "scaler": scaled,
    "two optimizers": two_optimizers,
    "norm clipping": clip(nn.utils.clip_grad_norm_, 0.1),
    "max clipping": clip(nn.utils.clip_grad_norm_, 0.01, float("inf")),
    "value clipping": clip(nn.utils.clip_grad_value_, 0.01),
    "frozen head": loop_with(before=freeze("conv1", "bn1")),
    "frozen body": loop_with(before=freeze("conv2", "bn2", "fc1", "norm")),
    "frozen statistics": loop_with(before=lambda model: model.bn2.eval()),
    "moved": loop_with(before=lambda model: model.to("cpu", torch.float64)),
    "two calls": loop_with(loss=lambda m, b: loss_of(m, b) + loss_of(m, (-b[0], b[1]))),
    "output changed": loop_with(loss=lambda m, b: F.cross_entropy(m(b[0]).mul_(2), b[1])),
    "retain graph": loop_with(loss=twice_backward),
    "input gradients": loop_with(loss=adversarial),
    "unused call": loop_with(loss=with_a_peek),
}


@pytest.mark.parametrize("name", WORKS)
@pytest.mark.parametrize("link", ["local", "network"])
def test_the_body_follows_the_loop(name, link):
    # Alternating by batch always uses the network link; with one client it changes nothing.
    options = {"version": 2, "interleave": "batch"} if link == "network" else {}
    strategy = SplitFed(make_net(), "pool", fraction_evaluate=0, **options)
    got = weights(strategy, SIZES, rounds=1, loop=WORKS[name])
    assert_same(got, plain([0], SIZES, loop=WORKS[name]))


def test_autocast_reaches_the_body():
    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            output = model(batch[0].float())
        assert output.dtype == torch.bfloat16
        return F.cross_entropy(output.float(), batch[1])

    strategy = SplitFed(Net(), "pool", version=2, interleave="batch", fraction_evaluate=0)
    got = weights(strategy, (8,), 1, Net, loop=loop_with(loss=loss))
    assert_same(got, plain([0], (8,), loop=loop_with(loss=loss), make=Net), atol=0.01)


@pytest.mark.parametrize(
    ("make", "options", "loss"),
    [
        (
            Text,
            {"cut": "embed", "tail": "out"},
            lambda model, x: model(x[:, 0, 0].abs().long() + 1, mask=x[:, 1, 0] > -2).logits,
        ),
        (
            Unrolled,
            {"cut": "embed", "example": torch.zeros(2, 3, 4).double()},
            lambda model, x: model(x[:, 0, : len(x), :4]),
        ),
    ],
)
def test_masks_keywords_and_shapes_cross_the_network(make, options, loss):
    def build():
        return make().double()

    loop = loop_with(loss=lambda model, batch: F.cross_entropy(loss(model, batch[0]), batch[1]))
    strategy = SplitFed(build(), version=2, interleave="batch", fraction_evaluate=0, **options)
    got = weights(strategy, SIZES, 1, build, loop=loop)
    assert_same(got, plain([0], SIZES, loop=loop, make=build))


def by_hand(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad


def closure(model, data):
    optimizer = optim.LBFGS(model.parameters())
    optimizer.step(lambda: loss_of(model, data[0]))


def saved_optimizer(model, data):
    optimizer = optim.Adam(model.parameters())
    loss_of(model, data[0]).backward()
    optimizer.step()
    optimizer.state_dict()


def second_order(model, batch):
    images = batch[0].clone().requires_grad_()
    loss = loss_of(model, (images, batch[1]))
    return torch.autograd.grad(loss, images, create_graph=True)[0].norm()


def backward_with_inputs(model, data):
    loss_of(model, data[0]).backward(inputs=list(model.parameters()))
    optim.SGD(model.parameters()).step()


def reset_state(model, data):
    optimizer = optim.Adam(model.parameters())
    for batch in data:
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.state.clear()


class Homemade(optim.SGD):
    pass


def assign(path, name, value):
    return loop_with(before=lambda model: setattr(model.get_submodule(path), name, value))


RAISES = {
    "'conv2.weight' is on the server": [
        loop_with(loss=lambda m, b: loss_of(m, b) + sum(w.norm() for w in m.parameters())),
        loop_with(before=copy.deepcopy),
        loop_with(before=lambda model: model.float()),
        loop_with(before=lambda model: model.conv2(torch.zeros(1, 4, 4, 4).double())),
        loop_with(before=lambda model: nn.init.normal_(model.conv2.weight)),
        loop_with(before=lambda model: model.conv2.weight.register_hook(print)),
        loop_with(before=lambda m: setattr(m.conv2.weight, "data", torch.zeros(6, 4, 3, 3))),
        loop_with(before_step=by_hand),
        loop_with(before_step=lambda m: m.conv2.weight.grad.add_(1)),
        loop_with(
            before_step=lambda m: setattr(m.conv2.weight, "grad", torch.ones(6, 4, 3, 3).double())
        ),
    ],
    "load_state_dict cannot reach": [loop_with(before=lambda m: m.load_state_dict(m.state_dict()))],
    "The body got no gradients": [backward_with_inputs],
    "a reset of optimizer.state": [reset_state],
    "closure": [closure],
    "would lack the body's state": [saved_optimizer],
    "Second derivatives": [loop_with(loss=second_order)],
    "cannot follow Homemade": [loop_with(lambda model: Homemade(model.parameters()))],
    "changed or hooked after attach": [
        assign("", "p", 0.5),
        assign("bn2", "momentum", 0.5),
        assign("", "fc2", nn.Linear(12, 5)),
        loop_with(before=lambda model: model.fc1.register_forward_hook(print)),
    ],
}


@pytest.mark.parametrize(
    ("message", "loop"), [(message, loop) for message, loops in RAISES.items() for loop in loops]
)
def test_what_cannot_be_followed_raises(message, loop):
    with pytest.raises(SplitError, match=rf"{message}.*\(test_loops.py, line \d+\)"):
        weights(SplitLearning(make_net(), "pool"), SIZES, loop=loop)


def variational():
    net = make_net()
    net.norm = Variational().double()
    return net


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (loop_with(loss=lambda m, b: loss_of(m, b) + m.norm.penalty), "'norm.penalty' is on the"),
        (loop_with(before=lambda m: m.norm.prior.add_(1)), "'norm.prior' was changed"),
        (loop_with(before=lambda m: m.norm.options.update(gain=2)), "'norm.options' was changed"),
    ],
)
def test_the_bodys_attributes_are_never_stale(loop, message):
    with pytest.raises(SplitError, match=message):
        weights(SplitLearning(variational(), "pool"), SIZES, make=variational, loop=loop)


def test_layers_that_keep_attributes_train_as_unsplit():
    def normed():
        return around(weight_normed()).double()

    on_rows = loop_with(loss=lambda model, b: loss_of(model, (b[0][:, 0, 0, :4], b[1])))
    for make, cut, loop in ((variational, "pool", sgd_loop), (normed, "0", on_rows)):
        got = weights(SplitLearning(make(), cut, fraction_evaluate=0), SIZES, 1, make, loop=loop)
        assert_same(got, plain([0], SIZES, loop=loop, make=make))


def test_an_optimizer_from_before_attach_is_refused():
    def make():
        net = make_net()
        net.optimizer = optim.SGD(net.parameters())
        return net

    with pytest.raises(SplitError, match="made before attach"):
        weights(SplitLearning(make(), "pool"), make=make, loop=loop_with(lambda m: m.optimizer))


def test_a_client_that_still_loads_the_state_dict_is_told_to_attach():
    def loads(msg, context, call_next):
        make_net().load_state_dict(msg.content["arrays"].to_torch_state_dict())

    with pytest.raises(SplitError, match="replace load_state_dict with"):
        weights(SplitLearning(make_net(), "pool"), mods=[loads])


def with_momentum():
    net = make_net()
    net.bn2.momentum = 0.5
    return net


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_momentum, "bn2.momentum is 0.1 here and 0.5 there"),
        (Net, "conv1.weight is .*float64 here and .*float32 there"),
    ],
)
def test_models_that_differ_are_refused(make, message):
    with pytest.raises(SplitError, match=message):
        weights(SplitLearning(make(), "pool"), SIZES)


def test_the_attached_model_shows_head_and_tail_and_is_given_back():
    seen = []

    def loop(model, data):
        seen.extend([model, {key.split(".")[0] for key in model.state_dict()}])
        sgd_loop(model, data)

    weights(SplitLearning(make_net(), "pool", "fc2"), SIZES, 1, loop=loop, mods=[message_size_mod])
    model, parts = seen
    assert type(model) is Net
    assert parts == {"conv1", "bn1", "fc2"}
    assert model(torch.zeros(2, 3, 8, 8).double()).shape == (2, 5)


SETTINGS = SimpleNamespace(temperature=1.0)


class Tempered(nn.Module):
    by_class = 1.0

    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(192, 7), nn.Linear(7, 5)

    def forward(self, x):
        scale = self.by_class * getattr(self, "by_default", 1.0) * SETTINGS.temperature
        return self.body(self.head(x.flatten(1))) / scale


@pytest.mark.parametrize(
    ("holder", "name"),
    [(None, "by_class"), (Tempered, "by_class"), (None, "by_default"), (SETTINGS, "temperature")],
)
def test_a_constant_from_outside_the_module_is_never_stale(holder, name, monkeypatch):
    def make():
        return Tempered().double()

    loop = loop_with(before=lambda model: monkeypatch.setattr(holder or model, name, 0.2, False))
    with pytest.raises(SplitError, match=f"'{name}' was changed"):
        weights(SplitLearning(make(), "head"), SIZES, make=make, loop=loop)


def test_a_compiled_model_trains_as_unsplit():
    def loop(model, data):
        sgd_loop(torch.compile(model, backend="eager"), data)

    got = weights(SplitLearning(make_net(), "pool"), (8,), 1, loop=loop)
    assert_same(got, plain([0], (8,)))
