"""How far a picture is from everything taught. A softmax cannot tell: it is as sure of strangers as of friends.

A score is a logarithm. Most of it says how odd the picture's worst patches are for a domain, which notices another
scene and a small strange thing alike. The rest is its embedding's distance from that domain's nearest class mean.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from edge_fsdil.core.arrays import Array, squared_distances
from edge_fsdil.head.patches import around_patches, windows_of
from edge_fsdil.head.sums import Lessons, Spans, by_domain, pooled, pooled_patches, taught_ids
from edge_fsdil.head.tuning import Tuning


@dataclass(frozen=True, eq=False)
class Gauge:
    """Of one domain. export/classify.py mirrors this."""

    means: Array  # [classes, width]; of the embedding or, without sums of patches, of all features
    patch_mean: Array  # [channels]
    whitening: Array  # [channels, channels]
    mean_share: float
    worst_share: float
    usual: float = 0.0  # the score of a new picture of this domain
    limits: Array = field(default_factory=lambda: np.ones(1))  # [classes]

    @classmethod
    def of(cls, lessons: Lessons, spans: Spans, tuning: Tuning) -> "Gauge":
        means, (patch_mean, covariance) = pooled(lessons, taught_ids(lessons))[1], pooled_patches(lessons)
        if not patch_mean.size:
            return cls(means, patch_mean, covariance, 1.0, tuning.worst_share)
        variances, axes = np.linalg.eigh(covariance)
        whitening = axes / np.sqrt(variances.clip(0) + tuning.patch_ridge * variances.mean() + 1e-6)
        return cls(means[:, spans[-1]].copy(), patch_mean, whitening, tuning.mean_share, tuning.worst_share)

    def scores(self, features: Array, windows: Array) -> tuple[Array, Array]:
        """[pictures] twice: the scores, and the nearest class."""
        oddness = np.sort(self._oddness(windows), axis=1)
        return self._scores(features, oddness[:, -math.ceil(self.worst_share * oddness.shape[1]) :].mean(axis=1))

    def novelties(self, scores: Array, nearest: Array) -> Array:
        """A half for a usual score, and 1 at the limit."""
        novelties: Array = np.exp2(((scores - self.limits[nearest]) / (self.limits[nearest] - self.usual)).clip(max=20))
        return novelties

    def map(self, features: Array, patches: Array) -> Array:
        """[side, side] for one picture: the novelty that it would have if its worst patches were like each one."""
        scores, nearest = self._scores(features, self._oddness(windows_of(patches))[0])
        return self.novelties(around_patches(scores, math.isqrt(patches.shape[1])), nearest)

    def _oddness(self, windows: Array) -> Array:
        """[pictures, windows]: squared Mahalanobis distances."""
        if not self.patch_mean.size:
            return np.ones(windows.shape[:2])
        whitened = (windows.reshape(-1, windows.shape[-1]) - self.patch_mean) @ self.whitening
        oddness: Array = np.einsum("wc,wc->w", whitened, whitened).reshape(windows.shape[:2]) / windows.shape[-1]
        return oddness

    def _scores(self, features: Array, oddness: Array) -> tuple[Array, Array]:
        distances = squared_distances(features[:, -self.means.shape[1] :], self.means)
        scores = self.mean_share * np.log(distances.min(axis=1) + 1e-4) + (1 - self.mean_share) * np.log(oddness + 1e-4)
        return scores, distances.argmin(axis=1)


def gauges_of(lessons: Lessons, is_lone_class: bool, spans: Spans, tuning: Tuning) -> tuple[Gauge, ...]:
    """With limits between the scores that held-out shots and strangers had.

    Four shots say little, so all lessons set them together. Yet a varied class, and a varied domain, get more room.
    """
    class_ids, gauges = taught_ids(lessons), []
    for own in by_domain(lessons).values():
        has_patches = any(lesson.has_patches for lesson in own)  # scores with and without them cannot be compared
        alike, all_alike = (tuple(each for each in some if each.has_patches == has_patches) for some in (own, lessons))
        usual, (common, by_class) = _usual_scores(alike, class_ids)[0], _usual_scores(all_alike, class_ids)
        starts = np.fmax(by_class[np.searchsorted(class_ids, taught_ids(own))], common)
        strangers = np.median(np.min([each.strangers for each in all_alike], axis=0))
        limits = starts + (tuning.lone_limit if is_lone_class else tuning.limit) * (strangers - starts)
        gauges.append(replace(Gauge.of(own, spans, tuning), usual=usual, limits=limits.clip(usual + tuning.least_room)))
    return tuple(gauges)


def _usual_scores(lessons: Lessons, class_ids: Array) -> tuple[float, Array]:
    """Of all held-out shots, and of each class's; NaN for a class that has none."""
    counts, means = pooled(lessons, class_ids, "usuals")
    return float(counts @ means / counts.sum()), np.where(counts > 0, means, np.nan)
