"""A client under local DP. Its loop and the server see only a cache that was noised once."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from flwr_split import files
from flwr_split.client.account import Account, BudgetSpent
from flwr_split.client.attachment import Attachment
from flwr_split.client.feed import AS_THEY_ARE, Batches, Reader, classes_of
from flwr_split.client.in_step import InStepAttachment
from flwr_split.cut import BodyCode
from flwr_split.cut.frozen import digest_of
from flwr_split.errors import SplitError
from flwr_split.nested import find, replace
from flwr_split.privacy.local import LocalDP

_FORMAT = {"format": "1"}


class LocalDPAttachment(Attachment):
    """The loop gets blank inputs and randomized labels, and the body the noised activations."""

    def _start(self) -> None:
        super()._start()
        self._dp = cast(LocalDP, self.terms.dp)
        self._noised: Tensor | None = None  # The current batch's.
        self._blank = torch.empty(0)
        self.wants_batches = True

    def batches(self, count: int, read: Reader, size: int, **options: Any) -> Batches:
        """Return batches from the cache, which the first turn on this data fills."""
        if not count:
            return super().batches(count, read, size, **options)
        cache = load_file(self._cache(read, list(torch.arange(count).split(size))))
        if len(cache["labels"]) != count:
            raise SplitError("The data has changed since this run noised it: start a new run.")
        (form,) = read([torch.zeros(1, dtype=torch.long)])
        inputs, labels = classes_of(form)

        def replay(schedule: list[Tensor]) -> Iterator[Any]:
            for rows in (rows.cpu() for rows in schedule):
                self._noised = cache["activations"][rows]
                self._blank = inputs.new_ones(len(rows), *inputs.shape[1:])
                randomized = cache["labels"][rows].to(labels.device)
                yield replace(form, Tensor, lambda t: self._blank if t is inputs else randomized)  # noqa: B023
            self._noised = None

        return super().batches(count, replay, size, **options)

    def _through(self, arguments: dict[str, Any], cross: Any) -> Any:
        def noised(code: BodyCode, crossing: list[Any]) -> list[Any]:
            if self._noised is None:
                raise SplitError(
                    "Under local DP the model takes only the batches of loader = prepare(model, "
                    "loader), since other data would reach the server without noise."
                )
            given = find(arguments, Tensor)
            if len(given) != 1 or not torch.equal(given[0], self._blank.to(given[0])):
                raise SplitError(AS_THEY_ARE)
            parts = iter(self._noised.split([t[0].numel() for t in find(crossing, Tensor)], 1))
            return cross(code, replace(crossing, Tensor, lambda t: next(parts).to(t).view(t.shape)))

        return super()._through(arguments, cross if self._peeking else noised)

    def _cache(self, read: Reader, schedule: list[Tensor]) -> Path:
        """Return the file with the noised data. Runs with the same head and data share it."""
        account = cast(Account, self.account)
        folder, pointer = account.site.in_store("noised"), account.site.in_run("noised.txt")
        if pointer.exists() and (path := folder / pointer.read_text()).exists():
            return path
        head = self.model.state_dict(keep_vars=True) | dict(self.model.named_parameters())
        about = [self._dp, self.program.plan, *(digest_of(head[k]) for k in self.program.head_keys)]
        name, rows, labels = hashlib.sha256(repr(about).encode()), list[Tensor](), []
        for inputs, own in map(classes_of, read(schedule)):
            rows.append(self._activations(inputs, check=not rows))
            labels.append(own.cpu())
            for record, label in zip(inputs, own.tolist(), strict=True):
                name.update(f"{digest_of(record)}{label}".encode())
        path = folder / f"{name.hexdigest()}.safetensors"
        if not path.exists():
            self._noise(path, rows, torch.cat(labels), self.program.output_width(inputs))
        files.write(pointer, path.name)
        return path

    def _activations(self, inputs: Any, check: bool) -> Tensor:
        tensors = find(self.peek(inputs), Tensor) if isinstance(inputs, Tensor) else []
        if not (tensors and all(t.is_floating_point() and len(t) == len(inputs) for t in tensors)):
            raise SplitError(
                "Local DP needs one input tensor, and a cut across which only activations pass, "
                "with a row for each record: choose another cut."
            )
        rows = torch.cat([tensor.reshape(len(inputs), -1) for tensor in tensors], 1).cpu()
        if check:
            alone = self._activations(inputs[:1], check=False)
            if not alone.allclose(rows[:1], 1e-3, 1e-3 * alone.abs().max().item(), True):
                raise SplitError("Local DP needs a head that treats records one by one.")
        return rows

    def _noise(self, path: Path, rows: list[Tensor], labels: Tensor, classes: int) -> None:
        if len({part.shape[1] for part in rows}) > 1:
            raise SplitError("Local DP needs inputs of one size: pad or resize them alike.")
        if classes < 2 or labels.min() < 0 or labels.max() >= classes:
            raise SplitError(
                f"The model gives {classes} score(s) for each record, and local DP needs one for "
                "each label from 0 up: return two for a binary task."
            )
        account = cast(Account, self.account)
        cost = self._dp.planned(account.epsilon)
        cost = cost._replace(noise=account.noise(cost))
        pairs = zip(rows, labels.split(list(map(len, rows))), strict=True)
        noised = zip(*(self._dp.privatize(*pair, classes, cost) for pair in pairs), strict=True)
        cache = dict(zip(("activations", "labels"), map(torch.cat, noised), strict=True))
        with files.replacing(path) as draft:  # It can be used only once it is paid for.
            draft.write_bytes(save(cache, _FORMAT))
            if not account.spend(cost):
                raise BudgetSpent


class LocalDPInStepAttachment(LocalDPAttachment, InStepAttachment):
    """The same, for sites in step."""
