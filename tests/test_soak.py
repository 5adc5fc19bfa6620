"""200 rounds over TLS on loopback, with a fifth of the turns failing. Run with `-m slow -s`."""

import gc
import logging
import random
import threading
import time

import psutil
import pytest
from relays import Relay
from runs import read

from flwr_split import simulate
from flwr_split.app import client_app, server_app
from flwr_split.app.output import RunDirectory
from flwr_split.cli.superlink import free_port
from flwr_split.client.calling import current_turn
from flwr_split.client.remote import RemoteBody
from flwr_split.randomness import holding

ROUNDS, NODES, TIMEOUT = 200, 10, 2


@pytest.mark.slow
def test_a_long_run_with_failures_leaks_nothing_and_learns(tmp_path, monkeypatch):
    dice, usage, fates = random.Random(0), [], {}
    send, add_round = RemoteBody.send, RunDirectory.add_round

    def train(name, real, **settings):
        nodes = [
            {"partition-id": i, "num-partitions": NODES, "state-dir": str(tmp_path / f"site{i}")}
            for i in range(NODES)
        ]
        settings |= {"groups": 2, "num-server-rounds": ROUNDS, "schedule": "cosine"}
        settings |= {"output-dir": str(tmp_path / name)}
        simulate(
            server_app.app, client_app.app, NODES, settings, node_configs=nodes if real else None
        )
        return read(tmp_path / name)[1]

    def unreliable(body, request, *rest, **options):
        if not (turn := current_turn.get()):  # The handler has returned.
            return send(body, request, *rest, **options)
        key = (turn._ticket.round, turn.site.number)
        if key not in fates:
            fate = dice.choices(["raise", "garble", "stall", "cut", ""], [12, 10, 2, 5, 71])[0]
            fates[key] = [fate, dice.randrange(9)]
        fates[key][1] -= 1
        fate = fates[key][0] if fates[key][1] == -1 else ""
        if fate == "raise":
            raise MemoryError
        if fate == "stall":
            with holding(None):
                time.sleep(TIMEOUT + 0.5)
        if fate == "cut":  # Every client's connection breaks, which must cost no turn.
            relay.cut()
        return send(body, request | ({"op": "?"} if fate == "garble" else {}), *rest, **options)

    def measuring(directory, metrics, *rest):
        add_round(directory, metrics, *rest)
        if metrics["round"] % 50 == 0:
            time.sleep(5)  # For stalled turns to end.
            gc.collect()
            process = psutil.Process()
            usage.append(
                (process.memory_info().rss >> 20, threading.active_count(), process.num_fds())
            )

    # pytest would keep every logged traceback, and with it the turn's model.
    monkeypatch.setattr(logging.getLogger("flwr"), "disabled", True)
    clean = train("clean", real=False)
    monkeypatch.setattr(RemoteBody, "send", unreliable)
    monkeypatch.setattr(RunDirectory, "add_round", measuring)
    address = f"127.0.0.1:{free_port()}"
    with Relay(address) as relay:
        reach = {"link-address": address, "link-public-address": relay.address}
        rows = train("soak", real=True, **reach, **{"turn-timeout": TIMEOUT})
    lost = sum(len(row["lost"]) for row in rows) / (ROUNDS * NODES)
    accuracies = rows[-1]["accuracy"], clean[-1]["accuracy"]
    print(f"Lost {lost:.1%}; accuracy {accuracies}; MB, threads and handles {usage}")
    assert 0.19 < lost < 0.28
    assert accuracies[0] == pytest.approx(accuracies[1], abs=0.01)
    for first, last, slack in zip(usage[0], usage[-1], (40, 2, 2), strict=True):
        assert last <= first + slack
