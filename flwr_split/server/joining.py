"""Joins the requests of sites that train in step into one, and parts the reply again."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from flwr_split.body import PrivateSession, Session
from flwr_split.cut import Form
from flwr_split.cut.graph import Node
from flwr_split.cut.recorded import RecordedProgram
from flwr_split.errors import SplitError
from flwr_split.link import Message
from flwr_split.nested import find, replace

OUT_OF_STEP = (
    "The sites are out of step: their loops must take the same steps with the same optimizer "
    "settings. Use loader = prepare(model, loader) with a batch_size that gives every site a "
    "sample in each batch, and do not clip by norm with private heads."
)


def joiner_for(session: Session) -> "Joiner":
    """Return what answers the sites of a lane, as the way in which the model is cut allows."""
    if isinstance(session, PrivateSession):
        return _Private(session)
    return (_Concatenating if isinstance(session.body.program, RecordedProgram) else _OneByOne)(
        session
    )


class Joiner(ABC):
    """Runs one session for all the sites. A site is any hashable that stands for it."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._forms: dict[Any, Form] = {}
        self._sizes: dict[Any, int] = {}  # Of the latest forward call with gradients.
        self._calls: dict[int, dict[Any, int]] = {}

    def learn(self, requests: dict[Any, Message]) -> dict[Any, Message]:
        """Apply the updates that all sites have sent, once; return the requests without them."""
        _same([learning(request) for request in requests.values()])
        staying = (request for request in requests.values() if request["op"] != "flush")
        if updates := next(staying, next(iter(requests.values()))).get("updates"):
            for call in (update[1] for update in updates if update[0] == "release"):
                self._calls.pop(call, None)
            self._ask({"op": "flush", "updates": updates})
        return {site: request | {"updates": []} for site, request in requests.items()}

    def answer_alone(self, site: Any, request: Message) -> Message:
        """Answer a request that `stands_alone`."""
        return self.answer(self.learn({site: request}))[site]

    def answer(self, requests: dict[Any, Message]) -> dict[Any, Message]:
        """Answer one request from every site. A site that sends "flush" is leaving."""
        staying = {site: request for site, request in requests.items() if request["op"] != "flush"}
        first = next(iter((staying or requests).values()))
        _same([(request["op"], request.get("call")) for request in staying.values()] or [None])
        if first["op"] == "forward":
            self._forms |= {site: r["form"] for site, r in staying.items() if "form" in r}
            sizes = {site: request["samples"] for site, request in staying.items()}
            self._sizes = sizes if "call" in first else self._sizes
            replies = self._forward(first, staying, sizes)
            for site, reply in replies.items():
                reply["share"] = sizes[site] / sum(sizes.values())
                if "tracked" in reply and "gradients" not in reply:
                    self._calls[first["call"]] = sizes
        elif first["op"] == "backward":
            sizes = (
                self._calls[first["call"]] if first.get("keep") else self._calls.pop(first["call"])
            )
            replies = self._backward(first, staying, sizes)
        elif first["op"] == "norms":
            replies = dict.fromkeys(staying, self._ask(first))
        else:
            replies = dict.fromkeys(staying, self._gather(first["op"], staying) if staying else {})
        return {site: replies.get(site, {}) for site in requests}

    @abstractmethod
    def _forward(
        self, first: Message, requests: dict[Any, Message], by_site: dict[Any, int]
    ) -> dict[Any, Message]: ...

    @abstractmethod
    def _backward(
        self, first: Message, requests: dict[Any, Message], by_site: dict[Any, int]
    ) -> dict[Any, Message]: ...

    def _ask(self, request: Message) -> Message:
        reply = self.session.answer(request)
        if "error" in reply:
            raise SplitError(reply["error"])
        return reply

    def _gather(self, op: str, requests: dict[Any, Message]) -> Message:
        if op == "pace":
            return {"samples": sum(request["samples"] for request in requests.values())}
        total = sum(self._sizes[site] for site in requests)
        means = []
        for tensors in zip(*(request["weights"] for request in requests.values()), strict=True):
            parts = [
                t * (self._sizes[s] / total)
                for s, t in zip(requests, tensors, strict=True)
                if t is not None
            ]
            means.append(torch.stack(parts).sum(0) if parts else None)
        return {"weights": means}


class _OneByOne(Joiner):
    """Runs each site's batch by itself, and adds up the gradients. Their lengths may differ."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._places: dict[Any, int] = {}

    def _forward(
        self, first: Message, requests: dict[Any, Message], by_site: dict[Any, int]
    ) -> dict[Any, Message]:
        return {s: self._ask_for(s, r | {"form": self._forms[s]}) for s, r in requests.items()}

    def _backward(
        self, first: Message, requests: dict[Any, Message], by_site: dict[Any, int]
    ) -> dict[Any, Message]:
        replies = {}
        for site, request in requests.items():
            share = by_site[site] / sum(by_site.values())
            reply = self._ask_for(
                site, request | {"gradients": _scaled(request["gradients"], share)}
            )
            replies[site] = reply | {"gradients": _scaled(reply["gradients"], 1 / share)}
        return replies

    def _ask_for(self, site: Any, request: Message) -> Message:
        place = self._places.setdefault(site, len(self._places))
        own = {"call": (request["call"], place)} if "call" in request else {}
        return self._ask(request | own)

    def _ask(self, request: Message) -> Message:
        updates = []
        for update in request.get("updates", ()):
            of_a_call = update[0] in ("accumulate", "release")
            updates += (
                [[update[0], (update[1], p)] for p in self._places.values()]
                if of_a_call
                else [update]
            )
        return super()._ask(request | {"updates": updates})


class _Private(_OneByOne):
    """Each site's samples are clipped and noised apart, and then count as one batch."""

    def _backward(
        self, first: Message, requests: dict[Any, Message], by_site: dict[Any, int]
    ) -> dict[Any, Message]:
        return {site: self._ask_for(site, request) for site, request in requests.items()}

    def _gather(self, op: str, requests: dict[Any, Message]) -> Message:
        if op != "clip":
            return super()._gather(op, requests)
        divisor = sum(self._sizes[site] for site in requests)
        for site, request in requests.items():
            self._ask_for(site, request | {"divisor": divisor})
        return {}


class _Concatenating(Joiner):
    """Runs the sites' batches as one, so that batch statistics are those of all sites."""

    def _forward(
        self, first: Message, requests: dict[Any, Message], by_site: dict[Any, int]
    ) -> dict[Any, Message]:
        program = cast(RecordedProgram, self.session.body.program)
        sizes = list(by_site.values())
        form = _same([_resized(self._forms[s], n, sum(sizes)) for s, n in by_site.items()])
        division = program.variant(form).division
        columns = zip(division.up, *(r["activations"] for r in requests.values()), strict=True)
        joined = first | {"form": form}
        joined["activations"] = [_join(node, values, sizes) for node, *values in columns]
        if program.example:  # Each site's digest is for its own batch size.
            joined.pop("digest", None)
        if "labels" in first:
            joined["labels"] = torch.cat([request["labels"] for request in requests.values()])
        reply = self._ask(joined)
        replies = {}
        for place, site in enumerate(requests):
            own = replies[site] = dict(reply)
            if "loss" not in first:
                results = zip(division.down, reply["activations"], strict=True)
                own["activations"] = [_part(node, value, sizes, place) for node, value in results]
            if "gradients" in reply:
                own["gradients"] = _own_gradients(reply["gradients"], sizes, place)
        return replies

    def _backward(
        self, first: Message, requests: dict[Any, Message], by_site: dict[Any, int]
    ) -> dict[Any, Message]:
        sizes, gradients = list(by_site.values()), []
        for index, model in enumerate(first["gradients"]):
            # A site that has dropped out since the forward pass adds nothing.
            parts = [
                requests[site]["gradients"][index] * (size / sum(sizes))
                if site in requests
                else model.new_zeros(size, *model.shape[1:])
                for site, size in by_site.items()
                if model is not None
            ]
            gradients.append(torch.cat(parts) if parts else None)
        reply = self._ask(first | {"gradients": gradients})
        return {
            site: reply | {"gradients": _own_gradients(reply["gradients"], sizes, place)}
            for place, site in enumerate(by_site)
        }


def stands_alone(request: Message) -> bool:
    """Whether a request is a validation batch, of which sites may have different numbers."""
    return request["op"] == "forward" and "call" not in request and not learning(request)


def learning(request: Message) -> list[Any]:
    """Return the updates that all sites must agree on."""
    return [u for u in request.get("updates", ()) if u[0] not in ("release", "freeze")]


def _same(values: Sequence[Any], problem: str = OUT_OF_STEP) -> Any:
    if any(value != values[0] for value in values):
        raise SplitError(problem)
    return values[0]


def _resized(form: Any, size: int, total: int) -> Any:
    """Return the form of the joined call, if forms have shapes."""
    match form:
        case ["tensor", [first, *rest], dtype] if first == size:
            return ["tensor", [total, *rest], dtype]
        case list():
            return [_resized(item, size, total) for item in form]
        case dict():
            return {key: _resized(item, size, total) for key, item in form.items()}
    return form


def _counts_samples(node: Node) -> bool:
    """Whether a size is, or is computed from, a tensor's first dimension."""
    if node.name in ("size", "shape", "numel"):
        return [*node.args[1:], *node.kwargs.values()] in ([], [0])
    if node.name == "getitem":
        index = node.args[1]
        if (index.start or 0 if isinstance(index, slice) else index) != 0:
            return False
    return node.is_size and any(map(_counts_samples, node.inputs))


def _join(node: Node, values: list[Any], sizes: list[int]) -> Any:
    problem = (
        f"The sites' values for {node.name!r} cannot be joined: what crosses the cut must have "
        "the batch as its first dimension, and be alike otherwise. Choose another cut."
    )
    if not node.is_size:
        groups = list(zip(*(find(value, Tensor) for value in values), strict=True))
        joined = iter([_join_tensors(group, sizes, problem) for group in groups])
        return replace(values[0], Tensor, lambda _: next(joined))
    if not _counts_samples(node):
        return _same(values, problem)
    if isinstance(values[0], tuple):
        return torch.Size([sum(v[0] for v in values), *_same([v[1:] for v in values], problem)])
    _same([value / size for value, size in zip(values, sizes, strict=True)], problem)
    return sum(values)


def _join_tensors(tensors: Sequence[Tensor], sizes: list[int], problem: str) -> Tensor:
    _same([(tensor.shape[1:], tensor.dtype) for tensor in tensors], problem)
    _same([[tensor.shape[:1] for tensor in tensors], [(size,) for size in sizes]], problem)
    return torch.cat(list(tensors))


def _part(node: Node, value: Any, sizes: list[int], place: int) -> Any:
    if not node.is_size:
        return replace(value, Tensor, lambda tensor: _rows(tensor, sizes, place))
    if not _counts_samples(node):
        return value
    if isinstance(value, tuple):
        return torch.Size([_part(node, value[0], sizes, place), *value[1:]])
    return value * sizes[place] // sum(sizes)


def _rows(tensor: Tensor, sizes: list[int], place: int) -> Tensor:
    if tensor.shape[:1] != (sum(sizes),):
        raise SplitError(
            f"The body returns shape {tuple(tensor.shape)}, which cannot be shared out among the "
            "sites: its results must have the batch as their first dimension."
        )
    return tensor.narrow(0, sum(sizes[:place]), sizes[place])


def _own_gradients(gradients: list[Any], sizes: list[int], place: int) -> list[Any]:
    """Return a site's rows, scaled back from the joint loss to its own."""
    rows = replace(gradients, Tensor, lambda tensor: _rows(tensor, sizes, place))
    return _scaled(rows, sum(sizes) / sizes[place])


def _scaled(gradients: list[Any], factor: float) -> list[Any]:
    return replace(gradients, Tensor, lambda tensor: tensor * factor)
