"""The half of CKKS that needs no key: fixed parameters, arithmetic, and ciphertexts as bytes.

This uses the Microsoft SEAL inside TenSEAL. A ciphertext holds the `DEGREE` coefficients of a
polynomial modulo X^DEGREE + 1. Times the ciphertext's scale, each must stay below 2^91 in size.
"""

import functools
import os
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flwr_split.errors import SplitError, require

Ciphertext = Any

DEGREE = 4096
_PRIME_BITS = [60, 32, 17]  # SEAL keeps the last for keys; 128-bit security allows 109 in all.
_SEAL_HEADER = struct.Struct("<8xQ")  # It ends with the object's size.
_IN_MEMORY = hasattr(os, "memfd_create") and Path("/proc/self/fd").is_dir()

# Slot j is the polynomial's value at z^(3^j), where z = exp(i pi / DEGREE).
_SLOTS = np.array([pow(3, j, 2 * DEGREE) // 2 for j in range(DEGREE // 2)])
_TWIST = np.exp(1j * np.pi * np.arange(DEGREE) / DEGREE)


class Scheme:
    """SEAL's objects for the fixed parameters. They hold no key, and threads may share them."""

    def __init__(self) -> None:
        require("tenseal", "he")
        self.seal = seal = require("tenseal.sealapi", "he")
        parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.CKKS)
        parameters.set_poly_modulus_degree(DEGREE)
        parameters.set_coeff_modulus(seal.CoeffModulus.Create(DEGREE, _PRIME_BITS))
        self.context = seal.SEALContext(parameters, True, seal.SEC_LEVEL_TYPE.TC128)
        self._encoder = seal.CKKSEncoder(self.context)
        self._evaluator = seal.Evaluator(self.context)

    def encode(self, coefficients: NDArray[np.float64], scale: float) -> Any:
        """Return the plaintext with these coefficients. SEAL takes a polynomial by its slots."""
        slots = np.fft.ifft(coefficients * _TWIST, norm="forward")[_SLOTS]
        plaintext = self.seal.Plaintext()
        self._encoder.encode(slots.tolist(), scale, plaintext)
        return plaintext

    def decode(self, plaintext: Any) -> NDArray[np.float64]:
        """Return a plaintext's coefficients."""
        values = np.zeros(DEGREE, complex)
        try:
            values[_SLOTS] = self._encoder.decode_complex(plaintext)
        except ValueError as error:
            raise malformed(f"SEAL cannot decode it ({error})") from None
        return 2 * (np.fft.fft(values, norm="forward") * _TWIST.conj()).real

    def add(self, first: Ciphertext, second: Ciphertext) -> Ciphertext:
        """Return the sum."""
        return self._evaluate(self._evaluator.add, first, second)

    def dot(self, left: Iterable[Ciphertext], right: Iterable[Ciphertext]) -> Ciphertext:
        """Return the sum of the polynomials' products, less the low 32 bits, which are noise."""
        pairs = zip(left, right, strict=True)
        products = (self._evaluate(self._evaluator.multiply, *pair) for pair in pairs)
        return self._evaluate(self._evaluator.rescale_to_next, functools.reduce(self.add, products))

    def times(self, ciphertext: Ciphertext, numerator: int, denominator: int) -> Ciphertext:
        """Multiply by a positive fraction. The scale grows by the denominator."""
        factor = self.seal.Plaintext()
        self._encoder.encode(numerator / denominator, float(denominator), factor)
        return self._evaluate(self._evaluator.multiply_plain, ciphertext, factor)

    def _evaluate(self, operation: Any, *operands: Any) -> Ciphertext:
        result = self.seal.Ciphertext()
        try:
            operation(*operands, result)
        except (ValueError, RuntimeError) as error:
            raise malformed(f"SEAL cannot compute with it ({error})") from None
        return result


@functools.cache
def scheme() -> Scheme:
    """Return the process's one `Scheme`."""
    return Scheme()


def malformed(why: str) -> SplitError:
    """Return the error for encrypted data that is not what it should be."""
    return SplitError(
        f"Encrypted data is malformed, because {why}: give the server and every site the same "
        "model and the same version of flwr-split."
    )


def to_bytes(item: Any) -> bytes:
    """Serialize one of SEAL's objects."""
    with _scratch_file() as path:
        item.save(str(path))
        return path.read_bytes()


def from_bytes(kind: Any, data: bytes | memoryview) -> Any:
    """Read one of SEAL's objects, which SEAL checks against the parameters."""
    item = kind()
    with _scratch_file() as path:
        path.write_bytes(data)
        try:
            item.load(scheme().context, str(path))
        except (ValueError, RuntimeError) as error:
            raise malformed(f"SEAL cannot read it ({error})") from None
    return item


def pack(ciphertexts: Iterable[Ciphertext], *header: int) -> Tensor:
    """Return a blob: a uint8 tensor that holds some whole numbers, then the ciphertexts."""
    parts = [struct.pack(f"<{len(header)}Q", *header), *map(to_bytes, ciphertexts)]
    return torch.from_numpy(np.frombuffer(bytearray().join(parts), np.uint8))


def unpack(
    blob: object, numbers: int = 0, scale: float | None = None
) -> tuple[list[int], list[Ciphertext]]:
    """Return a blob's first `numbers` numbers and its ciphertexts.

    With a `scale`, the ciphertexts must be as a site encrypts them at that scale, or sums of such.
    """
    if not isinstance(blob, Tensor) or blob.dtype != torch.uint8 or blob.dim() != 1:
        raise malformed("it is not a row of bytes")
    data, ciphertexts = blob.cpu().contiguous().numpy().data, []
    try:
        header, start = list(struct.unpack_from(f"<{numbers}Q", data)), 8 * numbers
        while start < len(data):
            (size,) = _SEAL_HEADER.unpack_from(data, start)
            ciphertexts.append(from_bytes(scheme().seal.Ciphertext, data[start : start + size]))
            start += size
    except struct.error:
        raise malformed("it is cut short") from None
    if not all(item.is_ntt_form() and not item.is_transparent() for item in ciphertexts):
        raise malformed("it holds something that is not a ciphertext")
    fresh = (scale, 2, scheme().context.first_parms_id())
    if scale and any((item.scale, item.size(), item.parms_id()) != fresh for item in ciphertexts):
        raise malformed("it was made for something else, or has been averaged already")
    return header, ciphertexts


@contextmanager
def _scratch_file() -> Iterator[Path]:
    """Yield a private file, in memory on Linux: TenSEAL saves SEAL's objects only to paths."""
    if _IN_MEMORY:
        with os.fdopen(os.memfd_create("seal"), "rb", buffering=0) as file:
            yield Path(f"/proc/self/fd/{file.fileno()}")
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, "seal")
