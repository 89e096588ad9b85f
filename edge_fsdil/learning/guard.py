"""Reasons not to activate a version, and cautions about it. No old picture is left, so sums stand in for those."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from edge_fsdil.core.arrays import Array, Spans
from edge_fsdil.core.names import name_key, quoted
from edge_fsdil.head.head import UNLIKE
from edge_fsdil.head.sums import Lessons, Sums, by_domain, means_of, per_block, shares_of, taught_ids, widths_of
from edge_fsdil.versions.version import Origin, Version
from edge_fsdil.workbench.shots import Shots

NOT_FINITE = "Learning gave values that are not finite. Try --precision fp32, or a lower learning_rate."
FEW_MISTAKES = 2
_MOST_NAMED = 5
_SWAPPED_ERRORS = 1.5  # standard errors, for two classes
_MISTAKEN_ODDS = 8
_MOST_LOST, _MOST_LOST_OF_A_CLASS = 0.15, 0.5  # in a domain
_DRAWS, _NUDGE = 128, 0.1
_FLATTERY = 1.4  # as measured: the axes flatter a mean too, and a nudge leaves them as they are
_UNKEPT_AXES = 8  # the variance outside a lesson's axes acts as if it lay along so many
_MOST_UNKNOWN = 0.25  # of a class's pictures
_LEAST_GAIN = 0.1  # of the held-out cross-entropy, for trained prompts

Pairs = list[tuple[str, str]]  # of classes


def check_labels(version: Version, domain: str, features: Array, labels: Array) -> tuple[Pairs, list[str]]:
    """The classes that look swapped, and objections to labels that contradict the version's lessons.

    CLIP's reading of a name like "open" is too unsure to overrule its owner.
    """
    pairs = _swapped(version, features, labels)[:_MOST_NAMED]
    objections = [
        f"The shots of {one!r} and {other!r} look swapped: each is more like the other class." for one, other in pairs
    ]
    for given, seen in _mistaken(version, domain, features, labels)[:_MOST_NAMED]:
        objections.append(
            f"The shots of {given!r} look like what was taught as {seen!r} in {domain!r}. "
            f"If they do show {given!r}, add a few of {seen!r} to the lesson."
        )
    return pairs, objections


def _swapped(version: Version, features: Array, labels: Array) -> Pairs:
    """Pairs of known classes whose shots differ the opposite way round from what was taught, the clearest first.

    Only differences between the classes count, so whatever a new domain does to all of its pictures cancels.
    """
    head = version.head.linear
    class_ids = np.intersect1d(np.intersect1d(labels, taught_ids(version.lessons)), head.class_ids)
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
            pairs.append((version.class_name(class_ids[first]), version.class_name(class_ids[second])))
    return pairs


def _pairwise(matrix: Array) -> Array:
    """m[i,i] + m[j,j] − m[i,j] − m[j,i]"""
    own = np.diag(matrix)
    return own + own[:, None] - matrix - matrix.T


def _mistaken(version: Version, domain: str, features: Array, labels: Array) -> Pairs:
    """Classes whose shots surely read as one that the lesson does not show, with that one. Their domain knows both.

    With shots of both, `_swapped` judges. Without, they would drag the one class onto the other.
    """
    head, known_ids = version.head.linear, taught_ids(by_domain(version.lessons).get(name_key(domain), ()))
    pairs, class_ids, not_shown = [], np.unique(head.class_ids), np.setdiff1d(known_ids, labels)
    for class_id in np.intersect1d(np.intersect1d(labels, known_ids), class_ids).tolist():
        shares = head.probabilities(features[labels == class_id], class_ids).mean(axis=0)
        other = class_ids[shares.argmax()]
        if shares.max() > _MISTAKEN_ODDS * shares[class_ids == class_id][0] and other in not_shown:
            pairs.append((version.class_name(class_id), version.class_name(other)))
    return pairs


def check_twins(parent: Version, lesson: Shots) -> list[str]:
    objections, counts, by_classes = [], np.bincount(lesson.labels), dict[tuple[int, int], list[str]]()
    for pair in lesson.twins.clashes:
        one, other = lesson.labels[list(pair)]
        by_classes.setdefault((one, other), []).append(" and ".join(map(lesson.describe, pair)))
    for (one, other), found in by_classes.items():
        if len(found) >= 0.05 * min(counts[one], counts[other]):  # a large folder outvotes a slip
            objections.append(
                f"The same picture is given as {parent.class_names[one]!r} and as {parent.class_names[other]!r}: "
                f"{'; '.join(found[:_MOST_NAMED])}."
            )
    return objections[:_MOST_NAMED]


def check_costs(source: Version, draft: Version) -> tuple[dict[str, float], list[str]]:
    """The points of accuracy that the draft costs each domain of the source, and an objection if that is much."""
    rest = {(lesson.ids, lesson.class_ids.tobytes()): lesson for lesson in draft.lessons}
    kept = {each: rest.pop(key) for each in source.lessons if (key := (each.ids, each.class_ids.tobytes())) in rest}
    if not kept:
        return {}, []
    domains = by_domain(kept).values()
    points, objections = {}, dict[float, str]()  # the objections by the share that their class loses
    draws = [_deviations(own, source.spans) for own in domains]
    before = _drawn_answers(source, tuple(kept), (), draws)
    after = _drawn_answers(draft, tuple(kept.values()), tuple(rest.values()), draws)
    for own, was, now in zip(domains, before, after, strict=True):
        domain, class_ids = own[0].domain, taught_ids(own)
        losses = (was == class_ids[:, None]).mean(axis=1) - (now == class_ids[:, None]).mean(axis=1)
        points[domain] = round(100 * max(float(losses.mean()), 0), 1)
        worst = losses.argmax()
        if losses.mean() > _MOST_LOST or losses[worst] > _MOST_LOST_OF_A_CLASS:
            taken_by = int(np.bincount(now[worst], now[worst] != class_ids[worst]).argmax())
            objections.setdefault(
                losses[worst],
                f"About {losses[worst]:.0%} of what was taught as {draft.class_name(class_ids[worst])!r} "
                f"in {domain!r} would then read as {draft.class_name(taken_by)!r}.",
            )
    return points, [objections[max(objections)]] if objections else []


def _drawn_answers(version: Version, lessons: Lessons, later: Lessons, draws: list[Array]) -> Iterator[Array]:
    """[classes, draws] for each domain of `lessons`: the class id that a head of those and the `later` ones gives.

    A head knows the very means that it was made from, errors and all, and would never seem to forget them. By how
    much it flatters them shows when they are nudged along errors of their own, as in Stein's estimate of risk.
    """
    random = np.random.default_rng(1)
    nudged = tuple(_nudged(lesson, version.spans, random) for lesson in lessons)
    head, swayed = version.linear_for(lessons + later), version.linear_for(nudged + later)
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
    return along @ axes + across * spreads


def _unkept(lessons: Lessons, spans: Spans) -> Array:
    """[blocks]: the variance that lies along none of their axes."""
    unkept = [each.variances - per_block((each.axes**2).sum(axis=0), spans) for each in lessons]
    return (shares_of(lessons) @ unkept).clip(0)


def costs_in_words(points: Mapping[str, float]) -> str:
    worst_first = sorted(points, key=points.__getitem__)[::-1]
    if lost := [f"{domain!r} {points[domain]:.0f}" for domain in worst_first if points[domain] >= 1]:
        return f"By their sums, it costs about these points of accuracy: {', '.join(lost)}."
    return f"By their sums, it costs {quoted(points)} less than a point of accuracy."


def check_collapse(draft: Version, probabilities: Array, labels: Array) -> list[str]:
    answers = np.bincount(probabilities.argmax(axis=1))
    if answers.max() < 0.9 * len(labels) or np.bincount(labels).max() >= 0.75 * len(labels):
        return []
    return [f"The new version collapses: it calls nearly all of its own shots {draft.class_names[answers.argmax()]!r}."]


def check_held_out(draft: Version, held_out: Shots, before: Array, after: Array) -> list[str]:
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


def check_none_right(hits: Array) -> list[str]:
    if hits.any() or len(hits) < 2:
        return []
    return [f"It gets none of the {len(hits)} held-out pictures right. Check their labels, and the shots'."]


def check_own_shots(probabilities: Array, labels: Array) -> list[str]:
    """Less than half-way from chance to all right. A few mistakes are rather wrong labels."""
    right = int((probabilities.argmax(axis=1) == labels).sum())
    if len(labels) - right <= FEW_MISTAKES or right / len(labels) >= (1 + 1 / max(len(np.unique(labels)), 2)) / 2:
        return []
    return [
        f"The lesson fails on its own shots: only {right} of {len(labels)} are right when each is left out. "
        "That is too few to say that any label is wrong."
    ]


def fit_of(shares: Array, labels: Array) -> tuple[float, float]:
    """The share that is right and the cross-entropy, of the probabilities [shots, views, classes] of held-out shots."""
    if not len(labels):
        return 1.0, 0.0
    own = shares[np.arange(len(labels)), :, labels]
    return float((shares.argmax(axis=-1) == labels[:, None]).mean()), -float(np.log(own + 1e-9).mean())


def lack_of_gain(before: Array, after: Array, labels: Array) -> str | None:
    """Of trained prompts, from the probabilities of held-out shots without and with them."""
    (was, old), (now, new) = fit_of(before, labels), fit_of(after, labels)
    return None if now >= was and new < (1 - _LEAST_GAIN) * old else "The held-out shots show no gain from them."


def shortcoming(trained: Origin, plain: Origin) -> str | None:
    """Why a version with trained prompts is not to take the place of the one without."""
    if objections := [each for each in trained.objections if each not in plain.objections]:
        return objections[0]
    if worse := [domain for domain, cost in trained.costs.items() if cost > plain.costs[domain]]:
        return f"They would cost {worse[0]!r} some accuracy."
    if trained.after is not None and plain.after is not None and trained.after < plain.after:
        return f"They got {trained.after:.1f}% of the held-out pictures right, against {plain.after:.1f}% without."
    return None


def cautions_about(parent: Version, draft: Version, domain: str) -> Iterator[str]:
    """What the lessons still lack, and which corrections this one has overruled."""
    if not draft.knows_only_normal:
        shown = taught_ids(by_domain(draft.lessons)[name_key(domain)])
        if draft.taught.sum() <= 1:
            only = draft.class_names[draft.taught.argmax()]
            yield f"It has seen only {only!r}, so it cannot tell anything apart yet. Teach it another class."
        elif absent := [entry.name for entry in draft.classes if entry.id not in shown]:
            yield f"No pictures of {quoted(absent)} were taught in {domain!r}. Teach them there when you can."
    if count := len(parent.corrections) - len(draft.corrections):
        yield f"Its shots give {count} corrected picture{'s' * (count > 1)} another label, which now counts."


def check_known(draft: Version, labels: Array, reasons: list[str | None]) -> list[str]:
    """A class whose pictures the new version goes on calling unknown."""
    missed, shown = np.bincount(labels, [each == UNLIKE for each in reasons]), np.bincount(labels)
    worst = int((missed / np.maximum(shown, 1)).argmax())
    if missed[worst] <= _MOST_UNKNOWN * shown[worst] or (missed[worst] == 1 and shown[worst] > 1):
        return []
    return [
        f"{missed[worst]:.0f} of {shown[worst]} pictures of {draft.class_names[worst]!r} still read as unknown. "
        "Teach more of them, or raise unknown_threshold."
    ]
