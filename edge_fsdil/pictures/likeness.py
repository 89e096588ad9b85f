"""Comparing pictures by their thumbnails, for far less than the engine costs."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from edge_fsdil.core.arrays import Array, normalize
from edge_fsdil.pictures.pixels import opencv

THUMBNAIL_SIZE = 32
_NOISE_LEVELS = 6  # of 255, in the mean of one cell
_ONE_SCENE = 0.7  # a correlation
_BLANK_CELLS, _LEAST_DETAIL = 16, 1.0  # grey levels


def thumbnail(pixels: Array) -> Array:
    return np.asarray(Image.fromarray(pixels).resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BOX), np.int16)


def is_unchanged(before: Array, now: Array) -> Array:
    """Of a thumbnail, against an earlier one or each of several. One changed cell counts, such as a small lamp."""
    unchanged: Array = np.abs(now - before).max(axis=tuple(range(-now.ndim, 0))) <= _NOISE_LEVELS
    return unchanged


def details_of(thumbnails: Array) -> Array:
    """[pictures, side, side, 3] without their light and shade."""
    levels = thumbnails.astype(np.float32)
    return np.stack([each - opencv().GaussianBlur(each, (0, 0), THUMBNAIL_SIZE / 8) for each in levels])


def share_a_scene(thumbnails: Array, others: Array) -> Array:
    """[thumbnails, others]: whether most of the two is the same, as when one camera took both."""
    one, other = (
        normalize(np.tanh(details_of(own) / _NOISE_LEVELS).reshape(len(own), -1)) for own in (thumbnails, others)
    )
    shared: Array = one @ other.T > _ONE_SCENE
    return shared


def most_varied_indices(frames: Sequence[Array], count: int) -> list[int]:
    """The most typical frame, and then always the one furthest from those already chosen; in their own order."""
    points = np.stack([thumbnail(frame).ravel() for frame in frames]).astype(np.float32)
    chosen = [int(np.linalg.norm(points - np.median(points, axis=0), axis=1).argmin())]
    gaps = np.full(len(frames), np.inf)
    while len(chosen) < min(count, len(frames)):
        gaps = np.minimum(gaps, np.linalg.norm(points - points[chosen[-1]], axis=1))
        gaps[chosen] = -1
        chosen.append(int(gaps.argmax()))
    return sorted(chosen)


def is_blank(pixels: Array) -> bool:
    """Whether a square picture shows nothing but smooth shading and noise."""
    side = min(_BLANK_CELLS, len(pixels))
    if side < 3:
        return False
    step, margin = len(pixels) // side, len(pixels) % side // 2
    grey = pixels[margin : margin + side * step, margin : margin + side * step] @ np.array([0.299, 0.587, 0.114])
    cells = grey.reshape(side, step, side, step).mean(axis=(1, 3))
    around = cells[:-2, 1:-1] + cells[2:, 1:-1] + cells[1:-1, :-2] + cells[1:-1, 2:]
    return bool((cells[1:-1, 1:-1] - around / 4).std() < _LEAST_DETAIL)
