"""What a lesson makes of each of its own shots when it has not seen that shot, and which labels that casts doubt on."""

from collections.abc import Callable

import numpy as np

from edge_fsdil.learning.learner import Learned
from edge_fsdil.learning.report import Answered
from edge_fsdil.learning.shots import Shots

_SUSPECT_ODDS = 2.5  # of the answer against the label
_MOST_PROBABILITIES = 10  # beside the label's, of up to a thousand


def answers_and_suspects(
    learned: Learned, lesson: Shots, name_of: Callable[[int], str]
) -> tuple[list[Answered], list[Answered]]:
    """Twins have one answer, and are all suspect or none. The clearest suspects come first."""
    names, answers, suspects = learned.draft.class_names, [], []
    for index, shares in zip(learned.shots.tolist(), learned.probabilities, strict=True):
        label, likeliest = lesson.labels[index], np.argsort(-shares)[:_MOST_PROBABILITIES]
        kept = {names[each]: round(float(shares[each]), 4) for each in sorted({label, *likeliest})}
        answers.append(Answered(name_of(index), names[label], names[likeliest[0]], kept))
        if (odds := shares.max() / max(shares[label], 1e-9)) > _SUSPECT_ODDS:
            twins = np.flatnonzero(lesson.twins.firsts == index).tolist()
            suspects += [(odds, Answered(name_of(twin), names[label], names[likeliest[0]], kept)) for twin in twins]
    return answers, [shot for _, shot in sorted(suspects, key=lambda each: -each[0])]
