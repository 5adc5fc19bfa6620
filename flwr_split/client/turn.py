"""A client's side of one turn."""

import secrets
from collections import Counter
from typing import Any

from flwr.app import ArrayRecord, MetricRecord, RecordDict
from torch import Tensor, nn

from flwr_split.body import session_for
from flwr_split.client.account import Account
from flwr_split.client.attachment import Attachment, is_attached
from flwr_split.client.dp_sgd import DPAttachment, DPInStepAttachment
from flwr_split.client.in_step import InStepAttachment
from flwr_split.client.loading import load, load_frozen, refuse_blanks
from flwr_split.client.local_dp import LocalDPAttachment, LocalDPInStepAttachment
from flwr_split.client.local_loss import LocalLossAttachment
from flwr_split.client.sealing import SealedBody
from flwr_split.client.site import Site
from flwr_split.client.tracing import Trace
from flwr_split.cut import Program, check_model, follow_plan
from flwr_split.cut.program import layout
from flwr_split.errors import SplitError
from flwr_split.flower import AwaitedArrays
from flwr_split.hardware import device_for
from flwr_split.link import Link, Meter, Packer
from flwr_split.messages import SEALED_HEAD, Receipt, Ticket, select
from flwr_split.privacy.sealed import seal, unseal
from flwr_split.randomness import Stream


class Turn:
    """Attaches the user's model, and hands in the result. Subclasses provide the link.

    `sent` counts the bytes that have left a real site, by kind.
    """

    def __init__(self, ticket: Ticket, site: Site, stream: Stream, training: bool) -> None:
        self.head: ArrayRecord = AwaitedArrays(self._fetch_head)
        self.attachment: Attachment | None = None
        # Sites in step share a lane, and run at once.
        self.device = device_for(ticket.lane if ticket.order == "turn" else site.number)
        self.site = site
        self.sent = Counter[str]()
        self._ticket, self._terms = ticket, ticket.terms
        self._stream = stream
        self._training = training
        self._meter = Meter()
        self._trace = Trace() if ticket.timed else None
        self._fetched: list[str] = []
        self._kept = site.recall()
        self._sealed_body: SealedBody | None = None
        dp = self._terms.dp
        self._account = Account(site, ticket, dp, self._announce) if dp and training else None
        if self._terms.encrypt:
            self._key = site.key()
            if ticket.key not in (None, self._key.fingerprint):
                raise SplitError("This site's key is not the other sites': give all one key-file.")

    def attach(self, model: nn.Module) -> None:
        """Load the head and tail into the model, and put its body behind the link."""
        if self.attachment:
            raise SplitError("attach was called twice for one message: keep the first model.")
        if is_attached(model):
            raise SplitError("Another client has this model: build a new one in each handler.")
        ticket, terms = self._ticket, self._terms
        program = self._load(model)
        link = self._link_for(program)
        link.observer = self._trace
        if terms.seals_body:
            kind, seed = (
                session_for(self._account and terms.dp),
                ticket.body_seed or secrets.randbits(63),
            )
            link = self._sealed_body = SealedBody(program, self._key, link, kind, seed)
        link.packer = Packer(ticket.codec, bool(program.tail), ticket.loop_seed)
        memory = self._kept.get("classifier", {})
        self.attachment = self._kind()(
            model, program, link, self._stream, ticket, memory, self._account
        )
        if self._trace:
            self.attachment.on_pass = self._trace.note_pass
        hidden = terms.is_local or terms.seals_body or self.site.rules.allow_invertible_head
        if self.site.is_real and program.cut and not hidden:
            self.attachment.if_invertible = self.site.rules.refuse_inversion

    def finish(self, content: RecordDict) -> None:
        """Complete the body's work, and put the turn's result where the server expects it."""
        attachment, factors = self.attachment, dict[str, float]()
        if attachment:
            attachment.body.flush()
            attachment.settle()
        if self._sealed_body:
            self._sealed_body.flush()
        weight = self._weight_in(content)
        withheld = self._training or self._terms.whole_at_sites or self._terms.dp
        records = [content.pop(key) for key in list(content.array_records)] if withheld else []
        if self._account:  # Whatever else the reply says of the training data is outside ε.
            weight, factors = attachment.expected(weight) if attachment else (weight, factors)
            content.clear()
            content["metrics"] = MetricRecord({self._ticket.weight_key: weight})
        head = self._checked_head(records) if self._training and weight else None
        if head is not None:
            self._keep(head)
            head = select(head, self._ticket.returns)
        if head is not None and self._terms.seals_heads:
            head = ArrayRecord({SEALED_HEAD: seal(self._key, head.to_torch_state_dict())})
        self._hand_in(content, head, weight)
        self._receipt(weight, factors).write(content)

    def decline(self) -> RecordDict:
        """End the turn untaken, because the privacy budget is spent."""
        content = RecordDict()
        self._hand_in(content, None, 0)
        return self._receipt(0, {}, is_spent=True).write(content)

    def close(self) -> None:
        """Give the model back."""
        if self._sealed_body:
            self._sealed_body.close()
        if self.attachment:
            self.attachment.undo()
            self.attachment.settle()

    def _load(self, model: nn.Module) -> Program:
        check_model(model)
        self._compare(layout(model.state_dict()), self._ticket.keys)
        load_frozen(model, self._ticket.digests, self._fetch_frozen)
        refuse_blanks(model)
        program = follow_plan(model, self._ticket.plan)
        self._compare(program.settings())
        if program.digest != self._ticket.digest or (program.cut, program.tail) != (
            self._terms.cut,
            self._terms.tail,
        ):
            raise SplitError(
                "The client's model has another forward pass than the server's: build both in "
                "the same way."
            )
        self.site.rules.check_cut(program)
        if not self.head and program.travelling(program.client_keys):
            raise SplitError(
                "This site has lost its private head: restore its state-dir, or start a new run."
            )
        state = dict(self.head.to_torch_state_dict())
        if SEALED_HEAD in state:
            like = {key: program.blank_state[key] for key in self._ticket.returns}
            state = unseal(self._key, state[SEALED_HEAD], like)
        load(model, state)
        return program

    def _kind(self) -> type[Attachment]:
        in_step = self._ticket.order == "step"
        if self._terms.is_local:
            return LocalDPInStepAttachment if in_step else LocalDPAttachment
        if self._account:
            return DPInStepAttachment if in_step else DPAttachment
        if self._ticket.local_loss:
            return LocalLossAttachment
        return InStepAttachment if in_step else Attachment

    def _weight_in(self, content: RecordDict) -> float:
        key = self._ticket.weight_key
        weight = next((record.get(key) for record in content.metric_records.values()), None)
        if not isinstance(weight, int | float) or not 0 <= weight < float("inf"):
            raise SplitError(
                f"The reply needs a MetricRecord with the sample count under {key!r}, as for "
                "FedAvg."
            )
        return weight

    def _keep(self, head: ArrayRecord) -> None:
        """Store the private parts before the server can count the turn."""
        parts = {"classifier": self.attachment.feed.memory() if self.attachment else {}}
        if self._terms.heads == "private":
            parts["head"] = head.to_torch_state_dict()
        if any(parts.values()) or self._terms.whole_at_sites:
            self.site.keep(self._ticket.round, parts)

    def _receipt(self, weight: float, factors: dict[str, float], is_spent: bool = False) -> Receipt:
        return Receipt(
            weight,
            self.attachment.feed.scored if self.attachment else 0,
            self._fetched,
            dict(self._meter.up),
            dict(self._meter.down),
            self._account.epsilon if self._account else None,
            is_spent,
            factors,
            self._trace.report(factors, private=bool(self._terms.dp)) if self._trace else None,
        )

    def _fetch_head(self) -> ArrayRecord:
        sent = self._begin()
        private = self._terms.heads == "private" and "head" in self._kept
        return ArrayRecord(self._kept["head"]) if private else sent

    def _announce(self, epsilon: float) -> None:
        """Tell a server whose body may keep steps of a turn that fails."""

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
        terms = self._terms
        if (terms.cut or terms.dp or terms.encrypt) and not self.attachment:
            raise SplitError("The ClientApp trained without attach: use attach(Net(), msg).")
        keys = list(self.head)
        if self.attachment:
            self.attachment.check_frozen()
            keys = self.attachment.program.client_keys
        given = {key for record in records for key in record}
        needed = set(self._ticket.returns if SEALED_HEAD in self.head else self.head)
        odd = sorted(given.difference(keys)) or sorted(needed - given)
        if len(records) != 1 or odd:
            raise SplitError(
                "The reply needs exactly one ArrayRecord, made from the attached model's "
                f"state_dict(){f': they disagree on {odd[0]!r}' if odd else ''}."
            )
        return select(records[0], [key for key in keys if key in records[0]])
