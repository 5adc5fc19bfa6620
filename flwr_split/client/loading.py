"""Puts weights into a client's model, which may have been built on the meta device."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from flwr_split.cut.frozen import digest_of
from flwr_split.cut.graph import Attribute
from flwr_split.cut.inspection import attributes, tensors_of
from flwr_split.errors import SplitError


def load(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load some of a model's weights. Those on the meta device get memory, and stay tied."""
    own = model.state_dict(keep_vars=True)
    blank = {id(own[key]): own[key] for key in state if own[key].is_meta}
    _swap(model, {number: torch.empty_like(t, device="cpu") for number, t in blank.items()})
    model.load_state_dict(state, strict=False)


def refuse_blanks(model: nn.Module) -> None:
    """Raise if a model holds a tensor without values that no server can supply."""
    for path, module in model.named_modules():
        for name, value in attributes(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise SplitError(
                    f"{Attribute(path, name).key!r} is on the meta device: register it as a "
                    "buffer, or build the model on the CPU."
                )


def load_frozen(
    model: nn.Module, digests: Mapping[str, str], fetch: Callable[[str, Tensor], Tensor]
) -> None:
    """Give a model the frozen weights and the constants that it lacks.

    `fetch` gets a key and the model's own tensor.
    """
    own = {place.key: tensor for place, tensor in tensors_of(model)}
    fetched = {}
    for key in (key for key in digests if key in own):
        tensor = own[key]
        if tensor.is_meta:
            fetched[id(tensor)] = fetch(key, tensor)
        elif isinstance(tensor, nn.Parameter) and digest_of(tensor) != digests[key]:
            tensor.detach().copy_(fetch(key, tensor))
    _swap(model, fetched)


def kept_in(folder: Path, digest: str, fetch: Callable[[], Tensor]) -> Tensor:
    """Return a tensor from a site's store, fetching it if it is missing or damaged there."""
    path = folder / f"{digest}.safetensors"
    try:
        if digest_of(tensor := load_file(path)["tensor"]) == digest:
            return tensor
    except (OSError, SafetensorError):
        pass
    tensor = fetch()
    save_file({"tensor": tensor}, draft := path.with_suffix(f".{os.getpid()}"))
    draft.replace(path)
    return tensor


def _swap(model: nn.Module, new: dict[int, Tensor]) -> None:
    for place, old in list(tensors_of(model)) if new else ():
        if id(old) in new:
            if isinstance(old, nn.Parameter) and not isinstance(new[id(old)], nn.Parameter):
                new[id(old)] = nn.Parameter(new[id(old)], old.requires_grad)
            setattr(model.get_submodule(place.module), place.name, new[id(old)])
