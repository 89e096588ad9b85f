"""The page's own certificate.

Apple's devices refuse one that lives for more than 825 days. So the file also holds a lasting issuer, by which a
program's copy of it goes on vouching for each renewal. The issuer can vouch for this device's names alone.
"""

import ipaddress
import time
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from edge_fsdil.core.files import locked, write_atomically

CERTIFICATE_FILE, KEY_FILE = "https.crt", "https.key"
_LIFE, _RENEWED_BEFORE, _BACKDATED = timedelta(800), timedelta(30), timedelta(2)
_EARLIEST = datetime(2027, 1, 1, tzinfo=timezone.utc)  # a device may start with its clock in 1970
_SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
_PEM = serialization.Encoding.PEM
_SUBJECT, _ISSUER = (x509.Name.from_rfc4514_string(f"CN={name}") for name in ("edge-fsdil", "edge-fsdil issuer"))


def make_certificate(folder: Path, hosts: Iterable[str]) -> None:
    names: list[x509.GeneralName] = []
    for host in dict.fromkeys(filter(None, map(str.strip, hosts))):
        try:
            names.append(x509.IPAddress(ipaddress.ip_address(host)))
        except ValueError:
            names += [x509.DNSName(host)] if host.isascii() else []
    key = ec.generate_private_key(ec.SECP256R1())
    own = [x509.IPAddress(ipaddress.ip_network(each.value)) if type(each) is x509.IPAddress else each for each in names]
    issuer = (
        _begun(_ISSUER, key, datetime(2020, 1, 1), datetime(9999, 12, 31))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_SIGNS_CERTIFICATES, critical=True)
        .add_extension(x509.NameConstraints(own, None), critical=True)
        .sign(key, hashes.SHA256())
    )
    secret = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    with locked(folder):
        write_atomically(folder / KEY_FILE, secret)
        _issue(folder, issuer, x509.SubjectAlternativeName(names))


def renew_if_due(folder: Path) -> bool:
    """Never one that the owner put there, and never by a clock that has not been set."""
    shown, *issuers = _chain(folder)
    now, start, end = _now(), shown.not_valid_before_utc, shown.not_valid_after_utc - _RENEWED_BEFORE
    if is_due := shown.issuer == _ISSUER and bool(issuers) and now > _EARLIEST and not start <= now <= end:
        _issue(folder, issuers[0], shown.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)
    return is_due


def fingerprint_lines(folder: Path) -> list[str]:
    return [
        "If the browser warns of the certificate, go on only if it shows this SHA-256 fingerprint:",
        _chain(folder)[0].fingerprint(hashes.SHA256()).hex(":").upper(),
    ]


def _issue(folder: Path, issuer: x509.Certificate, names: x509.SubjectAlternativeName) -> None:
    key: Any = serialization.load_pem_private_key((folder / KEY_FILE).read_bytes(), None)
    shown = (
        _begun(_SUBJECT, key, _now() - _BACKDATED, _now() + _LIFE)
        .add_extension(names, critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    write_atomically(folder / CERTIFICATE_FILE, shown.public_bytes(_PEM) + issuer.public_bytes(_PEM))


def _begun(subject: x509.Name, key: Any, start: datetime, end: datetime) -> x509.CertificateBuilder:
    builder = x509.CertificateBuilder(_ISSUER, subject, key.public_key(), x509.random_serial_number(), start, end)
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _chain(folder: Path) -> list[x509.Certificate]:
    return x509.load_pem_x509_certificates((folder / CERTIFICATE_FILE).read_bytes())


def _now() -> datetime:
    return max(datetime.fromtimestamp(time.time(), timezone.utc), _EARLIEST)
