"""One frame of a camera or a recording, and how far its picture has moved from where the regions expect it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.pictures.crops import Picture, to_pixels
from edge_fsdil.pictures.pixels import Pixels
from edge_fsdil.pictures.region import Area, corners_of

MOVED, OUT_OF_PICTURE, TORN = "the camera has moved", "the region has left the picture", "the picture is torn"
WAY_OUT = "Turn it back, or accept its new position on the page of `edge-fsdil serve`."

_INNER_CORNERS = np.array([(0.25, 0.25), (0.75, 0.25), (0.75, 0.75), (0.25, 0.75)])
_LEAST_SHOWN = 0.6  # of a region


def mapped(matrix: Array, points: Array) -> Array:
    """Points [..., 2] under a homography [3, 3]."""
    scaled: Array = points @ matrix[:, :2].T + matrix[:, 2]
    return scaled[..., :2] / scaled[..., 2:].clip(1e-3)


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


@dataclass(frozen=True, eq=False)
class Frame:
    """Any thread may cut from it."""

    pixels: Pixels
    number: int  # counts every frame that the camera gave, skipped or not
    time: float  # Unix seconds
    offset: float | None = None  # seconds into a recording
    shift: Shift = field(default_factory=Shift)  # of the camera, which `pixels` make up for
    doubt: str | None = None  # why none of its views can be judged

    @classmethod
    def of(cls, picture: Picture, number: int, time: float, rotation: int = 0) -> "Frame":
        return cls(to_pixels(picture).turned(rotation), number, time)

    def doubt_about(self, area: Area | None) -> str | None:
        """Why that part of it cannot be judged."""
        return self.doubt or (None if self.shift.shows(area) else OUT_OF_PICTURE)
