"""Backbone weights on this device: one file each, named by its hash and shared between homes."""

from pathlib import Path

import msgspec
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from edge_fsdil.core.arrays import Arrays, checksum
from edge_fsdil.core.backbone import Architecture, Backbone
from edge_fsdil.store.files import locked, replacing
from edge_fsdil.store.paths import backbones_path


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
    return backbone


def find_backbone(name: str) -> Backbone | None:
    """The backbone that was fetched under this name before, so that a second home needs no network."""
    for path in sorted(backbones_path().glob("*.safetensors")):
        try:
            with safe_open(path, "numpy") as file:
                backbone = msgspec.json.decode(file.metadata()["backbone"], type=Backbone)
        except (SafetensorError, KeyError, TypeError, msgspec.MsgspecError):
            continue
        if backbone.name == name:
            return backbone
    return None


def read_weights(backbone: Backbone) -> Arrays | None:
    """The verified weights, or None if they are missing or damaged."""
    try:
        weights = safetensors.numpy.load_file(weights_path(backbone.sha256))
    except (OSError, SafetensorError):
        return None
    return weights if weights_hash(backbone.architecture, weights) == backbone.sha256 else None
