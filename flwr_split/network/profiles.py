"""Describes a network and its machines: presets, and the TOML files that users write."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from flwr_split.errors import ConfigError, did_you_mean
from flwr_split.files import read_toml
from flwr_split.network.cell import KEYS, Cell

PRESETS: dict[str, dict[str, Any]] = {
    name: {"client-gflops": gflops, "server-gflops": 2000, "rtt-ms": rtt} | link
    for name, gflops, rtt, link in (
        ("lan", 100, 0.5, {"uplink-mbps": 1000, "downlink-mbps": 1000, "access-point-mbps": 10000}),
        ("wifi", 20, 5, {"uplink-mbps": 100, "downlink-mbps": 100, "access-point-mbps": 300}),
        ("4g", 10, 50, {"uplink-mbps": 10, "downlink-mbps": 40}),
        ("cell", 10, 10, {"cell": {}}),
    )
}

_Speed = Annotated[float, Field(ge=1e-9, le=1e15)]
_Delay = Annotated[float, Field(ge=0, le=1e9)]
_AS_TUPLE = BeforeValidator(lambda value: tuple(value) if isinstance(value, list) else (value,))
_Speeds = Annotated[tuple[_Speed, ...], Field(min_length=1), _AS_TUPLE]
_Delays = Annotated[tuple[_Delay, ...], Field(min_length=1), _AS_TUPLE]


class Device(NamedTuple):
    """A client in one round, as the seconds that each unit of work takes."""

    flop: float
    byte_up: float
    byte_down: float
    air_up: float  # Of the capacity that all clients share, for a byte.
    air_down: float
    delay: float  # One way.


class Network(BaseModel):
    """Links and machines. Client i has entry i of each list, which repeats if it is short."""

    model_config = KEYS

    uplink_mbps: _Speeds = ()
    downlink_mbps: _Speeds = ()
    rtt_ms: _Delays
    client_gflops: _Speeds
    server_gflops: _Speed
    access_point_mbps: _Speed | None = None
    cell: Cell | None = None

    @property
    def server_flop(self) -> float:
        """The seconds that an operation takes on the whole server."""
        return 1e-9 / self.server_gflops

    def device(self, client: int, seed: int = 0, server_round: int = 1) -> Device:
        """Return a client's speeds. Only a cell's depend on the seed and the round."""

        def own(values: tuple[float, ...]) -> float:
            return values[client % len(values)]

        band = self.cell.rates(client, seed, server_round) if self.cell else (None, None)
        shared = [max(_per_byte(self.access_point_mbps), _per_byte(rate)) for rate in band]
        links = (self.uplink_mbps, self.downlink_mbps)
        up, down = (_per_byte(own(rates) if rates else None) for rates in links)
        up, down = max(up, shared[0]), max(down, shared[1])
        flop, delay = 1e-9 / own(self.client_gflops), own(self.rtt_ms) / 2000
        return Device(flop, up, down, shared[0], shared[1], delay)


NetworkLike = str | Path | Mapping[str, Any] | Network


def load_network(given: NetworkLike) -> Network:
    """Return the network of a preset's name, a TOML file, or a dict with such a file's keys."""
    if isinstance(given, Network):
        return given
    if isinstance(given, Mapping):
        return _parse(dict(given), "The network")
    if isinstance(given, str) and given in PRESETS:
        return _parse({"preset": given}, "The network")
    if not isinstance(given, str | Path):
        raise ConfigError(f"network={given!r} is not valid: give a preset's name or a TOML file.")
    path = Path(given).expanduser().absolute()
    try:
        values = read_toml(path)
    except OSError as error:
        raise ConfigError(
            f"The network {str(given)!r} is no preset{did_you_mean(str(given).lower(), PRESETS)}, "
            f"and {path} cannot be read ({error.strerror}): use {', '.join(PRESETS)} or a file."
        ) from None
    return _parse(values, str(path))


def _parse(values: dict[str, Any], source: str) -> Network:
    preset = values.pop("preset", None)
    if preset not in (None, *PRESETS):
        raise ConfigError(f"{source} has preset={preset!r}: use {', '.join(PRESETS)}.")
    values = PRESETS.get(preset, {}) | values
    try:
        network = Network.model_validate(values)
    except ValidationError as failure:
        # A misspelled key is missing too, and the misspelling says more.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise ConfigError(f"{source} {_problem(error)}") from None
    for key in () if network.cell else ("uplink-mbps", "downlink-mbps"):
        if key not in values:
            raise ConfigError(f"{source} {_problem({'type': 'missing', 'loc': [key]})}")
    return network


def _problem(error: Mapping[str, Any]) -> str:
    names = [part for part in error["loc"] if isinstance(part, str)]
    key = ".".join(names)
    if error["type"] == "missing":
        return f'lacks {key}: add it, or take what is missing from a preset, with preset = "wifi".'
    if error["type"] == "extra_forbidden":
        if names[1:] and names[1].replace("-", "_") in {*Network.model_fields, "preset"}:
            return f"has {names[1]} under [cell]: move it above that line."
        fields = Cell.model_fields if names[1:] else [*Network.model_fields, "preset"]
        keys = [name.replace("_", "-") for name in fields]
        return f"has the unknown key {key!r}{did_you_mean(key, keys)}: use {', '.join(keys)}."
    fix = {
        "too_short": "give at least one number",
        "model_type": "write [cell], with its keys below it",
    }.get(error["type"], error["msg"].replace("Input", "it").replace("0.000000001", "1e-9"))
    return f"has {key}={error['input']!r}, which is not valid: {fix}."


def _per_byte(mbps: float | None) -> float:
    return 8e-6 / mbps if mbps else 0.0
