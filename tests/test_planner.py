"""The planner, against exhaustive searches and real runs."""

import argparse
import itertools
import random
import re
import tomllib
from collections import OrderedDict

import numpy as np
import pytest
import torch
from harness import run
from runs import run_here
from torch import nn

from flwr_split.cli import plan
from flwr_split.cut.costs import Costs
from flwr_split.errors import ConfigError, CutError
from flwr_split.network import AutoCut, Planner, load_network
from flwr_split.network.clock import Track, play
from flwr_split.network.grouping import Arranger
from flwr_split.network.loads import Load, foreseen_turn
from flwr_split.nn import MODELS
from flwr_split.strategies import GSFL, SplitLearning

BATCH = torch.zeros(8, 3, 8, 8).double()
SLOW_CLIENTS = {"preset": "lan", "client-gflops": 1e-3}
SLOW_LINKS = {"preset": "lan", "uplink-mbps": 0.1}


def make():
    """Each cut costs the client more work and less traffic. The first can be inverted."""
    parts = {
        "wide": nn.Conv2d(3, 4, 1),
        "pooled": nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        "narrow": nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU()),
        "out": nn.Linear(8, 5),
    }
    return nn.Sequential(OrderedDict(parts)).double()


def timed(turns, network, groups, bandwidth=None, compute=None):
    equal = [1] * len(groups)
    lanes = zip(groups, bandwidth or equal, compute or equal, strict=True)
    tracks = [Track([turns[i] for i in group], "turn", *shares) for group, *shares in lanes]
    return play(
        tracks, dict(enumerate(map(network.device, range(len(turns))))), network.server_flop
    ).seconds


def partitions(clients):
    if not clients:
        yield []
    for rest in partitions(clients[1:]) if clients else ():
        yield [clients[:1], *rest]
        for place, group in enumerate(rest):
            yield [*rest[:place], clients[:1] + group, *rest[place + 1 :]]


@pytest.mark.parametrize("seed", range(6))
def test_the_choice_is_within_5_percent_of_an_exhaustive_search(seed):
    draw, count = np.random.default_rng(seed), 2 if seed % 2 else None
    network = load_network(
        {
            "uplink-mbps": (10 ** draw.random(4)).tolist(),
            "downlink-mbps": 10,
            "access-point-mbps": draw.uniform(1, 10),
            "rtt-ms": draw.uniform(0, 10),
            "client-gflops": (0.1 * 10 ** draw.random(4)).tolist(),
            "server-gflops": draw.uniform(0.01, 1),
        }
    )
    samples = draw.integers(8, 25, 4)
    planner = Planner(make(), BATCH, samples, network, codec="none", groups=count)
    best, times = planner.best(), []
    for cut in planner.cuts.costs.keys() - {"wide", "pooled.0"}:
        turns = [planner.turn(best.choice._replace(cut=cut), client) for client in range(4)]
        for groups in (p for p in partitions([0, 1, 2, 3]) if count in (None, len(p))):
            # Two groups get every pair of shares, and more get each group's preference.
            shares = [[1] * len(groups), *(1 + 4 * np.eye(len(groups))).tolist()]
            pairs = itertools.product(shares, shares) if count else zip(shares, shares, strict=True)
            times += [timed(turns, network, groups, *pair) for pair in pairs]
    turns = [planner.turn(best.choice, client) for client in range(4)]
    groups, shares, _ = best.arrangement
    assert timed(turns, network, groups, shares, shares) <= 1.05 * min(times)


@pytest.mark.parametrize(
    ("count", "equal_data", "least"), [(6, True, 0.2), (6, False, 0.3), (10, True, 0.3)]
)
def test_grouping_by_speed_beats_random_groups(count, equal_data, least):
    """30 clients on 4G, whose processors and links are spread tenfold, evenly in the logarithm."""
    cost = Costs(MODELS["cnn"]((3, 32, 32), 43), torch.zeros(2, 3, 32, 32)).of("block1", None)
    gains = []
    for seed in range(10):
        draw = np.random.default_rng(seed)
        speeds = draw.permutation(np.geomspace(0.1, 1, 30))
        fastest = {"client-gflops": 10, "uplink-mbps": 10, "downlink-mbps": 40}
        network = load_network({"preset": "4g"} | {k: list(v * speeds) for k, v in fastest.items()})
        sizes = [320] * 30 if equal_data else draw.multinomial(9600, draw.dirichlet([2] * 30))
        turns = [foreseen_turn(i, cost, int(n), 32, "none", False) for i, n in enumerate(sizes)]
        loads, devices = map(Load.of, turns), map(network.device, range(30))
        arranger = Arranger(dict(enumerate(loads)), dict(enumerate(devices)), network.server_flop)
        groups, shares, _ = arranger.arrange(count, "speed")
        planned = timed(turns, network, groups, shares, shares)
        order = random.Random(seed).sample(range(30), 30)
        gains.append(1 - planned / timed(turns, network, [order[i::count] for i in range(count)]))
        if equal_data:  # No grouping could do better than an even division of all turns.
            assert planned < 1.05 * timed(turns, network, [range(30)]) / count
    assert np.mean(gains) >= least


def test_shares_favour_the_group_that_would_end_last():
    """Both lanes need the server for 1 s, and the client of one takes 1 s as well."""
    network = load_network({"preset": "lan", "rtt-ms": 0, "client-gflops": 1, "server-gflops": 1})
    loads = {0: Load(0, 1e9, 0, 0, 20, 0, 0), 1: Load(1e9, 1e9, 0, 0, 20, 0, 0)}
    arranger = Arranger(loads, {i: network.device(i) for i in loads}, network.server_flop)
    favoured = arranger.arrange(2, "speed")
    assert favoured.shares[favoured.groups.index([1])] > 0.5
    assert 1 + 1 <= favoured.seconds < 0.9 * arranger.arrange(2, "order").seconds


@pytest.mark.parametrize("tail", [None, "out"])
def test_a_plan_foretells_a_run(tail):
    sizes, network = (40, 8, 24, 16), {"preset": "4g", "client-gflops": [0.01, 0.1], "rtt-ms": 2}
    kept = {"tail": tail, "cut": "pooled", "groups": 2, "grouping": "speed", "network": network}
    best = Planner(make(), BATCH, sizes, codec="none", **kept).best()
    run(strategy := GSFL(make(), fraction_evaluate=0, **kept), sizes, 2, make)
    assert strategy.clock.timeline.seconds == pytest.approx(best.seconds, rel=0.02)
    # The second round knows the clients' sizes: the largest is slow, and gets a lane to itself.
    lanes = [[row.who[-1] for row in rows[1:]] for rows in strategy.clock.timeline.lanes]
    assert sorted(lanes) == [["0"], ["1", "2", "3"]]


def test_a_plan_foretells_a_run_with_the_loss_on_the_server(tmp_path):
    settings = "model=mlp groups=2 network=4g local-steps=5 loss-on=server"
    _, [metrics] = run_here(tmp_path, settings)
    model, batch = MODELS["mlp"]((1, 8, 8), 10), torch.zeros(32, 1, 8, 8)
    kept = {"cut": "block1", "codec": "none", "groups": 2, "grouping": "order"}
    there, here = (
        Planner(model, batch, [160] * 4, "4g", loss_on=side, **kept).best().seconds
        for side in ("server", "client")
    )
    assert there == pytest.approx(metrics["simulated_seconds"], rel=0.02)
    assert here > 1.5 * there


def test_auto_follows_the_network_and_the_memory_but_is_never_invertible():
    def cut(network, asked="auto"):
        return SplitLearning(make(), asked, example=BATCH, network=network).setup.terms.cut

    cuts = Planner(make(), BATCH, [8], "lan").cuts
    assert [name for name in cuts.costs if cuts.is_invertible(name)] == ["wide", "pooled.0"]
    assert cuts.costs[cut(SLOW_CLIENTS)].work == cuts.costs["pooled.1"].work
    assert cut(SLOW_LINKS) == "narrow"
    limit = cuts.costs["pooled.1"].memory
    assert cut(SLOW_LINKS, AutoCut(client_memory=(limit + 1) / 1e6)) == "pooled.1"
    with pytest.raises(ConfigError, match=r"No cut fits into 0\.001 MB"):
        cut("lan", AutoCut(client_memory=0.001))
    with pytest.raises(ConfigError, match="At every cut the server could compute the inputs"):
        SplitLearning(
            nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 4)), "auto", example=torch.ones(2, 2)
        )
    with pytest.raises(ConfigError, match="example="):
        SplitLearning(make(), "auto")


def test_a_resumed_strategy_keeps_its_cut(tmp_path):
    options = {"example": BATCH, "output_dir": tmp_path, "fraction_evaluate": 0}
    run(first := SplitLearning(make(), "pooled.1", **options), (8, 8), 1, make)
    again = SplitLearning(make(), "auto", resume=True, **options)
    assert again.setup.terms.cut == first.setup.terms.cut


def test_the_app_plans_and_resumes(tmp_path):
    settings = "model=mlp cut=auto client-memory=50 network=cell grouping=speed local-steps=2"
    _, whole = run_here(tmp_path / "whole", f"{settings} num-server-rounds=2")
    run_here(tmp_path / "parts", settings)
    _, parts = run_here(tmp_path / "parts", f"{settings} resume=true num-server-rounds=2")
    assert [(row["loss"], row["simulated_seconds"]) for row in parts] == [
        (row["loss"], row["simulated_seconds"]) for row in whole
    ]
    assert tomllib.loads((tmp_path / "parts/config.toml").read_text())["cut"] not in ("", "auto")


@pytest.mark.parametrize("options", [{}, {"network": "lan", "groups": [[0], [1]]}])
def test_grouping_by_speed_needs_a_network_and_a_count(options):
    with pytest.raises(ConfigError, match="set network, and give groups as a number"):
        GSFL(make(), "pooled", grouping="speed", **options)


def command(line):
    plan.add_arguments(parser := argparse.ArgumentParser())
    return plan.execute(parser.parse_args(["mlp", *line.split()]))


def test_the_command_ranks_what_is_not_kept(capsys):
    assert command("--samples 64,32,32 --groups 2 --network 4g") == 0
    text = capsys.readouterr().out
    assert "3 client(s) with 128 samples" in text
    assert all(
        part in text for part in ("FedAvg", "by cut", "by codec", "groups=2", "not accuracy")
    )
    assert "by groups" not in text


def test_the_fastest_plan_runs_as_printed_in_the_time_planned(tmp_path, capsys):
    flags = "--input 1x8x8 --samples 128,128 --batch-size 64 --network cell --seed 3 --codec int8"
    assert command(flags) == 0
    text = capsys.readouterr().out
    assert "in batches of 64x1x8x8" in text
    settings = re.search("The fastest plan: (.*)", text)[1]
    _, (row,) = run_here(tmp_path, f"{settings} local-steps=2", 2)
    planned = float(re.search(r"the fastest plan +(\S+) s", text)[1])
    assert row["simulated_seconds"] == pytest.approx(planned, rel=0.03)
    assert all(word in settings.split() for word in ("model=mlp", "seed=3"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--samples 1.5", "is no count"),
        ("--samples 0", "no samples"),
        ("--samples 999999999999", "limited to"),
        ("--clients 0", "give 1 to"),
        ("--groups 11", "10 clients cannot form 11 groups"),
        ("--grouping best", "use order or speed"),
        ("--loss-on site", "use client or server"),
        ("--loss-on server --tail out", "leave the loss there"),
        ("--codec zip", "no codec 'zip'"),
        ("--cut nowhere", "no submodule 'nowhere'"),
        ("--client-memory nan", "give more than 0"),
        ("--network 5g", "is no preset"),
    ],
)
def test_the_command_refuses_in_one_line(line, message):
    with pytest.raises((ConfigError, CutError), match=message) as caught:
        command(line)
    assert "\n" not in str(caught.value)
