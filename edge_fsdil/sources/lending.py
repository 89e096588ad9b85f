"""A camera has one owner, so a running process lends its frames through an owner-only socket in the home."""

import hashlib
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
import numpy as np
from filelock import FileLock, Timeout

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.sources.address import CameraAddress
from edge_fsdil.sources.camera import Camera, Frame
from edge_fsdil.sources.video import READ_TIMEOUT_SECONDS

_SOCKET = "camera.sock"
_LONGEST_SOCKET_PATH = 100

log = logging.getLogger(__name__)


class _Greeting(msgspec.Struct):
    address: CameraAddress  # without its password
    fingerprint: str


class _Reply(msgspec.Struct):
    shape: tuple[int, ...] = ()
    number: int = 0
    time: float = 0
    failure: tuple[str, str] | None = None


class Lender:
    """The first process to run on a home lends; later ones only watch."""

    def __init__(self, home: Path, camera: Camera) -> None:
        self._camera = camera
        self._path = home / _SOCKET
        self._lock = FileLock(home / ".camera.lock", mode=0o600, thread_local=False)
        self._listener = socket.socket(socket.AF_UNIX)
        self._borrowers: set[Connection] = set()
        try:
            self._lock.acquire(blocking=False)
            self._path.unlink(missing_ok=True)
            with _socket_address(home) as address:
                self._listener.bind(address)
            self._path.chmod(0o600)
            self._listener.listen()
        except OSError as error:
            reason = "another process on this home lends its own" if isinstance(error, Timeout) else summarize(error)
            log.warning("`learn` cannot borrow this camera: %s.", reason)
            self._lock.release()
        else:
            threading.Thread(target=self._accept, name="lender", daemon=True).start()

    @property
    def in_use(self) -> bool:
        return bool(self._borrowers)

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        if self._lock.is_locked:
            self._path.unlink(missing_ok=True)
            self._lock.release()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection = Connection(self._listener.accept()[0].detach())
                threading.Thread(target=self._lend, args=(connection,), name="borrower", daemon=True).start()

    def _lend(self, connection: Connection) -> None:
        address = self._camera.address
        self._borrowers.add(connection)
        with connection, suppress(OSError, EOFError):
            greeting = _Greeting(CameraAddress(address.kind, str(address)), _fingerprint(address))
            connection.send_bytes(msgspec.json.encode(greeting))
            while connection.recv_bytes(maxlength=16):
                try:
                    frame = self._camera.fresh_frame()
                except EdgeFsdilError as error:
                    connection.send_bytes(msgspec.json.encode(_Reply(failure=(error.cause, error.next_step))))
                    continue
                connection.send_bytes(msgspec.json.encode(_Reply(frame.pixels.shape, frame.number, frame.time)))
                connection.send_bytes(frame.pixels.tobytes())
        self._borrowers.discard(connection)


class BorrowedCamera:
    """While one is open, the lender also rests between frames, which leaves time for learning."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        greeting = msgspec.json.decode(self._receive(), type=_Greeting)
        self.address = greeting.address
        self._fingerprint = greeting.fingerprint

    @classmethod
    def find(cls, home: Path) -> "BorrowedCamera | None":
        """The camera of the process that runs on this home, if one does."""
        try:
            with socket.socket(socket.AF_UNIX) as client, _socket_address(home) as address:
                client.connect(address)
                return cls(Connection(client.detach()))
        except (OSError, EOFError):
            return None

    def is_at(self, address: CameraAddress) -> bool:
        return _fingerprint(address) == self._fingerprint

    def fresh_frame(self) -> Frame:
        try:
            self._connection.send_bytes(b"frame")
            reply = msgspec.json.decode(self._receive(), type=_Reply)
            if reply.failure:
                raise EdgeFsdilError(*reply.failure)
            return Frame(np.frombuffer(self._receive(), np.uint8).reshape(reply.shape), reply.number, reply.time)
        except (OSError, EOFError) as error:
            raise EdgeFsdilError(
                f"The process that was lending the camera {self.address} has stopped.", "Run `learn` again."
            ) from error

    def close(self) -> None:
        self._connection.close()

    def _receive(self) -> bytes:
        if not self._connection.poll(2 * READ_TIMEOUT_SECONDS):
            raise TimeoutError
        return self._connection.recv_bytes()


def _fingerprint(address: CameraAddress) -> str:
    return hashlib.sha256(os.fsencode(address.target)).hexdigest()


@contextmanager
def _socket_address(home: Path) -> Iterator[str]:
    """A socket's address is limited to about 100 bytes, so a deep home is reached through a descriptor."""
    if len(os.fsencode(home / _SOCKET)) <= _LONGEST_SOCKET_PATH:
        yield str(home / _SOCKET)
        return
    descriptor = os.open(home, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/{_SOCKET}"
    finally:
        os.close(descriptor)
