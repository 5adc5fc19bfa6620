"""The settings of DP-SGD (Abadi et al., arXiv:1607.00133), and the models that it can train."""

import math
from dataclasses import dataclass
from typing import TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm

from flwr_split.errors import ConfigError

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class Budget:
    """What each kind of differential privacy is given."""

    epsilon: float
    delta: float = 1e-5
    clip: float = 1.0

    def __post_init__(self) -> None:
        for name, end in (("epsilon", None), ("delta", 1), ("clip", math.inf)):
            value = getattr(self, name)
            if not (isinstance(value, int | float) and value > 0 and (not end or value < end)):
                below = " and below 1" * (end == 1)
                raise ConfigError(f"{name}={value!r} is not valid: give a number above 0{below}.")


@dataclass(frozen=True)
class DPSGD(Budget):
    """Protects each training record from whoever gets the model, but not from the server.

    Parameters
    ----------
    epsilon, delta : float
        Each client's budget. At a real site it includes earlier runs on the same data.
    clip : float
        The bound on the norm of each sample's gradient, over head, body and tail together.
    epochs : float
        How often the client's loop goes through its loader in a turn. The noise is chosen so
        that the planned rounds spend the budget.
    steps : int, optional
        The batches in a turn, for a loop that counts those instead.
    noise : float, optional
        A noise multiplier to use instead. Training still stops at the budget.
    """

    epochs: float = 1
    steps: int | None = None
    noise: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.epochs, int | float) and 0 < self.epochs < math.inf):
            raise ConfigError(f"epochs={self.epochs!r} is not valid: give a number above 0.")
        if self.steps is not None and not (type(self.steps) is int and self.steps > 0):
            raise ConfigError(f"steps={self.steps!r} is not a count: give 1 or more.")
        if self.noise is None and self.epsilon == math.inf:
            raise ConfigError("An endless budget chooses no noise: give noise= too.")
        if self.noise is not None and not 0 <= self.noise < math.inf:
            raise ConfigError(f"noise={self.noise!r} is not valid: give 0 or more.")
        if self.noise == 0 and self.epsilon < math.inf:
            raise ConfigError("No budget allows noise=0: give more, or epsilon=math.inf.")


def check_layers(model: nn.Module) -> None:
    """Refuse the layers through which records reach the model unclipped, or each other."""
    for path, layer in model.named_modules():
        if _keeps_statistics(layer):
            problem = "uses statistics of the batch: build the model as with_group_norm(model)"
        elif isinstance(layer, nn.RNNBase) and any(w.requires_grad for w in layer.parameters()):
            problem = "has no gradient for each sample: use Opacus's DPLSTM, DPGRU or DPRNN"
        elif any(getattr(layer, n, None) for n in ("max_norm", "scale_grad_by_freq", "sparse")):
            problem = "depends on the whole batch: drop max_norm, scale_grad_by_freq and sparse"
        else:
            continue
        raise ConfigError(f"DP-SGD cannot train {path!r}, as {type(layer).__name__} {problem}.")


def with_group_norm(model: Model) -> Model:
    """Replace each layer that keeps batch statistics by a new GroupNorm, and return the model."""
    for path, layer in list(model.named_modules(remove_duplicate=False)):
        if isinstance(layer, _NormBase) and _keeps_statistics(layer):
            width = layer.num_features
            # A group of one number would lose it, and rows have one number for each channel.
            groups = 1 if isinstance(layer, nn.BatchNorm1d) else math.gcd(width, 32)
            new = nn.GroupNorm(groups, width, layer.eps, layer.affine)
            model.set_submodule(path, new.to(next(model.parameters())))
    return model


def _keeps_statistics(layer: nn.Module) -> bool:
    if isinstance(layer, _InstanceNorm):
        return layer.track_running_stats
    return isinstance(layer, _NormBase)
