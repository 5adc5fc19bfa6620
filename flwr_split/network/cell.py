"""A wireless cell: distances, path loss, Rayleigh fading and Shannon's rates."""

import math
import random
from statistics import fmean

from pydantic import BaseModel, ConfigDict, Field

KEYS = ConfigDict(
    alias_generator=lambda name: name.replace("_", "-"),
    allow_inf_nan=False,
    extra="forbid",
    frozen=True,
    strict=True,
)

_NEAREST_METRES = 35
_NOISE_DBM_PER_HZ = -174 + 7  # Thermal noise, and the receiver's own.
_FADES = 8


class Cell(BaseModel):
    """Clients spread evenly round a base station. Each direction has a band of its own."""

    model_config = KEYS

    radius_m: float = Field(default=500, ge=_NEAREST_METRES, le=1e5)
    bandwidth_mhz: float = Field(default=20, ge=1e-3, le=1e5)
    client_dbm: float = Field(default=23, ge=-50, le=100)
    station_dbm: float = Field(default=43, ge=-50, le=100)
    fading: bool = True

    def distance(self, client: int, seed: int) -> float:
        """Return a client's metres from the station."""
        draw = random.Random(f"place {seed} {client}")
        return math.sqrt(draw.uniform(_NEAREST_METRES**2, self.radius_m**2))

    def rates(self, client: int, seed: int, server_round: int) -> tuple[float, float]:
        """Return the Mbit/s, up and down, of a client that has the whole band for a round."""
        loss = 128.1 + 37.6 * math.log10(self.distance(client, seed) / 1000)
        noise = _NOISE_DBM_PER_HZ + 10 * math.log10(self.bandwidth_mhz * 1e6)
        draw = random.Random(f"fade {seed} {client} {server_round}")

        def rate(power: float) -> float:
            ratio = 10 ** ((power - loss - noise) / 10)
            gains = [draw.expovariate(1) for _ in range(_FADES)] if self.fading else [1]
            return self.bandwidth_mhz * fmean(math.log1p(ratio * g) for g in gains) / math.log(2)

        return rate(self.client_dbm), rate(self.station_dbm)
