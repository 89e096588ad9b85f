"""The one exception that users see, and holding back the signals that would turn into another."""

import errno
import signal
import textwrap
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_CURES = {
    (errno.ENOSPC, errno.EDQUOT, errno.EFBIG): "Free some space",
    (errno.EACCES, errno.EPERM): "Run as the user who owns it, or correct its permissions",
    (errno.EROFS,): "Mount its disk for writing",
    (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG): "Check the path",
}


class EdgeFsdilError(Exception):
    """A refusal or failure, with its cause and what to do next."""

    def __init__(self, cause: str, next_step: str) -> None:
        super().__init__(cause, next_step)
        self.cause = cause
        self.next_step = next_step

    def __str__(self) -> str:
        return f"{self.cause} {self.next_step}"


def summarize(error: BaseException) -> str:
    """A foreign exception as one short clause, fit to quote inside a cause."""
    if isinstance(error, EdgeFsdilError):
        return error.cause.rstrip(".")
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return textwrap.shorten(lines[0], 400, placeholder=" …").rstrip(".") if lines else type(error).__name__


def cure_for(error: OSError) -> str:
    """The next step that the system's own reason calls for."""
    cure = next((cure for numbers, cure in _CURES.items() if error.errno in numbers), "Check the disk and its space")
    return f"{cure}, then try again."


@contextmanager
def uninterrupted() -> Iterator[None]:
    """They take effect on leaving. A compiled library, interrupted as it loads, would raise an ImportError."""
    arrived: list[int] = []
    try:
        with ExitStack() as handlers:
            if threading.current_thread() is threading.main_thread():  # no other thread is ever interrupted
                for number in (signal.SIGINT, signal.SIGTERM):
                    if callable(handler := signal.getsignal(number)):
                        handlers.callback(signal.signal, number, handler)
                        signal.signal(number, lambda received, _: arrived.append(received))
            yield
    finally:
        for received in arrived:
            signal.raise_signal(received)


def as_ours(error: Exception) -> EdgeFsdilError:
    """For a failure that nobody would see otherwise, or one that another library raised."""
    if isinstance(error, EdgeFsdilError):
        return error
    return EdgeFsdilError(f"{type(error).__name__}: {summarize(error)}.", "Run `edge-fsdil doctor`.")
