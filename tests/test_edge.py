"""The base install, in a process that can import none of the optional libraries."""

import json
import subprocess
import sys

import numpy as np

ABSENT = (
    *("ray", "opacus", "tenseal", "tensorly", "scipy", "sklearn", "pandas", "pyarrow", "PIL"),
    *("nibabel", "datasets", "matplotlib", "psutil"),
)
RUN = "run --nodes 2 -c num-server-rounds=3 -c dataset=images.npz -c"
COMMANDS = {
    "app": f"{RUN} output-dir=run",
    "predict": "predict run new.npz",
    "--ray": f"{RUN} seed=1 --ray",
    "DP-SGD": f"{RUN} dp-epsilon=3 -c classes=0,1 -c bounds=*:-5:5",
    "encryption": f"{RUN} encrypt=heads",
    "a CSV": f"{RUN} dataset=table.csv -c target=label",
    "audit": "audit run",
    "keygen": "keygen sites.key",
}

DEVICE = """
import contextlib, io, json, sys

absent, commands = json.loads(sys.argv[1])
# With None in their place, importing them fails and find_spec finds nothing.
sys.modules.update(dict.fromkeys(absent))

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from flwr_split import attach, simulate, split_mod
from flwr_split.cli import main
from flwr_split.errors import SplitError
from flwr_split.link import LinkServer
from flwr_split.nn import TRL
from flwr_split.strategies import SplitLearning

server, client = ServerApp(), ClientApp(mods=[split_mod])
inputs = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
report = {"invitations": 0}


def net():
    return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2))


def counted(*arguments, invite=LinkServer.invite):
    report["invitations"] += 1
    return invite(*arguments)


@client.train()
def train(msg, context):
    model = attach(net(), msg)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(10):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), (inputs[:, 0] > 0).long())
        loss.backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(inputs), "loss": loss.item()})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=msg)


@server.main()
def serve(grid, context):
    torch.manual_seed(0)
    model = net()
    # A simulation that has a timeout uses the network link.
    strategy = SplitLearning(model, "1", turn_timeout=600, fraction_evaluate=0)
    result = strategy.start(grid, ArrayRecord(model.state_dict()), 3)
    report["loss"] = result.train_metrics_clientapp[3]["loss"]


LinkServer.invite, invite = counted, LinkServer.invite
simulate(server, client, 2)
LinkServer.invite = invite
for name, command in commands.items():
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        report[name] = [main(command.split()), errors.getvalue()]
try:
    TRL.from_linear(torch.nn.Linear(12, 2), (3, 4), 2)
except SplitError as error:
    report["TRL.from_linear"] = [1, str(error)]
print(json.dumps(report))
"""


def work_on_device(folder):
    """Return what came of each command, and of training with the library."""
    arrays, generator = {}, np.random.default_rng(0)
    for split in ("train", "test"):
        arrays[f"{split}_labels"] = labels = generator.integers(2, size=200)
        arrays[f"{split}_images"] = generator.normal(labels[:, None, None], size=(200, 8, 8))
    np.savez(folder / "images.npz", **arrays)
    np.savez(folder / "new.npz", images=arrays["test_images"][:3])
    (folder / "table.csv").write_text("x,label\n" + "1,a\n2,b\n" * 20)
    command = [sys.executable, "-c", DEVICE, json.dumps([ABSENT, COMMANDS])]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_the_base_install_trains_and_names_the_extra_for_all_else(tmp_path):
    report = work_on_device(tmp_path)
    assert report["invitations"] == 6
    assert report["loss"] < 0.2
    assert report["app"][0] == report["predict"][0] == 0, report
    last_round = (tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1]
    assert json.loads(last_round)["accuracy"] > 0.9
    extras = {
        "--ray": "simulation",
        "DP-SGD": "dp",
        "encryption": "he",
        "TRL.from_linear": "tensor",
        "a CSV": "data",
        "audit": "plots",
        "keygen": "he",
    }
    for feature, extra in extras.items():
        status, message = report[feature]
        assert (status, len(message.splitlines())) == (1, 1), (feature, message)
        assert f"pip install '.[{extra}]'" in message, feature
