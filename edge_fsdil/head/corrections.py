"""Corrections: a list of labelled points, each of which answers only for the pictures near it.

Corrected pictures are the odd ones, and would blur the lessons' sums. A point is a sketch of the features, which keeps
the distances between pictures and not much else.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from edge_fsdil.core.arrays import Array, Arrays, Operations, Spans, Tensor, folding
from edge_fsdil.head.novelty import FAR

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
        return np.nansum(np.square(sketches - self.sketch), axis=1) < _SAME_PICTURE * self.reach


Points = tuple[Point, ...]


def sketch_of(features: Tensor, spans: Spans, xp: Operations = np) -> Tensor:
    """[…, F] → […, blocks · SKETCH_WIDTH]: in each block, feature f is added to number f modulo the width."""
    folded = [features[..., span] @ xp.asarray(folding(span.stop - span.start, SKETCH_WIDTH)) for span in spans]
    return xp.concatenate(folded, axis=-1)


def distinct_from(points: Points, others: Sequence[Point]) -> Points:
    """Those that are of none of the others' pictures."""
    sketches = np.array([other.sketch for other in others])
    return tuple(point for point in points if not (others and point.are_same(sketches).any()))


def uncontradicted(points: Points, shots: Array, labels: Array, spans: Spans) -> Points:
    """The newest label for a picture counts. `shots` are the means of their views' features."""
    sketches = sketch_of(shots, spans)
    return tuple(point for point in points if not point.are_same(sketches[labels != point.class_id]).any())


def correction_inputs(points: Points, class_ids: Array, means: Array, mean_ids: Array, spans: Spans) -> Arrays:
    """`means` [rows, F] are what the lessons taught of the classes `mean_ids`. No engine takes an empty list."""
    points = points or (Point("", -1, np.zeros(len(spans) * SKETCH_WIDTH), reach=0.0),)
    sketches = np.stack([point.sketch for point in points])
    return {
        "sketches": np.nan_to_num(sketches),
        "sketched": np.isfinite(sketches),
        "reaches": np.array([point.reach for point in points]),
        "corrected_classes": np.array([[point.class_id] for point in points]) == class_ids,
        "mean_sketches": sketch_of(means, spans) if len(means) else np.zeros_like(sketches[:1]),
        "mean_classes": mean_ids[:, None] == class_ids if len(means) else np.ones((1, len(class_ids))),
    }


def nearest_correction(xp: Operations, given: Mapping[str, Tensor], sketches: Tensor) -> tuple[Tensor, Tensor]:
    """Of the nearest point that reaches each picture: its class [pictures, classes], and its distance [pictures, 1].

    That is a share of how far it acts: within its reach, and at most halfway to what was taught as another class.
    """
    points, sketched, means = given["sketches"], given["sketched"], given["mean_sketches"]
    distances = (sketches * sketches) @ sketched.T - 2 * sketches @ points.T + xp.sum(points * points, axis=1)
    distances = xp.where(xp.clip(distances, 0.0, FAR) < given["reaches"], distances, FAR)
    least = xp.amin(distances, axis=1, keepdims=True)
    chosen = xp.where(distances <= least, 1.0, 0.0)
    chosen = chosen / xp.sum(chosen, axis=1, keepdims=True)
    classes, seen = chosen @ given["corrected_classes"], chosen @ sketched
    own = sketches * seen
    taught = xp.sum(own * sketches, axis=1, keepdims=True) - 2 * own @ means.T + seen @ (means * means).T
    rival = xp.amin(taught + FAR * classes @ given["mean_classes"].T, axis=1, keepdims=True)
    limit = xp.minimum(chosen @ given["reaches"][:, None], rival)
    return classes, xp.clip(least, 0.0, FAR) / xp.clip(limit, 1e-9, FAR)
