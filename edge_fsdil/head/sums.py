"""What a lesson leaves of its shots, and no shot's features can be solved for.

N: shots, V: views, C: classes, F: features, K: blocks.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from edge_fsdil.core.arrays import Array, Spans, Tensor, evenly, normalize
from edge_fsdil.core.names import name_key
from edge_fsdil.head.tuning import Tuning

FEWEST_SHARED = 3  # pictures behind a mean that leaves the device
_MOST_ROWS = 512  # of features, from which a lesson's axes and its patches' moments are taken

Outline = tuple[float, ...]  # a region's numbers, which the head only keeps

_nothing = partial(np.zeros, 0, np.float32)


@dataclass(frozen=True, eq=False)
class Encoded:
    """What the tower made of some shots, of which no two are twins. It stays in memory."""

    features: Array  # [N, V, F]; view 0 is the shot itself
    patches: Array  # [N, V, patches, channels]
    labels: Array  # [N]; class ids

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def windows(self) -> Array:
        """[N·V, windows, channels]"""
        return windows_of(self.patches.reshape(-1, *self.patches.shape[2:]).astype(np.float32))

    def part(self, shots: Array | slice = slice(None), views: Array | slice = slice(None)) -> "Encoded":
        return Encoded(self.features[shots][:, views], self.patches[shots][:, views], self.labels[shots])


@dataclass(frozen=True, eq=False)
class Sums:
    """Of one lesson. It never changes, so it is stored once, and counts once in any merge."""

    domain: str
    class_ids: Array  # [C], ascending
    pictures: Array  # [C]
    counts: Array  # [C]; the same with twins counted once
    means: Array  # [C, F]
    spreads: Array  # [C, K]; a shot's mean squared distance from its class's mean
    variances: Array  # [K]; the same for any view of any shot
    axes: Array  # [axes, F]; each block's own, with axesᵀ·axes a part of its covariance
    patch_mean: Array = field(default_factory=_nothing)  # [channels]; formats 1 and 2 have none
    patch_covariance: Array = field(default_factory=_nothing)

    # What its shots showed when they were held out
    trials: int = 0
    losses: Array = field(default_factory=_nothing)  # [K + 1, scales]; each voter's summed cross-entropy
    usuals: Array = field(default_factory=_nothing)  # [C]; their mean score of novelty
    strangers: Array = field(default_factory=_nothing)  # the scores of some unrelated pictures

    ids: tuple[int, ...] = ()  # the same on any device. Older formats folded several lessons into one
    absorbed: tuple[str, ...] = ()  # and several domains
    outlines: tuple[Outline, ...] = ((),)  # of the regions that it was seen through; none on another device
    rotation: int | None = None  # of the camera's picture, where that is known

    @classmethod
    def of(cls, domain: str, encoded: Encoded, spans: Spans, tuning: Tuning) -> "Sums":
        class_ids, rows, counts = np.unique(encoded.labels, return_inverse=True, return_counts=True)
        shares = (rows == np.arange(len(counts))[:, None]) / counts[:, None].astype(np.float32)  # [C, N]
        shots = encoded.features.mean(axis=1)
        means, some = shares @ shots, evenly(len(encoded), _MOST_ROWS // encoded.features.shape[1])
        deviations = encoded.features[some] - means[rows[some], None]
        freedom = (len(encoded) - len(counts)) * len(some) // len(encoded)
        axes = stacked_axes([_lesson_axes(deviations[..., span], freedom, tuning) for span in spans])
        spreads = shares @ per_block((shots - means[rows]) ** 2, spans)
        variances = per_block((deviations**2).mean(axis=(0, 1)), spans)
        patches = mean_and_covariance(encoded.part(some).windows)
        return cls(domain, class_ids, counts, counts, means, spreads, variances, axes, *patches)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.domain, *self.absorbed)

    @property
    def has_patches(self) -> bool:
        return self.patch_mean.size > 0

    def with_more(self, features: Array, labels: Array) -> "Sums":
        """The rest of a large lesson, [N, F] of classes that it has, adds only to the means."""
        members = (labels == self.class_ids[:, None]).astype(np.float32)
        counts = self.counts + members.sum(axis=1).astype(np.int64)
        means = (self.counts[:, None] * self.means + members @ features) / counts[:, None]
        return replace(self, counts=counts, means=means.astype(np.float32))

    def with_rows(self, rows: Array) -> "Sums":
        names = ("class_ids", "pictures", "counts", "means", "spreads", "usuals")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})


Lessons = tuple[Sums, ...]


def widths_of(spans: Spans) -> list[int]:
    return [span.stop - span.start for span in spans]


def per_block(values: Array, spans: Spans) -> Array:
    """[…, F] → their sums […, K]"""
    return np.add.reduceat(values, [span.start for span in spans], axis=-1)


def leading_axes(rows: Array, count: int) -> Array:
    """The first rows of a root of rowsᵀ·rows, at right angles and the longest first."""
    variances, mixtures = np.linalg.eigh((rows @ rows.T).astype(np.float64))  # far fewer rows than features
    real = mixtures[:, variances > 1e-6 * variances.max(initial=1e-3)]
    return real[:, ::-1][:, :count].T.astype(np.float32) @ rows


def stacked_axes(blocks: Sequence[Array]) -> Array:
    """Side by side, with zeros where a block has fewer."""
    count = max(map(len, blocks))
    return np.hstack([np.pad(axes, ((0, count - len(axes)), (0, 0))) for axes in blocks])


def _lesson_axes(deviations: Array, freedom: int, tuning: Tuning) -> Array:
    """From one block's [N, V, width].

    With as many axes as the shots have degrees of freedom, the blocks' unit lengths would give every shot back.
    So only half are kept, every shot has the same say in them, and one that would reveal too much of a shot is not.
    """
    shots, rows = deviations.mean(axis=1), deviations.reshape(-1, deviations.shape[-1])
    between_shots = leading_axes(normalize(shots), min(freedom // 2, tuning.lesson_axes))
    between_views = leading_axes((deviations - shots[:, None]).reshape(rows.shape), min(len(shots), tuning.lesson_axes))
    directions = np.linalg.qr(np.concatenate([between_shots, between_views]).T)[0].T
    revealed, kept = np.zeros(len(shots)), []
    for index, shares in enumerate((directions @ normalize(deviations[:, 0]).T) ** 2):
        if (revealed + shares).max() <= tuning.most_revealed:
            revealed += shares
            kept.append(index)
    return directions[kept] * np.sqrt(((directions[kept] @ rows.T) ** 2).mean(axis=1, keepdims=True))


def by_domain(lessons: Iterable[Sums]) -> dict[str, Lessons]:
    """By the keys of their names, in the order in which they were first taught."""
    domains: dict[str, Lessons] = {}
    for lesson in lessons:
        key = name_key(lesson.domain)
        domains[key] = (*domains.get(key, ()), lesson)
    return domains


def taught_ids(lessons: Iterable[Sums]) -> Array:
    return np.unique(np.concatenate([np.zeros(0, np.int64), *(lesson.class_ids for lesson in lessons)]))


def pooled(lessons: Lessons, class_ids: Array, name: str = "means") -> tuple[Array, Array]:
    """Each class's count, and its mean of that field, over the lessons. Both are 0 for a class that they lack."""
    rows = np.concatenate([getattr(lesson, name) for lesson in lessons])
    owners, sizes = (np.concatenate([getattr(each, own) for each in lessons]) for own in ("class_ids", "counts"))
    weights = ((class_ids[:, None] == owners) * sizes).astype(np.float32)
    counts = weights.sum(axis=1)
    return counts, weights / counts.clip(1)[:, None] @ rows


def means_of(lessons: Lessons) -> Array:
    """A row for each class that they taught."""
    return pooled(lessons, taught_ids(lessons))[1]


def shares_of(lessons: Lessons) -> Array:
    sizes = np.array([lesson.counts.sum() for lesson in lessons], np.float32)
    return sizes / sizes.sum()


def pooled_patches(lessons: Lessons) -> tuple[Array, Array]:
    """The mean and covariance of all of their windows."""
    if not (summed := tuple(lesson for lesson in lessons if lesson.has_patches)):
        return _nothing(), _nothing()
    shares, means = shares_of(summed), np.stack([lesson.patch_mean for lesson in summed])
    gaps = means - shares @ means
    within = sum(share * lesson.patch_covariance for share, lesson in zip(shares, summed, strict=True))
    return shares @ means, within + (shares * gaps.T) @ gaps


def shareable(lessons: Lessons) -> Lessons:
    """What may leave the device. A mean of one or two pictures is nearly a shot's features."""
    shared = {}
    for own in by_domain(lessons).values():
        means = _bundled_means(own)
        kept = tuple(lesson for lesson in own if not np.isnan(means[lesson]).all())
        patch_mean, patch_covariance = pooled_patches(kept)
        for lesson in kept:
            shared[lesson] = each = lesson
            if (lesson.pictures < FEWEST_SHARED).any():
                if lesson.has_patches:
                    each = replace(each, patch_mean=patch_mean, patch_covariance=patch_covariance)
                each = replace(each, means=means[lesson], axes=lesson.axes[:0])
                shared[lesson] = each.with_rows(~np.isnan(each.means[:, 0]))
    return tuple(shared[lesson] for lesson in lessons if lesson in shared)


def _bundled_means(lessons: Lessons) -> dict[Sums, Array]:
    """A class's means of too few pictures are NaN until there are enough, and then all become their common mean.

    They are bundled in the order taught, so a later copy tells no more of them than an earlier one did.
    """
    means, waiting = {lesson: lesson.means.copy() for lesson in lessons}, dict[int, list[tuple[Sums, int]]]()
    for lesson in lessons:
        for row in np.flatnonzero(lesson.pictures < FEWEST_SHARED).tolist():
            means[lesson][row], class_id = np.nan, int(lesson.class_ids[row])
            bundle = waiting.setdefault(class_id, [])
            bundle.append((lesson, row))
            if sum(each.pictures[at] for each, at in bundle) >= FEWEST_SHARED:
                counts = [each.counts[at] for each, at in bundle]
                common = np.average([each.means[at] for each, at in bundle], axis=0, weights=counts)
                for each, at in waiting.pop(class_id):
                    means[each][at] = common
    return means


def windows_of(patches: Tensor) -> Tensor:
    """[pictures, patches, channels] → [pictures, windows, channels]: means of 2 × 2 that overlap, and are quieter."""
    side, channels = math.isqrt(patches.shape[1]), patches.shape[2]
    if side == 1:
        return patches
    grid = patches.reshape(-1, side, side, channels)
    grid = grid[:, 1:] + grid[:, :-1]
    return ((grid[:, :, 1:] + grid[:, :, :-1]) / 4).reshape(-1, (side - 1) ** 2, channels)


def mean_and_covariance(windows: Array) -> tuple[Array, Array]:
    """With no note of where any of them lay."""
    rows = windows.reshape(-1, windows.shape[-1])
    deviations = rows - (mean := rows.mean(axis=0))
    return mean, deviations.T @ deviations / len(rows)
