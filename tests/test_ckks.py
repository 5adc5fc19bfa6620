"""Keys, encrypted averaging and the encrypted linear layer, against plain torch."""

import argparse
import copy
import gc
import math
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tenseal import sealapi
from torch import nn

from flwr_split.cli import keygen
from flwr_split.errors import ConfigError, SplitError
from flwr_split.link.frames import Frame, decode, encode
from flwr_split.privacy import ckks, encrypted_linear
from flwr_split.privacy.encrypted_linear import (
    MAX_NORM,
    EncryptedLinear,
    EncryptedWeights,
    open_weights,
)
from flwr_split.privacy.keys import SiteKey
from flwr_split.privacy.sealed import MAX_VALUE, average, check, seal, unseal

KEY, OTHER_KEY = SiteKey.new(), SiteKey.new()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def carried(message):
    return decode(Frame.from_bytes(encode(message).to_bytes()))


class Pair:
    """Both ends of a layer, and the requests that passed between them."""

    def __init__(self, weight, bias=None):
        self.size = (weight.size(1), len(weight), bias is not None)
        self.server, self.requests = EncryptedWeights(*self.size), []
        self.site = self.join()
        self.site.upload(weight, bias)

    def join(self, key=KEY):
        return EncryptedLinear(key, self.request, *self.size)

    def request(self, message):
        self.requests.append(message)
        return carried(self.server.answer(carried(message)))

    def weights(self, key=KEY):
        return open_weights(key, self.server.state(), *self.size)


def test_the_parameters_give_128_bit_security():
    data = ckks.scheme().context.key_context_data()
    assert data.qualifiers().sec_level == sealapi.SEC_LEVEL_TYPE.TC128
    assert ckks.scheme().context.parameters_set()


def test_values_are_the_coefficients_of_seals_polynomial():
    whole = torch.randint(-99, 99, (ckks.DEGREE,)).double().numpy()
    rounded = ckks.scheme().decode(ckks.scheme().encode(whole + 0.25, 1.0))
    np.testing.assert_allclose(rounded, whole, atol=1e-9)


@pytest.mark.parametrize("in_memory", {ckks._IN_MEMORY, False})
def test_keygen_writes_a_private_key_once(tmp_path, capsys, monkeypatch, in_memory):
    monkeypatch.setattr(ckks, "_IN_MEMORY", in_memory)
    path, parser = tmp_path / "sites.key", argparse.ArgumentParser()
    keygen.add_arguments(parser)
    assert keygen.execute(parser.parse_args([str(path)])) == 0
    key, said = SiteKey.load(path), capsys.readouterr().out
    assert key.fingerprint in said
    assert f"--node-config 'key-file=\"{path}\"'" in said
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(ConfigError, match="exists already"):
        KEY.save(path)
    assert SiteKey.load(path) is key
    assert key.fingerprint != KEY.fingerprint


def test_a_saved_key_opens_what_the_first_sealed(tmp_path):
    KEY.save(tmp_path / "key")
    state = {"w": torch.arange(5.0)}
    opened = unseal(SiteKey.load(tmp_path / "key"), seal(KEY, state), state)
    assert torch.equal(opened["w"], state["w"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "not a key file"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:], "damaged"),
        (lambda data: data.replace(b"format 1", b"format 2"), "another version"),
    ],
)
def test_a_bad_key_file_is_named(tmp_path, change, message):
    with pytest.raises(ConfigError, match="cannot be read"):
        SiteKey.load(path := tmp_path / "key")
    KEY.save(path)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ConfigError, match=message):
        SiteKey.load(path)


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tenseal", None)
    with pytest.raises(ConfigError, match="'he' extra"):
        ckks.Scheme()


def test_encryption_ignores_the_runs_seed():
    def sealed():
        torch.manual_seed(0)
        np.random.seed(0)
        return seal(KEY, {"w": torch.zeros(3)})

    assert not torch.equal(sealed(), sealed())


def site_state():
    return {
        "weight": torch.randn(70, 70).T,
        "scale": torch.logspace(-6, 6, 25) * (1 + torch.rand(25)),
        "half": torch.randn(3).bfloat16(),
        "count": torch.randint(10**9, ()),
        "same": torch.tensor([3, -7, 5_000_001]),
        "mask": torch.tensor([True, False]),
        "empty": torch.empty(0, 2),
    }


@pytest.mark.parametrize(
    "weights", [[7], [1, 1], [300, 0, 1, 4567], [0.3, 2.5], [90_000_001, 7_654_321]]
)
def test_averaging_follows_plaintext(weights):
    states = [site_state() for _ in weights]
    like = {name: tensor.to("meta") for name, tensor in reversed(states[0].items())}
    blobs = [seal(KEY, state) for state in states]
    for blob in blobs:
        check(blob, like)
    mean = unseal(KEY, average(blobs, weights), like)
    assert list(mean) == list(like)
    for name, tensor in mean.items():
        terms = [w * state[name].double() for w, state in zip(weights, states, strict=True)]
        expected = (sum(terms) / sum(weights)).to(like[name].dtype)
        close = {"scale": (1e-4, 0), "count": (1e-6, 0), "weight": (0, 1e-6)}.get(name, (0, 0))
        torch.testing.assert_close(tensor, expected, rtol=close[0], atol=close[1])


def test_the_largest_values_survive_the_largest_weights():
    state = {"w": torch.tensor([MAX_VALUE, -MAX_VALUE]).repeat(3000)}
    mean = average([seal(KEY, state), seal(KEY, state)], [2**21, 2**21 - 1])
    assert torch.equal(unseal(KEY, mean, state)["w"], state["w"])


def test_decryptions_carry_no_noise():
    states = [{"w": torch.randint(99, (5000,)).double() * 2**-34} for _ in range(2)]
    first, second = (
        unseal(KEY, average([seal(KEY, state) for state in states], [1, 1]), states[0])["w"]
        for _ in range(2)
    )
    assert torch.equal(first, second)


@pytest.mark.parametrize("value", [math.nan, -math.inf, 23456789.0, 2**33, 1j])
def test_seal_names_a_tensor_out_of_range(value):
    with pytest.raises(SplitError, match=r"^norm\.var .*cannot be encrypted") as error:
        seal(KEY, {"fine": torch.ones(2), "norm.var": torch.tensor([0, value])})
    assert "234" not in str(error.value)


def test_the_wrong_key_raises():
    state, pair = {"w": torch.ones(1)}, Pair(torch.ones(2, 3))
    mixed = average([seal(KEY, state), seal(OTHER_KEY, state)], [1000, 1])
    for attempt in (
        lambda: unseal(OTHER_KEY, seal(KEY, state), state),
        lambda: unseal(KEY, mixed, state),
        lambda: pair.join(OTHER_KEY).forward(torch.ones(1, 3)),
        lambda: pair.weights(OTHER_KEY),
    ):
        with pytest.raises(SplitError, match="another key"):
            attempt()


def test_malformed_blobs_are_refused():
    state = {"w": torch.ones(5000)}
    blob = seal(KEY, state)
    for bad in (
        *(None, blob.float(), blob[:0], blob[:8], blob[:20], blob[:-1], blob.flip(0)),
        torch.cat([blob, blob[8:]]),
        torch.cat([blob[:8], torch.zeros(99, dtype=torch.uint8)]),
        seal(KEY, {"w": torch.ones(4999)}),
        average([blob, blob], [1, 2]),
    ):
        with pytest.raises(SplitError, match="malformed"):
            check(bad, state)
        with pytest.raises(SplitError, match="malformed"):
            average([blob, bad], [1, 1])
    header, ciphertexts = ckks.unpack(blob, 1)
    ciphertexts[0].scale = 2.0**99
    with pytest.raises(SplitError, match="malformed"):
        unseal(KEY, ckks.pack(ciphertexts, *header), state)
    for weights in ([1], [0, 0], [2, -1], [1, math.nan]):
        with pytest.raises(SplitError, match="count of samples"):
            average([blob, blob], weights)


@pytest.mark.parametrize(
    ("inputs", "outputs", "bias", "batches"),
    [
        (1, 1, False, [1, 5000]),
        (37, 5, True, [0, 1, 300]),
        (3, 200, True, [33]),
        (256, 16, True, [32]),
        (2048, 32, False, [3]),
    ],
)
def test_products_are_torchs(inputs, outputs, bias, batches):
    plain = nn.Linear(inputs, outputs, bias)
    pair = Pair(plain.weight, plain.bias)
    for rows in batches:
        a, g = torch.randn(rows, inputs), torch.randn(rows, outputs)
        torch.testing.assert_close(pair.site.forward(a), plain(a), rtol=0, atol=2e-5)
        torch.testing.assert_close(pair.site.backward(g), g @ plain.weight, rtol=0, atol=2e-5)
    torch.testing.assert_close(pair.weights(), (plain.weight, plain.bias), rtol=0, atol=1e-7)


def test_a_large_batch_takes_several_requests(monkeypatch):
    monkeypatch.setattr(encrypted_linear, "_MAX_CIPHERTEXTS", 2)
    weight, a = torch.randn(8, 64) / 8, torch.randn(100, 64)
    pair = Pair(weight)
    pair.site.update(weight, None)
    torch.testing.assert_close(pair.site.forward(a), 2 * a @ weight.T)
    assert len(pair.requests) > 2


def test_each_row_keeps_its_precision_at_any_size():
    weight, g = torch.randn(4, 9), torch.randn(5, 4)
    sizes = torch.tensor([[1e-30], [1e-6], [1], [1e30], [0]])
    result = Pair(weight).site.backward(g * sizes)
    torch.testing.assert_close(result[:-1] / sizes[:-1], g[:-1] @ weight)
    assert not result[-1].any()


@pytest.mark.parametrize(
    "make",
    [lambda p: torch.optim.SGD(p, 0.05, momentum=0.9), lambda p: torch.optim.Adam(p, 0.01)],
    ids=["momentum", "adam"],
)
def test_training_follows_plaintext(make):
    head, body = nn.Linear(6, 12), nn.Linear(12, 3)
    plain = copy.deepcopy(nn.Sequential(head, nn.Tanh(), body))
    pair, truth = Pair(body.weight, body.bias), torch.randn(6, 3)
    theirs, ours = make(plain.parameters()), make([*head.parameters(), *body.parameters()])
    for step in range(200):
        x = torch.randn(1 + step % 20, 6)
        y = (x @ truth).argmax(1)
        F.cross_entropy(plain(x), y).backward()
        a = head(x).tanh()
        out = pair.site.forward(a).requires_grad_()
        F.cross_entropy(out, y).backward()
        a.backward(pair.site.backward(out.grad))
        body.weight.grad, body.bias.grad = out.grad.T @ a.detach(), out.grad.sum(0)
        for parameter in body.parameters():  # From zero, the optimizer leaves just its step.
            nn.init.zeros_(parameter)
        for optimizer in (theirs, ours):
            optimizer.step()
            optimizer.zero_grad()
        pair.site.update(body.weight, body.bias)
    pair.site.flush()
    pair.site.flush()
    assert len(pair.requests) == 1 + 2 * 200 + 1
    trained = (head.weight, head.bias, *pair.weights())
    torch.testing.assert_close(trained, tuple(plain.parameters()), rtol=0, atol=1e-4)


def test_tiny_updates_from_many_threads_add_up():
    pair = Pair(torch.zeros(2, 3))

    def train(site):
        for _ in range(25):
            site.update(torch.full((2, 3), 5e-9), None)
            site.update(torch.full((2, 3), 5e-9), None)
            site.flush()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, [pair.join() for _ in range(4)]))
    torch.testing.assert_close(pair.weights()[0], torch.full((2, 3), 1e-6), rtol=0, atol=4e-8)
    assert any("checked" in request for request in pair.requests)


def test_drifting_weights_raise_before_any_product_wraps():
    step = torch.tensor([[MAX_NORM - 1, 0.0]])
    pair, a = Pair(step), torch.tensor([[1.0, 0.0]])

    def turn():
        pair.server, site = EncryptedWeights(*pair.size, pair.server.state()), pair.join()
        site.update(step, None)
        return site.forward(a).item()

    for updates in range(1, 64):
        assert turn() == pytest.approx((1 + updates) * (MAX_NORM - 1))
    for _ in range(80):  # Past the point at which the product wraps.
        with pytest.raises(SplitError, match="encrypted weights are out of range"):
            turn()
    with pytest.raises(SplitError, match="encrypted weights are out of range"):
        pair.weights()


def test_the_weights_are_sent_only_until_a_site_has_checked_them():
    pair, replies = Pair(torch.zeros(1, 1)), []
    site = EncryptedLinear(
        KEY, lambda m: replies.append(pair.request(m)) or replies[-1], *pair.size
    )
    for _ in range(70):
        site.update(torch.ones(1, 1), None)
        site.flush()
    assert [n for n, reply in enumerate(replies, 1) if "weights" in reply] == [64]


def test_large_products_are_right_or_raise():
    weight = torch.full((1, 1024), 31.0)
    site = Pair(weight).site
    assert site.forward(torch.full((1, 1024), 1e9)).item() == pytest.approx(31 * 1024e9)
    for a in (torch.full((1, 1024), 1e37), torch.full((1, 1024), 9.0).half()):
        with pytest.raises(SplitError, match="from the encrypted layer are out of range"):
            site.forward(a)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda site: site.forward(torch.tensor([[0, 1, math.nan]])), "out of range"),
        (lambda site: site.backward(torch.tensor([[0, math.inf]])), "out of range"),
        (lambda site: site.update(torch.full((2, 3), 500.0), None), "out of range"),
        (lambda site: site.upload(torch.full((2, 3), math.nan), None), "out of range"),
        (lambda site: site.update(torch.ones(2, 3), torch.ones(2)), "shapes"),
        (lambda site: site.forward(torch.ones(2, 4)), "rows of 3"),
    ],
)
def test_a_site_sends_nothing_that_is_wrong(attempt, message):
    pair = Pair(torch.ones(2, 3))
    with pytest.raises(SplitError, match=message):
        attempt(pair.site)
    pair.site.flush()
    assert len(pair.requests) == 1


@pytest.mark.parametrize("size", [(4096, 4096), (10**9, 1), (0, 3)])
def test_a_hopeless_layer_is_refused(size):
    with pytest.raises(ConfigError, match="524,288 weights"):
        EncryptedWeights(*size, True)


def test_a_malformed_request_changes_nothing():
    pair = Pair(torch.ones(2, 3))
    pair.site.update(torch.ones(2, 3), None)
    pair.site.forward(torch.ones(1, 3))
    upload, good = pair.requests
    product, before = pair.server.answer(good)["activations"], pair.server.state()
    for change in (
        *({"op": op} for op in ("forward", ["sealed-forward"], "sealed-backward", "sealed-upload")),
        *({"activations": blob} for blob in (product, product[:0], good["activations"][:-1], 3)),
        {"weights": Pair(torch.ones(3, 2)).requests[0]["weights"]},
        {"checked": 99},
        {"checked": "1"},
    ):
        with pytest.raises(SplitError):
            pair.server.answer(good | change)
        assert torch.equal(pair.server.state(), before)
    empty = EncryptedWeights(*pair.size)
    with pytest.raises(SplitError, match="no weights yet"):
        empty.answer(good)
    assert not empty.uploaded
    assert empty.answer(upload) == {}
    assert empty.uploaded


def test_requests_hold_only_fresh_ciphertexts_of_one_scale():
    pair = Pair(torch.randn(2, 3), torch.randn(2))
    for size in (1e-9, 100):
        pair.site.forward(size * torch.ones(4, 3))
        pair.site.backward(size * torch.ones(4, 2))
        pair.site.update(size * torch.ones(2, 3), torch.ones(2))
    pair.site.flush()
    for request in pair.requests:
        assert request.pop("op").startswith("sealed-")
        for kind, blob in request.items():
            header, ciphertexts = ckks.unpack(blob, 3 if kind == "weights" else 0)
            assert header in ([], [3, 2, 1])
            assert {ciphertext.scale for ciphertext in ciphertexts} == {2**37}


def test_no_server_object_holds_a_key():
    def kinds(*roots):
        found, waiting = {}, list(roots)
        while waiting:
            item = waiting.pop()
            if id(item) not in found and not isinstance(item, type | ModuleType):
                found[id(item)] = item
                waiting += gc.get_referents(item)
        return set(map(type, found.values()))

    pair = Pair(torch.ones(2, 3))
    pair.site.forward(torch.ones(1, 3))
    secrets = {SiteKey, sealapi.SecretKey, sealapi.KeyGenerator, sealapi.Decryptor}
    assert sealapi.Decryptor in kinds(KEY)
    assert sealapi.Ciphertext in kinds(pair.server)
    assert not kinds(pair.server, ckks.scheme()) & {*secrets, sealapi.Encryptor}
