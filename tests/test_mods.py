"""Flower's own mods work, or are refused with the reason."""

import pytest
from flwr.client.mod import secaggplus_mod
from flwr.clientapp.mod import (
    LocalDpMod,
    adaptiveclipping_mod,
    arrays_size_mod,
    fixedclipping_mod,
    message_size_mod,
)
from harness import OVER_NETWORK, assert_same, make_net, plain, weights

from flwr_split import SplitError
from flwr_split.strategies import SplitLearning

SIZES = (33,)


@pytest.mark.parametrize(
    ("mod", "name"),
    [
        (LocalDpMod(1.0, 1.0, 1.0, 1e-5), "LocalDpMod"),
        (fixedclipping_mod, "fixedclipping_mod"),
        (adaptiveclipping_mod, "adaptiveclipping_mod"),
        (secaggplus_mod, "secaggplus_mod"),
    ],
)
def test_flowers_privacy_mods_are_refused(mod, name):
    with pytest.raises(SplitError, match=f"{name} would protect only the head and tail"):
        weights(SplitLearning(make_net(), "pool"), SIZES, mods=[message_size_mod, mod])
    with pytest.raises(SplitError, match="with split_mod first"):
        weights(SplitLearning(make_net(), "pool"), SIZES, outer_mods=[mod])


@pytest.mark.parametrize("place", ["mods", "outer_mods"])
@pytest.mark.parametrize("link", [{}, OVER_NETWORK])
def test_flowers_size_mods_change_nothing(place, link):
    mods = {place: [message_size_mod, arrays_size_mod]}
    got = weights(SplitLearning(make_net(), "pool", **link), SIZES, 1, **mods)
    assert_same(got, plain([0], SIZES))
