"""What a lesson makes of its own shots when it has not seen them. That sets the vote, and the limit of novelty.

N: shots, V: views, C: classes, K: blocks.
"""

from dataclasses import dataclass, replace

import numpy as np

from edge_fsdil.core.arrays import Array, Spans, log_softmax, softmax
from edge_fsdil.core.names import name_key
from edge_fsdil.head.novelty import Gauge, gauge_inputs, scores
from edge_fsdil.head.sums import Encoded, Lessons, Sums, by_domain, taught_ids
from edge_fsdil.head.tuning import Tuning
from edge_fsdil.head.vote import OWN_LEAD, SCALES, Linear, discriminants, weights_of

FOLDS, STRANGERS = 4, 16


@dataclass(frozen=True, eq=False)
class Trial:
    class_ids: Array  # [C]; all that have been taught
    shots: Array  # [N]; which of the lesson's were held out. The only one of its class in a domain cannot be
    folds: Array  # [N]
    labels: Array  # [N]; indices into C
    logits: Array  # [N, V, C, K + 1]

    def with_own_logits(self, own_head: Linear, encoded: Encoded, chosen: Array | slice = slice(None)) -> "Trial":
        """The last voter's, for some of its shots. A head that lacks one of the classes abstains."""
        logits, features = self.logits.copy(), encoded.features[self.shots[chosen]]
        if own_head.knows(self.class_ids):
            rows = own_head.for_classes(self.class_ids).rows(features.reshape(-1, features.shape[-1])) / OWN_LEAD
            logits[chosen, ..., -1] = rows.reshape(*features.shape[:2], len(self.class_ids))
        return replace(self, logits=logits)

    def as_evidence(self, sums: Sums) -> Sums:
        """With each voter's loss at each scale. A shot counts once, however many views it has."""
        by_voter, shots = np.moveaxis(self.logits, -1, 0), np.arange(len(self.shots))
        own = np.stack([log_softmax(scale * by_voter)[:, shots, :, self.labels] for scale in SCALES], axis=-1)
        return replace(sums, trials=len(shots), losses=-own.mean(axis=2).sum(axis=0))

    def probabilities(self, lessons: Lessons, has_own_head: bool, tuning: Tuning) -> Array:
        """[N, V, C], by the vote of these lessons."""
        return softmax(self.logits @ weights_of(lessons, self.logits.shape[-1], has_own_head, tuning))


def tried(
    earlier: Lessons, domain: str, encoded: Encoded, moments: Array, strangers: Encoded, spans: Spans, tuning: Tuning
) -> tuple[Sums, Trial]:
    """Its sums, with the scores of novelty that its held-out shots and the `strangers` had, and the blocks' trial."""

    def scores_of(some: Encoded, lessons: Lessons) -> Array:
        found, _ = scores(np, gauge_inputs([Gauge.of(lessons, spans, tuning)]), _rows(some.features), some.windows)
        return found.reshape(len(some), -1).mean(axis=1)

    sums, before = Sums.of(domain, encoded, spans, tuning), by_domain(earlier).get(name_key(domain), ())
    class_ids, folds = taught_ids((*earlier, sums)), _folds(encoded.labels, moments, taught_ids(before))
    logits = np.zeros((*encoded.features.shape[:2], len(class_ids), len(spans) + 1), np.float32)
    held_out = np.full(len(encoded), np.nan)
    for is_held in (folds == fold for fold in np.unique(folds[folds >= 0])):
        rest = () if is_held.all() else (Sums.of(domain, encoded.part(~is_held), spans, tuning),)
        held = encoded.part(is_held)
        found = block_logits(earlier + rest, _rows(held.features), spans, tuning)
        logits[is_held, ..., :-1] = found.reshape(len(held), -1, *found.shape[1:])
        if any(lesson.has_patches for lesson in before + rest):
            held_out[is_held] = scores_of(held, before + rest)
    if np.isnan(held_out).all():  # a still scene, or single shots: each view in turn stands in for a new picture
        views = np.arange(encoded.features.shape[1])
        others = [Sums.of(domain, encoded.part(views=views != view), spans, tuning) for view in views]
        held_out = np.mean(
            [scores_of(encoded.part(views=views == view), (*before, others[view])) for view in views], axis=0
        )
    held_out = np.nan_to_num(held_out, nan=np.nanmean(held_out))
    usuals = np.array([held_out[encoded.labels == each].mean() for each in sums.class_ids], np.float32)
    sums = replace(sums, usuals=usuals, strangers=scores_of(strangers, (*before, sums)).astype(np.float32))

    shots = np.flatnonzero((folds >= 0) & (len(class_ids) > 1))
    labels = np.searchsorted(class_ids, encoded.labels[shots])
    return sums, Trial(class_ids, shots, folds[shots], labels, logits[shots])


def block_logits(lessons: Lessons, features: Array, spans: Spans, tuning: Tuning) -> Array:
    """[N, C, K], each from the domain that gives the highest."""
    weight, bias = discriminants(lessons, spans, tuning)
    products = np.stack([features[:, span] @ _rows(weight)[:, span].T for span in spans], axis=-1)
    return (products.reshape(len(features), *bias.shape) + bias).max(axis=1)


def _folds(labels: Array, moments: Array, known_ids: Array) -> Array:
    """Each shot's, or −1. Those of one moment share one, unless a class has no other. So do moments in a row."""
    folds = np.full(len(labels), -1)
    for turn, class_id in enumerate(np.unique(labels)):
        own = np.flatnonzero(labels == class_id)
        if len(own) > 1 or class_id in known_ids:
            ranks = np.unique(moments[own], return_inverse=True)[1]
            ranks = ranks if ranks.any() or class_id in known_ids else np.arange(len(own))
            count = int(ranks.max()) + 1
            folds[own] = (ranks * min(count, FOLDS) // count + turn) % FOLDS
    return folds


def _rows(values: Array) -> Array:
    """[A, B, …] → [A·B, …]"""
    return values.reshape(-1, *values.shape[2:])
