"""Runs the audited model, and trains the attacker's."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from flwr_split.audit.examples import Examples
from flwr_split.audit.findings import Values
from flwr_split.body import mean_loss
from flwr_split.cut import split
from flwr_split.errors import ConfigError

_BATCH_VALUES = 2**18


def rows_at_once(inputs: Tensor) -> int:
    """Return a batch size that keeps memory small."""
    return max(1, _BATCH_VALUES // inputs.shape[1:].numel())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[torch.device]:
    """Put a model in eval mode for the block, and give its device."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield next(model.eval().parameters(), torch.empty(0)).device
    finally:
        for module, training in modes:
            module.training = training


def in_batches(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Apply a function, or a module in eval mode, without gradients."""
    module = function if isinstance(function, nn.Module) else nn.Identity()
    with evaluating(module) as device, torch.no_grad():
        parts = [function(batch.to(device)).cpu() for batch in inputs.split(rows_at_once(inputs))]
    return finite(torch.cat(parts))


def finite(values: Tensor) -> Tensor:
    """Refuse values that would turn every score into chance."""
    if not values.isfinite().all():
        raise ConfigError("The model gives NaN or infinity: check its weights and the inputs.")
    return values


def loss_of(outputs: Tensor, labels: Tensor) -> Tensor:
    """Return the mean squared error for quantities, and the cross-entropy for classes."""
    if labels.is_floating_point():
        return mean_loss("mse", outputs.reshape(labels.shape), labels.to(outputs.dtype))
    return mean_loss("cross-entropy", outputs, labels)


def confidence(model: nn.Module, examples: Examples) -> Values:
    """Return each record's log-odds of its true class, or minus its root mean squared error.

    Both fall as the loss rises, and neither rounds to a tie when the model is very sure.
    """
    outputs, labels = in_batches(model, examples.inputs).double(), examples.labels
    if examples.regression and outputs.numel() == labels.numel():
        return -(outputs.reshape(labels.shape) - labels).square().flatten(1).mean(1).sqrt().numpy()
    if examples.regression or outputs.ndim != 2 or outputs.shape[1] <= max(1, int(labels.max())):
        raise ConfigError(
            f"Outputs of shape {tuple(outputs.shape)} do not fit the labels: give a logit for each "
            "class with labels as integers, or an output for each quantity with labels as floats."
        )
    others = outputs.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
    return (outputs.gather(1, labels[:, None])[:, 0] - others).numpy()


def fit(
    model: nn.Module, inputs: Tensor, targets: Tensor, steps: int, batch_size: int, rate: float
) -> nn.Module:
    """Train with Adam, at a learning rate that falls from `rate` to 0."""
    device = next(model.train().parameters()).device
    forward = split(model, None)  # Runs channels-last where that is safe.
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    batches = max(1, len(inputs) // batch_size)
    epochs = (torch.randperm(len(inputs)).tensor_split(batches) for _ in itertools.count())
    with torch.enable_grad():
        for rows in itertools.islice(itertools.chain.from_iterable(epochs), steps):
            optimizer.zero_grad()
            loss_of(forward(inputs[rows].to(device)), targets[rows].to(device)).backward()
            optimizer.step()
            schedule.step()
    return model.eval()
