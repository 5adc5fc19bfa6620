"""A user's own app: a shuffling DataLoader, dropout in every part, four methods in a row."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from models import Net
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader, TensorDataset

from flwr_split import attach, prepare, split_mod
from flwr_split.strategies import GSFL, FSLearning, LocalLoss, MultiSite

SIZES = (20, 33)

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
    output = Path(context.run_config["output"])
    quick = {"min_available_nodes": len(SIZES), "fraction_evaluate": 0}
    private = {"output_dir": output.with_suffix(".sites"), "selection": "entropy"}
    for strategy, count in (
        (GSFL(model, "pool", "fc2", groups=[[1, 0]], optimizer=adam, **quick), 1),
        (LocalLoss(model, "pool", optimizer=lambda weights: adam(weights), **quick), 1),
        (MultiSite(model, "pool", **quick), 1),
        (FSLearning(model, "pool", "fc2", **private, **quick), 2),
    ):
        result = strategy.start(grid, arrays, count, 300, ConfigRecord({"lr": 0.05}))
        arrays = result.arrays
        rounds = result.train_metrics_clientapp.values()
        traffic += [(metrics["bytes_up"], metrics["bytes_down"]) for metrics in rounds]
    sites = {
        f"{site}.{key}": value
        for site, path in strategy.site_models.items()
        for key, value in load_file(path).items()
    }
    save_file(sites, output, {"bytes": json.dumps(traffic)})


def load(msg, context):
    partition = context.node_config["partition-id"]
    if "seen" in context.node_config:  # What this SuperNode was sent.
        with Path(context.node_config["seen"]).open("a") as file:
            print(*msg.content, *msg.content["arrays"], file=file)
    generator = torch.Generator().manual_seed(partition)
    images = torch.randn(SIZES[partition], 3, 8, 8, generator=generator, dtype=torch.float64)
    data = TensorDataset(images, torch.randint(5, (len(images),), generator=generator))
    return DataLoader(data, batch_size=8, shuffle=True)


@client.train()
def train(msg, context):
    loader = load(msg, context)
    model = attach(make_net(), msg)
    loader = prepare(model, loader)
    optimizer = torch.optim.SGD(model.parameters(), msg.content["config"]["lr"], momentum=0.9)
    for images, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=msg)
