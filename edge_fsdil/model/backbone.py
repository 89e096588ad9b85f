"""A backbone: its description, and its frozen weights on this device, in one file that is named by their hash."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import safetensors.numpy
from msgspec import Meta, Struct
from safetensors import SafetensorError, safe_open

from edge_fsdil.core.arrays import Arrays, checksum
from edge_fsdil.core.files import locked, replacing
from edge_fsdil.core.limits import MAX_IMAGE_SIZE
from edge_fsdil.core.paths import backbones_path

PAPERS_BACKBONE = DEFAULT_BACKBONE = "ViT-B-16-quickgelu/openai"
DEFAULT_SIZE = 160  # of the default backbone, as docs/results.md chooses it; any other starts at its own
SMALL_BACKBONE = "facebook/dinov2-small"

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "swiglu"]

_verified: set[object] = set()


class TowerShape(Struct, frozen=True):
    width: int
    layers: int
    heads: int
    activation: Activation
    norm_eps: float


class ImageTowerShape(TowerShape, frozen=True):
    patch_size: int
    native_size: int
    pooling: Literal["class", "mean"]
    antialias_positions: bool  # how the publisher's code resizes the position grid
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


class TextTowerShape(TowerShape, frozen=True):
    context_length: int
    prefix_tokens: tuple[int, ...]  # the start token and "a photo of a"
    end_token: int
    tokenizer: str | None  # the open_clip model that names it; None is CLIP's own


class Architecture(Struct, frozen=True):
    image: ImageTowerShape
    text: TextTowerShape | None
    embedding_width: int
    logit_scale: float


class Backbone(Struct, frozen=True):
    name: str
    sha256: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]  # of the architecture and the weights
    architecture: Architecture
    image_size: Annotated[int, Meta(ge=1, le=MAX_IMAGE_SIZE)]
    resize: Literal["stretch-bicubic"] = "stretch-bicubic"

    @property
    def has_text(self) -> bool:
        return self.architecture.text is not None

    @property
    def image_tokens(self) -> int:
        """The class token and the patches."""
        return 1 + (self.image_size // self.architecture.image.patch_size) ** 2

    def shape_of(self, tower: str) -> TowerShape:
        """`tower` is "image" or "text"."""
        return getattr(self.architecture, tower)

    def same_towers(self, other: "Backbone") -> bool:
        return (self.sha256, self.image_size) == (other.sha256, other.image_size)

    def __str__(self) -> str:
        return f"{self.name} at {self.image_size} px"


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
