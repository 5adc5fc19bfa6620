"""The secret key that the sites share, and that the server never has."""

import functools
import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flwr_split.errors import ConfigError, SplitError
from flwr_split.privacy.ckks import DEGREE, Ciphertext, from_bytes, scheme, to_bytes

_TITLE, _VERSION = b"flwr-split site key, format ", b"1"
_MAX_FILE_BYTES = 2**20
# Averages often fall halfway between grid points, where rounding would show the noise's sign.
_ROUNDING_OFFSET = math.sqrt(2) - 1


class SiteKey:
    """A secret CKKS key, from `new`, `generate` or `load`. Threads may share it.

    Attributes
    ----------
    fingerprint : str
        A hash, by which the server can tell that all sites hold the same key.
    """

    def __init__(self, secret: bytes) -> None:
        seal, context = scheme().seal, scheme().context
        key = from_bytes(seal.SecretKey, secret)
        self._secret = secret
        self._encryptor = seal.Encryptor(context, key)
        self._decryptor = seal.Decryptor(context, key)
        self.fingerprint = _fingerprint(secret)

    @staticmethod
    def new() -> "SiteKey":
        """Make a key in memory, from the operating system's randomness."""
        return SiteKey(to_bytes(scheme().seal.KeyGenerator(scheme().context).secret_key()))

    @staticmethod
    def generate(path: str | Path) -> "SiteKey":
        """Make a key and save it."""
        key = SiteKey.new()
        key.save(path)
        return key

    @staticmethod
    def load(path: str | Path) -> "SiteKey":
        """Read a key file."""
        fix = "copy the file that `flwr-split keygen` made to every site, and name it in key-file."
        try:
            with Path(path).expanduser().open("rb") as file:
                title, _, rest = file.read(_MAX_FILE_BYTES).partition(b"\n")
        except OSError as error:
            raise ConfigError(f"The key {path} cannot be read ({error.strerror}): {fix}") from None
        if not title.startswith(_TITLE):
            raise ConfigError(f"{path} is not a key file: {fix}")
        if title.rstrip() != _TITLE + _VERSION:
            raise ConfigError(
                f"The key {path} is from another version of flwr-split: make a new one with "
                "`flwr-split keygen`."
            )
        fingerprint, _, secret = rest.partition(b"\n")
        if fingerprint != _fingerprint(secret).encode():
            raise ConfigError(f"The key {path} is damaged: {fix}")
        return _cached(secret)

    def save(self, path: str | Path) -> None:
        """Write the key to a new file that only its owner can read."""
        content = b"\n".join([_TITLE + _VERSION, self.fingerprint.encode(), self._secret])
        try:
            with open(Path(path).expanduser(), "xb", opener=_open_privately) as file:
                file.write(content)
        except FileExistsError:
            raise ConfigError(
                f"{path} exists already, and a key never replaces a file: choose another name."
            ) from None
        except OSError as error:
            raise ConfigError(
                f"{path} cannot be written ({error.strerror}): choose another place."
            ) from None

    def encrypt(self, polynomials: Iterable[Tensor], scale: float) -> Iterator[Ciphertext]:
        """Encrypt rows of `DEGREE` doubles for `pack`. A seed stands for half of each result."""
        for row in polynomials:
            yield self._encryptor.encrypt_symmetric(scheme().encode(row.numpy(), scale))

    def decrypt(self, ciphertexts: Sequence[Ciphertext], limit: float, grid: float) -> Tensor:
        """Return a row of `DEGREE` doubles for each ciphertext.

        Parameters
        ----------
        ciphertexts : sequence
        limit : float
            No true value is larger. Another key gives values all over the modulus, and raises.
        grid : float
            Values are rounded to multiples of this, since their exact noise would reveal the key.
        """
        rows, plaintext = np.empty((len(ciphertexts), DEGREE)), scheme().seal.Plaintext()
        for row, ciphertext in zip(rows, ciphertexts, strict=True):
            self._decryptor.decrypt(ciphertext, plaintext)
            row[:] = np.floor(scheme().decode(plaintext) / grid + _ROUNDING_OFFSET) * grid
            if not np.abs(row).max() <= limit:
                raise SplitError(
                    f"The key {self.fingerprint} does not open this data, which is damaged or was "
                    "encrypted with another key: give every site the same key-file."
                )
        return torch.from_numpy(rows)


_cached = functools.lru_cache(maxsize=4)(SiteKey)


def _fingerprint(secret: bytes) -> str:
    return hashlib.sha256(_TITLE + secret).hexdigest()[:16]


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
