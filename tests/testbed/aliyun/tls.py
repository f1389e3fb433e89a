"""HTTPS on loopback, with a certificate authority of its own."""

import contextlib
import ipaddress
import ssl
from datetime import UTC, datetime, timedelta
from functools import cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ..cloud.http import Server

_PEM = serialization.Encoding.PEM


class TlsServer(Server):
    """It speaks nothing but TLS. `authority` is the file that a client must trust.

    `names` has the host name that each client sent (SNI), or None.
    """

    def __init__(self, answer, folder):
        self._context, self.authority = _server_context(folder)
        self.names = []
        self._context.sni_callback = lambda _socket, name, _context: self.names.append(name)
        super().__init__(answer)

    def _talk(self, connection, peer):
        with contextlib.suppress(OSError):
            super()._talk(self._context.wrap_socket(connection, server_side=True), peer)


def _server_context(folder):
    for name, text in zip(("authority.pem", "server.pem"), _pem_files(), strict=True):
        (folder / name).write_bytes(text)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    return context, folder / "authority.pem"


@cache
def _pem_files():
    """The same for all tests, since a client in this process may meet a port again."""
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return (
        _certificate("test authority", authority_key, authority_key, is_authority=True),
        _certificate("test server", key, authority_key, is_authority=False)
        + key.private_bytes(_PEM, *plain),
    )


def _certificate(name, key, signer, is_authority):
    now = datetime.now(UTC)
    names = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("localhost")]
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
        .issuer_name(x509.Name.from_rfc4514_string("CN=test authority"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=1))
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .sign(signer, hashes.SHA256())
        .public_bytes(_PEM)
    )
