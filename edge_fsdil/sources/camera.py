"""A live camera: a thread drains it, keeps only the newest frame and reconnects for as long as it takes."""

import logging
import threading
import time
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.sources.address import CameraAddress
from edge_fsdil.sources.newest import Newest
from edge_fsdil.sources.video import OPEN_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS, open_capture, opencv, unavailable

_RETRY_SECONDS = 1.0
_SETTLING_FRAMES = 5
_BACKLOG_SECONDS = 0.2

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Frame:
    pixels: Array  # [height, width, 3], BGR
    number: int  # counts every frame the camera gave, skipped or not
    time: float  # Unix seconds


class FrameSource(Protocol):
    """A camera of our own, or one borrowed from a running process."""

    @property
    def address(self) -> CameraAddress: ...

    def fresh_frame(self) -> Frame:
        """A frame that arrives after this call."""

    def close(self) -> None: ...


class Camera:
    def __init__(self, address: CameraAddress, warmup_seconds: float = 2.0) -> None:
        self.address = address
        self.frames: Newest[Frame] = Newest()
        self._warmup_seconds = warmup_seconds
        self._count, self._last_new = 0, 0.0
        self._failure: EdgeFsdilError | None = None
        self._stop = threading.Event()
        self._reader = threading.Thread(target=self._run, name="camera", daemon=True)
        self._reader.start()
        try:
            if self.frames.after(None, OPEN_TIMEOUT_SECONDS + READ_TIMEOUT_SECONDS + warmup_seconds) is None:
                raise self._failure or unavailable(address, "gives no frames")
        except BaseException:
            self.close()
            raise

    def fresh_frame(self) -> Frame:
        frame = self.frames.after(self.frames.item, READ_TIMEOUT_SECONDS)
        if frame is not None:
            return frame
        if self.address.kind == "file":
            raise EdgeFsdilError(f"The video {self.address} ended too soon.", "Use a longer one, or --from DIR.")
        raise unavailable(self.address, "has stopped giving frames")

    def close(self) -> None:
        # Releasing a capture while another thread reads it crashes OpenCV, so the reader does it.
        self._stop.set()
        self._reader.join(OPEN_TIMEOUT_SECONDS + 1)

    def _run(self) -> None:
        try:
            while not self._stop.is_set():
                try:
                    self._read_until_lost()
                except EdgeFsdilError as error:
                    self._failure = error
                if self._count == 0 or self.address.kind == "file":
                    return
                self._stop.wait(_RETRY_SECONDS)
        finally:
            self.frames.close()

    def _read_until_lost(self) -> None:
        cv2 = opencv()
        capture = open_capture(self.address)
        try:
            if self.address.kind == "file":
                self._play(capture, 1 / (capture.get(cv2.CAP_PROP_FPS) or 30))
                return
            self._warm_up(capture)
            while not self._stop.is_set() and self._take(capture):
                pass
        except cv2.error as error:
            log.debug("OpenCV failed on camera %s: %s", self.address, type(error).__name__)
        finally:
            capture.release()

    def _play(self, capture: Any, interval: float) -> None:
        due = time.monotonic()
        while self._take(capture):
            due += interval
            if self._stop.wait(max(0.0, due - time.monotonic())):
                return

    def _take(self, capture: Any) -> bool:
        received, pixels = capture.read()
        if not received:
            return False
        last = self.frames.item
        if (
            self.address.kind in ("usb", "csi")
            and last
            and np.array_equal(pixels, last.pixels)
            and np.ptp(pixels[::8, ::8], axis=(0, 1)).any()
        ):
            # An unplugged camera can repeat its last frame forever; a live sensor's noise never does.
            return time.monotonic() - self._last_new < READ_TIMEOUT_SECONDS and not self._stop.wait(0.01)
        self.frames.put(Frame(pixels, self._count, time.time()))
        self._count, self._last_new = self._count + 1, time.monotonic()
        return True

    def _warm_up(self, capture: Any) -> None:
        """Drop what piled up while opening, and go on until exposure is steady or time is up."""
        started = time.monotonic()
        levels: list[float] = []
        while (elapsed := time.monotonic() - started) < self._warmup_seconds and not self._stop.is_set():
            received, pixels = capture.read()
            if not received:
                return
            levels = [*levels[1 - _SETTLING_FRAMES :], float(pixels[::8, ::8].mean())]
            steady = len(levels) == _SETTLING_FRAMES and max(levels) - min(levels) <= 0.5 + 0.02 * max(levels)
            if elapsed > _BACKLOG_SECONDS and (steady or self.address.kind == "stream"):
                return
