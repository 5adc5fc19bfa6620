"""Reaching the link: proxies, the operator's certificate, and servers that cannot be reached."""

import datetime
import ipaddress
import socket
import traceback
from contextlib import ExitStack, closing

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from relays import Proxy, Relay
from turns import Doubler, dial, double

from flwr_split import ConfigError, LinkError
from flwr_split.link import LinkServer, check_certificate, dialling
from flwr_split.link.routes import find_proxy

PEM = serialization.Encoding.PEM
ELSEWHERE = "link.example.invalid:9400"  # Only ever named to a proxy, which leads to loopback.


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server():
    with closing(LinkServer()) as server:
        yield server


def test_a_forwarder_can_be_the_public_address():
    with Relay() as relay, closing(LinkServer(public_address=relay.address)) as server:
        relay.target = f"127.0.0.1:{server._listener.getsockname()[1]}"
        assert double(server.invite(Doubler())) == 2
        assert relay.connections == 1


def test_a_given_proxy_carries_and_resumes_even_a_turn_on_loopback(server):
    with Proxy(login="me:p@ss/w") as proxy:
        url = f"http://me:p%40ss%2Fw@{proxy.address}"
        with dial(server.invite(Doubler()), proxy=url) as link:
            assert link.request({"x": 1}) == {"x": 2}
            proxy.cut()
            assert link.request({"x": 2}) == {"x": 4}
        assert proxy.asked == [server.address] * 2


@pytest.mark.parametrize("variable", ["grpc_proxy", "https_proxy", "http_proxy"])
def test_the_environments_proxy_is_used_but_not_for_loopback(server, monkeypatch, variable):
    with Proxy(server.address, "me:hunter2") as proxy:
        monkeypatch.setenv(variable, proxy.url)
        assert double(server.invite(Doubler())) == 2
        assert double(server.invite(Doubler()), address=ELSEWHERE) == 2
        assert proxy.asked == [ELSEWHERE]


@pytest.mark.parametrize(
    ("no_proxy", "address", "is_direct"),
    [
        ("other, example.invalid", ELSEWHERE, True),
        (".Example.invalid", ELSEWHERE, True),
        ("*", ELSEWHERE, True),
        ("ample.invalid", ELSEWHERE, False),
        ("192.0.2.0/24", "192.0.2.7:1", True),
        ("192.0.2.0/30", "192.0.2.7:1", False),
    ],
)
def test_no_proxy_overrules_the_environment_only(monkeypatch, no_proxy, address, is_direct):
    monkeypatch.setenv("https_proxy", "http://localhost:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert (find_proxy(address, None) is None) == is_direct
    assert find_proxy(address, "localhost:8080").address == "localhost:8080"


def test_a_proxys_password_is_in_no_error(server, monkeypatch):
    monkeypatch.setattr(dialling, "CONNECT_SECONDS", 0.1)
    invitation, password = server.invite(Doubler()), "hunter" + "2"
    with Proxy(login="me:right") as proxy, Relay() as mute:
        mute.refusing = True
        for url, words in (
            (f"http://me:{password}@{proxy.address}", "407.*check its user and password"),
            (f"http://me:{password}@{mute.address}", f"through the proxy {mute.address} cannot"),
            (f"socks5://me:{password}@{proxy.address}", "proxy is not valid"),
            (f"http://me:{password}", "proxy is not valid"),
        ):
            with pytest.raises((LinkError, ConfigError), match=words) as failure:
                double(invitation, proxy=url)
            assert password not in "".join(traceback.format_exception(failure.value))
        assert "right" not in repr(find_proxy(server.address, proxy.url))


@pytest.mark.parametrize("kind", ["closed", "mute", "dropping"])
def test_an_unreachable_server_is_named(server, monkeypatch, kind):
    monkeypatch.setattr(dialling, "CONNECT_SECONDS", 0.2)
    with ExitStack() as stack:
        port = stack.enter_context(socket.socket())
        port.bind(("127.0.0.1", 0))
        if kind != "closed":
            port.listen(0)
        if kind == "dropping":  # The kernel ignores those who call a full backlog.
            stack.enter_context(socket.create_connection(port.getsockname()))
        address = f"127.0.0.1:{port.getsockname()[1]}"
        with pytest.raises(LinkError, match=f"{address} cannot be reached.*open that TCP port"):
            double(server.invite(Doubler()), address=address)


def test_a_client_trusts_only_the_runs_certificate(server):
    invitation = server.invite(Doubler())
    with closing(LinkServer()) as other, pytest.raises(LinkError, match=r"certificate .* refused"):
        double(invitation, address=other.address)
    with pytest.raises(LinkError, match="certificate is not PEM"):
        double(invitation, certificate="")
    assert double(invitation) == 2


def issue(name, issuer=None, hosts=(), days=(-1, 1)):
    """Return a certificate and its key. Without `hosts` it is an authority's."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    signer, signing_key = (issuer[0].subject, issuer[1]) if issuer else (subject, key)
    start, end = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(n) for n in days)
    builder = x509.CertificateBuilder(signer, subject, key.public_key(), 1, start, end)
    use = x509.SubjectAlternativeName(hosts) if hosts else x509.BasicConstraints(True, None)
    return builder.add_extension(use, False).sign(signing_key, hashes.SHA256()), key


def operators_files(folder, kind="chain", **options):
    middle = issue("middle", issue("root"))
    hosts = [x509.DNSName("*.example.invalid"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    leaf, key = issue("leaf", None if kind == "self-signed" else middle, hosts, **options)
    private = key.private_bytes(
        PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"x")
        if kind == "encrypted"
        else serialization.NoEncryption(),
    )
    chain = leaf.public_bytes(PEM) + middle[0].public_bytes(PEM) * (kind == "chain")
    files = {"certificate": folder / f"{kind}.crt", "key": folder / f"{kind}.key"}
    files["certificate"].write_bytes(private * (kind == "with its key") + chain)
    files["key"].write_bytes(private)
    return files


@pytest.mark.parametrize("kind", ["chain", "leaf", "self-signed", "with its key"])
def test_the_operators_certificate_must_cover_the_dialled_host(tmp_path, kind):
    files = operators_files(tmp_path, kind)
    check_certificate(**files, public_address=ELSEWHERE)
    with closing(LinkServer(**files)) as server, Proxy(server.address) as proxy:
        assert double(server.invite(Doubler())) == 2
        invitation = server.invite(Doubler())
        assert "PRIVATE" not in invitation.certificate
        with pytest.raises(LinkError, match=r"certificate .* refused \(Hostname mismatch"):
            double(invitation, proxy=proxy.url, address="other.invalid:9400")
        assert double(invitation, proxy=proxy.url, address=ELSEWHERE) == 2


def test_bad_certificates_are_refused_at_the_start(tmp_path):
    good = operators_files(tmp_path)
    for changes, words in (
        ({"key": None}, "both a certificate and its key"),
        ({"certificate": tmp_path / "none"}, "certificate .*none cannot be read .No such file"),
        ({"certificate": good["key"]}, "cannot be read .it is not PEM"),
        ({"key": tmp_path / "none"}, "key .*none cannot be used .No such file"),
        ({"key": good["certificate"]}, "cannot be used .it is not PEM"),
        (operators_files(tmp_path, "encrypted"), "without a password"),
        ({"key": operators_files(tmp_path, "other")["key"]}, "KEY_VALUES_MISMATCH"),
        (operators_files(tmp_path, "old", days=(-2, -1)), "has expired"),
        (operators_files(tmp_path, "new", days=(1, 2)), "not yet valid"),
        ({"public_address": "a.b.example.invalid:1"}, "mismatch.*covers a.b.example.invalid"),
    ):
        for check in (check_certificate, LinkServer):
            with pytest.raises(ConfigError, match=words):
                check(**{"public_address": ELSEWHERE} | good | changes)
