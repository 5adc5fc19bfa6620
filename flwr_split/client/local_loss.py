"""A client whose head learns from its auxiliary classifier, and that never waits for the body."""

from typing import Any

from flwr_split.client.attachment import Attachment
from flwr_split.client.auxiliary import summarise
from flwr_split.cut import Variant
from flwr_split.cut.stage import Values


class LocalLossAttachment(Attachment):
    """In training, the model returns the auxiliary classifier's logits.

    The activations and labels go to the server, whose body learns from its own cross-entropy.
    """

    class_weights: list[float] | None = None

    def _start(self) -> None:
        self._follower.on_step = self._step

    def _beyond_head(
        self,
        variant: Variant,
        arguments: dict[str, Any],
        crossing: list[Any],
        kept: Values,
        **extra: Any,
    ) -> Any:
        if not self._is_training():
            return super()._beyond_head(variant, arguments, crossing, kept, **extra)
        loss = {
            "loss": "cross-entropy",
            "labels": self.feed.labels(),
            "balance": self.class_weights,
        }
        call = self.body.post(variant, crossing, **loss)
        rows = summarise(crossing)
        logits = self.feed.classifier_for(rows, next(iter(arguments.values())))(rows)
        logits.register_hook(lambda _: self.body.update("accumulate", call))
        return logits

    def _step(self) -> None:
        self.body.update("drop")
        if self.feed.classifier:
            self.feed.classifier.step()
