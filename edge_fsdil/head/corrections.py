"""Corrections: a list of labelled points, each of which answers only for the pictures near it.

Corrected pictures are the odd ones, and would blur the lessons' sums. A point is a sketch of the features, which keeps
the distances between pictures and not much else.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.head.sums import Spans

SKETCH_WIDTH = 31  # for each block; a prime, so that the cells of a grid do not fall on each other
_SAME_PICTURE = 0.12  # of a correction's reach; a sensor's noise commonly makes half as much


@dataclass(frozen=True, eq=False)
class Point:
    domain: str
    class_id: int
    sketch: Array  # of the mean of the picture's views; NaN for the blocks that an older format did not keep
    reach: float  # squared; as far as a slight shift and another light took that picture
    number: int | None = None  # which `rollback --only` takes; the store gives it

    @classmethod
    def of(cls, domain: str, class_id: int, views: Array, spans: Spans) -> "Point":
        """From one picture's features [views, F]."""
        reach = float(np.square(views[1:] - views[0]).sum(axis=1).mean())
        return cls(domain, class_id, sketch_of(views.mean(axis=0), spans), reach)

    @property
    def key(self) -> tuple[int, bytes]:
        return self.class_id, self.sketch.tobytes()

    def are_same(self, sketches: Array) -> Array:
        """Which of these sketches of means of views it cannot be told from."""
        are_same: Array = np.nansum(np.square(sketches - self.sketch), axis=1) < _SAME_PICTURE * self.reach
        return are_same


Points = tuple[Point, ...]


def sketch_of(features: Array, spans: Spans) -> Array:
    """[…, F] → […, blocks · SKETCH_WIDTH]: in each block, feature f is added to number f modulo the width."""
    front, sketches = features.shape[:-1], []
    for block in (features[..., span] for span in spans):
        groups = -(-block.shape[-1] // SKETCH_WIDTH)
        padded = np.pad(block, [(0, 0)] * len(front) + [(0, groups * SKETCH_WIDTH - block.shape[-1])])
        sketches.append(padded.reshape(*front, groups, SKETCH_WIDTH).sum(axis=-2))
    return np.concatenate(sketches, axis=-1)


def distinct_from(points: Points, others: Sequence[Point]) -> Points:
    """Those that are of none of the others' pictures."""
    sketches = np.array([other.sketch for other in others])
    return tuple(point for point in points if not (others and point.are_same(sketches).any()))


def uncontradicted(points: Points, shots: Array, labels: Array, spans: Spans) -> Points:
    """The newest label for a picture counts. `shots` are the means of their views' features."""
    sketches = sketch_of(shots, spans)
    return tuple(point for point in points if not point.are_same(sketches[labels != point.class_id]).any())


class Corrections:
    def __init__(self, points: Points, means: Array, mean_ids: Array, spans: Spans) -> None:
        """`means` [rows, F] are what the lessons taught of the classes `mean_ids`."""
        sketches, self._means, self._spans = np.stack([each.sketch for each in points]), sketch_of(means, spans), spans
        self._sketches, self._are_kept = np.nan_to_num(sketches), np.isfinite(sketches).astype(np.float32)
        self._reaches, self.class_ids = (
            np.array([each.reach for each in points]),
            np.array([each.class_id for each in points]),
        )
        self._are_rivals = self.class_ids[:, None] != mean_ids

    def nearest(self, features: Array) -> tuple[Array, Array]:
        """For each picture: the nearest point that reaches it, and its distance as a share of how far that point acts.

        It acts within its reach, and no further than halfway to what was taught as another class.
        """
        sketches, points = sketch_of(features, self._spans), self._sketches
        distances = (sketches**2 @ self._are_kept.T - 2 * sketches @ points.T + (points**2).sum(axis=1)).clip(0)
        nearest = np.where(distances < self._reaches, distances, np.inf).argmin(axis=1)
        taught = np.einsum("nms,ns->nm", np.square(sketches[:, None] - self._means), self._are_kept[nearest])
        limits = np.minimum(self._reaches[nearest], taught.min(axis=1, where=self._are_rivals[nearest], initial=np.inf))
        return nearest, distances[np.arange(len(nearest)), nearest] / (limits + 1e-9)
