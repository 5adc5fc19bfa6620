"""A turn in a few totals, from its script or from a cut's costs."""

import functools
from typing import NamedTuple, Self

import torch

from flwr_split.cut.costs import Cost, Traffic
from flwr_split.link import Packer, encode
from flwr_split.link.meter import bytes_in
from flwr_split.network.scripts import Act, Action, Entry, Script, actions_of

_HEADER_BYTES, _LABEL_BYTES = 110, 8


class Load(NamedTuple):
    """What a turn asks of the client, the server and the link, in FLOPs, bytes and round trips."""

    client_flops: float
    server_flops: float
    up: float
    down: float
    trips: float
    weights_down: float
    weights_up: float

    @classmethod
    def of(cls, script: Script) -> Self:
        """Add up a script."""
        requests = [action for action in script.actions if action.act >= Act.FORWARD]
        return cls(
            sum(action.flops for action in script.actions if action.act < Act.FORWARD),
            sum(action.flops for action in requests),
            sum(action.up for action in requests),
            sum(action.down for action in requests),
            sum(action.act == Act.WAIT for action in requests),
            script.weights_down,
            script.weights_up,
        )

    def script(self, client: int, most_steps: int) -> Script:
        """Return a short script with these totals, which is quick to play."""
        steps = max(1, min(most_steps, round(self.trips / 2)))
        request = Action(Act.BOTH, self.server_flops / steps, self.up / steps, self.down / steps)
        step = [Action(Act.HEAD, self.client_flops / steps)]
        step += [request, Action(Act.WAIT)] if self.trips else []
        return Script(client, step * steps, self.weights_down, self.weights_up, self.trips / steps)


def foreseen_turn(
    client: int,
    cost: Cost,
    samples: int,
    batch_size: int,
    codec: str,
    has_tail: bool,
    loss_on: str = "client",
) -> Script:
    """Return the script of a loop that waits for each reply."""
    sizes = [size * kept for size, kept in zip(cost.traffic, _kept(codec, has_tail), strict=True)]

    def step(count: int) -> list[Action]:
        forward, results, backward, gradients = (count * size + _HEADER_BYTES for size in sizes)
        middle = [
            *[Entry(Act.FORWARD, count, forward, results), Entry(Act.WAIT)] * any(sizes),
            Entry(Act.TAIL, count),
            Entry(Act.TAIL_BACK, count),
            *[Entry(Act.BACKWARD, count, backward, gradients), Entry(Act.WAIT)] * any(sizes),
        ]
        if loss_on == "server" and any(sizes):
            labelled = forward + count * _LABEL_BYTES + _HEADER_BYTES
            middle = [Entry(Act.BOTH, count, labelled, gradients), Entry(Act.WAIT)]
        entries = [Entry(Act.HEAD, count), *middle, Entry(Act.HEAD_BACK, count)]
        return actions_of(entries, cost.work) if count else []

    whole, rest = divmod(samples, batch_size)
    last_update = [Action(Act.ASK), Action(Act.WAIT)] if samples and any(sizes) else []
    actions = step(batch_size) * whole + step(rest) + last_update
    return Script(client, actions, cost.weights, cost.weights * bool(samples))


@functools.cache
def _kept(codec: str, has_tail: bool) -> Traffic:
    """Return the share of each kind of bytes that a codec leaves, of made-up feature maps."""
    values = torch.randn(32, 16, 16, 16, generator=torch.Generator().manual_seed(0))
    # Pooling and ReLUs leave most gradients at zero.
    message = {"call": 0, "activations": [values.relu()], "gradients": [values * (values > 0)]}
    packer = Packer(codec, has_tail)
    up, down = (
        bytes_in(encode(packed))
        for packed in (packer.request(message), packer.answer(lambda _: message, {"call": 0}))
    )
    sizes = (way[kind] for kind in ("activations", "gradients") for way in (up, down))
    return Traffic(*(size / values.nbytes for size in sizes))
