"""Sites in step, and private heads, against plain PyTorch on the joined batches."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import (
    OVER_NETWORK,
    assert_same,
    average,
    batches,
    initial_state,
    loader_of,
    make_net,
    plain,
    run,
    sgd_loop,
    total_loss,
    weights,
)
from models import Text, Unrolled
from safetensors.torch import load_file
from torch import nn, optim

from flwr_split import ConfigError, SplitError, prepare
from flwr_split.strategies import FSLearning, MultiSite


def no_statistics_in_the_head():
    net = make_net()
    net.bn1 = nn.GroupNorm(2, 4).double()
    return net


def is_clients(key):
    return key.startswith(("conv1", "bn1", "fc2"))


def joined(per_site):
    """Join the sites' batches step by step, until the last site has run out."""
    steps = ([batch for batch in step if batch] for step in itertools.zip_longest(*per_site))
    return [tuple(map(torch.cat, zip(*step, strict=True))) for step in steps]


def clipped_adam(model, data):
    optimizer = optim.Adam(model.parameters(), 0.01, eps=1e-3)
    for images, labels in data:
        F.cross_entropy(model(images), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("tail", [None, "fc2"])
@pytest.mark.parametrize("loop", [sgd_loop, clipped_adam])
@pytest.mark.parametrize(
    ("sizes", "shares"), [((80, 10, 10), (16, 2, 2)), ((20, 20, 20), (7, 7, 6)), ((0, 1, 33), None)]
)
def test_shared_heads_equal_centralized_training_on_the_joined_batches(sizes, shares, loop, tail):
    seen, make = {}, no_statistics_in_the_head

    def paced(model, data):
        loader = prepare(model, loader_of(data, batch_size=20))
        epochs = seen[data[0][0].sum().item() if data else 0] = [*loader, *loader]
        loop(model, epochs)

    got = weights(MultiSite(make(), "pool", tail), sizes, 1, make, workers=1, loop=paced)
    expected = make()
    expected.load_state_dict(initial_state(make))
    steps = joined(seen.values())
    loop(expected, steps)
    assert_same(got, dict(expected.state_dict()))
    assert sum(len(labels) for _, labels in steps) == 2 * sum(sizes)
    if shares:  # All finish an epoch together, each with its share of the batch.
        assert len({len(epochs) for epochs in seen.values()}) == 1
        first = sorted((len(epochs[0][1]) for epochs in seen.values()), reverse=True)
        assert first == pytest.approx(shares, abs=1)


def test_a_loop_without_prepare_joins_whatever_batches_come():
    sizes, make = (20, 9, 33), no_statistics_in_the_head
    expected = make()
    expected.load_state_dict(initial_state(make))
    for _ in range(2):
        sgd_loop(expected, joined([batches(site, size) for site, size in enumerate(sizes)]))
    assert_same(weights(MultiSite(make(), "pool"), sizes, 2, make), dict(expected.state_dict()))


@pytest.mark.parametrize(
    ("kind", "options", "call"),
    [
        (Text, {"cut": "first"}, lambda model, x: model(x[:, 0, 0].abs().long() + 1).logits),
        (
            Unrolled,
            {"cut": "embed", "example": torch.zeros(2, 3, 4).double()},
            lambda model, x: model(x[:, 0, :3, :4]),
        ),
    ],
)
def test_masks_sizes_and_shapes_are_joined(kind, options, call):
    def make():
        return kind().double()

    def loop(model, data):
        optimizer = optim.SGD(model.parameters(), 0.1)
        for images, labels in data:
            optimizer.zero_grad()
            F.cross_entropy(call(model, images), labels).backward()
            optimizer.step()

    expected = make()
    expected.load_state_dict(initial_state(make))
    loop(expected, joined([batches(0, 12), batches(1, 11)]))
    got = weights(MultiSite(make(), fraction_evaluate=0, **options), (12, 11), 1, make, loop=loop)
    assert_same(got, dict(expected.state_dict()))


def joint_training(sizes, rounds, frozen=False):
    """One body, a head and tail for each site (or one frozen head), and one loss over them all."""
    nets = [make_net() for _ in sizes]
    for net in nets:
        net.load_state_dict(initial_state())
        for name in ("conv2", "bn2", "fc1", "norm", *["fc2"] * frozen):
            setattr(net, name, getattr(nets[0], name))
        if frozen:
            nn.Sequential(net.conv1, net.bn1).requires_grad_(False).eval()
    for _ in range(rounds):
        optimizer = optim.SGD(nn.ModuleList(nets).parameters(), 0.05, 0.9)
        for step in zip(*(batches(site, size) for site, size in enumerate(sizes)), strict=True):
            heads = [n.pool(n.bn1(n.conv1(x)).relu()) for n, (x, _) in zip(nets, step, strict=True)]
            body = nets[0]
            h = body.pool(body.bn2(body.conv2(torch.cat(heads))).relu()).flatten(1)
            parts = body.norm(body.fc1(h).relu()).split([len(head) for head in heads])
            logits = torch.cat([net.fc2(part) for net, part in zip(nets, parts, strict=True)])
            optimizer.zero_grad()
            F.cross_entropy(logits, torch.cat([labels for _, labels in step])).backward()
            optimizer.step()
    return [dict(net.state_dict()) for net in nets]


def test_private_heads_train_jointly_and_each_site_saves_its_model(tmp_path):
    sizes = (16, 11)
    strategy = MultiSite(make_net(), "pool", "fc2", heads="private", output_dir=tmp_path)
    result = run(strategy, sizes)
    for site, expected in enumerate(joint_training(sizes, rounds=2)):
        assert_same(load_file(strategy.site_models[site]), expected)
    assert not any(map(is_clients, result.arrays))
    assert result.evaluate_metrics_clientapp[2]["loss"] > 0


def test_a_frozen_head_stays_exactly_as_it_was():
    got = weights(MultiSite(make_net(), "pool", "fc2", heads="frozen"), (16, 11))
    assert_same(got, joint_training((16, 11), rounds=2, frozen=True)[0])
    for key in ("conv1.weight", "bn1.running_mean"):
        assert torch.equal(got[key], initial_state()[key])


def test_a_site_that_fails_between_forward_and_backward_does_not_stop_the_others():
    def loop(model, data):
        if len(data) == 1:
            model(data[0][0])
            raise OSError("gone")
        sgd_loop(model, data)

    strategy = MultiSite(make_net(), "pool")
    run(strategy, (20, 5, 33), rounds=1, loop=loop)
    assert [turn.weight for turn in strategy.latest["train"].turns] == [20, None, 33]


def test_sites_may_validate_on_different_numbers_of_batches():
    def loop(model, data):
        for _ in range(2):
            sgd_loop(model, data[:2])
            total_loss(model, data)

    def training_only(model, data):
        for _ in range(2):
            sgd_loop(model, data[:2])

    got, expected = (
        weights(MultiSite(make_net(), "pool"), (16, 33), loop=f) for f in (loop, training_only)
    )
    assert_same(got, expected)


def test_sites_whose_loops_differ_are_told():
    def loop(model, data):
        optimizer = optim.SGD(model.parameters(), lr=0.01 * len(data))
        for images, labels in data:
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()

    with pytest.raises(SplitError, match="out of step"):
        run(MultiSite(make_net(), "pool"), (20, 33), loop=loop)


@pytest.mark.parametrize("link", [{}, OVER_NETWORK], ids=["local", "network"])
@pytest.mark.parametrize("heads", ["private", "handed-on", "averaged"])
def test_fslearning_is_plain_loops_in_a_random_order(heads, link, tmp_path):
    sizes, orders = (20, 9, 33), []
    strategy = FSLearning(make_net(), "pool", "fc2", heads=heads, output_dir=tmp_path, **link)
    strategy.on_round = lambda *_: orders.append(
        [t.client.id for t in strategy.latest["train"].turns]
    )
    got = weights(strategy, sizes, rounds=3)
    state = initial_state()
    own = [{key: value for key, value in state.items() if is_clients(key)}] * 3
    for order in orders:
        for site in order:
            state = plain([site], sizes, state if heads == "handed-on" else state | own[site])
            own[site] = {key: state[key] for key in own[site]}
        if heads == "averaged":
            own = [average(own, sizes)] * 3
    if heads == "private":
        for site, path in strategy.site_models.items():
            assert_same(load_file(path), state | own[site])
        assert len(strategy.site_models) == 3
    else:
        assert_same(got, state | own[order[-1]])
    assert len({tuple(order) for order in orders}) > 1
    assert "labels" not in strategy.latest["train"].meter.up


@pytest.mark.parametrize("kind", [MultiSite, FSLearning])
def test_a_private_part_is_in_no_reply_and_is_sent_to_a_site_only_once(kind, tmp_path):
    replies, traffic = [], []
    strategy = kind(
        make_net(), "pool", "fc2", heads="private", output_dir=tmp_path, release_body=False
    )
    strategy.on_round = lambda *_: traffic.append(strategy.latest["train"].meter)

    def outermost(msg, context, call_next):
        reply = call_next(msg, context)
        replies.extend(key for record in reply.content.array_records.values() for key in record)
        return reply

    def careless(msg, context, call_next):
        reply = call_next(msg, context)
        if msg.metadata.message_type == "evaluate":
            reply.content["arrays"] = msg.content["arrays"]
        return reply

    run(strategy, (20, 9), outer_mods=[outermost], mods=[careless])
    assert not any(map(is_clients, replies))
    assert [(m.up["weights"], m.down["weights"] > 0) for m in traffic] == [(0, True), (0, False)]
    assert all(map(is_clients, load_file(strategy.site_models[0])))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MultiSite(make_net(), "pool", heads="averaged"), "use shared, private or frozen"),
        (lambda: FSLearning(make_net(), "pool"), "set tail"),
        (lambda: FSLearning(make_net(), "pool", "fc2"), "no whole model for evaluate_fn"),
    ],
)
def test_wrong_settings_are_named(make, message):
    with pytest.raises(ConfigError, match=message):
        run(make(), start={"evaluate_fn": print})


def test_a_folder_that_cannot_be_written_is_refused_before_training():
    with pytest.raises(ConfigError, match="set another output-dir"):
        run(FSLearning(make_net(), "pool", "fc2", output_dir="/dev/null/sites"), loop=pytest.fail)
