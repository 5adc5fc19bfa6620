"""A client under DP-SGD: Poisson batches, and gradients that are clipped jointly and noised."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from flwr_split.client.account import Account, BudgetSpent
from flwr_split.client.attachment import Attachment
from flwr_split.client.calls import Call
from flwr_split.client.feed import Batches, Reader, batch_size
from flwr_split.client.in_step import InStepAttachment
from flwr_split.cut import BodyCode
from flwr_split.errors import SplitError
from flwr_split.nested import find, replace
from flwr_split.privacy.accounting import Spending
from flwr_split.privacy.clipping import SampleGradients, clip_factors
from flwr_split.privacy.dp_sgd import DPSGD, check_layers
from flwr_split.privacy.losses import LossShape, Watched, refuse_backward
from flwr_split.privacy.noise import poisson_batch
from flwr_split.privacy.tape import Tape, refuse_mixing
from flwr_split.randomness import holding

_ONE_BY_ONE = (
    "DP-SGD has to draw the batches: add loader = prepare(model, loader) after attach, and call "
    "the model and then loss.backward() on each of its batches, whole and as it comes."
)


@dataclass
class _Step:
    """A batch, from when it is drawn until its gradients are released."""

    number: int
    rows: int
    is_blank: bool  # Nothing was drawn, and a record that counts for nothing stands in.
    tapes: list[Tape] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)  # None, if the server has the loss.


class PoissonBatches(Batches):
    """An epoch has as many batches as usual, and each record joins each of them by chance."""

    def __init__(self, attachment: "DPAttachment", count: int, read: Reader, size: int) -> None:
        self._attachment, self._read = attachment, read
        self.batch_size, self.indices = size, torch.arange(count)
        self._steps = -(-(attachment.samples_in_step(count) or count) // size) if count else 0

    def __len__(self) -> int:
        return self._steps

    def epoch(self) -> list[Tensor]:
        """Return the sample indices of an epoch's batches."""
        return [poisson_batch(len(self.indices), 1 / self._steps) for _ in range(self._steps)]

    def play(self, schedule: list[Tensor]) -> Iterator[Any]:
        """Yield the batches with these indices, for as long as the budget lasts."""
        batches = self._read([rows if len(rows) else rows.new_zeros(1) for rows in schedule])
        for rows, batch in zip(schedule, batches, strict=True):
            if not self._attachment.begin_step(len(rows)):
                return
            yield batch
            self._attachment.check_step_ended()


class DPAttachment(Attachment):
    """Its `backward` leaves private gradients, so whatever the loop does with them is private."""

    def _start(self) -> None:
        check_layers(self.model)
        self._dp = cast(DPSGD, self.terms.dp)
        keys = set(self.program.client_keys)
        self._weights: list[Tensor] = [w for k, w in self.model.named_parameters() if k in keys]
        self._hooks += [w.register_hook(self._expect) for w in self._weights if w.requires_grad]
        self._losses = LossShape()
        self._step: _Step | None = None
        self._entry: Spending | None = None  # A turn's planned steps.
        self._in_backward = self._checked = False
        self._expected = 0.0  # The size of a batch.
        self._paid = self._taken = self._rows = 0
        self.wants_batches = True

    def batches(self, count: int, read: Reader, size: int, **_: Any) -> Batches:
        """Return Poisson batches, and pay for the turn's planned steps."""
        if self._entry:
            raise SplitError("Under DP-SGD, call prepare once in a turn, on the training data.")
        batches = PoissonBatches(self, count, read, size)
        if count:
            steps = self._dp.steps or math.ceil(self._dp.epochs * len(batches))
            entry, noise = Spending(0.0, 1 / len(batches), steps), self._dp.noise
            if noise is None:
                noise = self._account.noise(entry._replace(steps=steps * self._ticket.turns))
            self._entry, self._expected = entry._replace(noise=noise), count * entry.rate
            self._paid = self._account.spend(self._entry)
            if not self._paid:
                raise BudgetSpent
        return batches

    def begin_step(self, drawn: int) -> bool:
        """Take up a batch, unless the budget is spent."""
        if self._taken == self._paid:
            self._paid += self._account.spend(cast(Spending, self._entry))
        if self._taken == self._paid:
            return False
        self._step = _Step(self._taken, max(1, drawn), not drawn)
        return True

    def check_step_ended(self) -> None:
        """Raise if a batch was passed over, which would depend on what it holds."""
        if self._step:
            raise SplitError(_ONE_BY_ONE)

    def expected(self, samples: float) -> tuple[float, dict[str, float]]:
        """Return what expected batch sizes would give, since the true ones are secret."""
        if samples and not self._entry:
            raise SplitError(_ONE_BY_ONE)
        samples = self._taken * self._expected
        factors = dict.fromkeys(
            ("activations", "gradients", "labels"), samples / max(1, self._rows)
        )
        return samples, factors | {"control": 0}

    def settle(self) -> None:
        """Take back the steps that were paid for and not taken."""
        if self._entry and self._paid > self._taken:
            self._account.refund(self._entry._replace(steps=self._paid - self._taken))
            self._paid = self._taken

    @property
    def _account(self) -> Account:
        return cast(Account, self.account)

    def _run(self, arguments: dict[str, Any], **extra: Any) -> Any:
        step = self._step
        on_batch = step is not None and batch_size(arguments) == step.rows
        if not (torch.is_grad_enabled() and (on_batch or self.model.training)):
            with torch.no_grad():
                return super()._run(arguments, aside=True, **extra)
        if not (step and on_batch):
            raise SplitError(_ONE_BY_ONE)
        self._check_inputs(arguments)
        thorough = not self._checked and step.rows > 1
        if thorough:
            self._checked = True
            if not (self._taken and self.terms.in_step):  # Later, it would be out of step.
                self._check_apart(arguments)
        if "loss" in extra:  # The server's loss is then a sum over the samples.
            extra["count"] = extra["labels"][0].numel() if extra["loss"] == "mse" else 1
        tape = Tape(step.rows, arguments)
        with tape:
            output = self._through(
                arguments, functools.partial(self._cross, step, tape, thorough, extra)
            )
        tape.check_results(output, thorough)
        tape.check_state(self.model)
        step.tapes.append(tape)
        if "loss" in extra:
            output = output / step.rows
        else:
            output = replace(output, Tensor, self._guarded)
            step.outputs += [tensor for tensor in find(output, Tensor) if tensor.requires_grad]
        Watched.watch(output, functools.partial(self._backward, step))
        return output

    def _guarded(self, output: Tensor) -> Tensor:
        if output.requires_grad:
            output = output.clone()
            output.register_hook(self._expect)
        return output

    def _cross(
        self,
        step: _Step,
        tape: Tape,
        thorough: bool,
        extra: dict[str, Any],
        code: BodyCode,
        crossing: list[Any],
    ) -> list[Any]:
        tape.paused = True
        tape.check_results(crossing, thorough)
        held = [place for place, t in enumerate(find(crossing, Tensor)) if tape.holds(t)]
        batch = {"number": step.number, "rows": step.rows, "held": held, "check": thorough}
        step.calls.append(self.body.start(code, crossing, batch=batch, **extra, **self._share()))
        results = step.calls[-1].results()
        tape.mark(results)
        tape.paused = False
        return results

    def _backward(self, step: _Step, loss: Tensor) -> None:
        if step is not self._step:
            refuse_backward()
        self._step, self._in_backward = None, True
        self._taken, self._rows = self._taken + 1, self._rows + step.rows
        try:
            with holding(None):
                gradients = self._sample_gradients(step, loss)
        finally:
            self._in_backward = False
        squares = gradients.squares() + self.body.take_squares()
        factors = clip_factors(squares, self._dp.clip) * (not step.is_blank)
        deviation = cast(Spending, self._entry).noise * self._dp.clip
        if step.calls:
            self.body.release(step.calls[-1], factors, deviation, self._expected)
        with holding(None), torch.no_grad():
            for number, total in gradients.release(factors, deviation).items():
                weight, mean = (
                    self._weights[number],
                    total.mul_(self._weigh_step() / self._expected),
                )
                weight.grad = mean if weight.grad is None else weight.grad + mean
        for held in (step.tapes, step.calls, step.outputs):
            held.clear()
        self._after_release()

    def _sample_gradients(self, step: _Step, loss: Tensor) -> SampleGradients:
        scale = self._losses.scale(loss, step.outputs, step.rows) if step.outputs else 1
        sources: list[Any] = [edge for tape in step.tapes for edge in tape.edges]
        sources += [call.anchor for call in step.calls]
        pull = torch.full_like(loss, scale)
        found = iter(torch.autograd.grad(loss, sources, pull, allow_unused=True))
        gradients = SampleGradients(self._weights, step.rows)
        for tape in step.tapes:
            tape.collect(gradients, [next(found) for _ in tape.edges])
        return gradients

    def _check_apart(self, arguments: dict[str, Any]) -> None:
        """The first sample's outputs must be the same beside itself and beside another."""
        rows = batch_size(arguments)

        def beside(other: int) -> list[Tensor]:
            pair = replace(
                arguments, Tensor, lambda t: t[[0, other]] if t.shape[:1] == (rows,) else t
            )
            return [t[0].double() for t in find(self._run(pair), Tensor) if t.shape[:1] == (2,)]

        with self.evaluating(), torch.autocast(self.device.type, enabled=False):
            pairs = list(zip(beside(0), beside(-1), strict=True))
        for one, other in pairs:
            if not one.allclose(
                other, 1e-4, 1e-5 * one.nan_to_num(0, 0, 0).abs().max().item(), True
            ):
                refuse_mixing()

    def _expect(self, _: Tensor) -> None:
        if not self._in_backward:
            refuse_backward()

    def _share(self) -> dict[str, Any]:
        return {}

    def _weigh_step(self) -> float:
        return 1.0

    def _after_release(self) -> None:
        """For sites in step."""


class DPInStepAttachment(DPAttachment, InStepAttachment):
    """Each site noises its own part of the joined batch, and counts by its expected size."""

    def _start(self) -> None:
        self._find_shared()
        super()._start()

    def _share(self) -> dict[str, Any]:
        return {"samples": self._expected}

    def _weigh_step(self) -> float:
        return self.body.share if self.terms.heads == "private" else 1.0

    def _after_release(self) -> None:
        if self._shared:
            self._average()
