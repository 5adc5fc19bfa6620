"""Frames, and the network link on real loopback sockets."""

import dataclasses
import json
import socket
import ssl

import psutil
import pytest
import torch

from flwr_split import ConfigError, LinkError
from flwr_split.link import Frame, LinkServer, NetworkLink, decode, encode
from flwr_split.link.tls import SERVER_NAME, make_certificate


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
    ],
)
def test_malformed_frames_are_refused(data):
    with pytest.raises(LinkError, match="malformed"):
        decode(Frame.from_bytes(data))


class Doubler:
    def serve(self, request):
        return encode({"x": decode(request)["x"] * 2})

    def close(self):
        pass


@pytest.fixture
def server():
    server = LinkServer()
    yield server
    server.close()


def double(invitation, value):
    link = NetworkLink(invitation)
    try:
        return link.request({"x": value})["x"]
    finally:
        link.close()


def test_a_large_tensor_crosses(server):
    tensor = torch.randn(5_000_000)
    assert torch.equal(double(server.invite(Doubler()), tensor), tensor * 2)


def test_it_listens_on_loopback_and_speaks_tls(server):
    invitation = server.invite(Doubler())
    host, port = invitation.address.split(":")
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert [(ip.removeprefix("::ffff:"), p) for ip, p in listening] == [("127.0.0.1", int(port))]
    context = ssl.create_default_context(cadata=invitation.certificate)
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(
        socket.create_connection((host, port)), server_hostname=SERVER_NAME
    ) as tls:
        assert tls.version() == "TLSv1.3"


def test_a_token_opens_one_turn_only(server):
    used, withdrawn, good = (server.invite(Doubler()) for _ in range(3))
    assert double(used, 1) == 2
    server.withdraw(withdrawn)
    for invitation in (used, withdrawn, dataclasses.replace(good, token="guess")):
        with pytest.raises(LinkError, match="the token is wrong, used or expired"):
            double(invitation, 1)
    assert double(good, 2) == 4
    assert good.token not in repr(good)


def test_a_client_trusts_only_the_runs_certificate(server):
    other = make_certificate()[1].decode()
    with pytest.raises(LinkError, match="CERTIFICATE_VERIFY_FAILED"):
        double(dataclasses.replace(server.invite(Doubler()), certificate=other), 1)


def test_an_unreachable_server_is_named(server):
    invitation = server.invite(Doubler())
    server.close()
    with pytest.raises(LinkError, match=f"{invitation.address} failed.*can reach that address"):
        double(invitation, 1)


def test_a_taken_port_is_named(server):
    with pytest.raises(ConfigError, match="choose a free port"):
        LinkServer(server.address)
