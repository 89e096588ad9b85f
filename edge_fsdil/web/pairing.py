"""How a phone finds this device's server, and gets its token for a code."""

import hashlib
import io
import ipaddress
import secrets
import socket
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
import segno

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.files import write_atomically
from edge_fsdil.web.certificate import fingerprint_lines
from edge_fsdil.web.gatekeeper import RefusedError, ingress_peer

CODE_MINUTES = 15
_CODE_FILE = ".pairing"  # the newest code's hash and time, or nothing once it is used
_SERVER_FILE = ".server"
_EVERY_ADDRESS = ("0.0.0.0", "::")
_NOT_THE_HOME_NETWORK = ("docker", "br-", "veth", "virbr", "l4tbr", "tun", "tailscale", "wg")  # by their names


def new_code(folder: Path) -> str:
    """It replaces the one before. It goes through a file, so that another process can make it for the server."""
    code = secrets.token_urlsafe(16)
    write_atomically(folder / _CODE_FILE, f"{_hashed(code)} {time.time()}".encode())
    return code


def spend_code(folder: Path, code: str) -> None:
    with suppress(FileNotFoundError, ValueError):
        hashed, made = (folder / _CODE_FILE).read_text().split()
        if hashed == _hashed(code) and 0 <= time.time() - float(made) < 60 * CODE_MINUTES:
            (folder / _CODE_FILE).write_bytes(b"")  # in place, which a full disk allows
            return
    raise RefusedError(401, "That code has been used, or is too old.", "`edge-fsdil serve --pair` prints another.")


def was_paired(folder: Path) -> bool:
    return (folder / _CODE_FILE).exists() and not (folder / _CODE_FILE).stat().st_size


def _hashed(code: str) -> str:
    return hashlib.sha256(code.encode()).hexdigest()


class Listening(msgspec.Struct, frozen=True):
    """How a server is reached. It notes that in its folder, where `serve --pair` finds it."""

    host: str
    port: int
    is_https: bool

    @classmethod
    def find(cls, folder: Path) -> "Listening":
        with suppress(FileNotFoundError, ConnectionError, TimeoutError, msgspec.MsgspecError):
            found = msgspec.json.decode((folder / _SERVER_FILE).read_bytes(), type=cls)
            socket.create_connection((found.host, found.port), 5).close()
            return found
        raise EdgeFsdilError(
            f"No server that a phone could pair with is running on {folder}.",
            "Start `edge-fsdil serve --phone` there, or name its folder with --site.",
        )

    def note(self, folder: Path, can_pair: bool) -> None:
        with suppress(EdgeFsdilError, OSError):  # a full disk must not stop the start
            (folder / _SERVER_FILE).unlink(missing_ok=True)
            if can_pair:
                write_atomically(folder / _SERVER_FILE, msgspec.json.encode(self))

    def address(self, host: str | None = None) -> str:
        if ingress_peer() and host is None:
            return "Open Web UI, in Home Assistant"
        host = host or self.host
        return f"{'https' if self.is_https else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}/"

    def certificate_lines(self, folder: Path) -> list[str]:
        return fingerprint_lines(folder) if self.is_https else []

    def pairing_lines(self, folder: Path) -> list[str]:
        """The code follows a #, so that the phone sends it to no server as part of the address."""
        code = new_code(folder)
        first, *others = (f"{self.address(host)}#pair={code}" for host in reachable_hosts(self.host))
        segno.make_qr(first).terminal(drawing := io.StringIO(), compact=True, border=2)
        return [
            *drawing.getvalue().splitlines(),
            f"Scan this with a phone on the same network, or open {first}",
            *(f"On this device's other network: {link}" for link in others),
            f"It works once, within {CODE_MINUTES} minutes.",
        ]


def reachable_hosts(host: str) -> list[str]:
    """Where a phone finds the server, the likeliest first."""
    if host not in _EVERY_ADDRESS:
        return [host]
    running = {name for name, interface in psutil.net_if_stats().items() if interface.isup}
    found = [
        (name.startswith(_NOT_THE_HOME_NETWORK), not address.is_private, str(address))
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in running and entry.family == socket.AF_INET
        if not (address := ipaddress.ip_address(entry.address)).is_loopback
    ]
    return [address for *_, address in sorted(found)] or [f"{socket.gethostname()}.local"]
