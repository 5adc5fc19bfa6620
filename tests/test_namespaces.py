"""A server and two sites, each in a network namespace with no route out. It needs root."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import deploy
import pytest
from credentials import make_certificates, make_node_key
from runs import read
from test_deployment import write_images

from flwr_split.cli.superlink import SuperLink

pytestmark = [pytest.mark.slow, pytest.mark.processes]

SERVER, LINK_PORT = "192.0.2.1", 9400
FILTER = """
table inet filter {
    counter refused {}
    chain input {
        type filter hook input priority 0; policy drop;
        iif lo accept
        ct state established accept
        %s
        meta l4proto { tcp, udp } ct state new counter name refused
    }
}
"""
LISTEN = """
import socket, sys, time
listener = socket.create_server((sys.argv[1], 9000))
print("listening")
time.sleep(3600)
"""
CALL = "import socket, sys; socket.create_connection((sys.argv[1], 9000), 2)"


class Host(SuperLink):
    """Runs commands in a namespace and a home of its own."""

    def __init__(self, stack, folder, name, ip):
        (folder / name).mkdir()
        super().__init__(folder / name, str(folder / "ca.crt"))
        self.name, self.ip = f"flwr-split-{os.getpid()}-{name}", ip
        self.environment["no_proxy"] = "*"
        made = subprocess.run(["ip", "netns", "add", self.name], capture_output=True, text=True)
        if made.returncode:
            pytest.skip(f"No network namespace can be made: {made.stderr}")
        stack.callback(subprocess.run, ["ip", "netns", "delete", self.name], check=True)
        stack.callback(self.stop)
        self.run("ip link set lo up")

    def start(self, command, *arguments, **options):
        return super().start("ip", "netns", "exec", self.name, command, *arguments, **options)

    def run(self, command, text=None):
        words = ["ip", "netns", "exec", self.name, *command.split()]
        return subprocess.check_output(words, input=text, text=True)

    def configure(self, device):
        self.run(f"ip address add {self.ip}/24 dev {device}")
        self.run(f"ip link set {device} up")
        assert [route["dst"] for route in json.loads(self.run("ip -j route"))] == ["192.0.2.0/24"]

    def can_call(self, other):
        return not self.start(
            sys.executable, "-c", CALL, other.ip, stderr=subprocess.DEVNULL
        ).wait()

    def refused(self):
        """Return how many packets have tried to open a connection to this host in vain."""
        listing = json.loads(self.run("nft -j list counter inet filter refused"))
        return listing["nftables"][-1]["counter"]["packets"]


@pytest.fixture
def hosts(tmp_path):
    if sys.platform != "linux" or os.geteuid() or not all(map(shutil.which, ("ip", "nft"))):
        pytest.skip("This needs root on Linux, with iproute2 and nftables.")
    make_certificates(tmp_path, SERVER, "127.0.0.1")
    with ExitStack() as stack:
        server = Host(stack, tmp_path, "server", SERVER)
        server.run("ip link add name switch type bridge")
        server.configure("switch")
        sites = [Host(stack, tmp_path, f"site{i}", f"192.0.2.{10 + i}") for i in range(2)]
        for i, site in enumerate(sites):
            server.run(f"ip link add name port{i} type veth peer name cable netns {site.name}")
            server.run(f"ip link set port{i} master switch up")
            site.configure("cable")
        yield server, sites


def test_sites_that_can_accept_no_connection_train(hosts, tmp_path):
    server, sites = hosts
    port = server.address.rpartition(":")[2]
    for site in sites:
        site.start_service("listener", bool, sys.executable, "-c", LISTEN, site.ip)
        assert server.can_call(site)
        site.run("nft -f -", FILTER % "")
    server.run("nft -f -", FILTER % f"tcp dport {{ {port}, {LINK_PORT} }} accept")

    server.start_service(
        "SuperLink",
        lambda log: "Uvicorn running" in log,
        *("flower-superlink", "--host", "0.0.0.0", "--port", port, "--enable-supernode-auth"),
        *("--ssl-ca-certfile", tmp_path / "ca.crt", "--ssl-certfile", tmp_path / "server.crt"),
        *("--ssl-keyfile", tmp_path / "server.key"),
    )
    for seed, site in enumerate(sites):
        server.flwr("supernode", "register", make_node_key(key := site.home / "node.key"))
        site.address = f"{SERVER}:{port}"
        data = f"dataset='{write_images(site.home / 'images.npz', 512, seed)}'"
        site.start_supernode(
            "SuperNode", "--auth-supernode-private-key", key, "--node-config", data
        )
    reach = f"link-address='0.0.0.0:{LINK_PORT}' link-public-address='{SERVER}:{LINK_PORT}'"
    settings = f"{reach} strategy='split-learning' num-server-rounds=2 output-dir='{tmp_path}/run'"
    assert server.start("flwr", "run", deploy.APP, "--stream", "-c", settings).wait(600) == 0

    assert server.last_status() == "finished:completed"
    rows = read(tmp_path / "run")[1]
    assert [(row["samples"], row["lost"]) for row in rows] == [(1024, [])] * 2
    assert rows[-1]["accuracy"] > 0.9
    assert server.refused() == 0
    for site in sites:
        assert site.refused() == 0
        assert not server.can_call(site)
        assert site.refused() > 0
