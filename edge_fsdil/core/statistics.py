"""All that is kept of a domain's pictures: sums over their embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.region import Region


@dataclass(frozen=True, eq=False)
class DomainStatistics:
    domain: str
    version: int  # whose prompts produced the means and the scatter
    class_ids: Array  # [classes that appeared]
    counts: Array  # [classes]
    means: Array  # [classes, embedding]
    scatter_root: Array  # [rank, embedding]; the pooled within-class scatter is rootᵀ·root
    drift: Array  # [classes, embedding]; how far later prompts are estimated to have moved the means
    absorbed: tuple[str, ...] = ()  # other domains whose sums were added to these
    region: Region | None = None  # through which the pictures were seen

    @classmethod
    def measure(cls, domain: str, version: int, embeddings: Array, labels: Array) -> "DomainStatistics":
        """`labels` holds a class id for each embedding."""
        class_ids, rows, counts = np.unique(labels, return_inverse=True, return_counts=True)
        sums = np.zeros((len(class_ids), embeddings.shape[1]))
        np.add.at(sums, rows, embeddings)
        means = (sums / counts[:, None]).astype(np.float32)
        root = scatter_root(embeddings - means[rows])
        return cls(domain, version, class_ids.astype(np.int64), counts.astype(np.int64), means, root, 0 * means)

    @property
    def current_means(self) -> Array:
        return self.means + self.drift

    @property
    def degrees_of_freedom(self) -> int:
        return int(self.counts.sum()) - len(self.counts)

    def merged(self, other: "DomainStatistics", version: int) -> "DomainStatistics":
        """The sums over both sets of pictures, as they are estimated to be under `version`'s prompts."""
        class_ids, rows = np.unique(np.concatenate([self.class_ids, other.class_ids]), return_inverse=True)
        weights = np.concatenate([self.counts, other.counts])[:, None]
        parts = np.concatenate([self.current_means, other.current_means])
        counts, sums = np.bincount(rows, weights[:, 0]).astype(np.int64), np.zeros((len(class_ids), parts.shape[1]))
        np.add.at(sums, rows, weights * parts)
        means = (sums / counts[:, None]).astype(np.float32)
        root = scatter_root(
            np.concatenate([self.scatter_root, other.scatter_root, weights**0.5 * (parts - means[rows])])
        )
        absorbed = tuple(dict.fromkeys([self.domain, *self.absorbed, other.domain, *other.absorbed]))[1:]
        return DomainStatistics(self.domain, version, class_ids, counts, means, root, 0 * means, absorbed, self.region)

    def without(self, class_id: int) -> "DomainStatistics":
        """The pooled scatter cannot be unmixed, so it keeps the removed class's spread, scaled to the rest."""
        kept = self.class_ids != class_id
        share = ((self.counts[kept] - 1).sum() / max(self.degrees_of_freedom, 1)) ** 0.5
        return replace(
            self,
            class_ids=self.class_ids[kept],
            counts=self.counts[kept],
            means=self.means[kept],
            drift=self.drift[kept],
            scatter_root=(share * self.scatter_root).astype(np.float32),
        )


def scatter_root(deviations: Array) -> Array:
    """The principal axes of Σ d·dᵀ: the same sum in less space, and with no row that belongs to one image."""
    exact = deviations.astype(np.float64)
    variances, axes = np.linalg.eigh(exact.T @ exact)
    kept = variances > 1e-9
    return (axes[:, kept] * np.sqrt(variances[kept])).T.astype(np.float32)


def pooled_root(records: Sequence[DomainStatistics]) -> Array:
    """A root of the covariance within classes. A domain weighs as the square root of its size, so none drowns out."""
    weights = [record.degrees_of_freedom**0.5 for record in records]
    roots = [record.scatter_root / max(weight, 1) ** 0.5 for record, weight in zip(records, weights, strict=True)]
    return np.concatenate(roots) / max(sum(weights), 1) ** 0.5
