"""When a camera's next frame is wanted, so that the others can stay undecoded."""

import math
import threading
import time
from collections.abc import Generator

from edge_fsdil.pictures.pixels import Pixels

_IDLE_SECONDS = 1e9  # for ever, but a time that can be waited for

# A reader yields once for each frame that the camera gives: None, unless the frame is wanted.
Reader = Generator[Pixels | None, None, None]


class FrameSchedule:
    def __init__(self, fps: float | None) -> None:
        self._interval = 1 / fps if fps else 0.0
        self.is_idle = False  # after the first frame, only those that are asked for are wanted
        self.rests_until = -math.inf  # a camera that is not being asked is not late
        self.closed = threading.Event()
        self._due = self._hurried_until = -math.inf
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
        was_idle, self.is_idle = self.is_idle, is_idle
        if was_idle and not is_idle:
            self.restart()
        elif is_idle and not was_idle:
            self._due += _IDLE_SECONDS  # a first frame stays due

    def hurry(self, seconds: float) -> None:
        """Every frame is wanted for this long."""
        self._hurried_until = time.monotonic() + seconds
        self._changed.set()

    def rest(self, at_least: float) -> None:
        """For a camera that is polled: until the next frame is wanted."""
        earliest = time.monotonic() + at_least
        while not self.closed.is_set():
            earliest = max(earliest, time.monotonic())  # or one that is woken would seem late by its whole rest
            self.rests_until = earliest if self.is_hurried else max(earliest, self._due)
            if not self._changed.wait(max(0.0, self.rests_until - time.monotonic())):
                return
            self._changed.clear()

    def close(self) -> None:
        self.closed.set()
        self._changed.set()
