"""A version as one safetensors file, with a JSON manifest and a checksum in its header."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from edge_fsdil.core.arrays import Arrays, checksum
from edge_fsdil.core.backbone import Backbone
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.head import Head
from edge_fsdil.core.prompts import Prompts
from edge_fsdil.core.region import Region
from edge_fsdil.core.statistics import DomainStatistics
from edge_fsdil.core.version import ClassEntry, Origin, Version

FORMAT = 1
_WEIGHTS = "backbone."


class DamagedError(EdgeFsdilError):
    """A file that is not what was written."""


class DomainEntry(msgspec.Struct, frozen=True):
    domain: str
    version: int
    absorbed: tuple[str, ...] = ()
    region: Region | None = None


class Manifest(msgspec.Struct, frozen=True):
    number: int
    parent: int | None
    origin: Origin
    backbone: Backbone
    region: Region | None
    classes: tuple[ClassEntry, ...]
    next_class_id: int
    method: str | None
    statistics: tuple[DomainEntry, ...]


def require_known_format(found: int, place: Path) -> None:
    if found > FORMAT:
        raise EdgeFsdilError(
            f"{place} is in format {found}, from a newer edge-fsdil; this one reads format {FORMAT}.",
            "Upgrade edge-fsdil. Nothing was changed.",
        )


def encode_version(version: Version, weights: Arrays | None = None) -> bytes:
    """Backbone weights may ride along. Their own hash, in the manifest, vouches for them."""
    manifest = msgspec.json.encode(msgspec.convert(version, Manifest, from_attributes=True))
    tensors = {f"state.{name}": tensor for name, tensor in version.state.items()}
    tensors |= _tensors_of("prompts", version.prompts) | _tensors_of("head", version.head)
    for index, record in enumerate(version.statistics):
        tensors |= _tensors_of(f"statistics.{index}", record)
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in sorted(tensors.items())}
    header = {"format": str(FORMAT), "manifest": manifest.decode(), "sha256": checksum(manifest, tensors.items())}
    return safetensors.numpy.save(tensors | {_WEIGHTS + name: array for name, array in (weights or {}).items()}, header)


def read_manifest(path: Path) -> Manifest:
    """The header alone, which is quick; only `read_version` verifies the checksum."""
    with _opened(path) as (_, header):
        return msgspec.json.decode(header["manifest"], type=Manifest)


def read_version(path: Path) -> Version:
    with _opened(path) as (file, header):
        tensors = {name: file.get_tensor(name) for name in sorted(file.keys()) if not name.startswith(_WEIGHTS)}
        if checksum(header["manifest"].encode(), tensors.items()) != header["sha256"]:
            raise ValueError("its checksum does not match")
        return _assembled(msgspec.json.decode(header["manifest"], type=Manifest), tensors)


def version_bytes(path: Path) -> int:
    """At most how much `read_version` would take into memory."""
    with _opened(path) as (file, _):
        tensors = [file.get_slice(name) for name in sorted(file.keys()) if not name.startswith(_WEIGHTS)]
        return sum(math.prod(tensor.get_shape()) * (4 if tensor.get_dtype() == "F32" else 8) for tensor in tensors)


def read_bundled_weights(path: Path) -> Arrays:
    with _opened(path) as (file, _):
        return {
            name.removeprefix(_WEIGHTS): file.get_tensor(name)
            for name in sorted(file.keys())
            if name.startswith(_WEIGHTS)
        }


def _assembled(manifest: Manifest, tensors: Arrays) -> Version:
    groups: dict[str, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        group, field = name.split(".", 1) if name.startswith("state.") else name.rsplit(".", 1)
        groups.setdefault(group, {})[field] = tensor
    statistics = tuple(
        DomainStatistics(**msgspec.structs.asdict(entry), **groups[f"statistics.{index}"])
        for index, entry in enumerate(manifest.statistics)
    )
    described: dict[str, Any] = msgspec.structs.asdict(manifest) | {"statistics": statistics}
    return Version(
        **described, state=groups.get("state", {}), prompts=Prompts(**groups["prompts"]), head=Head(**groups["head"])
    )


def _tensors_of(prefix: str, record: Any) -> Arrays:
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    return {f"{prefix}.{name}": value for name, value in values.items() if isinstance(value, np.ndarray)}


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            require_known_format(int(header["format"]), path)
            yield file, header
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, msgspec.MsgspecError) as error:
        raise DamagedError(
            f"{path} is damaged or is not a version ({summarize(error)}).",
            "Choose another version from `edge-fsdil history`, or load a backup.",
        ) from error
