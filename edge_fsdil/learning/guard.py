"""Reasons not to activate a version, and cautions about it, in words."""

import math
from collections.abc import Mapping

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.names import name_key, quoted
from edge_fsdil.head.guard import Solved, costs, mistaken, swapped
from edge_fsdil.head.head import UNLIKE, Judged
from edge_fsdil.head.sums import by_domain, taught_ids
from edge_fsdil.versions.version import Origin, Version
from edge_fsdil.workbench.shots import Shots

NOT_FINITE = "Learning gave values that are not finite. Try --precision fp32, or a lower learning_rate."
FEW_MISTAKES = 2
_MOST_NAMED = 5
_MOST_LOST, _MOST_LOST_OF_A_CLASS = 0.15, 0.5  # in a domain
_MOST_UNKNOWN = 0.25  # of a class's pictures
_LEAST_GAIN = 0.1  # of the held-out cross-entropy, for trained prompts


def check_labels(
    version: Version, domain: str, features: Array, labels: Array
) -> tuple[list[tuple[str, str]], list[str]]:
    """The pairs of classes that look swapped, and objections to labels that contradict the version's lessons.

    CLIP's reading of a name like "open" is too unsure to overrule its owner.
    """
    linear, in_domain = version.head.linear, taught_ids(by_domain(version.lessons).get(name_key(domain), ()))
    pairs, lone = (
        [(version.class_name(one), version.class_name(other)) for one, other in found[:_MOST_NAMED]]
        for found in (
            swapped(linear, taught_ids(version.lessons), features, labels),
            mistaken(linear, in_domain, features, labels),
        )
    )
    return pairs, [
        *(
            f"The shots of {one!r} and {other!r} look swapped: each is more like the other class."
            for one, other in pairs
        ),
        *(
            f"The shots of {given!r} look like what was taught as {seen!r} in {domain!r}. "
            f"If they do show {given!r}, add a few of {seen!r} to the lesson."
            for given, seen in lone
        ),
    ]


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
    kept = {
        lesson: rest.pop(key) for lesson in source.lessons if (key := (lesson.ids, lesson.class_ids.tobytes())) in rest
    }
    before, after = Solved(tuple(kept), source.linear_for), Solved((*kept.values(), *rest.values()), draft.linear_for)
    found = costs(before, after, source.spans) if kept else []
    objections = [
        f"About {cost.worst_share:.0%} of what was taught as {draft.class_name(cost.class_id)!r} in {cost.domain!r} "
        f"would then read as {draft.class_name(cost.taken_by)!r}."
        for cost in sorted(found, key=lambda cost: -cost.worst_share)
        if cost.share > _MOST_LOST or cost.worst_share > _MOST_LOST_OF_A_CLASS
    ]
    return {cost.domain: round(100 * max(cost.share, 0), 1) for cost in found}, objections[:1]


def costs_in_words(points: Mapping[str, float]) -> str:
    lost = [
        f"{domain!r} {points[domain]:.0f}"
        for domain in sorted(points, key=points.__getitem__)[::-1]
        if points[domain] >= 1
    ]
    if not lost:
        return f"By their sums, it costs {quoted(points)} less than a point of accuracy."
    return f"By their sums, it costs about these points of accuracy: {', '.join(lost)}."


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
    right = int((probabilities.argmax(axis=1) == labels).sum()) if len(labels) else 0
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


def check_absent_classes(draft: Version, domain: str) -> list[str]:
    shown = taught_ids(by_domain(draft.lessons)[name_key(domain)])
    absent = [entry.name for entry in draft.classes if entry.id not in shown]
    return [f"No pictures of {quoted(absent)} were taught in {domain!r}. Teach them there when you can."] * bool(
        absent and not draft.knows_only_normal
    )


def check_lone_class(draft: Version) -> list[str]:
    if draft.taught.sum() > 1 or draft.knows_only_normal:
        return []
    return [
        f"It has seen only {draft.class_names[draft.taught.argmax()]!r}, so it cannot tell anything apart yet. "
        "Teach it another class."
    ]


def check_replaced(parent: Version, draft: Version) -> list[str]:
    count = len(parent.corrections) - len(draft.corrections)
    return [f"Its shots give {count} corrected picture{'s' * (count > 1)} another label, which now counts."] * bool(
        count
    )


def check_known(draft: Version, lesson: Shots, judged: Judged) -> list[str]:
    """A class whose pictures the new version goes on calling unknown."""
    missed, shown = np.bincount(lesson.labels, [each == UNLIKE for each in judged.reasons]), np.bincount(lesson.labels)
    worst = int((missed / np.maximum(shown, 1)).argmax())
    if missed[worst] <= _MOST_UNKNOWN * shown[worst] or (missed[worst] == 1 and shown[worst] > 1):
        return []
    return [
        f"{missed[worst]:.0f} of {shown[worst]} pictures of {draft.class_names[worst]!r} still read as unknown. "
        "Teach more of them, or raise unknown_threshold."
    ]
