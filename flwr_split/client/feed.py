"""Chooses and paces a turn's batches, and keeps what that takes from round to round."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from flwr_split.client.auxiliary import AuxiliaryClassifier, summarise
from flwr_split.errors import SplitError, one_line
from flwr_split.nested import find
from flwr_split.randomness import holding
from flwr_split.selection import Scorer, Selection

if TYPE_CHECKING:
    from flwr_split.client.attachment import Attachment

Reader = Callable[[list[Tensor]], Iterable[Any]]
"""Yields a batch for each tensor of sample indices."""

AS_THEY_ARE = (
    "This strategy runs the head on the loader's inputs as they are: reshape and scale them in "
    "the data set or collate_fn, not in the loop."
)


class Feed:
    """Knows the batch that the model is being called on. `memory` is the last classifier."""

    def __init__(
        self, attachment: "Attachment", selection: Selection | None, memory: dict[str, Tensor]
    ) -> None:
        self.selection = selection
        self.current: Any = None
        self.scored = 0
        self.classifier: AuxiliaryClassifier | None = None
        self._attachment = attachment
        self._memory = memory
        self._checked = False

    def choose(self, count: int, read: Reader, size: int, scorer: Scorer | None) -> Tensor:
        """Return the indices of the samples to train on."""
        selection = self.selection
        if selection is None or count == 0:
            return torch.arange(count)
        scorer = scorer or selection.scorer()
        if scorer is None and selection.rule == "random":
            return torch.randperm(count)[: selection.size(count)]
        everything = read(list(torch.arange(count).split(size)))
        if scorer:
            return self._by_scores(selection, scorer, everything)
        return selection.balanced(torch.cat(list(map(_labels_of, everything))).cpu())

    def require_batch(self) -> Any:
        """Return the current batch, or say what the loop lacks."""
        if self.current is None:
            raise SplitError(
                "This strategy has to see the batches: add loader = prepare(model, loader) after "
                "attach, and train on that loader."
            )
        return self.current

    def check_inputs(self, inputs: Any) -> None:
        """Make sure, once, that the loop feeds the model what was scored."""
        batch = self.require_batch()
        if self.scored and not self._checked:
            self._checked = True
            for fed, read in zip(
                find(inputs, Tensor), find(classes_of(batch)[0], Tensor), strict=False
            ):
                sizes = sorted(tensor.float().square().mean().item() for tensor in (fed, read))
                if sizes[1] > 4 * sizes[0]:
                    raise SplitError(AS_THEY_ARE)

    def labels(self) -> Tensor:
        """Return the classes of the current batch."""
        return classes_of(self.require_batch())[1]

    def classifier_for(self, rows: Tensor, inputs: Any, labels: Tensor) -> AuxiliaryClassifier:
        """Return the auxiliary classifier, as the last turn left it."""
        if self.classifier is None:
            classes = self._attachment.program.output_width(inputs)
            if classes < 2 or labels.max() >= classes:
                raise SplitError(
                    f"The model gives {classes} score(s) for each sample, but there is a higher "
                    "label: return one score for each class, two for a binary task."
                )
            with holding(self._attachment.stream):
                self.classifier = AuxiliaryClassifier(rows, classes, self._memory)
        return self.classifier

    def memory(self) -> dict[str, Tensor]:
        """Return what the next turn needs."""
        return self.classifier.state_dict() if self.classifier else self._memory

    def _by_scores(self, selection: Selection, scorer: Scorer, batches: Iterable[Any]) -> Tensor:
        summaries, classes = [], []
        for inputs, labels in map(classes_of, batches):
            try:
                summaries.append(summarise(self._attachment.peek(inputs)))
            except RuntimeError as error:
                raise SplitError(f"{AS_THEY_ARE} ({one_line(error)})") from error
            classes.append(labels)
        rows = torch.cat(summaries)
        labels = torch.cat(classes).to(rows.device)
        self.scored += len(rows)
        classifier = self.classifier_for(rows, inputs, labels)
        if selection.train_on == "all":
            classifier.fit(rows, labels)
        scores = torch.zeros(len(rows))  # An untrained classifier leaves it to chance.
        if classifier.trained:
            with torch.no_grad():
                scores = torch.as_tensor(scorer(classifier(rows).softmax(1), labels)).cpu()
        if scores.shape != labels.shape or scores.isnan().any():
            raise SplitError(
                f"The scorer gave shape {tuple(scores.shape)} or NaN: return one number for each "
                f"of the {len(rows)} samples."
            )
        chosen = selection.top(scores, labels.cpu())
        if selection.train_on == "selected":
            classifier.fit(rows[chosen], labels[chosen])
        return chosen


class Batches:
    """A turn's chosen samples, to be iterated over once for each epoch."""

    dataset: Any

    def __init__(
        self,
        attachment: "Attachment",
        count: int,
        read: Reader,
        size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        scorer: Scorer | None = None,
    ) -> None:
        self._feed, self._read, self._shuffle = attachment.feed, read, shuffle
        self.batch_size = size
        self.indices = self._feed.choose(count, read, size, scorer).sort().values
        count = len(self.indices)
        if total := attachment.samples_in_step(count):
            steps = min(count, -(-total // size))
            self._ends = [count * (step + 1) // steps for step in range(steps)]
        elif drop_last:
            self._ends = list(range(size, count + 1, size)) or [count] * bool(count)
        else:  # A last sample on its own joins the batch before, for BatchNorm's sake.
            self._ends = [*range(size, count - (size > 1), size), count] if count else []

    def __len__(self) -> int:
        return len(self._ends)

    def __iter__(self) -> Iterator[Any]:
        return self.play(self.epoch())

    def epoch(self) -> list[Tensor]:
        """Return the sample indices of an epoch's batches."""
        order = self.indices[torch.randperm(len(self.indices))] if self._shuffle else self.indices
        return list(order.tensor_split(self._ends)[: len(self._ends)])

    def play(self, schedule: list[Tensor]) -> Iterator[Any]:
        """Yield the batches with these indices."""
        for batch in self._read(schedule):
            self._feed.current = batch
            yield batch
        self._feed.current = None


def _labels_of(batch: Any) -> Tensor:
    if isinstance(batch, Mapping) and (keys := batch.keys() & {"label", "labels"}):
        batch = (None, batch[min(keys)])
    return classes_of(batch)[1]


def pair_of(batch: Any) -> tuple[Any, Any]:
    """Return the inputs and the labels of a batch."""
    if isinstance(batch, dict) and len(batch) == 2:  # As Flower's examples have them.
        batch = [batch[key] for key in sorted(batch, key=lambda key: key in ("label", "labels"))]
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise SplitError(
            "This needs each batch's labels: have the loader yield (inputs, labels), or a dict of "
            "just those two."
        )
    return batch[0], batch[1]


def batch_size(arguments: dict[str, Any]) -> int:
    """Return the number of samples that a model is called on."""
    return next((len(tensor) for tensor in find(arguments, Tensor) if tensor.dim()), 1)


def classes_of(batch: Any) -> tuple[Any, Tensor]:
    """Return the inputs and the class numbers of a batch."""
    inputs, labels = pair_of(batch)
    if isinstance(labels, Tensor) and labels.dim() == 1 and not labels.is_floating_point():
        return inputs, labels.long()
    raise SplitError(
        "Selection, LocalLoss and local DP are for classification: have the loader yield (inputs, "
        "labels), with one class number for each sample."
    )
