"""DyTox (Douillard et al., 2022): one task-attention block reads the patches once for each stage's token and head.

The loss is (1 − α) binary cross-entropy + α distillation from the last stage's model, where α is the old heads' share.
Departures: the frozen tower stands in for the self-attention blocks, which the paper trains from scratch. No pictures
are rehearsed, so there is no divergence loss, which needs old ones. Heads that know the same class are averaged.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edge_fsdil.measure.comparisons.comparison import Comparison
from edge_fsdil.prompts.prompt_model import MASKED
from edge_fsdil.workbench.shots import Shots

HEADS = 12


class TaskAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, HEADS if width % HEADS == 0 else 1, batch_first=True)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor, patches: Tensor) -> Tensor:
        """[images, stages, width] for tokens [stages, width]. Each attends to the patches and itself alone."""
        count, x = len(tokens), tokens.expand(len(patches), -1, -1)
        normed = self.norm(torch.cat([x, patches], dim=1))
        hidden = F.pad(~torch.eye(count, dtype=torch.bool, device=x.device), (0, patches.shape[1]))
        x = x + self.attention(normed[:, :count], normed, normed, attn_mask=hidden)[0]
        return x + self.mlp(x)


class DyTox(Comparison):
    defaults = {"learning_rate": 0.0005}

    def start(self) -> None:
        self.block = TaskAttention(self.towers.width).to(self.towers.device)
        self.tokens: list[Tensor] = []
        self.heads: list[nn.Module] = []
        self.knows = torch.zeros(0, self.classes, dtype=torch.bool, device=self.towers.device)  # [stages, classes]

    def learn(self, lesson: Shots) -> None:
        width, device, teacher = self.towers.width, self.towers.device, copy.deepcopy(self.block)
        present = torch.tensor([label in lesson.present for label in range(self.classes)], device=device)
        old, self.knows = self.knows, torch.cat([self.knows, present[None]])
        alpha = old.sum() / self.knows.sum()
        self.tokens.append(self.parameter(0.02 * torch.randn(width)))
        self.heads.append(nn.Sequential(nn.LayerNorm(width), nn.Linear(width, self.classes)).to(device))

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            patches = self.towers.patches(images)
            each, wanted = self.each_head(self.block, patches), F.one_hot(labels, self.classes).float()
            missed = F.binary_cross_entropy_with_logits(self.joined(each)[:, present], wanted[:, present])
            if not len(old):
                return missed
            with torch.no_grad():
                earlier = self.each_head(teacher, patches)[:, :-1].sigmoid()
            drift = F.binary_cross_entropy_with_logits(each[:, :-1][:, old], earlier[:, old])
            return (1 - alpha) * missed + alpha * drift

        self.fit(lesson, [*self.block.parameters(), self.tokens[-1], *self.heads[-1].parameters()], loss)

    def logits(self, images: Tensor) -> Tensor:
        each = self.each_head(self.block, self.towers.patches(images))
        return self.joined(each).masked_fill(~self.knows.any(dim=0), MASKED)

    def each_head(self, block: TaskAttention, patches: Tensor) -> Tensor:
        """[images, stages, classes]"""
        embeddings = block(torch.stack(self.tokens), patches).unbind(1)
        return torch.stack([head(own) for head, own in zip(self.heads, embeddings, strict=True)], dim=1)

    def joined(self, each: Tensor) -> Tensor:
        return (each * self.knows).sum(dim=1) / self.knows.sum(dim=0).clamp(min=1)
