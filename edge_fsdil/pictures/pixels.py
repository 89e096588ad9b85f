"""Pixels as their decoder left them, and making a square of 8-bit RGB from only the part that a crop needs."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Literal

import numpy as np
from PIL import Image

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.pictures.region import Area, Quad

_TELEMETRY_LINES = 4  # at most, along any edge
_STRAY_PERCENT = 0.1  # of the pixels, at either end
_MOST_SAMPLES = 40_000
_WELL_FILLED = 1 << 14  # a colour picture that spans more levels than this is an ordinary photograph

Color = Literal["rgb", "bgr"]
Box = tuple[int, int, int, int]  # left, top, right, bottom


@functools.cache
def opencv() -> ModuleType:
    """Loaded late, since only some commands need it."""
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # it would print a stream's address, password included
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")  # its idle workers spin, on cores that the engine needs
    try:
        import cv2
    except ImportError as error:
        raise EdgeFsdilError(
            f"OpenCV cannot be loaded: {summarize(error)}.",
            "On a Jetson, use JetPack's through tools/setup_jetson.sh; elsewhere, pip install opencv-python-headless.",
        ) from error
    return cv2


@functools.cache
def _square() -> Callable[..., Array]:
    opencv()
    from edge_fsdil.pictures.squares import square

    return square


def has_gstreamer() -> bool:
    cv2 = opencv()
    return bool(cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER))


class Pixels(ABC):
    size: tuple[int, int]  # width, height
    color: Color = "rgb"
    checksum: int | None = None  # of the file that a camera sent them as

    @abstractmethod
    def part(self, box: Box) -> Array:
        """uint8 [height, width] or [height, width, channels]. A fourth channel means nothing."""

    def crop(self, area: Area | None, size: int) -> Array:
        """uint8 RGB [size, size, 3]."""
        width, height = self.size
        box = (0, 0, width, height) if area is None else area.box(width, height)
        corners = tuple((x * width - box[0], y * height - box[1]) for x, y in area) if isinstance(area, Quad) else None
        return self._as_rgb(_square()(self.part(box), size, corners))

    def grey(self, size: int) -> Array:
        """All of it as uint8 [size, size], quickly, for comparing frames with each other."""
        cv2, pixels = opencv(), self._brightness()
        while min(pixels.shape) >= 2 * size:
            pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        shrinks = min(pixels.shape) >= size  # enlarging by areas would draw a grid
        return cv2.resize(pixels, (size, size), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)

    def array(self, box: Box | None = None) -> Array:
        """That part, or all of it, as uint8 RGB [height, width, 3]."""
        return self._as_rgb(self.part(box or (0, 0, *self.size)))

    def image(self) -> Image.Image:
        return Image.fromarray(self.array())

    def turned(self, degrees: int) -> "Pixels":
        """Clockwise, by a multiple of 90."""
        return _Turned(self, degrees // 90 % 4) if degrees % 360 else self

    def _brightness(self) -> Array:
        pixels = self.part((0, 0, *self.size))
        return pixels if pixels.ndim == 2 else opencv().cvtColor(self._as_rgb(pixels), opencv().COLOR_RGB2GRAY)

    def _as_rgb(self, pixels: Array) -> Array:
        if pixels.ndim == 2:
            return np.stack([pixels] * 3, axis=2)
        if self.color == "bgr":
            return opencv().cvtColor(pixels, opencv().COLOR_BGR2RGB)  # it drops a fourth channel too
        return pixels if pixels.shape[2] == 3 else opencv().cvtColor(pixels, opencv().COLOR_RGBA2RGB)


class ArrayPixels(Pixels):
    def __init__(self, array: Array, color: Color = "rgb") -> None:
        self._array, self.color = array, color
        self.size = array.shape[1], array.shape[0]

    def part(self, box: Box) -> Array:
        left, top, right, bottom = box
        return self._array[top:bottom, left:right]


class ImagePixels(Pixels):
    def __init__(self, image: Image.Image) -> None:
        """The image is loaded, and its mode is RGB."""
        self._image, self.size = image, image.size

    def part(self, box: Box) -> Array:
        return np.asarray(self._image if box == (0, 0, *self.size) else self._image.crop(box))


class _Turned(Pixels):
    def __init__(self, source: Pixels, quarters: int) -> None:
        self._source, self._quarters, self.color = source, quarters, source.color
        self.size = source.size[::-1] if quarters % 2 else source.size

    def part(self, box: Box) -> Array:
        width, height = self.size
        for _ in range(self._quarters):
            left, top, right, bottom = box
            box, width, height = (top, width - right, bottom, width - left), height, width
        cv2 = opencv()
        turn = (cv2.ROTATE_90_CLOCKWISE, cv2.ROTATE_180, cv2.ROTATE_90_COUNTERCLOCKWISE)[self._quarters - 1]
        return cv2.rotate(self._source.part(box), turn)

    def grey(self, size: int) -> Array:
        return np.ascontiguousarray(np.rot90(self._source.grey(size), -self._quarters))


def to_8_bits(values: Array) -> Array:
    """[height, width] of any numbers, or uint16 in colour, spread over 0 to 255, as thermal cameras need."""
    if values.shape[2:] == (4,):  # transparency is no reading
        return np.dstack([to_8_bits(values[..., :3]), (values[..., 3] >> 8).astype(np.uint8)])
    levels = values.astype(np.float32)
    is_reading = np.isfinite(levels)
    if not is_reading.any():
        return np.zeros(values.shape, np.uint8)
    levels[~is_reading] = levels[is_reading].min()
    low, high = _scene_range(levels, is_reading)
    if values.ndim == 3 and (high - low > _WELL_FILLED or high == low):
        return (values >> 8).astype(np.uint8)
    return np.round((levels.clip(low, high) - low) * (255 / (high - low or 1))).astype(np.uint8)


def _scene_range(levels: Array, is_reading: Array) -> tuple[float, float]:
    """The lowest and highest level, not counting dead pixels, telemetry, or marks for a missing reading."""
    extremes = float(levels.min()), float(levels.max())
    edge = _TELEMETRY_LINES if min(levels.shape[:2]) > 4 * _TELEMETRY_LINES else 0
    inner = np.s_[edge : len(levels) - edge, edge : levels.shape[1] - edge]
    smooth = opencv().medianBlur(levels, 5)
    is_mark = np.isin(smooth, (0, 65_535)) | ~is_reading
    step = int(np.sqrt(levels.size / _MOST_SAMPLES)) + 1
    sampled = ~is_mark[inner][::step, ::step]
    if not sampled.any():
        return extremes
    typical, seen = smooth[inner][::step, ::step][sampled], levels[inner][::step, ::step][sampled]
    low, high = np.percentile(typical, (_STRAY_PERCENT, 100 - _STRAY_PERCENT))
    margin = (high - low) / 2 + 9 * np.median(np.abs(seen - typical))  # the second is six deviations of the noise
    belongs = (levels >= low - margin) & (levels <= high + margin)
    # Telemetry can hold plausible values too, so a line along the edge counts only if all of it does.
    for lines in (belongs, belongs.swapaxes(0, 1)):
        for line in (*lines[:_TELEMETRY_LINES], *lines[-_TELEMETRY_LINES:]):
            line &= line.mean() > 0.9
    kept = levels[belongs]
    return (float(kept.min()), float(kept.max())) if kept.size and kept.min() < kept.max() else extremes
