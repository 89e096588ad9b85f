"""The pictures and videos in a folder or a zip archive, and their classes in the layouts that people and tools use."""

import io
import logging
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, NamedTuple

from PIL import Image

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.limits import MAX_FOLDER_DEPTH
from edge_fsdil.core.names import clean_name, name_key, name_order, quoted
from edge_fsdil.pictures.crops import CutOut, Enclosed, File, Member, Picture, decode, picture_format, to_pixels
from edge_fsdil.pictures.pixels import ImagePixels, Pixels
from edge_fsdil.pictures.region import Area
from edge_fsdil.pictures.video import is_video, named_type, varied_stills

FRAMES_PER_VIDEO = 16

_PICTURE_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .heic .heif .avif .ppm .pgm".split()
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_NOTES = ("text/plain", "text/csv", "text/xml", "application/xml", "application/json")  # one beside each picture
_SPLITS = {
    "train": "train|training",
    "valid": "val|valid|validate|validation|dev",
    "test": "test|testing|eval|evaluation",
}
_SPLIT_NAME = r"(?:.*[\W_])?(?:{})[\W_]*(?:set|data|dataset|images|split|[0-9]+)?"  # seg_train, Test Set, val2017
_TEACHABLE_MACHINE_MARK = "-!-"  # between the class and the number
_NEEDS_PASSWORD, _HAS_UTF8_NAME = 0x1, 0x800  # flags of an archive's entry
_MOST_PICTURE_BYTES = 1 << 29

Names = tuple[str, ...]  # of the folders above a file

log = logging.getLogger(__name__)


class Examples(NamedTuple):
    """Pictures by class. A class may have none, but not all that are to be learned."""

    learn: dict[str, list[Picture]]
    check: dict[str, list[Picture]]  # the validation split, or else the test split; empty without either
    untaught: dict[str, list[Picture]]  # that split's classes which the training split lacks

    @property
    def held_out(self) -> dict[str, list[Picture]]:
        """For pictures that are given only to check with."""
        return self.check or self.learn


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

    @property
    def split(self) -> str | None:
        """The one that its name stands for."""
        name = name_key(self.name)
        return next((split for split, words in _SPLITS.items() if re.fullmatch(_SPLIT_NAME.format(words), name)), None)

    def splits(self) -> dict[str, "Folder"]:
        return {folder.split: folder for folder in self.filled_folders() if folder.split}

    def is_teachable_machine(self) -> bool:
        return bool(self.pictures) and all(_TEACHABLE_MACHINE_MARK in file.name for file in self.pictures)

    def is_frigate(self) -> bool:
        """Its `train` holds unlabelled attempts."""
        dataset = self.folders.get("dataset")
        return dataset is not None and len(dataset.folders) > 1 and set(self.folders) <= {"dataset", "train"}

    def stills(self, region: Area | None, per_video: int) -> Iterator[File | Enclosed]:
        """Its pictures at any depth, and frames of its videos but for the clips that an iPhone adds to photographs."""
        for folder in self.walk():
            yield from folder.pictures
            stems = {PurePath(file.name).stem for file in folder.pictures} if folder.videos else set()
            for video in folder.videos:
                if video.suffix.lower() != ".mov" or PurePath(video.name).stem not in stems:
                    yield from varied_stills(video, per_video, region)


def read_examples(
    path: Path, region: Area | None = None, per_video: int = FRAMES_PER_VIDEO, are_mirrored: bool = False
) -> Examples:
    """From a folder or a zip archive. A video gives the frames that differ the most within the region."""
    root = _unwrapped(_read_tree(path), is_archive=path.is_file())
    to_learn, to_check = _by_splits(root, path) or _by_inner_splits(root) or (_without_splits(root), [])
    are_cut_out = root.is_frigate() or path.resolve().parts[-3::2] == ("clips", "dataset")  # its clips/MODEL/dataset
    if root.is_teachable_machine() and not are_mirrored:  # uploads are not, and nothing in the file tells which
        log.warning(
            "Teachable Machine mirrors its webcam's samples unless Flip was off, and a camera's frames are not "
            "mirrored. If these came from its webcam, teach them with `learn --afresh --mirrored`."
        )
    names: dict[str, str] = {}

    def by_class(folders: Iterable[Folder]) -> dict[str, list[Picture]]:
        pictures: dict[str, list[Picture]] = {}
        for folder in folders:
            name = names.setdefault(name_key(folder.name), clean_name(folder.name, "class"))
            own = pictures.setdefault(name, [])
            for each in folder.stills(region, per_video):
                each = Enclosed(str(each), partial(_mirrored, each)) if are_mirrored else each
                own.append(CutOut(str(each), partial(to_pixels, each)) if are_cut_out else each)
        return pictures

    learn = by_class(to_learn)
    if not any(learn.values()):
        raise _no_class_folders(path)
    check = by_class(to_check)
    untaught = {name: check.pop(name) for name in list(check) if name not in learn}
    return Examples(learn, check, untaught)


def read_class(path: Path, name: str, others: Iterable[str], region: Area | None = None) -> list[Picture]:
    """One class's pictures: those in the folder of its name, or else all, unless `others` have folders there."""
    root = _read_tree(path)
    inside = {name_key(folder.name): folder for folder in root.folders.values()}
    own = inside.get(name_key(name)) or (None if inside.keys() & set(map(name_key, others)) else root)
    if own is None or own.is_empty():
        raise EdgeFsdilError(
            f"There are no pictures in {path if own is root else path / name}.", "Put pictures or videos there."
        )
    return list(own.stills(region, FRAMES_PER_VIDEO))


def class_folders(folder: Path) -> dict[str, list[Path]]:
    """The picture files of each class, where nothing but one folder per class is expected."""
    names: dict[str, str] = {}
    pictures: dict[str, list[Path]] = {}
    for entry in subfolders(folder):
        name = names.setdefault(name_key(entry.name), clean_name(entry.name, "class"))
        pictures.setdefault(name, []).extend(picture_files(entry))
    if not any(pictures.values()):
        raise _no_class_folders(folder)
    return pictures


def picture_files(folder: Path) -> Iterator[Path]:
    """Every picture at any depth, in name order."""
    return (file for _, file in _below(folder) if file and _kind(file) == "picture")


def require_pictures(folder: Path) -> list[Path]:
    files = list(picture_files(folder))
    if not files:
        raise EdgeFsdilError(f"There are no pictures in {folder}.", "Put JPEG, PNG or other image files there.")
    return files


def listed_files(paths: list[Path]) -> list[Path]:
    for path in paths:
        if not path.exists():
            raise EdgeFsdilError(f"There is no file or folder {path}.", "Check the path; for a camera, use --camera.")
    return [file for path in paths for file in (require_pictures(path) if path.is_dir() else [path])]


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if entry.is_dir()]


def _no_class_folders(path: Path) -> EdgeFsdilError:
    return EdgeFsdilError(
        f"There are no class folders with pictures in {path}.",
        f"Keep one folder per class, such as {path / 'open' / '1.jpg'}.",
    )


def _mirrored(picture: Picture) -> Pixels:
    return ImagePixels(to_pixels(picture).image().transpose(Image.Transpose.FLIP_LEFT_RIGHT))


def _unwrapped(folder: Folder, is_archive: bool) -> Folder:
    """Zipping or unzipping adds a folder around everything. On disk, a lone folder may also be one class."""
    inner = folder
    while len(filled := inner.filled_folders()) == 1 and not inner.is_teachable_machine():
        inner = filled[0]
        has_splits = any(each.split == "train" and each.filled_folders() for each in inner.folders.values())
        is_zipped_whole = is_archive and len(inner.filled_folders()) > 1 and not inner.pictures
        if has_splits or is_zipped_whole or inner.is_teachable_machine():
            return inner
    return folder


def _by_splits(root: Folder, path: Path) -> tuple[list[Folder], list[Folder]] | None:
    """train/open, valid/open and so on. A class can be named train too, where no other split is beside it."""
    filled, splits = root.filled_folders(), root.splits()
    if not splits or root.is_frigate():
        return None
    classes = {split: _classes_of_split(folder) for split, folder in splits.items()}
    keys = {split: {name_key(folder.name) for folder in own if not folder.is_empty()} for split, own in classes.items()}
    labelled = [split for split in _SPLITS if keys.get(split, set()) - {"images"}]
    if len(splits) == 1 and not (len(filled) == 1 and len(keys.get("train", ())) > 1):
        return None
    if "train" not in labelled:
        raise EdgeFsdilError(
            f"{path} holds the splits {quoted(folder.name for folder in filled if folder.split)}, "
            "but no training split with a folder for each class.",
            "Export it for classification, with pictures such as train/open/1.jpg, or give one split's folder.",
        )
    if others := [folder.name for folder in filled if folder not in splits.values()]:
        log.warning("Left out, as neither a training nor a validation split: %s.", quoted(others))
    to_check = classes[labelled[1]] if len(labelled) > 1 else []
    return classes["train"], [folder for folder in to_check if not folder.is_empty()]


def _classes_of_split(split: Folder) -> list[Folder]:
    filled = split.filled_folders()
    is_doubled = len(filled) == 1 and (filled[0].name == split.name or len(filled[0].filled_folders()) > 1)
    return list((filled[0] if is_doubled else split).folders.values())


def _by_inner_splits(root: Folder) -> tuple[list[Folder], list[Folder]] | None:
    """open/train, open/valid and so on."""
    to_learn, to_check = [], []
    for folder in root.filled_folders():
        splits = folder.splits()
        if "train" not in splits or len(splits) < len(folder.filled_folders()) or folder.pictures:
            return None
        to_learn.append(replace(splits["train"], name=folder.name))
        if held_out := splits.get("valid") or splits.get("test"):
            to_check.append(replace(held_out, name=folder.name))
    return (to_learn, to_check) if to_learn else None


def _without_splits(root: Folder) -> list[Folder]:
    if root.is_teachable_machine():
        return [Folder(file.name.rpartition(_TEACHABLE_MACHINE_MARK)[0], [file]) for file in root.pictures]
    if nested := [folder.name for folder in root.filled_folders() if len(folder.splits()) > 1]:
        raise EdgeFsdilError(f"There are splits inside {quoted(nested)}.", "Give the folder that holds the splits.")
    return list((root.folders["dataset"] if root.is_frigate() else root).folders.values())


def _read_tree(path: Path) -> Folder:
    """A folder or a zip archive, in name order."""
    root = Folder(path.name)
    for names, file in _archived(path) if path.is_file() else _below(path):
        folder = root
        for name in names:
            folder = folder.folders.setdefault(name, Folder(name))
        if file and (kind := _kind(file)):
            (folder.pictures if kind == "picture" else folder.videos).append(file)
    return root


def _kind(file: File) -> str | None:
    """A file named as a picture counts as one, so that a broken one is reported. Others go by their content."""
    if file.suffix.lower() in _PICTURE_SUFFIXES:
        return "picture"
    if named_type(file) in _NOTES or (isinstance(file, Path) and not file.is_file()):
        return None
    if is_video(file):
        return "video"
    return "picture" if picture_format(file) else None


def _below(folder: Path, names: Names = (), above: tuple[Path, ...] = ()) -> Iterator[tuple[Names, Path | None]]:
    """Each file with the names of its folders, and each folder with no file."""
    real = folder.resolve()
    if real in above:  # a link back up the tree
        return
    _require_shallow(names)
    yield names, None
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _below(Path(entry), (*names, entry.name), (*above, real))
        else:
            yield names, Path(entry)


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


def _require_shallow(names: Names) -> None:
    if len(names) > MAX_FOLDER_DEPTH:
        raise EdgeFsdilError(
            f"The folders in {names[0]!r} are nested more than {MAX_FOLDER_DEPTH} deep.",
            "Move the pictures nearer to the top, or that folder away.",
        )


def _archived(path: Path) -> Iterator[tuple[Names, File | None]]:
    """As `_below`."""
    try:
        archive = zipfile.ZipFile(path)  # it stays open for as long as a member lives
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise EdgeFsdilError(
            f"{path} is neither a folder nor a whole zip archive: {summarize(error)}.",
            "Give the folder that holds the class folders. Unpack any other kind of archive first.",
        ) from error
    entries = [(_path_of(entry, path), entry) for entry in archive.infolist()]
    for inner, entry in sorted(entries, key=lambda pair: list(map(name_order, pair[0].parts))):
        if all(map(_is_visible, inner.parts)):
            _require_shallow(inner.parent.parts)
            is_folder = entry.filename.endswith(("/", "\\"))
            yield (inner.parts, None) if is_folder else (inner.parent.parts, _member(archive, entry, inner))


def _path_of(entry: zipfile.ZipInfo, archive: Path) -> PurePosixPath:
    name = entry.filename.replace("\\", "/").lstrip("/")
    if not entry.flag_bits & _HAS_UTF8_NAME:  # macOS writes UTF-8 without saying so
        try:
            name = name.encode("cp437").decode()
        except UnicodeDecodeError:
            if not name.rpartition("/")[0].isascii():  # only folders name classes
                raise EdgeFsdilError(
                    f"The folders in {archive} are named in a Windows code page, and it does not say in which.",
                    "Unpack it on the computer that made it, or with `unzip -O` and the code page, such as GBK. "
                    "Then give its folder.",
                ) from None
        except UnicodeEncodeError:  # Python has found its Unicode name in an extra field
            pass
    return PurePosixPath(name)


def _member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, path: PurePosixPath) -> Member:
    where = f"{path} in {archive.filename}"

    def unreadable(reason: str) -> EdgeFsdilError:
        return EdgeFsdilError(f"Cannot read {where}: {reason}.", "Unpack the archive, and give its folder instead.")

    def open_entry(mode: str) -> IO[bytes]:
        try:
            return archive.open(entry)
        except (zipfile.BadZipFile, RuntimeError, OSError) as error:
            is_locked = entry.flag_bits & _NEEDS_PASSWORD
            raise unreadable("it needs a password" if is_locked else summarize(error)) from error

    def read() -> Pixels:
        if entry.file_size > _MOST_PICTURE_BYTES:
            raise unreadable(f"it unpacks to more than {_MOST_PICTURE_BYTES >> 20} MB")
        with open_entry("rb") as file:
            try:
                data = file.read()  # to the end, where its checksum is checked
            except Exception as error:  # each kind of compression raises its own
                raise unreadable(summarize(error)) from error
        return ImagePixels(decode(io.BytesIO(data), where))

    return Member(where, read, path.name, path.suffix, open_entry)
