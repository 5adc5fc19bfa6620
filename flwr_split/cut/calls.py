"""Names the submodule calls of a forward pass, which is what `cut` and `tail` refer to."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import nn

from flwr_split.errors import CutError, did_you_mean


@dataclass(frozen=True)
class Call:
    """One call of a submodule: the operations from `start` up to, and without, `end`."""

    module: str
    start: int
    end: int


class Calls:
    """`names` are in the order in which the calls end. `obstacles` hide the calls inside them."""

    def __init__(
        self, model: nn.Module, calls: Iterable[Call], obstacles: Mapping[str, str]
    ) -> None:
        self._obstacles = obstacles
        self._modules = dict(model.named_modules(remove_duplicate=False))
        paths: dict[nn.Module, list[str]] = defaultdict(list)
        for path, module in self._modules.items():
            paths[module].append(path)
        counts = Counter[str]()
        self._spans = {}
        for call in calls:
            counts[call.module] += 1
            count, known_as = counts[call.module], paths[self._modules[call.module]]
            name = known_as[count - 1] if count <= len(known_as) else f"{call.module}@{count}"
            self._spans[name] = (call.start, call.end)
        self._spans.pop("", None)
        self.names = list(self._spans)

    def window(self, cut: str | None, tail: str | None, end: int) -> tuple[int, int]:
        """Return where the head ends and the tail starts, in a pass that ends at `end`."""
        head_end = end if cut is None else self._span(cut)[1]
        tail_start = end if tail is None else self._span(tail)[0]
        if tail_start < head_end:
            raise CutError(f"the tail {tail!r} starts before the head ends")
        return head_end, tail_start

    def _span(self, name: str) -> tuple[int, int]:
        if name in self._spans:
            return self._spans[name]
        if not name:
            raise CutError("set cut to the name of the head's last submodule")
        for path, obstacle in self._obstacles.items():
            if not path or name.startswith(f"{path}."):
                where = repr(path) if path else "the model"
                raise CutError(f"the forward pass of {where} {obstacle}")
        if inside := [span for call, span in self._spans.items() if call.startswith(f"{name}.")]:
            return min(inside)[0], max(end for _, end in inside)  # A ModuleList, say.
        if name in self._modules:
            raise CutError(f"the forward pass never calls {name!r}")
        wrapped = [call for call in self.names if call.endswith(f".{name}")]  # As PEFT does.
        hint = f" (did you mean {wrapped[0]!r}?)" if wrapped else did_you_mean(name, self.names)
        raise CutError(f"the model has no submodule {name!r}{hint}")
