"""What stays the same throughout a run, and which of a model's entries the server can read."""

from dataclasses import dataclass
from pathlib import Path

from flwr_split.body import OptimizerFactory
from flwr_split.cut import Program
from flwr_split.messages import SEALED_BODY, SEALED_HEAD
from flwr_split.privacy.terms import Terms
from flwr_split.selection import Selection


@dataclass(frozen=True)
class Reach:
    """How clients reach the server's link."""

    address: str
    public_address: str | None
    certificate: str | Path | None
    key: str | Path | None


@dataclass(frozen=True)
class Setup:
    """A strategy's settings, as the engine needs them."""

    program: Program
    terms: Terms
    reach: Reach
    optimizer: OptimizerFactory | None
    seed: int
    arrays_key: str
    weight_key: str
    selection: Selection | None
    local_loss: bool
    codec: str
    micro_batches: int
    turn_timeout: float | None
    timed: bool = False  # Whether training is put on the simulated clock.

    @property
    def returns(self) -> list[str]:
        """The keys that clients send back."""
        by_heads = {"sent": self.program.client_keys, "frozen": self.program.tail_keys}
        return self.program.travelling(by_heads.get(self.terms.heads, []))

    @property
    def sealed(self) -> dict[str, list[str]]:
        """The keys that each ciphertext stands for."""
        heads = {SEALED_HEAD: self.returns} if self.terms.seals_heads else {}
        return heads | ({SEALED_BODY: self.program.body_keys} if self.terms.seals_body else {})

    @property
    def readable(self) -> list[str]:
        """The keys whose trained values the server knows."""
        program, terms = self.program, self.terms
        hidden = set(program.body_keys * terms.seals_body)
        if terms.heads == "private" or terms.seals_heads:
            hidden.update(program.client_keys)
        return [key for key in program.keys if key not in hidden]
