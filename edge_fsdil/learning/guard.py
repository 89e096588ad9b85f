"""Reasons not to activate an update, found without any old picture. Each check returns its objections."""

import hashlib
import math

import numpy as np
from PIL import Image

from edge_fsdil.core.arrays import Array, normalize
from edge_fsdil.core.statistics import pooled_root
from edge_fsdil.core.version import Version
from edge_fsdil.learning.lda import class_and_domain_effects
from edge_fsdil.learning.lesson import Lesson

NOT_FINITE = "Learning gave values that are not finite. Try --precision fp32, or a lower learning_rate."
_MOST_NAMED = 5
_LEAST_EVIDENCE, _EVIDENCE_PER_LOG_PAIRS = 0.8, 0.13  # in standard errors; more pairs give chance more tries
_SAME_PICTURE_LEVELS = 3  # of 255, in the mean of any 8 × 8 block: noise and compression, but no object
_SAME_PICTURE_COSINE = 0.98
_MOST_COMPARED = 512


def check_shots(parent: Version, lesson: Lesson, embeddings: Array) -> list[str]:
    """`embeddings` come from the parent's prompts, as its statistics do."""
    return [*swapped_labels(parent, lesson.labels, embeddings), *_repeated_shots(parent, lesson, embeddings)][
        :_MOST_NAMED
    ]


def swapped_labels(parent: Version, labels: Array, embeddings: Array) -> list[str]:
    """Two classes whose shots differ the opposite way round from what is known of them.

    Only differences between the classes count, so whatever a new domain does to all of its pictures cancels.
    """
    if not parent.statistics:  # CLIP's reading of a name like "open" is too unsure to overrule its owner
        return []
    class_ids, _, _, effects, _ = class_and_domain_effects(parent.statistics)
    shown = np.isin(class_ids, parent.class_ids[labels]) & np.isin(class_ids, parent.head.class_ids)
    if shown.sum() < 2:
        return []
    effects, indices = effects[shown], np.searchsorted(parent.class_ids, class_ids[shown])
    taught = np.stack(
        [parent.head.weight[parent.head.class_ids == class_id].mean(axis=0) for class_id in class_ids[shown]]
    )
    views = [rows - rows.mean(axis=0) for rows in (effects, taught)]
    probes = np.sum([rows / (np.linalg.norm(rows) + 1e-12) for rows in views], axis=0).T  # [embedding, classes]

    scores = [embeddings[labels == index] @ probes for index in indices]
    means, counts = np.stack([own.mean(axis=0) for own in scores]), np.array([len(own) for own in scores])
    deviations = np.concatenate([own - own.mean(axis=0) for own in scores] + [pooled_root(parent.statistics) @ probes])
    noise = (
        _separations(deviations.T @ deviations) / (counts.sum() - len(counts) + 1) * (1 / counts + 1 / counts[:, None])
    )
    # A still scene has no noise to speak of, so a reversal must also be a fair share of the known difference.
    evidence = -_separations(means) / np.sqrt(noise.clip(0) + (0.06 * _separations(effects @ probes)) ** 2 + 1e-12)
    bar = _LEAST_EVIDENCE + _EVIDENCE_PER_LOG_PAIRS * math.log(math.comb(len(indices), 2))
    pairs = sorted(np.argwhere(np.triu(evidence, 1) > bar).tolist(), key=lambda pair: -evidence[tuple(pair)])
    names = [parent.class_names[index] for index in indices]
    objections, named = [], set[int]()
    for first, second in pairs:
        if not named & {first, second}:
            named |= {first, second}
            objections.append(
                f"The shots of {names[first]!r} and {names[second]!r} look swapped: each is more like the other class."
            )
    return objections


def _separations(matrix: Array) -> Array:
    """m[i,i] + m[j,j] − m[i,j] − m[j,i] for every pair."""
    own = np.diag(matrix)
    separations: Array = own + own[:, None] - matrix - matrix.T
    return separations


def _repeated_shots(parent: Version, lesson: Lesson, embeddings: Array) -> list[str]:
    labels, first_seen, objections = lesson.labels, dict[bytes, int](), []
    copies: dict[int, list[tuple[int, int]]] = {}
    twins = set(_near_twins(lesson, embeddings))
    for index in range(len(lesson)):
        earlier = first_seen.setdefault(hashlib.sha256(lesson.pixels(index).tobytes()).digest(), index)
        if labels[earlier] != labels[index]:
            twins.add((earlier, index))
        elif earlier != index:
            copies.setdefault(labels[index], []).append((earlier, index))
    counts = np.bincount(labels)
    by_classes: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for first, second in sorted(twins):
        by_classes.setdefault((labels[first], labels[second]), []).append((first, second))
    for (one, other), found in by_classes.items():
        if len(found) >= 0.05 * min(counts[one], counts[other]):  # a large folder outvotes a slip
            objections.append(
                f"The same picture is given as {parent.class_names[one]!r} and as {parent.class_names[other]!r}: "
                f"{' and '.join(map(lesson.describe, found[0]))}."
            )
    for label, found in copies.items():
        if 2 * len(found) >= counts[label]:
            objections.append(
                f"{len(found)} of the {counts[label]} shots of {parent.class_names[label]!r} are duplicates, "
                f"such as {' and '.join(map(lesson.describe, found[0]))}."
            )
    return objections


def _near_twins(lesson: Lesson, embeddings: Array) -> list[tuple[int, int]]:
    """Shots of two classes between which nothing changed but the sensor's noise."""
    if len(lesson) > _MOST_COMPARED:
        return []
    alike = (embeddings @ embeddings.T > _SAME_PICTURE_COSINE) & (lesson.labels[:, None] < lesson.labels)

    def blocks(index: int) -> Array:
        pixels = lesson.pixels(index)
        side = max(len(pixels) // 8, 1)
        return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BOX), np.int16)

    small = {index: blocks(index) for index in np.unique(np.argwhere(alike)).tolist()}
    return [(a, b) for a, b in np.argwhere(alike).tolist() if np.abs(small[a] - small[b]).max() <= _SAME_PICTURE_LEVELS]


def check_result(draft: Version, lesson: Lesson, embeddings: Array) -> list[str]:
    """A collapse: one answer for nearly all of the shots, or for nearly all of an earlier domain's class means."""
    groups = [("its own shots", embeddings, lesson.labels)] + [
        (f"the classes in {record.domain!r}", normalize(record.current_means), record.class_ids)
        for record in draft.statistics
        if record.version != draft.number
    ]
    for what, rows, truth in groups:
        answers = np.bincount(draft.probabilities(rows).argmax(axis=1))
        if answers.max() >= 0.9 * len(rows) and np.bincount(truth).max() < 0.75 * len(rows):
            return [
                f"The new version collapses: it calls nearly all of {what} {draft.class_names[answers.argmax()]!r}."
            ]
    return []


def check_held_out(draft: Version, held_out: Lesson, before: Array, after: Array) -> list[str]:
    """Worse on the held-out pictures, by more than chance. `before` and `after` mark the right answers."""
    lost, gained = before & ~after, after & ~before
    drop = int(lost.sum()) - int(gained.sum())
    if drop <= max(0.1 * len(held_out), 2 * math.sqrt((lost | gained).sum())):
        return []
    worst = draft.class_names[np.bincount(held_out.labels[lost]).argmax()]
    return [
        f"Accuracy on the held-out pictures falls from {before.mean():.0%} to {after.mean():.0%}, "
        f"most of all for {worst!r}."
    ]
