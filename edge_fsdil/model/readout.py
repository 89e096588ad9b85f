"""What is read from an image tower: its embedding, which says what is there, and its patches, which say where."""

import math
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from edge_fsdil.core.arrays import Array, Arrays, normalize
from edge_fsdil.model.backbone import Architecture

GRID = 3
POOLS = GRID * GRID + 1  # the cells' averages, row by row, and then the maximum of each channel
_DEPTH_SHARES = (1 / 2, 3 / 4, 11 / 12)  # the last layer computes only the embedding
_CELL_CHANNELS = 192  # a cell's channels are added up in groups to this many, which halves versions and costs little
_TAPS_WITH_MAXIMA = 2  # they see a tiny defect anywhere; the last tap's earns nothing
TAPS_WITH_PATCHES = 2  # whose patches come out one by one too
_LOOK_CHANNELS = 64


class Outputs(NamedTuple):
    """Of one pass through an image tower. One that stopped early has no embedding, and only the taps it reached."""

    embedding: Array | None  # [images, embedding], unit length
    pooled: Array  # [images, taps, POOLS, width], of the patches after the tower's final norm
    patches: Array  # [images, first taps, patches, channels]; the same patches row by row, their channels in groups


Read = Callable[[Arrays, int | None], Outputs]  # from an engine's inputs, and the tap's depth to stop at, if any


def tap_depths(layers: int) -> tuple[int, ...]:
    """After how many of a tower's layers its patches are pooled."""
    return tuple(sorted({max(int(layers * share), 1) for share in _DEPTH_SHARES}))


def patch_channels(width: int) -> int:
    """Channel c of a patch or a cell is added to channel c modulo this."""
    return min(width, _CELL_CHANNELS)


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

    @property
    def channels(self) -> int:
        return self.width // GRID**2 if self.kind == "grid" else self.width

    def of(self, outputs: Outputs) -> Array:
        if self.tap is None:
            assert outputs.embedding is not None
            return outputs.embedding
        pools = outputs.pooled[:, self.tap]  # [images, POOLS, width]
        if self.kind == "maximum":
            return normalize(pools[:, -1])
        return _folded(pools[:, :-1], self.channels)

    def __str__(self) -> str:
        return self.kind if self.tap is None else f"{self.kind} {self.depth}"


Blocks = tuple[Block, ...]


def standard_blocks(architecture: Architecture) -> Blocks:
    """In the order in which the tower gives them."""
    width, blocks = architecture.image.width, []
    for tap, depth in enumerate(tap_depths(architecture.image.layers)):
        blocks.append(Block("grid", GRID**2 * patch_channels(width), depth, tap))
        if tap < _TAPS_WITH_MAXIMA:
            blocks.append(Block("maximum", width, depth, tap))
    return (*blocks, Block("embedding", architecture.embedding_width, architecture.image.layers))


def features_of(outputs: Outputs, blocks: Blocks) -> Array:
    return np.concatenate([block.of(outputs) for block in blocks], axis=1)


def looks_of(patches: Array) -> Array:
    """Short unit vectors that are alike for pictures that look alike, from one tap's [images, patches, channels]."""
    return _folded(cell_weights(math.isqrt(patches.shape[1])) @ patches, min(_LOOK_CHANNELS, patches.shape[-1]))


def _folded(cells: Array, channels: int) -> Array:
    """[images, cells, width] → unit vectors [images, cells·channels], each channel the sum of a group."""
    if spare := -cells.shape[-1] % channels:
        cells = np.pad(cells, ((0, 0), (0, 0), (0, spare)))
    return normalize(cells.reshape(*cells.shape[:2], -1, channels).sum(axis=2).reshape(len(cells), -1))


def spans_of(blocks: Blocks) -> list[slice]:
    """Where each block lies in the features."""
    ends = accumulate(block.width for block in blocks)
    return [slice(end - block.width, end) for block, end in zip(blocks, ends, strict=True)]
