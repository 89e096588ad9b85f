"""A home: its versions, and the pointer that names the active one."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.version import Version
from edge_fsdil.store.files import locked, make_private_folder, write_atomically, writing
from edge_fsdil.store.paths import StrPath, home_path
from edge_fsdil.store.version_file import (
    FORMAT,
    DamagedError,
    Manifest,
    encode_version,
    read_manifest,
    read_version,
    require_known_format,
)

KEPT_VERSIONS = 10  # of the newest, and again of the active version's ancestors

log = logging.getLogger(__name__)


class _Stamp(msgspec.Struct):
    format: int


class Pointer(msgspec.Struct, frozen=True):
    format: int
    version: int
    way_back: tuple[int, ...]  # ancestors, nearest first; known even when a version's own file is not readable


class Home:
    def __init__(self, path: StrPath | None = None) -> None:
        self.path = home_path(path)
        self.pointer_path = self.path / "active.json"
        self._versions_path = self.path / "versions"

    def exists(self) -> bool:
        try:
            return self.pointer_path.exists() or bool(self.numbers())
        except OSError as error:
            raise self._unreadable(error) from error

    def numbers(self) -> list[int]:
        files = self._versions_path.glob("[0-9]*.safetensors")
        return sorted(int(file.stem) for file in files if file.stem.isdecimal())

    def version_path(self, number: int) -> Path:
        return self._versions_path / f"{number:06d}.safetensors"

    def manifest(self, number: int) -> Manifest:
        return read_manifest(self.version_path(number))

    def pointer(self) -> Pointer:
        """Cheap enough to read before every frame."""
        try:
            content = self.pointer_path.read_bytes()
            require_known_format(msgspec.json.decode(content, type=_Stamp).format, self.path)
            return msgspec.json.decode(content, type=Pointer)
        except (FileNotFoundError, msgspec.MsgspecError, UnicodeDecodeError):
            return self._rebuilt_pointer()
        except OSError as error:
            raise self._unreadable(error) from error

    def active(self, pointer: Pointer | None = None) -> Version:
        """The version that the pointer names or, if that is damaged, the nearest good one before it."""
        pointer = pointer or self.pointer()
        for number in (pointer.version, *pointer.way_back):
            try:
                return read_version(self.version_path(number))
            except DamagedError as error:
                log.warning("Version %d is damaged; going on with the last good one. %s", number, error.cause)
        raise DamagedError(
            f"Version {pointer.version} in {self.path} is damaged, and so is every version before it.",
            "Load a backup with `edge-fsdil load FILE`, or start a new home with --home.",
        )

    def require_empty(self) -> None:
        if self.exists():
            raise EdgeFsdilError(
                f"{self.path} already holds a classifier.",
                "Teach it with `edge-fsdil learn`, or start another with --home DIR.",
            )

    def start(self, version: Version) -> Version:
        """Store the first version."""
        with locked(self.path):
            self.require_empty()
            with writing(self.path):
                if {entry.name for entry in self.path.iterdir()} <= {".lock", "config.toml"}:  # not a shared folder
                    self.path.chmod(0o700)
            make_private_folder(self._versions_path)
            self._write(version)
            self._point_at(version)
        return version

    def add(self, draft: Version, activate: bool = True) -> tuple[Version, bool]:
        """Store a draft under the next free number; activate it only if its parent is still active."""
        with locked(self.path):
            pointer = self.pointer()
            activate = activate and (draft.parent is None or self.active(pointer).number == draft.parent)
            if not activate and not self.pointer_path.exists():
                self._point_at(self.active(pointer))  # or the new version would be taken for the active one
            version = _numbered(draft, max([pointer.version, *self.numbers()]) + 1)
            self._write(version)
            if activate:
                self._point_at(version)
            self._prune()
        return version, activate

    def activate(self, choose: Callable[[], int]) -> Version:
        """Point at a stored version, chosen while no other writer can move the pointer."""
        self.pointer()
        with locked(self.path):
            number = choose()
            if number not in self.numbers():
                raise EdgeFsdilError(
                    f"There is no version {number} in {self.path}.", "`edge-fsdil history` lists the ones kept."
                )
            version = read_version(self.version_path(number))
            self._point_at(version)
        return version

    def _write(self, version: Version) -> None:
        write_atomically(self.version_path(version.number), encode_version(version))

    def _point_at(self, version: Version) -> None:
        pointer = Pointer(FORMAT, version.number, self._ancestors(version.parent))
        write_atomically(self.pointer_path, msgspec.json.encode(pointer) + b"\n")

    def _ancestors(self, parent: int | None) -> tuple[int, ...]:
        ancestors: list[int] = []
        while parent is not None and len(ancestors) < KEPT_VERSIONS and self.version_path(parent).exists():
            ancestors.append(parent)
            try:
                parent = self.manifest(parent).parent
            except DamagedError:
                parent = max((number for number in self.numbers() if number < ancestors[-1]), default=None)
        return tuple(ancestors)

    def _rebuilt_pointer(self) -> Pointer:
        """Without a readable pointer, the newest version that drew no objection is active."""
        for number in reversed(self.numbers()):
            try:
                manifest = self.manifest(number)
            except DamagedError:
                continue
            if not manifest.origin.objections:
                return Pointer(FORMAT, number, self._ancestors(manifest.parent))
        if self.numbers():
            return Pointer(FORMAT, self.numbers()[-1], ())
        raise EdgeFsdilError(
            f"There is no classifier in {self.path}.",
            "Start one with `edge-fsdil init --classes a,b`, or name another home with --home.",
        )

    def _prune(self) -> None:
        pointer, numbers = self.pointer(), self.numbers()
        kept = {numbers[0], pointer.version, *pointer.way_back, *numbers[-KEPT_VERSIONS:]}
        with writing(self.path):
            for number in set(numbers) - kept:
                self.version_path(number).unlink()

    def _unreadable(self, error: OSError) -> EdgeFsdilError:
        return EdgeFsdilError(
            f"Cannot read the home {self.path}: {summarize(error)}.",
            "Run as the user who owns it, or name another folder with --home.",
        )


def _numbered(draft: Version, number: int) -> Version:
    """A draft carries a provisional number, which its own statistics cite."""
    statistics = tuple(
        replace(record, version=number) if record.version == draft.number else record for record in draft.statistics
    )
    return replace(draft, number=number, statistics=statistics)
