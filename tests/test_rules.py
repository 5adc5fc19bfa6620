"""A real site keeps its own rules, logs what leaves it, and keeps its errors' text."""

import json
from pathlib import Path

import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from harness import loader_of, make_net, run, sgd_loop
from test_dp_sgd import Loop, net
from torch import nn

from flwr_split import SplitError, prepare, simulate, train_pipelined
from flwr_split.app import client_app, server_app
from flwr_split.privacy import DPSGD, LocalDP
from flwr_split.strategies import LocalLoss, SplitFed

ONE = {"min_available_nodes": 1, "min_train_nodes": 1, "fraction_evaluate": 0}


def log(site=0):
    return [json.loads(line) for line in Path(f"store-{site}/sent.jsonl").read_text().splitlines()]


def sent(kind):
    return sum(entry.get("bytes", {}).get(kind, 0) for entry in log())


def train(rules, cut="pool", tail=None, kind=SplitFed, make=net, loop=sgd_loop, **options):
    strategy = kind(make(), cut, tail, **ONE | options)
    return run(strategy, (20,), 1, make, loop=loop, sites=[rules])


@pytest.mark.parametrize(
    ("rules", "broken", "kept"),
    [
        ({"allow-labels": False}, {}, {"tail": "fc2"}),
        ({"allow-labels": False}, {"kind": LocalLoss}, {"cut": None}),
        ({"max-epsilon": 3}, {}, {"dp": DPSGD(3), "loop": Loop()}),
        ({"max-epsilon": 3}, {"dp": DPSGD(3.1)}, None),
        ({"max-epsilon": 3}, {"dp": DPSGD(1, delta=0.1)}, None),
        ({"require-local-dp": True}, {"dp": DPSGD(1)}, None),
        ({"require-encryption": "body"}, {"encrypt": "heads"}, None),
        ({"shallowest-cut": "conv2"}, {}, {"cut": "conv2"}),
        ({"shallowest-cut": "absent"}, {}, None),
    ],
)
def test_a_run_that_breaks_a_rule_gets_nothing(rules, broken, kept):
    with pytest.raises(SplitError, match="The site refuses this run, by its rule"):
        train(rules, **broken)
    assert sent("activations") == sent("weights") == sent("labels") == 0
    if kept:
        assert train(rules, **kept).train_metrics_clientapp[1]["bytes_up"] > 0


def test_randomized_labels_may_leave():
    def loop(model, data):
        train_pipelined(model, prepare(model, loader_of(data)), torch.optim.SGD(model.parameters()))

    train({"allow-labels": False, "require-local-dp": True}, dp=LocalDP(1), loop=loop)
    assert sent("labels") == 20 * 8


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"max_epsilon": 1}, "write 'max-epsilon'"),
        ({"max-epsilon": "low"}, "is not valid"),
        ({"dp-epsilon": 1}, "is no rule"),
    ],
)
def test_a_rule_that_is_miswritten_stops_the_site(rules, message):
    with pytest.raises(SplitError, match=message):
        train(rules)


def test_another_strategy_cannot_get_round_the_rules(caplog):
    result = run(FedAvg(**ONE), (20,), 1, sites=[{"max-epsilon": 1}])
    assert not result.arrays
    assert "only a flwr-split strategy" in caplog.text


def head_of(*layers, width):
    return lambda: nn.Sequential(nn.Sequential(*layers, nn.Flatten()), nn.Linear(width, 5)).double()


@pytest.mark.parametrize(
    ("make", "is_invertible"),
    [
        (head_of(nn.Flatten(), nn.Linear(192, 192), nn.LeakyReLU(inplace=True), width=192), True),
        (head_of(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), width=288), True),
        (head_of(nn.Flatten(), nn.Linear(192, 400), nn.Linear(400, 200), width=200), True),
        (head_of(nn.Flatten(), nn.Linear(192, 191), nn.Linear(191, 400), width=400), False),
        (head_of(nn.Conv2d(3, 8, 3), nn.ReLU(inplace=True), width=288), False),
        (head_of(nn.Conv2d(3, 32, 3), nn.MaxPool2d(2), width=288), False),
    ],
)
def test_by_default_a_head_that_can_be_inverted_exactly_is_refused(make, is_invertible):
    if is_invertible:
        with pytest.raises(SplitError, match="allow-invertible-head=false"):
            train({}, "0", make=make)
        assert sent("activations") == 0
    train({"allow-invertible-head": is_invertible}, "0", make=make)
    assert sent("activations") > 0


def test_the_log_has_the_terms_and_all_that_left():
    strategy = SplitFed(make_net(), "pool", "fc2", **ONE)
    run(strategy, (20,), 2, sites=[{}])
    assert [entry["event"] for entry in log()] == ["terms", "begin", "end", "begin", "end"]
    assert log()[0]["sends"] == strategy.statement()
    assert "its head and tail" in " ".join(strategy.statement())
    last, meter = log()[-1], strategy.latest["train"].meter
    assert (last["round"], last["records"]) == (2, {"metrics": {"num-examples": 20, "size": 20}})
    for kind in ("activations", "gradients"):
        assert last["bytes"][kind] == meter.up[kind] > 0
    assert last["bytes"]["weights"] + last["bytes"]["control"] >= meter.up["weights"] > 0


def leaking(error):
    def loop(model, data):
        raise error("Jane Doe has a tumour")

    return loop


@pytest.mark.parametrize("error", [KeyError, SplitError])
def test_the_server_hears_only_the_kind_of_an_error(error, caplog):
    with pytest.raises(SplitError, match=f"failed with {error.__name__}") as caught:
        train({}, loop=leaking(error))
    assert "Jane" not in str(caught.value)
    assert "Jane" in caplog.text
    assert log()[-1]["error"] == error.__name__


def test_the_text_of_an_error_stays_under_other_strategies_too():
    class Listening(FedAvg):
        def aggregate_train(self, server_round, replies):
            heard.extend(reply.error.reason for reply in replies)
            return None, None

    heard = []
    run(Listening(**ONE), (20,), 1, loop=leaking(KeyError), sites=[{}])
    assert log()[0]["error"] == "KeyError"
    assert "KeyError" in heard[0]
    assert "Jane" not in heard[0]


def test_the_built_in_app_describes_no_data_for_a_run_that_the_site_refuses(capsys):
    def start(**settings):
        site = {"dataset": "digits", "state-dir": "store-0", "max-epsilon": 5}
        config = {"min-nodes": 1, "num-server-rounds": 1, **settings}
        simulate(server_app.app, client_app.app, 1, config, node_configs=[site])

    with pytest.raises(SplitError, match=r"by its rule max-epsilon=5"):
        start()
    refusal, reply = log()
    assert "max-epsilon=5" in refusal["reason"]
    assert reply["records"] == {}
    assert Path("store-0").stat().st_mode & 0o077 == 0
    start(**{"dp-epsilon": 5})
    assert [entry["event"] for entry in log()[2:4]] == ["reply", "terms"]
    assert '"samples":1438' in log()[2]["records"]["config"]["task"]
    assert "  - the ε it has spent, at most 5 at δ = 1e-05\n" in capsys.readouterr().out
