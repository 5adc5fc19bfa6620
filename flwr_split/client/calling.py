"""What a ClientApp's handler calls: `attach`, `prepare` and their like."""

from collections.abc import Iterable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from flwr.app import Message
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, Subset

from flwr_split.client.attachment import Attachment
from flwr_split.client.overlap import MAX_IN_FLIGHT, train_on_server
from flwr_split.client.turn import Turn
from flwr_split.cut.recorded import RecordedProgram
from flwr_split.errors import ConfigError, SplitError
from flwr_split.hardware import device_for
from flwr_split.messages import NOTE
from flwr_split.selection import Scorer

Model = TypeVar("Model", bound=nn.Module)

current_turn: ContextVar[Turn | None] = ContextVar("turn", default=None)


def attach(model: Model, msg: Message) -> Model:
    """Load this turn's weights into a model, and have its body run on the server.

    The model is changed in place, until the handler returns. It is called, trained and moved
    to a device as before; its `state_dict()` holds what is trained of the head and tail. It may
    be built on the meta device, so that the body never takes memory. On a real SuperNode this
    waits for the client's turn, so load data first. Under a strategy that does not split, such
    as FedAvg, it only loads the weights.
    """
    if turn := current_turn.get():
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
    this site's share. Under DP-SGD it draws Poisson batches, and under local DP it stands for the
    noised data. Under `LocalLoss` it shows the labels to the attached model. Otherwise it is
    `loader` itself. `scorer` takes the place of the strategy's rule of selection.
    """
    turn = current_turn.get()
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

    batches = attachment.batches(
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
    turn = current_turn.get()
    return turn.device if turn else device_for(0)


def current_attachment() -> Attachment:
    """Return what `attach` made in this handler."""
    turn = current_turn.get()
    if turn is None or turn.attachment is None:
        raise SplitError("This needs a strategy of flwr-split, and attach(model, msg) before it.")
    return turn.attachment


def label_saved_model(metadata: dict[str, str]) -> None:
    """Set the metadata of the safetensors file that this site may save when the run is over."""
    if turn := current_turn.get():
        turn.site.metadata = metadata
