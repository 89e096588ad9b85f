"""How right a classifier's answers to labelled pictures were, in `score` or a lesson, and what to do next."""

import heapq
import itertools
import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import name_key, quoted
from edge_fsdil.head.head import UNLIKE
from edge_fsdil.pictures.region import Region
from edge_fsdil.versions.version import Version

THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_Z = 1.96  # for a 95% interval
_MOST_PROBABILITIES = 10  # that a picture keeps, of up to a thousand
_MOST_STEPS, _MOST_OF_A_KIND = 4, 2
_MANY_UNLIKE = 0.25  # of the pictures


@dataclass(frozen=True)
class ScoredPicture:
    name: str  # the file, or other words that let its owner find the picture
    label: str
    answer: str | None  # None is unknown
    probabilities: Mapping[str, float]
    novelty: float | None = None
    camera: str | None = None
    view: str | None = None
    withheld: str | None = None  # the answer that a least confidence turned into unknown
    reason: str | None = None  # why it is unknown

    @classmethod
    def of(cls, name: str, label: str, probabilities: Mapping[str, float]) -> "ScoredPicture":
        """By its best guess. The label's probability is kept however low it is."""
        likeliest = heapq.nlargest(_MOST_PROBABILITIES, probabilities, key=probabilities.__getitem__)
        kept = {each: round(share, 4) for each, share in probabilities.items() if each == label or each in likeliest}
        return cls(name, label, likeliest[0], kept)


@dataclass(frozen=True)
class Tally:
    images: int
    right: int
    wrong: int  # were given another class
    unknown: int
    accuracy: float | None  # percent; None for a label that counts in no accuracy
    interval: tuple[float, float] | None  # Wilson's, at 95%


@dataclass(frozen=True)
class ThresholdEffect:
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
    thresholds: dict[str, list[ThresholdEffect]]  # by answer, ascending; with the least that avoids every wrong one
    mistakes: list[ScoredPicture]  # the surest wrong answers first, and the unknown last
    advice: list[Advice] = field(default_factory=list)  # the best first

    def taken_for(self, label: str, most: int) -> list[tuple[str, int]]:
        """The other classes that its pictures read as, and how often, the commonest first."""
        others = {name: count for name, count in self.confusion[label].items() if name != label}
        return Counter(others).most_common(most)

    @classmethod
    def of(cls, rows: Iterable[ScoredPicture], classes: Sequence[str], version: int | None = None) -> "Score":
        """`rows` may be a stream: of one that is right, only a few numbers are kept."""
        spellings, known, mistakes = {name_key(name): name for name in classes}, set(classes), []
        total, reasons = Counter[str](), Counter[str]()
        labels, confusion, cameras, views = (defaultdict[str, Counter[str]](Counter) for _ in range(4))
        confidences = defaultdict[str, tuple[list[float], list[float]]](lambda: ([], []))  # of the wrong, and right
        novelties: tuple[list[float], list[float]] = [], []  # of foreign labels, and of classes
        for row in rows:
            label = spellings.setdefault(name_key(row.label), row.label)
            is_unknown = row.answer is None
            is_right = row.answer == (label if label in known else None)
            outcome = Counter(images=1, right=int(is_right), unknown=int(is_unknown))
            outcome["wrong"] = int(not is_right and not is_unknown)
            labels[label] += outcome
            if label in known or len(classes) == 1:
                total += outcome
                for groups, name in ((cameras, row.camera), (views, row.view)):
                    if name is not None:
                        groups[name] += outcome
                if is_unknown and row.reason:
                    reasons[row.reason] += 1
            if row.answer is not None:
                confusion[label][row.answer] += 1
            if (given := row.answer or row.withheld) is not None:
                confidences[given][given == label].append(row.probabilities[given])
            if row.novelty is not None:
                novelties[label in known].append(row.novelty)
            if not is_right:
                likeliest = heapq.nlargest(_MOST_PROBABILITIES, row.probabilities.items(), key=lambda each: each[1])
                mistakes.append(replace(row, label=label, probabilities=dict(likeliest)))

        foreign = [label for label in spellings.values() if label not in known]
        if not total:
            raise EdgeFsdilError(
                f"Unknown class {quoted(foreign)}: this classifier knows {quoted(classes)}."
                if foreign
                else "There are no pictures to score.",
                "Give some pictures for at least one of its classes.",
            )
        by_label = {label: _tally(labels[label]) for label in spellings.values()}
        if len(classes) > 1:
            by_label |= {label: replace(by_label[label], right=0, accuracy=None, interval=None) for label in foreign}
        return cls(
            **vars(_tally(total)),
            version=version,
            classes=list(classes),
            per_class={label: tally.accuracy for label, tally in by_label.items() if tally.accuracy is not None},
            by_label=by_label,
            by_camera={name: _tally(own) for name, own in cameras.items()},
            by_view={name: _tally(own) for name, own in views.items()},
            confusion={label: dict(confusion[label]) for label in by_label},
            reasons=dict(reasons.most_common()),
            foreign=foreign,
            auroc=_auroc(*novelties),
            thresholds={name: _effects(*confidences[name]) for name in classes if name in confidences},
            mistakes=sorted(mistakes, key=lambda row: 0 if row.answer is None else -row.probabilities[row.answer]),
        )


def worst(tallies: Mapping[str, Tally], most: int) -> dict[str, Tally]:
    """In their own order: those with the most pictures that are not right."""
    kept = set(heapq.nlargest(most, tallies, key=lambda name: tallies[name].images - tallies[name].right))
    return {name: tally for name, tally in tallies.items() if name in kept}


def _tally(counts: Counter[str]) -> Tally:
    images, right = counts["images"], counts["right"]
    if not images:
        return Tally(0, 0, 0, 0, None, None)
    middle, reach = right + _Z**2 / 2, _Z * math.sqrt(right * (images - right) / images + _Z**2 / 4)
    low, high = (round(100 * max(edge, 0.0) / (images + _Z**2), 2) for edge in (middle - reach, middle + reach))
    return Tally(images, right, counts["wrong"], counts["unknown"], round(100 * right / images, 2), (low, high))


def _effects(wrong: list[float], right: list[float]) -> list[ThresholdEffect]:
    surest = min(max(wrong), 0.999) if wrong else 1
    enough = [step / 100 for step in range(101) if step / 100 > surest][:1]
    return [
        ThresholdEffect(least, *(sum(confidence < least for confidence in own) for own in (wrong, right)))
        for least in sorted({*THRESHOLDS, *enough})
    ]


def _auroc(higher: list[float], lower: list[float]) -> float | None:
    """A tie counts as half."""
    if not higher or not lower:
        return None
    ordered = np.sort(lower)
    below = np.searchsorted(ordered, higher, "left") + np.searchsorted(ordered, higher, "right")
    return round(float(50 * below.mean() / len(lower)), 2)


class Tighter(NamedTuple):
    """A part of the view's picture, with the shares of the held-out shots' views that are right without and with it."""

    part: Region
    before: float
    after: float


class Flags(NamedTuple):
    """By which a command finds the classifier, its camera, and the files that were given."""

    classifier: tuple[str, ...] = ()
    camera: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    has_more: bool = False  # whether some of the files are yet to be learned

    def learn(self, domain: str, *more: str, only: Iterable[str] = (), needs_new: bool = True) -> str:
        source = self.files if self.files and (self.has_more or not needs_new) else self.camera
        names = [] if any("," in name for name in only) else list(only)
        chosen = ["--only", ",".join(names)] if names else []
        return shlex.join(["edge-fsdil", "learn", "--domain", domain, *more, *chosen, *source])


def advice_for(
    version: Version, domain: str | None, score: Score | None, tighter: Tighter | None, flags: Flags
) -> list[Advice]:
    """Ranked by how many pictures each step is about. Their `domain` may be unknown, and they may have no `score`."""
    if version.knows_only_normal:  # it is meant to call pictures unknown
        return []
    known = {*map(name_key, version.domains)}
    new = next(name for number in itertools.count(1) if (name := f"new-{number}") not in known)
    domain, steps = domain or (version.domains[0] if len(known) == 1 else new), []
    if version.untaught:
        text, share = f"Teach {quoted(version.untaught)}, of which it has no picture.", 1 - version.taught.mean()
        command = flags.learn(domain, only=version.untaught)
        steps.append(Advice("shots", text, command, _points(share), version.untaught[0]))
    elif score is None:
        text = "Nothing could be checked, since each class was shown only once. Show each again at another moment."
        steps.append(Advice("shots", text, flags.learn(domain), 100))
    if tighter:
        part, before, after = tighter
        text = f"Read only the part {part}: that took held-out shots from {before:.0%} to {after:.0%} right."
        others = [each for each in version.domains if name_key(each) != name_key(domain)]
        text += " It replaces the earlier lessons" + (f", so teach {quoted(others)} again." if others else ".")
        command = flags.learn(domain, "--afresh", needs_new=False)
        steps.append(Advice("region", text, command, _points(after - before)))
    if score:
        if (unlike := score.reasons.get(UNLIKE, 0)) > _MANY_UNLIKE * score.images:
            text = f"{unlike} of {score.images} pictures are unlike anything taught. Teach their light as a new domain."
            steps.append(Advice("domain", text, flags.learn(new), _points(unlike / score.images)))
        for kind in (_more_shots(score, domain, flags), _thresholds(score, flags)):
            steps += _ranked(kind)[:_MOST_OF_A_KIND]
    return _ranked(steps)[:_MOST_STEPS]


def _more_shots(score: Score, domain: str, flags: Flags) -> Iterator[Advice]:
    """With the class that it is taken for, without which the guard would take them for mislabelled."""
    for label in score.classes:
        own = score.by_label[label]
        if missed := own.images - own.right:
            rivals = [name for name, _ in score.taken_for(label, 1)]
            text = f"Teach more of {label!r}: {missed} of its {own.images} {'was' if missed == 1 else 'were'} not right"
            text += f", and it was taken for {rivals[0]!r} most." if rivals else "."
            yield Advice(
                "shots", text, flags.learn(domain, only=[label, *rivals]), _points(missed / score.images), label
            )


def _thresholds(score: Score, flags: Flags) -> Iterator[Advice]:
    """It makes no answer right, so it counts half."""
    for label, effects in score.thresholds.items():
        best = max(effects, key=lambda effect: effect.wrong_avoided - effect.right_lost)
        still_wrong = sum(answers.get(label, 0) for other, answers in score.confusion.items() if other != label)
        if (gain := min(best.wrong_avoided, still_wrong) - best.right_lost) > 1:  # it may have one already
            least = best.least_confidence
            text = (
                f"Say {label!r} only when {least:.0%} sure: {best.wrong_avoided} wrong answers "
                f"and {best.right_lost} right would read unknown."
            )
            command = shlex.join(["edge-fsdil", "classes", "threshold", *flags.classifier, "--", label, f"{least:g}"])
            yield Advice("threshold", text, command, _points(gain / score.images / 2), label, least)


def _ranked(steps: Iterable[Advice]) -> list[Advice]:
    return sorted(steps, key=lambda step: -step.points)


def _points(share: float) -> float:
    return round(100 * float(share), 1)
