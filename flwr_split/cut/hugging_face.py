"""What is particular to Hugging Face's models. Nothing here imports `transformers`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from flwr_split.errors import CutError

_NOT_FOR_THE_BODY = frozenset(
    {"architectures", "dtype", "problem_type", "transformers_version", "use_cache"}
)


def is_theirs(thing: object) -> bool:
    """Whether a function is defined in `transformers`."""
    return str(getattr(thing, "__module__", "")).startswith("transformers.")


def is_pretrained(module: nn.Module) -> bool:
    """Whether a module is a `PreTrainedModel`, whose forward pass branches on its masks."""
    return hasattr(type(module), "main_input_name")


def own_example(model: nn.Module) -> dict[str, Any] | None:
    """Return the sample input that a text model brings along."""
    if getattr(model, "main_input_name", None) != "input_ids":
        return None
    inputs: Any = model.dummy_inputs
    mask = torch.ones_like(inputs["input_ids"])
    mask[:, -1] = 0  # A mask that hides nothing is dropped.
    return {name: tensor[:1] for name, tensor in (inputs | {"attention_mask": mask}).items()}


def is_config(value: object) -> bool:
    """Whether a value is a model's config."""
    return hasattr(type(value), "to_diff_dict")


def significant(config: object) -> dict[str, Any]:
    """Return a config's entries, but for those on its origin, its cache and its loss."""
    entries = {k: v for k, v in vars(config).items() if k[0] != "_" and k not in _NOT_FOR_THE_BODY}
    # Each implementation reads masks in its own way.
    return entries | {"attn_implementation": getattr(config, "_attn_implementation", None)}


def has_cache(module: nn.Module) -> bool:
    """Whether a module makes a key-value cache unless it is told not to."""
    return is_pretrained(module) and "use_cache" in inspect.signature(module.forward).parameters


def without_cache(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Turn off the key-value cache, which would have to be on both sides at once."""

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        for name in ("use_cache", "output_attentions"):
            if kwargs.get(name):
                raise CutError(f"it needs the inside of the body's layers: pass {name}=False")
        return forward(*args, **kwargs | {"use_cache": False})

    return run
