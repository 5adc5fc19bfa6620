"""Each family of models trains as it does unsplit, at several cuts."""

import pytest
import torch
from families import FAMILIES
from harness import assert_same, initial_state, plain, weights

from flwr_split.strategies import SplitFed


def loop_of(family):
    def loop(model, _):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        model.train()
        for batch in family.batches():
            optimizer.zero_grad()
            family.loss(model, batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return loop


def split_weights(family, cut, tail, loop, network=False):
    # Alternating by batch always uses the network link; with one client it changes nothing.
    options = {"version": 2, "interleave": "batch"} if network else {}
    strategy = SplitFed(
        family.make(), cut, tail, example=family.example(), fraction_evaluate=0, **options
    )
    return weights(strategy, (1,), 1, family.make, loop=loop)


@pytest.mark.parametrize(
    ("name", "number"), [(n, i) for n, family in FAMILIES.items() for i in range(len(family.cuts))]
)
def test_a_family_trains_as_unsplit(name, number):
    family = FAMILIES[name]
    loop = loop_of(family)
    got = split_weights(family, *family.cuts[number], loop, network=number == 1)
    assert_same(got, plain([0], (1,), loop=loop, make=family.make))
    start = initial_state(family.make)
    assert sum(not torch.equal(got[key], start[key]) for key in got) >= 8
