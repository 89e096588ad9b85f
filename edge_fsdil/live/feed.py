"""The camera's newest frame, cut and resized for the engine."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from edge_fsdil.core.arrays import Array
from edge_fsdil.sources.camera import Camera, Frame
from edge_fsdil.sources.newest import Newest

Prepare = Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class Ready:
    frame: Frame
    pixels: Array
    prepare_seconds: float


class Feed:
    """With `ahead`, a thread resizes the next frame while the engine runs. That pays only with a core to spare."""

    def __init__(self, camera: Camera, prepare: Prepare, ahead: bool) -> None:
        self._camera, self._prepare = camera, prepare
        self._frame: Frame | None = None
        self._taken: Ready | None = None
        self._ahead: Newest[Ready] | None = Newest() if ahead else None
        if self._ahead is not None:
            threading.Thread(target=self._work_ahead, args=(self._ahead,), name="resize", daemon=True).start()

    @property
    def ended(self) -> bool:
        return (self._ahead or self._camera.frames).closed

    def next(self, timeout: float) -> Ready | None:
        ready = self._ahead.after(self._taken, timeout) if self._ahead else self._make(timeout)
        self._taken = ready or self._taken
        return ready

    def _make(self, timeout: float) -> Ready | None:
        frame = self._camera.frames.after(self._frame, timeout)
        if frame is None:
            return None
        self._frame, started = frame, time.perf_counter()
        return Ready(frame, self._prepare(frame.pixels), time.perf_counter() - started)

    def _work_ahead(self, mailbox: Newest[Ready]) -> None:
        try:
            while (ready := self._make(1.0)) or not self._camera.frames.closed:
                if ready:
                    mailbox.put(ready)
        finally:
            mailbox.close()
