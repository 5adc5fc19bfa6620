"""An ordinary Flower app around a training loop, and the same training in plain PyTorch."""

import functools

import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from models import Net
from torch.utils.data import DataLoader

from flwr_split import attach, simulate, split_mod

SIZES = (20, 9, 33, 14)


def make_net(dropout=0.0):
    return Net(dropout).double()


def initial_state(make=make_net):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make().state_dict()


def record_of(state):
    """Flower's records have no bfloat16."""
    return ArrayRecord({k: t.float() if t.dtype == torch.bfloat16 else t for k, t in state.items()})


def batches(partition, size):
    generator = torch.Generator().manual_seed(partition)
    images = torch.randn(size, 3, 8, 8, generator=generator, dtype=torch.float64)
    labels = torch.randint(5, (size,), generator=generator)
    return list(zip(images.split(8), labels.split(8), strict=True)) if size else []


def loader_of(data, **options):
    samples = [sample for batch in data for sample in zip(*batch, strict=True)]
    return DataLoader(samples, **({"batch_size": 8} | options))


def sgd_loop(model, data):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    model.train()
    for images, labels in data:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()


def total_loss(model, data):
    model.eval()
    with torch.inference_mode():
        return sum(F.cross_entropy(model(x), y, reduction="sum").item() for x, y in data)


def client_app(sizes=SIZES, loop=sgd_loop, make=make_net, split=True, mods=(), outer_mods=()):
    app = ClientApp(mods=[*outer_mods, split_mod, *mods] if split else [])

    def load(msg, context):
        partition = context.node_config["partition-id"]
        model = make()
        if split:
            model = attach(model, msg)
        else:
            model.load_state_dict(msg.content["arrays"].to_torch_state_dict())
        return model, batches(partition, sizes[partition]), sizes[partition]

    @app.train()
    def train(msg, context):
        model, data, size = load(msg, context)
        size = loop(model, data) or size
        metrics = MetricRecord({"num-examples": size, "size": size})
        content = RecordDict({"arrays": record_of(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=msg)

    @app.evaluate()
    def evaluate(msg, context):
        model, data, size = load(msg, context)
        loss = total_loss(model, data) / size if size else float("nan")
        metrics = MetricRecord({"num-examples": size, "loss": loss})
        return Message(RecordDict({"metrics": metrics}), reply_to=msg)

    return app


def run(
    strategy,
    sizes=SIZES,
    rounds=2,
    make=make_net,
    workers=None,
    start=None,
    state=None,
    sites=None,
    **client,
):
    """Return the strategy's Result. With `sites`, a config for each, the nodes are real sites."""
    server, results = ServerApp(), []

    @server.main()
    def main(grid, context):
        arrays = record_of(state or initial_state(make))
        results.append(strategy.start(grid, arrays, rounds, **(start or {})))

    nodes = sites and [
        {"partition-id": number, "state-dir": f"store-{number}"} | own
        for number, own in enumerate(sites)
    ]
    app = client_app(sizes, make=make, **client)
    simulate(server, app, len(sizes), workers=workers, node_configs=nodes)
    return results[0]


def weights(*args, **kwargs):
    return dict(run(*args, **kwargs).arrays.to_torch_state_dict())


def plain(order, sizes=SIZES, state=None, loop=sgd_loop, make=make_net):
    """Train an unsplit model on the partitions in `order`, one after the other."""
    model = make()
    model.load_state_dict(state or initial_state(make))
    for partition in order:
        loop(model, batches(partition, sizes[partition]))
    return dict(model.state_dict())


def average(states, counts):
    return {
        key: sum(s[key].double() * n for s, n in zip(states, counts, strict=True))
        .div(sum(counts))
        .to(states[0][key].dtype)
        for key in states[0]
    }


assert_same = functools.partial(torch.testing.assert_close, rtol=1e-9, atol=1e-10)

# An optimizer that cannot be imported by name keeps the body on the server, behind TLS.
OVER_NETWORK = {"optimizer": lambda weights: torch.optim.SGD(weights, lr=0.05, momentum=0.9)}
