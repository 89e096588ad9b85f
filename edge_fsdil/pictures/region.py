"""The watched part of a frame: a rectangle, or four corners that are straightened into one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.errors import EdgeFsdilError

_ROUNDING = 1e-6

Point = tuple[float, float]


class Region(NamedTuple):
    """Fractions of the frame, from its top left corner."""

    x: float
    y: float
    width: float
    height: float

    @classmethod
    def parse(cls, value: str | Sequence[float]) -> "Region":
        try:
            x, y, width, height = map(float, value.split(",") if isinstance(value, str) else value)
            inside = min(x, y) >= 0 and min(width, height) > 0
            if inside and x + width <= 1 + _ROUNDING and y + height <= 1 + _ROUNDING:
                return cls(x, y, width, height)
        except (TypeError, ValueError):
            pass
        raise EdgeFsdilError(
            f"The region {value!r} is not a box inside the frame.",
            "Give x,y,w,h as fractions between 0 and 1, such as 0.25,0.1,0.5,0.8.",
        )

    def box(self, frame_width: int, frame_height: int) -> tuple[int, int, int, int]:
        """Left, top, right and bottom in pixels; never empty."""
        left = min(round(self.x * frame_width), frame_width - 1)
        top = min(round(self.y * frame_height), frame_height - 1)
        right = min(max(round((self.x + self.width) * frame_width), left + 1), frame_width)
        bottom = min(max(round((self.y + self.height) * frame_height), top + 1), frame_height)
        return left, top, right, bottom

    def __str__(self) -> str:
        return ",".join(f"{value:g}" for value in self)


class Quad(NamedTuple):
    """Corners as fractions of the frame, clockwise."""

    top_left: Point
    top_right: Point
    bottom_right: Point
    bottom_left: Point

    @classmethod
    def parse(cls, value: Sequence[Sequence[float]]) -> "Quad":
        """The corners may come in any order."""
        try:
            points = [(float(x), float(y)) for x, y in value]
        except (TypeError, ValueError):
            points = []
        if len(points) != 4 or not all(0 <= part <= 1 + _ROUNDING for point in points for part in point):
            raise EdgeFsdilError(
                f"The region {value!r} is not four corners inside the frame.",
                "Give each corner as [x, y], in fractions between 0 and 1.",
            )
        middle_x, middle_y = (math.fsum(parts) / 4 for parts in zip(*points, strict=True))
        points.sort(key=lambda point: math.atan2(point[1] - middle_y, point[0] - middle_x))
        sides = [complex(*points[(index + 1) % 4]) - complex(*points[index]) for index in range(4)]
        if any((sides[index - 1].conjugate() * sides[index]).imag <= _ROUNDING**2 for index in range(4)):
            raise EdgeFsdilError(
                f"The corners {value!r} do not span a four-sided shape.",
                "Move the corner that lies on or inside the triangle of the other three.",
            )
        # The top is the side that, with the one opposite it, runs most nearly from left to right.
        across = [sides[index] - sides[index - 2] for index in range(4)]
        first = max(range(4), key=lambda index: across[index].real / abs(across[index]))
        return cls(*points[first:], *points[:first])

    def box(self, frame_width: int, frame_height: int) -> tuple[int, int, int, int]:
        """Left, top, right and bottom of the pixels around the corners."""
        xs, ys = zip(*self, strict=True)
        return Region(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)).box(frame_width, frame_height)

    def __str__(self) -> str:
        return " ".join(f"{x:g},{y:g}" for x, y in self)


Area = Region | Quad


def corners_of(area: Area) -> Quad:
    if isinstance(area, Quad):
        return area
    x, y, width, height = area
    return Quad((x, y), (x + width, y), (x + width, y + height), (x, y + height))


def within(area: Area | None, part: Region | None) -> Area | None:
    """A part of the straightened area, as one of the frame."""
    if area is None or part is None:
        return area or part
    if isinstance(area, Region):
        corner = area.x + part.x * area.width, area.y + part.y * area.height
        return Region(*corner, part.width * area.width, part.height * area.height)
    first, across, last, down = np.c_[area, np.ones(4)]
    weights = np.linalg.solve(np.c_[across, down, first], last)  # of the perspective that straightens it
    origin = -weights[2] * first
    axes = np.array([weights[0] * across - origin, weights[1] * down - origin])
    corners = origin + np.array(corners_of(part)) @ axes
    return Quad(*map(tuple, (corners[:, :2] / corners[:, 2:]).tolist()))


def turned_points(points: Array, degrees: int) -> Array:
    """Where [count, 2] lie once the frame is turned clockwise by that much more."""
    for _ in range(degrees % 360 // 90):
        points = np.stack([1 - points[:, 1], points[:, 0]], axis=1)
    return points


def written_area(corners: Array, digits: int = 9) -> list[Any]:
    """As site.toml has it: a rectangle where the corners make one. What lies beyond the frame is cut off."""
    corners = corners.clip(0, 1).round(digits)
    is_upright = len(set(corners[:, 0])) == len(set(corners[:, 1])) == 2
    numbers = np.r_[corners.min(axis=0), np.ptp(corners, axis=0)] if is_upright else corners
    return list(numbers.round(digits).tolist())


def parse_area(value: Any) -> Area:
    """x, y, width and height, or four corners."""
    has_corners = isinstance(value, list | tuple) and any(isinstance(part, list | tuple) for part in value)
    return Quad.parse(value) if has_corners else Region.parse(value)
