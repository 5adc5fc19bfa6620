"""A client's side of one turn."""

import functools
from typing import Any

import torch
from flwr.app import ArrayRecord, RecordDict
from torch import Tensor, nn

from flwr_split.body import Body, Session, find_factory
from flwr_split.client.attachment import Attachment, is_attached
from flwr_split.client.in_step import InStepAttachment
from flwr_split.client.loading import kept_in, load, load_frozen, refuse_blanks
from flwr_split.client.local_loss import LocalLossAttachment
from flwr_split.client.site import Site
from flwr_split.cut import Program, check_model, follow_plan
from flwr_split.cut.program import layout
from flwr_split.errors import SplitError
from flwr_split.flower import AwaitedArrays
from flwr_split.hardware import device_for
from flwr_split.link import Invitation, Link, LocalLink, Meter, NetworkLink, Packer
from flwr_split.messages import BODY, Receipt, Ticket, select
from flwr_split.randomness import Stream, holding


class Turn:
    """Attaches the user's model, and hands in the result. Subclasses provide the link."""

    def __init__(self, ticket: Ticket, site: Site, stream: Stream) -> None:
        self.head: ArrayRecord = AwaitedArrays(self._fetch_head)
        self.attachment: Attachment | None = None
        # Sites in step share a lane, and run at once.
        self.device = device_for(ticket.lane if ticket.order == "turn" else site.number)
        self._ticket = ticket
        self._site = site
        self._stream = stream
        self._meter = Meter()
        self._fetched: list[str] = []

    def attach(self, model: nn.Module) -> None:
        """Load the head and tail into the model, and put its body behind the link."""
        if self.attachment:
            raise SplitError("attach was called twice for one message: keep the first model.")
        if is_attached(model):
            raise SplitError("Another client has this model: build a new one in each handler.")
        check_model(model)
        self._compare(layout(model.state_dict()), self._ticket.keys)
        load_frozen(model, self._ticket.digests, self._fetch_frozen)
        refuse_blanks(model)
        program = follow_plan(model, self._ticket.plan)
        self._compare(program.settings())
        if program.digest != self._ticket.digest:
            raise SplitError(
                "The client's model has another forward pass than the server's: build both in "
                "the same way."
            )
        if not self.head and program.travelling(program.client_keys):
            raise SplitError(
                "This site has lost its private head, perhaps in a restart: start a new run."
            )
        load(model, self.head.to_torch_state_dict())
        ticket, memory = self._ticket, dict(self._site.recall("classifier").to_torch_state_dict())
        kind: type[Attachment] = InStepAttachment if ticket.order == "step" else Attachment
        kind = LocalLossAttachment if ticket.local_loss else kind
        link = self._link_for(program)
        link.packer = Packer(ticket.codec, bool(program.tail), ticket.loop_seed)
        self.attachment = kind(model, program, link, self._stream, ticket, memory)

    def finish(self, content: RecordDict, training: bool) -> None:
        """Complete the body's work, and put the turn's result where the server expects it."""
        if self.attachment:
            self.attachment.body.flush()
        head = None
        weight = next(
            (r.get(self._ticket.weight_key) for r in content.metric_records.values()), None
        )
        if not isinstance(weight, int | float) or not 0 <= weight < float("inf"):
            raise SplitError(
                f"The reply needs a MetricRecord with the sample count under "
                f"{self._ticket.weight_key!r}, as for FedAvg."
            )
        withheld = training or self._ticket.heads == "private"
        records = [content.pop(key) for key in list(content.array_records)] if withheld else []
        if training and weight:
            head = self._checked_head(records)
        self._hand_in(content, None if head is None else select(head, self._ticket.returns), weight)
        feed = self.attachment.feed if self.attachment else None
        Receipt(
            weight,
            feed.scored if feed else 0,
            self._fetched,
            dict(self._meter.up),
            dict(self._meter.down),
        ).write(content)
        if head is not None and self._ticket.heads == "private":
            self._site.keep("head", head)
        if head is not None and feed and (memory := feed.memory()):
            self._site.keep("classifier", ArrayRecord(memory))

    def close(self) -> None:
        """Give the model back."""
        if self.attachment:
            self.attachment.undo()

    def _fetch_head(self) -> ArrayRecord:
        sent = self._begin()
        if self._ticket.heads != "private":
            return sent
        if not self._ticket.simulated:
            self._site.folder(None)  # Fails now, and not when the run is over.
        return self._site.recall("head") or sent

    def _begin(self) -> ArrayRecord:
        raise NotImplementedError

    def _link_for(self, program: Program) -> Link:
        raise NotImplementedError

    def _hand_in(self, content: RecordDict, head: ArrayRecord | None, weight: float) -> None:
        raise NotImplementedError

    def _fetch_frozen(self, key: str, like: Tensor) -> Tensor:
        raise NotImplementedError

    def _compare(self, ours: dict[str, str], keys: list[str] | None = None) -> None:
        theirs = self._ticket.settings
        # Settings that only one side knows come from different torch versions.
        for name in [*ours, *keys] if keys else (name for name in ours if name in theirs):
            if ours.get(name) != theirs.get(name):
                raise SplitError(
                    f"The client's model differs from the server's: {name} is "
                    f"{ours.get(name, 'missing')} here and {theirs.get(name, 'missing')} there. "
                    "Build both in the same way."
                )

    def _checked_head(self, records: list[Any]) -> ArrayRecord:
        if self._ticket.plan["cut"] and not self.attachment:
            raise SplitError("The ClientApp trained without attach: use attach(Net(), msg).")
        keys = list(self.head)
        if self.attachment:
            self.attachment.check_frozen()
            keys = self.attachment.program.client_keys
        given = {key for record in records for key in record}
        odd = sorted(given.difference(keys)) or sorted(set(self.head) - given)
        if len(records) != 1 or odd:
            raise SplitError(
                "The reply needs exactly one ArrayRecord, made from the attached model's "
                f"state_dict(){f': they disagree on {odd[0]!r}' if odd else ''}."
            )
        return select(records[0], [key for key in keys if key in records[0]])


class LocalTurn(Turn):
    """A simulated turn, with the body in this process."""

    def __init__(self, ticket: Ticket, site: Site, stream: Stream, content: RecordDict) -> None:
        super().__init__(ticket, site, stream)
        self._sent = content.array_records[ticket.arrays_key]
        self._body: Any = content.pop(BODY)
        self._session: Session | None = None
        self.head = self._fetch_head()

    def close(self) -> None:
        """Give the model back and free the body."""
        super().close()
        if self._session:
            self._session.close()

    def _begin(self) -> ArrayRecord:
        return self._sent

    def _fetch_frozen(self, key: str, like: Tensor) -> Tensor:
        self._fetched.append(key)
        tensor: Tensor = self._ticket.frozen[key]
        return tensor

    def _link_for(self, program: Program) -> Link:
        ticket = self._ticket
        factory = find_factory(ticket.factory) if ticket.factory else None
        frozen = {key: t for key, t in ticket.frozen.items() if key not in ticket.digests}
        body = Body(program, frozen | self._body.to_torch_state_dict())
        self._session = Session(body, ticket.body_seed or 0, factory)
        packer = Packer(ticket.codec, bool(program.tail), ticket.body_seed or 0)
        return LocalLink(functools.partial(packer.answer, self._session.answer), self._meter)

    def _hand_in(self, content: RecordDict, head: ArrayRecord | None, weight: float) -> None:
        session = self._session
        if head is not None:
            content[self._ticket.arrays_key] = head
            content[BODY] = ArrayRecord(session.body.state()) if session else self._body


class NetworkTurn(Turn):
    """A turn against the server's body. It dials at once, and waits when it needs the head."""

    def __init__(self, ticket: Ticket, site: Site, stream: Stream, invitation: Invitation) -> None:
        super().__init__(ticket, site, stream)
        self._link = NetworkLink(invitation)
        try:
            self._request({"op": "arrive"})
        except SplitError:
            self._link.close()
            raise

    def close(self) -> None:
        """Give the model back and hang up."""
        super().close()
        self._link.close()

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

        if self._ticket.simulated:
            return fetch()
        return kept_in(self._site.in_store("frozen"), self._ticket.digests[key], fetch)

    def _hand_in(self, content: RecordDict, head: ArrayRecord | None, weight: float) -> None:
        len(self.head)  # Waits for the turn, if the handler never asked for the head.
        weights = None if head is None else head.to_torch_state_dict()
        self._request({"op": "end", "weights": weights, "weight": weight})

    def _request(self, request: dict[str, Any]) -> dict[str, Any]:
        with holding(None):
            return self._link.request(request)
