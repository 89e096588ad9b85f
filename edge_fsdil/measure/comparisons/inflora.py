"""InfLoRA (Liang and Li, 2024): each stage adds A B to every layer's key and value weights, and trains only A.

B is fixed beforehand: the main directions of the stage's inputs that lie outside the space of the earlier stages'.
Departure: that space is kept as in GPM, where DualGPM keeps its complement once that is smaller.
"""

import torch
from torch import Tensor

from edge_fsdil.measure.comparisons.comparison import Comparison, LinearHead
from edge_fsdil.workbench.shots import Shots

RANK = 10
KEPT_SHARE = 0.95  # of the inputs' energy; it rises to 1 over the stages


class InfLora(Comparison):
    defaults = {"learning_rate": 0.0005}

    def start(self) -> None:
        layers, width, device = self.towers.layers, self.towers.width, self.towers.device
        self.free = torch.eye(width, device=device).repeat(layers, 1, 1)  # projects onto what no stage has used
        self.downs: list[Tensor] = []  # each stage's Bᵀ [layers, width, rank]
        self.ups: list[Tensor] = []  # and Aᵀ [layers, 2, rank, width]
        self.head = LinearHead(self)

    def learn(self, lesson: Shots) -> None:
        _, directions = torch.linalg.eigh(self.free @ self.moments(lesson) @ self.free)
        self.downs.append(self.free @ directions[..., -RANK:])
        self.ups.append(self.parameter(torch.zeros_like(self.downs[-1].mT[:, None].repeat(1, 2, 1, 1))))
        self.fit(lesson, [self.ups[-1], *self.head.parameters])
        if self.stage + 1 < self.stages:
            self.reserve(self.moments(lesson), KEPT_SHARE + (1 - KEPT_SHARE) * (self.stage + 1) / self.stages)

    def logits(self, images: Tensor) -> Tensor:
        return self.head(self.towers.embed(images, adapter=self.adapter))

    def adapter(self, layer: int, side: int, x: Tensor) -> Tensor:
        down, up = torch.cat([own[layer] for own in self.downs], 1), torch.cat([own[layer, side] for own in self.ups])
        return x @ down @ up

    @torch.no_grad()
    def moments(self, lesson: Shots) -> Tensor:
        """Σ x xᵀ [layers, width, width] over the tokens that enter attention."""
        total = torch.zeros_like(self.free)
        for images, _ in self.batches(lesson):
            inputs = self.towers.attention_inputs(images, self.adapter if self.ups else None)
            total += inputs.mT @ inputs
        return total

    def reserve(self, moments: Tensor, share: float) -> None:
        """Take the fewest directions out of the free space that leave it at most 1 − `share` of the energy."""
        energies, directions = torch.linalg.eigh(self.free @ moments @ self.free)  # ascending
        allowed = (1 - share) * moments.diagonal(dim1=1, dim2=2).sum(dim=1, keepdim=True)
        taken = directions * (energies.cumsum(dim=1) > allowed)[:, None]
        self.free = self.free - taken @ taken.mT
