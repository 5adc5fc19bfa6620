"""Finds the heads whose inputs anybody who knows their weights can compute exactly."""

import re
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from flwr_split.cut.graph import BORROWS, SHAPED_LIKE, function_name
from flwr_split.nested import find

_LOSES_NOTHING = re.compile(
    r"(view|reshape|expand|type)(_as)?|(un)?flatten|(un)?squeeze|permute|transpose|movedim|m?T|t"
    r"|contiguous|clone|detach|to|float|double|getitem|pad|cat|stack|pixel_(un)?shuffle"
    r"|linear|conv(_transpose)?\dd|r?matmul|b?mm|addmm|einsum|embedding|batch_norm|dropout.*"
    r"|[ir]?(add|sub|mul|div|truediv)|neg|exp|log(1p)?"
    r"|leaky_relu|prelu|[cs]?elu|tanh|sigmoid|softplus|softsign|log_?sigmoid"
)


class Inversion(TorchFunctionMode):
    """Follows an input through reshapes, invertible activations, and wide affine layers."""

    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self._size = inputs.numel()
        self._whole = WeakIdKeyDictionary({inputs: True})  # For all that depends on the input.

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = function_name(func).rstrip("_")
        read = find(args[:1] if name in BORROWS or name == "to" else (args, kwargs), Tensor)
        sources = [self._whole[tensor] for tensor in read if tensor in self._whole]
        if sources and not SHAPED_LIKE.fullmatch(name):
            kept = any(sources) if name in ("cat", "stack") else all(sources)
            kept &= bool(_LOSES_NOTHING.fullmatch(name))
            for tensor in find(result, Tensor):
                self._whole[tensor] = kept and tensor.numel() >= self._size
        return result

    def gives_away(self, crossing: Any) -> bool:
        """Whether the input can be computed from one of these tensors."""
        return any(self._whole.get(tensor) for tensor in find(crossing, Tensor))
