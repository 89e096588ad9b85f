"""How far a picture is from everything learned. A softmax cannot tell: it is as sure of strangers as of friends."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.statistics import DomainStatistics, pooled_root

# Squared distance between unit embeddings. Shots taken seconds apart vary far less than a day's frames will.
_ALLOWANCE = 0.43
_LEAST_DETAIL = 1.0  # grey levels


class Novelty:
    def __init__(self, records: Sequence[DomainStatistics]) -> None:
        self.class_ids = {int(class_id) for record in records for class_id in record.class_ids}
        self._means = np.concatenate([record.current_means for record in records])
        self._lengths = (self._means**2).sum(axis=1)
        counts = np.concatenate([record.counts for record in records])
        self._reaches = (pooled_root(records) ** 2).sum() * (1 + 1 / counts) + _ALLOWANCE

    def distance(self, embedding: Array, pixels: Array) -> float:
        """To the nearest class of any domain, where 1 is the edge of what that class is expected to reach."""
        nearest = float(((1 - 2 * self._means @ embedding + self._lengths) / self._reaches).min())
        # A covered lens resembles a dark night to the backbone, so a blank picture must match twice as well.
        return 2 * nearest if is_blank(pixels) else nearest


def is_blank(pixels: Array) -> bool:
    """Nothing but smooth shading and noise."""
    cells = np.asarray(Image.fromarray(pixels).convert("F").resize((16, 16), Image.Resampling.BOX))
    curvature = cells[1:-1, 1:-1] - (cells[:-2, 1:-1] + cells[2:, 1:-1] + cells[1:-1, :-2] + cells[1:-1, 2:]) / 4
    return bool(curvature.std() < _LEAST_DETAIL)
