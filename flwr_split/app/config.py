"""The built-in app's run config. docs/configuration.md explains each key."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)

from flwr_split.errors import ConfigError, did_you_mean

Method = Literal["centralized", "fedavg", "split-learning", "splitfed-v1", "splitfed-v2", "gsfl"]


class RunConfig(BaseModel):
    """A validated run config. An empty string means "not set", since TOML has no null."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        extra="forbid",
        frozen=True,
    )

    strategy: Method = "gsfl"
    model: str = ""
    cut: str = ""
    tail: str = ""
    groups: PositiveInt | Literal["auto"] = "auto"
    interleave: Literal["turn", "batch"] = "turn"
    codec: Literal["none"] = "none"
    loss_on: Literal["client", "server"] = "client"
    dataset: str = Field(default="digits", min_length=1)
    target: str = ""
    task: Literal["auto", "classification", "regression"] = "auto"
    partition: str = "iid"
    num_server_rounds: PositiveInt = 10
    local_epochs: PositiveInt = 1
    local_steps: NonNegativeInt = 0
    batch_size: PositiveInt = 32
    optimizer: Literal["sgd", "adam"] = "sgd"
    learning_rate: PositiveFloat = 0.02
    momentum: float = Field(default=0.9, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.0
    fraction_train: float = Field(default=1.0, gt=0, le=1)
    seed: int = Field(default=0, ge=0, lt=2**63)
    min_nodes: PositiveInt = 2
    link_address: str = "127.0.0.1:0"
    link_public_address: str = ""
    output_dir: str = ""

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans(cls, value: object) -> object:
        if isinstance(value, bool):
            raise ValueError("it should not be true or false")
        return value

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate a run config; what is wrong is said in one line."""
        try:
            config = cls.model_validate(dict(values))
        except ValidationError as failure:
            errors = failure.errors()
            key = str(errors[0]["loc"][0])
            if errors[0]["type"] == "extra_forbidden":
                keys = cls().as_dict()
                hint = did_you_mean(key, keys)
                fix = "correct it or remove it" if hint else f"use {', '.join(keys)}"
                raise ConfigError(f"The run config has no key {key!r}{hint}: {fix}.") from None
            rules = [error["msg"] for error in errors if error["loc"][0] == key]
            rule = " or ".join(rules).replace("Input", "it", 1).replace("Input should be ", "")
            rule = rule.removeprefix("Value error, ")
            raise ConfigError(f"{key}={values[key]!r} is not valid: {rule}.") from None
        if config.loss_on == "server" and config.tail:
            raise ConfigError('A tail keeps the labels on the client: remove loss-on="server".')
        if config.interleave == "batch" and config.strategy != "splitfed-v2":
            raise ConfigError('interleave="batch" needs strategy="splitfed-v2": change either.')
        return config

    def as_dict(self) -> dict[str, Any]:
        """Return all keys and values as a run config spells them."""
        return self.model_dump(by_alias=True)

    @property
    def is_split(self) -> bool:
        """Whether the method cuts the model."""
        return self.strategy not in ("centralized", "fedavg")

    def lanes(self, nodes: int) -> int:
        """Return a bound on the number of lanes that the method runs in parallel."""
        if self.strategy == "gsfl" and self.groups != "auto":
            return min(self.groups, nodes)
        return nodes if self.strategy in ("fedavg", "splitfed-v1", "gsfl") else 1
