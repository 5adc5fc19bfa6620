"""Has the planner choose a strategy's cut."""

import ast
from pathlib import Path
from typing import Any

from torch import nn

from flwr_split.errors import ConfigError
from flwr_split.network import AutoCut, Planner
from flwr_split.network.profiles import NetworkLike
from flwr_split.privacy.terms import Terms
from flwr_split.server.checkpoints import Progress, choose_folder


def auto_cut(
    asked: AutoCut | str,
    model: nn.Module,
    example: Any,
    terms: Terms,
    codec: str,
    network: NetworkLike | None,
    seed: int,
    resumed: str | Path | None,
) -> str:
    """Return the cut with the shortest round, or that of the run in the `resumed` directory."""
    if resumed:
        return ast.literal_eval(Progress.load(choose_folder(resumed, "", True)).settings["cut"])
    if example is None:
        raise ConfigError('cut="auto" has to run the model: pass a sample batch as example=.')
    if terms.seals_body:
        raise ConfigError('cut="auto" cannot find the layer of an encrypted body: name the cut.')
    about = asked if isinstance(asked, AutoCut) else AutoCut()
    planner = Planner(
        model,
        example,
        [about.samples] * about.clients,
        "wifi" if network is None else network,
        tail=terms.tail,
        loss_on=about.loss_on,
        codec=codec,
        groups=min(about.groups, about.clients),
        grouping="order",
        client_memory=about.client_memory,
        seed=seed,
    )
    return str(planner.best().choice.cut)
