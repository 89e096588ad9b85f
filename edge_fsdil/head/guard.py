"""What a change would do to the earlier lessons, found from their sums, since no old picture is left."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.head.sums import Lessons, Spans, Sums, by_domain, means_of, per_block, shares_of, taught_ids, widths_of
from edge_fsdil.head.vote import Linear

_DRAWS, _NUDGE = 128, 0.1
_FLATTERY = 1.4  # as measured: the axes flatter a mean too, and a nudge leaves them as they are
_UNKEPT_AXES = 8  # the variance outside a lesson's axes acts as if it lay along so many
_SWAPPED_ERRORS = 1.5  # standard errors, for two classes
_MISTAKEN_ODDS = 8


class Solved(NamedTuple):
    lessons: Lessons
    head_of: Callable[[Lessons], Linear]


class Cost(NamedTuple):
    domain: str
    share: float  # of its pictures, which were right and are no longer; below 0 for a gain
    worst_share: float  # the same for the class that loses most
    class_id: int
    taken_by: int


def costs(before: Solved, after: Solved, spans: Spans) -> list[Cost]:
    """For each domain of the lessons `before`. Features drawn from its sums stand in for its pictures."""
    found, count, domains = [], len(before.lessons), by_domain(before.lessons).values()
    draws = [_deviations(own, spans) for own in domains]
    answers = zip(*(_answers(each, count, draws, spans) for each in (before, after)), strict=True)
    for own, (was, now) in zip(domains, answers, strict=True):
        class_ids = taught_ids(own)
        losses = (was == class_ids[:, None]).mean(axis=1) - (now == class_ids[:, None]).mean(axis=1)
        worst = int(losses.argmax())
        taken_by = int(np.bincount(now[worst], now[worst] != class_ids[worst]).argmax())
        found.append(Cost(own[0].domain, float(losses.mean()), float(losses[worst]), int(class_ids[worst]), taken_by))
    return found


def _answers(solved: Solved, count: int, draws: list[Array], spans: Spans) -> Iterator[Array]:
    """[classes, draws] for each domain of the first `count` lessons: the class id of the head's best row.

    A head knows the very means that it was made from, errors and all, and would never seem to forget them. By how
    much it flatters them shows when they are nudged along errors of their own, as in Stein's estimate of risk.
    """
    random, lessons = np.random.default_rng(1), solved.lessons[:count]
    nudged = tuple(_nudged(lesson, spans, random) for lesson in lessons)
    head, swayed = (solved.head_of(own + solved.lessons[count:]) for own in (lessons, nudged))
    for own, moved, deviations in zip(by_domain(lessons).values(), by_domain(nudged).values(), draws, strict=True):
        means, offsets = means_of(own), head.rows(deviations) - head.bias
        nudges = means_of(moved) - means
        flattery = (swayed.rows(nudges) - swayed.bias - head.rows(nudges) + head.bias) * _FLATTERY / _NUDGE**2
        yield np.stack([head.class_ids[(centre + offsets).argmax(axis=1)] for centre in head.rows(means) - flattery])


def _nudged(lesson: Sums, spans: Spans, random: np.random.Generator) -> Sums:
    errors = _unkept((lesson,), spans) / (lesson.counts[:, None] - 1).clip(1)  # [classes, blocks]; squared
    sizes = np.repeat(np.sqrt(errors / widths_of(spans), dtype=np.float32), widths_of(spans), axis=1)
    return replace(lesson, means=lesson.means + _NUDGE * sizes * random.standard_normal(sizes.shape, np.float32))


def drawn_shots(lesson: Sums, spans: Spans) -> tuple[Array, Array]:
    """Features and labels that stand in for those of a lesson from elsewhere."""
    rows = np.repeat(np.arange(len(lesson.counts)), lesson.counts.clip(max=_DRAWS // 8))
    deviations = _deviations((lesson,), spans)[np.arange(len(rows)) % _DRAWS]
    centred = deviations - (rows[:, None] == rows) / np.bincount(rows)[rows] @ deviations
    return lesson.means[rows] + centred, lesson.class_ids[rows]


def _deviations(lessons: Lessons, spans: Spans) -> Array:
    """[draws, features], the same each time."""
    random, shares = np.random.default_rng(0), shares_of(lessons)
    axes = np.concatenate([share**0.5 * lesson.axes for share, lesson in zip(shares, lessons, strict=True)])
    spreads = np.repeat(np.sqrt(_unkept(lessons, spans) / _UNKEPT_AXES), widths_of(spans))
    along, across = (random.standard_normal((_DRAWS, size), np.float32) for size in axes.shape)
    deviations: Array = along @ axes + across * spreads
    return deviations


def _unkept(lessons: Lessons, spans: Spans) -> Array:
    """[blocks]: the variance that lies along none of their axes."""
    unkept: Array = shares_of(lessons) @ [
        each.variances - per_block((each.axes**2).sum(axis=0), spans) for each in lessons
    ]
    return unkept.clip(0)


def swapped(head: Linear, known_ids: Array, features: Array, labels: Array) -> list[tuple[int, int]]:
    """Pairs of known classes whose shots differ the opposite way round from what was taught, the clearest first.

    Only differences between the classes count, so whatever a new domain does to all of its pictures cancels.
    """
    class_ids = np.intersect1d(np.intersect1d(labels, known_ids), head.class_ids)
    if len(class_ids) < 2:
        return []
    rows = head.rows(features)
    logits = np.stack([rows[:, head.class_ids == each].max(axis=1) for each in class_ids], axis=1)
    by_class = [logits[labels == each] for each in class_ids]
    means, counts = np.stack([own.mean(axis=0) for own in by_class]), np.array([len(own) for own in by_class])
    deviations = np.concatenate([own - mean for own, mean in zip(by_class, means, strict=True)])
    # One more shot with a variance of 1 speaks for a still scene, and for single shots.
    variances = (_pairwise(deviations.T @ deviations) + 1) / (counts.sum() - len(counts) + 1)
    errors = -_pairwise(means) / np.sqrt(variances * (1 / counts + 1 / counts[:, None]))
    bar = math.sqrt(_SWAPPED_ERRORS**2 + 2 * math.log(math.comb(len(counts), 2)))  # more pairs give chance more tries
    pairs, named = [], set[int]()
    for first, second in sorted(np.argwhere(np.triu(errors, 1) > bar).tolist(), key=lambda at: -errors[tuple(at)]):
        if not named & {first, second}:
            named |= {first, second}
            pairs.append((int(class_ids[first]), int(class_ids[second])))
    return pairs


def mistaken(head: Linear, known_ids: Array, features: Array, labels: Array) -> list[tuple[int, int]]:
    """Classes whose shots surely read as one that the lesson does not show, with that one. Their domain knows both.

    With shots of both, `swapped` judges. Without, they would drag the one class onto the other.
    """
    pairs, class_ids = [], np.unique(head.class_ids)
    for class_id in np.intersect1d(np.intersect1d(labels, known_ids), class_ids).tolist():
        shares = head.probabilities(features[labels == class_id], class_ids).mean(axis=0)
        other = int(class_ids[shares.argmax()])
        if shares.max() > _MISTAKEN_ODDS * shares[class_ids == class_id][0] and other in np.setdiff1d(
            known_ids, labels
        ):
            pairs.append((class_id, other))
    return pairs


def _pairwise(matrix: Array) -> Array:
    """m[i,i] + m[j,j] − m[i,j] − m[j,i]"""
    own = np.diag(matrix)
    differences: Array = own + own[:, None] - matrix - matrix.T
    return differences
