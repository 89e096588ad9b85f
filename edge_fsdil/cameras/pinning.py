"""Cameras sign their own certificates, so the first one that an address shows is kept, and another is refused."""

import hashlib
import socket
import ssl
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from edge_fsdil.cameras.address import OPEN_SECONDS
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.files import make_private_folder, write_atomically
from edge_fsdil.core.paths import pins_path

_refused: dict[tuple[str, int], str] = {}  # the fingerprint of each changed certificate, by host and port


def changed_certificates() -> list[dict[str, str | int]]:
    """Those that this process has refused, and that its owner may accept."""
    return [{"host": host, "port": port, "fingerprint": shown} for (host, port), shown in _refused.copy().items()]


def accept_certificate(fingerprint: str) -> None:
    """By its fingerprint, so that another one that was shown since is not accepted in its place."""
    if not (places := [place for place, shown in _refused.copy().items() if shown == fingerprint]):
        raise EdgeFsdilError("No camera is showing a new certificate with that fingerprint.", "Reload the page.")
    for place in places:
        _pin(*place, fingerprint)


def pin_path(host: str, port: int) -> Path:
    return pins_path() / f"{quote(host, safe='')}-{port}"


def pinning_context() -> ssl.SSLContext:
    """Its connections check the pin as a part of the handshake, so before they send anything."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode, tls.sslsocket_class = False, ssl.CERT_NONE, _PinnedSocket
    tls.set_ciphers("DEFAULT")  # Python's own list lacks RSA key exchange, which is all that older cameras offer
    return tls


def shown_certificate(tls: ssl.SSLContext, host: str, port: int) -> bytes | None:
    with (
        socket.create_connection((host, port), OPEN_SECONDS) as plain,
        tls.wrap_socket(plain, server_hostname=host) as secure,
    ):
        return secure.getpeercert(binary_form=True)


class _PinnedSocket(ssl.SSLSocket):
    def do_handshake(self, block: bool = False) -> None:
        host, port = self.server_hostname or "", self.getpeername()[1]
        super().do_handshake(block)
        certificate = self.getpeercert(binary_form=True) or b""
        shown, pin = hashlib.sha256(certificate).digest().hex(":").upper(), pin_path(host, port)  # as browsers do
        if pin.exists() and pin.read_text().strip() == shown:
            _refused.pop((host, port), None)
        elif not pin.exists() or _is_vouched_for(certificate, host, port):
            _pin(host, port, shown)
        else:
            _refused[host, port] = shown
            raise EdgeFsdilError(
                f"The camera at {host}, port {port}, shows another certificate than before, so nothing was sent to it. "
                f"The new one's SHA-256 fingerprint is {shown}.",
                f"If it was updated, reset or replaced, accept that at the top of the page, or by deleting {pin}. "
                "If not, someone may pose as it.",
            )


def _pin(host: str, port: int, fingerprint: str) -> None:
    make_private_folder(pins_path())
    write_atomically(pin_path(host, port), fingerprint.encode())
    _refused.pop((host, port), None)


def _is_vouched_for(certificate: bytes, host: str, port: int) -> bool:
    """By an authority that this system trusts. Such certificates are renewed every few weeks."""
    with suppress(OSError):
        return shown_certificate(ssl.create_default_context(), host, port) == certificate
    return False
