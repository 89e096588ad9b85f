"""Labelled pictures, in the layouts that people keep and that tools export."""

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import clean_name, name_key, quoted
from edge_fsdil.pictures.crops import CutOut, Mirrored, Picture
from edge_fsdil.pictures.folders import File, Folder, no_class_folders, read_tree
from edge_fsdil.pictures.region import Area
from edge_fsdil.pictures.video import varied_stills

FRAMES_PER_VIDEO = 16

_SPLITS = {
    "train": "train|training",
    "valid": "val|valid|validate|validation|dev",
    "test": "test|testing|eval|evaluation",
}
_SPLIT_NAME = r"(?:.*[\W_])?(?:{})[\W_]*(?:set|data|dataset|images|split|[0-9]+)?"  # seg_train, Test Set, val2017
_TEACHABLE_MACHINE_MARK = "-!-"  # between the class and the number

log = logging.getLogger(__name__)


class Examples(NamedTuple):
    """Pictures by class. A class may have none, but not all that are to be learned."""

    learn: dict[str, list[Picture]]
    check: dict[str, list[Picture]]  # the validation split, or else the test split; empty without either
    untaught: dict[str, list[Picture]]  # that split's classes which the training split lacks


def read_examples(
    path: Path, region: Area | None = None, per_video: int = FRAMES_PER_VIDEO, are_mirrored: bool = False
) -> Examples:
    """From a folder or a zip archive. A video gives the frames that differ the most within the region."""
    root = _unwrapped(read_tree(path), is_archive=path.is_file())
    to_learn, to_check = _by_splits(root, path) or _by_inner_splits(root) or (_class_folders(root), [])
    names, are_cut_out = dict[str, str](), _is_frigate(root) or _is_frigates_dataset(path)
    if _is_teachable_machine(root) and not are_mirrored:  # uploads are not, and nothing in the file tells which
        log.warning(
            "Teachable Machine mirrors its webcam's samples unless Flip was off, and a camera's frames are not "
            "mirrored. If these came from its webcam, teach them with `learn --afresh --mirrored`."
        )

    def by_class(folders: Iterable[Folder]) -> dict[str, list[Picture]]:
        pictures: dict[str, list[Picture]] = {}
        for folder in folders:
            name = names.setdefault(name_key(folder.name), clean_name(folder.name, "class"))
            found = _pictures_below(folder, region, per_video)
            found = map(Mirrored, found) if are_mirrored else found
            pictures.setdefault(name, []).extend(map(CutOut, found) if are_cut_out else found)
        return pictures

    learn = by_class(to_learn)
    if not any(learn.values()):
        raise no_class_folders(path)
    check = by_class(to_check)
    untaught = {name: check.pop(name) for name in list(check) if name not in learn}
    return Examples(learn, check, untaught)


def read_class(path: Path, name: str, others: Iterable[str], region: Area | None = None) -> list[Picture]:
    """One class's pictures: those in the folder of its name, or else all, unless `others` have folders there."""
    root = read_tree(path)
    inside = {name_key(folder.name): folder for folder in root.folders.values()}
    own = inside.get(name_key(name)) or (None if inside.keys() & set(map(name_key, others)) else root)
    if own is None or own.is_empty():
        raise EdgeFsdilError(
            f"There are no pictures in {path if own is root else path / name}.", "Put pictures or videos there."
        )
    return list(_pictures_below(own, region, FRAMES_PER_VIDEO))


def _pictures_below(folder: Folder, region: Area | None, per_video: int) -> Iterator[Picture]:
    for inner in folder.walk():
        yield from inner.pictures
        for video in _videos(inner):
            yield from varied_stills(video, per_video, region)


def _unwrapped(folder: Folder, is_archive: bool) -> Folder:
    """Zipping or unzipping adds a folder around everything. On disk, a lone folder may also be one class."""
    inner = folder
    while len(filled := inner.filled_folders()) == 1 and not _is_teachable_machine(inner):
        inner = filled[0]
        has_splits = any(_split_of(split) == "train" and split.filled_folders() for split in inner.folders.values())
        is_zipped_whole = is_archive and len(inner.filled_folders()) > 1 and not inner.pictures
        if has_splits or is_zipped_whole or _is_teachable_machine(inner):
            return inner
    return folder


def _class_folders(root: Folder) -> list[Folder]:
    if _is_teachable_machine(root):
        return [Folder(file.name.rpartition(_TEACHABLE_MACHINE_MARK)[0], [file]) for file in root.pictures]
    if nested := [folder.name for folder in root.filled_folders() if _holds_splits(folder)]:
        raise EdgeFsdilError(f"There are splits inside {quoted(nested)}.", "Give the folder that holds the splits.")
    return list((root.folders["dataset"] if _is_frigate(root) else root).folders.values())


def _by_splits(root: Folder, path: Path) -> tuple[list[Folder], list[Folder]] | None:
    """train/open, valid/open and so on. A class can be named train too, where no other split is beside it."""
    filled = root.filled_folders()
    splits = {split: folder for folder in filled if (split := _split_of(folder))}
    if not splits or _is_frigate(root):
        return None
    classes = {split: _classes_of_split(folder) for split, folder in splits.items()}
    keys = {split: {name_key(folder.name) for folder in own if not folder.is_empty()} for split, own in classes.items()}
    to_check = next((split for split in ("valid", "test") if keys.get(split) and keys[split] != {"images"}), None)
    trained = keys.get("train", set())
    if trained - {"images"} if _holds_splits(root) else len(filled) == 1 and len(trained) > 1:
        if others := [folder.name for folder in filled if folder not in splits.values()]:
            log.warning("Left out, as neither a training nor a validation split: %s.", quoted(others))
        return classes["train"], [folder for folder in classes.get(to_check or "", []) if not folder.is_empty()]
    if _holds_splits(root):
        raise EdgeFsdilError(
            f"{path} holds the splits {quoted(folder.name for folder in filled if _split_of(folder))}, "
            "but no training split with a folder for each class.",
            "Export it for classification, with pictures such as train/open/1.jpg, or give one split's folder.",
        )
    return None


def _by_inner_splits(root: Folder) -> tuple[list[Folder], list[Folder]] | None:
    """open/train, open/valid and so on."""
    to_learn, to_check = [], []
    for folder in root.filled_folders():
        splits = {_split_of(inner): inner for inner in folder.filled_folders()}
        if "train" not in splits or None in splits or len(splits) < len(folder.filled_folders()) or folder.pictures:
            return None
        to_learn.append(Folder(folder.name, folders={"": splits["train"]}))
        if held_out := splits.get("valid") or splits.get("test"):
            to_check.append(Folder(folder.name, folders={"": held_out}))
    return (to_learn, to_check) if to_learn else None


def _holds_splits(folder: Folder) -> bool:
    return len({_split_of(inner) for inner in folder.filled_folders()} - {None}) > 1


def _split_of(folder: Folder) -> str | None:
    name = name_key(folder.name)
    return next((split for split, words in _SPLITS.items() if re.fullmatch(_SPLIT_NAME.format(words), name)), None)


def _classes_of_split(split: Folder) -> list[Folder]:
    filled = split.filled_folders()
    is_doubled = len(filled) == 1 and (filled[0].name == split.name or len(filled[0].filled_folders()) > 1)
    return list((filled[0] if is_doubled else split).folders.values())


def _is_teachable_machine(folder: Folder) -> bool:
    return bool(folder.pictures) and all(_TEACHABLE_MACHINE_MARK in file.name for file in folder.pictures)


def _is_frigate(folder: Folder) -> bool:
    """Its `train` holds unlabelled attempts."""
    dataset = folder.folders.get("dataset")
    return dataset is not None and len(dataset.folders) > 1 and set(folder.folders) <= {"dataset", "train"}


def _is_frigates_dataset(path: Path) -> bool:
    """It keeps them as clips/MODEL/dataset."""
    return path.resolve().parts[-3::2] == ("clips", "dataset")


def _videos(folder: Folder) -> list[File]:
    """Without the clips that an iPhone keeps beside its photographs."""
    stems = {PurePath(file.name).stem for file in folder.pictures} if folder.videos else set()
    return [file for file in folder.videos if file.suffix.lower() != ".mov" or PurePath(file.name).stem not in stems]
