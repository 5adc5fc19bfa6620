"""The settings of a run that decide what leaves a site, and what they mean in words."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from flwr_split.privacy.dp_sgd import DPSGD
from flwr_split.privacy.local import LocalDP


@dataclass(frozen=True)
class Terms:
    """`labels` says whether they are sent, or is None if the client's loop decides that."""

    cut: str | None
    tail: str | None = None
    heads: str = "sent"  # Or "private", or "frozen".
    in_step: bool = False
    labels: bool | None = None
    evaluates: bool = True
    dp: DPSGD | LocalDP | None = None
    encrypt: str | None = None
    side_inputs: list[str] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        """Return the terms as plain values."""
        return asdict(self) | {"local": self.is_local}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Read what `as_dict` returned."""
        values = dict(values)
        kind = LocalDP if values.pop("local") else DPSGD
        values["dp"] = values["dp"] and kind(**values["dp"])
        return cls(**values)

    @property
    def is_local(self) -> bool:
        """Whether the run is under local differential privacy."""
        return isinstance(self.dp, LocalDP)

    @property
    def seals_body(self) -> bool:
        """Whether the body is encrypted."""
        return self.encrypt in ("body", "both")

    @property
    def seals_heads(self) -> bool:
        """Whether heads and tails are encrypted."""
        return self.encrypt in ("heads", "both")

    @property
    def whole_at_sites(self) -> bool:
        """Whether only the sites ever have a whole model."""
        return self.heads == "private" or bool(self.encrypt)

    def statement(self) -> list[str]:
        """Return all that leaves a site, one kind on each line."""
        lines = [*self._each_step(), *self._weights(), "its sample count"]
        if self.cut and not self.seals_body:
            lines[-1] += " and its optimizer's settings"
        if self.dp:
            lines.append(
                f"the ε it has spent, at most {self.dp.epsilon:g} at δ = {self.dp.delta:g}"
            )
        else:
            lines.append("its metrics on training data")
        if self.evaluates:
            lines.append("its scores on held-out data" + ", outside ε" * bool(self.dp))
        return [*lines, "the kind of any error, without its text"]

    def _each_step(self) -> list[str]:
        if not self.cut:
            return []
        after = f"activations after {self.cut!r} of any training or held-out record that it runs"
        if self.seals_body:
            return [f"{after}, their gradients and the body's updates, all encrypted"]
        if self.is_local:
            return [
                f"each record's activations after {self.cut!r}, clipped and noised once",
                "each record's label, randomized once",
            ]
        lines = [f"{after}; they often reveal the input"]
        if self.side_inputs:
            lines.append(f"these inputs as they are: {', '.join(self.side_inputs)}")
        if self.labels:
            lines.append("each record's label")
        elif self.tail:
            lines.append(f"gradients before {self.tail!r}, from which labels can often be inferred")
        else:
            lines.append("gradients of the outputs, which give each record's label away")
            lines += ["the labels too, if the loop calls train_pipelined"] * (self.labels is None)
        return lines + ["each record's clipping factor"] * bool(self.dp)

    def _weights(self) -> list[str]:
        parts = ["head"] * (self.heads == "sent") + ["tail"] * bool(self.tail)
        if self.heads == "private" or not parts:
            return []
        what = f"the weights of its {' and '.join(parts) if self.cut else 'model'}"
        what += " and their gradients" * self.in_step
        return [what + ", noised" * bool(self.dp) + ", encrypted" * self.seals_heads]
