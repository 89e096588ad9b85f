"""The order of the steps, and their learning rate."""

import math
from collections.abc import Iterator

import numpy as np

from edge_fsdil.core.arrays import Array, chunks
from edge_fsdil.learning.method import Task


class Schedule:
    def __init__(self, task: Task, epochs: int, batch: int) -> None:
        self._task, self._epochs, self._batch = task, task.settings.epochs or epochs, task.settings.batch or batch
        self.steps = self._epochs * math.ceil(len(task.lesson) / self._batch)

    def __iter__(self) -> Iterator[tuple[int, Array]]:
        """Each step's view, and the indices of its pictures."""
        task, done = self._task, 0
        random = np.random.default_rng(task.settings.seed)
        for epoch in range(self._epochs):
            order = random.permutation(len(task.lesson))
            for part in chunks(len(order), self._batch):
                task.bench.progress("Learning", done, self.steps)
                yield epoch % task.settings.views, order[part]
                done += 1
        task.bench.progress("Learning", done, self.steps)

    def rate_factor(self, step: int) -> float:
        """A linear warm-up over the first twentieth of the steps, times a cosine."""
        return min(1, (step + 1) / math.ceil(self.steps / 20)) * (1 + math.cos(math.pi * step / self.steps)) / 2
