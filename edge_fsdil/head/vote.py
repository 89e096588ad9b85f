"""A shrunk linear discriminant for each block, and their vote with the prompts' own head, which is one matrix.

N: pictures, D: domains, C: classes, F: features, K: blocks. The voters are the blocks, and last the prompts' own head.
"""

from dataclasses import dataclass

import numpy as np

from edge_fsdil.core.arrays import Array, Spans, softmax
from edge_fsdil.head.sums import Lessons, by_domain, per_block, pooled, shares_of, taught_ids, widths_of
from edge_fsdil.head.tuning import Tuning

SCALES = np.array([0.5, 1, 2, 4, 8], np.float32)  # at which each voter is tried
OWN_LEAD = 4.0  # in logits: by how much the prompts' own head commonly prefers the right class
EARLY_BLOCKS = 2  # those that half of the tower gives
_FEWEST_TRIALS = 8
_RIDGE_AXES = 400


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
        return features[:, -self.weight.shape[1] :] @ self.weight.T + self.bias

    def probabilities(self, features: Array, class_ids: Array) -> Array:
        """[N, C]"""
        return softmax(self.rows(features)) @ (self.class_ids[:, None] == class_ids)

    def for_classes(self, class_ids: Array) -> "Linear":
        """With one row for each of these."""
        shares = _row_shares(self.class_ids, class_ids)
        return Linear.of(shares @ self.weight, class_ids, shares @ self.bias)


def discriminants(lessons: Lessons, spans: Spans, tuning: Tuning) -> tuple[Array, Array]:
    """Weights [D, C, F] and biases [D, C, K], with a centre for each taught class in each domain.

    In each block, a centre leads the other classes by 1 on average, which puts all blocks on one scale.
    """
    class_ids, domains = taught_ids(lessons), list(by_domain(lessons).values())
    counts, means = map(np.stack, zip(*(pooled(own, class_ids) for own in domains), strict=True))
    centres = _centres(counts, means, tuning.prior_shots)
    axes, variances = _noise(domains, class_ids, means, spans)
    moves = (centres - centres.mean(axis=0)).reshape(-1, centres.shape[-1])
    moves *= (tuning.movement / len(moves)) ** 0.5
    axes, variances = np.concatenate([axes, moves]), variances + per_block((moves**2).sum(axis=0), spans)

    middle = centres.mean(axis=(0, 1))  # what all share cancels in the softmax, and would cost FP32 its digits
    offsets, ridges = centres - middle, tuning.shrinkage * variances / _RIDGE_AXES + 1e-9
    weight = np.empty_like(offsets)
    for span, ridge in zip(spans, ridges, strict=True):
        weight[..., span] = _damped(offsets[..., span], axes[:, span], ridge, tuning.most_axes)
    across, apart = (each - each.mean(axis=1, keepdims=True) for each in (weight, offsets))
    damped, whole = (per_block((each * apart).sum(axis=1).mean(axis=0), spans) + 1e-9 for each in (across, apart))
    errors = damped / whole * _errors(lessons, class_ids)  # damped as the classes' differences are
    bias = tuning.giveback * errors / 2 - per_block(weight * (middle + offsets / 2), spans)
    leads = damped / max(len(class_ids) - 1, 1)
    return weight / np.repeat(leads, widths_of(spans)), (bias - bias.mean(axis=(0, 1))) / leads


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
    return own * means + (1 - own) * fit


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
    return (flat - shares.T @ axes).reshape(rows.shape)


def _errors(lessons: Lessons, class_ids: Array) -> Array:
    """[C, K]: how much further every new picture lies from a class's mean than from the true one."""
    counts, spreads = pooled(lessons, class_ids, "spreads")
    freedoms = counts - sum(np.isin(class_ids, lesson.class_ids) for lesson in lessons)
    totals = counts[:, None] * spreads
    common = totals.sum(axis=0) / max(freedoms.sum(), 1)  # for a class of single shots
    errors: Array = np.where(freedoms[:, None] > 0, totals / freedoms.clip(1)[:, None], common) / counts[:, None]
    return errors.astype(np.float32)


def are_plain(lessons: Lessons, tuning: Tuning) -> bool:
    """Whether in every domain an early block told the held-out shots apart, and nearly as well as any voter did.

    A `blend` that asks for more of the prompts' head needs the embedding.
    """
    for own in by_domain(lessons).values():
        if (trials := sum(each.trials for each in own)) < _FEWEST_TRIALS:
            return False
        losses = np.sum([each.losses for each in own if each.trials], axis=0) / trials
        early = losses[:EARLY_BLOCKS].min()
        if not early + 2 * (early - losses.min()) < tuning.plain_loss:
            return False
    return tuning.blend >= 0.5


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
    block_weight, block_bias = discriminants(lessons, spans, tuning)
    has_own_head = own_head.knows(taught := taught_ids(lessons))
    weights = weights_of(lessons, len(spans) + 1, has_own_head, tuning, stops_early)
    shares = _row_shares(taught, class_ids)
    weight = shares @ block_weight * np.repeat(weights[:-1], widths_of(spans))
    bias = block_bias @ weights[:-1] @ shares.T - 1e-3 * ~np.isin(class_ids, taught)  # it loses a tie
    if has_own_head:
        own = own_head.for_classes(class_ids)
        weight[..., spans[-1]] += weights[-1] / OWN_LEAD * (own.weight - own.weight.mean(axis=0))
        bias += weights[-1] / OWN_LEAD * own.bias
    return Linear.of(weight.reshape(-1, weight.shape[-1]), np.tile(class_ids, len(weight)), bias.ravel())


def _row_shares(known_ids: Array, class_ids: Array) -> Array:
    """[C, rows]: for the mean of a class's own rows, or of all if it has none."""
    is_own = class_ids[:, None] == known_ids
    is_counted = is_own | ~is_own.any(axis=1, keepdims=True)
    shares: Array = is_counted / is_counted.sum(axis=1, keepdims=True)
    return shares.astype(np.float32)
