"""Pictures in folders, as people keep them."""

import os
from collections.abc import Iterator
from pathlib import Path

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.names import clean_name, name_key

PICTURE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .heic .heif .avif .ppm .pgm".split()
)
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def picture_files(folder: Path) -> Iterator[Path]:
    """Every picture at any depth, in name order."""
    yield from _pictures_below(folder, frozenset())


def require_pictures(folder: Path) -> list[Path]:
    files = list(picture_files(folder))
    if not files:
        raise EdgeFsdilError(f"There are no pictures in {folder}.", "Put JPEG, PNG or other image files there.")
    return files


def class_folders(folder: Path) -> dict[str, list[Path]]:
    """The pictures of each class, from one folder per class. A class's folder may be empty, but not all of them."""
    folders = subfolders(folder)
    frigate = folder / "dataset"
    if (
        frigate in folders
        and len(subfolders(frigate)) > 1
        and {entry.name for entry in folders} <= {"dataset", "train"}
    ):
        folders = subfolders(frigate)  # Frigate's `train` holds unlabelled attempts
    names: dict[str, str] = {}
    pictures: dict[str, list[Path]] = {}
    for entry in folders:
        name = names.setdefault(name_key(entry.name), clean_name(entry.name, "class"))
        pictures.setdefault(name, []).extend(picture_files(entry))
    if not any(pictures.values()):
        raise EdgeFsdilError(
            f"There are no class folders with pictures in {folder}.",
            f"Keep one folder per class, such as {folder / 'open' / '1.jpg'}.",
        )
    return pictures


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if entry.is_dir()]


def read_class_list(path: Path) -> list[str]:
    """One name per line."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise EdgeFsdilError(
            f"Cannot read the class list {path}: {summarize(error)}.", "Save it as UTF-8 text, one name per line."
        ) from error
    return [line.strip() for line in lines if line.strip()]


def _pictures_below(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # a link back up the tree
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _pictures_below(Path(entry), above | {real})
        elif Path(entry).suffix.lower() in PICTURE_SUFFIXES:
            yield Path(entry)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if entry.name[0] != "." and entry.name not in _SYSTEM_FOLDERS]
    except OSError as error:
        raise EdgeFsdilError(
            f"Cannot read the folder {folder}: {summarize(error)}.", "Check its path and its permissions."
        ) from error
    return sorted(visible, key=lambda entry: (name_key(entry.name), entry.name))
