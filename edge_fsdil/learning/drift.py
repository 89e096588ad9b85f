"""The papers' prompts move every feature. Older sums follow, as far as the new lesson's shots show the way."""

from dataclasses import replace

import numpy as np

from edge_fsdil.core.arrays import evenly
from edge_fsdil.head.corrections import sketch_of
from edge_fsdil.head.novelty import Gauge
from edge_fsdil.head.patches import moments
from edge_fsdil.head.sums import Encoded, Sums
from edge_fsdil.versions.version import Version

_RIDGE = 5.0  # a mean unlike every new shot is left where it is
_MOST_REGRESSED = 128


def drifted(version: Version, before: Encoded, after: Encoded) -> Version:
    """`before` and `after` are the same shots under the old prompts and the version's."""
    some = evenly(len(before), _MOST_REGRESSED)
    old, moves = before.features[some, 0], after.features[some, 0] - before.features[some, 0]
    maps = [
        np.linalg.solve(old[:, span] @ old[:, span].T + _RIDGE * np.eye(len(old)), moves[:, span])
        for span in version.spans
    ]
    steps_of_windows = after.part(some, slice(1)).windows - before.part(some, slice(1)).windows
    shift, spread = moments(steps_of_windows)

    def moved(lesson: Sums) -> Sums:
        steps = [lesson.means[:, span] @ old[:, span].T @ own for span, own in zip(version.spans, maps, strict=True)]
        lesson = replace(lesson, means=(lesson.means + np.hstack(steps)).astype(np.float32))
        if not lesson.has_patches:
            return lesson
        # Its own patches have moved otherwise than these, and the more so the further these did.
        whitening = Gauge.of((lesson,), version.spans, version.tuning).whitening
        room = np.log1p(np.square(steps_of_windows @ whitening).mean() / np.exp(lesson.usuals.mean()))
        lesson = replace(lesson, usuals=lesson.usuals + room, strangers=lesson.strangers + room)
        return replace(lesson, patch_mean=lesson.patch_mean + shift, patch_covariance=lesson.patch_covariance + spread)

    step, slack = sketch_of(moves.mean(axis=0), version.spans), float(moves.var(axis=0).sum())
    points = (replace(point, sketch=point.sketch + step, reach=point.reach + slack) for point in version.corrections)
    return replace(version, lessons=tuple(map(moved, version.lessons)), corrections=tuple(points))
