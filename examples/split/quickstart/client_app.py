"""The ClientApp."""

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_split import attach, split_mod
from quickstart import task

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

app = ClientApp(mods=[split_mod])


def load(msg, context):
    """Return the model that the server sent, and this client's loaders."""
    node = context.node_config
    loaders = task.load_data(node["partition-id"], node["num-partitions"])
    model = task.Net()
    attach(model, msg)
    return model, *loaders


@app.train()
def train(msg, context):
    """Train on this client's data."""
    model, loader, _ = load(msg, context)
    task.train(model, loader, context.run_config["learning-rate"], DEVICE)
    metrics = MetricRecord({"num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=msg)


@app.evaluate()
def evaluate(msg, context):
    """Test on this client's data."""
    model, _, loader = load(msg, context)
    metrics = {"num-examples": len(loader.dataset), "accuracy": task.test(model, loader, DEVICE)}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=msg)
