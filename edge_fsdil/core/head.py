"""From embeddings to class probabilities."""

from dataclasses import dataclass

import numpy as np

from edge_fsdil.core.arrays import Array, softmax


@dataclass(frozen=True, eq=False)
class Head:
    """One matrix product. A class owns any number of rows: one per domain, or none until it has been seen."""

    weight: Array  # [rows, embedding]
    bias: Array  # [rows]
    class_ids: Array  # [rows]

    @classmethod
    def of(cls, weight: Array, class_ids: Array, bias: Array | None = None) -> "Head":
        bias = np.zeros(len(weight)) if bias is None else bias
        return cls(weight.astype(np.float32), bias.astype(np.float32), class_ids.astype(np.int64))

    @property
    def is_empty(self) -> bool:
        return len(self.weight) == 0

    def probabilities(self, embeddings: Array, class_ids: Array) -> Array:
        """[images, classes] for ascending `class_ids`; uniform while the head knows no class."""
        if self.is_empty:
            return np.full((len(embeddings), len(class_ids)), 1 / len(class_ids))
        totals = np.zeros((len(class_ids), len(embeddings)))
        rows = softmax(embeddings @ self.weight.T + self.bias)
        np.add.at(totals, np.searchsorted(class_ids, self.class_ids), rows.T)
        return np.minimum(totals.T, 1.0)

    def without(self, class_id: int) -> "Head":
        kept = self.class_ids != class_id
        return Head(self.weight[kept], self.bias[kept], self.class_ids[kept])
