"""A camera's position over time. Its frames are put back to where they were when it was taught.

A shift is believed only on sure evidence from all over the picture. Without any, the last one stands.
"""

import logging
import math
import threading
import time
from contextlib import suppress

import numpy as np

from edge_fsdil.cameras.landmarks import Landmarks
from edge_fsdil.core.arrays import Array
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.pictures.frame import WAY_OUT, Frame
from edge_fsdil.pictures.likeness import THUMBNAIL_SIZE, is_unchanged
from edge_fsdil.pictures.pixels import Pixels
from edge_fsdil.pictures.shift import Shift
from edge_fsdil.site.config import Setup

_NEWS = 0.015  # a shift that is worth a line in the log
_CHECK_SECONDS = 0.4
_STILL_SECONDS = 30.0  # before a scene that is not recognised is taken for another light
_LEARN_SECONDS, _SAVE_SECONDS = 600.0, 60.0

log = logging.getLogger(__name__)


class Position:
    """Safe across threads."""

    def __init__(self, setup: Setup, camera: str, is_live: bool = True) -> None:
        """Of a recording, nothing is stored."""
        self.lock, self.scene = threading.RLock(), setup.scene(camera)
        self._is_live = self.scene.is_stored = is_live and setup.cameras[camera].address.kind != "file"
        self._learned_at, self._saved_at, self._told = -math.inf, -math.inf, 0.0
        self.watch(setup, camera, may_begin=True)
        self.restart()
        if self._is_live:
            self._move(self.scene.last)

    @property
    def is_too_far(self) -> bool:
        return self.scene.is_too_far(self.shift)

    def watch(self, setup: Setup, camera: str, may_begin: bool) -> None:
        """Follow an edit. Until it `may_begin`, the owner is still aiming the camera."""
        now = setup.scene(camera)
        self._camera, self.may_begin, self.scene.file, self.scene.regions = camera, may_begin, now.file, now.regions
        if self._is_live and now.is_known() and not setup.views_of(camera):  # the next is drawn on the picture as it is
            with suppress(EdgeFsdilError):
                self.scene.forget()

    def restart(self) -> None:
        """For frames that have nothing to do with those before."""
        self.shift, self._is_torn, self._was_tied = Shift(), False, False
        self._checked_at = self._compared_at = -math.inf
        self._thumbnail: Array | None = None
        self._strange: tuple[float, Landmarks] | None = None  # since when an unrecognised scene has kept still

    def steady(self, frame: Frame, clock: float | None = None) -> Frame:
        if clock is None:
            clock = time.monotonic() if frame.offset is None else frame.offset
        with self.lock:
            if not 0 <= clock - self._checked_at < _CHECK_SECONDS or self._is_torn:
                self._check(frame.pixels, clock)
            return self.scene.placed(frame, self.shift, self._is_torn)

    def _check(self, pixels: Pixels, clock: float) -> None:
        self._checked_at, scene = clock, self.scene
        if scene.load():
            self.shift, self._thumbnail = scene.last if self._is_live else Shift(), None
        # Without a region, only a lesson can tell the scene from what is watched.
        if scene.tied or (self.may_begin and scene.regions):
            small = pixels.grey(THUMBNAIL_SIZE).astype(np.int16)
            is_recent = 0 <= clock - self._compared_at < _STILL_SECONDS
            if self._thumbnail is None or not (is_recent and is_unchanged(self._thumbnail, small)):
                self._thumbnail, self._compared_at = small, clock
                self._compare(pixels, clock)
            if self._is_live and self.shift != scene.last and clock - self._saved_at > _SAVE_SECONDS:
                self._saved_at, scene.last = clock, self.shift
                scene.save()

    def _compare(self, pixels: Pixels, clock: float) -> None:
        """A frame that shows something new gives a set of landmarks."""
        found = self.scene.sighting(pixels, self.shift)
        self._is_torn = found.is_torn
        if found.is_torn:
            return
        was_tied, self._was_tied = self._was_tied, found.is_tied
        if found.shift is None:
            if not self._strange or not self._strange[1].find_in(found.seen, 1, Shift()):
                self._strange = clock, found.seen
            is_new = not self.scene.tied or clock - self._strange[0] >= _STILL_SECONDS
        else:
            if found.shift != self.shift and found.is_tied and not was_tied:  # unseen, so their places may be wrong
                self.scene.assumed = []
            self._move(found.shift)
            self._strange = None
            is_new = found.is_tied and not found.is_well_known and clock - self._learned_at > _LEARN_SECONDS
        if is_new and not self.is_too_far:
            self.scene.last = self.shift
            if self.scene.add(found.seen.moved(self.shift.undone()), found.is_tied):
                self._learned_at, self._strange = clock, None

    def _move(self, shift: Shift) -> None:
        was_too_far, self.shift = self.is_too_far, shift
        size = shift.distance(self.scene.accepted)
        if self._is_live and self.is_too_far and not was_too_far:
            log.warning("The camera %r has moved by %.0f%%. %s", self._camera, 100 * size, WAY_OUT)
        elif self._is_live and not self.is_too_far and (was_too_far or abs(size - self._told) > _NEWS):
            self._told = size
            log.info("The camera %r is %.0f%% off its place, and its regions follow.", self._camera, 100 * size)
