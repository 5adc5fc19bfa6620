"""A site that trains in step with others, whose batches the server joins.

The objective is the sum of the sites' losses, each weighted by its share of the joined batch.
The gradients that come back are those of the site's own loss; the weighting is applied here.
"""

from typing import Any

import torch
from torch import Tensor

from flwr_split.client.attachment import Attachment
from flwr_split.client.feed import batch_size


class InStepAttachment(Attachment):
    """Averages the gradients of a shared head and tail, and weights those of private ones."""

    def _find_shared(self) -> None:
        self._total: int | None = None
        self._waiting = False
        keys = set(self._ticket.returns)
        self._shared = [weight for key, weight in self.model.named_parameters() if key in keys]
        self._statistics = [
            k for k, b in self.model.named_buffers() if k in keys and b.is_floating_point()
        ]

    def _start(self) -> None:
        self._find_shared()
        if self.terms.heads == "private":
            weights = (w for k, w in self.model.named_parameters() if k in self.program.client_keys)
            self._hooks += [w.register_hook(self._weigh) for w in weights if w.requires_grad]
        elif self._shared:
            self.body.on_accumulate = self._average_after_backward
            self._hooks += [  # No gradient may reach a frozen body.
                weight.register_post_accumulate_grad_hook(lambda _: self._average_after_backward())
                for weight in self._shared
                if weight.requires_grad
            ]

    def samples_in_step(self, count: int) -> int | None:
        """Return the number of samples of all sites together."""
        if self._total is None:
            self._total = self.body.request({"op": "pace", "samples": count})["samples"]
        return self._total

    def _run(self, arguments: dict[str, Any], **extra: Any) -> Any:
        return super()._run(arguments, samples=batch_size(arguments), **extra)

    def _weigh(self, gradient: Tensor) -> Tensor:
        return gradient * self.body.share

    def _average_after_backward(self) -> None:
        if not self._waiting:
            self._waiting = True
            torch.autograd.Variable._execution_engine.queue_callback(self._average)

    def _average(self) -> None:
        self._waiting = False
        gradients = [weight.grad for weight in self._shared]
        statistics = [self.model.get_buffer(key) for key in self._statistics]
        request = {"op": "average", "weights": gradients + statistics}
        means = self.body.request(request, self._shared[0].device)["weights"]
        for weight, mean in zip(self._shared, means, strict=False):
            weight.grad = None if mean is None else torch.empty_like(weight).copy_(mean)
        for statistic, mean in zip(statistics, means[len(gradients) :], strict=True):
            statistic.copy_(mean)
