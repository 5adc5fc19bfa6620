"""Each method against plain PyTorch, stock Flower, and the methods that it generalises."""

import functools
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import strategy as flower
from harness import (
    OVER_NETWORK,
    SIZES,
    assert_same,
    average,
    batches,
    initial_state,
    make_net,
    plain,
    run,
    sgd_loop,
    total_loss,
    weights,
)

from flwr_split import ConfigError, SplitError
from flwr_split.strategies import GSFL, Lane, SplitFed, SplitLearning, SplitStrategy

both_links = pytest.mark.parametrize("link", [{}, OVER_NETWORK], ids=["local", "network"])
both_shapes = pytest.mark.parametrize("tail", [None, "fc2"])


def as_loaded(state):
    """Stock FedAvg leaves BatchNorm's counter a float, which loading truncates."""
    model = make_net()
    model.load_state_dict(state)
    return dict(model.state_dict())


@both_links
@both_shapes
@pytest.mark.parametrize("sizes", [(33,), SIZES])
def test_split_learning_is_a_plain_loop(sizes, tail, link):
    strategy = SplitLearning(make_net(), "pool", tail, **link)
    assert_same(weights(strategy, sizes), plain([*range(len(sizes))] * 2, sizes))


@both_links
@both_shapes
def test_splitfed_v1_is_stock_fedavg(tail, link):
    ours = run(SplitFed(make_net(), "pool", tail, version=1, **link))
    stock = run(flower.FedAvg(), split=False)
    expected = as_loaded(stock.arrays.to_torch_state_dict())
    assert_same(dict(ours.arrays.to_torch_state_dict()), expected)
    for metrics, name in (("train", "size"), ("evaluate", "loss")):
        got, want = (getattr(r, f"{metrics}_metrics_clientapp")[2][name] for r in (ours, stock))
        assert got == pytest.approx(want, rel=1e-9)


@both_links
@both_shapes
@pytest.mark.parametrize("groups", [2, [[3, 0, 1], [2]]])
def test_gsfl_averages_groups_of_plain_loops(groups, tail, link):
    members = [[0, 2], [1, 3]] if groups == 2 else groups
    state = initial_state()
    for _ in range(2):
        counts = [sum(SIZES[i] for i in group) for group in members]
        state = average([plain(group, state=state) for group in members], counts)
    assert_same(weights(GSFL(make_net(), "pool", tail, groups=groups, **link)), state)


def test_gsfl_spans_split_learning_and_splitfed_v1():
    make = functools.partial(make_net, dropout=0.3)
    for groups, other in ((1, SplitLearning), (len(SIZES), SplitFed)):
        gsfl = weights(GSFL(make(), "pool", groups=groups), make=make)
        assert_same(gsfl, weights(other(make(), "pool"), make=make))


def order_of(strategy):
    return [turn.client.partition for turn in strategy.latest["train"].turns]


def is_head(key):
    return key.startswith(("conv1", "bn1"))


@both_links
def test_splitfed_v2_by_turn(link):
    strategy = SplitFed(make_net(), "pool", version=2, seed=1, **link)
    got = weights(strategy, rounds=1)
    start = state = initial_state()
    heads = []
    for partition in order_of(strategy):
        state = plain([partition], state=state | {k: v for k, v in start.items() if is_head(k)})
        heads.append({key: value for key, value in state.items() if is_head(key)})
    assert order_of(strategy) != sorted(order_of(strategy))
    assert_same(got, state | average(heads, [SIZES[i] for i in order_of(strategy)]))


def test_splitfed_v2_by_batch():
    strategy = SplitFed(make_net(), "pool", version=2, interleave="batch")
    got = weights(strategy, rounds=1, workers=1)
    nets, steps = [make_net() for _ in SIZES], []
    for place, (net, partition) in enumerate(zip(nets, order_of(strategy), strict=True)):
        net.load_state_dict(initial_state())
        for name in ("conv2", "bn2", "fc1", "norm", "fc2"):
            setattr(net, name, getattr(nets[0], name))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
        data = batches(partition, SIZES[partition])
        steps += [((step, place), net, optimizer, batch) for step, batch in enumerate(data)]
    for _, net, optimizer, (images, labels) in sorted(steps, key=lambda step: step[0]):
        optimizer.zero_grad()
        F.cross_entropy(net(images), labels).backward()
        optimizer.step()
    counts = [SIZES[i] for i in order_of(strategy)]
    assert_same(got, average([net.state_dict() for net in nets], counts))


@pytest.mark.parametrize(
    "make_aggregator",
    [
        functools.partial(flower.FedAvgM, server_momentum=0.5),
        functools.partial(flower.FedAdam, eta=0.01),
        functools.partial(flower.FedYogi, eta=0.01),
        functools.partial(flower.FedAdagrad, eta=0.01),
        flower.FedMedian,
        functools.partial(flower.FedTrimmedAvg, beta=0.25),
    ],
)
def test_flowers_strategies_aggregate_as_they_do_unsplit(make_aggregator):
    ours = weights(SplitFed(make_net(), "pool", "fc2", aggregator=make_aggregator()))
    stock = weights(make_aggregator(), split=False)
    assert [value.dtype for value in ours.values()] == [v.dtype for v in initial_state().values()]
    for key in (key for key in ours if "num_batches" not in key):
        assert_same(ours[key], stock[key])


def test_the_body_can_have_an_optimizer_of_its_own():
    def two_optimizers(model, data):
        named = list(model.named_parameters())
        head = torch.optim.SGD([w for k, w in named if is_head(k)], lr=0.05, momentum=0.9)
        body = torch.optim.Adam([w for k, w in named if not is_head(k)], lr=0.01)
        for images, labels in data:
            model.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            head.step()
            body.step()

    strategy = SplitLearning(
        make_net(), "pool", optimizer=functools.partial(torch.optim.Adam, lr=0.01)
    )
    got = weights(strategy, (33,), rounds=1)
    assert_same(got, plain([0], (33,), loop=two_optimizers), atol=1e-7)


def shuffling_loop(model, data):
    random.shuffle(data)
    sgd_loop(model, [(x * np.random.rand() + torch.randn_like(x), y) for x, y in data])


def test_one_seed_gives_the_same_weights_with_any_workers_and_link():
    make = functools.partial(make_net, dropout=0.3)

    def train(workers, seed=5, **link):
        strategy = GSFL(make(), "pool", "fc2", groups=3, seed=seed, fraction_train=0.8, **link)
        return weights(strategy, (20, 9, 33, 14, 25), 2, make, workers, loop=shuffling_loop)

    first = train(workers=1)
    torch.testing.assert_close(train(workers=3), first, rtol=0, atol=0)
    assert_same(train(workers=3, **OVER_NETWORK), first)
    assert not torch.allclose(train(workers=1, seed=6)["fc1.weight"], first["fc1.weight"])


def test_a_simulation_leaves_the_callers_generators_alone():
    strategy = GSFL(make_net(0.3), "pool", groups=2, **OVER_NETWORK)
    before = torch.get_rng_state()
    run(strategy, make=functools.partial(make_net, 0.3), loop=shuffling_loop)
    assert torch.equal(torch.get_rng_state(), before)


MEETING = threading.Barrier(2, timeout=20)


class Meeting(torch.nn.Identity):
    __module__ = "torch.nn.test"  # Poses as a layer that draws nothing.

    def forward(self, x):
        MEETING.wait()
        return x


@both_links
def test_lanes_run_in_parallel(link):
    def make():
        net = make_net()
        net.norm = Meeting()  # No body gets past it alone.
        return net

    strategy = GSFL(make(), "pool", groups=2, fraction_evaluate=0, **link)
    run(strategy, (8, 8, 8, 8), make=make, workers=2)
    assert [turn.weight for turn in strategy.latest["train"].turns] == [8, 8, 8, 8]


@both_links
def test_clients_with_0_1_or_33_samples(link):
    sizes = (0, 1, 33, 0)
    result = run(GSFL(make_net(), "pool", groups=[[0], [1, 3], [2]], **link), sizes, rounds=1)
    expected = average([plain([1], sizes), plain([2], sizes)], [1, 33])
    assert_same(dict(result.arrays.to_torch_state_dict()), expected)
    model = make_net()
    model.load_state_dict(expected)
    loss = total_loss(model, batches(1, 1) + batches(2, 33)) / 34
    assert result.evaluate_metrics_clientapp[1]["loss"] == pytest.approx(loss)


def test_by_batch_with_0_1_or_33_samples():
    strategy = SplitFed(make_net(), "pool", version=2, interleave="batch")
    run(strategy, (0, 1, 33))
    assert sorted(turn.weight for turn in strategy.latest["train"].turns) == [0, 1, 33]


@both_links
def test_a_failed_turn_leaves_no_trace(link, caplog):
    def loop(model, data):
        sgd_loop(model, data)
        if len(data[-1][1]) == 4:
            raise OSError("the disk is gone")

    got = weights(SplitLearning(make_net(), "pool", **link), rounds=1, loop=loop)
    assert_same(got, plain([1, 2, 3]))
    assert "client 0 did not train. OSError: the disk is gone" in caplog.text


def test_a_round_without_any_result_fails():
    with pytest.raises(SplitError, match="No client has any samples"):
        run(SplitFed(make_net(), "pool"), (0, 0))


def test_evaluate_fn_gets_the_whole_model():
    seen = {}

    def evaluate(server_round, arrays):
        seen[server_round] = dict(arrays.to_torch_state_dict())
        return MetricRecord({"round": server_round})

    result = run(SplitLearning(make_net(), "pool"), start={"evaluate_fn": evaluate})
    assert list(seen[1]) == list(initial_state())
    assert_same(seen[1], plain(range(4)))
    assert result.evaluate_metrics_serverapp[2]["round"] == 2


def test_a_new_method_is_one_subclass():
    class Backwards(SplitStrategy):
        def lanes(self, server_round, clients):
            return [Lane(clients[::-1])]

    assert_same(weights(Backwards(make_net(), "pool"), rounds=1), plain([3, 2, 1, 0]))


@both_links
def test_the_meter_agrees_with_a_count_by_hand(link):
    strategy = GSFL(make_net(), "pool", groups=2, **link)
    result = run(strategy, rounds=1)
    meter = strategy.latest["train"].meter
    samples, steps = sum(SIZES), 3 + 2 + 5 + 2
    smashed, logits = samples * 4 * 4 * 4 * 8, samples * 5 * 8
    head = 4 * (4 * 3 * 3 * 3 + 4 + 4 * 4 + 1) * 8  # Four clients; conv1, then bn1 and its counter.
    control = meter.up.pop("control"), meter.down.pop("control")
    assert +meter.up == {"activations": smashed, "gradients": logits, "weights": head}
    assert +meter.down == {"activations": logits, "gradients": smashed, "weights": head}
    assert all(100 * steps < count < 500 * steps for count in control)
    metrics = result.train_metrics_clientapp[1]
    assert metrics["bytes_up"] == smashed + logits + head + control[0]
    assert metrics["bytes_down"] == smashed + logits + head + control[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 0}, "groups=0 is not a grouping"),
        ({"groups": [[0, 1], [1]]}, "name each client once"),
        ({"groups": 5}, "groups=5 is more than the 4 clients"),
        ({"groups": [[0, 1], [2]]}, "Client 3 is in no group"),
        ({"aggregator": flower.FedProx(proximal_mu=0.1)}, "FedProx cannot be the aggregator"),
        ({"aggregator": flower.FedAdam}, r"pass FedAdam\(\)"),
        ({"codec": "zip"}, "no codec 'zip'"),
        ({"min_available_nodes": 9}, "waits for 9 nodes, but the simulation has 4"),
        ({"link_address": "0.0.0.0:9400"}, "public address"),
        ({"link_address": "9400"}, "write host:port"),
    ],
)
def test_wrong_settings_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        run(GSFL(make_net(), "pool", **options))


def test_a_lane_with_a_misspelt_order_is_refused():
    class InStep(SplitStrategy):
        def lanes(self, server_round, clients):
            return [Lane(clients, order="steps")]

    with pytest.raises(ConfigError, match="no order 'steps'"):
        run(InStep(make_net(), "pool"))


def test_wrong_initial_arrays_are_named():
    with pytest.raises(ConfigError, match="disagree on the key"):
        GSFL(make_net(), "pool").start(None, ArrayRecord([np.zeros(1)]))


def test_a_wrapper_cannot_send_the_body_out():
    wrapper = flower.DifferentialPrivacyServerSideFixedClipping(GSFL(make_net(), "pool"), 1, 1, 4)
    with pytest.raises(ConfigError, match="cannot be wrapped"):
        run(wrapper)


def test_a_client_app_without_the_mod_is_named():
    with pytest.raises(SplitError, match=r"needs mods=\[split_mod\]"):
        run(GSFL(make_net(), "pool"), split=False)


def test_the_same_client_app_serves_stock_fedavg():
    assert_same(weights(flower.FedAvg()), weights(flower.FedAvg(), split=False))
