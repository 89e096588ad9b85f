"""Backbone weights on this device: one file each, named by its hash and shared between classifiers."""

from contextlib import suppress
from pathlib import Path

import msgspec
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from edge_fsdil.core.arrays import Arrays, checksum
from edge_fsdil.core.files import locked, replacing
from edge_fsdil.core.paths import backbones_path
from edge_fsdil.model.backbone import Architecture, Backbone

_verified: set[object] = set()


def weights_path(sha256: str) -> Path:
    return backbones_path() / f"{sha256}.safetensors"


def weights_hash(architecture: Architecture, weights: Arrays) -> str:
    return checksum(msgspec.json.encode(architecture), sorted(weights.items()))


def store_backbone(name: str, architecture: Architecture, weights: Arrays) -> Backbone:
    backbone = Backbone(name, weights_hash(architecture, weights), architecture, architecture.image.native_size)
    with locked(backbones_path()), replacing(weights_path(backbone.sha256)) as partial:
        try:
            safetensors.numpy.save_file(weights, partial, {"backbone": msgspec.json.encode(backbone).decode()})
        except SafetensorError as error:
            raise OSError(str(error)) from error
    _verified.add(_state_of(weights_path(backbone.sha256)))
    return backbone


def find_backbone(name: str) -> Backbone | None:
    """The backbone that was fetched under this name before, so that a second classifier needs no network."""
    for path in sorted(backbones_path().glob("*.safetensors")):
        try:
            with safe_open(path, "numpy") as file:
                backbone = msgspec.json.decode(file.metadata()["backbone"], type=Backbone)
        except (SafetensorError, KeyError, TypeError, msgspec.MsgspecError):
            continue
        if backbone.name == name:
            return backbone
    return None


def has_weights(backbone: Backbone) -> bool:
    """Whether they are here and whole. Hashing takes seconds, so a process does it once for each state of the file."""
    path = weights_path(backbone.sha256)
    with suppress(OSError, SafetensorError):
        if (state := _state_of(path)) not in _verified:
            with safe_open(path, "numpy") as file:
                tensors = ((name, file.get_tensor(name)) for name in sorted(file.keys()))
                if checksum(msgspec.json.encode(backbone.architecture), tensors) == backbone.sha256:
                    _verified.add(state)
        return state in _verified
    return False


def _state_of(path: Path) -> object:
    status = path.stat()
    return path, status.st_ino, status.st_size, status.st_ctime_ns
