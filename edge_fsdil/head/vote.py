"""The blocks' discriminants and the prompts' own head, joined into one matrix by how each did on held-out shots.

N: pictures, C: classes, F: features, K: blocks. The voters are the blocks, and last the prompts' own head.
"""

from dataclasses import dataclass

import numpy as np

from edge_fsdil.core.arrays import Array, log_softmax, softmax
from edge_fsdil.head.lda import Discriminants
from edge_fsdil.head.sums import Lessons, Spans, by_domain, taught_ids, widths_of
from edge_fsdil.head.tuning import Tuning

SCALES = np.array([0.5, 1, 2, 4, 8], np.float32)  # at which each voter is tried
OWN_LEAD = 4.0  # in logits: by how much the prompts' own head commonly prefers the right class
EARLY_BLOCKS = 2  # those that half of the tower gives
_FEWEST_TRIALS = 8


@dataclass(frozen=True, eq=False)
class Linear:
    """One matrix product. A class owns any number of rows: one for each domain, or none."""

    weight: Array  # [rows, width]; it reads the last features, so as wide as the embedding it reads that alone
    bias: Array  # [rows]
    class_ids: Array  # [rows]

    @classmethod
    def of(cls, weight: Array, class_ids: Array, bias: Array | None = None) -> "Linear":
        bias = np.zeros(len(weight)) if bias is None else bias
        return cls(weight.astype(np.float32), bias.astype(np.float32), class_ids.astype(np.int64))

    @classmethod
    def empty(cls, width: int) -> "Linear":
        return cls.of(np.zeros((0, width)), np.zeros(0))

    @property
    def is_empty(self) -> bool:
        return len(self.weight) == 0

    def knows(self, class_ids: Array) -> bool:
        return bool(np.isin(class_ids, self.class_ids).all())

    def rows(self, features: Array) -> Array:
        """[N, rows]"""
        logits: Array = features[:, -self.weight.shape[1] :] @ self.weight.T + self.bias
        return logits

    def probabilities(self, features: Array, class_ids: Array) -> Array:
        """[N, C] for ascending `class_ids`; even while it knows no class."""
        if self.is_empty:
            return np.full((len(features), len(class_ids)), 1 / len(class_ids))
        pictures, classes = len(features), len(class_ids)
        places = classes * np.arange(pictures)[:, None] + np.searchsorted(class_ids, self.class_ids)
        totals = np.bincount(places.ravel(), softmax(self.rows(features)).ravel(), pictures * classes)
        return np.minimum(totals.reshape(pictures, classes), 1.0)

    def for_classes(self, class_ids: Array) -> "Linear":
        """Of a head with one row for each class: those of `class_ids`, and the mean row for any that it lacks."""
        shares = _row_shares(self.class_ids, class_ids)
        return Linear.of(shares @ self.weight, class_ids, shares @ self.bias)

    def without(self, class_id: int) -> "Linear":
        kept = self.class_ids != class_id
        return Linear(self.weight[kept], self.bias[kept], self.class_ids[kept])


def losses_of(logits: Array, labels: Array) -> Array:
    """[voters, scales], from held-out logits [N, views, C, voters] and indices into C. A shot counts once."""
    by_voter = np.moveaxis(logits, -1, 0)
    own = [log_softmax(scale * by_voter)[:, np.arange(len(labels)), :, labels] for scale in SCALES]
    return -np.stack(own, axis=-1).mean(axis=2).sum(axis=0)


def are_plain(lessons: Lessons, tuning: Tuning) -> bool:
    """Whether in every domain an early block told the held-out shots apart, and nearly as well as any voter did.

    A `blend` that asks for more of the prompts' head needs the embedding.
    """

    def is_plain(own: Lessons) -> bool:
        if (trials := sum(each.trials for each in own)) < _FEWEST_TRIALS:
            return False
        losses = np.sum([each.losses for each in own if each.trials], axis=0) / trials
        early = losses[:EARLY_BLOCKS].min()
        return bool(early + 2 * (early - losses.min()) < tuning.plain_loss)

    return tuning.blend >= 0.5 and all(map(is_plain, by_domain(lessons).values()))


def weights_of(lessons: Lessons, voters: int, has_own_head: bool, tuning: Tuning, stops_early: bool = False) -> Array:
    """[voters]: the mean of each one's scales, where a voter at a scale counts by how little it lost."""
    tried = [lesson for lesson in lessons if lesson.trials]
    losses = sum((lesson.losses for lesson in tried), np.zeros((voters, len(SCALES))))
    priors = np.array([tuning.blend + 1e-30] * (voters - 1) + [(1 - tuning.blend) * has_own_head + 1e-300])
    odds = np.log(priors)[:, None] - tuning.trust * losses / max(sum(lesson.trials for lesson in tried), 1) ** 0.5
    if stops_early:
        odds[EARLY_BLOCKS:] = -np.inf
    weights: Array = softmax(odds.ravel()).reshape(odds.shape) @ SCALES
    return weights.astype(np.float32)


def voted(
    lessons: Lessons, own_head: Linear, class_ids: Array, spans: Spans, tuning: Tuning, stops_early: bool = False
) -> Linear:
    """With a row for each of `class_ids` in each domain. Only its name can lift a class that was never taught."""
    found, has_own_head = Discriminants.of(lessons, spans, tuning), own_head.knows(taught_ids(lessons))
    weights = weights_of(lessons, len(spans) + 1, has_own_head, tuning, stops_early)
    shares = _row_shares(found.class_ids, class_ids)
    weight = shares @ found.weight * np.repeat(weights[:-1], widths_of(spans))
    bias = found.bias @ weights[:-1] @ shares.T - 1e-3 * ~np.isin(class_ids, found.class_ids)  # it loses a tie
    if has_own_head:
        own = own_head.for_classes(class_ids)
        weight[..., spans[-1]] += weights[-1] / OWN_LEAD * (own.weight - own.weight.mean(axis=0))
        bias += weights[-1] / OWN_LEAD * own.bias
    return Linear.of(weight.reshape(-1, weight.shape[-1]), np.tile(class_ids, len(weight)), bias.ravel())


def _row_shares(known_ids: Array, class_ids: Array) -> Array:
    """[C, known]: a class's own row, or the mean of all."""
    is_own = class_ids[:, None] == known_ids
    return np.where(is_own.any(axis=1, keepdims=True), is_own, 1 / len(known_ids)).astype(np.float32)
