"""The part of a model that no round changes. The server holds it once, for all lanes."""

import functools
from collections import defaultdict
from typing import Any

import torch
from flwr.app import ArrayRecord
from torch import Tensor

from flwr_split.cut import Program
from flwr_split.cut.frozen import digest_of
from flwr_split.link import Message
from flwr_split.messages import select
from flwr_split.server.roster import Client

_PIECE_BYTES = 4 << 20
_MOST_FOR_A_MESSAGE = 32 << 20


class FrozenPart:
    """The frozen weights, and the buffers that `state_dict` leaves out.

    A site fetches those of the `digests` that its own model lacks, and keeps them.
    """

    def __init__(self, program: Program, initial: ArrayRecord) -> None:
        self._program, self._initial = program, initial
        self.tensors = program.constants() if program.cut else {}
        for key in program.frozen:
            array = torch.from_numpy(initial[key].numpy())
            self.tensors[key] = array.to(program.blank_state[key].dtype)
        secret = set(program.body_keys)
        self.digests = {k: digest_of(t) for k, t in self.tensors.items() if k not in secret}
        self.is_large = sum(t.nbytes for t in self.tensors.values()) > _MOST_FOR_A_MESSAGE
        self.body_on = functools.cache(self._body_on)
        self._fetched: dict[Client, set[str]] = defaultdict(set)

    def piece(self, request: dict[str, Any]) -> Message:
        """Answer a site that asks for a tensor's values from a position on."""
        if request["key"] not in self.digests:
            return {"error": "Only the frozen weights of head and tail can be fetched."}
        values = self.tensors[request["key"]].reshape(-1)[request["start"] :]
        if not len(values):
            return {
                "error": f"{request['key']!r} is smaller on the server: build both models alike."
            }
        return {"weights": values[: _PIECE_BYTES // values.element_size()]}

    def bytes_fetched(self, client: Client, keys: list[str], simulated: bool) -> int:
        """Count a turn's fetches. A simulated site keeps nothing, so only its first counts."""
        new = (self.digests.keys() & keys) - self._fetched[client]
        if simulated:
            self._fetched[client] |= new
        return sum(self.tensors[key].nbytes for key in new)

    def added_to(self, arrays: ArrayRecord, keys: list[str]) -> ArrayRecord:
        """Return these `state_dict` entries: as `arrays` have them, or else as they started."""
        whole = ArrayRecord({**select(self._initial, self._program.frozen), **arrays})
        return ArrayRecord({key: whole[self._program.tied.get(key, key)] for key in keys})

    def _body_on(self, device: torch.device) -> dict[str, Tensor]:
        return {key: t.to(device) for key, t in self.tensors.items() if key not in self.digests}
