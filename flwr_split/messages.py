"""What client and server put into Flower messages, beside the user's own records."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from flwr_split.errors import SplitError
from flwr_split.link import Frame, decode, encode
from flwr_split.network.scripts import is_a_trace
from flwr_split.privacy.terms import Terms

NOTE = "flwr-split"
BODY = "flwr-split.body"
"""The body on its way to and from a simulation worker, or finished, in a `Delivery`."""
SEALED_HEAD, SEALED_BODY = "flwr-split.sealed-head", "flwr-split.sealed-body"
"""The keys of ciphertexts that stand, among a model's arrays, for those parts."""

VERSION = 1


class Note:
    """A dataclass that travels in a message's `NOTE` record."""

    def to_bytes(self) -> bytes:
        """Encode the note as the link would."""
        return encode(vars(self)).to_bytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Decode what `to_bytes` returned."""
        return cls(**decode(Frame.from_bytes(data)))

    def write(self, content: RecordDict) -> RecordDict:
        """Add the note to a message's content, and return that."""
        kind = type(self).__name__
        content[NOTE] = ConfigRecord({"version": VERSION, "kind": kind, "data": self.to_bytes()})
        return content

    @classmethod
    def read(cls, content: RecordDict) -> Self | None:
        """Return the content's note, if it has one of this kind."""
        record: Any = content.get(NOTE)
        if record is None or record["kind"] != cls.__name__:
            return None
        if record["version"] != VERSION:
            raise SplitError("Client and server speak different protocols: update flwr-split.")
        return cls.from_bytes(record["data"])


class Place(NamedTuple):
    """Where a site finds what it keeps of a run."""

    run: str
    client: int
    store: str | None  # A simulated site's folder.
    kept: int | None  # The round of its last turn that counts.


@dataclass
class Hello(Note):
    """Asks a node who it is; the answer has the same form."""

    simulated: bool = True
    site: int | None = None  # A real site's lasting id, if it has no partition.
    key: str | None = None  # The fingerprint of its key.
    partition: int | None = None
    partitions: int | None = None
    has_gpu: bool = False
    threads: int = 1


@dataclass
class Ticket(Note):
    """Tells a client all about its turn. With no `invitation`, the body runs locally."""

    plan: dict[str, Any]  # See `Program.plan`.
    digest: str
    keys: list[str]
    settings: dict[str, str]
    arrays_key: str
    weight_key: str
    own_optimizer: bool
    factory: dict[str, Any] | None
    loop_seed: int
    body_seed: int | None
    threads: int | None
    lane: int
    order: str  # The lane's.
    at: tuple[Any, ...]  # See `place`.
    agreed: dict[str, Any]  # See `terms`.
    round: int
    rounds: int
    turns: int  # The client's, from this round to the last.
    has_spent: bool  # Whether the site has reported an ε in this run.
    key: str | None  # The fingerprint of the sites' key.
    returns: list[str]  # The keys that go back to the server.
    digests: dict[str, str]  # Of the frozen weights of head and tail, and of the constants.
    frozen: dict[str, Any]  # For a local body: those tensors, and the body's frozen weights.
    selection: dict[str, Any] | None
    local_loss: bool
    codec: str
    micro_batches: int
    invitation: dict[str, Any] | None
    timed: bool = False  # Whether the receipt needs a trace, for the simulated clock.

    @property
    def place(self) -> Place:
        """Where the site keeps things."""
        return Place(*self.at)

    @functools.cached_property
    def terms(self) -> Terms:
        """What leaves the site."""
        return Terms.from_dict(self.agreed)


@dataclass
class Receipt(Note):
    """Reports a turn's samples, trained on and scored, and what a local link's meter counted."""

    weight: float
    scored: int
    fetched: list[str]  # The frozen tensors that the site lacked.
    up: dict[str, int]
    down: dict[str, int]
    epsilon: float | None = None
    is_spent: bool = False  # Whether the budget allowed no step.
    factors: dict[str, float] = field(default_factory=dict)  # From traffic to expected traffic.
    trace: dict[str, Any] | None = None  # See `Trace.report`.

    def __post_init__(self) -> None:
        if self.trace is not None and not is_a_trace(self.trace):
            raise SplitError("its trace is not a list of counts")


@dataclass
class Delivery(Note):
    """Asks a site to save its model; the answer has the `path` of the file that it wrote."""

    at: tuple[Any, ...]  # A `Place`.
    sealed: dict[str, dict[str, Any]]  # The shapes and dtypes within each ciphertext.
    tied: dict[str, str]
    path: str = ""


@dataclass
class Failure(Note):
    """Reports, in one line, why a turn failed."""

    reason: str


def select(arrays: ArrayRecord, keys: list[str]) -> ArrayRecord:
    """Return some of a record's arrays, without copying them."""
    return ArrayRecord({key: arrays[key] for key in keys})


def payload_bytes(arrays: ArrayRecord) -> int:
    """Return the size of the arrays' values."""
    return sum(int(np.prod(a.shape)) * np.dtype(a.dtype).itemsize for a in arrays.values())
