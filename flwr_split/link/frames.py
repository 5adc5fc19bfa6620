"""The one encoding of everything that crosses a link: a JSON header and raw tensor buffers.

A message is a dict. Its values may nest lists, tuples, dicts, sizes, dtypes, plain scalars and
tensors. On the wire a frame is the header's length (4 bytes, little-endian), the header, and
each tensor's bytes in the order in which the header names them.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flwr_split.errors import LinkError

Message = dict[str, Any]

MAX_FRAME_BYTES = 2**31 - 1

_LENGTH_BYTES = 4
_JSON = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_PLAIN = (bool, int, float, str, type(None))
_DTYPES = {
    name: getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64", "complex64", "complex128"),
        *("float16", "bfloat16", "float32", "float64"),
    )
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


@dataclass
class Packed:
    """A tensor as a codec has left it."""

    dtype: torch.dtype
    shape: list[int]
    order: list[int]  # See `memory_order`.
    coarse: bool  # Whether it is the turn's codec, and not 16 bits.
    parts: list[Tensor]


@dataclass(frozen=True)
class Frame:
    """An encoded message. Its tensors stay where they are until `to_bytes` is called."""

    header: bytes
    tensors: dict[str, list[Tensor]]  # By the message's top-level key.
    tree: dict[str, Any]  # What the header says.

    @property
    def overhead(self) -> int:
        """The frame's size apart from its tensors, in bytes."""
        return _LENGTH_BYTES + len(self.header)

    def to_bytes(self) -> bytes:
        """Return the frame as it travels."""
        buffers = [_buffer(tensor) for group in self.tensors.values() for tensor in group]
        return b"".join([len(self.header).to_bytes(_LENGTH_BYTES, "little"), self.header, *buffers])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Frame":
        """Read a frame, allocating no more than its own size."""
        start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        header, tensors = data[_LENGTH_BYTES:start], {}
        try:
            tree = json.loads(header)
            for key, value in tree.items():
                tensors[key] = group = list[Tensor]()
                for dtype, shape, order in _tensor_specs(value):
                    group.append(_read(data, start, _DTYPES[dtype], shape, order))
                    start += group[-1].nbytes
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise LinkError(f"A frame is malformed: {error}.") from None
        if start != len(data):
            raise LinkError("A frame is malformed: its length does not match its header.")
        return cls(header, tensors, tree)


def encode(message: Message) -> Frame:
    """Encode a message. Its tensors are detached, not copied."""
    tensors: dict[str, list[Tensor]] = {key: [] for key in message}
    tree = {key: _encode(value, tensors[key]) for key, value in message.items()}
    return Frame(_JSON.encode(tree).encode(), tensors, tree)


def decode(frame: Frame) -> Message:
    """Return the message in a frame."""
    return {key: _decode(value, iter(frame.tensors[key])) for key, value in frame.tree.items()}


def _encode(value: Any, tensors: list[Tensor]) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if type(value) is list:
        return [_encode(item, tensors) for item in value]
    if isinstance(value, Tensor) and value.dtype in _DTYPE_NAMES and not value.is_sparse:
        tensors.append(value.detach())
        return {"tensor": [_DTYPE_NAMES[value.dtype], list(value.shape), memory_order(value)]}
    if isinstance(value, torch.dtype):
        return {"dtype": _DTYPE_NAMES[value]}
    if isinstance(value, torch.Size):
        return {"size": list(value)}
    if isinstance(value, Packed):
        return {"packed": _encode(list(vars(value).values()), tensors)}
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is tuple:
        return {"tuple": [_encode(item, tensors) for item in value]}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _encode(item, tensors) for key, item in value.items()}}
    raise LinkError(
        f"A {type(value).__name__} cannot cross the link: cut where only dense tensors, numbers "
        "and plain tuples, lists and dicts of them are passed on."
    )


def _decode(value: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(value, _PLAIN):
        return value
    match value:
        case list():
            return [_decode(item, tensors) for item in value]
        case {"tensor": _}:
            return next(tensors)
        case {"dtype": str(name)} if name in _DTYPES:
            return _DTYPES[name]
        case {"size": list(size)}:
            return torch.Size(size)
        case {"tuple": list(items)}:
            return tuple(_decode(items, tensors))
        case {"packed": [{"dtype": _}, list(), list(), bool(), list()] as fields}:
            return Packed(*_decode(fields, tensors))
        case {"dict": dict(items)}:
            return {key: _decode(item, tensors) for key, item in items.items()}
    raise LinkError("A frame is malformed: it holds a value of an unknown kind.")


def _tensor_specs(value: Any) -> Iterator[list[Any]]:
    match value:
        case {"tensor": spec}:
            yield spec
        case list(items) | {"tuple": list(items)} | {"packed": list(items)}:
            for item in items:
                yield from _tensor_specs(item)
        case {"dict": dict(items)}:
            yield from _tensor_specs(list(items.values()))


def memory_order(tensor: Tensor) -> list[int]:
    """Return the dimensions from outermost to innermost, so that channels-last stays so."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return list(range(tensor.dim()))
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def _buffer(tensor: Tensor) -> Any:
    flat = tensor.permute(memory_order(tensor)).resolve_conj().contiguous().cpu().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def _read(
    data: bytes, start: int, dtype: torch.dtype, shape: list[int], order: list[int]
) -> Tensor:
    size = math.prod(map(int, shape)) * dtype.itemsize
    if min(shape, default=0) < 0 or size > len(data) - start:
        raise ValueError("a tensor is larger than the frame")
    if sorted(order) != list(range(len(shape))):
        raise ValueError("a tensor's memory order does not fit its shape")
    stored = torch.empty([shape[dim] for dim in order], dtype=dtype)
    stored.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8, size, start)
    return stored.permute(sorted(range(len(order)), key=order.__getitem__)).detach()
