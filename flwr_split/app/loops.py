"""The built-in training loop, which every method and baseline shares."""

import itertools
import math

import torch
from torch import Tensor, nn

from flwr_split.app.config import RunConfig
from flwr_split.app.task import Task
from flwr_split.body import mean_loss
from flwr_split.client.calling import current_attachment
from flwr_split.client.local_loss import LocalLossAttachment
from flwr_split.client.overlap import train_on_server
from flwr_split.data import Samples
from flwr_split.randomness import holding


def train(
    model: nn.Module, data: Samples, config: RunConfig, task: Task, server_round: int
) -> dict[str, float]:
    """Train an attached model for one turn; return its sample count and mean loss."""
    attachment, device = current_attachment(), data.inputs.device
    optimizer = _optimizer(model, config, task, server_round)
    batches = attachment.batches(
        len(data), lambda schedule: map(data.batch, schedule), config.batch_size
    )
    epochs = (
        itertools.count() if config.local_steps and len(batches) else range(config.local_epochs)
    )
    endless = itertools.chain.from_iterable(batches.epoch() for _ in epochs)
    schedule = list(itertools.islice(endless, config.local_steps or None))
    model.train()
    if config.strategy != "multi-site" and min(len(batches.indices), config.batch_size) == 1:
        for module in model.modules():  # One sample has no batch statistics.
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
    balance = task.class_weights()
    if isinstance(attachment, LocalLossAttachment):
        attachment.class_weights = balance
    samples = sum(map(len, schedule))
    lower = torch.autocast(
        device.type, torch.bfloat16, enabled=config.precision == "bfloat16", cache_enabled=False
    )
    with holding(None):  # Nothing here draws random numbers, so other lanes need not wait.
        fed = batches.play(_moved(schedule, device))
        if config.is_split and config.loss_on == "server":
            options = {"loss": task.loss, "balance": balance}
            mean = train_on_server(attachment, fed, optimizer, config.in_flight, lower, **options)
            return {"num-examples": samples, "loss": mean}
        total = torch.zeros((), device=device)
        for inputs, labels in fed:
            optimizer.zero_grad()
            with lower:
                loss = mean_loss(task.loss, model(inputs), labels, balance)
            loss.backward()
            optimizer.step()
            total.add_(loss.detach(), alpha=len(labels))
    return {"num-examples": samples, "loss": total.item() / max(1, samples)}


def _moved(schedule: list[Tensor], device: torch.device) -> list[Tensor]:
    """Move all batches' indices at once, since each copy to a GPU makes the host wait."""
    return list(torch.cat(schedule).to(device).split(list(map(len, schedule)))) if schedule else []


def _optimizer(
    model: nn.Module, config: RunConfig, task: Task, server_round: int
) -> torch.optim.Optimizer:
    rate, decay = config.learning_rate, config.weight_decay
    if config.schedule == "cosine":
        rate *= (1 + math.cos(math.pi * (server_round - 1) / config.num_server_rounds)) / 2
    if config.optimizer == "adam":
        return torch.optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=True)
    unit = task.gradient_unit(model)  # These are the steps that standardized targets would give.
    rate, decay = rate / unit, decay * unit
    return torch.optim.SGD(
        model.parameters(), rate, config.momentum, weight_decay=decay, fused=True
    )
