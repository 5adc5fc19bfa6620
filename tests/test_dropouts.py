"""A client that dies, stalls, is cut off or misbehaves costs its own turn and no more."""

import gc
import json
import signal
import weakref

import pytest
import torch
import torch.nn.functional as F
from apart import STAGES, run_apart
from harness import assert_same, batches, initial_state, make_net, plain, run, sgd_loop, weights
from relays import Relay
from torch import nn

from flwr_split import SplitError, simulate
from flwr_split.app import client_app, loops, server_app
from flwr_split.cli.superlink import free_port
from flwr_split.client.calling import current_attachment, current_turn
from flwr_split.server.checkpoints import Progress
from flwr_split.strategies import MultiSite, SplitFed, SplitLearning

QUIET = {"fraction_evaluate": 0}
SIZES = (20, 24, 17)
SITES = 3 * [{}]


def state_of(result):
    return dict(result.arrays.to_torch_state_dict())


def test_a_client_that_is_killed_at_any_stage_leaves_no_trace_and_comes_back():
    fates = {(number, 1): stage for number, stage in enumerate(STAGES, 1)}
    strategy = SplitLearning(make_net(), "pool", "fc2", **QUIET)
    result = run_apart(strategy, SIZES, len(STAGES) + 1, fates)
    assert_same(state_of(result), plain([0, 2] * len(STAGES) + [0, 1, 2], SIZES))
    lost = [metrics.get("lost") for metrics in result.train_metrics_clientapp.values()]
    assert lost == [[1]] * len(STAGES) + [None]


@pytest.mark.parametrize("stage", ["start", "forward"])
def test_a_client_that_hangs_is_given_up_once(stage):
    strategy = SplitLearning(make_net(), "pool", turn_timeout=4, **QUIET)
    reasons = []
    strategy.on_round = lambda *_: reasons.append(strategy.latest["train"].lost)
    result = run_apart(strategy, SIZES, 2, {(1, 1): stage}, signal.SIGSTOP)
    assert_same(state_of(result), plain([0, 2, 0, 2], SIZES))
    assert "silent for 4 s" in reasons[0][1]
    assert "still busy" in reasons[1][1]


def steady():
    """Has no batch statistics, so that a site's absence can be worked out."""
    layers = [nn.Flatten(), nn.Linear(192, 9), nn.Tanh(), nn.Linear(9, 9), nn.Linear(9, 5)]
    return nn.Sequential(*layers).double()


def joined(steps):
    """Train on the joined batches of the sites that each step lists."""
    model = steady()
    model.load_state_dict(initial_state(steady))
    parts = ([batches(site, 24)[step] for site in sites] for step, sites in enumerate(steps))
    sgd_loop(model, ([*map(torch.cat, zip(*step, strict=True))] for step in parts))
    return dict(model.state_dict())


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_sites_in_step_go_on_when_one_is_killed(stage):
    strategy = MultiSite(make_net(), "pool", **QUIET)
    result = run_apart(strategy, (24, 24, 24), 2, {(1, 1): stage})
    assert [m.get("lost") for m in result.train_metrics_clientapp.values()] == [[1], None]
    assert state_of(result)["bn2.num_batches_tracked"] == 6
    assert all(tensor.isfinite().all() for tensor in state_of(result).values())


def tampering(change, op="forward", after=1, site=1):
    """Return a loop in which one site changes a request, when it has sent some of that kind."""

    def loop(model, data):
        if current_turn.get().site.number == site:
            link, seen = current_attachment().body._link, []
            post = link.post

            def tampered(message, *rest, **options):
                seen.append(message["op"])
                due = message["op"] == op and seen.count(op) == after + 1
                return post(message | change(message) if due else message, *rest, **options)

            link.post = tampered
        sgd_loop(model, data)

    return loop


def each(key, change):
    def changed(message):
        values = message[key]
        if isinstance(values, dict):
            return {key: {name: change(value) for name, value in values.items()}}
        return {key: [change(v) if isinstance(v, torch.Tensor) else v for v in values]}

    return changed


IN_A_FORWARD = [
    each("activations", lambda t: t * torch.nan),
    each("activations", lambda t: t.abs() * -torch.inf),
    each("activations", lambda t: t[:, 1:]),
    each("activations", lambda t: t.long()),
    lambda _: {"op": "steal"},
    lambda _: {"form": {"eval": "no"}},
    lambda _: {
        "updates": [["optimizer", 0, "SGD", [{"params": [0], "lr": torch.nan}]], ["step", 0]]
    },
]
IN_A_BACKWARD = [
    each("gradients", lambda t: t * torch.inf),
    each("gradients", lambda t: t[1:]),
    lambda _: {"gradients": []},
]
AT_THE_END = [
    each("weights", lambda t: t / 0 if t.is_floating_point() else t),
    each("weights", lambda t: t[None]),
    each("weights", lambda t: t.long()),
    lambda _: {"weight": -1},
    lambda _: {"weight": torch.nan},
]


@pytest.mark.parametrize(
    "loop",
    [
        *map(tampering, IN_A_FORWARD),
        *(tampering(change, "backward") for change in IN_A_BACKWARD),
        *(tampering(change, "end", 0) for change in AT_THE_END),
    ],
)
def test_a_bad_request_spoils_only_its_own_turn(loop):
    result = run(SplitLearning(make_net(), "pool", **QUIET), SIZES, 1, loop=loop, sites=SITES)
    assert result.train_metrics_clientapp[1]["lost"] == [1]
    assert_same(state_of(result), plain([0, 2], SIZES))


@pytest.mark.parametrize("change", [*IN_A_FORWARD, lambda _: {"samples": -3}])
def test_a_bad_batch_leaves_the_other_sites_in_step(change):
    strategy = MultiSite(steady(), "2", **QUIET)
    result = run(strategy, (24, 24, 24), 1, steady, loop=tampering(change))
    assert result.train_metrics_clientapp[1]["lost"] == [1]
    assert_same(state_of(result), joined([(0, 1, 2), (0, 2), (0, 2)]))


@pytest.mark.parametrize(
    "build",
    [
        lambda: MultiSite(make_net(), "pool", **QUIET),
        lambda: SplitFed(make_net(), "pool", version=2, interleave="batch", **QUIET),
    ],
)
@pytest.mark.parametrize(
    "loop",
    [
        tampering(IN_A_FORWARD[0]),
        tampering(each("activations", lambda t: t * 1e300)),
        tampering(IN_A_FORWARD[-1]),
        *(tampering(change, "backward") for change in IN_A_BACKWARD),
    ],
)
def test_a_body_that_clients_share_stays_finite(build, loop):
    result = run(build(), (24, 24, 24), 1, loop=loop)
    assert result.train_metrics_clientapp[1]["lost"] == [1]
    assert all(tensor.isfinite().all() for tensor in state_of(result).values())


@pytest.mark.parametrize("kind", [SplitLearning, MultiSite])
def test_overflow_under_a_grad_scaler_is_no_fault(kind):
    def make():
        return steady().float()

    def loop(model, data):
        optimizer, scaler = (
            torch.optim.SGD(model.parameters(), 0.05),
            torch.GradScaler("cpu", 2**21),
        )
        for images, labels in 3 * data:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(images.float()), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert 2**12 < scaler.get_scale() < 2**21

    result = run(kind(make(), "2", **QUIET), (24, 24), 1, make, loop=loop, sites=SITES[:2])
    assert "lost" not in result.train_metrics_clientapp[1]
    assert not torch.equal(state_of(result)["3.weight"], initial_state(make)["3.weight"])


def test_a_site_cannot_fetch_the_body_or_anothers_head():
    got = {}

    def loop(model, data):
        body = current_attachment().body
        with pytest.raises(SplitError, match="Only the frozen weights of head and tail"):
            body.request({"op": "frozen", "key": "fc1.weight", "start": 0})
        sgd_loop(model, data)
        got[current_turn.get().site.number] = body.request({"op": "begin"})["weights"]

    def make():
        model = make_net()
        model.fc1.requires_grad_(False)
        return model

    strategy = MultiSite(make(), "pool", heads="private", **QUIET)
    run(strategy, (16, 16), 1, make, loop=loop, sites=SITES[:2])
    for head in got.values():
        assert_same(
            head, {k: t for k, t in initial_state(make).items() if "1." in k and k[0] != "f"}
        )


@pytest.mark.parametrize("kind", [SplitLearning, MultiSite])
def test_brief_disconnections_change_nothing(kind):
    address = f"127.0.0.1:{free_port()}"
    with Relay(address) as relay:

        def loop(model, data):
            relay.cut_after(5000, "up" if current_turn.get().site.number else "down")
            sgd_loop(model, data)

        reach = {"link_address": address, "link_public_address": relay.address, **QUIET}
        got = weights(kind(make_net(), "pool", **reach), (24, 24), loop=loop, sites=SITES[:2])
        assert relay.connections > 4
    assert_same(got, weights(kind(make_net(), "pool", **QUIET), (24, 24)))


def test_no_turn_keeps_its_model_in_memory():
    def loop(model, data):
        models.append(weakref.ref(model))
        sgd_loop(model, data)

    models = []
    run(SplitLearning(make_net(), "pool", **QUIET), SIZES, loop=loop)
    gc.collect()
    assert [model() for model in models] == 6 * [None]


def test_a_round_with_too_few_turns_fails_and_leaves_the_checkpoint():
    def loop(model, data):
        turn = current_turn.get()
        assert turn.site.number == 0 or turn._ticket.round == 1
        sgd_loop(model, data)

    strategy = SplitLearning(make_net(), "pool", min_turns=2, **QUIET)
    with pytest.raises(SplitError, match=r"Only 1 of the 2 .* round 2.*resumed from round 1"):
        run(strategy, SIZES, loop=loop)
    kept = Progress.load(strategy.run_dir).arrays.to_torch_state_dict()
    assert_same(dict(kept), plain([0, 1, 2], SIZES))


def test_the_metrics_say_who_was_lost_and_why(tmp_path, monkeypatch):
    def train(*arguments, real=loops.train):
        if current_turn.get().site.number == 1 and arguments[-1] == 1:
            raise MemoryError("out of memory")
        return real(*arguments)

    monkeypatch.setattr(loops, "train", train)
    config = {"num-server-rounds": 2, "output-dir": str(tmp_path)}
    simulate(server_app.app, client_app.app, 3, config)
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    lost = {"client": 1, "in": "train", "reason": "MemoryError: out of memory"}
    assert [row["lost"] for row in rows] == [[lost], []]
