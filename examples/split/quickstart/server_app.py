"""The ServerApp."""

from pathlib import Path

import torch
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from safetensors.torch import save_file

from flwr_split.strategies import SplitFed
from quickstart.task import Net

app = ServerApp()


@app.main()
def main(grid, context):
    """Train, and save the model."""
    torch.manual_seed(0)
    model = Net()
    strategy = SplitFed(model, cut="pool")
    rounds = context.run_config["num-server-rounds"]
    result = strategy.start(grid, ArrayRecord(model.state_dict()), rounds)
    output = Path(context.run_config["output"]).absolute()
    save_file(result.arrays.to_torch_state_dict(), output)
    print(f"The model is in {output}")
