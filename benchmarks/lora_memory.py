"""The peak memory of a client of examples/lora, beside one that holds the whole model.

Each is a process that has imported its libraries and loaded its text; the figure is what one
turn adds to its resident size. The split client is a real SuperNode's ClientApp. The other one
is the least that FedAvg needs: it loads the pretrained model, and trains the same steps.
"""

import multiprocessing
import os
import sys
import tempfile
import tomllib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tomli_w
from common import add_supernode
from flwr.clientapp import ClientApp

EXAMPLE = Path(__file__).absolute().parents[1] / "examples/lora"
sys.path.append(str(EXAMPLE))

from finetune import client_app, task  # noqa: E402

from flwr_split.cli.superlink import own_superlink  # noqa: E402


def growth(work, config):
    """Return the result of `work`, and the megabytes by which it raised the resident size."""

    def status(name):
        return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * 1024

    task.blank_model(config)  # Imports the model's code.
    task.load_data(config, NODE)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status("VmRSS")
    return work(), (status("VmHWM") - before) / 1e6


def measured(msg, context, _):
    """Pass a message to the example's ClientApp."""
    reply, megabytes = growth(lambda: client_app.app(msg, context), context.run_config)
    if msg.metadata.message_type == "train" and reply.content.metric_records:
        with Path(context.node_config["figures"]).open("a") as figures:
            print(megabytes, file=figures)
    return reply


def whole_model(config):
    """Return the megabytes that training the whole model takes."""

    def work():
        task.train(task.pretrained_model(config), task.load_data(config, NODE)[0], config, "cpu")

    return growth(work, config)[1]


NODE = {"partition-id": 0, "num-partitions": 2}
app = ClientApp(mods=[measured])
app.train()(lambda msg, context: msg)
app.evaluate()(lambda msg, context: msg)


def main():
    """Print the figures."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())
    settings = project["tool"]["flwr"]["app"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        whole = pool.submit(whole_model, settings["config"]).result()
    search = os.pathsep.join([str(Path(__file__).absolute().parent), str(EXAMPLE)])
    with tempfile.TemporaryDirectory() as folder, own_superlink(PYTHONPATH=search) as link:
        settings["components"]["clientapp"] = "lora_memory:app"
        settings["config"]["output"] = f"{folder}/adapter"
        Path(folder, "pyproject.toml").write_text(tomli_w.dumps(project))
        for node in range(2):
            config = f"partition-id={node} num-partitions=2 figures='{folder}/figures'"
            add_supernode(link, config)
        link.start("flwr", "run", folder, "--stream").wait()
        turns = list(map(float, Path(folder, "figures").read_text().split()))
    print(f"Whole model: {whole:.0f} MB. Split, each turn: {[round(turn) for turn in turns]} MB.")
    print(f"At most {max(turns) / whole:.0%} of the whole model's.")


if __name__ == "__main__":
    main()
