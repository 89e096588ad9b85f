"""A home: its versions, and the pointer that names the active one."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TypeVar

import msgspec

from edge_fsdil.core.errors import EdgeFsdilError, cure_for, summarize
from edge_fsdil.core.files import locked, make_private_folder, stamp_of, write_atomically, writing
from edge_fsdil.core.paths import CONFIG_FILE, LANDMARKS_FOLDER, StrPath, home_path
from edge_fsdil.versions import file as version_file
from edge_fsdil.versions.file import CHOOSE_ANOTHER, FORMAT, PART_SUFFIX, DamagedError, Summary, UnreadableError
from edge_fsdil.versions.version import Origin, Version

KEPT_VERSIONS = 10
CORRECTION, DROPPING, RENAMING = "correct", "drop correction", "rename class"  # actions in a version's origin
POINTER_FILE, STEP_DOWN_FILE, VERSIONS_FOLDER = "active.json", "fp32-only.txt", "versions"
_PIN = ".pinned"
_READ_PAUSES = (0.0, 0.02, 0.1)  # seconds before each try

Content = TypeVar("Content", Version, Summary)

log = logging.getLogger(__name__)


class _Stamp(msgspec.Struct):
    format: int


class Pointer(msgspec.Struct, frozen=True):
    format: int
    version: int
    way_back: tuple[int, ...]  # ancestors, nearest first; known even across versions that are pruned or damaged


class Home:
    def __init__(self, path: StrPath | None = None) -> None:
        self.path = home_path(path)
        self.pointer_path = self.path / POINTER_FILE
        self._copy_path = self.path / f"{POINTER_FILE}.copy"  # nothing else knows of a rollback
        self.step_down_path = self.path / STEP_DOWN_FILE  # while it exists, the home runs in FP32
        self._versions_path = self.path / VERSIONS_FOLDER

    def exists(self) -> bool:
        try:
            return self.pointer_path.exists() or bool(self.numbers())
        except OSError as error:
            raise self._unreadable(error) from error

    def require_empty(self) -> None:
        if self.exists():
            raise EdgeFsdilError(
                f"{self.path} already holds a classifier.",
                "Teach it with `edge-fsdil learn`, or start another with --home DIR.",
            )

    def numbers(self) -> list[int]:
        files = (file for file in self._versions_path.glob("[0-9]*.safetensors") if file.stem.isdecimal())
        return sorted(int(file.stem) for file in files if file == self.version_path(int(file.stem)))

    def version_path(self, number: int) -> Path:
        return self._versions_path / f"{number:06d}.safetensors"

    def read(self, number: int) -> Version:
        """Raises `DamagedError` or `UnreadableError`."""
        return self._read(number, version_file.read_version)

    def pointer(self) -> Pointer:
        """Cheap enough to read before every frame."""
        if pointer := self._pointer_in(self.pointer_path):
            return pointer
        pointer = (copy := self._pointer_in(self._copy_path)) or self._rebuilt_pointer()
        if copy or pointer.way_back:  # a first version is written before its pointer
            which = "as its copy says" if copy else "the newest that drew no objection, even if you had rolled it back"
            _warn_once(f"{self.pointer_path} is missing or damaged. Version {pointer.version} runs, {which}.")
        return pointer

    def active(self) -> Version:
        """The version that the pointer names or, if that cannot be had, the best stand-in."""
        pointer, failures = self.pointer(), list[EdgeFsdilError]()
        # A damaged version gives way to its ancestors. A pointer to nothing says little about those.
        ancestors = pointer.way_back if self.version_path(pointer.version).exists() else ()
        for number in chain([pointer.version], ancestors, self._without_objections()):
            try:
                version = self.read(number)
            except (DamagedError, UnreadableError) as error:
                failures.append(error)
                continue
            if failures:
                state = "is damaged" if isinstance(failures[0], DamagedError) else "cannot be read just now"
                log.warning(
                    "Version %d %s; going on with version %d. %s", pointer.version, state, number, failures[0].cause
                )
            return version
        if unreadable := [error for error in failures if isinstance(error, UnreadableError)]:
            raise unreadable[0]
        raise DamagedError(
            f"Version {pointer.version} in {self.path} is damaged, and so is every version before it.",
            "Load a backup with `edge-fsdil load FILE`, or start a new home with --home.",
        )

    def ancestors(self, version: Version) -> tuple[int, ...]:
        """Those that are kept, nearest first."""
        pointer = self.pointer()
        return self._line_from(version.parent, (pointer.version, *pointer.way_back))

    def previous(self) -> int:
        """The nearest good ancestor of the version that runs."""
        running = self.active()
        for number in self.ancestors(running):
            with suppress(DamagedError):
                return self.read(number).number
        raise EdgeFsdilError(
            f"Version {running.number} has no earlier version to go back to.",
            "Name one from `edge-fsdil history`: `edge-fsdil rollback VERSION`.",
        )

    def start(self, version: Version) -> Version:
        """Store the first version."""
        with locked(self.path):
            self.require_empty()
            with writing(self.path):
                ours = {".lock", CONFIG_FILE, STEP_DOWN_FILE, LANDMARKS_FOLDER}
                if ours.issuperset(entry.name for entry in self.path.iterdir()):
                    self.path.chmod(0o700)
            make_private_folder(self._versions_path)
            self._write(version)
            self._write_pointer(Pointer(FORMAT, version.number, ()))
        return version

    def update(self, change: Callable[[Version], Version]) -> Version:
        """Activate the draft that `change` makes of the active version, while no other writer can come between."""
        with self.changing():
            return self.point_at(self.store(change(self.active())))

    def activate(self, choose: Callable[[], int]) -> Version:
        """Point at a stored version, chosen while no other writer can move the pointer."""
        with self.changing():
            return self.point_at(self.read(self._kept(choose())))

    def pin(self, number: int, is_pinned: bool) -> None:
        """A pinned version is never pruned."""
        with self.changing(), writing(self.path):
            path = self.version_path(self._kept(number)).with_suffix(_PIN)
            if is_pinned:
                write_atomically(path, b"")
            else:
                path.unlink(missing_ok=True)

    def is_pinned(self, number: int) -> bool:
        return self.version_path(number).with_suffix(_PIN).exists()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Be the only writer, for `store` and `point_at`. A change that fails leaves no version behind."""
        self.pointer()  # a home in a newer format is refused before anything is written to it
        with locked(self.path):
            before = set(self.numbers())
            if not self._pointer_in(self.pointer_path):  # or a new version would be taken for the active one
                self._write_pointer(self.pointer())
            self._migrate()
            try:
                yield
            except BaseException:
                with suppress(OSError, EdgeFsdilError):
                    pointer = self.pointer()
                    self._remove(set(self.numbers()) - before - {pointer.version, *pointer.way_back})
                raise
            if set(self.numbers()) - before:
                self._prune()

    def store(self, draft: Version) -> Version:
        """Each new correction takes a free number, and the version the last or next. Only inside `changing`."""
        points = draft.corrections
        used = max([self.pointer().version, *self.numbers(), *(point.number or 0 for point in points)])
        new = {point: used + count for count, point in enumerate((each for each in points if each.number is None), 1)}
        points = tuple(replace(point, number=new[point]) if point in new else point for point in points)
        version = replace(draft, number=used + max(len(new), 1), corrections=points)
        self._write(version)
        return version

    def point_at(self, version: Version) -> Version:
        """Only inside `changing`."""
        self._write_pointer(Pointer(FORMAT, version.number, self.ancestors(version)))
        return version

    def _kept(self, number: int) -> int:
        if number not in self.numbers():
            raise EdgeFsdilError(
                f"There is no version {number} in {self.path}.", "`edge-fsdil history` lists the ones kept."
            )
        return number

    def _read(self, number: int, reader: Callable[[Path], Content]) -> Content:
        path = self.version_path(number)
        for pause in _READ_PAUSES:
            time.sleep(pause)
            try:
                content = reader(path)
                break
            except UnreadableError as error:
                refusal = error
            except EdgeFsdilError as error:  # a newer release raises the pointer's format too, so that is a flipped bit
                raise DamagedError(error.cause if path.exists() else f"{path} is missing.", CHOOSE_ANOTHER) from error
        else:
            raise refusal
        if content.number != number or (content.parent is not None and content.parent >= number):
            raise DamagedError(
                f"{path} holds version {content.number} of some home, not version {number} of this one.",
                "Move it out of this folder, and bring it in with `edge-fsdil load FILE`.",
            )
        return content

    def _manifest(self, number: int) -> Summary | None:
        try:
            return self._read(number, version_file.read_summary)
        except (DamagedError, UnreadableError):
            return None

    def _without_objections(self) -> Iterator[int]:
        """Newest first."""
        for number in reversed(self.numbers()):
            if (manifest := self._manifest(number)) and not manifest.origin.objections:
                yield number

    def _line_from(self, number: int | None, known_line: Sequence[int]) -> tuple[int, ...]:
        """A version and its ancestors, by their files until the known line is met."""
        kept, line = self.numbers(), []
        while number is not None and number not in known_line:
            line.append(number)
            if manifest := self._manifest(number):
                number = manifest.parent
            else:
                number = max((older for older in known_line or kept if older < line[-1]), default=None)
        if number is not None:
            line += known_line[known_line.index(number) :]
        return tuple(number for number in line if number in kept)

    def _pointer_in(self, path: Path) -> Pointer | None:
        try:
            content = path.read_bytes()
            version_file.require_known_format(msgspec.json.decode(content, type=_Stamp).format, self.path)
            return msgspec.json.decode(content, type=Pointer)
        except (FileNotFoundError, msgspec.MsgspecError, UnicodeDecodeError):
            return None
        except OSError as error:
            raise self._unreadable(error) from error

    def _rebuilt_pointer(self) -> Pointer:
        """Without a readable pointer, the newest version that drew no objection is active."""
        if not (numbers := self.numbers()):
            raise EdgeFsdilError(
                f"There is no classifier in {self.path}.",
                "Start one with `edge-fsdil init --classes a,b`, or name another home with --home.",
            )
        with suppress(DamagedError):
            version_file.read_summary(self.version_path(numbers[-1]))  # refuses a newer release's home
        number = next(self._without_objections(), numbers[-1])
        return Pointer(FORMAT, number, self._line_from(number, ())[1:])

    def _prune(self) -> None:
        """Lessons are counted apart from small changes, so that no run of those pushes them out."""
        pointer, numbers = self.pointer(), self.numbers()
        all_lessons = {each.number: each for each in map(self._manifest, numbers) if each and _is_lesson(each.origin)}
        kept = {numbers[0], pointer.version, *filter(self.is_pinned, numbers)}
        for line in (numbers[::-1], pointer.way_back):
            lessons = [all_lessons[number] for number in line if number in all_lessons]
            first = [lesson for lesson in lessons if not lesson.origin.objections][-1:]
            kept |= {*line[:KEPT_VERSIONS], *(lesson.number for lesson in lessons[:KEPT_VERSIONS] + first)}
            kept |= {lesson.parent for lesson in lessons[:1] if lesson.parent is not None}  # so that it can be undone
        with writing(self.path):
            self._remove(set(numbers) - kept)

    def _remove(self, numbers: set[int]) -> None:
        for number in numbers:
            self.version_path(number).unlink()
        manifests = list(map(self._manifest, self.numbers()))
        used = {digest for manifest in manifests if manifest for digest in manifest.parts.values()}
        if all(manifests):  # one that cannot be read just now may need any of them
            for part in self._versions_path.glob(f"*{PART_SUFFIX}"):
                if part.stem not in used:
                    part.unlink()

    def _migrate(self) -> None:
        """Versions of older formats are written again before the first change, since they hold too much of a shot."""
        older = [number for number in self.numbers() if (manifest := self._manifest(number)) and not manifest.parts]
        if older:  # first, so that an older release refuses the home and does not take it for damaged
            self._write_pointer(msgspec.structs.replace(self.pointer(), format=FORMAT))
        known: dict[object, int | None] = {}  # only the version that a correction made has its number
        for number in older:
            with suppress(DamagedError):
                version = self.read(number)
                known |= {point.key: point.number for point in version.corrections if point.number}
                points = tuple(replace(point, number=known.get(point.key)) for point in version.corrections)
                self._write(replace(version, corrections=points))

    def _write(self, version: Version) -> None:
        """Only the parts that are new, or damaged."""
        content, parts = version_file.encode_in_parts(version)
        for name, part in parts.items():
            if (stamp := stamp_of(self._versions_path / name)) is None or stamp[0] != part:
                write_atomically(self._versions_path / name, part)
        write_atomically(self.version_path(version.number), content)

    def _write_pointer(self, pointer: Pointer) -> None:
        """Its copy is the same or absent, and never behind."""
        content = msgspec.json.encode(pointer) + b"\n"
        if self._pointer_in(self._copy_path) != pointer:
            with writing(self.path):
                self._copy_path.unlink(missing_ok=True)
        write_atomically(self.pointer_path, content)
        with suppress(EdgeFsdilError):  # the change has happened
            write_atomically(self._copy_path, content)

    def _unreadable(self, error: OSError) -> EdgeFsdilError:
        return UnreadableError(f"Cannot read the home {self.path}: {summarize(error)}.", cure_for(error))


@cache
def _warn_once(words: str) -> None:
    log.warning("%s", words)


def _is_lesson(origin: Origin) -> bool:
    """Learned from pictures here or loaded from elsewhere, and so not made again in a moment."""
    return origin.action in ("load", "adopt", "merge") or (origin.images > 0 and origin.action != CORRECTION)
