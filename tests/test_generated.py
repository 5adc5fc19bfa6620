"""Generated architectures train as they do unsplit at every cut that is not refused."""

import re

import torch
import torch.nn.functional as F
from harness import assert_same, plain, weights
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from torch import nn

from flwr_split import CutError
from flwr_split.strategies import SplitLearning

WIDTH = 4


class Gate(nn.Module):
    """Branches on values, so that it cannot be recorded."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Conv2d(WIDTH, WIDTH, 1)

    def forward(self, x):
        return self.inner(x) if x.mean() > 0 else self.inner(-x).tanh()


LAYERS = {
    "conv": lambda: nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
    "depthwise": lambda: nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH),
    "frozen": lambda: nn.Conv2d(WIDTH, WIDTH, 1).requires_grad_(False),
    "batch norm": lambda: nn.BatchNorm2d(WIDTH),
    "group norm": lambda: nn.GroupNorm(2, WIDTH),
    "linear": lambda: nn.Linear(8, 8),
    "pool": lambda: nn.AvgPool2d(3, 1, 1),
    "block": lambda: nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 1), nn.ReLU(inplace=True)),
    "gate": Gate,
    "max": lambda: nn.MaxPool2d(3, 1, 1),
    "pooled": lambda: nn.Sequential(
        nn.Conv2d(WIDTH, WIDTH, 1), nn.ReLU(True), nn.MaxPool2d(3, 1, 1)
    ),
}
JOINS = {
    "alone": lambda new, _: new,
    "activation": lambda new, _: F.gelu(new),
    "pooled": lambda new, _: F.max_pool2d(F.relu(new), 3, 1, 1),
    "pooled, then changed": lambda new, old: F.max_pool2d(F.relu(new), 3, 1, 1).add_(old),
    "pooled in place": lambda new, _: F.max_pool2d((new := new * 2).relu_(), 3, 1, 1) + new,
    "skip": lambda new, old: new + old,
    "product": lambda new, old: new * old.sigmoid(),
    "in place": lambda new, old: new.clone().add_(old).relu_(),
    "halves": lambda new, old: torch.cat([new[:, :2], old[:, 2:]], 1),
    "reshape": lambda new, old: new.reshape(old.size(0), -1).flip(1).view(old.shape),
    "detached": lambda new, old: new + old.detach(),
}


class Generated(nn.Module):
    """A step applies a layer, perhaps a used one, and joins the result with an earlier value."""

    def __init__(self, kinds, steps, branches):
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTH, 3, padding=1)
        self.layers = nn.ModuleList(LAYERS[kind]() for kind in kinds)
        self.out = nn.Linear(WIDTH, 5)
        self.steps, self.branches = steps, branches

    def forward(self, x):
        if self.branches and x.isnan().any():  # Then the model is relayed, not recorded.
            raise ValueError
        values = [self.stem(x)]
        for number, join, earlier in self.steps:
            values.append(JOINS[join](self.layers[number](values[-1]), values[earlier]))
        return self.out(values[-1].mean((2, 3)))


@st.composite
def cut_models(draw):
    kinds = draw(st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=6))
    order = list(range(len(kinds)))
    if draw(st.booleans()):
        again = draw(st.sampled_from(order))
        order.insert(draw(st.integers(again, len(order))), again)
    joins = st.sampled_from(list(JOINS))
    steps = tuple((n, draw(joins), draw(st.integers(0, place))) for place, n in enumerate(order))
    calls = [f"layers.{n}" + "@2" * (n in order[:place]) for place, n in enumerate(order)]
    names = ["stem", *calls, "out", None]
    cut = draw(st.integers(0, len(calls)))
    tail = draw(st.integers(cut + 2, len(names) - 1))
    return (kinds, steps, draw(st.booleans())), names[cut], names[tail]


@settings(
    max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
@given(cut_models())
def test_a_generated_model_trains_as_unsplit(case):
    architecture, cut, tail = case

    def make():
        return Generated(*architecture).double()

    try:
        example = torch.randn(2, 3, 8, 8).double()
        strategy = SplitLearning(make(), cut, tail, example=example, fraction_evaluate=0)
    except CutError as error:
        if not re.search("used by both|leaves no weights|round trips", str(error)):
            raise
        reject()
    assert_same(weights(strategy, (17,), 1, make), plain([0], (17,), make=make), atol=1e-9)
