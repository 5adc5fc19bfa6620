"""The built-in app's run config. docs/configuration.md explains each key."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from flwr_split.client.overlap import MAX_IN_FLIGHT
from flwr_split.data.reading import Reading, fold, listed
from flwr_split.errors import ConfigError, did_you_mean
from flwr_split.privacy import DPSGD, LocalDP

PARTITION_ID = "{partition-id}"
_NUMBERS = r"^\d+(\.\d+)?( *, *\d+(\.\d+)?)+$"

Method = Literal[
    "centralized",
    "fedavg",
    "split-learning",
    "splitfed-v1",
    "splitfed-v2",
    "gsfl",
    "multi-site",
    "fslearning",
    "local-loss",
]


class RunConfig(BaseModel):
    """A validated run config. An empty string means "not set", since TOML has no null."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        extra="forbid",
        frozen=True,
    )

    strategy: Method | Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")] = "gsfl"
    model: str = ""
    cut: str = ""
    tail: str = ""
    groups: PositiveInt | Literal["auto"] = "auto"
    grouping: Literal["order", "speed"] = "order"
    interleave: Literal["turn", "batch"] = "turn"
    heads: Literal["", "shared", "private", "frozen", "handed-on", "averaged"] = ""
    codec: str = "none"
    micro_batches: PositiveInt = 1
    in_flight: int = Field(default=1, ge=1, le=MAX_IN_FLIGHT)
    precision: Literal["float32", "bfloat16"] = "float32"
    loss_on: Literal["client", "server"] = "client"
    selection: str = ""
    selection_budget: Annotated[float, Field(gt=0, le=1)] | Literal[""] = ""
    selection_trim: float = Field(default=0.0, ge=0, lt=1)
    selection_train_on: Literal["all", "selected"] = "all"
    dataset: str = Field(default="digits", min_length=1)
    target: str = ""
    task: Literal["auto", "classification", "regression"] = "auto"
    classes: str = ""
    group: str = ""
    ignore: str = ""
    keep: str = ""
    categorical: str = ""
    decimal: Literal["", ".", ","] = ""
    size: str = ""
    window: str = ""
    evaluate_on: Literal["test", "val"] = "test"
    partition: str = "iid"
    num_server_rounds: PositiveInt = 10
    local_epochs: PositiveInt = 1
    local_steps: NonNegativeInt = 0
    batch_size: PositiveInt = 32
    optimizer: Literal["sgd", "adam"] = "sgd"
    learning_rate: PositiveFloat = 0.02
    schedule: Literal["constant", "cosine"] = "constant"
    momentum: float = Field(default=0.9, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.0
    class_weights: Literal["none", "balanced"] | Annotated[str, Field(pattern=_NUMBERS)] = "none"
    dp_epsilon: PositiveFloat | Literal[""] = ""
    dp_delta: float = Field(default=1e-5, gt=0, lt=1)
    dp_clip: PositiveFloat = 1.0
    dp_mode: Literal["sgd", "local"] = "sgd"
    bounds: str = ""
    categories: str = ""
    encrypt: Literal["", "body", "heads", "both"] = ""
    network: str = ""
    client_memory: PositiveFloat | Literal[""] = ""
    bootstrap: NonNegativeInt = 0
    fraction_train: float = Field(default=1.0, gt=0, le=1)
    seed: int = Field(default=0, ge=0, lt=2**63)
    min_nodes: PositiveInt = 2
    min_turns: PositiveInt = 1
    turn_timeout: PositiveFloat | Literal[""] = ""
    link_address: str = "127.0.0.1:0"
    link_public_address: str = ""
    link_certificate: str = ""
    link_key: str = ""
    output_dir: str = ""
    resume: bool = False

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans(cls, value: object, about: ValidationInfo) -> object:
        if isinstance(value, bool) and about.field_name != "resume":
            raise ValueError("it should not be true or false")
        return value

    @field_validator("classes")
    @classmethod
    def _check_classes(cls, value: str) -> str:
        names = [fold(name) for name in listed(value)]
        if value and not 2 <= len(set(names)) == len(names):
            raise ValueError('it should list different classes, as in "benign,malignant"')
        return value

    @field_validator("size")
    @classmethod
    def _check_size(cls, value: str) -> str:
        if not re.fullmatch(r"([1-9][0-9]{0,3}(x[1-9][0-9]{0,3}){0,2})?", value):
            raise ValueError('it should be like "64", "128x96" or "64x64x32"')
        return value

    @field_validator("window")
    @classmethod
    def _check_window(cls, value: str) -> str:
        ends = re.fullmatch(r"(-?[0-9]{1,9}(?:\.[0-9]+)?):(-?[0-9]{1,9}(?:\.[0-9]+)?)", value)
        if value and not (ends and float(ends[1]) < float(ends[2])):
            raise ValueError('it should be a lower and a higher value, as in "-1000:400"')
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
            form = 'a number for each class, as in "1,3.5"' if key == "class-weights" else None
            rule = re.sub("String should match.*", form or "package.module:Class", rule)
            rule = rule.removeprefix("Value error, ")
            raise ConfigError(f"{key}={values[key]!r} is not valid: {rule}.") from None
        if config.heads and config.strategy in set(get_args(Method)) - {"multi-site", "fslearning"}:
            raise ConfigError('heads is for "multi-site" and "fslearning": remove it.')
        if config.selecting and not config.is_split:
            raise ConfigError(f"{config.strategy} is a baseline on all samples: remove selection.")
        if config.loss_on == "server" and config.strategy == "local-loss":
            raise ConfigError('local-loss has a loss on each side: remove loss-on="server".')
        if config.loss_on == "server" and (config.tail or config.strategy == "fslearning"):
            raise ConfigError('A tail keeps the labels on the client: remove loss-on="server".')
        if config.in_flight > 1 and (config.loss_on != "server" or config.strategy == "multi-site"):
            raise ConfigError(
                'in-flight needs loss-on="server", which sends the labels, and sites that are not '
                "in step: change either."
            )
        if config.interleave == "batch" and config.strategy != "splitfed-v2":
            raise ConfigError('interleave="batch" needs strategy="splitfed-v2": change either.')
        if config.client_memory and config.cut != "auto":
            raise ConfigError('client-memory is a limit for cut="auto": set that, or remove it.')
        changed = config.model_dump(by_alias=True, exclude_defaults=True)
        if not config.dp_epsilon and (key := next((k for k in changed if k[:3] == "dp-"), "")):
            raise ConfigError(f"{key} does nothing without a budget: set dp-epsilon.")
        if config.dp_epsilon and config.in_flight > 1:
            raise ConfigError("Differential privacy takes one batch at a time: remove in-flight.")
        return config

    def as_dict(self) -> dict[str, Any]:
        """Return all keys and values as a run config spells them."""
        return self.model_dump(by_alias=True)

    @property
    def is_split(self) -> bool:
        """Whether the method cuts the model."""
        return self.strategy not in ("centralized", "fedavg")

    @property
    def dp(self) -> DPSGD | LocalDP | None:
        """The kind of differential privacy, and its budget."""
        if self.dp_epsilon == "":
            return None
        budget = (self.dp_epsilon, self.dp_delta, self.dp_clip)
        if self.dp_mode == "local":
            return LocalDP(*budget)
        return DPSGD(*budget, self.local_epochs, self.local_steps or None)

    @property
    def reading(self) -> dict[str, Any]:
        """The keys that say how to read the data set."""
        return self.model_dump(include=set(Reading._fields))

    @property
    def file_for_each_node(self) -> bool:
        """Whether `dataset` is a pattern that gives each node a data set of its own."""
        return PARTITION_ID in self.dataset

    @property
    def selecting(self) -> dict[str, Any]:
        """The keys about sample selection that are set, as a strategy takes them."""
        values = self.model_dump(exclude_defaults=True)
        return {key: value for key, value in values.items() if key.startswith("selection")}

    @property
    def all_at_once(self) -> bool:
        """Whether all clients must run at the same time."""
        return self.strategy == "multi-site" or self.interleave == "batch"

    def lanes(self, nodes: int) -> int:
        """Return a bound on the number of lanes that the method runs in parallel."""
        if self.strategy == "gsfl" and self.groups != "auto":
            return min(self.groups, nodes)
        one = ("centralized", "split-learning", "splitfed-v2", "multi-site", "fslearning")
        return 1 if self.strategy in one else nodes
