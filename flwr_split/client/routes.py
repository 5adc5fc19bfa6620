"""The two ways in which a turn reaches its body: in this process, or over the network."""

import functools
from typing import Any

import torch
from flwr.app import ArrayRecord, RecordDict
from torch import Tensor

from flwr_split.body import Body, Session, find_factory, session_for
from flwr_split.client.loading import kept_in
from flwr_split.client.site import Site
from flwr_split.client.turn import Turn
from flwr_split.cut import Program
from flwr_split.link import Frame, Invitation, Link, LocalLink, NetworkLink, Packer
from flwr_split.link.meter import bytes_in
from flwr_split.messages import BODY, Ticket, payload_bytes
from flwr_split.randomness import Stream, holding


class LocalTurn(Turn):
    """A simulated turn with the body in this process, or any turn of an uncut model."""

    def __init__(
        self, ticket: Ticket, site: Site, stream: Stream, training: bool, content: RecordDict
    ) -> None:
        super().__init__(ticket, site, stream, training)
        self._given = content.array_records[ticket.arrays_key]
        self._body: Any = content.pop(BODY)
        self._session: Session | None = None
        self.head = self._fetch_head()

    def close(self) -> None:
        """Give the model back and free the body."""
        super().close()
        if self._session:
            self._session.close()

    def _begin(self) -> ArrayRecord:
        return self._given

    def _fetch_frozen(self, key: str, like: Tensor) -> Tensor:
        self._fetched.append(key)
        tensor: Tensor = self._ticket.frozen[key]
        return tensor

    def _link_for(self, program: Program) -> Link:
        ticket = self._ticket
        factory = find_factory(ticket.factory) if ticket.factory else None
        frozen = {key: t for key, t in ticket.frozen.items() if key not in ticket.digests}
        body = Body(program, frozen | self._body.to_torch_state_dict())
        kind = session_for(self._terms.dp if self._training else None)
        self._session = kind(body, ticket.body_seed or 0, factory)
        packer = Packer(ticket.codec, bool(program.tail), ticket.body_seed or 0)
        return LocalLink(functools.partial(packer.answer, self._session.answer), self._meter)

    def _hand_in(self, content: RecordDict, head: ArrayRecord | None, weight: float) -> None:
        session = self._session
        if head is not None:
            self.sent["weights"] += payload_bytes(head)
            content[self._ticket.arrays_key] = head
            content[BODY] = ArrayRecord(session.body.state()) if session else self._body


class NetworkTurn(Turn):
    """A turn against the server's body. It dials at once, and waits when it needs the head."""

    def __init__(
        self, ticket: Ticket, site: Site, stream: Stream, training: bool, invitation: Invitation
    ) -> None:
        super().__init__(ticket, site, stream, training)
        proxy = site.settings.get("link-proxy")
        self._link = NetworkLink(invitation, proxy=str(proxy) if proxy else None)
        if site.is_real:
            self._link.before_sending = self._note
        try:
            self._request({"op": "arrive"})
        except BaseException:
            self._link.close()
            raise

    def close(self) -> None:
        """Give the model back and hang up."""
        try:
            super().close()
        finally:
            self._link.close()

    def _note(self, frame: Frame) -> None:
        if "labels" in frame.tree:
            self.site.rules.check_labels(self._terms)
        self.sent.update(bytes_in(frame))

    def _announce(self, epsilon: float) -> None:
        self._request({"op": "spent", "epsilon": epsilon})

    def _begin(self) -> ArrayRecord:
        return ArrayRecord(self._request({"op": "begin"})["weights"])

    def _link_for(self, program: Program) -> Link:
        return self._link

    def _fetch_frozen(self, key: str, like: Tensor) -> Tensor:
        def fetch() -> Tensor:
            self._fetched.append(key)
            values, start = torch.empty(like.numel(), dtype=like.dtype), 0
            while start < len(values):
                piece = self._request({"op": "frozen", "key": key, "start": start})["weights"]
                values[start : start + len(piece)] = piece
                start += len(piece)
            return values.view(like.shape)

        if not self.site.is_real:
            return fetch()
        return kept_in(self.site.in_store("frozen"), self._ticket.digests[key], fetch)

    def _hand_in(self, content: RecordDict, head: ArrayRecord | None, weight: float) -> None:
        len(self.head)  # Waits for the turn, if the handler never asked for the head.
        weights = None if head is None else head.to_torch_state_dict()
        self._request({"op": "end", "weights": weights, "weight": weight})

    def _request(self, request: dict[str, Any]) -> dict[str, Any]:
        with holding(None):
            return self._link.request(request)
