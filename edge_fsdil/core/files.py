"""Owner-only writes that survive a power cut, and locks that die with their process."""

import fcntl
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from edge_fsdil.core.errors import EdgeFsdilError, cure_for, summarize

PARTIAL_PREFIX = ".partial-"
_SECRET = re.compile(rb"password|token|://")  # an address can hold one anywhere


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Turn the system's refusal to write into advice."""
    try:
        yield
    except OSError as error:
        raise EdgeFsdilError(
            f"Cannot write to {place}: {summarize(error)}.", f"{cure_for(error)} What was stored before is intact."
        ) from error


@contextmanager
def replacing(path: Path, last_step: Callable[[Path], object] = lambda partial: None) -> Iterator[Path]:
    """Yield a scratch file; once it is written, it takes the place of `path` whole or not at all."""
    with writing(path), _opened(path.parent) as folder:
        if path.exists() and not path.is_file():
            raise EdgeFsdilError(f"{path} is a folder or a device.", "Name a file.")
        fcntl.flock(folder, fcntl.LOCK_SH)  # tells the scratch file from one that a killed writer left
        descriptor, name = tempfile.mkstemp(prefix=PARTIAL_PREFIX, dir=path.parent)
        os.close(descriptor)
        partial = Path(name)
        try:
            yield partial
            partial.chmod(0o600)
            sync(partial)
            last_step(partial)
            partial.replace(path)
            sync(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_edit(path: Path, content: bytes, stamp: object) -> None:
    """Of a file that people edit too, unless it has changed since `stamp`. Links, owner and a safe mode stay."""

    def last_step(partial: Path) -> None:
        with suppress(FileNotFoundError, PermissionError):
            partial.chmod(_safe_mode((old := path.stat()).st_mode, content))
            os.chown(partial, -1, old.st_gid)
            os.chown(partial, old.st_uid, -1)  # which only root may
        if stamp_of(path) != stamp:
            raise EdgeFsdilError(f"{path} was being changed by someone else, so nothing was written.", "Try again.")

    with replacing(path.resolve(), last_step) as partial:
        partial.write_bytes(content)


def hide_secrets(path: Path) -> None:
    """Of a file that was written by hand, if this user owns it."""
    with suppress(OSError):
        path.chmod(_safe_mode(path.stat().st_mode, path.read_bytes()))


def _safe_mode(mode: int, content: bytes) -> int:
    """A mode that shuts others out was chosen, and may let a group in. One that does not is just the umask's."""
    return mode & (0o700 if mode & 0o007 and _SECRET.search(content) else 0o777)


def stamp_of(path: Path) -> tuple[bytes, int] | None:
    """Differs whenever a small file has been written."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (every frame comes here, and this is the quickest)
            return file.readall(), os.fstat(file.fileno()).st_mtime_ns
    except OSError:
        return None


def sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


def make_private_folder(path: Path) -> None:
    with writing(path):
        if not path.is_dir():
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            sync(path.parent)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of a folder, and clear away what a killed one left."""
    make_private_folder(folder)
    with ExitStack() as held:
        with writing(folder):
            held.enter_context(FileLock(folder / ".lock", mode=0o600))
            _clear_leftovers(folder)
            _clear_leftovers(folder / "versions")
        yield


def _clear_leftovers(folder: Path) -> None:
    """Not while anyone writes there: a saved file or a pairing code needs no lock."""
    with suppress(BlockingIOError, FileNotFoundError), _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for leftover in folder.glob(f"{PARTIAL_PREFIX}*"):
            leftover.unlink()


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
