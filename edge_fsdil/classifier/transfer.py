"""A version outside its home: as one file for backups and fleets, or as a folder that runs without this package."""

import json
import logging
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edge_fsdil.cameras.region import Quad
from edge_fsdil.classifier.classifier import EngineSettings
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.files import make_private_folder, replacing, write_atomically, writing
from edge_fsdil.core.limits import MAX_BACKBONE_BYTES, MAX_VERSION_BYTES
from edge_fsdil.core.names import clean_class_names, distinct_names, name_key, quoted
from edge_fsdil.core.paths import CONFIG_FILE, SITE_FILE, backbones_path, shipped
from edge_fsdil.engines.cache import folder_of
from edge_fsdil.engines.device_config import load_device_config
from edge_fsdil.engines.encoder import Runtime, runtime_of
from edge_fsdil.engines.interface import Choice, Recipe
from edge_fsdil.engines.selection import passing_verdict, select
from edge_fsdil.head.head import DOUBT_POWER
from edge_fsdil.head.sums import FEWEST_SHARED, without_lone_means
from edge_fsdil.learning.merging import merged
from edge_fsdil.learning.shots import Framing
from edge_fsdil.model.inputs import prompt_inputs
from edge_fsdil.model.weights import read_weights, store_backbone, weights_hash, weights_path
from edge_fsdil.versions import file as version_file
from edge_fsdil.versions.coherence import is_coherent
from edge_fsdil.versions.store import POINTER_FILE, STEP_DOWN_FILE, VERSIONS_FOLDER, Home
from edge_fsdil.versions.version import Origin, Version

_RESERVED_NAMES = (POINTER_FILE, STEP_DOWN_FILE, CONFIG_FILE, SITE_FILE)
_DESCRIPTION = "model.json"
_GAUGE_NUMBERS = ("mean_share", "worst_share", "usual")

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


def without_lone_shots(version: Version) -> Version:
    """What an export or a fleet may have: no correction, and no mean of one or two shots."""
    shared = replace(version.with_lessons(without_lone_means(version.lessons)), corrections=())
    whole = {lesson.ids: lesson.pictures.sum() for lesson in shared.lessons}
    domains = [lesson.domain for lesson in version.lessons if whole.get(lesson.ids) != lesson.pictures.sum()]
    if not (domains := domains + [point.domain for point in version.corrections]):
        return shared
    if lost := [version.class_names[index] for index in np.flatnonzero(version.taught & ~shared.taught)]:
        raise EdgeFsdilError(
            f"All that is known of {quoted(lost)} is one or two shots, which stay on this device.",
            f"Teach at least {FEWEST_SHARED} shots of each in one domain.",
        )
    log.warning(
        "Corrections and classes of one or two shots stay on this device, so the copy may answer otherwise in %s. "
        "Teach at least %d shots of each class there to pass that on.",
        *(quoted(distinct_names(domains)), FEWEST_SHARED),
    )
    return shared


def save_version(version: Version, path: Path, with_backbone: bool) -> None:
    if _is_ours(path.parent.resolve() / path.name):
        raise EdgeFsdilError(
            f"{path} is a place where edge-fsdil keeps its own files.", "Save under a new name, such as gate.fsdil."
        )
    weights = None
    if with_backbone:
        _obtain_weights(version)
        weights = read_weights(version.backbone)
    write_atomically(path, version_file.encode_version(version, weights))


def load_version(home: Home, path: Path, action: str = "load") -> Version:
    """Add the file's version to the home and activate it; `rollback` undoes that."""
    version, current = _read_checked(path), _current(home)
    if current is not None:
        _require_same_job(current, version)
    _bring_backbone(version, path, may_download=current is None)

    origin = msgspec.structs.replace(version.origin, action=action, objections=(), created=Origin(action).created)
    draft = replace(version, origin=origin, parent=None)
    if not home.exists():
        return home.start(draft)
    with home.changing():
        current, points = _current(home), tuple(replace(point, number=None) for point in draft.corrections)
        return home.point_at(home.store(replace(draft, parent=current.number if current else None, corrections=points)))


def merge_versions(home: Home, paths: Sequence[Path], declined: Collection[int] | None = None) -> Merged:
    """Add what the files learned to the home, which may be empty. A fleet's offer comes with the lessons `declined`."""
    if not paths:
        raise EdgeFsdilError("There is no file to merge.", "Name one or more from `edge-fsdil save`.")
    action, others = "merge" if declined is None else "adopt", [_read_checked(path) for path in paths]

    def draft_for(own: Version) -> Version | None:
        for other in others:
            _require_same_job(own, other, same_classes=declined is not None)
        return merged(own, others, declined or ())

    if (before := _current(home)) is None:
        draft_for(others[0])  # what is refused leaves the home as it was
        load_version(home, paths[0], action)
    with home.changing():
        stored = own = home.active()
        if draft := draft_for(own):
            stored = home.store(replace(draft, origin=msgspec.structs.replace(draft.origin, action=action)))
        objections = list(draft.origin.objections) if draft else []
        if draft and not objections:
            home.point_at(stored)
    was = replace(own, lessons=(), corrections=(), classes=()) if before is None else own
    return Merged(
        stored.number,
        changed=stored is not was,
        activated=not objections,
        shots=stored.shots - was.shots,
        corrections=len(stored.corrections) - len(was.corrections),
        domains=distinct_names([*was.domains, *stored.domains])[len(was.domains) :],
        classes=stored.class_names[len(was.classes) :],
        objections=objections,
        costs=draft.origin.costs if draft else {},
    )


def export_model(
    version: Version, out: Path, format: str, config: EngineSettings, framing: Framing, threshold: float
) -> Runtime:
    """export/README.md is the folder's contract."""
    if format not in ("onnx", "tensorrt"):
        raise EdgeFsdilError(f"Unknown format {format!r}.", "Choose onnx or tensorrt.")
    if version.head.linear.is_empty:
        raise EdgeFsdilError("This classifier has learned nothing yet.", "Run `edge-fsdil learn` first.")
    with writing(out):
        if out.exists() and any(out.iterdir()) and not (out / _DESCRIPTION).exists():
            raise EdgeFsdilError(f"{out} holds other files.", "Name a new or empty folder, or an earlier export.")
    version, device = without_lone_shots(version), load_device_config(config.device_config)
    if format == "tensorrt":
        recipe = select(version.backbone, "export", device, "tensorrt", config.precision).recipe
    else:  # FP32 unless asked otherwise: the machine that will run it is unknown
        precision = "fp32" if config.precision in ("auto", "bf16") else config.precision
        recipe = Recipe(version.backbone, Choice("onnxruntime", precision, "cpu"), "export", device)
    verdict = passing_verdict(recipe)
    built = [folder_of(recipe) / name for name in verdict.files]

    tensors, size = _tensors(version), version.backbone.image_size
    corners = framing.region if isinstance(framing.region, Quad) else None
    make_private_folder(out)
    for source in [*built, *(path for path in shipped("export").iterdir() if path.is_file())]:
        with replacing(out / source.name) as partial:
            shutil.copyfile(source, partial)
    with replacing(out / "model.npz") as partial, partial.open("wb") as file:
        np.savez(file, **tensors)
    description = {
        "format": 4,
        "version": version.number,
        "classes": version.class_names,
        "backbone": version.backbone.name,
        "image_size": version.backbone.image_size,
        "inputs": {"image": [1, size, size, 3]}
        | {name: [1, *tensors[name].shape[1:]] for name in ("prompts", "gates")},
        "rotation": framing.rotation,
        "roi": None if corners else framing.region,
        "corners": corners,
        "precision": recipe.choice.precision,
        "vote_blocks": msgspec.to_builtins(version.blocks),
        "gauges": [{name: getattr(gauge, name) for name in _GAUGE_NUMBERS} for gauge in version.head.gauges],
        "unknown_threshold": threshold,
        "least_lead": version.tuning.least_lead,
        "doubt_power": DOUBT_POWER,
    }
    write_atomically(out / _DESCRIPTION, json.dumps(description, indent=2).encode())
    return runtime_of(recipe, verdict)


def _tensors(version: Version) -> dict[str, Any]:
    keys, layers = version.prompts.keys, version.backbone.architecture.image.layers
    tensors = prompt_inputs(version.prompts.tokens, layers, 1 if keys is None else len(keys))
    linear, width = version.head.linear, version.spans[-1].stop
    tensors["vote_weight"] = np.pad(linear.weight, ((0, 0), (width - linear.weight.shape[1], 0)))
    tensors |= {"vote_bias": linear.bias, "vote_row_class": np.searchsorted(version.class_ids, linear.class_ids)}
    for index, gauge in enumerate(version.head.gauges):
        tensors |= {
            f"gauge{index}_{name}": getattr(gauge, name) for name in ("means", "patch_mean", "whitening", "limits")
        }
    return tensors if keys is None else tensors | {"keys": keys}


def _is_ours(path: Path) -> bool:
    """Whether a home, a site or the store of backbones keeps a file there, or would take it for its own."""
    folder = path.parent
    if folder == backbones_path().resolve() or (folder.name == VERSIONS_FOLDER and Home(folder.parent).exists()):
        return True
    if not Home(folder).exists() and not (folder / SITE_FILE).exists():
        return False
    return path.name.casefold() in _RESERVED_NAMES or (path.is_file() and not _is_saved_version(path))


def _is_saved_version(path: Path) -> bool:
    try:
        version_file.read_summary(path)
    except EdgeFsdilError:
        return False
    return True


def _bring_backbone(version: Version, path: Path, may_download: bool) -> None:
    backbone = version.backbone
    if weights := version_file.read_bundled_weights(path):
        if weights_hash(backbone.architecture, weights) != backbone.sha256:
            raise EdgeFsdilError(f"The backbone in {path} is damaged.", "Copy the file again.")
        store_backbone(backbone.name, backbone.architecture, weights)
    elif may_download and not weights_path(backbone.sha256).exists():
        _obtain_weights(version)


def _current(home: Home) -> Version | None:
    """None for an empty home, and for one with no good version left, which is what a backup is for."""
    try:
        return home.active() if home.exists() else None
    except version_file.DamagedError:
        return None


def _obtain_weights(version: Version) -> None:
    from edge_fsdil.model.loading import load_weights

    load_weights(version.backbone)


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
    if not is_coherent(version):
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
