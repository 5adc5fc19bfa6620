"""Short-lived certificates and keys. docs/deployment.md makes lasting ones with OpenSSL."""

import datetime
import ipaddress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)


def make_certificates(folder: Path, *addresses: str) -> None:
    """Write ca.crt, and the server.crt and server.key that it signs for these IP addresses."""
    authority, server = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    now = datetime.datetime.now(datetime.UTC)

    def sign(name, key, *extensions):
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=ca"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(hours=1),
            not_valid_after=now + datetime.timedelta(days=30),
        ).add_extension(x509.BasicConstraints(key is authority, None), critical=True)
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        certificate = builder.sign(authority, hashes.SHA256())
        (folder / f"{name}.crt").write_bytes(certificate.public_bytes(Encoding.PEM))

    identity = x509.SubjectKeyIdentifier.from_public_key(authority.public_key())
    signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    sign("ca", authority, identity, signs_certificates)
    signer = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(identity)
    names = [x509.IPAddress(ipaddress.ip_address(address)) for address in addresses]
    sign("server", server, signer, x509.SubjectAlternativeName(names))
    _write_secret(folder / "server.key", server, PrivateFormat.PKCS8)


def make_node_key(path: Path) -> Path:
    """Write a SuperNode's private key, and return the path of its public key."""
    key, public = ec.generate_private_key(ec.SECP384R1()), path.with_suffix(".pub")
    _write_secret(path, key, PrivateFormat.OpenSSH)
    public.write_bytes(key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
    return public


def _write_secret(path: Path, key: ec.EllipticCurvePrivateKey, form: PrivateFormat) -> None:
    path.touch(mode=0o600)
    path.write_bytes(key.private_bytes(Encoding.PEM, form, NoEncryption()))
