"""A camera has one owner, so a running process lends its frames through an owner-only socket."""

import hashlib
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingUnixStreamServer
from typing import Any, TypeVar

import msgspec
import numpy as np
from filelock import FileLock, Timeout

from edge_fsdil.cameras.address import CameraAddress
from edge_fsdil.cameras.camera import Camera
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.pictures.frame import Frame, Shift
from edge_fsdil.pictures.pixels import ArrayPixels

_Answer = TypeVar("_Answer")

_SOCKET = "camera.sock"
_GREETING_SECONDS = 10.0
_OPENING_SECONDS = 150.0  # a camera that the lender has just opened may be waiting for a keyframe

log = logging.getLogger(__name__)


class _Offer(msgspec.Struct):
    address: CameraAddress  # without its password
    fingerprint: str
    timeout: float


class _LentFrame(msgspec.Struct):
    pixels: bytes = b""
    shape: tuple[int, ...] = ()
    number: int = 0
    time: float = 0
    shift: Shift = msgspec.field(default_factory=Shift)
    doubt: str | None = None
    failure: tuple[str, str] | None = None


class Lender(ThreadingUnixStreamServer):
    """The first process to run on a site lends; later ones only watch.

    A connection carries one camera's name and brings its frame. With no name, it brings every camera's offer.
    """

    daemon_threads = True

    def __init__(self, folder: Path, cameras: Callable[[], Mapping[str, Camera]]) -> None:
        super().__init__(_SOCKET, BaseRequestHandler, bind_and_activate=False)
        self._cameras, self._path = cameras, folder / _SOCKET
        self._lock = FileLock(folder / ".camera.lock", mode=0o600, thread_local=False)
        try:
            self._lock.acquire(blocking=False)
            self._path.unlink(missing_ok=True)
            with _socket_address(folder) as address:
                self.socket.bind(address)
            self._path.chmod(0o600)
            self.socket.listen()
        except OSError as error:
            reason = "another process in this folder lends its own" if isinstance(error, Timeout) else summarize(error)
            log.warning("`learn` cannot borrow cameras from this process: %s.", reason)
            self._lock.release()
        else:
            threading.Thread(target=self.serve_forever, name="lender", daemon=True).start()

    def close(self) -> None:
        if self._lock.is_locked:
            self._path.unlink(missing_ok=True)
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)  # wakes the thread that accepts
            self.shutdown()
            self._lock.release()
        self.server_close()

    def finish_request(self, request: Any, client_address: Any) -> None:
        with suppress(OSError), request.makefile("rb") as file:
            name = file.read(4096).decode(errors="replace")
            answer = self._lend(name) if name else {name: _offer(own) for name, own in self._cameras().items()}
            request.sendall(msgspec.msgpack.encode(answer))

    def _lend(self, name: str) -> _LentFrame:
        if (camera := self._cameras().get(name)) is None:
            return _LentFrame(failure=(f"The camera {name!r} is no longer watched.", "Run `learn` again."))
        try:
            frame = camera.fresh_frame()
        except EdgeFsdilError as error:
            return _LentFrame(failure=(error.cause, error.next_step))
        pixels = frame.pixels.array()
        return _LentFrame(pixels.tobytes(), pixels.shape, frame.number, frame.time, frame.shift, frame.doubt)


class BorrowedCamera:
    """Nothing is held between two frames."""

    def __init__(self, folder: Path, name: str, offer: _Offer) -> None:
        self._folder, self._name, self._offer, self.address = folder, name, offer, offer.address

    @classmethod
    def find(cls, folder: Path, name: str | None = None) -> "BorrowedCamera | None":
        """That camera, or else the first, of the process that runs on this site. None if there is none."""
        offers = _ask(folder, "", dict[str, _Offer], _GREETING_SECONDS) or {}
        name = next(iter(offers), "") if name is None else name
        return cls(folder, name, offers[name]) if name in offers else None

    def is_at(self, address: CameraAddress) -> bool:
        return _fingerprint(address) == self._offer.fingerprint

    def fresh_frame(self) -> Frame:
        lent = _ask(self._folder, self._name, _LentFrame, self._offer.timeout + _OPENING_SECONDS)
        if lent is None:
            cause = f"The process that was lending the camera {self.address} has stopped."
            raise EdgeFsdilError(cause, "Run `learn` again.")
        if lent.failure:
            raise EdgeFsdilError(*lent.failure)
        pixels = ArrayPixels(np.frombuffer(lent.pixels, np.uint8).reshape(lent.shape))
        return Frame(pixels, lent.number, lent.time, shift=lent.shift, doubt=lent.doubt)


FrameSource = Camera | BorrowedCamera


def _ask(folder: Path, name: str, kind: type[_Answer], seconds: float) -> _Answer | None:
    """None if nobody lends, or if the answer breaks off."""
    with suppress(OSError, msgspec.DecodeError), socket.socket(socket.AF_UNIX) as client, client.makefile("rb") as file:
        with _socket_address(folder) as address:
            client.connect(address)
        client.settimeout(seconds)
        client.sendall(name.encode())
        client.shutdown(socket.SHUT_WR)
        return msgspec.msgpack.decode(file.read(), type=kind)
    return None


def _offer(camera: Camera) -> _Offer:
    address = camera.address
    return _Offer(CameraAddress(address.kind, str(address)), _fingerprint(address), camera.settings.timeout)


def _fingerprint(address: CameraAddress) -> str:
    return hashlib.sha256(os.fsencode(address.target)).hexdigest()


@contextmanager
def _socket_address(folder: Path) -> Iterator[str]:
    """A socket's address is limited to about 100 bytes, so a deep folder is reached through a descriptor."""
    if len(os.fsencode(folder / _SOCKET)) <= 100:
        yield str(folder / _SOCKET)
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/{_SOCKET}"
    finally:
        os.close(descriptor)
