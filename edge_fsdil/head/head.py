"""From a picture's features to its probabilities, its novelty, and whether it gets a label."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.head.corrections import Corrections, Points
from edge_fsdil.head.novelty import gauges_of
from edge_fsdil.head.patches import windows_of
from edge_fsdil.head.sums import Lessons, Spans, by_domain, pooled, taught_ids
from edge_fsdil.head.tuning import Tuning
from edge_fsdil.head.vote import Linear

UNLIKE, TOO_CLOSE, NOT_TAUGHT = "unlike anything taught", "too close to call", "nothing taught yet"
DOUBT_POWER = 8  # of novelty / threshold, which is the odds that the answer means nothing
_CORRECTED = 0.99  # a correction's share in the probabilities near it
_FARTHEST = 1e6  # the novelty of a picture for which the engine gave no number


class Judged(NamedTuple):
    probabilities: Array  # [pictures, classes]
    novelties: Array  # [pictures]; NaN before the first lesson
    reasons: list[str | None]  # why each picture is unknown, or None if it has a label


class Head:
    def __init__(
        self, class_ids: Array, linear: Linear, lessons: Lessons, points: Points, spans: Spans, tuning: Tuning
    ) -> None:
        self.class_ids, self.linear, self._least_lead = class_ids, linear, tuning.least_lead
        self.gauges, domains = gauges_of(lessons, len(class_ids) == 1, spans, tuning), by_domain(lessons).values()
        # A row for each class in each domain
        self.means = np.vstack(
            [np.zeros((0, spans[-1].stop), np.float32), *(pooled(own, taught_ids(own))[1] for own in domains)]
        )
        self.mean_ids = np.concatenate([class_ids[:0], *map(taught_ids, domains)])
        self.mean_domains = [own[0].domain for own in domains for _ in taught_ids(own)]
        self._corrections = Corrections(points, self.means, self.mean_ids, spans) if points else None

    @property
    def is_untaught(self) -> bool:
        """Not even the names tell it anything."""
        return self.linear.is_empty or (len(self.class_ids) == 1 and not self.gauges)

    def novelties(self, features: Array, patches: Array) -> Array:
        """[pictures, domains]"""
        windows = windows_of(patches)
        found = np.stack([gauge.novelties(*gauge.scores(features, windows)) for gauge in self.gauges], axis=1)
        return np.nan_to_num(found, nan=_FARTHEST)

    def judge(self, features: Array, patches: Array, threshold: float | Sequence[float] = 1.0) -> Judged:
        """With one `unknown_threshold` for all pictures, or one for each."""
        classes, is_corrected = len(self.class_ids), np.zeros(len(features), bool)
        probabilities = np.nan_to_num(self.linear.probabilities(features, self.class_ids), nan=1 / classes)
        novelties = self.novelties(features, patches).min(axis=1) if self.gauges else np.full(len(features), np.nan)
        if self._corrections:
            nearest, distances = self._corrections.nearest(features)
            is_corrected, labels = distances < 1, self._corrections.class_ids[nearest, None] == self.class_ids
            probabilities += _CORRECTED * is_corrected[:, None] * (labels - probabilities)
            novelties = np.where(is_corrected, np.minimum(novelties, distances / 2), novelties)

        second, first = np.sort(np.pad(probabilities, ((0, 0), (1, 0))), axis=1)[:, -2:].T
        excess = np.nan_to_num(novelties / np.asarray(threshold, float))
        causes = {
            NOT_TAUGHT: self.is_untaught & ~is_corrected,
            UNLIKE: excess > 1,
            TOO_CLOSE: first - second < self._least_lead * first,
        }
        reasons = [next((cause for cause, holds in causes.items() if holds[at]), None) for at in range(len(features))]
        sureness = 1 / (1 + excess.clip(max=2)[:, None] ** DOUBT_POWER)
        return Judged(sureness * probabilities + (1 - sureness) * (classes > 1) / classes, novelties, reasons)
