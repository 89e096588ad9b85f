"""What to do next, ranked by how many of the owner's own pictures each step is about."""

import itertools
import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from edge_fsdil.core.names import name_key, quoted
from edge_fsdil.head.head import UNLIKE
from edge_fsdil.learning.regions import Tighter
from edge_fsdil.learning.report import Advice, Score
from edge_fsdil.versions.version import Version

_MOST_STEPS, _MOST_OF_A_KIND = 4, 2
_MANY_UNLIKE = 0.25  # of the pictures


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
    """For pictures of a `domain`, if that is known. With no `score`, none could be checked."""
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
        text += f" It replaces the earlier lessons{f', so teach {quoted(others)} again' * bool(others)}."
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
    for label, costs in score.thresholds.items():
        best = max(costs, key=lambda cost: cost.wrong_avoided - cost.right_lost)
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
