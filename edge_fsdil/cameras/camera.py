"""A live camera: a thread drains it, keeps only the newest frame and reconnects for as long as it takes."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path

from edge_fsdil.cameras import devices
from edge_fsdil.cameras.address import OPEN_SECONDS, CameraSettings, LoginError
from edge_fsdil.cameras.schedule import FrameSchedule, Reader
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.pictures.frame import Frame
from edge_fsdil.pictures.likeness import THUMBNAIL_SIZE, is_blank
from edge_fsdil.pictures.pixels import Pixels
from edge_fsdil.pictures.video import recording_frames

_RETRY_SECONDS = 1.0
_MOST_LOGIN_RETRY_SECONDS = 300.0
_KEYFRAME_SECONDS = 120.0  # the longest wait for the first one
_HURRY_SECONDS = 1.0  # whoever asks for a fresh frame usually asks for more
_RATE_SECONDS = 2.0
_USUAL_FPS = {"homeassistant": 2.0, "frigate": 2.0}  # each picture costs such a server work
_FROZEN_SECONDS, _FROZEN_PERIODS = 60.0, 3  # the same file for this long, and for this many of the camera's own periods


class Camera:
    """Never blocks or fails when it is made. It calls `on_news` from its threads for a frame, a loss or the end."""

    def __init__(
        self,
        settings: CameraSettings,
        on_news: Callable[[], None] = lambda: None,
        steady: Callable[[Frame], Frame] = lambda frame: frame,
    ) -> None:
        self.settings, self.address = settings, settings.address
        self.latest: Frame | None = None  # None while the camera is not available
        self.trouble: EdgeFsdilError | None = None  # why it is lost
        self.ended = False  # only a recording ends; its last frame stays in `latest`
        self.fps: float | None = None  # the camera's own rate, however few frames are looked at
        self._on_news, self._steady = on_news, steady
        self.schedule = FrameSchedule(settings.fps or _USUAL_FPS.get(self.address.scheme))
        self._changed = threading.Condition()
        self._count = 0
        self._checksum, self._renewed, self._period = -1, math.inf, 0.0  # of the last file that differed
        self._rate_mark: tuple[float, int] | None = None
        self._failure: EdgeFsdilError | None = None  # of the last connection; a short gap is no loss yet
        self._deadline = time.monotonic() + self._opening_seconds()
        self._in_hardware = self.address.scheme.startswith("rtsp") and devices.decodes_in_hardware()
        if self._in_hardware or self.address.kind == "csi":
            devices.keep_plugins_off_stdout()
        self._reader = threading.Thread(target=self._run, name="camera", daemon=True)
        self._reader.start()
        threading.Thread(target=self._watch, name="camera watchdog", daemon=True).start()

    @property
    def is_lost(self) -> bool:
        """It failed to open, or gave nothing within its timeout. False while it first opens."""
        return self.trouble is not None

    def wait_until_open(self) -> None:
        with self._changed:
            while self.latest is None:
                self._raise_if_over()
                self._changed.wait()

    def fresh_frame(self) -> Frame:
        """A frame that arrives after this call, whatever `fps` is."""
        with self._changed:
            arriving = self._count + (self.latest is not None)  # the next one may be half decoded already
            while not (self.latest and self.latest.number >= arriving):
                self._raise_if_over()
                self.schedule.hurry(_HURRY_SECONDS)
                self._changed.wait(_HURRY_SECONDS / 2)
            return self.latest

    def one_fresh_frame(self) -> Frame:
        """After which a camera that is polled rests again."""
        try:
            return self.fresh_frame()
        finally:
            self.schedule.hurry(0)

    def close(self) -> None:
        self.schedule.close()
        with self._changed:
            self._changed.notify_all()
        # A device must be free before anyone opens it again. A silent connection can time out by itself.
        self._reader.join(OPEN_SECONDS + 1 if self.address.kind in ("usb", "csi") or self._in_hardware else 0.5)

    def _raise_if_over(self) -> None:
        if self.trouble is not None:
            raise EdgeFsdilError(self.trouble.cause, self.trouble.next_step)
        if self.ended:
            raise self.address.unavailable("ended too soon", "Use a longer one, or --from DIR.")
        if self.schedule.closed.is_set():
            raise self.address.unavailable("has been closed", "Try again.")

    def _opening_seconds(self) -> float:
        return self.settings.open_seconds + self.settings.read_seconds + self.settings.warmup + 1

    def _run(self) -> None:
        pause = 0.0
        while not self.schedule.closed.wait(pause):
            count = self._count
            try:
                if self.address.kind == "file":
                    return self._play()
                self._read_until_lost()
            except EdgeFsdilError as error:
                self._fail(error)
            except Exception as error:  # its text may hold the password
                self._fail(self.address.unavailable(f"could not be read ({type(error).__name__})"))
            is_login = isinstance(self._failure, LoginError) and self._count == count  # a busy camera may say 401 too
            pause = min(2 * max(pause, _RETRY_SECONDS), _MOST_LOGIN_RETRY_SECONDS) if is_login else _RETRY_SECONDS

    def _play(self) -> None:
        """A recording stands in for a camera, in its own time."""
        started = None
        with closing(recording_frames(Path(self.address.target))) as frames:
            for frame in frames:
                started = started or time.monotonic()
                self.schedule.rests_until = started + (frame.offset or 0)
                if self.schedule.closed.wait(max(0.0, self.schedule.rests_until - time.monotonic())):
                    return
                is_wanted = self.schedule.is_due()
                if is_wanted:
                    self.schedule.served()
                self._take(frame.pixels if is_wanted else None, frame.offset)
        with self._changed:
            self.ended = True
            self._changed.notify_all()
        self._on_news()

    def _read_until_lost(self) -> None:
        started, has_picture = time.monotonic(), False
        self.schedule.restart()
        with closing(self._connect(self.schedule)) as reader:
            for pixels in reader:
                if self.schedule.closed.is_set():
                    return
                has_picture = has_picture or pixels is not None
                if pixels is not None and self._is_frozen(pixels):
                    self._freeze()
                elif has_picture:
                    self._take(pixels)
                elif time.monotonic() - started > _KEYFRAME_SECONDS:
                    raise self.address.unavailable("sends no keyframe", "Shorten its keyframe interval.")
                elif self._count == 0:  # it is sending, and only a keyframe is missing
                    self._deadline = time.monotonic() + self._opening_seconds()
        raise self.address.silent(self._count > 0)

    @cached_property
    def _connect(self) -> Callable[[FrameSchedule], Reader]:
        """Each library is imported only for the cameras that need it."""
        if self.address.kind != "stream":
            return partial(devices.read_device, self.settings)
        if self.address.scheme.startswith("rtsp"):
            from edge_fsdil.cameras.streams import read_rtsp

            return partial(read_rtsp, self.settings)
        from edge_fsdil.cameras.hubs import HUB_CAMERAS
        from edge_fsdil.cameras.web_cameras import WebCamera

        return HUB_CAMERAS.get(self.address.scheme, WebCamera)(self.settings).read

    def _is_frozen(self, pixels: Pixels) -> bool:
        """A sensor's noise makes each file differ, unless it sees nothing at all."""
        if pixels.checksum is None or self.address.scheme == "homeassistant":  # many renew a picture only on an event
            return False
        age = time.monotonic() - self._renewed
        if pixels.checksum != self._checksum:
            self._checksum, self._renewed, self._period = pixels.checksum, time.monotonic(), age
            return False
        is_old = age > max(_FROZEN_SECONDS, self.settings.timeout, _FROZEN_PERIODS * self._period)
        return is_old and not is_blank(pixels.crop(None, THUMBNAIL_SIZE))

    def _freeze(self) -> None:
        frozen = self.address.unavailable(
            "keeps sending the very same picture",
            "Restart it. If it only renews its picture seldom, raise `camera_timeout` above that time.",
        )
        if str(self.trouble) != str(frozen):  # a loss asks for the next frame at once
            self._lose(frozen)

    def _take(self, pixels: Pixels | None, offset: float | None = None) -> None:
        turned = pixels.turned(self.settings.rotation) if pixels else None
        frame = self._steady(Frame(turned, self._count, time.time(), offset)) if turned else None
        now = time.monotonic()
        with self._changed:
            self._deadline, self._failure = now + self.settings.timeout, None
            since, count = self._rate_mark = self._rate_mark or (now, self._count)
            if now - since >= _RATE_SECONDS:
                self.fps, self._rate_mark = round((self._count - count) / (now - since), 1), (now, self._count)
            self._count += 1
            if frame is None:
                return
            self.latest, self.trouble = frame, None
            self._changed.notify_all()
        self._on_news()

    def _fail(self, failure: EdgeFsdilError) -> None:
        if self._failure is None:  # from here on only a frame gains it time
            self._deadline = max(self._deadline, self.schedule.rests_until + self.settings.timeout)
        self._failure = failure
        if self.latest is None:
            self._lose(failure)

    def _lose(self, trouble: EdgeFsdilError) -> None:
        with self._changed:
            is_news = not self.is_lost
            self.trouble, self.latest, self.fps, self._rate_mark = trouble, None, None, None
            self.schedule.restart()
            self._changed.notify_all()
        if is_news and not self.schedule.closed.is_set():
            self._on_news()

    def _watch(self) -> None:
        """The reader may be stuck inside a driver, so another thread notices the silence."""
        left, timeout = 0.0, self.settings.timeout
        while not self.schedule.closed.wait(min(left, timeout)) and not self.ended:
            rested = -math.inf if self._failure else self.schedule.rests_until + timeout
            left = max(self._deadline, rested) - time.monotonic()
            if left <= 0:
                if not self.is_lost:
                    self._lose(self._failure or self.address.silent(self._count > 0))
                left = math.inf
