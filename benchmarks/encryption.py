"""Times an encrypted training step beside per-sample `CKKSVector.mm`, and encrypted averaging.

Usage: python benchmarks/encryption.py [--samples 3]
"""

import argparse
import statistics
import timeit

import tenseal
import torch

from flwr_split.link.frames import encode
from flwr_split.link.meter import Meter
from flwr_split.privacy.encrypted_linear import EncryptedLinear, EncryptedWeights
from flwr_split.privacy.keys import SiteKey
from flwr_split.privacy.sealed import average, seal, unseal

BATCH, PARAMETERS, SITES, STEPS = 32, 100_000, 10, 9
LAYERS = [(256, 16), (512, 32), (2048, 32)]


def seconds(function, repeat: int = STEPS) -> float:
    """Return the median time of a call."""
    return statistics.median(timeit.repeat(function, number=1, repeat=repeat))


def step(key: SiteKey, inputs: int, outputs: int) -> tuple[float, float, float]:
    """Return the seconds of forward, backward and update at both ends, and the MB up and down."""
    server, meter = EncryptedWeights(inputs, outputs, False), Meter()

    def request(message: dict) -> dict:
        reply = server.answer(message)
        meter.count(encode(message), encode(reply))
        return reply

    def train() -> None:
        layer.forward(a)
        layer.backward(g)
        layer.update(-0.01 * g.T @ a, None)

    a, g = torch.randn(BATCH, inputs), torch.randn(BATCH, outputs) / BATCH
    layer = EncryptedLinear(key, request, inputs, outputs, False)
    layer.upload(torch.randn(outputs, inputs) / inputs**0.5, None)
    train()
    meter = Meter()
    return seconds(train), meter.up.total() / STEPS / 1e6, meter.down.total() / STEPS / 1e6


def per_sample(inputs: int, outputs: int, samples: int) -> float:
    """Return the seconds of one sample's forward pass with plaintext weights, on one thread."""
    context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, 8192, -1, [60, 40, 60], n_threads=1)
    context.global_scale = 2**40
    context.generate_galois_keys()
    a, weight = torch.randn(inputs).tolist(), torch.randn(inputs, outputs).tolist()
    return seconds(lambda: tenseal.ckks_vector(context, a).mm(weight).decrypt(), samples)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--samples", type=int, default=3, help="how many to time with CKKSVector.mm")
options = parser.parse_args()
torch.set_num_threads(1)
key = SiteKey.new()

print(f"A step at batch {BATCH}      time        up      down")
times = []
for inputs, outputs in LAYERS:
    time, up, down = step(key, inputs, outputs)
    times.append(time)
    print(f"{inputs:10} -> {outputs:3} {time * 1000:8.0f} ms {up:6.1f} MB {down:6.1f} MB")
theirs = BATCH * per_sample(*LAYERS[0], options.samples)
print(
    f"CKKSVector.mm, {LAYERS[0][0]} -> {LAYERS[0][1]}, forward only: {theirs:.1f} s ({BATCH} times "
    f"the median of {options.samples} samples), or {theirs / times[0]:.0f} times our whole step"
)

state = {"weight": torch.randn(PARAMETERS)}
blobs, weights = [seal(key, state) for _ in range(SITES)], range(100, 100 + SITES)
mean = average(blobs, weights)
print(f"\n{PARAMETERS:,} parameters")
for name, function, blob in [
    ("seal", lambda: seal(key, state), blobs[0]),
    (f"average {SITES}", lambda: average(blobs, weights), mean),
    ("unseal", lambda: unseal(key, mean, state), mean),
]:
    print(f"{name:17} {seconds(function) * 1000:8.0f} ms {blob.nbytes / 1e6:6.1f} MB")
