"""A closed-form head from the stored statistics: Gaussians with one covariance, and a mean per class and domain."""

from collections.abc import Sequence

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.head import Head
from edge_fsdil.core.statistics import DomainStatistics, pooled_root

_SHARPNESS = 25.0  # brings the logits to the scale of the prompts' own head
_PRIOR_SHOTS = 3.0  # how many pictures the other domains' view of a class is worth
_LEAST_VARIANCE = 0.05  # single shots, and shots of a still scene, show next to none
_FITTING_ROUNDS = 20


def class_and_domain_effects(records: Sequence[DomainStatistics]) -> tuple[Array, Array, Array, Array, Array]:
    """Fit mean ≈ class effect + domain effect.

    Returns class ids [C], counts [D, C], means [D, C, E], class effects [C, E] and domain effects [D, E].
    """
    class_ids = np.unique(np.concatenate([record.class_ids for record in records]))
    counts = np.zeros((len(records), len(class_ids)), np.float32)
    means = np.zeros((*counts.shape, records[0].means.shape[1]), np.float32)
    for domain, record in enumerate(records):
        columns = np.searchsorted(class_ids, record.class_ids)
        counts[domain, columns], means[domain, columns] = record.counts, record.current_means
    class_sums, domain_sums = np.einsum("dc,dce->ce", counts, means), np.einsum("dc,dce->de", counts, means)
    domains = np.zeros_like(domain_sums)
    for _ in range(_FITTING_ROUNDS):
        classes = (class_sums - counts.T @ domains) / counts.sum(axis=0)[:, None]
        domains = (domain_sums - counts @ classes) / counts.sum(axis=1)[:, None]
    return class_ids, counts, means, classes, domains


def statistics_head(
    records: Sequence[DomainStatistics], shrinkage: float, own: Head | None = None, blend: float = 1.0
) -> Head:
    """A class that a domain never showed gets the mean that the other domains predict for it there.

    With `own`, the prompts' head of one row per class, logits are (1 − blend)·own + blend·Gaussian.
    """
    class_ids, counts, means, classes, domains = class_and_domain_effects(records)
    shots = counts[..., None]
    centres = (shots * means + _PRIOR_SHOTS * (classes + domains[:, None])) / (shots + _PRIOR_SHOTS)  # [D, C, E]
    precision = _precision(records, centres, shrinkage)
    unseen = np.setdiff1d(own.class_ids, class_ids) if own else class_ids[:0]
    if len(unseen):  # known by name alone: the middle of each domain, so that only the prompts' head decides
        centres = np.concatenate([centres, centres.mean(axis=1, keepdims=True).repeat(len(unseen), axis=1)], axis=1)
        class_ids = np.concatenate([class_ids, unseen])
    weight = blend * _SHARPNESS * centres @ precision
    bias = -0.5 * (weight * centres).sum(axis=-1)
    if own:
        order = np.argsort(own.class_ids)
        weight += (1 - blend) * own.weight[order[np.searchsorted(own.class_ids[order], class_ids)]]
    return Head.of(weight.reshape(-1, weight.shape[-1]), np.tile(class_ids, len(records)), bias.ravel())


def _precision(records: Sequence[DomainStatistics], centres: Array, shrinkage: float) -> Array:
    """Directions in which a class moves between domains count as noise too. Scaled by 1 / the total variance."""
    within, width = pooled_root(records).astype(np.float64), centres.shape[-1]
    between = (centres - centres.mean(axis=0)).reshape(-1, width).astype(np.float64)
    covariance = within.T @ within + between.T @ between / len(between) + _LEAST_VARIANCE / width * np.eye(width)
    shrunk = (1 - shrinkage) * width * covariance / np.trace(covariance) + shrinkage * np.eye(width)
    return (np.linalg.inv(shrunk) / max((within**2).sum(), _LEAST_VARIANCE)).astype(np.float32)
