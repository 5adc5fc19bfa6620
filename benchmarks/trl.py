"""Times a TRL's forward pass beside one that first rebuilds the full weight with TensorLy."""

import timeit

import tensorly
import torch

from flwr_split.nn import TRL

SHAPE, OUTPUTS, BATCH, RANK = (128, 8, 8, 8), 256, 8, 32


def rebuilt(layer: TRL, x: torch.Tensor) -> torch.Tensor:
    """Compute the layer's result from its full weight."""
    factors = [*layer.contraction.factors, layer.output.weight]
    if layer.core is None:
        weight = tensorly.cp_to_tensor((None, factors))
    else:
        weight = tensorly.tucker_to_tensor((layer.core.weight.T.reshape(layer.ranks), factors))
    return x.flatten(1) @ weight.reshape(-1, OUTPUTS) + layer.output.bias


def milliseconds(function, *args) -> float:
    """Return the median time of a call."""
    return sorted(timeit.repeat(lambda: function(*args), number=1, repeat=21))[10] * 1000


tensorly.set_backend("pytorch")
print("form    batch      TRL   rebuilt  ratio")
for form in ("tucker", "cp"):
    for batch in (BATCH, 4 * BATCH):
        layer, x = TRL(SHAPE, OUTPUTS, RANK, form), torch.randn(batch, *SHAPE)
        torch.testing.assert_close(layer(x), rebuilt(layer, x), rtol=1e-3, atol=1e-3)
        ours, theirs = milliseconds(layer, x), milliseconds(rebuilt, layer, x)
        print(f"{form:7} {batch:5} {ours:5.1f} ms {theirs:6.1f} ms {theirs / ours:6.1f}")
