"""A shrunk linear discriminant for each block, with a centre for each class in each domain.

N: pictures, D: domains, C: classes, F: features, K: blocks.
"""

from dataclasses import dataclass

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.head.sums import Lessons, Spans, by_domain, per_block, pooled, shares_of, taught_ids, widths_of
from edge_fsdil.head.tuning import Tuning

_RIDGE_AXES = 400


@dataclass(frozen=True, eq=False)
class Discriminants:
    """In each block, a centre leads the other classes by 1 on average, which puts all blocks on one scale."""

    spans: Spans
    class_ids: Array  # [C]
    weight: Array  # [D, C, F]
    bias: Array  # [D, C, K]

    @classmethod
    def of(cls, lessons: Lessons, spans: Spans, tuning: Tuning) -> "Discriminants":
        class_ids, domains = taught_ids(lessons), list(by_domain(lessons).values())
        counts, means = map(np.stack, zip(*(pooled(own, class_ids) for own in domains), strict=True))
        centres = _centres(counts, means, tuning.prior_shots)
        axes, variances = _noise(domains, class_ids, means, spans)
        moves = (centres - centres.mean(axis=0)).reshape(-1, centres.shape[-1])
        moves *= (tuning.movement / len(moves)) ** 0.5
        axes, variances = np.concatenate([axes, moves]), variances + per_block((moves**2).sum(axis=0), spans)

        middle = centres.mean(axis=(0, 1))  # what all share cancels in the softmax, and would cost FP32 its digits
        offsets, ridges = centres - middle, tuning.shrinkage * variances / _RIDGE_AXES + 1e-9
        weight = np.concatenate(
            [
                _damped(offsets[..., span], axes[:, span], ridge, tuning.most_axes)
                for span, ridge in zip(spans, ridges, strict=True)
            ],
            axis=-1,
        )
        across, apart = (each - each.mean(axis=1, keepdims=True) for each in (weight, offsets))
        damped, whole = (per_block((each * apart).sum(axis=1).mean(axis=0), spans) + 1e-9 for each in (across, apart))
        errors = damped / whole * _errors(lessons, class_ids)  # damped as the classes' differences are
        bias = tuning.giveback * errors / 2 - per_block(weight * (middle + offsets / 2), spans)
        leads = damped / max(len(class_ids) - 1, 1)
        return cls(
            spans, class_ids, weight / np.repeat(leads, widths_of(spans)), (bias - bias.mean(axis=(0, 1))) / leads
        )

    def logits(self, features: Array) -> Array:
        """[N, D, C, K]"""
        rows = self.weight.reshape(-1, self.weight.shape[-1])
        products = np.stack([features[:, span] @ rows[:, span].T for span in self.spans], axis=-1)
        logits: Array = products.reshape(len(features), *self.bias.shape) + self.bias
        return logits


def _centres(counts: Array, means: Array, prior_shots: float) -> Array:
    """Each mean drawn towards class effect + domain effect, which also places a class that a domain never showed."""
    of_class, of_domain = counts / counts.sum(axis=0), counts / counts.sum(axis=1, keepdims=True)
    class_means = np.einsum("dc,dcf->cf", of_class, means)
    # Least squares. Where domains share no class, their difference is the classes'.
    system = np.eye(len(counts)) - of_domain.astype(np.float64) @ of_class.T
    residuals = np.einsum("dc,dcf->df", of_domain, means) - of_domain @ class_means
    domains = np.linalg.pinv(system + 1e-4 * np.eye(len(counts))).astype(np.float32) @ residuals
    fit = class_means - of_class.T @ domains + domains[:, None]
    own = (counts / (counts + prior_shots + 1e-9))[..., None]
    centres: Array = own * means + (1 - own) * fit
    return centres


def _noise(domains: list[Lessons], class_ids: Array, means: Array, spans: Spans) -> tuple[Array, Array]:
    """A root of the covariance within classes, as far as it is known, and each block's whole variance."""
    lessons = tuple(lesson for own in domains for lesson in own)
    shares, total = shares_of(lessons), sum(int(lesson.counts.sum()) for lesson in lessons)
    gaps = [  # between the lessons of a domain
        np.sqrt(lesson.counts[:, None] / total, dtype=np.float32)
        * (lesson.means - domain_means[np.searchsorted(class_ids, lesson.class_ids)])
        for own, domain_means in zip(domains, means, strict=True)
        for lesson in own
        if len(own) > 1
    ]
    within = [share**0.5 * lesson.axes for share, lesson in zip(shares, lessons, strict=True)]
    variances = shares @ np.stack([lesson.variances for lesson in lessons])
    return np.concatenate(within + gaps), variances + sum(per_block((gap**2).sum(axis=0), spans) for gap in gaps)


def _damped(rows: Array, axes: Array, ridge: float, most_axes: int) -> Array:
    """rows · ridge · (axesᵀ·axes + ridge)⁻¹ for the longest axes, in the dual form."""
    lengths = np.einsum("af,af->a", axes, axes)
    axes = axes[np.argsort(-lengths)[: min(most_axes, np.count_nonzero(lengths))]]
    flat, gram = rows.reshape(-1, rows.shape[-1]), (axes @ axes.T).astype(np.float64)
    shares = np.linalg.solve(gram + ridge * np.eye(len(axes)), axes @ flat.T).astype(np.float32)
    damped: Array = (flat - shares.T @ axes).reshape(rows.shape)
    return damped


def _errors(lessons: Lessons, class_ids: Array) -> Array:
    """[C, K]: how much further every new picture lies from a class's mean than from the true one."""
    counts, spreads = pooled(lessons, class_ids, "spreads")
    freedoms = counts - sum(np.isin(class_ids, lesson.class_ids) for lesson in lessons)
    totals = counts[:, None] * spreads
    common = totals.sum(axis=0) / max(freedoms.sum(), 1)  # for a class of single shots
    errors: Array = np.where(freedoms[:, None] > 0, totals / freedoms.clip(1)[:, None], common) / counts[:, None]
    return errors.astype(np.float32)
