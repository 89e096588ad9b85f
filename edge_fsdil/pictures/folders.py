"""The pictures and videos in a folder or an archive, without what file systems and tools leave among them."""

import mimetypes
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.limits import MAX_FOLDER_DEPTH
from edge_fsdil.core.names import clean_name, name_key, name_order
from edge_fsdil.pictures.crops import Member, members
from edge_fsdil.pictures.decoding import picture_format
from edge_fsdil.pictures.video import is_video

PICTURE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .heic .heif .avif .ppm .pgm".split()
)
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_NOTES = ("text/plain", "text/csv", "text/xml", "application/xml", "application/json")  # one beside each picture

File = Path | Member


@dataclass
class Folder:
    """On disk or in an archive."""

    name: str
    pictures: list[File] = field(default_factory=list)
    videos: list[File] = field(default_factory=list)
    folders: dict[str, "Folder"] = field(default_factory=dict)

    def walk(self) -> Iterator["Folder"]:
        yield self
        for folder in self.folders.values():
            yield from folder.walk()

    def is_empty(self) -> bool:
        return not any(folder.pictures or folder.videos for folder in self.walk())

    def filled_folders(self) -> list["Folder"]:
        return [folder for folder in self.folders.values() if not folder.is_empty()]


def read_tree(path: Path) -> Folder:
    """A folder or a zip archive, in name order."""
    root = Folder(path.name)
    for parts, file in _archived(path) if path.is_file() else _below(path, (), frozenset()):
        folder = root
        for name in parts:
            folder = folder.folders.setdefault(name, Folder(name))
        if file is None:
            continue
        if kind := _kind(file):
            (folder.pictures if kind == "picture" else folder.videos).append(file)
    return root


def picture_files(folder: Path) -> Iterator[Path]:
    """Every picture at any depth, in name order."""
    return (file for _, file in _below(folder, (), frozenset()) if file and _kind(file) == "picture")


def require_pictures(folder: Path) -> list[Path]:
    files = list(picture_files(folder))
    if not files:
        raise EdgeFsdilError(f"There are no pictures in {folder}.", "Put JPEG, PNG or other image files there.")
    return files


def class_folders(folder: Path) -> dict[str, list[Path]]:
    """The picture files of each class, where nothing but one folder per class is expected."""
    names: dict[str, str] = {}
    pictures: dict[str, list[Path]] = {}
    for entry in subfolders(folder):
        name = names.setdefault(name_key(entry.name), clean_name(entry.name, "class"))
        pictures.setdefault(name, []).extend(picture_files(entry))
    if not any(pictures.values()):
        raise no_class_folders(folder)
    return pictures


def no_class_folders(path: Path) -> EdgeFsdilError:
    return EdgeFsdilError(
        f"There are no class folders with pictures in {path}.",
        f"Keep one folder per class, such as {path / 'open' / '1.jpg'}.",
    )


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if entry.is_dir()]


def _kind(file: File) -> str | None:
    """A file named as a picture counts as one, so that a broken one is reported. Others go by their content."""
    if file.suffix.lower() in PICTURE_SUFFIXES:
        return "picture"
    if mimetypes.guess_type(f"file{file.suffix}")[0] in _NOTES or (isinstance(file, Path) and not file.is_file()):
        return None
    return "video" if is_video(file) else "picture" if picture_format(file) else None


def _below(
    folder: Path, parts: tuple[str, ...], above: frozenset[Path]
) -> Iterator[tuple[tuple[str, ...], Path | None]]:
    """Each file with the names of its folders, and each folder with no file."""
    real = folder.resolve()
    if real in above:  # a link back up the tree
        return
    _require_shallow(parts)
    yield parts, None
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _below(Path(entry), (*parts, entry.name), above | {real})
        else:
            yield parts, Path(entry)


def _archived(path: Path) -> Iterator[tuple[tuple[str, ...], File | None]]:
    for member in sorted(members(path), key=lambda member: list(map(name_order, member.path.parts))):
        parts = member.path.parts
        if all(map(_is_visible, parts)):
            _require_shallow(parts[:-1])
            yield (parts, None) if member.entry.filename.endswith(("/", "\\")) else (parts[:-1], member)


def _require_shallow(parts: tuple[str, ...]) -> None:
    if len(parts) > MAX_FOLDER_DEPTH:
        raise EdgeFsdilError(
            f"The folders in {parts[0]!r} are nested more than {MAX_FOLDER_DEPTH} deep.",
            "Move the pictures nearer to the top, or that folder away.",
        )


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if _is_visible(entry.name)]
    except OSError as error:
        raise EdgeFsdilError(
            f"Cannot read the folder {folder}: {summarize(error)}.", "Check its path and its permissions."
        ) from error
    return sorted(visible, key=lambda entry: name_order(entry.name))


def _is_visible(name: str) -> bool:
    return name[0] != "." and name not in _SYSTEM_FOLDERS
