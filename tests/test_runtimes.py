"""Real Flower and Ray processes, on loopback, against the in-process runtime."""

import ipaddress
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from runs import read, run_here, traffic
from safetensors import safe_open
from safetensors.torch import load_file
from user_app import user_app

from flwr_split import simulate
from flwr_split.cli.superlink import free_port, own_superlink
from flwr_split.nn import CNN

pytestmark = pytest.mark.processes

TESTS = Path(__file__).parent
ROOT = TESTS.parent
COMMAND = [Path(sys.executable).with_name("flwr-split"), "run"]


def watch(process, until=lambda: False):
    """Wait for a process, checking every socket under it; return all its descendants."""
    family, deadline = {psutil.Process(process.pid)}, time.monotonic() + 400
    while process.poll() is None and not until():
        assert time.monotonic() < deadline
        with suppress(psutil.Error):
            family |= set(psutil.Process().children(recursive=True))
        for member in family:
            with suppress(psutil.Error):
                for connection in member.net_connections():
                    for end in filter(None, (connection.laddr, connection.raddr)):
                        host = ipaddress.ip_address(end.ip.removeprefix("::ffff:"))
                        assert host.is_loopback, (member.cmdline(), connection)
        time.sleep(0.5)
    return family


def survivors(family):
    running = []
    for member in family:
        with suppress(psutil.Error):
            if member.ppid() == os.getpid() and "multiprocessing" in str(member.cmdline()):
                continue  # Other tests' fork server.
            if member.is_running() and member.status() != psutil.STATUS_ZOMBIE:
                running.append(member.cmdline())
    return running


def flwr_run(link, app, settings, federation=None):
    """Return the status and the output of `flwr run`."""
    flags = ["--federation-config", federation] if federation else []
    with (link.home / "run.log").open("w+") as log:
        run = ("run", str(app), "--stream", "-c", settings, *flags)
        watch(link.start("flwr", *run, stdout=log, stderr=log))
        log.seek(0)
        return link.last_status(), log.read()


@contextmanager
def deployment(*node_configs):
    with own_superlink(PYTHONPATH=str(TESTS)) as link:
        for config in node_configs:
            flags = ("--superlink", link.address, "--port", str(free_port()))
            link.start("flower-supernode", "--insecure", *flags, "--node-config", config)
        yield link


def test_30_clients_on_one_ray_worker_equal_the_run_in_process_on_two(tmp_path):
    settings = "groups=6 num-server-rounds=2 partition=dirichlet:0.1"
    weights, rows = run_here(tmp_path / "here", settings, 30, "--workers=2")
    command = [*COMMAND, "--ray", "--nodes=30", "--workers=1", "-c", f"{settings} output-dir=ray"]
    process = subprocess.Popen(command, cwd=tmp_path)
    family = watch(process)
    assert (process.returncode, survivors(family)) == (0, [])
    assert len(family) > 5
    ray_weights, ray_rows = read(tmp_path / "ray")
    torch.testing.assert_close(ray_weights, weights, rtol=0, atol=0)
    assert traffic(ray_rows) == traffic(rows)


@pytest.mark.parametrize(
    ("settings", "message"),
    [("groups=9", "more than the 4 clients"), ("learning-rate=1e9", "Training diverged")],
)
def test_a_failed_run_on_ray_says_why_in_one_line_and_exits_non_zero(tmp_path, settings, message):
    done = subprocess.run(
        [*COMMAND, "--ray", "-c", settings], cwd=tmp_path, capture_output=True, text=True
    )
    statement = ("gsfl with", "Each site sends:", "  - ")
    lines = (done.stdout + done.stderr).splitlines()
    (line,) = [line for line in lines if not line.startswith(statement)]
    assert done.returncode == 1
    assert message in line


def test_stopping_the_command_stops_all_that_it_started(tmp_path):
    command = [*COMMAND, "--ray", "-c", "num-server-rounds=999 output-dir=run"]
    process = subprocess.Popen(command, cwd=tmp_path)
    family = watch(process, until=(tmp_path / "run/metrics.jsonl").exists)
    process.send_signal(signal.SIGTERM)
    assert (process.wait(60), survivors(family)) == (130, [])
    CNN([1, 8, 8], 10).load_state_dict(read(tmp_path / "run")[0])


def test_flwr_run_at_the_root(tmp_path):
    preset = tmp_path / "preset.toml"
    extra = f"num-server-rounds = 1\noutput-dir = '{tmp_path / 'ray'}'\n"
    preset.write_text((ROOT / "strategies/gsfl.toml").read_text() + extra)
    with own_superlink("--simulation") as link:
        status, output = flwr_run(link, ROOT, str(preset))
        assert status == "finished:completed", output
        assert f"The run is in {tmp_path / 'ray'}" in output

        settings = f"strategy='multi-site' output-dir='{tmp_path / 'few'}'"
        status, output = flwr_run(link, ROOT, settings, "num-supernodes=3 init-args-num-cpus=2")
        assert status == "finished:failed"
        assert "client-resources-num-cpus=1 init-args-num-cpus=3" in output
        assert "Traceback" not in output
    torch.testing.assert_close(read(tmp_path / "ray")[0], run_here(tmp_path / "here", "", 2)[0])


def test_a_users_app_gives_the_same_result_in_all_three_runtimes(tmp_path):
    outputs = {name: str(tmp_path / name) for name in ("here", "ray", "deployed")}
    simulate(user_app.server, user_app.client, 2, {"output": outputs["here"]})
    app, seen = TESTS / "user_app", tmp_path / "seen"
    with own_superlink("--simulation", PYTHONPATH=str(TESTS)) as link:
        status, output = flwr_run(
            link, app, f"output='{outputs['ray']}'", "num-supernodes=2 client-resources-num-cpus=1"
        )
        assert status == "finished:completed", output
    with deployment(
        *(f"partition-id={i} seen='{seen}' state-dir='{tmp_path}'" for i in range(2))
    ) as link:
        status, output = flwr_run(link, app, f"output='{outputs['deployed']}'")
        assert status == "finished:completed", output
    for name in ("ray", "deployed"):
        torch.testing.assert_close(load_file(outputs[name]), load_file(outputs["here"]))
        assert (
            safe_open(outputs[name], "pt").metadata() == safe_open(outputs["here"], "pt").metadata()
        )
    received = {word.split(".")[0] for word in seen.read_text().split()}
    assert received == {"arrays", "config", "conv1", "bn1", "fc2"}


def test_the_built_in_app_on_supernodes(tmp_path):
    with deployment(*(f"partition-id={i} num-partitions=2" for i in range(2))) as link:
        for strategy, extra in (
            ("splitfed-v2", "loss-on='server' interleave='batch'"),
            ("fedavg", ""),
        ):
            settings = f"strategy='{strategy}' partition='ratio:3:1' local-steps=4 {extra}"
            folder = tmp_path / strategy
            status, output = flwr_run(
                link, ROOT, f"{settings} num-server-rounds=1 output-dir='{folder}'"
            )
            assert status == "finished:completed", output
            weights, rows = run_here(tmp_path / f"{strategy}-here", settings, 2)
            torch.testing.assert_close(read(folder)[0], weights, rtol=1e-3, atol=1e-5)
            assert traffic(read(folder)[1]) == traffic(rows)


def test_sites_with_their_own_files_train_and_evaluate_on_them(tmp_path):
    generator = np.random.default_rng(0)
    for site, (size, classes) in enumerate([(300, 3), (33, 2)]):
        labels = generator.integers(classes, size=size + 50)
        rows = 100 * (generator.normal(size=(size + 50, 6)) + 3 * np.eye(6)[labels])
        splits = {"train": slice(size), "test": slice(size, None)}
        arrays = {f"{name}_images": rows[part] for name, part in splits.items()}
        arrays |= {f"{name}_labels": labels[part] for name, part in splits.items()}
        np.savez(tmp_path / f"{site}.npz", **arrays)
    with deployment(*(f"dataset='{tmp_path}/{site}.npz'" for site in range(2))) as link:
        settings = f"tail='out' num-server-rounds=1 local-epochs=5 output-dir='{tmp_path}/run'"
        status, output = flwr_run(link, ROOT, settings)
    assert status == "finished:completed", output
    weights, (row,) = read(tmp_path / "run")
    assert (row["samples"], weights["out.bias"].shape) == (5 * 333, (3,))
    assert row["accuracy"] > 0.8
    assert row["traffic"]["up"]["activations"] == (5 * 333 + 100) * 5 * 4
    assert "labels" not in row["traffic"]["up"]


def test_a_wheel_runs_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    local = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *local, "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", *local, "--target", tmp_path / "site", wheel], check=True)
    code = "import flwr_split.cli as c; print(c.__file__); c.main(['run'])"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True
    )
    assert output.startswith(str(tmp_path / "site"))
    assert "Round 10/10" in output
    assert (tmp_path / "site/flwr_split/py.typed").exists()
