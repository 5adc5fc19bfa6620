"""The one encoding of everything that crosses a link: a JSON header and raw tensor buffers.

A message is a dict. Its values may nest lists, tuples, dicts, sizes, dtypes, plain scalars and
tensors. On the wire a frame is the header's length (4 bytes, little-endian), the header, and
each tensor's bytes in the order in which the header names them.
"""

import itertools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flwr_split.errors import LinkError

Message = dict[str, Any]

MAX_FRAME_BYTES = 2**31 - 1
MAX_HEADER_BYTES = 2**24
MAX_TENSORS = 2**16
MAX_DEPTH = 64
MAX_DIMENSIONS = 32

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
        tensors = [tensor for group in self.tensors.values() for tensor in group]
        check_size(self.overhead + sum(t.nbytes for t in tensors), len(self.header), len(tensors))
        length = len(self.header).to_bytes(_LENGTH_BYTES, "little")
        return b"".join([length, self.header, *map(_buffer, tensors)])

    @classmethod
    def from_bytes(cls, data: bytes | memoryview) -> "Frame":
        """Read a frame. All of its header is checked before any tensor is allocated."""
        start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        if start > len(data):
            raise malformed("it is shorter than its header")
        check_size(len(data), start - _LENGTH_BYTES)
        header = bytes(data[_LENGTH_BYTES:start])
        try:
            tree = json.loads(header)
        except (ValueError, RecursionError):
            tree = None
        if not isinstance(tree, dict):
            raise malformed("its header is not a JSON object")
        layouts: dict[str, list[_Layout]] = {key: [] for key in tree}
        for key, value in tree.items():
            _decode(value, lambda spec: layouts[key].append(_layout(spec)))  # noqa: B023
        sizes = [layout.nbytes for group in layouts.values() for layout in group]
        check_size(len(data), tensors=len(sizes))
        if start + sum(sizes) != len(data):
            raise malformed("its length does not match its header")
        tensors: dict[str, list[Tensor]] = {key: [] for key in tree}
        for key, group in layouts.items():
            for layout in group:
                tensors[key].append(_read(data, start, layout))
                start += layout.nbytes
        return cls(header, tensors, tree)


class _Layout(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    order: list[int]
    nbytes: int


def check_size(size: int, header: int = 0, tensors: int = 0) -> None:
    """Refuse a frame with too many bytes in all or in its header, or with too many tensors."""
    for count, limit, what in (
        (size, MAX_FRAME_BYTES, "bytes"),
        (header, MAX_HEADER_BYTES, "bytes in its header"),
        (tensors, MAX_TENSORS, "tensors"),
    ):
        if count > limit:
            raise LinkError(
                f"A frame has {count:,} {what}, and the limit is {limit:,}: use smaller batches, "
                "or cut where less crosses."
            )


def malformed(why: str) -> LinkError:
    """Return the error for a frame that no peer should have sent."""
    return LinkError(f"A frame is malformed: {why}.")


def encode(message: Message) -> Frame:
    """Encode a message. Its tensors are detached, not copied."""
    tensors: dict[str, list[Tensor]] = {key: [] for key in message}
    tree = {key: _encode(value, tensors[key]) for key, value in message.items()}
    return Frame(_JSON.encode(tree).encode(), tensors, tree)


def decode(frame: Frame) -> Message:
    """Return the message in a frame."""
    tensors = itertools.chain(*frame.tensors.values())
    return {key: _decode(value, lambda _: next(tensors)) for key, value in frame.tree.items()}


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


def _decode(value: Any, tensor_for: Callable[[Any], Any], depth: int = 0) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if depth >= MAX_DEPTH:
        raise malformed(f"its values nest more than {MAX_DEPTH} deep")
    if isinstance(value, list):
        return [_decode(item, tensor_for, depth + 1) for item in value]
    match value:
        case {"tensor": spec}:
            return tensor_for(spec)
        case {"dtype": str(name)} if name in _DTYPES:
            return _DTYPES[name]
        case {"size": list(size)} if all(type(n) is int and abs(n) < 2**63 for n in size):
            return torch.Size(size)
        case {"tuple": list(items)}:
            return tuple(_decode(items, tensor_for, depth))
        case {"packed": [{"dtype": name}, shape, order, bool(coarse), list(parts)]} if all(
            isinstance(part, dict) and "tensor" in part for part in parts
        ):
            dtype = _layout([name, shape, order]).dtype
            return Packed(dtype, shape, order, coarse, _decode(parts, tensor_for, depth))
        case {"dict": dict(items)}:
            return {key: _decode(item, tensor_for, depth + 1) for key, item in items.items()}
    raise malformed("it holds a value of an unknown kind")


def _layout(spec: Any) -> _Layout:
    match spec:
        case [str(name), list(shape), list(order)] if (
            name in _DTYPES
            and len(shape) <= MAX_DIMENSIONS
            and all(type(n) is int and n >= 0 for n in shape + order)
            and sorted(order) == list(range(len(shape)))
            and math.prod(filter(None, shape)) <= MAX_FRAME_BYTES  # Of an empty tensor too.
        ):
            return _Layout(_DTYPES[name], shape, order, math.prod(shape) * _DTYPES[name].itemsize)
    raise malformed("a tensor has an impossible dtype, shape or memory order")


def memory_order(tensor: Tensor) -> list[int]:
    """Return the dimensions from outermost to innermost, so that channels-last stays so."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return list(range(tensor.dim()))
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def _buffer(tensor: Tensor) -> Any:
    flat = tensor.permute(memory_order(tensor)).resolve_conj().contiguous().cpu().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def _read(data: bytes | memoryview, start: int, layout: _Layout) -> Tensor:
    dtype, shape, order, nbytes = layout
    source = np.frombuffer(data, np.uint8, nbytes, start)
    if dtype == torch.bool and source.max(initial=0) > 1:
        raise malformed("a boolean is neither 0 nor 1")
    stored = torch.empty([shape[dim] for dim in order], dtype=dtype)
    stored.view(-1).view(torch.uint8).numpy()[:] = source
    return stored.permute(sorted(range(len(order)), key=order.__getitem__)).detach()
