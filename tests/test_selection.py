"""Sample selection and the local loss, from a user's own loop."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import (
    OVER_NETWORK,
    assert_same,
    batches,
    initial_state,
    loader_of,
    make_net,
    run,
    sgd_loop,
    weights,
)
from torch import optim
from torch.utils.data import DataLoader, SubsetRandomSampler

from flwr_split import ConfigError, SplitError, prepare
from flwr_split.selection import Selection, entropy, least_confidence
from flwr_split.strategies import GSFL, FSLearning, LocalLoss, MultiSite, SplitFed, SplitLearning

SIZES = (40, 20)
CALLS = []


def selecting(model, data, **options):
    loader = prepare(model, loader_of(data, shuffle=bool(data)), **options)
    sgd_loop(model, loader)
    return len(loader.dataset)


def last_ones(probabilities, labels):
    CALLS.append(probabilities)
    return torch.arange(len(labels))


def test_the_scores_by_hand():
    chances = torch.tensor([[0.5, 0.5, 0], [0.8, 0.1, 0.1]])
    expected = [math.log(2), -0.8 * math.log(0.8) - 0.2 * math.log(0.1)]
    assert entropy(chances, None).tolist() == pytest.approx(expected)
    assert least_confidence(chances, None).tolist() == pytest.approx([0.5, 0.2])


def test_trimming_drops_the_most_uncertain_but_never_a_whole_class():
    scores, rule = torch.arange(100.0), Selection("entropy", 0.1, 0.05, "all")
    assert rule.top(scores, torch.zeros(100)).tolist() == list(range(94, 84, -1))
    rare = (scores >= 98).long()
    assert rule.top(scores, rare).tolist() == [98, *range(94, 85, -1)]


def test_balanced_takes_as_evenly_from_the_classes_as_they_allow():
    labels = torch.tensor([0] * 70 + [1] * 26 + [3] * 4)
    chosen = Selection("balanced", 0.5, 0, "all").balanced(labels)
    assert labels[chosen.unique()].bincount().tolist() == [23, 23, 0, 4]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SplitLearning, {"selection": "entropy", "selection_trim": 0.05}),
        (SplitFed, {"selection": "least-confidence", "selection_train_on": "selected"}),
        (SplitFed, {"selection": "random", "version": 2, "interleave": "batch"}),
        (GSFL, {"selection_budget": 0.5}),
        (MultiSite, {"selection": "entropy"}),
        (FSLearning, {"selection": "entropy", "tail": "fc2", "heads": "averaged"}),
        (LocalLoss, {"selection": "entropy"}),
    ],
)
def test_half_the_budget_is_half_the_activation_bytes(kind, options):
    strategy = kind(make_net(), "pool", **options)
    result = run(strategy, (*SIZES, 0), loop=selecting)
    assert strategy.latest["train"].meter.up["activations"] == sum(SIZES) * 64 * 8 / 2
    scores = options.get("selection") in ("entropy", "least-confidence")
    assert result.train_metrics_clientapp[2]["scored"] == sum(SIZES) * scores


@pytest.mark.parametrize("link", [{}, OVER_NETWORK], ids=["local", "network"])
@pytest.mark.parametrize("where", ["strategy", "loop"])
def test_training_on_the_chosen_is_a_plain_loop_on_them_and_scoring_leaves_no_trace(where, link):
    def loop(model, data):
        sgd_loop(model, prepare(model, loader_of(data), last_ones if where == "loop" else None))

    rule = last_ones if where == "strategy" else "random"
    got = weights(SplitLearning(make_net(), "pool", selection=rule, **link), (40,), 1, loop=loop)
    expected = make_net()
    expected.load_state_dict(initial_state())
    sgd_loop(expected, DataLoader(loader_of(batches(0, 40)).dataset[20:], 8))
    assert_same(got, dict(expected.state_dict()))


def test_the_classifier_lasts_and_learns_across_rounds():
    CALLS.clear()
    strategy = SplitLearning(make_net(), "pool", selection=last_ones, fraction_evaluate=0)
    run(strategy, (40,), rounds=12, loop=lambda model, data: prepare(model, loader_of(data)) and 0)
    labels = torch.cat([labels for _, labels in batches(0, 40)])
    losses = [F.nll_loss(chances.log(), labels).item() for chances in CALLS]
    assert CALLS[0].shape == (40, 5)
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 0.85 * losses[0]


def test_an_untrained_classifier_leaves_the_choice_to_chance():
    CALLS.clear()
    strategy = SplitLearning(make_net(), "pool", selection=last_ones, selection_train_on="selected")
    run(strategy, (40,), rounds=3, loop=selecting)
    assert len(CALLS) == 2


@pytest.mark.parametrize("link", [{}, OVER_NETWORK], ids=["local", "network"])
def test_with_a_local_loss_the_body_learns_from_the_heads_detached_activations(link):
    heads = []

    def loop(model, data):
        optimizer = optim.SGD(model.parameters(), 0.05, 0.9)
        for images, labels in prepare(model, loader_of(data)):
            heads.append({key: value.clone() for key, value in model.state_dict().items()})
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()

    strategy = LocalLoss(make_net(), "pool", **link)
    got = weights(strategy, (200,), 1, loop=loop)
    expected = make_net()
    expected.load_state_dict(initial_state())
    optimizer = optim.SGD(expected.parameters(), 0.05, 0.9)
    for head, (images, labels) in zip(heads, batches(0, 200), strict=True):
        expected.load_state_dict(head, strict=False)
        optimizer.zero_grad()
        F.cross_entropy(expected(images), labels).backward()
        optimizer.step()
    body = {key: value for key, value in expected.state_dict().items() if key not in heads[0]}
    assert_same({key: got[key] for key in body}, body)
    assert not torch.allclose(got["conv1.weight"], heads[0]["conv1.weight"])
    meter = strategy.latest["train"].meter
    assert (meter.down["gradients"], meter.up["labels"]) == (0, 200 * 8)


def test_prepare_changes_nothing_for_other_strategies():
    def loop(model, data):
        assert prepare(model, data) is data
        sgd_loop(model, data)

    assert_same(weights(GSFL(make_net(), "pool"), loop=loop), weights(GSFL(make_net(), "pool")))


def test_drop_last_leaves_at_least_one_batch():
    def loop(model, data):
        (batch,) = prepare(model, loader_of(data, batch_size=16, drop_last=True))
        return len(batch[1])

    strategy = SplitLearning(make_net(), "pool", selection="random")
    run(strategy, (24,), loop=loop)
    assert strategy.latest["train"].turns[0].weight == 12


def test_a_local_loss_follows_two_optimizers_and_nll_loss():
    def loop(model, data):
        named = list(model.named_parameters())
        optimizers = [optim.SGD(part, 0.05, 0.9) for part in (named[:6], named[6:])]
        for images, labels in prepare(model, loader_of(data)):
            model.zero_grad()
            F.nll_loss(model(images), labels).backward()
            for optimizer in optimizers:
                optimizer.step()

    expected = weights(LocalLoss(make_net(), "pool"), SIZES, loop=changing(lambda *batch: batch))
    assert_same(weights(LocalLoss(make_net(), "pool"), SIZES, loop=loop), expected)


def changing(change):
    return lambda model, data: sgd_loop(
        model, (change(*b) for b in prepare(model, loader_of(data)))
    )


def with_a_sampler(model, data):
    prepare(model, loader_of(data, sampler=SubsetRandomSampler([0, 1])))


@pytest.mark.parametrize(
    ("kind", "options", "loop", "message"),
    [
        (GSFL, {"selection": "entropy"}, sgd_loop, r"add loader = prepare\(model, loader\)"),
        (LocalLoss, {}, sgd_loop, r"add loader = prepare\(model, loader\)"),
        (LocalLoss, {}, changing(lambda x, y: (x.flip(0), y.flip(0))), "not those of the loader's"),
        (GSFL, {"selection": "entropy"}, changing(lambda x, y: (x / 255, y)), "inputs as they are"),
        (GSFL, {"selection": "random"}, with_a_sampler, "no sampler of its own"),
        (
            GSFL,
            {"selection": "entropy"},
            lambda m, d: selecting(m, d, scorer=lambda p, _: p),
            "one number for each",
        ),
        (
            GSFL,
            {"selection": "balanced"},
            lambda m, d: selecting(m, [(x, y * 0.5) for x, y in d]),
            "for classification",
        ),
    ],
)
def test_what_a_loop_lacks_is_named(kind, options, loop, message):
    with pytest.raises(SplitError, match=message):
        run(kind(make_net(), "pool", **options), SIZES, loop=loop)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"selection": "entrophy"}, "did you mean 'entropy'"),
        ({"selection": lambda chances, labels: labels}, r"prepare\(model, loader, scorer="),
        ({"selection_budget": 50}, "no share"),
        ({"selection": "random", "selection_trim": 0.05}, "no scores to trim"),
        ({"tail": "fc2"}, "give a cut and no tail"),
    ],
)
def test_wrong_settings_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        LocalLoss(make_net(), "pool", **options)
