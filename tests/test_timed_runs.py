"""Real runs on the simulated clock."""

import json

import pytest
import torch
from harness import OVER_NETWORK, loader_of, run, sgd_loop
from runs import run_here
from torch import nn

from flwr_split import prepare, train_pipelined
from flwr_split.errors import ConfigError
from flwr_split.privacy import DPSGD
from flwr_split.strategies import GSFL, Lane, LocalLoss, MultiSite, SplitFed, SplitLearning

HEAD, BODY, TAIL = 2 * 192 * 16, 2 * 16 * 8, 2 * 8 * 5  # A sample's forward FLOPs.
FREE = dict.fromkeys(("uplink-mbps", "downlink-mbps", "client-gflops", "server-gflops"), 1e15)
FREE["rtt-ms"] = 0
# On each of these, one thing takes a second: a round trip, a FLOP or a byte.
TRIPS, CLIENT_FLOPS = FREE | {"rtt-ms": 1000}, FREE | {"client-gflops": 1e-9}
SERVER_FLOPS = FREE | {"server-gflops": 1e-9}
BYTES = FREE | {"uplink-mbps": 8e-6, "downlink-mbps": 8e-6}


def make():
    layers = [nn.Linear(192, 16), nn.ReLU(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 5)]
    return nn.Sequential(nn.Flatten(), *layers).double()


def metrics(strategy, sizes=(32, 16), rounds=1, **options):
    strategy.fraction_evaluate = 0
    return run(strategy, sizes, rounds, make, **options).train_metrics_clientapp[rounds]


def seconds(*args, **options):
    return pytest.approx(metrics(*args, **options)["simulated_seconds"])


def prepared(model, data):
    sgd_loop(model, prepare(model, loader_of(data)))


def pipelined(in_flight):
    def loop(model, data):
        train_pipelined(model, data, torch.optim.SGD(model.parameters(), 0.1), in_flight=in_flight)

    return loop


@pytest.mark.parametrize(
    ("kind", "options", "loop", "trips"),
    [  # Clients have 4 and 2 steps. A turn adds a trip for its weights, and one for its last step.
        (SplitLearning, {}, sgd_loop, (2 * 4 + 2) + (2 * 2 + 2)),
        (SplitLearning, {}, pipelined(1), (4 + 2) + (2 + 2)),
        (SplitLearning, {}, pipelined(2), (4 / 2 + 2) + (2 / 2 + 2)),
        (SplitFed, {}, sgd_loop, 2 * 4 + 2),
        (SplitFed, {"micro_batches": 2}, sgd_loop, 2 * 4 + 2 + 2),  # Its check takes two.
        (LocalLoss, {}, prepared, 2),
        (MultiSite, {}, prepared, 3 * 6 + 2 + 1),  # Six joined batches, and agreeing on them.
    ],
)
def test_round_trips(kind, options, loop, trips):
    assert trips == seconds(kind(make(), "2", network=TRIPS, **options), loop=loop)


def test_flops():
    # A backward pass takes twice the forward's FLOPs, or as many where the input is the data.
    assert seconds(SplitLearning(make(), "2", network=CLIENT_FLOPS)) == 48 * 2 * HEAD
    assert seconds(SplitFed(make(), "2", network=SERVER_FLOPS)) == 48 * 3 * (BODY + TAIL)
    assert seconds(SplitFed(make(), "2", "5", network=CLIENT_FLOPS)) == 32 * (2 * HEAD + 3 * TAIL)
    whole = 2 * HEAD + 3 * (BODY + TAIL)
    assert seconds(SplitFed(make(), None, network=CLIENT_FLOPS), rounds=2) == 2 * 32 * whole
    selecting = SplitLearning(make(), "2", network=CLIENT_FLOPS, selection="entropy")
    assert seconds(selecting, loop=prepared) == 48 * HEAD + 24 * 2 * HEAD


@pytest.mark.parametrize("codec", ["none", "compact"])
def test_the_clock_carries_the_meters_bytes(codec):
    found = metrics(SplitLearning(make(), "2", network=BYTES, codec=codec))
    assert found["simulated_seconds"] == pytest.approx(found["bytes_up"] + found["bytes_down"])


def test_every_link_gives_the_same_time():
    def strategy():
        return GSFL(make(), "2", groups=2, network="cell", codec="int8", **OVER_NETWORK)

    local = GSFL(make(), "2", groups=2, network="cell", codec="int8", optimizer=torch.optim.SGD)
    runs = (metrics(local), metrics(strategy(), workers=1), metrics(strategy(), sites=[{}, {}]))
    assert len({found["simulated_seconds"] for found in runs}) == 1


def test_a_users_lanes_and_shares_are_honoured():
    class Favouring(SplitLearning):
        def lanes(self, server_round, clients):
            return [Lane([]), Lane(clients[:1], compute_share=3), Lane(clients[1:])]

    metrics(strategy := Favouring(make(), "2", network=SERVER_FLOPS), sizes=(8, 8))
    alone = 8 * 3 * (BODY + TAIL)
    assert strategy.clock.timeline.ends == pytest.approx([alone / 0.75, 2 * alone])
    with pytest.raises(ConfigError, match="shares above 0"):
        Lane([], compute_share=0)


def test_private_runs_take_the_time_of_expected_batches():
    def private(network):
        options = {"dp": DPSGD(8.0, noise=5.0), "example": torch.zeros(2, 3, 8, 8).double()}
        return metrics(SplitLearning(make(), "2", network=network, **options), loop=prepared)

    assert private(CLIENT_FLOPS)["simulated_seconds"] == pytest.approx(48 * 2 * HEAD)
    assert len({private("4g")["simulated_seconds"] for _ in range(3)}) == 1
    with pytest.raises(ConfigError, match="example="):
        SplitLearning(make(), "2", network="4g", dp=DPSGD(8.0))


def test_the_app_writes_time_and_timeline_and_resumes_exactly(tmp_path):
    settings = "network=cell groups=2 local-steps=2"
    _, whole = run_here(tmp_path / "whole", f"{settings} num-server-rounds=2")
    run_here(tmp_path / "parts", settings)
    _, parts = run_here(tmp_path / "parts", "resume=true num-server-rounds=2")
    first, second = (row["simulated_seconds"] for row in whole)
    assert [row["simulated_seconds"] for row in parts] == [first, second]
    timeline = json.loads((tmp_path / "parts" / "timeline.json").read_text())
    assert (timeline["round"], timeline["seconds"]) == (2, pytest.approx(second - first))
    assert [(row["who"], row["lane"]) for row in timeline["rows"]] == [
        *[("server", 0), ("client 0", 0), ("client 2", 0)],
        *[("server", 1), ("client 1", 1)],
    ]


def test_the_baselines_compute_on_the_server_and_on_the_clients(tmp_path):
    settings = "network=lan local-steps=2 strategy="
    for name in ("centralized", "fedavg"):
        run_here(tmp_path / name, settings + name, 1)
    (alone,), (server, client) = (
        [row["totals"] for row in json.loads((run / "timeline.json").read_text())["rows"]]
        for run in (tmp_path / "centralized", tmp_path / "fedavg")
    )
    assert alone["compute"] == pytest.approx(client["compute"] * 100 / 2000)
    assert alone["wait"] == server["compute"] == 0 < client["send"]
