"""The network link on real loopback sockets: breaks, endings and refusals."""

import gc
import random
import socket
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import psutil
import pytest
import torch
from relays import Relay
from turns import PATIENT, Doubler, dial, double, eventually

from flwr_split import ConfigError, LinkError, SplitError
from flwr_split.link import Frame, LinkServer, channel, decode, dialling, encode, listening
from flwr_split.link.base import MAX_UNANSWERED
from flwr_split.link.channel import RECORD
from flwr_split.link.connection import Connection
from flwr_split.link.frames import MAX_FRAME_BYTES
from flwr_split.link.network import GREETING, VERDICT, VERSION, parse_address
from flwr_split.link.tls import client_context

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


@pytest.fixture
def server():
    with closing(LinkServer()) as server:
        yield server


@pytest.fixture
def relay(server):
    with Relay(server.address) as relay:
        yield relay


@pytest.fixture
def endpoint():
    return Doubler()


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(channel, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(channel, "SILENCE_SECONDS", 1.0)
    monkeypatch.setattr(channel, "LINGER_SECONDS", 0.7)


def by_hand(invitation):
    """Open a turn, and return its bare connection."""
    sock = socket.create_connection(parse_address(invitation.address), PATIENT)
    connection = Connection(sock, client_context(invitation.certificate, False), "localhost")
    connection.shake_hands()
    connection.write(GREETING.pack(VERSION, invitation.digest(), b"secret"))
    assert not any(connection.read(VERDICT.size))
    return closing(connection)


def next_words(connection):
    """Return the next short frame, or farewell."""
    while not (size := RECORD.unpack(connection.read(RECORD.size))[2]):
        pass
    return bytes(connection.read(size))


def link_threads():
    return {thread for thread in threading.enumerate() if thread.name == "flwr-split-link"}


def test_a_large_tensor_crosses(server):
    tensor = torch.randn(5_000_000)
    assert torch.equal(double(server.invite(Doubler()), tensor), tensor * 2)


def test_it_listens_on_loopback_and_speaks_tls(server):
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert ("127.0.0.1", parse_address(server.address)[1]) in listening
    context = client_context(server.invite(Doubler()).certificate, check_name=False)
    with context.wrap_socket(socket.create_connection(parse_address(server.address))) as tls:
        assert tls.version() == "TLSv1.3"


def test_a_taken_port_is_named(server):
    with pytest.raises(ConfigError, match="choose a free port"):
        LinkServer(server.address)


# Breaks


def test_cuts_anywhere_lose_nothing_and_repeat_nothing(server, relay, endpoint):
    draw = random.Random(0)
    sent = [torch.full([draw.choice([1, 3_000, 100_000])], n) for n in range(150)]
    with dial(server.invite(endpoint), address=relay.address) as link:
        numbers = []
        for name, tensor in enumerate(sent):
            relay.cut_after(draw.randrange(1, 200_000), draw.choice(["up", "down"]))
            numbers.append(link.post({"x": tensor, "name": name}))
            if name < 75:  # Later ones fill the window.
                assert torch.equal(link.reply(numbers.pop())["x"], tensor * 2)
        for number, tensor in zip(numbers, sent[75:], strict=True):
            assert torch.equal(link.reply(number)["x"], tensor * 2)
    assert relay.connections > 10
    assert endpoint.served == list(range(150))
    assert endpoint.has_ended()
    assert len(endpoint.threads) == 1


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_break_at_any_stage_of_the_first_dial_costs_nothing(server, relay, direction):
    double(server.invite(Doubler()), address=relay.address)
    for count in range(1, relay.carried[direction], 150):
        endpoint = Doubler()
        relay.cut_after(count, direction)
        assert double(server.invite(endpoint), address=relay.address) == 2
        assert endpoint.has_ended()
        assert len(endpoint.served) == 1


def test_a_frame_goes_on_where_it_broke(server, relay, endpoint):
    tensor = torch.randn(1_000_000)
    relay.cut_after(3_000_000)
    assert torch.equal(double(server.invite(endpoint), tensor, address=relay.address), tensor * 2)
    assert relay.connections == 2
    assert relay.carried["up"] < 1.5 * tensor.nbytes


def test_a_blocked_request_survives_an_outage(server, relay, endpoint):
    with dial(server.invite(endpoint), address=relay.address) as link:
        number = link.post({"x": 4, "wait": True})
        assert endpoint.waiting.wait(PATIENT)
        relay.refusing = True
        relay.cut()
        time.sleep(0.2)
        relay.refusing = False
        assert eventually(lambda: relay.connections == 2)
        endpoint.go.set()
        assert link.reply(number) == {"x": 8}
        assert (len(endpoint.served), endpoint.calls) == (1, [])


def test_a_silently_dead_connection_is_replaced(hasty, server, relay, endpoint):
    with dial(server.invite(endpoint), address=relay.address) as link:
        link.request({"x": 1})
        relay.freeze()
        assert link.request({"x": 2}) == {"x": 4}
    assert (relay.connections, len(endpoint.served)) == (2, 2)


@pytest.mark.parametrize("how", ["cut", "freeze"])
def test_both_sides_give_up_after_their_patience(hasty, endpoint, how):
    with (
        closing(LinkServer(patience=0.2)) as server,
        Relay(server.address) as relay,
        dial(server.invite(endpoint), address=relay.address) as link,
    ):
        number = link.post({"x": 1, "wait": True})
        assert endpoint.waiting.wait(PATIENT)
        relay.refusing = True
        getattr(relay, how)()
        with pytest.raises(LinkError, match=f"{relay.address} broke, and was not back in 0.2 s"):
            link.reply(number)
        assert endpoint.has_ended()


def test_a_slow_link_is_not_a_dead_one_and_only_frames_are_heard(hasty, server, relay, endpoint):
    tensor, relay.rate = torch.randn(100_000), 300_000  # Each way takes longer than the silence.
    with dial(server.invite(endpoint), address=relay.address) as link:
        number = link.post({"x": tensor, "wait": True})
        assert endpoint.waiting.wait(PATIENT)
        time.sleep(0.05)
        on_the_way_up = endpoint.times_heard
        time.sleep(0.3)
        assert endpoint.times_heard == on_the_way_up > 3
        endpoint.go.set()
        assert torch.equal(link.reply(number)["x"], tensor * 2)
        assert endpoint.times_heard > on_the_way_up + 3
    assert relay.connections == 1


# Endings


@pytest.mark.parametrize("broken", [False, True])
def test_a_client_that_closes_ends_its_turn_at_once(server, relay, endpoint, broken):
    with dial(server.invite(endpoint), address=relay.address) as link:
        link.post({"x": 1, "wait": True})
        link.post({"x": 2})
        assert endpoint.waiting.wait(PATIENT)
        if broken:
            relay.cut()
    assert endpoint.has_ended()
    assert len(endpoint.served) == len(endpoint.threads) == 1
    with pytest.raises(LinkError, match="The link is closed"):
        link.request({"x": 1})


def test_a_withdrawn_turn_gets_the_reply_that_is_being_served(server, relay, endpoint):
    invitation, tensor = server.invite(endpoint), torch.randn(1_000_000)
    with dial(invitation, address=relay.address) as link:
        first, second = link.post({"x": tensor, "wait": True}), link.post({"x": 2})
        assert endpoint.waiting.wait(PATIENT)
        relay.cut_after(1_000_000, "down")
        server.withdraw(invitation)
        assert torch.equal(link.reply(first)["x"], tensor * 2)
        with pytest.raises(LinkError, match="The server has ended this turn"):
            link.reply(second)
    assert endpoint.has_ended()


def test_withdrawing_frees_a_turn_whose_client_has_stopped_reading(hasty, monkeypatch, server):
    monkeypatch.setattr(channel, "SILENCE_SECONDS", 60)
    endpoint, before = Doubler(), link_threads()
    invitation = server.invite(endpoint)
    request = encode({"x": torch.zeros(60_000)}).to_bytes()
    with by_hand(invitation) as connection:
        for _ in range(MAX_UNANSWERED):
            connection.write(RECORD.pack(False, 0, len(request)), request)
        assert eventually(lambda: len(endpoint.served) == MAX_UNANSWERED)
        server.withdraw(invitation)
        assert endpoint.has_ended()
        assert eventually(lambda: link_threads() <= before)
        freed, endpoint = weakref.ref(endpoint), None
        assert freed() is None


def test_closing_the_server_leaves_nothing(endpoint):
    process = psutil.Process()
    gc.collect()
    threads, handles = link_threads(), process.num_fds()
    server = LinkServer()
    unused = Doubler()
    server.invite(unused)
    with socket.create_connection(parse_address(server.address)):
        with dial(server.invite(endpoint)) as link:
            link.post({"x": 1, "wait": True})
            assert endpoint.waiting.wait(PATIENT)
            server.close()
            assert (endpoint.calls, unused.calls) == (["lost", "close"], [])
            with pytest.raises(LinkError, match="The server has ended this turn"):
                link.request({"x": 1})
        assert eventually(lambda: link_threads() <= threads)
    assert process.num_fds() <= handles
    LinkServer(server.address).close()


def test_many_turns_keep_threads_handles_and_memory_flat(server):
    def turns(count):
        for _ in range(count):
            invitation = server.invite(Doubler())
            double(invitation, torch.zeros(10_000))
            server.withdraw(invitation)
        assert eventually(lambda: link_threads() <= threads)
        return psutil.Process().num_fds(), psutil.Process().memory_info().rss

    threads = link_threads()
    (handles, memory), (handles_later, memory_later) = turns(30), turns(200)
    assert handles_later <= handles
    assert memory_later < memory + 6e6  # The requests alone come to 8 MB.


def test_confirmed_replies_are_not_kept(server, endpoint):
    with dial(server.invite(endpoint)) as link:
        tracemalloc.start()
        for _ in range(40):
            link.request({"x": torch.zeros(250_000)})
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 10e6


# Refusals


def test_a_token_opens_one_turn_only(server, caplog):
    used, withdrawn, good, busy = (server.invite(Doubler()) for _ in range(4))
    expired = server.invite(Doubler(), seconds=0)
    assert double(used) == 2
    server.withdraw(withdrawn)
    with dial(busy) as link:
        link.request({"x": 1})
        for token in (used.token, withdrawn.token, expired.token, busy.token, "guess", ""):
            with pytest.raises(LinkError, match="the token is wrong, used or expired") as refusal:
                double(good, token=token)
            assert not token or token not in str(refusal.value) + caplog.text
        assert link.request({"x": 3}) == {"x": 6}
    assert double(good, 2) == 4
    assert good.token not in repr(good)


def test_another_version_is_named_on_both_sides(server, monkeypatch, caplog):
    invitation = server.invite(Doubler())
    words = f"speaks version 99 of the link's protocol and the server version {VERSION}"
    with monkeypatch.context() as patch:
        patch.setattr(dialling, "VERSION", 99)
        with pytest.raises(LinkError, match=words):
            double(invitation)
    assert words in caplog.text
    assert invitation.token not in caplog.text
    assert double(invitation) == 2


def test_turns_beyond_the_limit_are_refused(server, monkeypatch):
    monkeypatch.setattr(listening, "MAX_OPEN_TURNS", 1)
    with dial(server.invite(Doubler())) as link:
        link.request({"x": 1})
        with pytest.raises(LinkError, match="1 turns are open"):
            double(server.invite(Doubler()))


def test_strangers_cannot_take_the_places_of_invited_clients(server, monkeypatch):
    monkeypatch.setattr(listening, "MAX_STRANGERS", 4)
    place, before = parse_address(server.address), link_threads()
    with ExitStack() as stack:
        strangers = [stack.enter_context(socket.create_connection(place)) for _ in range(100)]
        with suppress(OSError):
            strangers[-1].sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert strangers[90].recv(1) == b""
        assert eventually(lambda: len(link_threads() - before) <= 4)
        with ThreadPoolExecutor(20) as pool:
            assert list(pool.map(double, [server.invite(Doubler()) for _ in range(20)])) == [2] * 20


def test_a_caller_that_shows_no_token_is_dropped(server, monkeypatch):
    monkeypatch.setattr(listening, "GREETING_SECONDS", 0.1)
    with socket.create_connection(parse_address(server.address), PATIENT) as stranger:
        assert stranger.recv(1) == b""


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (RECORD.pack(False, 0, MAX_FRAME_BYTES + 1), b"and the limit is 2,147,483,647"),
        (RECORD.pack(False, 5, 0), b"confirms what was not sent"),
        (RECORD.pack(False, 0, 2**19) + bytes(2**18) + RECORD.pack(False, 0, 7), b"do not add up"),
    ],
    ids=["oversized", "confirmation", "pieces"],
)
def test_a_client_that_breaks_the_protocol_loses_only_its_own_turn(server, endpoint, data, words):
    with dial(server.invite(Doubler())) as other, by_hand(server.invite(endpoint)) as connection:
        connection.write(data)
        assert words in next_words(connection)
        assert endpoint.has_ended()
        assert other.request({"x": 1}) == {"x": 2}


def test_a_truncated_frame_and_a_failed_request_get_an_error_for_a_reply(server, endpoint):
    request = encode({"x": torch.ones(9)}).to_bytes()[:-1]
    with by_hand(server.invite(endpoint)) as connection:
        connection.write(RECORD.pack(False, 0, len(request)), request)
        assert "malformed" in decode(Frame.from_bytes(next_words(connection)))["error"]
        connection.write(RECORD.pack(True, 0, 0))
    assert not endpoint.served
    with dial(server.invite(Doubler())) as link:
        with pytest.raises(SplitError, match="KeyError: 'x'"):
            link.request({})
        assert link.request({"x": 1}) == {"x": 2}


def test_too_many_unanswered_requests_are_refused(server, endpoint):
    with dial(server.invite(endpoint)) as link:
        for _ in range(MAX_UNANSWERED + 1):
            link._send(encode({"x": 1, "wait": True}))
        assert endpoint.has_ended()
        with pytest.raises(LinkError, match="More than 64 requests are unanswered"):
            [link._receive() for _ in range(2)]


def test_waiting_requests_hold_no_more_than_one_frame_may(server, endpoint, monkeypatch):
    monkeypatch.setattr(channel, "MAX_FRAME_BYTES", 1_000_000)
    with dial(server.invite(endpoint)) as link:
        numbers = [link.post({"x": torch.ones(100_000), "wait": True}) for _ in range(8)]
        (turn,) = eventually(lambda: list(server._turns.values()))
        assert eventually(lambda: turn.channel._received > 1_200_000)
        time.sleep(0.1)
        assert turn.channel._received < 1_300_000  # One that is being served, and two that wait.
        endpoint.go.set()
        assert [link.reply(number)["x"].sum() for number in numbers] == [200_000] * 8
