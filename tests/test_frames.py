"""Frames: what arrives, and what is refused."""

import json

import pytest
import torch

from flwr_split import LinkError
from flwr_split.link import Frame, decode, encode
from flwr_split.link.frames import MAX_DEPTH, MAX_HEADER_BYTES, MAX_TENSORS


def through_bytes(message):
    return decode(Frame.from_bytes(encode(message).to_bytes()))


@pytest.mark.parametrize(
    "tensor",
    [
        torch.randn(2, 3),
        torch.randn(2, 3).bfloat16(),
        torch.randn(3, dtype=torch.complex64).conj(),
        torch.randn(2, 3) > 0,
        torch.tensor(7),
        torch.empty(0, 4),
        torch.randn(4, 6)[::2, 1::3],
        torch.randn(4, 6)[0, ::6],
        torch.randn(1, 3).expand(4, 3),
        torch.randn(2, 3, 4).permute(2, 0, 1),
    ],
)
def test_tensors_arrive_exactly(tensor):
    torch.testing.assert_close(through_bytes({"x": tensor})["x"], tensor, rtol=0, atol=0)


def test_channels_last_stays_so():
    tensor = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert through_bytes({"x": tensor})["x"].stride() == tensor.stride()


def test_plain_values_keep_their_types():
    message = {"a": [1, 2.5, None, "é", True], "b": ({"tensor": torch.Size([2])}, torch.half)}
    assert repr(through_bytes(message)) == repr(message)


def test_the_wire_format_by_hand():
    header = b'{"x":{"tensor":["int16",[2],[0]]}}'
    wire = encode({"x": torch.tensor([1, 258], dtype=torch.int16)}).to_bytes()
    assert wire == bytes([len(header), 0, 0, 0]) + header + bytes([1, 0, 2, 1])


def test_objects_are_refused_not_pickled():
    with pytest.raises(LinkError, match="A set cannot cross"):
        encode({"x": {1}})


def framed(tree, payload=b""):
    header = json.dumps(tree).encode()
    return len(header).to_bytes(4, "little") + header + payload


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xff\xff\xff\xff{}",
        framed([]),
        framed({}, b"extra"),
        framed({"x": {"tensor": ["float32", [2], [0]]}}, b"short"),
        framed({"x": {"tensor": ["float32", [2**40], [0]]}}),
        framed({"x": {"tensor": ["float32", [-1, -1], [0, 1]]}}, b"four"),
        framed({"x": {"tensor": ["uint8", [2, 1], [0, 0]]}}, b"ab"),
        framed({"x": {"tensor": ["object", [1], [0]]}}, b"a"),
        framed({"x": {"what": 1}}),
        framed({"x": {"tensor": ["uint8", [0, 2**60], [0, 1]]}}),
        framed({"x": {"tensor": ["uint8", [1] * 99, list(range(99))]}}, b"a"),
        framed({"x": {"tensor": ["uint8", [1.0], [0]]}}, b"a"),
        framed({"x": {"tensor": ["bool", [1], [0]]}}, b"\x02"),
        framed({"x": {"size": [2**64]}}),
        framed({"x": {"size": ["a"]}}),
        framed({"x": {"packed": [{"dtype": "float32"}, [-8, -8], [0, 1], True, []]}}),
        framed({"x": {"packed": [{"dtype": "float32"}, [64], [0], True, [1]]}}),
    ],
)
def test_malformed_frames_are_refused(data):
    with pytest.raises(LinkError, match="malformed"):
        Frame.from_bytes(data)


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 100_000])
def test_deep_nesting_is_refused(depth):
    header = b'{"x":' + b"[" * depth + b"]" * depth + b"}"
    with pytest.raises(LinkError, match="malformed"):
        Frame.from_bytes(len(header).to_bytes(4, "little") + header)


def test_a_huge_header_and_too_many_tensors_are_refused_by_both_ends():
    long, many = {"x": "a" * MAX_HEADER_BYTES}, [{"tensor": ["bool", [0], [0]]}] * (MAX_TENSORS + 1)
    for message, tree, what in (
        (long, long, "bytes in its header"),
        ({"x": [torch.empty(0)] * len(many)}, {"x": many}, "tensors"),
    ):
        with pytest.raises(LinkError, match=f"{what}, and the limit is"):
            encode(message).to_bytes()
        with pytest.raises(LinkError, match=f"{what}, and the limit is"):
            Frame.from_bytes(framed(tree))


def test_an_oversized_frame_is_refused_before_it_is_built():
    with pytest.raises(LinkError, match=r"bytes, and the limit is 2,147,483,647: use smaller"):
        encode({"x": torch.zeros(1).expand(2**40)}).to_bytes()
