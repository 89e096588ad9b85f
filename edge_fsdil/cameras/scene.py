"""What one camera sees, known by its landmarks, and pictures of it put back in place. Others are left alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edge_fsdil.cameras.landmarks import FEWEST_LANDMARKS, GRID, SMALLEST_SHIFT, Landmarks, mended
from edge_fsdil.core.arrays import Array, evenly
from edge_fsdil.pictures.frame import MOVED, TORN, Frame
from edge_fsdil.pictures.pixels import Pixels
from edge_fsdil.pictures.region import Area, turned_points
from edge_fsdil.pictures.shift import MIDDLE, Shift, ShiftedPixels

MOST_TIED, MOST_ASSUMED = 6, 2

_FURTHEST, _FURTHEST_WHOLE = 0.25, 0.4  # that the picture's middle is followed, with regions and without
_WELL_KNOWN = 0.25  # the share of a set of landmarks that is found again
_REFERENCES, _PROBED = 3, 6  # of a lesson's pictures; those that tell whether the rest are worth decoding


class Sighting(NamedTuple):
    seen: Landmarks
    shift: Shift | None = None  # None if the scene was not recognised
    matched: Array = np.zeros((0, 2))  # where landmarks were found again
    is_tied: bool = False
    is_well_known: bool = False
    is_torn: bool = False


class Scene:
    """There is a set of landmarks for each light, all in the camera's first position.

    A set is tied to the first if an earlier one was recognised in its frame. Else its place is only assumed, as when
    a camera switches to infrared.
    """

    def __init__(self, rotation: int = 0, regions: Sequence[Area] = ()) -> None:
        self.rotation, self.regions = rotation, regions
        self.tied: list[Landmarks] = []
        self.assumed: list[Landmarks] = []
        self.accepted = Shift()  # from which it is followed

    def is_known(self) -> bool:
        return bool(self.tied)

    def is_too_far(self, shift: Shift) -> bool:
        way = np.abs(shift.moved(MIDDLE) - self.accepted.moved(MIDDLE)).max()
        return bool(way > (_FURTHEST if self.regions else _FURTHEST_WHOLE))

    def landmarks_of(self, pixels: Pixels) -> Landmarks:
        """Of a whole picture, which has been turned already."""
        return Landmarks.of(self._grey(pixels), self.rotation)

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
        doubt = MOVED if self.is_too_far(shift) else TORN if is_torn else None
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
        if len((landmarks := landmarks.outside(self.regions)).points) < FEWEST_LANDMARKS:
            return False
        if is_tied or not self.tied:
            self.tied = [*self.tied[:1], *self.tied[1:][2 - MOST_TIED :], landmarks]
        else:
            self.assumed = [*self.assumed[1 - MOST_ASSUMED :], landmarks]
        return True

    def learn_from(self, picture_at: Callable[[int], Pixels], labels: Array) -> None:
        """Come to know a lesson's pictures, if they are new and of one scene. Its place is the middle of theirs."""
        seen: dict[int, Landmarks] = {}
        for chosen in (evenly(len(labels), _PROBED), np.arange(len(labels))):
            for at in {*chosen.tolist()} - seen.keys():
                seen[at], aspect = self.landmarks_of(pixels := picture_at(at)), _aspect(pixels)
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


def _aspect(pixels: Pixels) -> float:
    return pixels.size[0] / pixels.size[1]


def _tell_classes_apart(shifts: Array, labels: Array) -> bool:
    """As where a sliding door fills the picture. One class alone cannot show that they do not."""
    spread, classes = shifts.var(axis=0).sum(), np.unique(labels)
    within = sum(shifts[labels == each].var(axis=0).sum() * (labels == each).mean() for each in classes)
    return len(classes) < 2 or bool(spread > SMALLEST_SHIFT**2 and within < spread / 5)
