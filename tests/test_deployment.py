"""examples/deployment, and what goes wrong on SuperNodes, with TLS and node authentication."""

import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import deploy
import numpy as np
import psutil
import pytest
import tomli_w
import torch
from credentials import make_node_key
from relays import Proxy, Relay
from runs import read, run_here
from safetensors.torch import load_file
from test_runtimes import survivors, watch

from flwr_split.cli.superlink import free_port
from flwr_split.errors import SplitError
from flwr_split.link.network import parse_address

pytestmark = pytest.mark.processes

QUICK = {"FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25"}
CRAWL = 20_000  # Bytes a second, at which a turn lasts for many seconds.


def write_images(path, count, seed=0):
    generator = np.random.default_rng(seed)
    labels = generator.integers(2, size=count + 64)
    images = generator.normal(labels[:, None, None], size=(len(labels), 8, 8)).astype(np.float32)
    np.savez(
        path,
        train_images=images[:count],
        train_labels=labels[:count],
        test_images=images[count:],
        test_labels=labels[count:],
    )
    return str(path)


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def rows_of(folder):
    with suppress(FileNotFoundError):
        lines = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]
    return []


class Federation(ExitStack):
    """The example's SuperLink, with a forwarder in front of the link and a proxy for sites."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.address = folder, f"127.0.0.1:{free_port()}"

    def __enter__(self):
        self.link = self.enter_context(deploy.secure_superlink(self.folder))
        self.link.environment |= QUICK
        self.forwarder = self.enter_context(Relay(self.address))
        self.proxy = self.enter_context(Proxy(login="site:secret"))
        return self

    def add_site(self, name, node_config):
        node_config = node_config | {"state-dir": str(self.folder / name)}
        return deploy.add_site(self.link, self.folder / f"{name}.key", node_config)

    def start(self, name, settings):
        """Return the id of a run that writes to the folder `name`."""
        reach = {
            "link-address": self.address,
            "link-public-address": self.forwarder.address,
            "link-certificate": str(self.folder / "server.crt"),
            "link-key": str(self.folder / "server.key"),
            "output-dir": str(self.folder / name),
        }
        (config := self.folder / "run.toml").write_text(tomli_w.dumps(reach | settings))
        return str(self.link.flwr("run", deploy.APP, "-c", config)["run-id"])

    def finish(self, run):
        """Wait for a run to end; return its status and its log."""
        log = self.link.start("flwr", "log", run, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output = log.communicate(timeout=400)[0].decode()
        return self.link.last_status(), output


def apps():
    """Return the processes of ServerApps and ClientApps."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(
                word.endswith(("flwr-serverapp", "flwr-clientapp")) for word in process.cmdline()
            ):
                found.append(process)
    return found


def hold_in_mid_turn(relay):
    """Slow a relay down, and return once it has carried a batch or two."""
    relay.rate, before = CRAWL, relay.carried["up"]
    wait_until(lambda: relay.carried["up"] > before + 40_000)


def run_example(folder, nodes, settings, interrupt_when=lambda: False):
    """Return the example's exit status and output, once all that it made for itself is gone."""
    (private := folder / "private").mkdir()
    command = [sys.executable, deploy.__file__, f"--nodes={nodes}", "-c", settings]
    environment = os.environ | QUICK | {"TMPDIR": str(private)}
    with (folder / "example.log").open("w+") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            family = watch(process, interrupt_when)
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(60)
        assert len(family) > 4
        assert survivors(family) == []
        assert [path for path in private.rglob("*") if path.is_file()] == []
        log.seek(0)
        return process.returncode, log.read()


def test_a_run_through_a_forwarder_and_a_proxy_is_stopped_and_the_example_resumes_it(tmp_path):
    folder, data = tmp_path / "run", write_images(tmp_path / "all.npz", 512)
    settings = {"strategy": "splitfed-v1", "dataset": data, "num-server-rounds": 2}
    with Federation(tmp_path) as federation:
        link, forwarder, proxy = federation.link, federation.forwarder, federation.proxy
        make_node_key(key := tmp_path / "stranger.key")
        with pytest.raises(SplitError, match="Failed to initialize the connection"):
            link.start_supernode("stranger", "--auth-supernode-private-key", key)
        federation.add_site("near", {"partition-id": 0, "num-partitions": 2})
        federation.add_site(
            "far", {"partition-id": 1, "num-partitions": 2, "link-proxy": proxy.url}
        )
        run = federation.start("run", settings)
        wait_until(lambda: rows_of(folder))
        assert forwarder.connections >= 2
        assert proxy.asked[0] == forwarder.address
        trusting = ssl.create_default_context(cafile=tmp_path / "ca.crt")
        with trusting.wrap_socket(socket.socket(), server_hostname="127.0.0.1") as caller:
            caller.connect(parse_address(forwarder.address))
            shown = caller.getpeercert(binary_form=True)
        assert shown == ssl.PEM_cert_to_DER_cert((tmp_path / "server.crt").read_text())

        hold_in_mid_turn(forwarder)
        running = apps()
        assert len(running) > 1
        link.flwr("stop", run)
        wait_until(lambda: not survivors(running) and not apps())
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(parse_address(federation.address))
        assert len(rows_of(folder)) == 1

    words = " ".join(f"{key}='{value}'" for key, value in settings.items())
    status, output = run_example(tmp_path, 2, f"{words} output-dir=run resume=true")
    assert status == 0, output
    assert f"The run is in {folder}" in output
    weights, rows = read(folder)
    assert [(row["round"], row["samples"]) for row in rows] == [(1, 512), (2, 512)]
    # A timeout puts a simulation on the network link, with a deployment's number of threads.
    whole = run_here(tmp_path / "whole", f"{words} turn-timeout=600", 2)[0]
    torch.testing.assert_close(weights, whole, rtol=0, atol=0)


@pytest.mark.slow
def test_the_example_exits_non_zero_if_the_run_fails(tmp_path):
    status, output = run_example(tmp_path, 1, "learning-rate=-1")
    assert status == 1
    assert "learning-rate='-1' is not valid" in output


@pytest.mark.slow
def test_ctrl_c_ends_all_that_the_example_started(tmp_path):
    settings = "num-server-rounds=999 output-dir=run"
    status, output = run_example(
        tmp_path, 2, settings, lambda: rows_of(tmp_path / "run") and apps()
    )
    assert status == 130
    assert "Traceback" not in output
    assert (tmp_path / "run/checkpoint.safetensors").exists()


@pytest.mark.slow
def test_an_unreachable_link_is_reported_with_its_address_and_what_to_open(tmp_path):
    closed = f"127.0.0.1:{free_port()}"
    with Federation(tmp_path) as federation:
        federation.add_site("site", {"dataset": write_images(tmp_path / "site.npz", 64)})
        run = federation.start("run", {"min-nodes": 1, "link-public-address": closed})
        status, output = federation.finish(run)
        site_log = (federation.link.home / "site.log").read_text()
    assert status == "finished:failed"
    for log in (output, site_log):
        assert f"The server at {closed} cannot be reached" in log
        assert "open that TCP port" in log
        assert "Traceback" not in log


@pytest.mark.slow
def test_a_killed_supernode_loses_its_turn_and_comes_back_with_its_private_head(tmp_path):
    folder, steps = tmp_path / "run", 8
    files = [write_images(tmp_path / f"{seed}.npz", 32 * steps, seed) for seed in range(2)]
    settings = {"strategy": "fslearning", "heads": "private", "num-server-rounds": 99}
    with Federation(tmp_path) as federation:
        link, proxy = federation.link, federation.proxy
        federation.add_site("steady", {"dataset": files[0]})
        frail = federation.add_site("frail", {"dataset": files[1], "link-proxy": proxy.url})
        run = federation.start("run", settings)
        wait_until(lambda: rows_of(folder))
        (store,) = (tmp_path / "frail").glob("*/site-*")
        client = int(store.name.removeprefix("site-"))
        hold_in_mid_turn(proxy)
        os.killpg(frail.pid, signal.SIGKILL)  # With its ClientApp, as when the power fails.
        frail.wait()
        proxy.rate = float("inf")
        wait_until(lambda: "is not connected" in str(rows_of(folder)))
        link.start_supernode("frail", *frail.args[-4:])  # The same key and node config.
        wait_until(lambda: rows_of(folder)[-1]["samples"] == 64 * steps)
        hold_in_mid_turn(federation.forwarder)
        link.flwr("stop", run)
        wait_until(lambda: not apps())
        federation.forwarder.rate = float("inf")
        rounds = {"resume": True, "num-server-rounds": len(rows_of(folder))}
        status, output = federation.finish(federation.start("run", settings | rounds))
        assert status == "finished:completed", output

    rows = rows_of(folder)
    missed = [row for row in rows if row["samples"] != 64 * steps]
    assert (missed[0]["round"], missed[0]["failures"]) == (2, 1)
    for row in missed:
        assert row["samples"] == 32 * steps
        assert [lost["client"] for lost in row["lost"] if lost["in"] == "train"] == [client]
    # The head's BatchNorm has counted the steps of every whole turn, before the kill too.
    (model,) = (tmp_path / "frail").glob(f"*/site-{client}.safetensors")
    counted = load_file(model)["block1.2.num_batches_tracked"]
    assert counted == steps * (len(rows) - len(missed))
