"""The server holds the pretrained model, and saves the adapters as PEFT does."""

from pathlib import Path

import torch
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp

from finetune.task import pretrained_model
from flwr_split.strategies import SplitFed

app = ServerApp()


@app.main()
def main(grid, context):
    """Train, and save the adapters."""
    config = context.run_config
    torch.manual_seed(0)
    model = pretrained_model(config)
    strategy = SplitFed(model, config["cut"], config["tail"], link_address=config["link-address"])
    result = strategy.start(grid, ArrayRecord(model.state_dict()), config["num-server-rounds"])
    model.load_state_dict(result.arrays.to_torch_state_dict())
    output = Path(config["output"]).absolute()
    model.save_pretrained(output)
    print(f"The adapters are in {output}")
