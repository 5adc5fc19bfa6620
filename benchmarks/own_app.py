"""A user's own Flower app around the reference workload: an ordinary loop, with no tuning."""

import json
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from workloads import BATCH, CLASSES, reference

from flwr_split import attach, split_mod, strategies, train_pipelined

client = ClientApp(mods=[split_mod])
server = ServerApp()


@client.train()
def train(msg, context):
    """Take `steps` steps, and report when each began."""
    settings, moments = context.run_config, []
    data = [(torch.rand(BATCH, 3, 32, 32), torch.randint(CLASSES, (BATCH,))) for _ in range(8)]

    def batches():
        for step in range(settings["steps"]):
            moments.append(time.time())
            yield data[step % len(data)]

    model = attach(reference(), msg)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    if settings["in-flight"]:
        train_pipelined(model, batches(), optimizer, in_flight=settings["in-flight"])
    else:
        for inputs, labels in batches():
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    metrics = MetricRecord({"num-examples": len(moments) * BATCH, "moments": moments})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=msg)


@server.main()
def main(grid, context):
    """Write each round's seconds and its clients' moments to `output`."""
    settings, rounds = context.run_config, []

    def note(*_):
        outcome = strategy.latest["train"]
        moments = [turn.reply.content["metrics"]["moments"] for turn in outcome.turns]
        rounds.append({"seconds": outcome.seconds, "moments": moments})

    model = reference()
    strategy = getattr(strategies, settings["strategy"])(
        model, "2", on_round=note, fraction_evaluate=0, min_available_nodes=settings["nodes"]
    )
    strategy.start(grid, ArrayRecord(model.state_dict()), settings["rounds"])
    Path(settings["output"]).write_text(json.dumps(rounds))
