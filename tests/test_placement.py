"""Where lanes run: on which GPU and which machine. No test needs a GPU."""

import os
import subprocess
import sys
import tempfile

import pytest
import torch
from harness import make_net, run
from runs import read, run_here
from test_runtimes import COMMAND, TESTS, watch
from torch.utils._python_dispatch import TorchDispatchMode

from flwr_split import lane_device
from flwr_split.app import loops
from flwr_split.cli import main
from flwr_split.cli.superlink import SuperLink, free_port
from flwr_split.hardware import server_device
from flwr_split.strategies import GSFL


def test_lanes_take_the_gpus_in_turn_and_the_server_starts_from_the_last(monkeypatch):
    def note(msg, context, call_next):
        devices[context.node_config["partition-id"]] = lane_device().index
        return call_next(msg, context)

    devices, state = {}, make_net().state_dict()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    run(
        GSFL(make_net(), "pool", groups=4, fraction_evaluate=0),
        (8,) * 8,
        1,
        state=state,
        mods=[note],
    )
    assert [devices[partition] for partition in range(8)] == [0, 1, 2, 0] * 2
    assert [server_device(lane).index for lane in range(4)] == [2, 1, 0, 2]


@pytest.mark.parametrize(
    "settings", ["class-weights=balanced", "loss-on=server in-flight=2", "precision=bfloat16"]
)
def test_no_step_reads_a_value_or_makes_a_tensor_from_a_list(settings, tmp_path, monkeypatch):
    class Waits(TorchDispatchMode):
        """These are the operations that would make the host wait for a GPU."""

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            name = func.overloadpacket.__name__
            counts[-1] += name in ("_local_scalar_dense", "lift_fresh", "nonzero")
            return func(*args, **kwargs or {})

    def watched(*arguments, train=loops.train):
        with Waits():
            return train(*arguments)

    counts = []
    monkeypatch.setattr(loops, "train", watched)
    for steps in (10, 30):
        counts.append(0)
        run_here(tmp_path / str(steps), f"num-server-rounds=1 local-steps={steps} {settings}", 1)
    assert 0 < counts[1] <= counts[0]


def test_bfloat16_halves_the_activations_and_learns(tmp_path):
    full, half = (
        run_here(tmp_path / name, f"num-server-rounds=3 precision={name}", 2)[1][-1]
        for name in ("float32", "bfloat16")
    )
    assert half["traffic"]["up"]["activations"] * 2 == full["traffic"]["up"]["activations"]
    assert half["accuracy"] == pytest.approx(full["accuracy"], abs=0.03)


@pytest.mark.processes
@pytest.mark.slow
def test_a_run_spreads_over_the_machines_and_gpus_of_a_ray_cluster(tmp_path):
    for name in ("home", "places"):
        (tmp_path / name).mkdir()
    owner = SuperLink(tmp_path / "home")  # For its private environment, and to stop the cluster.
    owner.environment |= {"PLACES": str(tmp_path / "places"), "PYTHONPATH": str(TESTS)}
    # A cluster leaves its address there, for every later Ray to join. Sockets need a short path.
    owner.environment["RAY_TMPDIR"] = (ray_files := tempfile.TemporaryDirectory()).name
    settings = "strategy=splitfed-v1 model=placed:model num-server-rounds=2"
    try:
        script = (str(TESTS / "placed.py"), "3,5", "6,7")
        cluster = owner.start(sys.executable, *script, stdout=subprocess.PIPE, text=True)
        flags = ["--ray-address", cluster.stdout.readline().strip(), "--nodes=8", "-c"]
        command = [*COMMAND, *flags, f"{settings} output-dir=ray"]
        environment = os.environ | {"PYTHONPATH": str(TESTS)}
        watch(process := subprocess.Popen(command, cwd=tmp_path, env=environment))
        assert (process.returncode, cluster.poll()) == (0, None)
    finally:
        owner.stop()
        ray_files.cleanup()
    machines, gpus = zip(*(p.name.split("-") for p in (tmp_path / "places").iterdir()), strict=True)
    assert (len(set(machines)), sorted(gpus)) == (2, ["3", "5", "6", "7"])
    here, _ = run_here(tmp_path / "here", settings, 8)
    torch.testing.assert_close(read(tmp_path / "ray")[0], here, rtol=0, atol=0)


def test_a_cluster_that_is_not_there_is_named(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert main(["run", "--ray-address", f"127.0.0.1:{free_port()}"]) == 1
    assert "No Ray cluster answers at 127.0.0.1" in capfd.readouterr().err
