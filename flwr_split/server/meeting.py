"""Answers the sites that train in step, and keeps one site's bad request from the others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flwr_split.errors import DIVERGED, SplitError, one_line
from flwr_split.link import Message
from flwr_split.nested import find
from flwr_split.server.joining import OUT_OF_STEP, Joiner, learning


class Meeting:
    """Where a lane's sites meet. `expel` ends a site's turn, and gets the reason."""

    def __init__(self, joiner: Joiner, head: list[Any], expel: Callable[[Any, str], None]) -> None:
        self.joiner = joiner
        self.requests: dict[Any, Message] = {}
        self.replies: dict[Any, Message] = {}
        self._expel = expel
        self._head = head  # The shapes of the shared tensors.
        self._owed: dict[tuple[Any, Any], list[Any]] = {}  # The forms of gradients, by call.
        self._may_overflow = False  # In float16, where a GradScaler skips such steps.

    def answer(self, sites: list[Any]) -> None:
        """Turn the sites' requests into replies."""
        requests, self.requests = {site: self.requests[site] for site in sites}, {}
        try:
            requests = self._without(requests, {s: self._fault(s, r) for s, r in requests.items()})
            requests = self._without(requests, _outvoted(requests))
            if requests:
                self.replies |= self._join(self.joiner.learn(requests))
        except Exception as error:
            self.replies |= {site: {"error": one_line(error)} for site in requests}

    def _join(self, requests: dict[Any, Message]) -> dict[Any, Message]:
        if not any(request["op"] == "forward" for request in requests.values()):
            return self.joiner.answer(requests)
        self._may_overflow = all(r.get("autocast") == torch.float16 for r in requests.values())
        body = self.joiner.session.body
        try:
            with body.guarding(body.statistics):
                replies = self._forward(requests)
        except Exception:
            faults = {site: self._alone(site, request) for site, request in requests.items()}
            if all(faults.values()) or not any(faults.values()):
                raise
            replies = self._forward(self._without(requests, faults))
        for site, reply in replies.items():
            if "tracked" in reply and "gradients" not in reply:
                results = find(reply["activations"], Tensor)
                forms = [_form(results[index]) for index in reply["tracked"]]
                self._owed[site, requests[site]["call"]] = forms
        return replies

    def _forward(self, requests: dict[Any, Message]) -> dict[Any, Message]:
        replies = self.joiner.answer(requests)
        # Results may be masked with -inf.
        if not (self._may_overflow or all((t < torch.inf).all() for t in _floats(replies))):
            raise SplitError(DIVERGED)
        return replies

    def _alone(self, site: Any, request: Message) -> str | None:
        """Return why a site's batch fails by itself, if it does, and leave no trace of it."""
        statistics = self.joiner.session.body.statistics()
        before = [tensor.clone() for tensor in statistics]
        try:
            self._forward({site: request})
        except Exception as error:
            return one_line(error)
        finally:
            for tensor, old in zip(statistics, before, strict=True):
                tensor.data.copy_(old)
        return None

    def _fault(self, site: Any, request: Message) -> str | None:
        try:
            return self._check(site, request)
        except Exception as error:
            return f"The site's request is malformed ({one_line(error)})."

    def _check(self, site: Any, request: Message) -> str | None:
        op, _ = request["op"], learning(request)
        if op in ("forward", "pace") and not 0 <= request["samples"] < 2**53:
            return "The site's request is malformed: it gives no count of samples."
        if op == "backward" and (owed := self._owed.get((site, request["call"]))):
            pairs = zip(request["gradients"], owed, strict=True)
            if any(given is not None and _form(given) != form for given, form in pairs):
                return "The site's gradients have another shape or dtype than the body's results."
            if not request.get("keep"):
                del self._owed[site, request["call"]]
        if op == "average" and any(t.shape not in self._head for t in _floats(request)):
            return "The site's gradients have other shapes than the head and tail."
        checked = op != "forward" and not self._may_overflow
        return (
            DIVERGED if checked and not all(t.isfinite().all() for t in _floats(request)) else None
        )

    def _without(
        self, requests: dict[Any, Message], faults: dict[Any, str | None]
    ) -> dict[Any, Message]:
        for site, fault in faults.items():
            if fault:
                self._expel(site, fault)
        return {site: request for site, request in requests.items() if not faults.get(site)}


def _outvoted(requests: dict[Any, Message]) -> dict[Any, str | None]:
    """Find the sites that ask for something else than most do. One that flushes is leaving."""
    wishes = {
        site: (r["op"], r.get("call"), learning(r), len(r.get("weights", ())))
        for site, r in requests.items()
        if r["op"] != "flush"
    }
    votes = list(wishes.values())
    winner = next((vote for vote in votes if 2 * votes.count(vote) > len(votes)), None)
    if winner is None:
        return {}
    return {
        site: OUT_OF_STEP
        for site, request in requests.items()
        if wishes.get(site, winner) != winner or learning(request) != winner[2]
    }


def _floats(value: Any) -> list[Tensor]:
    return [tensor for tensor in find(value, Tensor) if tensor.is_floating_point()]


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype
