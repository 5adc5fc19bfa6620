"""Counts the bytes that cross between clients and the server."""

from collections import Counter
from dataclasses import dataclass, field

from flwr_split.link.frames import Frame

_KINDS = ("activations", "gradients", "labels", "weights")


@dataclass
class Meter:
    """Bytes by direction and kind.

    The kinds are "activations", "gradients", "labels", "weights" and "control", which is
    frame headers and whatever else steers the body. TLS and Flower's envelopes are not counted.
    """

    up: Counter[str] = field(default_factory=Counter)
    down: Counter[str] = field(default_factory=Counter)

    def count(self, request: Frame, reply: Frame) -> None:
        """Count one exchange."""
        for frame, counts in ((request, self.up), (reply, self.down)):
            counts["control"] += frame.overhead
            for key, tensors in frame.tensors.items():
                for tensor in tensors:
                    counts[key if key in _KINDS else "control"] += tensor.nbytes

    def add(self, other: "Meter") -> None:
        """Count what another meter has counted."""
        self.up.update(other.up)
        self.down.update(other.down)
