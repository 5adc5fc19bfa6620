"""`split_mod`, `attach`, and the rest of what a ClientApp calls."""

import logging
import traceback
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from flwr.app import Context, Message, MessageType, RecordDict
from flwr.common import log
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, Subset

from flwr_split.client.attachment import Attachment
from flwr_split.client.feed import Batches
from flwr_split.client.overlap import MAX_IN_FLIGHT, train_on_server
from flwr_split.client.site import Site
from flwr_split.client.turn import LocalTurn, NetworkTurn, Turn
from flwr_split.cut.recorded import RecordedProgram
from flwr_split.errors import ConfigError, SplitError, place_in_users_code
from flwr_split.flower import flowers_mods_in
from flwr_split.hardware import device_for, using_threads
from flwr_split.link import Invitation
from flwr_split.messages import BODY, NOTE, Delivery, Failure, Hello, Ticket
from flwr_split.randomness import HOST, Stream, holding
from flwr_split.selection import Scorer

Model = TypeVar("Model", bound=nn.Module)
Handler = Callable[[Message, Context], Message]

_PRIVACY_MODS = frozenset(
    {"LocalDpMod", "adaptiveclipping_mod", "fixedclipping_mod", "secagg_mod", "secaggplus_mod"}
)

_turn: ContextVar[Turn | None] = ContextVar("turn", default=None)


def split_mod(msg: Message, context: Context, call_next: Handler) -> Message:
    """Let a ClientApp take part in split learning. It goes first among the app's mods.

    Messages from other strategies pass through unchanged.
    """
    if Hello.read(msg.content):
        partition, partitions = map(context.node_config.get, ("partition-id", "num-partitions"))
        answer = Hello(
            None if partition is None else int(partition),
            None if partitions is None else int(partitions),
            torch.cuda.is_available(),
            torch.get_num_threads(),
        )
        return Message(answer.write(RecordDict()), reply_to=msg)
    ticket, delivery = Ticket.read(msg.content), Delivery.read(msg.content)
    if not (ticket or delivery):
        return call_next(msg, context)
    del msg.content[NOTE]  # It holds the token, which the user's code might log.
    try:
        if ticket:
            _check_mods(call_next, ticket)
            return _take_turn(ticket, msg, context, call_next)
        return _save_model(cast(Delivery, delivery), msg, context)
    except SplitError as error:
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        reason = f"{error}{place_in_users_code(frames)}"
        if not (ticket and ticket.simulated):
            log(logging.ERROR, "%s", reason)
        return Message(Failure(reason).write(RecordDict()), reply_to=msg)


def attach(model: Model, msg: Message) -> Model:
    """Load this turn's weights into a model, and have its body run on the server.

    The model is changed in place, until the handler returns. It is called, trained and moved
    to a device as before; its `state_dict()` holds what is trained of the head and tail. It may
    be built on the meta device, so that the body never takes memory. On a real SuperNode this
    waits for the client's turn, so load data first. Under a strategy that does not split, such
    as FedAvg, it only loads the weights.
    """
    if turn := _turn.get():
        turn.attach(model)
    elif NOTE in msg.content:
        raise SplitError("attach needs the mod: write ClientApp(mods=[split_mod]).")
    elif any(weight.is_meta for weight in model.parameters()):
        raise SplitError("This strategy does not split: build the model outside the meta device.")
    else:
        model.load_state_dict(next(iter(msg.content.array_records.values())).to_torch_state_dict())
    return model


def prepare(model: nn.Module, loader: "DataLoader[Any]", scorer: Scorer | None = None) -> Any:
    """Return the loader to train on in this turn. Call it once, after `attach` and `to`.

    With sample selection, the result yields the chosen samples, and its `dataset` holds them.
    Under `MultiSite`, `loader.batch_size` is that of the joined batch, and the result yields
    this site's share. Under `LocalLoss` it shows the labels to the attached model. Otherwise it
    is `loader` itself. `scorer` takes the place of the strategy's rule of selection.
    """
    turn = _turn.get()
    if turn is None or not (attachment := current_attachment()).wants_batches:
        return loader
    if attachment.model is not model:
        raise SplitError("prepare needs the model that attach returned.")
    dataset: Any = getattr(loader, "dataset", None)
    sampler: Any = getattr(loader, "sampler", None)
    whole = type(sampler) in (RandomSampler, SequentialSampler) and len(sampler) == len(dataset)
    if not (whole and loader.batch_size):
        raise SplitError(
            "prepare needs a DataLoader with a batch_size and no sampler of its own: wrap part "
            "of a data set in a Subset."
        )

    def read(schedule: list[Tensor]) -> "DataLoader[Any]":
        names = ("collate_fn", "num_workers", "pin_memory", "worker_init_fn")
        options = {name: getattr(loader, name) for name in names}
        return DataLoader(dataset, batch_sampler=[batch.tolist() for batch in schedule], **options)

    batches = Batches(
        attachment,
        len(dataset),
        read,
        loader.batch_size,
        shuffle=type(sampler) is RandomSampler,
        drop_last=loader.drop_last,
        scorer=scorer,
    )
    batches.dataset = Subset(dataset, batches.indices.tolist())
    return batches


def train_pipelined(
    model: nn.Module,
    batches: Iterable[Any],
    optimizer: Optimizer,
    *,
    loss: str = "cross-entropy",
    in_flight: int = 1,
    class_weights: list[float] | None = None,
) -> float:
    """Take a step for each batch of inputs and labels, and return the mean loss.

    **The labels are sent**, and the server computes the "cross-entropy" or "mse", which halves
    the round trips. With `in_flight` above 1 the client sends that many batches before it waits.
    The body still learns from each batch at once, and the head `in_flight - 1` steps late.
    """
    attachment = current_attachment()
    if attachment.model is not model:
        raise SplitError("train_pipelined needs the model that attach returned.")
    if loss not in ("cross-entropy", "mse") or in_flight not in range(1, MAX_IN_FLIGHT + 1):
        raise ConfigError(
            f"train_pipelined cannot take loss={loss!r} with in_flight={in_flight!r}: use "
            f"'cross-entropy' or 'mse', and 1 to {MAX_IN_FLIGHT} batches."
        )
    if class_weights and loss == "mse":
        raise ConfigError("class_weights are for classes: remove them.")
    if attachment.program.tail or not isinstance(attachment.program, RecordedProgram):
        raise ConfigError("With a tail or a relayed model, compute the loss in your own loop.")
    return train_on_server(
        attachment, batches, optimizer, in_flight, nullcontext(), loss=loss, balance=class_weights
    )


def lane_device() -> torch.device:
    """Return this turn's device: lanes take the visible GPUs in turn, or else the CPU."""
    turn = _turn.get()
    return turn.device if turn else device_for(0)


def current_attachment() -> Attachment:
    """Return what `attach` made in this handler."""
    turn = _turn.get()
    if turn is None or turn.attachment is None:
        raise SplitError("This needs a strategy of flwr-split, and attach(model, msg) before it.")
    return turn.attachment


def _check_mods(call_next: Handler, ticket: Ticket) -> None:
    for name in flowers_mods_in(call_next) if ticket.plan["cut"] else ():
        if name in _PRIVACY_MODS:
            raise SplitError(
                f"{name} would protect only the head and tail, while the server sees every batch's "
                "activations and trains the body on them: remove it from the mods."
            )


def _save_model(delivery: Delivery, msg: Message, context: Context) -> Message:
    path = Site(context, delivery.run).save_model(delivery, msg.content.array_records[BODY])
    return Message(Delivery(delivery.run, str(path)).write(RecordDict()), reply_to=msg)


def _take_turn(ticket: Ticket, msg: Message, context: Context, call_next: Handler) -> Message:
    # The server knows the seed. So a real site is seeded only if it plays a partition, and
    # even then not in NumPy, from which privacy mods draw their noise.
    seeded = ticket.simulated or "partition-id" in context.node_config
    stream = Stream(ticket.loop_seed, torch_only=not ticket.simulated) if seeded else HOST
    site = Site(context, ticket.run)
    with (
        stream if seeded else holding(HOST),
        using_threads(ticket.threads) if ticket.threads else nullcontext(),
        # A backward pass waits on the link, which must not block autograd's shared GPU threads.
        torch.autograd.set_multithreading_enabled(False),
        closing(
            NetworkTurn(ticket, site, stream, Invitation(**ticket.invitation))
            if ticket.invitation
            else LocalTurn(ticket, site, stream, msg.content)
        ) as turn,
    ):
        msg.content[ticket.arrays_key] = turn.head
        token = _turn.set(turn)
        try:
            reply = call_next(msg, context)
        except RuntimeError as error:
            if turn.attachment is None and "Missing key(s) in state_dict" in str(error):
                raise SplitError(
                    "The message holds only the head and tail: replace load_state_dict with "
                    "model = attach(model, msg)."
                ).with_traceback(error.__traceback__) from None
            raise
        finally:
            _turn.reset(token)
        if not reply.has_error():
            turn.finish(reply.content, msg.metadata.message_type.startswith(MessageType.TRAIN))
        return reply
