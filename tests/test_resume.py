"""A run that is killed and resumed ends as one that was never interrupted."""

import json
import os
import random
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from apart import started
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import FedAdam, FedAvgM
from harness import initial_state, loader_of, make_net, record_of, run, sgd_loop
from runs import read, run_here
from safetensors.torch import load_file
from test_dp_sgd import opacus_epsilon

from flwr_split import ConfigError, SplitError, files, prepare
from flwr_split.app import loops
from flwr_split.cli import main
from flwr_split.client.calling import current_turn
from flwr_split.privacy.ledger import Ledger
from flwr_split.server.checkpoints import CHECKPOINT
from flwr_split.strategies import GSFL, FSLearning, Lane, LocalLoss, SplitStrategy


def identical(got, expected):
    torch.testing.assert_close(dict(got), dict(expected), rtol=0, atol=0)


def noisy():
    return make_net(0.3)


def loop(model, data):
    sgd_loop(model, prepare(model, loader_of(data, shuffle=True)))


class Wandering(SplitStrategy):
    """Draws from the server's global generator, and has a state of its own."""

    def lanes(self, server_round, clients):
        self.state["left out"] = self.state.get("left out", 0) + random.randrange(1, 100)
        return [Lane([c for c in clients if c.id != self.state["left out"] % len(clients)])]


@pytest.mark.parametrize(
    ("build", "real"),
    [
        (lambda **o: GSFL(noisy(), "pool", groups=2, aggregator=FedAdam(eta=0.01), **o), False),
        (
            lambda **o: LocalLoss(noisy(), "pool", aggregator=FedAvgM(server_momentum=0.9), **o),
            False,
        ),
        (lambda **o: FSLearning(noisy(), "pool", "fc2", selection="entropy", **o), True),
        (lambda **o: Wandering(noisy(), "pool", **o), False),
    ],
)
def test_a_library_strategy_resumes_bit_for_bit_after_a_round_that_is_undone(build, real):
    def train(strategy, rounds, state=None):
        sites = 4 * [{}] if real else None
        result = run(strategy, rounds=rounds, make=noisy, loop=loop, sites=sites, state=state)
        return result, [load_file(path) for path in strategy.site_models.values()]

    def crash(number, _):
        if number == 3:  # The sites have stored this round, and the server has not.
            raise KeyboardInterrupt

    random.seed(1)
    expected, expected_sites = train(build(fraction_train=0.75), 4)
    random.seed(1)
    with pytest.raises(KeyboardInterrupt):
        train(build(fraction_train=0.75, output_dir="run", on_round=crash), 3)
    random.seed(2)
    resumed = build(fraction_train=0.75, output_dir="run", resume=True)
    got, sites = train(resumed, 4, state=noisy().state_dict())
    identical(got.arrays.to_torch_state_dict(), expected.arrays.to_torch_state_dict())
    assert got.train_metrics_clientapp == expected.train_metrics_clientapp
    # Momentum can make BatchNorm's variance negative, and NaN equals nothing.
    assert repr(got.evaluate_metrics_clientapp) == repr(expected.evaluate_metrics_clientapp)
    for site, expected_site in zip(sites, expected_sites, strict=True):
        identical(site, expected_site)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"cut": "conv1"}, "cut"),
        ({"groups": 1}, "groups"),
        ({"seed": 1}, "seed"),
        ({"aggregator": FedAdam()}, "aggregator"),
        ({"lr": 0.2}, "lr"),
        ({"sizes": (8, 8, 8)}, "the number of nodes"),
    ],
)
def test_a_library_strategy_refuses_another_setting_by_name(change, name):
    def train(lr=0.1, sizes=(8, 8), **options):
        strategy = GSFL(make_net(), **{"cut": "pool", "groups": 2, "output_dir": "run"} | options)
        run(strategy, sizes, 1, start={"train_config": ConfigRecord({"lr": lr})})

    train()
    before = Path("run", CHECKPOINT).read_bytes()
    with pytest.raises(ConfigError, match=f"since {name} has changed"):
        train(resume=True, **change)
    with pytest.raises(ConfigError, match="holds a run already"):
        train()
    assert Path("run", CHECKPOINT).read_bytes() == before


def test_two_runs_cannot_share_a_directory():
    def intrude(*_):
        with pytest.raises(ConfigError, match="A run is going on"):
            GSFL(make_net(), "pool", output_dir="run", resume=True).start(None, arrays.pop())

    arrays = [record_of(initial_state())]
    run(GSFL(make_net(), "pool", output_dir="run", on_round=intrude), rounds=1)
    assert not arrays


def serve(folder, settings, moment):
    """Run the command, and die in round 2: in a client's turn, or while writing a file."""
    os.chdir(folder)
    train, sync, writes = loops.train, files._sync, []

    def training(model, data, config, task, number):
        metrics = train(model, data, config, task, number)
        if (number, current_turn.get().site.number, moment) == (2, 1, "turn"):
            os.kill(os.getpid(), signal.SIGKILL)
        return metrics

    def syncing(path, flags):
        writes.append(path.name)
        if writes.count(f"{moment}.partial") == 2 + (moment == CHECKPOINT):
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        sync(path, flags)

    loops.train, files._sync = training, syncing
    raise SystemExit(main(["run", "--nodes=3", "-c", f"output-dir=run {settings}"]))


def rows_of(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row | {"train_seconds": 0} for row in rows]


@pytest.mark.parametrize(
    ("settings", "moment"),
    [
        ("groups=2 schedule=cosine optimizer=adam", "turn"),
        ("strategy=splitfed-v2 selection=entropy codec=int4", CHECKPOINT),
        ("strategy=multi-site heads=private", CHECKPOINT),
        ("strategy=fedavg", "model.safetensors"),
    ],
)
def test_a_server_that_is_killed_resumes_bit_for_bit(tmp_path, settings, moment):
    settings += " num-server-rounds=3 local-steps=5"
    process = started(serve, tmp_path, settings, moment)
    assert main(["run", "--nodes=3", "-c", f"{settings} output-dir={tmp_path}/whole"]) == 0
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert main(["run", "-c", f"resume=true output-dir={tmp_path}/run"]) == 0
    models = [p for p in (tmp_path / "whole").rglob("*.safetensors") if p.name != CHECKPOINT]
    for path in models:
        identical(load_file(str(path).replace("/whole/", "/run/")), load_file(path))
    assert models
    assert rows_of(tmp_path / "run") == rows_of(tmp_path / "whole")
    assert not list((tmp_path / "run").rglob("*.partial"))


def test_steps_that_are_redone_after_a_kill_are_counted_again(tmp_path):
    settings = "dp-epsilon=3 num-server-rounds=3 local-steps=4 strategy=split-learning"
    started(serve, tmp_path, settings, "turn").join()
    assert main(["run", "-c", f"resume=true output-dir={tmp_path}/run"]) == 0
    rows = read(tmp_path / "run")[1]
    # Sites 0 and 1 paid for round 2 twice, which leaves round 3 to site 2.
    assert [row["samples"] for row in rows] == [383, 383, 128]
    ledger = Ledger(tmp_path / "run/sites/site-1/privacy.sqlite", [], "1", 3, 1e-5)
    with ledger._transaction() as file:
        ((noise, rate, steps, _),) = ledger._history(file)
    assert steps == 12
    assert opacus_epsilon((noise, rate, 12)) == pytest.approx(rows[1]["epsilon"], abs=1e-3)
    assert rows[-1]["epsilon"] <= 3


def test_ctrl_c_ends_a_long_turn_and_leaves_a_run_to_resume(tmp_path):
    process = started(serve, tmp_path, "strategy=multi-site local-steps=1000000", None)
    member, deadline = psutil.Process(process.pid), time.monotonic() + 60
    while len(member.net_connections()) < 7:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    os.kill(process.pid, signal.SIGINT)
    process.join(60)
    assert process.exitcode == 130
    assert {CHECKPOINT, "config.toml"} < {path.name for path in (tmp_path / "run").iterdir()}


def test_the_built_in_app_may_add_rounds_and_refuses_other_changes(tmp_path, capsys):
    def resume(settings, *flags, folder="run"):
        return main(["run", *flags, "-c", f"resume=true output-dir={tmp_path}/{folder} {settings}"])

    run_here(tmp_path / "run", "local-steps=3")
    assert resume("learning-rate=0.5") == resume("", "--nodes=2") == resume("", folder="typo") == 1
    errors = capsys.readouterr().err.splitlines()
    assert "learning-rate has changed, from 0.02 to 0.5" in errors[0]
    assert "the number of nodes has changed, from 3 to 2" in errors[1]
    assert "holds no checkpoint" in errors[2]
    assert resume("num-server-rounds=2 turn-timeout=100") == 0
    whole = run_here(tmp_path / "whole", "local-steps=3 num-server-rounds=2 turn-timeout=100")
    torch.testing.assert_close(read(tmp_path / "run")[0], whole[0])
    assert resume("num-server-rounds=1") == 1
    assert "has had 2 rounds" in capsys.readouterr().err
    assert len(read(tmp_path / "run")[1]) == 2


def test_a_site_that_has_lost_its_private_head_says_so():
    def train(rounds, store, **options):
        strategy = FSLearning(make_net(), "pool", "fc2", output_dir="run", **options)
        run(strategy, (8, 8), rounds, sites=2 * [{"state-dir": store}])

    train(1, "first")
    with pytest.raises(SplitError, match="lost its private head"):
        train(2, "second", resume=True)
    train(2, "first", resume=True)


def test_stores_of_another_format_are_refused():
    Path("store-0").mkdir()
    Path("store-0/store.json").write_text('{"format": 2}')
    strategy = GSFL(make_net(), "pool", min_available_nodes=1, min_train_nodes=1)
    with pytest.raises(SplitError, match="has format 2"):
        run(strategy, (8,), sites=[{}])
