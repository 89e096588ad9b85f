"""Following a camera that moves: what it sees, known by its landmarks, and its frames put back in place."""

import hashlib
import logging
import math
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from PIL import Image

from edge_fsdil.cameras.address import CameraSettings
from edge_fsdil.cameras.landmarks import FEWEST_LANDMARKS, GRID, MIDDLE, SMALLEST_SHIFT, Landmarks, Packed, mended
from edge_fsdil.core.arrays import Array, evenly
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.files import make_private_folder, write_atomically, writing
from edge_fsdil.core.names import name_key
from edge_fsdil.core.paths import LANDMARKS_FOLDER
from edge_fsdil.pictures.frame import MOVED, TORN, WAY_OUT, Frame, Shift, mapped
from edge_fsdil.pictures.likeness import THUMBNAIL_SIZE, is_unchanged
from edge_fsdil.pictures.pixels import Box, Pixels, opencv
from edge_fsdil.pictures.region import Area, parse_area, turned_points

_MOST_TIED, _MOST_ASSUMED = 6, 2
_FURTHEST, _FURTHEST_WHOLE = 0.25, 0.4  # that the picture's middle is followed, with regions and without
_WELL_KNOWN = 0.25  # the share of a set of landmarks that is found again
_REFERENCES, _PROBED = 3, 6  # of a lesson's pictures; those that tell whether the rest are worth decoding
_MARGIN = 3  # pixels, for the interpolation
_NEWS = 0.015  # a shift that is worth a line in the log
_CHECK_SECONDS = 0.4
_STILL_SECONDS = 30.0  # before a scene that is not recognised is taken for another light
_LEARN_SECONDS, _SAVE_SECONDS = 600.0, 60.0

_Shift = Annotated[tuple[Annotated[float, msgspec.Meta(ge=-10, le=10)], ...], msgspec.Meta(min_length=8, max_length=8)]

log = logging.getLogger(__name__)


class _Stored(msgspec.Struct):
    """Release 0.3 wrote the first three, and landmarks without codes. The next frame gives new ones, at that shift."""

    rotation: int
    source: int  # a checksum of the address that the shifts were seen at
    shift: _Shift
    accepted: _Shift = tuple(Shift())
    tied_sets: Annotated[list[Packed], msgspec.Meta(max_length=_MOST_TIED)] = []
    assumed_sets: Annotated[list[Packed], msgspec.Meta(max_length=_MOST_ASSUMED)] = []
    moved_regions: list[tuple[Any, Any]] = []


def landmarks_file(folder: Path, camera: str) -> Path:
    return folder / LANDMARKS_FOLDER / f"{hashlib.sha256(name_key(camera).encode()).hexdigest()[:16]}.json"


class Sighting(NamedTuple):
    seen: Landmarks
    shift: Shift | None = None  # None if the scene was not recognised
    matched: Array = np.zeros((0, 2))  # where landmarks were found again
    is_tied: bool = False
    is_well_known: bool = False
    is_torn: bool = False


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
        matrix = Shift(x=-low[0], y=-low[1]).matrix @ self._matrix @ Shift(x=left, y=top).matrix
        return cv2.warpPerspective(source, matrix, (right - left, bottom - top), flags=flags, borderMode=border)


class Scene:
    """There is a set of landmarks for each light, all in the camera's first position. Other scenes are left alone.

    A set is tied to the first if an earlier one was recognised in its frame. Else its place is only assumed, as when
    a camera switches to infrared. A site's camera keeps them in a small file, which several processes share.
    """

    def __init__(self, file: Path | None = None, camera: CameraSettings | None = None, regions: Sequence[Area] = ()):
        self.file, self.regions, self.rotation = file, regions, camera.rotation if camera else 0
        self.is_recording = bool(camera and camera.address.kind == "file")
        self.is_read_only = False
        self.tied: list[Landmarks] = []
        self.assumed: list[Landmarks] = []
        self.last = self.accepted = Shift()  # it is followed from the second
        self.moved_regions: dict[Area, Area] = {}  # for each that moved along with the camera, where it first lay
        self._source = zlib.crc32(f"{camera.address} {camera.rotation}".encode()) if camera else 0
        self._stamp = 0  # of the file, when it was last read or written
        self.load()

    def is_known(self) -> bool:
        self.load()
        return bool(self.tied)

    def is_too_far(self, shift: Shift) -> bool:
        way = np.abs(shift.moved(MIDDLE) - self.accepted.moved(MIDDLE)).max()
        return bool(way > (_FURTHEST if self.regions else _FURTHEST_WHOLE))

    def sighting(self, pixels: Pixels, last: Shift) -> Sighting:
        grey = self._grey(pixels)
        found = self._search(Landmarks.of(grey, self.rotation), _aspect(pixels), last)
        if self.tied and (seam := mended(grey)):  # which alone is no tear: a brick wall has many
            after = self._search(Landmarks.of(seam[0], self.rotation), _aspect(pixels), last)
            before = found if found.shift else self._search(found.seen, _aspect(pixels), after.shift or last)
            rows = turned_points(after.matched, -self.rotation)[:, 1] * GRID
            above = (rows < seam[1]).sum() / max(len(rows), 1)
            is_joined = 0.1 < above < 0.9  # else mending only shifted the picture
            return found._replace(is_torn=bool(is_joined) and len(after.matched) > 1.15 * len(before.matched))
        return found

    def placed(self, frame: Frame, shift: Shift, is_torn: bool) -> Frame:
        """With the reason, if it cannot be judged."""
        doubt = TORN if is_torn else None
        if self.is_too_far(shift):
            doubt = MOVED
        if shift == Shift() and not doubt:
            return frame
        return replace(frame, pixels=ShiftedPixels(frame.pixels, shift), shift=shift, doubt=doubt)

    def steady(self, frame: Frame) -> Frame:
        """For a picture that stands alone."""
        if not self.is_known():
            return frame
        found = self.sighting(frame.pixels, Shift())
        return self.placed(frame, found.shift or Shift(), found.is_torn)

    def add(self, landmarks: Landmarks, is_tied: bool = False) -> bool:
        """Whether there were enough. The first set stays, and of the others the oldest makes room."""
        landmarks = landmarks.outside(self.regions)
        if len(landmarks.points) < FEWEST_LANDMARKS:
            return False
        if is_tied or not self.tied:
            self.tied = [*self.tied[:1], *self.tied[1:][2 - _MOST_TIED :], landmarks]
        else:
            self.assumed = [*self.assumed[1 - _MOST_ASSUMED :], landmarks]
        self.save()
        return True

    def learn_from(self, picture_at: Callable[[int], Pixels], labels: Array) -> None:
        """Come to know a lesson's pictures, if they are new and of one scene. Its place is the middle of theirs."""
        seen: dict[int, Landmarks] = {}
        for chosen in (evenly(len(labels), _PROBED), np.arange(len(labels))):
            for at in {*chosen.tolist()} - seen.keys():
                pixels = picture_at(at)
                seen[at], aspect = Landmarks.of(self._grey(pixels), self.rotation), _aspect(pixels)
            references = (seen[chosen[at]].outside(self.regions) for at in evenly(len(chosen), _REFERENCES))
            tries = [(own, {at: own.find_in(seen[at], aspect, Shift()) for at in seen}) for own in references]
            reference, tried = max(tries, key=lambda each: sum(map(bool, each[1].values())))
            found = {at: each for at, each in tried.items() if each}
            if len(found) < max(2, 0.6 * len(seen)):
                return
        if self.is_known() and self._search(reference, aspect, Shift()).shift is not None:
            return
        shifts, classes = np.array([each.shift for each in found.values()]), labels[[*found]]
        if not self.regions and _tell_classes_apart(shifts, classes):
            return
        middle = Shift(*np.median(shifts, axis=0).tolist())
        has_stayed = np.bincount(np.concatenate([each.which for each in found.values()])) > len(found) / 4
        self.add(reference.part(np.flatnonzero(has_stayed)).moved(middle))  # and so nothing of what passed by

    def load(self) -> bool:
        """Whether the file is news, since another process wrote it or the owner deleted it. A damaged one is empty."""
        if self.file is None or (stamp := _stamp_of(self.file)) == self._stamp:
            return False
        try:
            stored = msgspec.json.decode(self.file.read_bytes(), type=_Stored)
            turn, is_same = self.rotation - stored.rotation, stored.source == self._source
            self.tied = [Landmarks.unpack(own, turn) for own in stored.tied_sets]
            self.assumed = [Landmarks.unpack(own, turn) for own in stored.assumed_sets]
            self.last, self.accepted = (Shift(*own) if is_same else Shift() for own in (stored.shift, stored.accepted))
            self.moved_regions = {parse_area(new): parse_area(old) for new, old in stored.moved_regions}
        except (OSError, ValueError, msgspec.DecodeError, EdgeFsdilError):
            self._clear()
            self.moved_regions = {}
        self._stamp = stamp
        return True

    def save(self) -> None:
        """On a disk that is full or read-only, they last until the process ends."""
        with suppress(EdgeFsdilError):
            self._write()

    def forget(self) -> None:
        """Where the camera is now becomes its place."""
        self._clear()
        self._write()

    def _clear(self) -> None:
        self.tied, self.assumed = [], []
        self.last = self.accepted = Shift()

    def _write(self) -> None:
        if self.file is None or self.is_read_only:
            return
        tied, assumed = [own.pack() for own in self.tied], [own.pack() for own in self.assumed]
        moved = [*self.moved_regions.items()]
        stored = _Stored(self.rotation, self._source, self.last, self.accepted, tied, assumed, moved)
        with writing(self.file):
            make_private_folder(self.file.parent)
            write_atomically(self.file, msgspec.json.encode(stored))
        self._stamp = _stamp_of(self.file)

    def _grey(self, pixels: Pixels) -> Array:
        return pixels.turned(-self.rotation).grey(GRID)

    def _search(self, seen: Landmarks, aspect: float, last: Shift) -> Sighting:
        best = Sighting(seen)
        for is_tied, sets in ((True, self.tied), (False, self.assumed)):
            for own in (each.outside(self.regions) for each in sets if not best.is_well_known):
                if (found := own.find_in(seen, aspect, last)) and len(found.which) > len(best.matched):
                    matched = found.shift.moved(own.points[found.which])
                    best = Sighting(seen, found.shift, matched, is_tied, len(matched) >= _WELL_KNOWN * len(own.points))
            if best.shift:
                break
        return best


class Position:
    """A camera's shift over time, safe across threads. It changes only on sure evidence from all over the picture."""

    def __init__(self, scene: Scene, camera: str, is_live: bool = True) -> None:
        """Of a recording, nothing is stored."""
        self.lock, self.scene, self._camera, self.may_begin = threading.RLock(), scene, camera, True
        self._is_live = is_live and not scene.is_recording
        scene.is_read_only = not self._is_live
        self._learned_at, self._saved_at, self._told = -math.inf, -math.inf, 0.0
        self.restart()
        if self._is_live:
            self._move(scene.last)

    @property
    def is_too_far(self) -> bool:
        return self.scene.is_too_far(self.shift)

    def watch(self, edited: Scene, camera: str, has_views: bool, may_begin: bool) -> None:
        """Follow an edit of the site. Until it `may_begin`, the owner is still aiming the camera."""
        self._camera, self.may_begin = camera, may_begin
        self.scene.file, self.scene.regions = edited.file, edited.regions
        if self._is_live and edited.is_known() and not has_views:  # the next is drawn on the picture as it is
            with self.lock, suppress(EdgeFsdilError):
                self.restart()
                self.scene.forget()

    def restart(self) -> None:
        """For frames that have nothing to do with those before."""
        self.shift, self._is_torn, self._was_tied = Shift(), False, False
        self._checked_at = self._compared_at = -math.inf
        self._thumbnail: Array | None = None
        self._strange: tuple[float, Landmarks] | None = None  # since when an unrecognised scene has kept still

    def steady(self, frame: Frame) -> Frame:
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


def _stamp_of(file: Path) -> int:
    with suppress(OSError):
        return file.stat().st_mtime_ns
    return 0


def _aspect(pixels: Pixels) -> float:
    return pixels.size[0] / pixels.size[1]


def _tell_classes_apart(shifts: Array, labels: Array) -> bool:
    """As where a sliding door fills the picture. One class alone cannot show that they do not."""
    spread, classes = shifts.var(axis=0).sum(), np.unique(labels)
    within = sum(shifts[labels == each].var(axis=0).sum() * (labels == each).mean() for each in classes)
    return len(classes) < 2 or bool(spread > SMALLEST_SHIFT**2 and within < spread / 5)
