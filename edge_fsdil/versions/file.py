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

from edge_fsdil.core.arrays import Arrays, checksum
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.head.corrections import Point
from edge_fsdil.head.sums import Outline, Sums
from edge_fsdil.head.tuning import Tuning
from edge_fsdil.head.vote import Linear
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.model.inputs import Prompts
from edge_fsdil.model.readout import Blocks
from edge_fsdil.pictures.region import Region
from edge_fsdil.versions.migration import migrated
from edge_fsdil.versions.version import ClassEntry, Origin, Version

FORMAT = 4
PART_SUFFIX = ".part"
_WEIGHTS = "backbone."
_HALVED = ("means", "axes", "patch_covariance")  # most of a lesson, and FP16 is plenty for them

Note = TypeVar("Note")
Digest = str


class DamagedError(EdgeFsdilError):
    """A file that is not what was written."""


class Summary(msgspec.Struct, frozen=True):
    """What the manifests of all formats have."""

    number: int
    parent: int | None
    origin: Origin
    parts: dict[str, Digest] = {}  # none before format 4


class _LessonEntry(msgspec.Struct, frozen=True):
    domain: str
    trials: int
    ids: tuple[int, ...]
    absorbed: tuple[str, ...]
    outlines: tuple[Outline, ...]
    rotation: int | None = None


class _CorrectionEntry(msgspec.Struct, frozen=True, array_like=True):
    domain: str
    class_id: int
    reach: float
    number: int | None


class _Manifest(Summary, frozen=True, kw_only=True):
    backbone: Backbone
    region: Region | None
    classes: tuple[ClassEntry, ...]
    next_class_id: int
    method: str | None
    blocks: Blocks
    tuning: Tuning
    lessons: tuple[_LessonEntry, ...]
    corrections: tuple[_CorrectionEntry, ...]
    found_region: Region | None = None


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
            held.setdefault(name.partition("/")[0], {})[name.partition("/")[2]] = tensor
        described = msgspec.json.decode(manifest, type=_Manifest)
        return _assembled(described, {name: _part(path, own, held.get(name)) for name, own in described.parts.items()})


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
        return {
            name.removeprefix(_WEIGHTS): file.get_tensor(name)
            for name in sorted(file.keys())
            if name.startswith(_WEIGHTS)
        }


def _taken_apart(version: Version) -> tuple[dict[str, str], dict[str, tuple[Digest, Arrays]]]:
    """The header, and each part's tensors by its name."""
    records = {name: getattr(version, name) for name in ("prompts", "own_head", "former_head")}
    records |= {
        f"{kind}.{at}": each for kind in ("lessons", "corrections") for at, each in enumerate(getattr(version, kind))
    }
    parts = {}
    for name, fields in (
        {"state": version.state} | {name: vars(each) for name, each in records.items() if each}
    ).items():
        tensors = {
            field: np.asarray(value, np.float16 if field in _HALVED else None, order="C")
            for field, value in fields.items()
            if isinstance(value, np.ndarray)
        }
        parts[name] = _digest(tensors), tensors
    described = vars(version) | {"parts": {name: digest for name, (digest, _) in parts.items()}}
    manifest = msgspec.json.encode(msgspec.convert(described, _Manifest, from_attributes=True))
    return {"format": str(FORMAT), "manifest": manifest.decode(), "sha256": _checksum(FORMAT, manifest, {})}, parts


def _assembled(manifest: _Manifest, parts: dict[str, dict[str, Any]]) -> Version:
    described: dict[str, Any] = msgspec.structs.asdict(manifest)
    del described["parts"]
    for name, kind in (("lessons", Sums), ("corrections", Point)):
        entries = map(msgspec.structs.asdict, described[name])
        described[name] = tuple(kind(**entry, **parts[f"{name}.{at}"]) for at, entry in enumerate(entries))
    described |= {name: Linear(**parts[name]) for name in ("own_head", "former_head") if name in parts}
    return Version(**described, state=parts["state"], prompts=Prompts(**parts["prompts"]))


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
    """From format 2 on it covers the format's number, and from 4 on the manifest vouches for the tensors."""
    return checksum(manifest if format == 1 else b"%d %b" % (format, manifest), tensors.items() if format < 4 else ())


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
        if isinstance(error, OSError) and path.is_file():  # it may pass, and says nothing about the content
            raise EdgeFsdilError(
                f"Cannot read {path}: {summarize(error)}.", "Check the disk, and try again."
            ) from error
        raise DamagedError(
            f"{path} is damaged or is not a version ({summarize(error)}).",
            "Choose another version from `edge-fsdil history`, or load a backup.",
        ) from error


def _has_flipped_format(file: Any, header: dict[str, str]) -> bool:
    """Whether the file is whole in a known format whose number is one bit away."""
    near = [format for format in range(1, FORMAT + 1) if (format ^ int(header["format"])).bit_count() == 1]
    manifest = header.get("manifest", "").encode()
    return any(_checksum(format, manifest, _own_tensors(file)) == header.get("sha256") for format in near)
