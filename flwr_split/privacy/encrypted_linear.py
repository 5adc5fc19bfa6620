"""A linear layer whose weights, inputs and gradients the server only ever holds encrypted.

A request's `op` is "sealed-upload", "sealed-forward" (with `activations`), "sealed-backward" (with
`gradients`) or "sealed-update". Any of them may bring `weights`, which the server adds first. The
bias is one more column of the weights.

No product can wrap round the modulus. A site scales each row that it sends to norm 1, so a
coefficient of a product is at most the square root of 2 times the norm of the weights. Each update
has a norm of at most `MAX_NORM`. After 64 of them, every reply brings the `weights`, until a site
reports that it has `checked` that their norm is within `MAX_NORM` too. So a site accepts only
products with weights of norm 2^16 or less, and the modulus holds 2^17 at the two factors' scale.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flwr_split.errors import ConfigError, SplitError
from flwr_split.privacy.ckks import Ciphertext, malformed, pack, scheme, unpack
from flwr_split.privacy.keys import SiteKey
from flwr_split.privacy.tiling import Direction, Tiling

MAX_WEIGHTS = 2**19
MAX_FEATURES = 2**14
MAX_NORM = 2.0**10
"""The largest Euclidean norm of weight and bias together, and of one update to them."""

_SCALE = 2.0**37
_CHECK_EVERY = 64
_MAX_PRODUCT = 1.5 * _CHECK_EVERY * MAX_NORM
_MAX_DRIFT = 2.0**50  # Beyond the reach of updates, and below what a wrong key gives.
_PRODUCT_GRID, _WEIGHT_GRID = 2.0**-22, 2.0**-24  # The noise starts near 2^-32 and 2^-35.
_MAX_CIPHERTEXTS = 1024  # Of a batch or its product in one message.
_PRODUCTS = {"sealed-forward": "activations", "sealed-backward": "gradients"}

_Message = dict[str, Any]


class _Layer:
    """What the sites and the server both know: the layer's size, and how its weights are stored."""

    def __init__(self, in_features: int, out_features: int, bias: bool) -> None:
        fits = all(0 < size <= MAX_FEATURES for size in (in_features, out_features))
        if not fits or in_features * out_features > MAX_WEIGHTS:
            raise ConfigError(
                f"A layer from {in_features:,} inputs to {out_features:,} outputs cannot be "
                f"encrypted: keep it to {MAX_WEIGHTS:,} weights and {MAX_FEATURES:,} inputs or "
                "outputs, for example as a TRL's core of lower rank."
            )
        self.inputs, self.outputs, self.bias = in_features, out_features, bias
        self.size = [in_features, out_features, int(bias)]
        self.tiling = Tiling(out_features, in_features + bias)
        self.directions = {"activations": self.tiling.forward, "gradients": self.tiling.backward}

    def join(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return weight and bias as one matrix."""
        shapes = tuple(weight.shape), None if bias is None else tuple(bias.shape)
        expected = (self.outputs, self.inputs), (self.outputs,) if self.bias else None
        if shapes != expected:
            raise SplitError(f"The encrypted weight and bias have shapes {expected}, not {shapes}.")
        return torch.column_stack([_double(part) for part in (weight, bias) if part is not None])

    def read(self, blob: object, counters: int = 0) -> tuple[list[int], list[Ciphertext]]:
        """Return the counters and tiles of an update, or of the server's state."""
        header, tiles = unpack(blob, len(self.size) + counters, _SCALE)
        if header[: len(self.size)] != self.size or len(tiles) != self.tiling.count:
            raise malformed("it holds the weights of another layer")
        return header[len(self.size) :], tiles

    def open(self, key: SiteKey, state: object) -> tuple[Tensor, int]:
        """Return the matrix in the server's state, if in range, and its count of updates."""
        (updates, _), tiles = self.read(state, counters=2)
        matrix = self.tiling.gather(key.decrypt(tiles, _MAX_DRIFT, _WEIGHT_GRID))
        _check_norm(matrix, "The encrypted weights")
        return matrix, updates


class EncryptedLinear:
    """A site's end of the layer. One thread uses it at a time.

    Each value of a result is within about 2^-22 of its input row's norm, however small that is.

    Parameters
    ----------
    key : SiteKey
    request : callable
        Takes a message to `EncryptedWeights.answer`, and returns the reply.
    in_features, out_features : int
    bias : bool
    """

    def __init__(
        self,
        key: SiteKey,
        request: Callable[[_Message], _Message],
        in_features: int,
        out_features: int,
        bias: bool,
    ) -> None:
        self._key, self._request = key, request
        self._layer = _Layer(in_features, out_features, bias)
        self._pending: Tensor | None = None
        self._checked: int | None = None

    def upload(self, weight: Tensor, bias: Tensor | None) -> None:
        """Give the server its first weights, once in a run."""
        matrix = self._layer.join(weight, bias)
        _check_norm(matrix, "The initial weights")
        self._request({"op": "sealed-upload", "weights": self._encrypt(matrix)})

    def forward(self, activations: Tensor) -> Tensor:
        """Return `activations @ weight.T + bias`, outside autograd."""
        return self._multiply(
            "sealed-forward", activations, self._layer.inputs, self._layer.outputs
        )

    def backward(self, gradients: Tensor) -> Tensor:
        """Return `gradients @ weight`."""
        return self._multiply("sealed-backward", gradients, self._layer.outputs, self._layer.inputs)

    def update(self, delta_weight: Tensor, delta_bias: Tensor | None) -> None:
        """Add to the weights, at the start of the next request."""
        delta = self._layer.join(delta_weight, delta_bias)
        if self._pending is not None:
            delta += self._pending
        _check_norm(delta, "The changes to the encrypted weights")
        self._pending = delta

    def flush(self) -> None:
        """Send the update that is waiting, if there is one."""
        if self._pending is not None:
            self._send({"op": "sealed-update"})

    def _multiply(self, op: str, batch: Tensor, columns: int, results: int) -> Tensor:
        kind = _PRODUCTS[op]
        if batch.dim() != 2 or batch.size(1) != columns or not batch.is_floating_point():
            raise SplitError(
                f"The encrypted layer takes {kind} as floating-point rows of {columns}, not as "
                f"{batch.dtype} of shape {tuple(batch.shape)}."
            )
        if not len(batch):
            return batch.new_zeros(0, results)
        rows, direction = _double(batch), self._layer.directions[kind]
        if kind == "activations" and self._layer.bias:
            rows = F.pad(rows, (0, 1), value=1.0)
        norms = rows.norm(dim=1, keepdim=True)
        _check_finite(norms, f"The {kind} for the encrypted layer")
        rows = rows / norms.where(norms > 0, 1.0)
        parts = []
        for part in rows.split(_max_groups(direction) * len(direction.sent)):
            polynomials = direction.spread(part)
            reply = self._send({"op": op, kind: pack(self._key.encrypt(polynomials, _SCALE))})
            _, products = unpack(reply.get(kind))
            if len(products) * len(direction.tiles[0]) != len(polynomials) * len(direction.tiles):
                raise malformed("the reply does not fit the batch")
            parts.append(direction.gather(self._key.decrypt(products, _MAX_PRODUCT, _PRODUCT_GRID)))
        result = (torch.cat(parts)[: len(batch), :results] * norms).to(batch)
        _check_finite(result, f"The {kind} from the encrypted layer")
        return result

    def _send(self, message: _Message) -> _Message:
        if self._pending is not None:
            message["weights"] = self._encrypt(self._pending)
        if self._checked is not None:
            message["checked"] = self._checked
        self._pending = self._checked = None
        reply = self._request(message)
        if "weights" in reply:
            _, self._checked = self._layer.open(self._key, reply["weights"])
        return reply

    def _encrypt(self, matrix: Tensor) -> Tensor:
        return pack(self._key.encrypt(self._layer.tiling.spread(matrix), _SCALE), *self._layer.size)


class EncryptedWeights:
    """The server's end of the layer. It has no key, and threads may share it.

    Parameters
    ----------
    in_features, out_features : int
    bias : bool
    blob : Tensor, optional
        An earlier `state()`. Without it, a site has to upload the weights.
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool, blob: Tensor | None = None
    ) -> None:
        self._layer = _Layer(in_features, out_features, bias)
        self._lock = threading.RLock()
        counters, self._tiles = ([0, 0], []) if blob is None else self._layer.read(blob, counters=2)
        self._updates, self._checked = counters

    @property
    def uploaded(self) -> bool:
        """Whether there are weights yet."""
        return bool(self._tiles)

    def answer(self, message: _Message) -> _Message:
        """Answer an `EncryptedLinear`. A request that raises changes nothing."""
        op = message.get("op")
        if op not in ("sealed-upload", "sealed-update", *_PRODUCTS):
            raise malformed("it asks for an unknown operation")
        with self._lock:
            if op == "sealed-upload":
                if self.uploaded:
                    raise SplitError("The encrypted layer has its weights: upload them only once.")
                _, self._tiles = self._layer.read(message.get("weights"))
                return {}
            tiles, updates, checked = self._current(), self._updates, message.get("checked", 0)
            if type(checked) is not int or checked > updates:
                raise malformed("it vouches for updates that were never made")
            if "weights" in message or op == "sealed-update":
                _, deltas = self._layer.read(message.get("weights"))
                tiles, updates = list(map(scheme().add, tiles, deltas)), updates + 1
            reply = {}
            if kind := _PRODUCTS.get(op):
                reply[kind] = _products(self._layer.directions[kind], message.get(kind), tiles)
            self._tiles, self._updates, self._checked = tiles, updates, max(checked, self._checked)
            if self._updates - self._checked >= _CHECK_EVERY:
                reply["weights"] = self.state()
            return reply

    def state(self) -> Tensor:
        """Return the encrypted weights as a uint8 tensor."""
        with self._lock:
            return pack(self._current(), *self._layer.size, self._updates, self._checked)

    def _current(self) -> list[Ciphertext]:
        if not self.uploaded:
            raise SplitError("The encrypted layer has no weights yet: a site has to upload them.")
        return self._tiles


def open_weights(
    key: SiteKey, blob: Tensor, in_features: int, out_features: int, bias: bool
) -> tuple[Tensor, Tensor | None]:
    """Decrypt an `EncryptedWeights.state()` into a float32 weight and bias."""
    matrix = _Layer(in_features, out_features, bias).open(key, blob)[0].float()
    return matrix[:, :in_features].contiguous(), matrix[:, -1].clone() if bias else None


def _products(direction: Direction, blob: object, tiles: list[Ciphertext]) -> Tensor:
    _, batch = unpack(blob, scale=_SCALE)
    size = len(direction.tiles[0])
    if len(batch) % size or not 0 < len(batch) // size <= _max_groups(direction):
        raise malformed("the batch does not fit the layer")
    return pack(
        scheme().dot(batch[start : start + size], [tiles[index] for index in indices])
        for start in range(0, len(batch), size)
        for indices in direction.tiles
    )


def _max_groups(direction: Direction) -> int:
    return max(1, _MAX_CIPHERTEXTS // max(len(direction.tiles), len(direction.tiles[0])))


def _double(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


def _check_norm(matrix: Tensor, what: str) -> None:
    if not matrix.norm() <= MAX_NORM:
        raise SplitError(
            f"{what} are out of range, with a norm that is not finite or is above {MAX_NORM:,.0f}: "
            "lower the learning rate, or rescale the data."
        )


def _check_finite(tensor: Tensor, what: str) -> None:
    if not tensor.isfinite().all():
        raise SplitError(
            f"{what} are out of range, with a value that overflows or is not a number: lower the "
            "learning rate, or rescale the data."
        )
