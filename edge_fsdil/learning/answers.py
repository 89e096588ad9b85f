"""What a lesson makes of each of its own shots when it has not seen that shot, and which labels that casts doubt on."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.head.head import Judged
from edge_fsdil.learning.guard import FEW_MISTAKES
from edge_fsdil.learning.next_version import Learned
from edge_fsdil.learning.report import Answered
from edge_fsdil.workbench.shots import Shots

_SUSPECT_ODDS = 2.5  # of the answer against the label
_FEWEST_MOMENTS = 4  # of a class, for one of many mistakes to be put down to its label
_MOST_PROBABILITIES = 10  # beside the label's, of up to a thousand


def answers_and_suspects(
    learned: Learned, lesson: Shots, name_of: Callable[[int], str]
) -> tuple[list[Answered], list[Answered]]:
    """The shots of a moment have one answer, and are all suspect or none. The clearest suspects come first."""
    names, moments, answers, suspects = learned.draft.class_names, lesson.moments, [], []
    labels = lesson.labels[learned.moments]
    mistakes = sum(shares.argmax() != label for shares, label in zip(learned.probabilities, labels, strict=True))
    for first, shares in zip(learned.moments.tolist(), learned.probabilities, strict=True):
        answers.append(answer := _answered(name_of(first), label := lesson.labels[first], shares, names))
        can_tell = not learned.is_failing and (mistakes <= FEW_MISTAKES or (labels == label).sum() >= _FEWEST_MOMENTS)
        if can_tell and (odds := shares.max() / max(shares[label], 1e-9)) > _SUSPECT_ODDS:
            suspects += [(odds, replace(answer, name=name_of(at))) for at in np.flatnonzero(moments == first).tolist()]
    return answers, [shot for _, shot in sorted(suspects, key=lambda each: -each[0])]


def checked_answers(judged: Judged, pictures: Shots, names: list[str]) -> Iterator[Answered]:
    for at, (shares, reason) in enumerate(zip(judged.probabilities, judged.reasons, strict=True)):
        answer = _answered(pictures.describe(at), pictures.labels[at], shares, names)
        yield replace(answer, answer=None, reason=reason) if reason else answer


def _answered(name: str, label: int, shares: Array, names: list[str]) -> Answered:
    likeliest = np.argsort(-shares)[:_MOST_PROBABILITIES]
    kept = {names[each]: round(float(shares[each]), 4) for each in sorted({label, *likeliest})}
    return Answered(name, names[label], names[likeliest[0]], kept)
