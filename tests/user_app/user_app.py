"""A user's own app: their model, a shuffling DataLoader, dropout in every part, two methods."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from models import Net
from safetensors.torch import save_file
from torch.utils.data import DataLoader, TensorDataset

from flwr_split import attach, split_mod
from flwr_split.strategies import GSFL, SplitFed

SIZES = (20, 33, 0)

server = ServerApp()
client = ClientApp(mods=[split_mod])


def make_net():
    return Net(dropout=0.2).double()


def adam(weights):
    return torch.optim.Adam(weights, lr=0.01, eps=1e-3)


@server.main()
def main(grid, context):
    torch.manual_seed(0)
    model = make_net()
    arrays, traffic = ArrayRecord(model.state_dict()), []
    enough = {"min_available_nodes": len(SIZES)}
    for strategy in (
        GSFL(model, "pool", "fc2", groups=[[2, 1, 0]], optimizer=adam, **enough),
        SplitFed(model, "pool", optimizer=lambda w: adam(w), fraction_evaluate=0, **enough),
    ):
        result = strategy.start(grid, arrays, 1, 300, ConfigRecord({"lr": 0.05}))
        arrays = result.arrays
        rounds = [*result.train_metrics_clientapp.values()]
        rounds += result.evaluate_metrics_clientapp.values()
        traffic += [(metrics["bytes_up"], metrics["bytes_down"]) for metrics in rounds]
    save_file(
        arrays.to_torch_state_dict(), context.run_config["output"], {"bytes": json.dumps(traffic)}
    )


def load(msg, context):
    partition = context.node_config["partition-id"]
    if "seen" in context.node_config:  # What this SuperNode was sent.
        with Path(context.node_config["seen"]).open("a") as file:
            print(*msg.content, *msg.content["arrays"], file=file)
    generator = torch.Generator().manual_seed(partition)
    images = torch.randn(SIZES[partition], 3, 8, 8, generator=generator, dtype=torch.float64)
    data = TensorDataset(images, torch.randint(5, (len(images),), generator=generator))
    return DataLoader(data, batch_size=8, shuffle=len(data) > 0)


@client.train()
def train(msg, context):
    loader = load(msg, context)
    model = attach(make_net(), msg)
    optimizer = torch.optim.SGD(model.parameters(), msg.content["config"]["lr"], momentum=0.9)
    for images, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=msg)


@client.evaluate()
def evaluate(msg, context):
    loader = load(msg, context)
    model = attach(make_net(), msg).eval()
    with torch.no_grad():
        loss = sum(F.cross_entropy(model(images), labels).item() for images, labels in loader)
    metrics = MetricRecord({"num-examples": len(loader.dataset), "loss": float(loss)})
    return Message(RecordDict({"metrics": metrics}), reply_to=msg)
