"""The body's side of DP-SGD."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from flwr_split.body.session import Session
from flwr_split.cut import BodyCode
from flwr_split.errors import SplitError
from flwr_split.link import Message
from flwr_split.nested import find
from flwr_split.privacy.clipping import SampleGradients
from flwr_split.privacy.dp_sgd import DPSGD
from flwr_split.privacy.tape import Tape


class PrivateSession(Session):
    """A backward pass returns each sample's squared norm, and only "clip" makes gradients."""

    def _start(self) -> None:
        self._tapes: dict[Any, tuple[Tape, SampleGradients]] = {}
        self._batches: dict[Any, tuple[int, SampleGradients]] = {}  # By site.
        self._held += [self._tapes, self._batches]
        self._answers["clip"] = self._clip

    def _run(self, variant: BodyCode, activations: list[Any], request: Message) -> list[Any]:
        if "call" not in request:
            return super()._run(variant, activations, request)
        batch, site = request["batch"], _site_of(request["call"])
        if self._batches.get(site, (None,))[0] != batch["number"]:
            weights: list[Tensor] = [*self.body.weights]
            self._batches[site] = (batch["number"], SampleGradients(weights, batch["rows"]))
        arrived = find(activations, Tensor)
        with Tape(batch["rows"], [arrived[place] for place in batch["held"]]) as tape:
            results = super()._run(variant, activations, request)
        tape.check_results(results, batch["check"])
        tape.check_state(self.body.modules[""])
        self._tapes[request["call"]] = (tape, self._batches[site][1])
        return results

    def _sources(self, call: Any) -> Sequence[Any]:
        return self._tapes[call][0].edges

    def _keep(self, call: Any, gradients: Sequence[Tensor | None]) -> Message:
        tape, batch = self._tapes.pop(call)
        tape.collect(batch, gradients)
        return {"squares": batch.squares()}

    def _clip(self, request: Message) -> Message:
        site = _site_of(request["call"])
        _, batch = self._batches.pop(site)
        if request["factors"].shape != (batch.samples,):
            raise SplitError("there must be one clipping factor for each sample")
        sums = batch.release(request["factors"], request["deviation"])
        self._computed[request["call"]] = {i: t.div_(request["divisor"]) for i, t in sums.items()}
        for call in [call for call in self._tapes if _site_of(call) == site]:
            del self._tapes[call]
        return {}


def session_for(dp: object) -> type[Session]:
    """Return the kind of session that trains under this privacy setting."""
    return PrivateSession if isinstance(dp, DPSGD) else Session


def _site_of(call: Any) -> Any:
    """Sites in step have a call's number and their place."""
    return call[1] if isinstance(call, tuple) else None
