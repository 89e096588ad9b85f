"""What is read from an image tower: its embedding, which says what is there, and its patches, which say where."""

import math
from functools import cache
from itertools import accumulate
from typing import Literal

import numpy as np
from msgspec import Struct

from edge_fsdil.core.arrays import Array, Operations, Spans, Tensor, folding
from edge_fsdil.model.backbone import Architecture, Backbone

GRID = 3
_DEPTH_SHARES = (1 / 2, 3 / 4, 11 / 12)  # the last layer computes only the embedding
_CELL_CHANNELS = 192  # a cell's channels are added up in groups to this many, which halves versions and costs little
_TAPS_WITH_MAXIMA = 2  # they see a tiny defect anywhere; the last tap's earns nothing
_SIGNATURE_CHANNELS = 64

# The graphs that classify: to the first tap, through every layer, and that with slots for prompts.
# The other graphs are named after their tower, "image" or "text", and give its embeddings alone.
HALF, WHOLE, PROMPTED = CLASSIFYING = "half", "whole", "prompted"


def tower_of(graph: str) -> str:
    return "text" if graph == "text" else "image"


def tap_depths(layers: int) -> tuple[int, ...]:
    """After how many of a tower's layers its patches are pooled."""
    return tuple(sorted({max(int(layers * share), 1) for share in _DEPTH_SHARES}))


def patch_channels(width: int) -> int:
    """Channel c of a patch or a cell is added to channel c modulo this."""
    return min(width, _CELL_CHANNELS)


def signature_width(width: int) -> int:
    return GRID**2 * min(width, _SIGNATURE_CHANNELS)


@cache
def cell_weights(side: int) -> Array:
    """[GRID², side²]: each patch's share in each cell's average, by the area that they have in common."""
    edges, patches = np.linspace(0, side, GRID + 1), np.arange(side)
    overlap = (np.minimum(edges[1:, None], patches + 1) - np.maximum(edges[:-1, None], patches)).clip(0)
    shares = overlap / overlap.sum(axis=1, keepdims=True)
    return np.kron(shares, shares).astype(np.float32)


class Block(Struct, frozen=True):
    """A unit vector with a head of its own. A picture's features are a version's blocks, end to end."""

    kind: Literal["grid", "maximum", "embedding"]
    width: int
    depth: int
    tap: int | None = None

    def __str__(self) -> str:
        return self.kind if self.tap is None else f"{self.kind} {self.depth}"


Blocks = tuple[Block, ...]
# The features, the first tap's patches with their channels in groups, and the signatures: short unit vectors that are
# alike for pictures that look alike.
ReadOut = tuple[Tensor, Tensor, Tensor]


def standard_blocks(architecture: Architecture) -> Blocks:
    """In the order in which the tower gives them."""
    width, blocks = architecture.image.width, []
    for tap, depth in enumerate(tap_depths(architecture.image.layers)):
        blocks.append(Block("grid", GRID**2 * patch_channels(width), depth, tap))
        if tap < _TAPS_WITH_MAXIMA:
            blocks.append(Block("maximum", width, depth, tap))
    return (*blocks, Block("embedding", architecture.embedding_width, architecture.image.layers))


def blocks_of(architecture: Architecture, graph: str) -> Blocks:
    return tuple(block for block in standard_blocks(architecture) if graph != HALF or block.tap == 0)


def read_out(xp: Operations, backbone: Backbone, blocks: Blocks, tapped: list[Tensor], embedding: Tensor) -> ReadOut:
    """From each tap's patches [images, patches, width], after the tower's final norm."""
    width, count = backbone.architecture.image.width, backbone.image_tokens - 1
    channels, cells = patch_channels(width), xp.asarray(cell_weights(math.isqrt(count)))
    groups, parts = xp.asarray(folding(width, channels)), []
    for block in blocks:
        if block.tap is None:
            parts.append(embedding)
        elif block.kind == "maximum":
            parts.append(_unit(xp, xp.amax(tapped[block.tap], axis=1)))
        else:
            parts.append(_unit(xp, (cells @ tapped[block.tap] @ groups).reshape(-1, block.width)))
    fewer = xp.asarray(folding(channels, signature_width(width) // GRID**2))
    signatures = parts[0].reshape(-1, GRID**2, channels) @ fewer
    patches = (tapped[0] @ groups).reshape(-1, count, channels)
    return xp.concatenate(parts, axis=1), patches, _unit(xp, signatures.reshape(-1, signature_width(width)))


def _unit(xp: Operations, rows: Tensor) -> Tensor:
    return rows / xp.sqrt(xp.sum(rows * rows, axis=1, keepdims=True) + 1e-24)


def spans_of(blocks: Blocks) -> Spans:
    ends = accumulate(block.width for block in blocks)
    return [slice(end - block.width, end) for block, end in zip(blocks, ends, strict=True)]
