"""Certificates: the one that a run makes for itself, or the operator's own."""

import datetime
import secrets
import ssl
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from flwr_split.errors import ConfigError, LinkError, one_line
from flwr_split.link.network import parse_address

File = str | Path | None

_PEM = serialization.Encoding.PEM


def check_certificate(certificate: File, key: File, public_address: str) -> None:
    """Refuse PEM files that clients who dial an address would not accept. Giving none is fine."""
    server_context(certificate, key, public_address)


def server_context(certificate: File, key: File, public_address: str) -> tuple[ssl.SSLContext, str]:
    """Return the server's side of TLS, and the certificate that its clients are to trust."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    if not (certificate or key):
        return context, _make_certificate(context)
    if not (certificate and key):
        raise ConfigError("The link needs both a certificate and its key: give both, or neither.")
    certificate, key = Path(certificate).expanduser(), Path(key).expanduser()
    try:
        leaf = x509.load_pem_x509_certificate(certificate.read_bytes()).public_bytes(_PEM).decode()
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not PEM"
        raise ConfigError(
            f"The link's certificate {certificate.absolute()} cannot be read ({why}): give a PEM "
            "file that starts with the server's certificate."
        ) from None
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        why = getattr(error, "reason", error.strerror) or "it is not PEM, or is encrypted"
        raise ConfigError(
            f"The link's key {key.absolute()} cannot be used ({why}): give the certificate's own "
            "key, as PEM without a password."
        ) from None
    host = parse_address(public_address)[0]
    try:
        _rehearse(context, client_context(leaf, check_name=True), host)
    except (OSError, ValueError) as error:
        why = getattr(error, "verify_message", one_line(error)).rstrip(".")
        raise ConfigError(
            f"Clients would refuse the link's certificate {certificate.absolute()} ({why}): give "
            f"one that is valid now and covers {host}, or change the link's public address."
        ) from None
    return context, leaf


def client_context(certificate: str, check_name: bool) -> ssl.SSLContext:
    """Return a client's side of TLS, which trusts one certificate, whoever has signed it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = check_name
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(cadata=certificate)
    except (OSError, ValueError, TypeError):
        raise LinkError("The invitation's certificate is not PEM: pass it on unchanged.") from None
    return context


def _make_certificate(context: ssl.SSLContext) -> str:
    """Load a new key and its self-signed certificate, and return that."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "flwr-split.invalid")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=2))  # Devices' clocks drift.
        .not_valid_after(now + datetime.timedelta(days=3650))
        .sign(key, hashes.SHA256())
        .public_bytes(_PEM)
    )
    # `ssl` reads keys only from files, so this one is on disk for a moment, encrypted.
    password = secrets.token_hex().encode()
    encryption = serialization.BestAvailableEncryption(password)
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "link.pem")
        path.write_bytes(certificate + private)
        context.load_cert_chain(path, password=password)
    return certificate.decode()


def _rehearse(server: ssl.SSLContext, client: ssl.SSLContext, host: str) -> None:
    """Shake hands in memory, so that the certificate is judged just as a client will."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = [client.wrap_bio(down, up, server_hostname=host), server.wrap_bio(up, down, True)]
    for end in ends * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
