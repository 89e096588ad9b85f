"""How right a classifier's answers to labelled pictures were: for `score`, and for a lesson's out-of-fold answers."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import name_key, quoted

THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_Z = 1.96  # for a 95% interval
_MOST_PROBABILITIES = 10  # that a mistake keeps, of up to a thousand


@dataclass(frozen=True)
class Answered:
    name: str  # the file, or other words that let its owner find the picture
    label: str
    answer: str | None  # None is unknown
    probabilities: Mapping[str, float]
    novelty: float | None = None
    camera: str | None = None
    view: str | None = None
    withheld: str | None = None  # the answer that a least confidence turned into unknown
    reason: str | None = None  # why it is unknown


@dataclass(frozen=True)
class Tally:
    images: int
    right: int
    wrong: int  # were given another class
    unknown: int
    accuracy: float | None  # percent; None for a label that counts in no accuracy
    interval: tuple[float, float] | None  # Wilson's, at 95%


@dataclass(frozen=True)
class Cost:
    """What a least confidence for one class would turn into unknown, against having none."""

    least_confidence: float
    wrong_avoided: int
    right_lost: int


@dataclass(frozen=True)
class Advice:
    """A next step."""

    kind: Literal["region", "shots", "domain", "threshold"]
    text: str
    command: str
    points: float  # of the pictures that it was measured on, the percentage that it is about
    label: str | None = None  # the class to show again, or to give a least confidence
    least_confidence: float | None = None


@dataclass(frozen=True)
class Score(Tally):
    """Unknown is never right, except that a classifier of one class is meant to call everything else unknown.

    With more classes, labels that it lacks are `foreign`, and count in no accuracy.
    """

    accuracy: float
    interval: tuple[float, float]
    version: int | None
    classes: list[str]
    per_class: dict[str, float]  # the accuracy of each label that has one
    by_label: dict[str, Tally]  # the classes, even those without pictures, and then the other labels
    by_camera: dict[str, Tally]
    by_view: dict[str, Tally]
    confusion: dict[str, dict[str, int]]  # by label and answer, without zeros; unknown is in `by_label`
    reasons: dict[str, int]  # why pictures read unknown, the commonest first
    foreign: list[str]
    auroc: float | None  # percent; how often a picture of a foreign label has more novelty than one of a class
    thresholds: dict[str, list[Cost]]  # by answer, ascending; among them the least that avoids every wrong one
    mistakes: list[Answered]  # the surest wrong answers first, and the unknown last
    advice: list[Advice] = field(default_factory=list)  # the best first

    def taken_for(self, label: str, most: int) -> list[tuple[str, int]]:
        """The other classes that its pictures read as, and how often, the commonest first."""
        others = {name: count for name, count in self.confusion[label].items() if name != label}
        return Counter(others).most_common(most)

    @classmethod
    def of(cls, rows: Iterable[Answered], classes: Sequence[str], version: int | None = None) -> "Score":
        """`rows` may be a stream: of one that is right, only a few numbers are kept."""
        spellings, known = {name_key(name): name for name in classes}, set(classes)
        counts, mistakes = Counter[_Kind](), list[Answered]()
        confidences = defaultdict[str, tuple[list[float], list[float]]](lambda: ([], []))  # of the wrong, and right
        novelties: tuple[list[float], list[float]] = [], []  # of foreign labels, and of classes
        for row in rows:
            label = spellings.setdefault(name_key(row.label), row.label)
            is_right = row.answer == (label if label in known else None)
            counts[_Kind(label, row.answer, row.camera, row.view, is_right, row.reason)] += 1
            if (given := row.answer or row.withheld) is not None:
                confidences[given][given == label].append(row.probabilities[given])
            if row.novelty is not None:
                novelties[label in known].append(row.novelty)
            if not is_right:
                likeliest = heapq.nlargest(_MOST_PROBABILITIES, row.probabilities.items(), key=lambda each: each[1])
                mistakes.append(replace(row, label=label, probabilities=dict(likeliest)))

        foreign = [label for label in spellings.values() if label not in known]
        counted = {kind: count for kind, count in counts.items() if kind.label in known or len(classes) == 1}
        if not counted:
            raise EdgeFsdilError(
                f"Unknown class {quoted(foreign)}: this classifier knows {quoted(classes)}."
                if foreign
                else "There are no pictures to score.",
                "Give some pictures for at least one of its classes.",
            )
        by_label = {label: _tally({}) for label in spellings.values()} | _tallies(counts, "label")
        if len(classes) > 1:
            by_label |= {label: replace(by_label[label], right=0, accuracy=None, interval=None) for label in foreign}
        confusion, reasons = {label: Counter[str]() for label in by_label}, Counter[str]()
        for kind, count in counts.items():
            if kind.answer is not None:
                confusion[kind.label][kind.answer] += count
            elif kind.reason and kind in counted:
                reasons[kind.reason] += count
        return cls(
            **vars(_tally(counted)),
            version=version,
            classes=list(classes),
            per_class={label: tally.accuracy for label, tally in by_label.items() if tally.accuracy is not None},
            by_label=by_label,
            by_camera=_tallies(counted, "camera"),
            by_view=_tallies(counted, "view"),
            confusion={label: dict(answers) for label, answers in confusion.items()},
            reasons=dict(reasons.most_common()),
            foreign=foreign,
            auroc=_auroc(*novelties),
            thresholds={name: _costs(*confidences[name]) for name in classes if name in confidences},
            mistakes=sorted(mistakes, key=lambda row: 0 if row.answer is None else -row.probabilities[row.answer]),
        )


class _Kind(NamedTuple):
    label: str
    answer: str | None
    camera: str | None
    view: str | None
    is_right: bool
    reason: str | None


def worst(tallies: Mapping[str, Tally], most: int) -> dict[str, Tally]:
    """In their own order: those with the most pictures that are not right."""
    kept = set(heapq.nlargest(most, tallies, key=lambda name: tallies[name].images - tallies[name].right))
    return {name: tally for name, tally in tallies.items() if name in kept}


def _tallies(counts: Mapping[_Kind, int], by: str) -> dict[str, Tally]:
    groups = defaultdict[str, dict[_Kind, int]](dict)
    for kind, count in counts.items():
        if (name := getattr(kind, by)) is not None:
            groups[name][kind] = count
    return {name: _tally(own) for name, own in groups.items()}


def _tally(counts: Mapping[_Kind, int]) -> Tally:
    if not (images := sum(counts.values())):
        return Tally(0, 0, 0, 0, None, None)
    right = sum(count for kind, count in counts.items() if kind.is_right)
    wrong = sum(count for kind, count in counts.items() if kind.answer is not None and not kind.is_right)
    unknown = sum(count for kind, count in counts.items() if kind.answer is None)
    middle, reach = right + _Z**2 / 2, _Z * math.sqrt(right * (images - right) / images + _Z**2 / 4)
    low, high = (round(100 * max(edge, 0.0) / (images + _Z**2), 2) for edge in (middle - reach, middle + reach))
    return Tally(images, right, wrong, unknown, round(100 * right / images, 2), (low, high))


def _costs(wrong: list[float], right: list[float]) -> list[Cost]:
    surest = min(max(wrong), 0.999) if wrong else 1
    enough = [step / 100 for step in range(101) if step / 100 > surest][:1]
    return [
        Cost(least, *(sum(confidence < least for confidence in own) for own in (wrong, right)))
        for least in sorted({*THRESHOLDS, *enough})
    ]


def _auroc(higher: list[float], lower: list[float]) -> float | None:
    """A tie counts as half."""
    if not higher or not lower:
        return None
    ordered = np.sort(lower)
    below = np.searchsorted(ordered, higher, "left") + np.searchsorted(ordered, higher, "right")
    return round(float(50 * below.mean() / len(lower)), 2)
