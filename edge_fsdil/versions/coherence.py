"""Whether a version's parts fit together. A checksum shows that a file is as it was written, not that it is right."""

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.limits import MAX_CORRECTIONS, MAX_PROMPT_SLOTS
from edge_fsdil.head.corrections import SKETCH_WIDTH
from edge_fsdil.head.sums import Sums
from edge_fsdil.head.trial import STRANGERS
from edge_fsdil.head.vote import SCALES, Linear
from edge_fsdil.model.readout import patch_channels, standard_blocks
from edge_fsdil.versions.version import Version


def is_coherent(version: Version) -> bool:
    architecture, points = version.backbone.architecture, version.corrections
    return bool(
        version.blocks in (standard_blocks(architecture), standard_blocks(architecture)[-1:])
        and (np.diff(version.class_ids) > 0).all()
        and _prompts_fit(version)
        and _head_fits(version.own_head, architecture.embedding_width, version)
        and (version.former_head is None or _head_fits(version.former_head, version.spans[-1].stop, version))
        and all(_lesson_fits(lesson, version) for lesson in version.lessons)
        and len(points) <= MAX_CORRECTIONS
        and all(
            point.sketch.shape == (len(version.blocks) * SKETCH_WIDTH,) and point.class_id in version.class_ids
            for point in points
        )
    )


def _prompts_fit(version: Version) -> bool:
    architecture, tokens, keys = version.backbone.architecture, version.prompts.tokens, version.prompts.keys
    return (
        tokens.ndim == (3 if keys is None else 4)
        and tokens.shape[-3] <= architecture.image.layers
        and 1 <= tokens.shape[-2] <= MAX_PROMPT_SLOTS
        and _fits(tokens, *tokens.shape[:-1], architecture.image.width)
        and (keys is None or _fits(keys, len(tokens), architecture.embedding_width))
    )


def _head_fits(head: Linear, width: int, version: Version) -> bool:
    rows = head.class_ids.size
    return _are_classes(head.class_ids, version) and _fits(head.weight, rows, width) and _fits(head.bias, rows)


def _lesson_fits(lesson: Sums, version: Version) -> bool:
    rows, width, blocks = lesson.class_ids.size, version.spans[-1].stop, len(version.blocks)
    channels = patch_channels(version.backbone.architecture.image.width)
    return (
        _are_classes(lesson.class_ids, version)
        and all(_fits(counts, rows) and counts.min(initial=1) > 0 < rows for counts in (lesson.counts, lesson.pictures))
        and _fits(lesson.means, rows, width)
        and _fits(lesson.spreads, rows, blocks)
        and _fits(lesson.variances, blocks)
        and bool((lesson.variances >= 0).all())
        and _fits(lesson.axes, lesson.axes.size // width, width)
        and (
            not lesson.has_patches
            or (_fits(lesson.patch_mean, channels) and _fits(lesson.patch_covariance, channels, channels))
        )
        and (not lesson.trials or _fits(lesson.losses, blocks + 1, len(SCALES)))
        and _fits(lesson.usuals, rows)
        and _fits(lesson.strangers, STRANGERS)
        and bool(lesson.ids)
    )


def _are_classes(class_ids: Array, version: Version) -> bool:
    return class_ids.ndim == 1 and bool(np.isin(class_ids, version.class_ids).all())


def _fits(array: Array, *shape: int) -> bool:
    return array.shape == shape and bool(np.isfinite(array).all())
