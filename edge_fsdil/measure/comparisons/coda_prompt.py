"""CODA-Prompt (Smith et al., 2023): in layers 1-5, the prefix is Σ cos(query ⊙ A, K) P over all components.

Each stage adds its share of the components, and freezes the earlier ones. Departures: the orthogonality penalty is the
mean square of B Bᵀ − I, not its norm; and with `start=neutral` the sum is added to fixed neutral tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.measure.comparisons.comparison import Comparison, LinearHead
from edge_fsdil.workbench.shots import Shots

LAYERS = 5


class CodaPrompt(Comparison):
    defaults = {"learning_rate": 0.001, "prompt_length": 8, "pool": 100, "penalty": 0.1}

    def start(self) -> None:
        layers, half = min(LAYERS, self.towers.layers), -(-self.used["prompt_length"] // 2)
        self.neutral = torch.stack([self.new_tokens(2, half, layer=layer).detach() for layer in range(layers)])
        self.stored: list[list[Tensor]] = []  # for each stage P, K and A, each [layers, components, ·]
        self.head = LinearHead(self)

    def learn(self, lesson: Shots) -> None:
        def loss(images: Tensor, labels: Tensor) -> Tensor:
            penalty = self.used["penalty"] * sum(map(overlap, self.components()))
            return self.cross_entropy(self.logits(images), labels, lesson) + penalty

        shape = len(self.neutral), max(self.used["pool"] // self.stages, 1)
        widths = self.neutral[0].numel(), self.towers.embedding_width, self.towers.embedding_width
        self.stored.append([self.parameter(F.normalize(torch.randn(*shape, width), dim=-1)) for width in widths])
        self.fit(lesson, [*self.stored[-1], *self.head.parameters], loss)

    def logits(self, images: Tensor) -> Tensor:
        return self.head(self.towers.embed(images, prefixes=self.prefixes(self.query(images)).unbind(1)))

    def components(self) -> list[Tensor]:
        return [torch.cat(kind, dim=1) for kind in zip(*self.stored, strict=True)]

    def prefixes(self, queries: Tensor) -> Tensor:
        """[images, layers, 2, length, width]"""
        prompts, keys, attention = self.components()
        weights = F.cosine_similarity(queries[:, None, None] * attention, keys, dim=-1)
        summed = torch.einsum("ilc,lcx->ilx", weights, prompts).unflatten(-1, self.neutral.shape[1:])
        return summed + self.neutral if self.settings.start == "neutral" else summed


def overlap(rows: Tensor) -> Tensor:
    """How far each layer's rows [layers, components, ·] are from orthonormal, summed over the layers."""
    return (rows @ rows.mT - torch.eye(rows.shape[1], device=rows.device)).square().mean(dim=(1, 2)).sum()
