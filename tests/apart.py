"""Runs functions in real processes that start quickly, and clients that die in them."""

import multiprocessing
import os
import signal
import threading

import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from harness import client_app, initial_state, sgd_loop

from flwr_split import simulate
from flwr_split.flower import outside_a_runtime
from flwr_split.randomness import holding

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["flwr_split.app.server_app", "flwr_split.app.client_app", "sklearn.metrics", "torch._dynamo"]
)
STAGES = ("start", "attached", "forward", "backward", "step", "reply")


def started(function, *arguments):
    process = FORKS.Process(target=function, args=arguments)
    process.start()
    return process


def dying_loop(stage, how):
    """Return a loop that sends itself a signal after a stage of its second step."""

    def loop(model, data):
        def reach(place, step=1):
            if (place, step) == (stage, 1):
                os.kill(os.getpid(), how)

        reach("attached")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        for step, (images, labels) in enumerate(data):
            optimizer.zero_grad()
            loss = F.cross_entropy(model.train()(images), labels)
            reach("forward", step)
            loss.backward()
            reach("backward", step)
            optimizer.step()
            reach("step", step)
        reach("reply")

    return loop


def _handle(pipe, message, context, sizes, stage, how):
    if stage == "start":
        os.kill(os.getpid(), how)
    app = client_app(sizes, dying_loop(stage, how) if stage else sgd_loop)
    with outside_a_runtime(context.run_id):
        pipe.send(app(message, context))


def run_apart(strategy, sizes, rounds, fates, how=signal.SIGKILL):
    """Give each message a process, as a SuperNode does. `fates` has a stage by (round, client).

    A client that is killed is reported, as Flower does. One that is stopped is never heard of.
    """
    server, results, stopped, over = ServerApp(), [], [], threading.Event()

    def client(message, context):
        config = message.content.get("config", {})
        stage = fates.get((config.get("server-round"), context.node_config["partition-id"]))
        ours, theirs = FORKS.Pipe()
        with holding(None), ours:
            process = started(_handle, theirs, message, context, sizes, stage, how)
            theirs.close()
            if stage and how == signal.SIGSTOP:
                stopped.append(process)
                over.wait()
            try:
                return ours.recv()
            finally:
                process.join()

    @server.main()
    def main(grid, context):
        try:
            results.append(strategy.start(grid, ArrayRecord(initial_state()), rounds))
        finally:
            for process in stopped:
                process.kill()
            over.set()

    nodes = [{"partition-id": i, "state-dir": f"store-{i}"} for i in range(len(sizes))]
    simulate(server, client, len(sizes), node_configs=nodes)
    return results[0]
