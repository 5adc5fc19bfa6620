"""`flwr-split plan`."""

import argparse
import re

from flwr_split.cli.cuts import add_model_arguments, model_and_example
from flwr_split.errors import ConfigError

ABOUT = "Rank cuts, codecs, group counts and groupings by round time on a network, beside FedAvg."

_CLIENTS, _MOST_CLIENTS = 10, 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add_model_arguments(parser)
    add("--tail", help="the first submodule of the tail (default: none)")
    add("--loss-on", default="client", help="server sends the labels (default: client)")
    add("--network", default="wifi", help="lan, wifi, 4g, cell or a TOML file (default: wifi)")
    add("--clients", type=int, metavar="N", help=f"(default: as --samples lists, or {_CLIENTS})")
    add(
        "--samples",
        default="1000",
        metavar="N[,N...]",
        help="what each client trains on in a round; a short list repeats (default: 1000)",
    )
    add("--client-memory", type=float, metavar="MB", help="the most that a client may need")
    add("--seed", type=int, default=0, help="places a cell's clients (default: 0)")
    add = parser.add_argument_group("settings to keep, instead of ranking them").add_argument
    add("--cut", help="the last submodule of the head")
    add("--codec", help="any codec, such as none or topk:0.1")
    add("--groups", type=int, metavar="N", help="1 is split learning")
    add("--grouping", help="order or speed")


def execute(arguments: argparse.Namespace) -> int:
    """Print the rankings, and return the exit status."""
    from flwr_split.network import Planner, load_network
    from flwr_split.report.plans import describe_plans

    if not re.fullmatch(r"[0-9]{1,12}(, ?[0-9]{1,12})*", arguments.samples):
        raise ConfigError(f"--samples {arguments.samples!r} is no count: write 500, or 800,150,50.")
    sizes, clients = list(map(int, arguments.samples.split(","))), arguments.clients
    if clients is None:
        clients = len(sizes) if sizes[1:] else _CLIENTS
    if not len(sizes) <= clients <= _MOST_CLIENTS:
        raise ConfigError(f"--clients {clients} is wrong: give {len(sizes)} to {_MOST_CLIENTS}.")
    network = load_network(arguments.network)
    names = ("tail", "loss_on", "cut", "codec", "groups", "grouping", "client_memory", "seed")
    planner = Planner(
        *model_and_example(arguments),
        [sizes[client % len(sizes)] for client in range(clients)],
        network,
        **{name: getattr(arguments, name) for name in names},
    )
    given = {
        "model": arguments.model,
        "tail": arguments.tail,
        "loss-on": "server" * (arguments.loss_on == "server"),
        "batch-size": planner.cuts.batch_size,
        "network": arguments.network,
        "seed": arguments.seed,
    }
    print(describe_plans(planner, given))
    return 0
