"""A version outside its home, as one file for backups, merges and fleets."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edge_fsdil.core.arrays import Arrays
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.files import write_atomically
from edge_fsdil.core.limits import MAX_BACKBONE_BYTES, MAX_VERSION_BYTES
from edge_fsdil.core.names import clean_class_names, distinct_names, name_key, quoted
from edge_fsdil.core.paths import CONFIG_FILE, SITE_FILE, backbones_path
from edge_fsdil.head.sums import FEWEST_SHARED, shareable
from edge_fsdil.learning.merging import merged
from edge_fsdil.model.weights import store_backbone, weights_hash, weights_path
from edge_fsdil.versions import file as version_file
from edge_fsdil.versions.store import POINTER_FILE, STEP_DOWN_FILE, VERSIONS_FOLDER, Home
from edge_fsdil.versions.version import Origin, Version, now

_RESERVED_NAMES = (POINTER_FILE, STEP_DOWN_FILE, CONFIG_FILE, SITE_FILE)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Merged:
    version: int  # the new one or, if the files added nothing, the active one
    changed: bool
    activated: bool
    shots: int  # that it gained, as it did the next three
    corrections: int
    domains: list[str]
    classes: list[str]
    objections: list[str]  # why it is stored but not active
    costs: dict[str, float]  # points of accuracy that each domain of any of them loses, by its sums
    before: float | None = None  # percent, on the pictures that it was checked with
    after: float | None = None


def without_lone_shots(version: Version) -> Version:
    """What an export or a fleet may have: no correction, and no mean of one or two shots."""
    shared = replace(version.with_lessons(shareable(version.lessons)), corrections=())
    whole = {lesson.ids: lesson.pictures.sum() for lesson in shared.lessons}
    domains = [lesson.domain for lesson in version.lessons if whole.get(lesson.ids) != lesson.pictures.sum()]
    domains += [point.domain for point in version.corrections]
    if not domains:
        return shared
    if lost := [version.class_names[index] for index in np.flatnonzero(version.taught & ~shared.taught)]:
        raise EdgeFsdilError(
            f"All that is known of {quoted(lost)} is one or two shots, which stay on this device.",
            f"Teach at least {FEWEST_SHARED} shots of each in one domain.",
        )
    log.warning(
        "Corrections and classes of one or two shots stay on this device, so the copy may answer otherwise in "
        f"{quoted(distinct_names(domains))}. Teach at least {FEWEST_SHARED} shots of each class there to pass that on."
    )
    return shared


def save_version(version: Version, path: Path, with_backbone: bool) -> None:
    if _is_ours(path.parent.resolve() / path.name):
        raise EdgeFsdilError(
            f"{path} is a place where edge-fsdil keeps its own files.", "Save under a new name, such as gate.fsdil."
        )
    weights = _obtained_weights(version) if with_backbone else None
    write_atomically(path, version_file.encode_version(version, weights))


def load_version(home: Home, path: Path, action: str = "load", sender: str | None = None) -> Version:
    """Add the file's version to the home and activate it; `rollback` undoes that."""
    version, current = _read_checked(path), _current(home)
    if current is not None:
        _require_same_job(current, version)
    _bring_backbone(version, path, may_download=current is None)
    draft = replace(version, parent=None).noting(action=action, sender=sender, objections=(), created=now())
    if not home.exists():
        return home.start(draft)
    with home.changing():
        current, points = _current(home), tuple(replace(point, number=None) for point in draft.corrections)
        return home.point_at(home.store(replace(draft, parent=current.number if current else None, corrections=points)))


def merge_versions(
    home: Home,
    paths: Sequence[Path],
    declined: Collection[int] | None = None,
    sender: str | None = None,
    check: Callable[[Version, Version], Version] | None = None,
) -> Merged:
    """Add what the files learned to the home, which may be empty. A fleet's offer comes with the lessons `declined`.

    `check` gets the active version and the draft, and returns the draft with its findings.
    """
    if not paths:
        raise EdgeFsdilError("There is no file to merge.", "Name one or more from `edge-fsdil save`.")
    action, others = "merge" if declined is None else "adopt", [_read_checked(path) for path in paths]
    sender = sender or ", ".join(path.name for path in paths)

    def draft_for(own: Version) -> Version | None:
        for other in others:
            _require_same_job(own, other, same_classes=declined is not None)
        return merged(own, others, declined or ())

    if (before := _current(home)) is None:
        draft_for(others[0])  # what is refused leaves the home as it was
        load_version(home, paths[0], action, sender)
    with home.changing():
        own = home.active()
        if draft := draft_for(own):
            draft = check(own, draft) if check else draft
            stored, found = home.store(draft.noting(action=action, sender=sender)), draft.origin
            if not found.objections:
                home.point_at(stored)
        else:
            stored, found = own, Origin(action)
    was = replace(own, lessons=(), corrections=(), classes=()) if before is None else own
    return Merged(
        stored.number,
        changed=stored is not was,
        activated=not found.objections,
        shots=stored.shots - was.shots,
        corrections=len(stored.corrections) - len(was.corrections),
        domains=distinct_names([*was.domains, *stored.domains])[len(was.domains) :],
        classes=stored.class_names[len(was.classes) :],
        objections=list(found.objections),
        costs=found.costs,
        before=found.before,
        after=found.after,
    )


def _is_ours(path: Path) -> bool:
    """Whether a home, a site or the store of backbones keeps a file there, or would take it for its own."""
    folder = path.parent
    if folder == backbones_path().resolve() or (folder.name == VERSIONS_FOLDER and Home(folder.parent).exists()):
        return True
    if not Home(folder).exists() and not (folder / SITE_FILE).exists():
        return False
    if path.name.casefold() in _RESERVED_NAMES:
        return True
    with suppress(EdgeFsdilError):
        version_file.read_summary(path)
        return False  # a saved version, which may be written over
    return path.is_file()


def _bring_backbone(version: Version, path: Path, may_download: bool) -> None:
    backbone = version.backbone
    if weights := version_file.read_bundled_weights(path):
        if weights_hash(backbone.architecture, weights) != backbone.sha256:
            raise EdgeFsdilError(f"The backbone in {path} is damaged.", "Copy the file again.")
        store_backbone(backbone.name, backbone.architecture, weights)
    elif may_download and not weights_path(backbone.sha256).exists():
        _obtained_weights(version)


def _current(home: Home) -> Version | None:
    """None for an empty home, and for one with no good version left, which is what a backup is for."""
    try:
        return home.active() if home.exists() else None
    except version_file.DamagedError:
        return None


def _obtained_weights(version: Version) -> Arrays:
    from edge_fsdil.model.loading import load_weights

    return {name: tensor.numpy() for name, tensor in load_weights(version.backbone).items()}


def _read_checked(path: Path) -> Version:
    try:
        size = path.stat().st_size
    except OSError as error:
        raise EdgeFsdilError(f"Cannot read {path}: {summarize(error)}.", "Check its path.") from error
    is_possible = path.is_file() and size <= MAX_VERSION_BYTES + MAX_BACKBONE_BYTES
    if not is_possible or version_file.version_bytes(path) > MAX_VERSION_BYTES:
        raise EdgeFsdilError(
            f"{path} is not a file of at most {MAX_VERSION_BYTES >> 30} GB, "
            f"with {MAX_BACKBONE_BYTES >> 30} GB more for a backbone.",
            "Give a file made by `edge-fsdil save`.",
        )
    version = version_file.read_version(path)
    clean_class_names(version.class_names)
    if not version_file.is_coherent(version):
        raise EdgeFsdilError(f"The parts of {path} do not fit together.", "Give a file made by `edge-fsdil save`.")
    return version


def _require_same_job(current: Version, version: Version, same_classes: bool = False) -> None:
    if not current.backbone.same_towers(version.backbone):
        raise EdgeFsdilError(
            f"That version learned on {version.backbone}, and this home on other weights: {current.backbone}.",
            "Load it into another home with --home. To share lessons, start every device from one saved file.",
        )
    if same_classes and set(map(name_key, current.class_names)) != set(map(name_key, version.class_names)):
        raise EdgeFsdilError(
            f"That version's classes are {quoted(version.class_names)}, "
            f"and this home's are {quoted(current.class_names)}.",
            "Give this device the same classes, or use `edge-fsdil load FILE`.",
        )
