"""The built-in training and evaluation loops, which every method and baseline shares."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from flwr_split.app.config import RunConfig
from flwr_split.app.task import Task
from flwr_split.body import LOSSES
from flwr_split.client.mod import current_attachment
from flwr_split.data import Samples
from flwr_split.nn import BuiltIn
from flwr_split.randomness import holding

_EVALUATION_VALUES = 2**18  # Input values in an evaluation batch; larger ones leave the cache.


def train(model: nn.Module, data: Samples, config: RunConfig, task: Task) -> dict[str, float]:
    """Train an attached model for one turn; return its sample counts and mean loss."""
    loss_name = _loss_name(task)
    optimizer = _optimizer(model, config, task)
    steps = config.local_steps or None
    epochs = itertools.count() if steps else range(config.local_epochs)
    batches = list(itertools.islice(_batches(data, config.batch_size, epochs), steps))
    model.train()
    if min(len(data), config.batch_size) == 1:  # One sample has no batch statistics.
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
    on_server = config.is_split and config.loss_on == "server"
    attachment = current_attachment()
    total = torch.zeros((), device=data.inputs.device)
    with holding(None):  # Nothing here draws random numbers, so other lanes need not wait.
        for indices in batches:
            inputs, labels = data.batch(indices)
            optimizer.zero_grad()
            if on_server:
                loss = attachment.loss_on_server(inputs, labels, loss_name)
            else:
                loss = LOSSES[loss_name](model(inputs), labels)
            loss.backward()
            optimizer.step()
            total.add_(loss.detach(), alpha=len(indices))
    samples = sum(map(len, batches))
    return {"num-examples": samples, "loss": total.item() / max(1, samples)}


@torch.no_grad()
def evaluate(model: Callable[[Tensor], Tensor], data: Samples, task: Task) -> dict[str, float]:
    """Return a model's mean loss, and its accuracy or mean absolute error."""
    device = data.inputs.device
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    size = max(1, _EVALUATION_VALUES // data.inputs.shape[1:].numel())
    for indices in torch.arange(len(data), device=device).split(size) if len(data) else ():
        inputs, labels = data.batch(indices)
        outputs = model(inputs)
        scores = (outputs - labels).abs() if task.regression else outputs.argmax(1) == labels
        means = [LOSSES[_loss_name(task)](outputs, labels).double(), scores.double().mean()]
        totals += torch.stack(means) * len(indices)
    loss, score = (totals / max(1, len(data))).tolist()
    return {
        "num-examples": len(data),
        "loss": loss,
        "mae" if task.regression else "accuracy": score,
    }


def _loss_name(task: Task) -> str:
    return "mse" if task.regression else "cross-entropy"


def _optimizer(model: nn.Module, config: RunConfig, task: Task) -> torch.optim.Optimizer:
    rate, decay = config.learning_rate, config.weight_decay
    if config.optimizer == "adam":
        return torch.optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=True)
    if isinstance(model, BuiltIn) and (spread := task.spread("labels")):
        # These are the steps that standardized targets would give.
        variance = spread[1].square().mean().item()
        rate, decay = rate / variance, decay * variance
    return torch.optim.SGD(
        model.parameters(), rate, config.momentum, weight_decay=decay, fused=True
    )


def _batches(data: Samples, size: int, epochs: Iterator[int] | range) -> Iterator[Tensor]:
    """Yield shuffled batches of indices. A last sample on its own joins the batch before."""
    count = len(data)
    for _ in epochs if count else ():
        starts = list(range(size, count - (size > 1), size))
        yield from torch.randperm(count).to(data.inputs.device).tensor_split(starts)
