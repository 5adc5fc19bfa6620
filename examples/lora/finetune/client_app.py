"""A client holds the embedding, the first layer and the output layer."""

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from finetune import task
from flwr_split import attach, split_mod

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

app = ClientApp(mods=[split_mod])


@app.train()
def train(msg, context):
    """Train the adapters. Only those of the first layer are in the `state_dict`."""
    loader, _ = task.load_data(context.run_config, context.node_config)
    model = attach(task.blank_model(context.run_config), msg)
    metrics = MetricRecord({"num-examples": task.train(model, loader, context.run_config, DEVICE)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=msg)


@app.evaluate()
def evaluate(msg, context):
    """Test on text that this client does not train on."""
    _, loader = task.load_data(context.run_config, context.node_config)
    model = attach(task.blank_model(context.run_config), msg)
    metrics = {"num-examples": len(loader.dataset), "loss": task.test(model, loader, DEVICE)}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=msg)
