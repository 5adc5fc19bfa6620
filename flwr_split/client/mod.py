"""`split_mod`, which takes a ClientApp through the messages of a split learning run."""

import logging
import re
import secrets
import traceback
from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import Any, cast

import torch
from flwr.app import Context, Message, MessageType, RecordDict
from flwr.common import log

from flwr_split import files
from flwr_split.client.account import BudgetSpent
from flwr_split.client.calling import current_turn
from flwr_split.client.routes import LocalTurn, NetworkTurn
from flwr_split.client.sealing import opened
from flwr_split.client.site import Site, is_real, lasting_id, load_key, log_sent
from flwr_split.client.turn import Turn
from flwr_split.errors import SplitError, place_in_users_code
from flwr_split.flower import flowers_mods_in
from flwr_split.hardware import using_threads
from flwr_split.link import Invitation
from flwr_split.messages import BODY, NOTE, Delivery, Failure, Hello, Place, Ticket, payload_bytes
from flwr_split.privacy.rules import Rules
from flwr_split.randomness import HOST, Stream, holding

Handler = Callable[[Message, Context], Message]

_PRIVACY_MODS = frozenset(
    {"LocalDpMod", "adaptiveclipping_mod", "fixedclipping_mod", "secagg_mod", "secaggplus_mod"}
)
_QUOTE_NO_DATA = re.compile(
    r"flwr_split\.((client|cut|link|body|privacy)\..*|errors|files|messages|app\.(node|config))"
)


def split_mod(msg: Message, context: Context, call_next: Handler) -> Message:
    """Let a ClientApp take part in split learning. It goes first among the app's mods.

    Other messages pass through, but a real site logs its replies and keeps its errors' text, and
    one with rules trains and evaluates only for flwr-split's strategies.
    """
    hello, ticket, delivery = (kind.read(msg.content) for kind in (Hello, Ticket, Delivery))
    if not (hello or ticket or delivery):
        return _pass_on(msg, context, call_next) if is_real(context) else call_next(msg, context)
    del msg.content[NOTE]  # It holds the token, which the user's code might log.
    note: Any = ticket or delivery
    simulated = cast(Hello, hello).simulated if not note else Place(*note.at).store is not None
    try:
        if isinstance(ticket, Ticket):
            _check_mods(call_next, ticket)
            return _take_turn(ticket, msg, context, call_next)
        if isinstance(delivery, Delivery):
            return _save_model(delivery, msg, context)
        return Message(_introduce(context, simulated).write(RecordDict()), reply_to=msg)
    except Exception as error:
        if not simulated or is_real(context):
            reason = discreetly(error)
        elif isinstance(error, SplitError):
            reason = f"{error}{_place_of(error)}"
        else:
            raise
        return Message(Failure(reason).write(RecordDict()), reply_to=msg)


def discreetly(error: Exception) -> str:
    """Log an error at the site, and return what the server may hear of it.

    That is its kind, since its text may quote a patient's data. flwr-split's own errors about
    the model, the link and the site's rules quote none, and are passed on.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    harmless = _QUOTE_NO_DATA.fullmatch(frame.f_globals.get("__name__", ""))
    if isinstance(error, SplitError) and harmless and not error.__cause__:
        log(logging.ERROR, "%s", reason := f"{error}{_place_of(error)}")
        return reason
    log(logging.ERROR, "The site failed: %s", error, exc_info=not isinstance(error, SplitError))
    return (
        f"The site failed with {type(error).__name__}. Its text may quote a patient's values, so "
        "it is only in that SuperNode's log."
    )


def _pass_on(msg: Message, context: Context, call_next: Handler) -> Message:
    kind = msg.metadata.message_type
    if not kind.startswith(MessageType.QUERY) and Rules.of(context.node_config).restrict:
        raise SplitError("This site has rules, which only a flwr-split strategy can keep.")
    try:
        reply = _checked(call_next(msg, context))
    except Exception as error:
        log_sent(context, event="reply", to=kind, error=type(error).__name__)
        raise SplitError(discreetly(error)) from None
    size = sum(map(payload_bytes, reply.content.array_records.values()))
    log_sent(context, event="reply", to=kind, records=_records_in(reply), bytes={"weights": size})
    return reply


def _checked(reply: Message) -> Message:
    if reply.has_error():
        raise RuntimeError(reply.error.reason)
    return reply


def _records_in(reply: Message) -> dict[str, Any]:
    records: dict[str, Any] = {**reply.content.metric_records, **reply.content.config_records}
    return {name: dict(record) for name, record in records.items() if name != NOTE}


def _place_of(error: Exception) -> str:
    return place_in_users_code(reversed(list(traceback.walk_tb(error.__traceback__))))


def _introduce(context: Context, simulated: bool) -> Hello:
    settings = context.node_config
    partition, partitions = map(settings.get, ("partition-id", "num-partitions"))
    return Hello(
        simulated,
        None if simulated or partition is not None else lasting_id(context),
        key.fingerprint if (key := load_key(settings)) else None,
        None if partition is None else int(partition),
        None if partitions is None else int(partitions),
        torch.cuda.is_available(),
        torch.get_num_threads(),
    )


def _check_mods(call_next: Handler, ticket: Ticket) -> None:
    for name in flowers_mods_in(call_next) if ticket.plan["cut"] else ():
        if name in _PRIVACY_MODS:
            raise SplitError(
                f"{name} would protect only the head and tail, while the server sees every batch's "
                "activations and trains the body on them: remove it from the mods, and give the "
                "strategy dp= or encrypt=."
            )


def _save_model(delivery: Delivery, msg: Message, context: Context) -> Message:
    site = Site(context, Place(*delivery.at))
    state: Any = msg.content.array_records[BODY].to_torch_state_dict()
    state = opened(state, delivery, site.key()) if delivery.sealed else state
    answer = Delivery(delivery.at, {}, {}, str(site.save_model(state)))
    return Message(answer.write(RecordDict()), reply_to=msg)


def _take_turn(ticket: Ticket, msg: Message, context: Context, call_next: Handler) -> Message:
    site, kind = Site(context, ticket.place), msg.metadata.message_type
    training = kind.startswith(MessageType.TRAIN)
    _admit(site, ticket)
    # The server knows the seed. So a real site is seeded only if it plays a partition, and
    # even then not in NumPy, from which privacy mods draw their noise.
    stream = HOST
    if ticket.terms.dp:
        stream = Stream(secrets.randbits(63))
    elif not site.is_real or "partition-id" in site.settings:
        stream = Stream(ticket.loop_seed, torch_only=site.is_real)
    start = (ticket, site, stream, training)
    entry: dict[str, Any] = {"round": ticket.round, "turn": kind}
    site.log(event="begin", **entry)
    turn = None
    try:
        with (
            holding(HOST) if stream is HOST else stream,
            using_threads(ticket.threads) if ticket.threads else nullcontext(),
            # A backward pass waits on the link, which must not block autograd's shared GPU threads.
            torch.autograd.set_multithreading_enabled(False),
            closing(
                NetworkTurn(*start, Invitation(**ticket.invitation))
                if ticket.invitation
                else LocalTurn(*start, msg.content)
            ) as turn,
        ):
            msg.content[ticket.arrays_key] = turn.head
            reply = _run_handler(turn, msg, context, call_next)
            entry["records"] = _records_in(reply)
            return reply
    except BaseException as error:
        entry["error"] = type(error).__name__
        raise
    finally:
        site.log(event="end", **entry, bytes=dict(+turn.sent) if turn else {})


def _admit(site: Site, ticket: Ticket) -> None:
    """Hold a run against the site's rules and, in its first turn, say what will leave."""
    try:
        site.rules.check(ticket.terms)
    except SplitError as error:
        site.log(event="refused", reason=str(error))
        raise
    if site.is_real and not (marker := site.in_run("terms.txt")).exists():
        lines = ticket.terms.statement()
        log(logging.INFO, "In run %s this site sends:\n- %s", ticket.place.run, "\n- ".join(lines))
        site.log(event="terms", sends=lines)
        files.write(marker, "".join(f"{line}\n" for line in lines))


def _run_handler(turn: Turn, msg: Message, context: Context, call_next: Handler) -> Message:
    token = current_turn.set(turn)
    try:
        reply = call_next(msg, context)
    except BudgetSpent:
        return Message(turn.decline(), reply_to=msg)
    except RuntimeError as error:
        if turn.attachment is None and "Missing key(s) in state_dict" in str(error):
            raise SplitError(
                "The message holds only the head and tail: replace load_state_dict with "
                f"model = attach(model, msg).{_place_of(error)}"
            ) from None
        raise
    finally:
        current_turn.reset(token)
    turn.finish(_checked(reply).content)
    return reply
