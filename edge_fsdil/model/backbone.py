"""The description of a backbone: all that is needed to find, check and run its frozen weights."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from edge_fsdil.core.limits import MAX_IMAGE_SIZE

PAPERS_BACKBONE = DEFAULT_BACKBONE = "ViT-B-16-quickgelu/openai"
DEFAULT_SIZE = 160  # of the default backbone, as docs/results.md chooses it; any other starts at its own
SMALL_BACKBONE = "facebook/dinov2-small"

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "swiglu"]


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
