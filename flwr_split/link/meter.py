"""Counts the bytes that cross between clients and the server."""

from collections import Counter
from dataclasses import dataclass, field

from flwr_split.link.frames import Frame

_KINDS = ("activations", "gradients", "labels", "weights")


@dataclass
class Meter:
    """Bytes by direction and kind.

    The kinds are "activations", "gradients", "labels", "weights" and "control", which is
    frame headers, single numbers and whatever else steers the body, such as a request that is
    marked as `aside` from training. TLS and Flower's envelopes are not counted.
    """

    up: Counter[str] = field(default_factory=Counter)
    down: Counter[str] = field(default_factory=Counter)

    def count(self, request: Frame, reply: Frame) -> None:
        """Count one exchange."""
        for frame, counts in ((request, self.up), (reply, self.down)):
            sizes = bytes_in(frame)
            counts.update({"control": sum(sizes.values())} if "aside" in request.tree else sizes)

    def scale(self, factors: dict[str, float]) -> None:
        """Multiply the counts of some kinds."""
        for counts in (self.up, self.down):
            for kind in counts.keys() & factors.keys():
                counts[kind] = round(counts[kind] * factors[kind])

    def add(self, other: "Meter") -> None:
        """Count what another meter has counted."""
        self.up.update(other.up)
        self.down.update(other.down)


def bytes_in(frame: Frame) -> dict[str, int]:
    """Return a frame's size, by kind."""
    counts = {"control": frame.overhead}
    for key, tensors in frame.tensors.items():
        for tensor in tensors:
            kind = key if key in _KINDS and tensor.dim() else "control"
            counts[kind] = counts.get(kind, 0) + tensor.nbytes
    return counts
