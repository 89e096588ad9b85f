"""Landmarks: a picture's corners, each with a short code by which OpenCV finds it again in another picture.

Points are [count, 2], in fractions of the frame.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.pictures.frame import Shift
from edge_fsdil.pictures.pixels import opencv
from edge_fsdil.pictures.region import Area, corners_of, turned_points

GRID = 400  # a frame is squeezed to this square, whatever its shape
_MOST_LANDMARKS, FEWEST_LANDMARKS = 400, 14  # unrelated pictures seldom share more than 6
_CODE_BYTES = 16  # half of ORB's: each bit says which of two spots nearby is the brighter
SMALLEST_SHIFT = 2.5 / GRID
MIDDLE = np.array([0.5, 0.5])

_NEAR = 2 / GRID
_RATIO = 0.85  # to the next best code, which bricks and fences fail
_CAPTION = 0.08  # along the top and the bottom, where cameras write the time
_STAYED = 5  # landmarks that prove a camera to be where it was
_CELLS, _FEWEST_CELLS, _LEAST_CELLS = 4, 5, 0.3  # along a side; those that must agree on a shift, and their share
_SEAM_ROWS, _LEAST_SLIP, _LEAST_SEAM = 8, 4, 0.2
_RECORD = np.dtype([("point", "<i2", 2), ("code", "u1", _CODE_BYTES)])
_STEPS = 8 * GRID  # across the frame, of a packed point

Packed = Annotated[bytes, msgspec.Meta(max_length=_MOST_LANDMARKS * _RECORD.itemsize)]


class Landmarks(NamedTuple):
    points: Array
    codes: Array  # uint8 [count, _CODE_BYTES]

    @classmethod
    def of(cls, grey: Array, rotation: int = 0) -> "Landmarks":
        """From uint8 [GRID, GRID] as the sensor gave it, since a code holds only for a small turn."""
        cv2, levels = opencv(), grey.astype(np.float32)
        detail = levels - cv2.blur(levels, (25, 25))  # evened out, so that shade has as many corners as sunlight
        even = (128 + 32 * detail / (cv2.blur(np.abs(detail), (41, 41)) + 3)).clip(0, 255).astype(np.uint8)
        allowed = np.zeros_like(even)
        allowed[round(_CAPTION * GRID) : -round(_CAPTION * GRID)] = 1
        corners = cv2.goodFeaturesToTrack(cv2.GaussianBlur(even, (0, 0), 1), _MOST_LANDMARKS, 0.02, 5, mask=allowed)
        upright = [] if corners is None else [cv2.KeyPoint(x, y, 31, 0) for x, y in corners[:, 0].tolist()]
        kept, codes = cv2.ORB_create(edgeThreshold=4).compute(even, upright)
        points = (np.reshape([each.pt for each in kept], (-1, 2)) + 0.5) / GRID
        codes = codes[:, :_CODE_BYTES] if kept else np.zeros((0, _CODE_BYTES), np.uint8)
        return cls(turned_points(points, rotation), np.ascontiguousarray(codes))

    @classmethod
    def unpack(cls, content: Packed, turn: int) -> "Landmarks":
        records = np.frombuffer(content, _RECORD)
        return cls(turned_points(records["point"] / _STEPS, turn), records["code"].copy())

    def pack(self) -> Packed:
        records = np.zeros(len(self.points), _RECORD)
        records["point"], records["code"] = (self.points.clip(-4, 4) * _STEPS).round(), self.codes
        return records.tobytes()

    def part(self, chosen: Array) -> "Landmarks":
        return Landmarks(self.points[chosen], self.codes[chosen])

    def moved(self, shift: Shift) -> "Landmarks":
        return self._replace(points=shift.moved(self.points))

    def outside(self, regions: Sequence[Area]) -> "Landmarks":
        """What is watched is expected to move, so it proves nothing about the camera."""
        watched = np.zeros((GRID, GRID), np.uint8)
        for region in regions:
            opencv().fillConvexPoly(watched, (np.array(corners_of(region)) * GRID).astype(np.int32), 1)
        x, y = (self.points * GRID).astype(int).clip(0, GRID - 1).T
        return self.part(watched[y, x] == 0)

    def find_in(self, seen: "Landmarks", aspect: float, last: Shift) -> "Found | None":
        """The `last` shift stands unless they have moved all over the picture, and none has stayed behind."""
        if min(len(self.points), len(seen.points)) < FEWEST_LANDMARKS:
            return None
        nearest = opencv().BFMatcher(opencv().NORM_HAMMING).knnMatch(self.codes, seen.codes, 2)
        pairs = {one.trainIdx: one.queryIdx for one, other in nearest if one.distance < _RATIO * other.distance}
        if len(pairs) < FEWEST_LANDMARKS:
            return None
        own, new = np.array([*pairs.values()]), seen.points[[*pairs]]
        shift = _fitted(old := self.points[own], new, aspect) or last
        now, before = _misses(shift, old, new), _misses(last, old, new)
        moved, stayed, left_behind = now <= _NEAR, before <= _NEAR, (before <= _NEAR) & (2 * before < now)
        has_moved = shift.distance(last) >= SMALLEST_SHIFT and left_behind.sum() < _STAYED
        if has_moved and moved.sum() >= FEWEST_LANDMARKS and _fill_picture(new[moved], shift.moved(self.points)):
            return Found(shift if shift.size >= SMALLEST_SHIFT else Shift(), own[moved])
        return Found(last, own[stayed]) if stayed.sum() >= FEWEST_LANDMARKS else None


class Found(NamedTuple):
    shift: Shift
    which: Array  # of the landmarks


def _misses(shift: Shift, old: Array, new: Array) -> Array:
    misses: Array = np.abs(shift.moved(old) - new).max(axis=1)
    return misses


def _fitted(old: Array, new: Array, aspect: float) -> Shift | None:
    """A step, a zoom and a roll; or any homography where that fits far more, as for a wide lens that was turned."""
    cv2, level = opencv(), np.diag([aspect, 1, 1])
    similarity, _ = cv2.estimateAffinePartial2D(old * (aspect, 1), new * (aspect, 1), ransacReprojThreshold=_NEAR)
    if similarity is None or not 0.5 < np.hypot(*similarity[:, 0]) < 2:
        return None
    shift = Shift.of(np.linalg.inv(level) @ np.r_[similarity, [[0, 0, 1]]] @ level)
    if (agreeing := _misses(shift, old, new) <= _NEAR).mean() < 0.8:
        homography, _ = cv2.findHomography(old, new, cv2.RANSAC, _NEAR, maxIters=200)
        is_near = homography is not None and Shift.of(homography).distance(shift) < 0.05
        if is_near and (_misses(Shift.of(homography), old, new) <= _NEAR).sum() > 1.25 * agreeing.sum():
            return Shift.of(homography)
    x, y = shift.moved(MIDDLE) - MIDDLE
    plain = Shift.of(Shift(x=x, y=y).matrix)
    return plain if plain.distance(shift) < 0.5 / GRID else shift


def _fill_picture(found: Array, expected: Array) -> bool:
    """Whether those that were found lie all over it, and not on one thing in it."""
    agreeing, known = (np.histogramdd(each, _CELLS, [(0, 1)] * 2)[0] for each in (found, expected))
    return bool((agreeing > 1).sum() >= max(_FEWEST_CELLS, _LEAST_CELLS * (known >= 5).sum()))


def mended(grey: Array) -> tuple[Array, int] | None:
    """With all below some row slid back sideways, if the row's two sides then fit, and that row."""
    rows = np.tanh(np.diff(grey.astype(np.float32), axis=1) / 4)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True) + 1e-6
    best = _LEAST_SEAM, 0, 0
    for gap in (1, 2):  # the second is for a seam within a row
        fits = np.einsum("ij,ij->i", rows[:-gap], rows[gap:])
        seams = 2 + np.argsort(fits[2:-2] - np.minimum(fits[:-4], fits[4:]))[:_SEAM_ROWS]
        spectra = np.fft.rfft(rows[seams], GRID) * np.fft.rfft(rows[seams + gap], GRID).conj()
        gains = (np.fft.irfft(spectra) - fits[seams, None].clip(0))[:, _LEAST_SLIP:-_LEAST_SLIP]  # [seam, slip]
        seam, slip = np.unravel_index(gains.argmax(), gains.shape)
        best = max(best, (float(gains[seam, slip]), int(seams[seam]) + 1, int(slip) + _LEAST_SLIP))
    _, row, across = best
    return (np.r_[grey[:row], np.roll(grey[row:], across, axis=1)], row) if across else None
