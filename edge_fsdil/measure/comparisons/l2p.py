"""Learning to prompt (Wang et al., 2022): each image takes the pool's four prompts whose keys are nearest."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.measure.comparisons.comparison import Comparison, LinearHead
from edge_fsdil.workbench.shots import Shots

TOP, KEY_WEIGHT = 4, 1.0


class L2p(Comparison):
    defaults = {"learning_rate": 0.03, "prompt_length": 10, "pool": 10}
    decays, spread = False, 3**-0.5  # as uniform between −1 and 1

    def start(self) -> None:
        self.pool = self.new_tokens(self.used["pool"], self.used["prompt_length"])
        self.keys = self.parameter(2 * torch.rand(self.used["pool"], self.towers.embedding_width) - 1)
        self.head = LinearHead(self)

    def learn(self, lesson: Shots) -> None:
        def loss(images: Tensor, labels: Tensor) -> Tensor:
            distances = (1 - self.nearest(images)[0]).sum(dim=1).mean()
            return self.cross_entropy(self.logits(images), labels, lesson) + KEY_WEIGHT * distances

        self.fit(lesson, [self.pool, self.keys, *self.head.parameters], loss)

    def logits(self, images: Tensor) -> Tensor:
        return self.head(self.towers.embed(images, self.pool[self.nearest(images)[1]].flatten(1, 2)))

    def nearest(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and indices [images, top] of the nearest keys."""
        return torch.topk(self.query(images) @ F.normalize(self.keys, dim=-1).T, min(TOP, len(self.keys)))

    def optimizer(self, parameters: Sequence[Tensor], rate: float) -> torch.optim.Optimizer:
        """Its authors quote their rates for a batch of 256, and run 16."""
        return super().optimizer(parameters, rate * 16 / 256)
