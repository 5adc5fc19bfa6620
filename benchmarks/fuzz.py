"""Feeds mutated frames to the decoder, the packer and the codecs, under a memory cap.

It reports whatever is neither a valid result nor a clean LinkError, and then exits with 1.
"""

import argparse
import json
import random
import resource
import time
import warnings
from collections import Counter

import psutil
import torch
import zstandard

from flwr_split import LinkError
from flwr_split.link import Frame, Packer, decode, encode
from flwr_split.link.frames import Packed
from flwr_split.nested import find

CODECS = ["none", "fp16", "bf16", "int8", "int3", "int2", "topk", "compact", "none/compact"]
KINDS = ("activations", "gradients")
DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.complex64]
NUMBERS = [-(2**63), -1, 0, 1, 2, 63, 4096, 2**20, 2**28, 2**31 - 1, 2**31, 2**63, 10**400]
ODDITIES = [
    *NUMBERS,
    *(None, True, 0.5, float("nan"), float("inf"), "", "\ud800", "float64", "bool", "object"),
    *([], {}, [0] * 99, [0, 2**30], [2**14, 2**14], {"size": [1]}, {"dtype": "int8"}),
    {"tensor": ["uint8", [0], [0]]},
]
BOMB = torch.frombuffer(bytearray(zstandard.compress(bytes(2**28))), dtype=torch.uint8)
SLOW_SECONDS = 5


def good_message(draw: random.Random, packer: Packer) -> dict:
    """Return a packed request."""
    shape = draw.choice([(2, 4, 5, 5), (3, 4, 11), (9, 16), (129,)])
    message = {kind: [torch.randn(shape).to(draw.choice(DTYPES[3:5]))] for kind in KINDS}
    message["form"] = {"a": (torch.Size([2]), torch.half, [None, "é"]), "b": torch.rand(3) > 0.5}
    return packer.request(message | draw.choice([{"call": 0}, {"call": 0}, {}]))


def change_parts(draw: random.Random, message: dict) -> None:
    """Leave the frame whole, but make a packed tensor's parts or shape wrong."""
    if not (candidates := find(message, Packed)):
        return
    packed = draw.choice(candidates)
    place = draw.randrange(len(packed.parts))
    odd = torch.ones([draw.choice([0, 1, 1, 3, 300]) for _ in range(draw.randrange(3))])
    match draw.randrange(6):
        case 0:
            packed.parts[place] = odd.to(draw.choice(DTYPES))
        case 1:
            packed.parts[place] = BOMB
        case 2:
            packed.parts[place] = packed.parts[place].flatten()[: draw.randrange(99)]
        case 3:
            packed.parts[place] = packed.parts[place].to(draw.choice(DTYPES))
        case 4:
            packed.parts.insert(place, draw.choice(packed.parts))
        case 5:
            packed.shape[draw.randrange(len(packed.shape))] = draw.choice(NUMBERS)


def change_tree(draw: random.Random, value):
    """Return a header's tree with one value replaced, repeated or nested."""
    if isinstance(value, list | dict) and value and draw.random() < 0.9:
        key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        value[key] = change_tree(draw, value[key])
        return value
    if draw.random() < 0.9:
        return draw.choice(ODDITIES)
    for _ in range(draw.choice([1, 60, 400])):
        value = [value]
    return value * draw.choice([1, 2, 50])


def change_bytes(draw: random.Random, data: bytes) -> bytes:
    """Return the data with a few bytes overwritten, inserted or removed."""
    start = draw.randrange(len(data) + 1)
    count = draw.choice([1, 1, 2, 8])
    new = draw.choice([draw.randbytes(count), b"9" * count, b"\xff" * count, b"[" * 2000])
    return data[:start] + new + data[start + draw.choice([len(new)] * 4 + [0, len(data)]) :]


def mutated(draw: random.Random, packer: Packer) -> bytes:
    """Return a frame that is changed in one or more ways."""
    ways = draw.choice(["p", "p", "t", "t", "b", "b", "pt", "tt", "pb", "bbb"])
    message = good_message(draw, packer)
    if "p" in ways:
        change_parts(draw, message)
    frame = encode(message)
    tree = frame.tree
    for _ in range(ways.count("t")):
        tree = change_tree(draw, tree)
    header = json.dumps(tree).encode()
    data = len(header).to_bytes(4, "little") + header + frame.to_bytes()[frame.overhead :]
    for _ in range(ways.count("b")):
        data = change_bytes(draw, data)
    return data


def outcome(data: bytes, packer: Packer) -> str:
    """Return "valid", "refused", or what went wrong."""
    try:
        message = decode(Frame.from_bytes(data))
        declared = [(p.dtype, p.shape) for p in find(message, Packed)]
        unpacked = packer.unpack(message)
        forms = [(t.dtype, list(t.shape)) for t in find(unpacked, (torch.Tensor, Packed))]
        return "valid" if all(form in forms for form in declared) else "a tensor changed its form"
    except LinkError as error:
        if "\n" in str(error) or "MemoryError" in str(error) or "allocate" in str(error):
            return f"an unclean refusal: {str(error)[:120]!r}"
        return "refused"
    except Exception as error:
        return repr(error)[:160]


def main() -> None:
    """Run the inputs and print a count of each outcome."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--megabytes", type=int, default=200, help="address space left to use")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    warnings.simplefilter("ignore")
    draw, packers = random.Random(options.seed), [Packer(name, True) for name in CODECS]
    cap = psutil.Process().memory_info().vms + options.megabytes * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    counts = Counter()
    for number in range(options.inputs):
        packer = draw.choice(packers)
        data, began = mutated(draw, packer), time.process_time()
        result = outcome(data, packer)
        result = "too slow" if time.process_time() - began > SLOW_SECONDS else result
        if not counts[result] and result not in ("valid", "refused"):
            print(f"Input {number}: {result}\n  {data[:400]!r}", flush=True)
        counts[result] += 1
    for result, count in counts.most_common():
        print(f"{count:8,} {result}")
    raise SystemExit(bool(counts.keys() - {"valid", "refused"}))


if __name__ == "__main__":
    main()
