"""The watched part of a frame."""

from typing import NamedTuple

from edge_fsdil.core.errors import EdgeFsdilError

_ROUNDING = 1e-6


class Region(NamedTuple):
    """Fractions of the frame, from its top left corner."""

    x: float
    y: float
    width: float
    height: float

    @classmethod
    def parse(cls, value: "str | tuple[float, ...] | list[float]") -> "Region":
        try:
            x, y, width, height = map(float, value.split(",") if isinstance(value, str) else value)
            inside = min(x, y) >= 0 and min(width, height) > 0
            if inside and x + width <= 1 + _ROUNDING and y + height <= 1 + _ROUNDING:
                return cls(x, y, width, height)
        except ValueError:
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
