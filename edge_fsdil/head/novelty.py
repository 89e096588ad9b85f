"""How far a picture is from everything taught. A softmax cannot tell: it is as sure of strangers as of friends.

A score is a logarithm. Most of it says how odd the picture's worst patches are for a domain, which notices another
scene and a small strange thing alike. The rest is its embedding's distance from that domain's nearest class mean.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from edge_fsdil.core.arrays import Array, Arrays, Operations, Spans, Tensor
from edge_fsdil.head.sums import Lessons, by_domain, means_of, pooled, pooled_patches, shares_of, taught_ids, windows_of
from edge_fsdil.head.tuning import Tuning

FAR = 1e4  # further than any two pictures are apart, and within FP16


@dataclass(frozen=True, eq=False)
class Gauge:
    """Of one domain."""

    means: Array  # [classes, features]
    counted: Array  # [features]; each one's weight in the distance from those
    patch_mean: Array  # [channels]
    whitening: Array  # [channels, channels]
    mean_share: float
    worst_share: float
    usual: float = 0.0  # the score of a new picture of this domain
    limits: Array = field(default_factory=lambda: np.ones(1))  # [classes]
    class_ids: Array = field(default_factory=lambda: np.zeros(1, np.int64))  # [classes]
    domain: str = ""

    @classmethod
    def of(cls, lessons: Lessons, spans: Spans, tuning: Tuning, stops_early: bool = False) -> "Gauge":
        means, (patch_mean, covariance) = means_of(lessons), pooled_patches(lessons)
        if not patch_mean.size:
            return cls(means, np.ones(means.shape[1], np.float32), patch_mean, covariance, 1.0, tuning.worst_share)
        counted, block = np.zeros(means.shape[1], np.float32), 0 if stops_early else -1
        spreads = shares_of(lessons) @ [lesson.variances for lesson in lessons] + 1e-9
        counted[spans[block]] = spreads[-1] / spreads[block]  # the first block stands in at the embedding's scale
        variances, axes = np.linalg.eigh(covariance)
        whitening = axes / np.sqrt(variances.clip(0) + tuning.patch_ridge * variances.mean() + 1e-6)
        return cls(means, counted, patch_mean, whitening, tuning.mean_share, tuning.worst_share)

    @classmethod
    def of_nothing(cls, features: int) -> "Gauge":
        """It finds no picture novel."""
        means = np.zeros((1, features), np.float32)
        return cls(means, means[0], np.zeros(0), np.zeros((0, 0)), 1.0, 1.0, usual=FAR - 1, limits=np.full(1, FAR))

    def map(self, features: Array, patches: Array) -> tuple[float, Array]:
        """One picture's novelty, and [side, side] what that would be if its worst patches were like each one."""
        given, windows = gauge_inputs([self]), windows_of(patches)
        whole, limits = scores(np, given, features, windows)
        each = scores(np, given, features, windows.swapaxes(0, 1))[0]
        around = around_patches(each, math.isqrt(patches.shape[1]))
        return novelties(np, given, whole, limits).item(), novelties(np, given, around, limits)


def gauge_inputs(gauges: Sequence[Gauge]) -> Arrays:
    """With a row of `means` for each class in each domain."""
    channels, sizes = max(gauge.patch_mean.size for gauge in gauges), [len(gauge.means) for gauge in gauges]
    lengths = np.concatenate([np.square(gauge.means) @ gauge.counted for gauge in gauges])
    return {
        "means": np.concatenate([gauge.means * gauge.counted for gauge in gauges]),
        "mean_lengths": np.where(np.eye(len(gauges)).repeat(sizes, axis=0), lengths[:, None], FAR),
        "limits": np.concatenate([np.resize(gauge.limits, (len(gauge.means), 1)) for gauge in gauges]),
        "counted": np.stack([gauge.counted for gauge in gauges]),
        "patch_means": np.stack([np.resize(gauge.patch_mean, (1, channels)) for gauge in gauges]),
        "whitenings": np.stack([np.resize(gauge.whitening, (channels, channels)) for gauge in gauges]),
        "mean_shares": np.array([gauge.mean_share for gauge in gauges]),
        "worst_shares": np.array([[gauge.worst_share] for gauge in gauges]),
        "usuals": np.array([gauge.usual for gauge in gauges]),
    }


def scores(xp: Operations, given: Mapping[str, Tensor], features: Tensor, windows: Tensor) -> tuple[Tensor, Tensor]:
    """[pictures, domains] twice: the scores, and the limit of the nearest class."""
    whitened, (_, count, channels) = (windows[:, None] - given["patch_means"]) @ given["whitenings"], windows.shape
    oddness = xp.sort(xp.sum(whitened * whitened, axis=3) / channels)  # squared Mahalanobis distances
    are_worst = xp.where(xp.asarray(_shares_above(count)) < given["worst_shares"], 1.0, 0.0)
    worst = xp.sum(oddness * are_worst, axis=2) / xp.sum(are_worst, axis=1)

    apart = given["mean_lengths"] - 2 * (features @ given["means"].T)[:, :, None]  # [pictures, means, domains]
    nearest = xp.amin(apart, axis=1)
    distances = xp.clip(nearest + (features * features) @ given["counted"].T, 0.0, FAR)
    limits = xp.amax(xp.where(apart <= nearest[:, None], given["limits"], -FAR), axis=1)
    share = given["mean_shares"]
    return share * xp.log(distances + 1e-4) + (1 - share) * xp.log(worst + 1e-4), limits


def novelties(xp: Operations, given: Mapping[str, Tensor], scores: Tensor, limits: Tensor) -> Tensor:
    """A half for a usual score, and 1 at the limit."""
    return xp.exp(xp.clip((scores - limits) / (limits - given["usuals"]) * math.log(2), -FAR, math.log(FAR)))


def around_patches(values: Array, side: int) -> Array:
    """[windows] → [side, side]: for each patch, the mean of the windows that hold it."""
    if side == 1:
        return values.reshape(1, 1)
    grid = np.pad(values.reshape(side - 1, side - 1), 1, "edge")
    return windows_of(grid.reshape(1, -1, 1)).reshape(side, side)


@cache
def _shares_above(count: int) -> Array:
    """For each of so many ascending values, the share that lies above it; a little more, against rounding."""
    return (np.arange(count, dtype=np.float32)[::-1] + 1e-3) / count


def gauges_of(
    lessons: Lessons, knows_only_normal: bool, spans: Spans, tuning: Tuning, stops_early: bool
) -> tuple[Gauge, ...]:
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
        limits = starts + (tuning.lone_limit if knows_only_normal else tuning.limit) * (strangers - starts)
        gauge = replace(Gauge.of(own, spans, tuning, stops_early), class_ids=taught_ids(own), domain=own[0].domain)
        gauges.append(replace(gauge, usual=usual, limits=limits.clip(usual + tuning.least_room)))
    return tuple(gauges)


def _usual_scores(lessons: Lessons, class_ids: Array) -> tuple[float, Array]:
    """Of all held-out shots, and of each class's; NaN for a class that has none."""
    counts, means = pooled(lessons, class_ids, "usuals")
    return float(counts @ means / counts.sum()), np.where(counts > 0, means, np.nan)
