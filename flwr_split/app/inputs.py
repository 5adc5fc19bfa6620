"""Builds a named model and a batch that fits it, without any data set."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from flwr_split.app.naming import build_named, call_named
from flwr_split.cut import hugging_face
from flwr_split.errors import ConfigError, one_line

_SIDES = (32, 28, 64, 224, 128, 96, 16, 8)
_TOKENS = 128
_MOST_NUMBERS = 2**28


def model_and_batch(
    name: str, shape: list[int] | None, size: int, classes: int, example: str | None
) -> tuple[nn.Module, Any]:
    """Without a `shape` or the name of an `example`, usual shapes are tried."""
    if shape is None and ":" not in name:
        shape = [16] if name == "mlp" else [1, 32, 32, 32] if "3d" in name else [3, 32, 32]
    model = build_named(name, shape=shape or [], outputs=classes)
    if example:
        return model, call_named(example, "--example")
    problem, runs = "its first layer does not tell the shape", []
    for guess in [shape] if shape else _usual_shapes(model):
        if size * torch.Size(guess).numel() > _MOST_NUMBERS:
            raise ConfigError(f"A batch is limited to {_MOST_NUMBERS:,} numbers: lower its size.")
        try:
            with torch.no_grad():
                trial = _batch(model, [2, *guess])
                output = model.eval()(**trial) if isinstance(trial, dict) else model.eval()(trial)
        except Exception as error:
            problem = f"{'x'.join(map(str, guess))} gives {one_line(error)}"
        else:  # With `view(-1, n)`, a wrong shape may run too, and give more rows.
            if not isinstance(output, Tensor) or output.shape[:1] == (2,):
                return model, _batch(model, [size, *guess])
            runs.append(guess)
    if runs:
        return model, _batch(model, [size, *runs[0]])
    raise ConfigError(f"No input fits {name} ({problem}): set --input or --example.")


def _first_layer(model: nn.Module) -> nn.Module:
    return next((m for m in model.modules() if list(m.parameters(recurse=False))), model)


def _usual_shapes(model: nn.Module) -> Iterator[list[int]]:
    for layer in model.modules():
        if isinstance(layer, nn.Embedding):
            yield from ([_TOKENS], [_TOKENS // 8])
        elif isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            sides = _SIDES[:3] if isinstance(layer, nn.Conv3d) else _SIDES
            yield from ([layer.in_channels, *[side] * len(layer.kernel_size)] for side in sides)
        elif isinstance(layer, nn.Linear):
            yield [layer.in_features]
        elif isinstance(layer, nn.RNNBase):
            yield [_TOKENS, layer.input_size]
        else:
            continue
        return


def _batch(model: nn.Module, shape: list[int]) -> Tensor | dict[str, Tensor]:
    if own := hugging_face.own_example(model):
        batch = {name: tensor[:, :1].expand(shape).clone() for name, tensor in own.items()}
        batch["attention_mask"][:, -1] = 0
        return batch
    if isinstance(_first_layer(model), nn.Embedding):
        return torch.ones(shape, dtype=torch.long)
    return torch.rand(shape).to(next(model.parameters(), torch.empty(0)).dtype)
