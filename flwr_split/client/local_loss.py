"""A client whose head learns from its auxiliary classifier, and that never waits for the body."""

from typing import Any

from torch import Tensor

from flwr_split.client.attachment import Attachment
from flwr_split.client.auxiliary import summarise
from flwr_split.errors import SplitError


class LocalLossAttachment(Attachment):
    """In training, the model returns the auxiliary classifier's log-probabilities.

    The activations and labels go to the server, whose body learns from its own cross-entropy.
    """

    class_weights: list[float] | None = None

    def _start(self) -> None:
        self._follower.on_step = self._step

    def _run(self, arguments: dict[str, Any], **extra: Any) -> Any:
        if not self._is_training():
            return super()._run(arguments, **extra)
        self._check_inputs(arguments)
        labels = self.feed.labels()
        variant, crossing = self._head(arguments)
        loss = {
            "loss": "cross-entropy",
            "labels": labels,
            "balance": self.class_weights,
        }
        call = self.body.post(variant, crossing, **loss)
        rows = summarise(crossing)
        classifier = self.feed.classifier_for(rows, next(iter(arguments.values())), labels)
        outputs = classifier(rows).log_softmax(1)  # Suits both cross_entropy and nll_loss.
        outputs.register_hook(lambda _: self.body.update("accumulate", call))
        if not classifier.trained:
            outputs.register_hook(lambda gradient: _check_labels(gradient, labels))
        return outputs

    def _step(self, weights: list[int]) -> None:
        self.body.update("drop", weights)
        if self.feed.classifier:
            self.feed.classifier.step()


def _check_labels(gradient: Tensor, labels: Tensor) -> None:
    """An untrained classifier's gradient is lowest at the labels that the loop's loss used."""
    lowest, used = gradient.min(1)
    if (used != labels.to(used.device))[lowest < 0].any():
        raise SplitError(
            "The loop's labels are not those of the loader's batch, which the body learns from: "
            "reorder, mix or relabel samples in the data set or collate_fn instead."
        )
