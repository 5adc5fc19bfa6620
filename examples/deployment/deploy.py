"""Train the built-in app on a SuperLink and SuperNodes, with TLS and node authentication."""

import argparse
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import Popen

import tomli_w
from credentials import make_certificates, make_node_key

from flwr_split.cli.run import add_settings, overrides
from flwr_split.cli.superlink import SuperLink, own_superlink
from flwr_split.errors import SplitError

APP = Path(__file__).resolve().parents[2]  # The repository is a Flower App.


@contextmanager
def secure_superlink(keys: Path) -> Iterator[SuperLink]:
    """Run a SuperLink on loopback that admits only registered SuperNodes."""
    make_certificates(keys, "127.0.0.1")
    with own_superlink(
        *("--ssl-ca-certfile", keys / "ca.crt"),
        *("--ssl-certfile", keys / "server.crt"),
        *("--ssl-keyfile", keys / "server.key"),
        "--enable-supernode-auth",
        HOME=str(Path.home()),  # So that "~" in the run config is yours.
    ) as link:
        yield link


def add_site(link: SuperLink, key: Path, node_config: dict) -> Popen:
    """Make a key, register it, and start a SuperNode that has it."""
    link.flwr("supernode", "register", make_node_key(key))
    config = key.with_suffix(".toml")
    config.write_bytes(tomli_w.dumps(node_config).encode())
    flags = ("--auth-supernode-private-key", key, "--node-config", config)
    return link.start_supernode(key.stem, *flags)


def train(nodes: int, run_config: dict) -> bool:
    """Bring everything up, train, and shut it down. Return whether the run completed."""
    with tempfile.TemporaryDirectory() as folder, secure_superlink(keys := Path(folder)) as link:
        print(f"The SuperLink is on {link.address}, and the logs are in {link.home}", flush=True)
        for number in range(nodes):
            store = str(Path(f"runs/site-{number}").absolute())
            node_config = {"partition-id": number, "num-partitions": nodes, "state-dir": store}
            add_site(link, keys / f"site-{number}.key", node_config)
            print(f"Site {number} is registered and connected", flush=True)
        config = link.home / "run.toml"
        config.write_bytes(tomli_w.dumps({"min-nodes": nodes} | run_config).encode())
        link.start("flwr", "run", APP, "--stream", "--run-config", config).wait()
        return link.last_status() == "finished:completed"  # `flwr run` exits with 0 either way.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=3, help="how many SuperNodes (default: 3)")
    add_settings(parser, "strategy=splitfed-v2 num-server-rounds=5")
    arguments = parser.parse_args()
    if arguments.nodes < 1:
        parser.error("--nodes must be 1 or more")
    for name in {"SIGINT", "SIGTERM", "SIGHUP"} & set(dir(signal)):  # Shut down on any of these.
        signal.signal(getattr(signal, name), signal.default_int_handler)
    try:
        completed = train(arguments.nodes, overrides(arguments.run_config))
        sys.exit(0 if completed else "The run failed.")
    except SplitError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        sys.exit(130)
