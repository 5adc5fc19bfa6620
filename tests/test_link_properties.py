"""Seeded properties of frames, the packer and the codecs, on good input and on bad."""

import json
import math
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flwr_split import LinkError
from flwr_split.link import Frame, Packer, decode, encode
from flwr_split.link.frames import _DTYPES, Packed

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

DTYPES = list(_DTYPES.values())
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
CODECS = st.sampled_from(["fp16", "bf16", "int8", "int3", "int2", "topk:0.2", "compact"])
KINDS = st.sampled_from(["activations", "gradients"])


@st.composite
def tensors(draw, dtypes=DTYPES, sizes=(0, 4), dimensions=(0, 4)):
    shape = draw(st.lists(st.integers(*sizes), min_size=dimensions[0], max_size=dimensions[1]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    values = torch.randn(shape, generator=generator) * 10.0 ** draw(st.integers(-20, 3))
    order = draw(st.permutations(range(len(shape))))
    return values.to(draw(st.sampled_from(dtypes))).permute(order)


def nests(leaves, *more):
    def branches(inner):
        lists = st.lists(inner, max_size=3)
        return st.one_of(lists, st.dictionaries(st.text("ab"), inner), *(f(inner) for f in more))

    return st.recursive(leaves, branches, max_leaves=8)


def tagged(inner):
    tags = st.sampled_from(["tensor", "dtype", "size", "tuple", "packed", "dict"])
    return st.dictionaries(tags, inner | st.lists(inner, max_size=5), min_size=1, max_size=2)


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a"é\n')
MESSAGES = st.dictionaries(
    st.sampled_from(["op", "tensor", "x"]),
    nests(PLAIN | tensors() | st.sampled_from([torch.Size([2, 0]), torch.half]), st.tuples),
)
SHAPES = st.lists(st.integers(-1, 3) | st.sampled_from([2**31, 2**64, 1.0, None]), max_size=2)
SPECS = st.tuples(st.sampled_from([*_DTYPES, "object"]), SHAPES, SHAPES | st.just([0]))
TREES = nests(PLAIN | SPECS | st.fixed_dictionaries({"tensor": SPECS}), tagged)
PACKABLE = tensors(FLOATS, (5, 9), (3, 4)) | tensors(FLOATS, (64, 99), (1, 2))


def assert_refused_or_whole(data):
    """What is accepted accounts for all its bytes, and can be decoded and sent on."""
    try:
        frame = Frame.from_bytes(data)
    except LinkError as error:
        refusal = str(error)
    else:
        assert frame.overhead + sum(t.nbytes for g in frame.tensors.values() for t in g) == len(
            data
        )
        assert encode(decode(frame)).to_bytes()
        return
    assert refusal.startswith("A frame")
    assert len(refusal) < 200


@seeded
@given(MESSAGES)
def test_any_message_arrives_as_it_was_sent(message):
    data = encode(message).to_bytes()
    arrived = decode(Frame.from_bytes(data))
    assert repr(arrived) == repr(message)
    assert encode(arrived).to_bytes().endswith(data[encode(message).overhead :])


@seeded
@given(MESSAGES, st.data())
def test_a_frame_of_another_length_is_refused(message, choices):
    data = encode(message).to_bytes()
    for wrong in (data[: choices.draw(st.integers(0, len(data) - 1))], data + b"\0"):
        with pytest.raises(LinkError, match="malformed"):
            Frame.from_bytes(wrong)


@seeded
@given(MESSAGES, st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=3))
def test_changed_bytes_are_refused_or_make_a_whole_frame(message, changes):
    data = bytearray(encode(message).to_bytes())
    for place, byte in changes:
        data[place % len(data)] = byte
    assert_refused_or_whole(bytes(data))


@seeded
@given(TREES, st.sampled_from([0, 0, 1, 2, 4]))
def test_any_header_is_refused_or_makes_a_whole_frame(tree, payload):
    header = json.dumps({"x": tree}).encode()
    assert_refused_or_whole(len(header).to_bytes(4, "little") + header + bytes(payload))


@seeded
@given(CODECS, KINDS, PACKABLE)
def test_a_packed_tensor_keeps_its_form_and_range(name, kind, tensor):
    packer = Packer(name, has_tail=True)
    data = encode(packer.request({"call": 0, kind: [tensor]})).to_bytes()
    (arrived,) = packer.unpack(decode(Frame.from_bytes(data)))[kind]
    assert (arrived.dtype, arrived.shape) == (tensor.dtype, tensor.shape)
    assert arrived.stride() == tensor.stride()
    assert (arrived.double() - tensor).abs().max() <= 2.1 * tensor.double().abs().max()


@pytest.mark.filterwarnings("ignore:Casting complex")
@seeded
@given(
    CODECS, KINDS, PACKABLE, tensors(), st.integers(0, 3), st.lists(st.integers(0, 9), max_size=4)
)
def test_changed_parts_are_refused_or_give_the_declared_tensor(name, kind, good, odd, place, shape):
    packer = Packer(name, has_tail=True)
    (packed,) = packer.request({"call": 0, kind: [good.double()]})[kind]
    parts = [*packed.parts[:place], odd, *packed.parts[place + 1 :]]
    for changed in (
        Packed(good.dtype, packed.shape, packed.order, True, parts),
        Packed(good.dtype, shape, list(range(len(shape))), True, packed.parts),
    ):
        with suppress(LinkError):
            (arrived,) = packer.unpack({kind: [changed]})[kind]
            assert (arrived.dtype, list(arrived.shape)) == (good.dtype, changed.shape)
            assert arrived.untyped_storage().nbytes() == math.prod(changed.shape) * good.itemsize
