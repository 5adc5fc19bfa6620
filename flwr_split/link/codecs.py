"""Lossy encodings of activations and gradients."""

import pkgutil
import re
from abc import ABC, abstractmethod

import numpy as np
import torch
import zstandard
from numpy.typing import NDArray
from torch import Tensor

from flwr_split.errors import ConfigError, LinkError, one_line

_TINY = 1e-30
# Short matches in noisy levels cost more than they save.
_MOSTLY_HUFFMAN = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)


class Codec(ABC):
    """Turns a finite, contiguous float32 tensor into smaller ones, and back."""

    @abstractmethod
    def encode(self, values: Tensor, noise: Tensor | None) -> list[Tensor]:
        """Return what travels, and leave `values` unchanged.

        A gradient comes with `noise`, uniform in [0, 1) and of the same shape, so that it can be
        rounded without bias.
        """

    @abstractmethod
    def decode(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        """Return the values that `encode`'s result stands for."""


class Float16(Codec):
    """Half precision, scaled so that small gradients survive and large values do not overflow."""

    def encode(self, values: Tensor, noise: Tensor | None) -> list[Tensor]:
        """Return the halves and their scale."""
        scale = (values.abs().amax().clamp_min(_TINY).log2().ceil() - 14).exp2()
        return [(values / scale).half(), scale]

    def decode(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        """Return the values."""
        return parts[0].float().mul_(parts[1])


class BFloat16(Codec):
    """The upper half of each float32."""

    def encode(self, values: Tensor, noise: Tensor | None) -> list[Tensor]:
        """Return the rounded values."""
        return [values.bfloat16()]

    def decode(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        """Return the values."""
        return parts[0]


class Integers(Codec):
    """A fixed number of bits for each value.

    An activation's levels span its channel. A gradient's are centred on zero, and span one
    sample's channel, because samples differ by orders of magnitude.
    """

    def __init__(self, bits: int) -> None:
        self._bits = bits

    def encode(self, values: Tensor, noise: Tensor | None) -> list[Tensor]:
        """Return the levels as bit planes, their step and, for activations, the lowest value."""
        top = 2**self._bits - 1
        if noise is None:
            low, high = (f(values, _across(values), True) for f in (torch.amin, torch.amax))
            step = ((high - low) / top).clamp_min_(_TINY)
            levels, scales = (values - low).div_(step).round_(), [step, low]
        else:
            within = list(range(2, values.dim())) if values.dim() > 3 else [-1]
            # The margin makes up for the rounding of the step.
            step = (values.abs().amax(within, True) * (1.01 / (top // 2)) + _TINY).bfloat16()
            levels, scales = _round(values, step, noise).add_(top // 2), [step]
        codes = _bytes(levels.clamp_(0, top))
        planes = np.stack([np.packbits(codes & (1 << bit)) for bit in range(self._bits)])
        return [torch.from_numpy(planes), *scales]

    def decode(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        """Return the values."""
        planes, step, *low = parts
        if planes.shape != (self._bits, -(-shape.numel() // 8)):
            raise LinkError("the bit planes do not fit the shape")
        bits = np.unpackbits(planes.numpy(), 1, shape.numel())
        codes = sum(plane * np.uint8(1 << bit) for bit, plane in enumerate(bits))
        levels = torch.from_numpy(codes).to(step.device).view(shape).float()
        if low:
            return levels.mul_(step).add_(low[0])
        return levels.sub_(2 ** (self._bits - 1) - 1).mul_(step.float())


class TopK(Codec):
    """The largest `share` of each sample's values, in bfloat16. The others become zero."""

    def __init__(self, share: float) -> None:
        self._share = share

    def encode(self, values: Tensor, noise: Tensor | None) -> list[Tensor]:
        """Return a compressed map of the kept places, and their values."""
        rows = values.reshape(len(values) if values.dim() > 1 else 1, -1).cpu().numpy()
        sizes, count = np.abs(rows), max(1, round(rows.shape[1] * self._share))
        kept = np.zeros(rows.shape, bool)
        np.put_along_axis(kept, np.argpartition(sizes, -count)[:, -count:], True, 1)
        return [_deflate(np.packbits(kept)), torch.from_numpy(rows[kept]).bfloat16()]

    def decode(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        """Return the values."""
        count = shape.numel()
        kept = np.unpackbits(_inflate(parts[0], -(-count // 8)), count=count).view(bool)
        values = np.zeros(count, np.float32)
        values[np.flatnonzero(kept)] = parts[1].float().numpy()
        return torch.from_numpy(values).view(shape)


class Compact(Codec):
    """Coarse, even steps and entropy coding: rare large values get bits that zeros do not need.

    Each channel's step is a multiple of its spread.
    """

    activation_step = 0.5
    gradient_step = 2.0

    def encode(self, values: Tensor, noise: Tensor | None) -> list[Tensor]:
        """Return the compressed levels and each channel's step."""
        across = _across(values)
        centred = values if noise is not None else values - values.mean(across, True)
        spread = centred.square().mean(across, True).sqrt_()
        step = spread * (self.activation_step if noise is None else self.gradient_step)
        step = step.clamp_min_(values.abs().amax(across, True) / 125 + _TINY).bfloat16()
        signed = _round(values, step, noise).to(torch.int8).cpu().numpy().ravel()
        codes = np.zeros(len(signed) + len(signed) % 2, np.uint8)
        codes[: len(signed)] = (signed + signed) ^ (signed >> 7)  # 0, -1, 1, -2 become 0, 1, 2, 3.
        # Two neighbours share a byte, so that a value can take less than a bit.
        pairs = codes.view("<u2")
        low, high = (pairs & 15) | (pairs >> 4 & 240), (pairs >> 4 & 15) | (pairs >> 8 & 240)
        return [_deflate(low.astype(np.uint8)), _deflate(high.astype(np.uint8)), step]

    def decode(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        """Return the values."""
        count = shape.numel()
        low, high = (_inflate(part, -(-count // 2)).astype("<u2") for part in parts[:2])
        pairs = (low & 15) | (low & 240) << 4 | (high & 15) << 4 | (high & 240) << 8
        codes = pairs.view(np.uint8)[:count]
        signed = (codes >> 1).view(np.int8) ^ -(codes & 1).view(np.int8)
        return torch.from_numpy(signed).to(parts[2].device).view(shape).float().mul_(parts[2])


def find_codec(name: str) -> Codec | None:
    """Return the codec with a name, or None for "none"."""
    if name == "none":
        return None
    if named := {"fp16": Float16(), "bf16": BFloat16(), "compact": Compact()}.get(name):
        return named
    if re.fullmatch("int[2-8]", name):
        return Integers(int(name[3]))
    if re.fullmatch(r"top-?k(:0?\.0*[1-9]\d*)?", name):
        return TopK(float(name.partition(":")[2] or 0.1))
    problem = ""
    if ":" in name and not name.startswith(("topk:", "top-k:")):
        try:
            if isinstance(codec := pkgutil.resolve_name(name)(), Codec):
                return codec
        except Exception as error:
            problem = f" ({one_line(error)})"
    raise ConfigError(
        f"There is no codec {name!r}{problem}: use none, fp16, bf16, int8 down to int2, topk:0.1, "
        "compact, or your subclass of Codec as package.module:Class."
    )


def _across(values: Tensor) -> list[int]:
    """Return all dimensions but that of the channels: the second of an image, or else the last."""
    channels = 1 if values.dim() > 3 else values.dim() - 1
    return [dim for dim in range(values.dim()) if dim != channels] or [0]


def _round(values: Tensor, step: Tensor, noise: Tensor | None) -> Tensor:
    levels = values / step.float()
    return levels.round_() if noise is None else levels.add_(noise).floor_()


def _bytes(levels: Tensor) -> NDArray[np.uint8]:
    return levels.to(torch.uint8).cpu().numpy().ravel()


def _deflate(data: NDArray[np.uint8]) -> Tensor:
    packed = zstandard.ZstdCompressor(compression_params=_MOSTLY_HUFFMAN).compress(data.data)
    return torch.frombuffer(bytearray(packed), dtype=torch.uint8)


def _inflate(packed: Tensor, size: int) -> NDArray[np.uint8]:
    """Return exactly `size` bytes. The decompressor stops at the size that the data declare."""
    data = packed.numpy().data
    if zstandard.frame_content_size(data) != size:
        raise LinkError("the compressed data do not fit the shape")
    return np.frombuffer(zstandard.ZstdDecompressor().decompress(data), np.uint8)
