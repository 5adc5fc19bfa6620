"""Decides which of a turn's tensors pass through which codec."""

import math
import random
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from flwr_split.errors import LinkError, one_line
from flwr_split.link.codecs import Codec, Float16, find_codec
from flwr_split.link.frames import MAX_FRAME_BYTES, Message, Packed, malformed, memory_order
from flwr_split.nested import find, replace

_KINDS = ("activations", "gradients")
_FEWEST_VALUES = 64
_MASKED = 9e3  # Additive masks are -10,000 or less, before rounding.
_LARGEST = 1e15  # Sums of squares stay finite.
_OFFSET = 64  # Standard deviations.
_NOISE_SHIFTS = 1 << 14


class Packer:
    """One end's side of a codec. `name` may give one for each kind, as in "int8/int4".

    Evaluation, and the model's outputs, never get less than 16 bits.
    """

    def __init__(self, name: str = "none", has_tail: bool = False, seed: int = 0) -> None:
        first, slash, second = name.partition("/")
        codecs = map(find_codec, (first, second if slash else first))
        self._coarse = dict(zip(_KINDS, codecs, strict=True))
        self._fine = {kind: codec and Float16() for kind, codec in self._coarse.items()}
        self._is_lossy = any(self._coarse.values())
        self._has_tail = has_tail
        self._random = random.Random(seed)
        self._pool = torch.empty(0)

    def request(self, request: Message, exact: Collection[int] = ()) -> Message:
        """Pack a client's request, but for the activations at the `exact` positions."""
        if not self._is_lossy:
            return request
        return self._pack(request, ("call" in request, self._has_tail), exact)

    def answer(self, serve: Callable[[Message], Message], request: Message) -> Message:
        """Return the packed reply to a packed request."""
        if not self._is_lossy:
            return serve(request)
        return self._pack(serve(self.unpack(request)), ("call" in request and self._has_tail, True))

    def unpack(self, message: Message) -> Message:
        """Return a message with its tensors restored."""
        kinds = [kind for kind in _KINDS if self._is_lossy and kind in message]
        packed = find([message[kind] for kind in kinds], Packed)
        if sum(_unpacked_bytes(p.shape, p.dtype) for p in packed) > MAX_FRAME_BYTES:
            raise LinkError(
                f"A frame's tensors unpack to more than the limit of {MAX_FRAME_BYTES:,} bytes: "
                "use smaller batches, or cut where less crosses."
            )
        for kind in kinds:
            message[kind] = replace(message[kind], Packed, lambda p: self._restore(p, kind))  # noqa: B023
        return message

    def _pack(
        self, message: Message, coarse: tuple[bool, bool], exact: Collection[int] = ()
    ) -> Message:
        message = dict(message)
        for kind, is_coarse in zip(_KINDS, coarse, strict=True):
            if kind in message:
                message[kind] = [
                    value if place in exact else self._shrink_all(value, kind, is_coarse)
                    for place, value in enumerate(message[kind])
                ]
        return message

    def _shrink_all(self, value: Any, kind: str, coarse: bool) -> Any:
        codec = self._codec(kind, coarse)

        def shrink(tensor: Tensor) -> Tensor | Packed:
            if not codec or not tensor.is_floating_point() or tensor.numel() < _FEWEST_VALUES:
                return tensor
            values = tensor.detach().float().contiguous()
            if _must_stay(values, kind) or (not coarse and _has_an_offset(values)):
                return tensor
            parts = codec.encode(values, self._noise(values) if kind == "gradients" else None)
            if not (isinstance(parts, list) and all(isinstance(part, Tensor) for part in parts)):
                raise LinkError(f"{type(codec).__name__}.encode must return a list of tensors.")
            if sum(part.nbytes for part in parts) >= tensor.nbytes:
                return tensor
            return Packed(tensor.dtype, list(tensor.shape), memory_order(tensor), coarse, parts)

        return replace(value, Tensor, shrink)

    def _restore(self, packed: Packed, kind: str) -> Tensor:
        codec = self._codec(kind, packed.coarse)
        if not codec or not packed.dtype.is_floating_point or 0 in packed.shape:
            raise malformed("it packs a tensor that it should not")
        try:
            values = codec.decode(packed.parts, torch.Size(packed.shape))
            if list(values.shape) != packed.shape:
                raise LinkError("it must return the shape that it is given")
            if packed.dtype == torch.float16:  # Rounding up must not overflow.
                values = values.clamp(*(sign * torch.finfo(packed.dtype).max for sign in (-1, 1)))
            restored = torch.empty_permuted(
                packed.shape, packed.order, dtype=packed.dtype, device=values.device
            )
            return restored.copy_(values)
        except Exception as error:
            why = one_line(error).rstrip(".")
            raise malformed(f"{type(codec).__name__}.decode failed on it ({why})") from error

    def _codec(self, kind: str, coarse: bool) -> Codec | None:
        return (self._coarse if coarse else self._fine)[kind]

    def _noise(self, like: Tensor) -> Tensor:
        """Return a random window of one pool, which costs far less than new draws."""
        count = like.numel()
        if len(self._pool) < count + _NOISE_SHIFTS:
            generator = torch.Generator().manual_seed(self._random.getrandbits(63))
            self._pool = torch.rand(count + _NOISE_SHIFTS, generator=generator)
        self._pool = self._pool.to(like.device)
        return self._pool.narrow(0, self._random.randrange(_NOISE_SHIFTS), count).view_as(like)


def _unpacked_bytes(shape: list[int], dtype: torch.dtype) -> int:
    """Codecs work in float32, whatever the tensor's own dtype."""
    return math.prod(shape) * max(dtype.itemsize, 4)


def _has_an_offset(values: Tensor) -> bool:
    """Whether rows differ by little beside their size, as predictions of air pressure do."""
    if values.dim() != 2:
        return False
    spread, mean = torch.std_mean(values, 0, correction=0)
    return bool((mean.abs() > _OFFSET * spread).any())


def _must_stay(values: Tensor, kind: str) -> bool:
    """Whether a tensor has overflowed, is a mask, or has had one added."""
    low, high = torch.stack(values.aminmax()).tolist()
    if not max(high, -low) < _LARGEST:
        return True
    if kind == "gradients":
        return False
    if low <= -_MASKED:
        return True
    glimpse = values[(0,) * (values.dim() - 1)]
    return low < high and all(((part == low) | (part == high)).all() for part in (glimpse, values))
