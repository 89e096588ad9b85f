"""A version as safetensors: a JSON manifest, and parts that are named by their checksums.

A saved file holds its parts. In a home they lie beside it, so that versions share what they have in common.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from edge_fsdil.core.arrays import Array, Arrays, checksum
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.limits import MAX_CORRECTIONS, MAX_PROMPT_SLOTS
from edge_fsdil.head.corrections import SKETCH_WIDTH
from edge_fsdil.head.trial import STRANGERS
from edge_fsdil.head.vote import SCALES
from edge_fsdil.model.readout import patch_channels, standard_blocks
from edge_fsdil.versions.migration import former_checksum, migrated
from edge_fsdil.versions.version import Origin, Version

FORMAT = 4
PART_SUFFIX = ".part"
CHOOSE_ANOTHER = "Choose another version from `edge-fsdil history`, or load a backup."
_WEIGHTS = "backbone."
_HALVED = ("means", "axes", "patch_covariance")  # most of a lesson, and FP16 is plenty for them
# What the manifest says of each record, after the summary. A record's arrays are its part.
_OF_VERSION = ("backbone", "region", "classes", "next_class_id", "method", "blocks", "tuning")
_OF_LESSON = ("domain", "trials", "ids", "absorbed", "outlines", "rotation")
_OF_CORRECTION = ("domain", "class_id", "reach", "number")  # as a row, since there may be thousands

Note = TypeVar("Note")
Digest = str


class DamagedError(EdgeFsdilError):
    """A file that is not what was written."""


class UnreadableError(EdgeFsdilError):
    """The system did not hand a file over, which says nothing about what it holds."""


class Summary(msgspec.Struct, frozen=True):
    """What the manifests of all formats have."""

    number: int
    parent: int | None
    origin: Origin
    parts: dict[str, Digest] = {}  # none before format 4


def require_known_format(found: int, place: Path) -> None:
    if found > FORMAT:
        raise EdgeFsdilError(
            f"{place} is in format {found}, from a newer edge-fsdil; this one reads formats up to {FORMAT}.",
            "Upgrade edge-fsdil. Nothing was changed.",
        )


def encode_version(version: Version, weights: Arrays | None = None, note: str = "") -> bytes:
    """As one file. Backbone weights may ride along, for which their own hash vouches. So may a JSON `note`."""
    header, parts = _taken_apart(version)
    tensors = {f"{name}/{field}": tensor for name, (_, own) in parts.items() for field, tensor in own.items()}
    tensors |= {_WEIGHTS + name: array for name, array in (weights or {}).items()}
    return safetensors.numpy.save(tensors, header | ({"note": note} if note else {}))


def encode_in_parts(version: Version) -> tuple[bytes, dict[str, bytes]]:
    """Its own file, and those of its parts by their names."""
    header, parts = _taken_apart(version)
    files = {digest + PART_SUFFIX: safetensors.numpy.save(own) for digest, own in parts.values()}
    return safetensors.numpy.save({}, header), files


def read_summary(path: Path) -> Summary:
    """From the header alone, which is quick; only `read_version` verifies the checksums."""
    with _opened(path) as (_, header):
        return msgspec.json.decode(header["manifest"], type=Summary)


def read_version(path: Path) -> Version:
    with _opened(path) as (file, header):
        tensors, format, manifest = _own_tensors(file), int(header["format"]), header["manifest"].encode()
        if _checksum(format, manifest, tensors) != header["sha256"]:
            raise ValueError("its checksum does not match")
        if format < FORMAT:
            return migrated(format, manifest, _widened(tensors))
        held: dict[str, Arrays] = {}
        for name, tensor in tensors.items():
            part, _, field = name.partition("/")
            held.setdefault(part, {})[field] = tensor
        digests = msgspec.json.decode(manifest, type=Summary).parts
        parts = {name: _part(path, digest, held.get(name)) for name, digest in digests.items()}
        described = msgspec.json.decode(manifest)
        points = [dict(zip(_OF_CORRECTION, row, strict=True)) for row in described["corrections"]]
        for kind, entries in (("lessons", described["lessons"]), ("corrections", points)):
            described[kind] = [entry | parts[f"{kind}.{at}"] for at, entry in enumerate(entries)]
        return msgspec.convert(described | parts, Version)


def read_note(path: Path, kind: type[Note]) -> Note:
    with _opened(path) as (_, header):
        return msgspec.json.decode(header["note"], type=kind)


def version_bytes(path: Path) -> int:
    """At most how much of the file `read_version` would take into memory."""
    with _opened(path) as (file, _):
        tensors = [file.get_slice(name) for name in sorted(file.keys()) if not name.startswith(_WEIGHTS)]
        return sum(
            math.prod(tensor.get_shape()) * (4 if tensor.get_dtype() in ("F16", "F32") else 8) for tensor in tensors
        )


def read_bundled_weights(path: Path) -> Arrays:
    with _opened(path) as (file, _):
        names = [name for name in sorted(file.keys()) if name.startswith(_WEIGHTS)]
        return {name.removeprefix(_WEIGHTS): file.get_tensor(name) for name in names}


def is_coherent(version: Version) -> bool:
    """Whether its parts fit together. A checksum shows that a file is as it was written, not that it is right."""
    architecture, tokens, lessons = version.backbone.architecture, version.prompts.tokens, version.lessons
    records = filter(None, (version.own_head, version.former_head, *lessons))
    return bool(
        version.blocks in (standard_blocks(architecture), standard_blocks(architecture)[-1:])
        and (np.diff(version.class_ids) > 0).all()
        and tokens.ndim == (3 if version.prompts.keys is None else 4)
        and tokens.shape[-3] <= architecture.image.layers
        and 1 <= tokens.shape[-2] <= MAX_PROMPT_SLOTS
        and all(array.shape == shape and np.isfinite(array).all() for array, shape in _due_shapes(version))
        and all(each.class_ids.ndim == 1 and np.isin(each.class_ids, version.class_ids).all() for each in records)
        and all(each.ids and len(each.counts) and (each.variances >= 0).all() for each in lessons)
        and all((each.counts > 0).all() and (each.pictures > 0).all() for each in lessons)
        and len(version.corrections) <= MAX_CORRECTIONS
        and all(point.sketch.shape == (len(version.blocks) * SKETCH_WIDTH,) for point in version.corrections)
        and all(point.class_id in version.class_ids for point in version.corrections)
    )


def _due_shapes(version: Version) -> Iterator[tuple[Array, tuple[int, ...]]]:
    """Each array that must be finite, with the shape that it must have."""
    architecture, prompts = version.backbone.architecture, version.prompts
    features, blocks, channels = version.spans[-1].stop, len(version.blocks), patch_channels(architecture.image.width)
    yield prompts.tokens, (*prompts.tokens.shape[:-1], architecture.image.width)
    if prompts.keys is not None:
        yield prompts.keys, (len(prompts.tokens), architecture.embedding_width)
    for head, width in ((version.own_head, architecture.embedding_width), (version.former_head, features)):
        if head:
            yield head.weight, (head.class_ids.size, width)
            yield head.bias, (head.class_ids.size,)
    for lesson in version.lessons:
        rows = lesson.class_ids.size
        yield from ((array, (rows,)) for array in (lesson.pictures, lesson.counts, lesson.usuals))
        yield lesson.means, (rows, features)
        yield lesson.spreads, (rows, blocks)
        yield lesson.variances, (blocks,)
        yield lesson.axes, (lesson.axes.size // features, features)
        yield lesson.strangers, (STRANGERS,)
        if lesson.has_patches:
            yield lesson.patch_mean, (channels,)
            yield lesson.patch_covariance, (channels, channels)
        if lesson.trials:
            yield lesson.losses, (blocks + 1, len(SCALES))


def _taken_apart(version: Version) -> tuple[dict[str, str], dict[str, tuple[Digest, Arrays]]]:
    """The header, and each part's tensors by its name."""
    records = {name: getattr(version, name) for name in ("prompts", "own_head", "former_head")}
    records |= {f"lessons.{at}": lesson for at, lesson in enumerate(version.lessons)}
    records |= {f"corrections.{at}": point for at, point in enumerate(version.corrections)}
    parts = {"state": _as_part(version.state)} | {name: _as_part(vars(each)) for name, each in records.items() if each}
    digests = {name: digest for name, (digest, _) in parts.items()}
    described = msgspec.structs.asdict(Summary(version.number, version.parent, version.origin, digests))
    described |= {name: getattr(version, name) for name in _OF_VERSION}
    described["lessons"] = [{name: getattr(lesson, name) for name in _OF_LESSON} for lesson in version.lessons]
    described["corrections"] = [[getattr(point, name) for name in _OF_CORRECTION] for point in version.corrections]
    manifest = msgspec.json.encode(described | {"found_region": version.found_region})
    return {"format": str(FORMAT), "manifest": manifest.decode(), "sha256": _checksum(FORMAT, manifest, {})}, parts


def _as_part(fields: dict[str, Any]) -> tuple[Digest, Arrays]:
    arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
    tensors = {name: np.asarray(each, np.float16 if name in _HALVED else None, "C") for name, each in arrays.items()}
    return _digest(tensors), tensors


def _part(path: Path, digest: Digest, held: Arrays | None) -> Arrays:
    """`held` is what the file itself has of it."""
    tensors = held or {}
    if held is None and digest != _digest({}):
        with suppress(FileNotFoundError):
            tensors = safetensors.numpy.load(path.with_name(digest + PART_SUFFIX).read_bytes())
    if _digest(tensors) != digest:
        raise ValueError(f"its part {digest} is missing or does not match its checksum")
    return _widened(tensors)


def _digest(tensors: Arrays) -> Digest:
    return checksum(b"", sorted(tensors.items()))[:32]


def _checksum(format: int, manifest: bytes, tensors: Arrays) -> str:
    if format < FORMAT:
        return former_checksum(format, manifest, tensors)
    return checksum(b"%d %b" % (format, manifest), ())  # the manifest vouches for the tensors


def _own_tensors(file: Any) -> Arrays:
    return {name: file.get_tensor(name) for name in sorted(file.keys()) if not name.startswith(_WEIGHTS)}


def _widened(tensors: Arrays) -> Arrays:
    return {name: each.astype(np.float32) if each.dtype == np.float16 else each for name, each in tensors.items()}


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            found = int(header["format"])
            if found > FORMAT and _has_flipped_format(file, header):
                raise ValueError(f"it says format {found}, and its checksum is that of an older one")
            require_known_format(found, path)
            yield file, header
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, msgspec.MsgspecError) as error:
        if isinstance(error, OSError) and path.is_file():
            cause = f"Cannot read {path}: {summarize(error)}."
            raise UnreadableError(cause, "Check the disk, and try again.") from error
        raise DamagedError(f"{path} is damaged or is not a version ({summarize(error)}).", CHOOSE_ANOTHER) from error


def _has_flipped_format(file: Any, header: dict[str, str]) -> bool:
    """Whether the file is whole in a known format whose number is one bit away."""
    near = [format for format in range(1, FORMAT + 1) if (format ^ int(header["format"])).bit_count() == 1]
    manifest = header.get("manifest", "").encode()
    return any(_checksum(format, manifest, _own_tensors(file)) == header.get("sha256") for format in near)
