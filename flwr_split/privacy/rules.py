"""The limits that a site sets in its node config, since the run config comes from the server."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, Literal, NoReturn, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from flwr_split.cut import Program
from flwr_split.errors import ConfigError
from flwr_split.privacy.terms import Terms

_LIKE_A_RULE = re.compile(r"(dp|require)-.*|(.*-)?epsilon(-.*)?|encrypt(ion)?")


class Rules(BaseModel):
    """A site's rules. docs/privacy.md explains each."""

    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), frozen=True)

    allow_labels: bool = True
    max_epsilon: float | None = Field(default=None, gt=0)
    max_delta: float = Field(default=1e-5, gt=0, lt=1)
    require_local_dp: bool = False
    require_encryption: Literal["body", "heads", "both"] | None = None
    shallowest_cut: str | None = None
    allow_invertible_head: bool = False

    @classmethod
    def of(cls, node_config: Mapping[str, Any], strictly: bool = False) -> Self:
        """Read the rules among a node's settings. A misspelled rule is refused.

        Read `strictly`, so is a key that only sounds like a rule.
        """
        names = list(cls().model_dump(by_alias=True))
        for key in node_config.keys() - set(names):
            if close := difflib.get_close_matches(key.lower().replace("_", "-"), names, 1, 0.85):
                raise ConfigError(f"The node config has {key!r}: write {close[0]!r} for that rule.")
            if strictly and _LIKE_A_RULE.fullmatch(key.lower().replace("_", "-")):
                raise ConfigError(
                    f"The node config has {key!r}, which is no rule: use {', '.join(names)}."
                )
        try:
            return cls.model_validate(dict(node_config))
        except ValidationError as failure:
            error = failure.errors()[0]
            raise ConfigError(
                f"The node config's {error['loc'][0]} is not valid: {error['msg'].lower()}."
            ) from None

    @property
    def restrict(self) -> bool:
        """Whether the site has ruled anything out."""
        return bool(self.model_dump(exclude_defaults=True, exclude={"allow_invertible_head"}))

    def check(self, terms: Terms) -> None:
        """Refuse a run that breaks a rule."""
        if self.require_local_dp and not terms.is_local:
            self._refuse("require_local_dp", "use local differential privacy")
        if self.max_epsilon and not (terms.dp and terms.dp.epsilon <= self.max_epsilon):
            self._refuse("max_epsilon", "use differential privacy with that ε or less")
        limited = self.max_epsilon or "max_delta" in self.model_fields_set
        if limited and not (terms.dp and terms.dp.delta <= self.max_delta):
            self._refuse("max_delta", "use differential privacy with that δ or less")
        if self.require_encryption and terms.encrypt not in (self.require_encryption, "both"):
            self._refuse("require_encryption", "set encrypt")
        if not self.allow_labels and terms.cut and not (terms.tail or terms.is_local):
            self._refuse("allow_labels", "give a tail, without which labels or gradients name them")

    def check_labels(self, terms: Terms) -> None:
        """Refuse to send true labels, if that is a rule."""
        if not (self.allow_labels or terms.is_local):
            self._refuse("allow_labels", "compute the loss at the site")

    def check_cut(self, program: Program) -> None:
        """Refuse a cut that comes too early."""
        if not (self.shallowest_cut and program.cut):
            return
        keys = {key for key in program.keys if key.startswith(f"{self.shallowest_cut}.")}
        if not keys:
            self._refuse("shallowest_cut", "use a model in which that submodule has weights")
        if not keys <= set(program.head_keys):
            self._refuse("shallowest_cut", "cut after that submodule or later")

    def refuse_inversion(self) -> NoReturn:
        """Raise, because of a head that hides nothing."""
        self._refuse(
            "allow_invertible_head",
            "the server could compute its inputs exactly from the head's outputs, so cut after a "
            "layer that is narrower than the input, or that pools",
        )

    def _refuse(self, rule: str, fix: str) -> NoReturn:
        setting = f"{rule.replace('_', '-')}={getattr(self, rule)!s}"
        setting = setting.lower() if isinstance(getattr(self, rule), bool) else setting
        raise ConfigError(f"The site refuses this run, by its rule {setting}: {fix}.")
