"""How far a camera's picture has moved, and its pixels put back to where its regions expect them."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from edge_fsdil.core.arrays import Array
from edge_fsdil.pictures.pixels import Box, Pixels, opencv
from edge_fsdil.pictures.region import Area, corners_of

MIDDLE = np.array([0.5, 0.5])

_INNER_CORNERS = np.array([(0.25, 0.25), (0.75, 0.25), (0.75, 0.75), (0.25, 0.75)])
_LEAST_SHOWN = 0.6  # of a region
_MARGIN = 3  # pixels, for the interpolation


def mapped(matrix: Array, points: Array) -> Array:
    """Points [..., 2] under a homography [3, 3]."""
    scaled: Array = points @ matrix[:, :2].T + matrix[:, 2]
    return scaled[..., :2] / scaled[..., 2:].clip(1e-3)


def step(x: float, y: float) -> Array:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


class Shift(NamedTuple):
    """A homography from where a point was to where it is now, in fractions of the frame. The default moves nothing."""

    xx: float = 1.0
    xy: float = 0.0
    x: float = 0.0
    yx: float = 0.0
    yy: float = 1.0
    y: float = 0.0
    wx: float = 0.0
    wy: float = 0.0

    @classmethod
    def of(cls, matrix: Array) -> "Shift":
        return cls(*(matrix / matrix[2, 2]).round(5).ravel()[:8].tolist())

    @property
    def matrix(self) -> Array:
        return np.reshape((*self, 1), (3, 3))

    @property
    def size(self) -> float:
        """As a share of the picture's width or height."""
        return self.distance(Shift())

    def distance(self, other: "Shift") -> float:
        return float(np.abs(self.moved(_INNER_CORNERS) - other.moved(_INNER_CORNERS)).max())

    def moved(self, points: Array) -> Array:
        return mapped(self.matrix, points)

    def undone(self) -> "Shift":
        return Shift.of(np.linalg.inv(self.matrix))

    def shows(self, area: Area | None) -> bool:
        """Whether enough of it is still in the picture."""
        if area is None or self == Shift():
            return True
        corners = self.moved(np.array(corners_of(area)))
        return bool(np.ptp(corners.clip(0, 1), axis=0).prod() >= _LEAST_SHOWN * np.ptp(corners, axis=0).prod())


class ShiftedPixels(Pixels):
    """Where the camera no longer sees, a crop repeats the edge, and the picture that people look at is black."""

    def __init__(self, source: Pixels, shift: Shift) -> None:
        self._source, self.size, self.color = source, source.size, source.color
        self._matrix = np.diag([*self.size, 1]) @ shift.matrix @ np.diag([*1 / np.array(self.size), 1])
        self._is_plain = shift._replace(x=0, y=0) == Shift()  # it then moves by whole pixels, which blurs nothing

    def part(self, box: Box) -> Array:
        return self._warped(box, opencv().BORDER_REPLICATE)

    def image(self) -> Image.Image:
        return Image.fromarray(self._as_rgb(self._warped((0, 0, *self.size), opencv().BORDER_CONSTANT)))

    def _warped(self, box: Box, border: int) -> Array:
        cv2, (left, top, right, bottom), size = opencv(), box, np.array(self.size)
        corners = mapped(self._matrix, np.array([(left, top), (right, top), (left, bottom), (right, bottom)]))
        low = (corners.min(axis=0) - _MARGIN).clip(0, size - 1).astype(int)
        high = (corners.max(axis=0) + _MARGIN).clip(low + 1, size).astype(int)
        source = self._source.part((*low.tolist(), *high.tolist()))
        flags = cv2.WARP_INVERSE_MAP | (cv2.INTER_NEAREST if self._is_plain else cv2.INTER_CUBIC)
        matrix = step(*-low) @ self._matrix @ step(left, top)
        return cv2.warpPerspective(source, matrix, (right - left, bottom - top), flags=flags, borderMode=border)
