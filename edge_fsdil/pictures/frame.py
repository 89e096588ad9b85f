"""One frame of a camera or a recording, and when the next is wanted, so that the others can stay undecoded."""

import math
import threading
import time
from collections.abc import Generator
from dataclasses import dataclass, field

from PIL import Image

from edge_fsdil.core.arrays import Array
from edge_fsdil.pictures.crops import Picture, to_pixels
from edge_fsdil.pictures.pixels import Color, Pixels
from edge_fsdil.pictures.region import Area
from edge_fsdil.pictures.shift import Shift

OPEN_SECONDS = 10.0  # for a camera to answer
LEAST_READ_SECONDS = 5.0  # without a frame, before connecting anew
MAX_FRAME_PIXELS = 34_000_000  # 8K; a camera's larger JPEG is decoded at a smaller scale
_IDLE_SECONDS = 1e9  # for ever, but a time that can be waited for
MOVED, OUT_OF_PICTURE, TORN = "the camera has moved", "the region has left the picture", "the picture is torn"
WAY_OUT = "Turn it back, or accept its new position on the page of `edge-fsdil serve`."

# A reader yields once for each frame that the camera gives: None, unless the frame is wanted.
Reader = Generator[Pixels | None, None, None]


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
    def of(cls, picture: Picture, number: int, time: float, rotation: int = 0, color: Color = "rgb") -> "Frame":
        return cls(to_pixels(picture, color).turned(rotation), number, time)

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.pixels.size

    def doubt_about(self, area: Area | None) -> str | None:
        """Why that part of it cannot be judged."""
        return self.doubt or (None if self.shift.shows(area) else OUT_OF_PICTURE)

    def crop(self, area: Area | None, size: int) -> Array:
        """uint8 RGB [size, size, 3], as `prepare` gives it."""
        return self.pixels.crop(area, size)

    def image(self) -> Image.Image:
        return self.pixels.image()


class Pace:
    def __init__(self, fps: float | None) -> None:
        self._interval = 1 / fps if fps else 0.0
        self.is_idle = False  # after the first frame, only those that are asked for are wanted
        self.rests_until = -math.inf  # a camera that is not being asked is not late
        self.is_closed = False
        self._due = -math.inf
        self._hurried_until = -math.inf
        self._changed = threading.Event()

    @property
    def interval(self) -> float:
        return _IDLE_SECONDS if self.is_idle else self._interval

    @property
    def is_hurried(self) -> bool:
        return time.monotonic() < self._hurried_until

    def is_due(self, within: float = 0.0) -> bool:
        return self.is_hurried or time.monotonic() + within >= self._due

    def served(self, restart: bool = False) -> None:
        """A frame went out. Lateness is made up for, so that the mean rate holds, unless the count restarts here."""
        now = time.monotonic()
        is_on_time = not restart and 0 <= now - self._due < self.interval
        self._due = (self._due if is_on_time else now) + self.interval

    def restart(self) -> None:
        """After a gap, the first frame is wanted."""
        self._due = -math.inf
        self._changed.set()

    def set_idle(self, is_idle: bool) -> None:
        if is_idle != self.is_idle:
            self.is_idle = is_idle
            self.served(restart=True) if is_idle and self._due > -math.inf else self.restart()

    def hurry(self, seconds: float) -> None:
        """Every frame is wanted for this long."""
        self._hurried_until = time.monotonic() + seconds
        self._changed.set()

    def rest(self, at_least: float) -> None:
        """For a camera that is polled: until the next frame is wanted."""
        earliest = time.monotonic() + at_least
        while not self.is_closed:
            self.rests_until = earliest if self.is_hurried else max(earliest, self._due)
            if not self._changed.wait(max(0.0, self.rests_until - time.monotonic())):
                return
            self._changed.clear()

    def close(self) -> None:
        self.is_closed = True
        self._changed.set()
