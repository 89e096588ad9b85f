"""Finding the part of the picture that tells the classes apart, and trying it on held-out shots."""

import itertools
from dataclasses import replace

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.learning.next_version import Learned, Learning
from edge_fsdil.learning.report import Tighter
from edge_fsdil.pictures.likeness import THUMBNAIL_SIZE, details_of, share_a_scene
from edge_fsdil.pictures.region import Region
from edge_fsdil.prompts.methods import Settings
from edge_fsdil.versions.version import SUMS_ONLY, Version
from edge_fsdil.workbench.shots import Shots
from edge_fsdil.workbench.workbench import Workbench

_MOST_SHOTS = 48
_TELLING = 0.5  # of the cell in which two classes differ most
_MARGIN, _LEAST_SIDE = 1, 5  # in cells
_MOST_AREA = 0.5
_LEAST_GAIN, _MOST_LOSS = 0.1, 0.75  # in the share that is right; of the cross-entropy as it was


def with_found_region(version: Version, shots: Shots, bench: Workbench) -> tuple[Version, Shots]:
    """For a first lesson: the version reads all of a view's picture, or the part that is clearly better."""
    if not shots.can_be_cut_again:
        return version, shots
    version = replace(version, found_region=None)
    shots = shots.cut_as(version.cut)
    if found := tighter_region(version, shots, bench):
        version = replace(version, found_region=found.part)
    return version, shots.cut_as(version.cut)


def tighter_region(version: Version, lesson: Shots, bench: Workbench) -> Tighter | None:
    """By these shots alone. They must show every class, or the part might leave one out."""
    shots = lesson.part(lesson.sample(_MOST_SHOTS))
    is_complete = len(shots.present) == len(version.classes) > 1 and len(shots) > len(shots.present)
    if not (is_complete and shots.can_be_cut_again):
        return None
    thumbnails = shots.cut_as(version.cut._replace(part=None)).thumbnails()
    if (share_a_scene(thumbnails, thumbnails).sum(axis=1) > 1).mean() < 0.5:
        return None
    part, area = _telling_part(thumbnails, shots.labels), np.prod((version.found_region or (0, 0, 1, 1))[2:])
    if part.width * part.height > _MOST_AREA * area:
        return None

    def tried(part: Region | None) -> Learned:
        untaught = replace(version.with_lessons(()), corrections=(), found_region=part)
        return Learning(untaught, "trial", shots.cut_as(untaught.cut), Settings(), bench).by(SUMS_ONLY)

    if (before := tried(version.found_region)).right > 1 - _LEAST_GAIN:
        return None
    after = tried(part)
    is_better = after.right >= before.right + _LEAST_GAIN and after.loss < _MOST_LOSS * before.loss
    return Tighter(part, before.right, after.right) if is_better else None


def _telling_part(thumbnails: Array, labels: Array) -> Region:
    """The box around the cells in which any two classes differ most, against how each differs from itself."""
    details, (classes, rows) = details_of(thumbnails), np.unique(labels, return_inverse=True)
    means = np.stack([details[rows == row].mean(axis=0) for row in range(len(classes))])
    noise = np.square(details - means[rows]).sum(axis=-1).mean(axis=0)
    noise += noise.mean() + 1
    gaps = (np.square(one - other).sum(axis=-1) / noise for one, other in itertools.combinations(means, 2))
    cells = np.argwhere(np.any([gap >= _TELLING * gap.max() for gap in gaps], axis=0))[:, ::-1]
    low, high = cells.min(axis=0) - _MARGIN, cells.max(axis=0) + 1 + _MARGIN
    sides = (high - low).clip(_LEAST_SIDE, THUMBNAIL_SIZE)
    corner = ((low + high - sides) // 2).clip(0, THUMBNAIL_SIZE - sides)
    return Region(*(np.r_[corner, sides] / THUMBNAIL_SIZE).tolist())
