"""S-Prompts (Wang, Huang and Hong, 2022): prompts of its own for each stage, found again by the nearest centroid.

On CLIP this is S-liPrompts, with a text context for each stage; without text, S-iPrompts, with a linear head for each.
Departures: the context is four tokens that start as "a photo of a", not 16 random ones. The rate is PGO-BEn's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from edge_fsdil.measure.comparisons.comparison import Comparison, LinearHead
from edge_fsdil.prompts.prompt_model import MASKED
from edge_fsdil.workbench.shots import Shots

CENTROIDS = 5
_ROUNDS = 50


@dataclass
class Expert:
    prompt: Tensor
    prefixes: list[Tensor]  # CP-Prompt's
    classifier: Tensor | LinearHead  # a text context, or a head
    texts: Tensor | None = None  # from the context, once it is learned


class SPrompt(Comparison):
    defaults = {"prompt_length": 10}

    def start(self) -> None:
        self.experts: list[Expert] = []
        self.centroids: list[Tensor] = []
        self.absent: list[Tensor] = []

    def new_prompts(self) -> tuple[Tensor, list[Tensor]]:
        return self.new_tokens(self.used["prompt_length"]), []

    def learn(self, lesson: Shots) -> None:
        towers = self.towers
        classifier = self.parameter(towers.context) if towers.has_text else LinearHead(self)
        expert = Expert(*self.new_prompts(), classifier)
        self.fit(
            lesson,
            [
                expert.prompt,
                *expert.prefixes,
                *([classifier] if isinstance(classifier, Tensor) else classifier.parameters),
            ],
            lambda images, labels: self.cross_entropy(self.logits_with(images, expert), labels, lesson),
        )
        if isinstance(classifier, Tensor):
            expert.texts = towers.texts(classifier.detach())
        self.experts.append(expert)
        self.centroids.append(k_means(self.queries(lesson), CENTROIDS))
        self.absent.append(
            torch.tensor([label not in lesson.present for label in range(self.classes)]).to(towers.device)
        )

    def logits(self, images: Tensor) -> Tensor:
        queries = self.query(images)
        chosen = torch.stack([torch.cdist(queries, own).amin(dim=1) for own in self.centroids]).argmin(dim=0)
        logits = queries.new_empty(len(images), self.classes)
        for stage in chosen.unique().tolist():
            own = self.logits_with(images[chosen == stage], self.experts[stage])
            logits[chosen == stage] = own.masked_fill(self.absent[stage], MASKED)
        return logits

    def logits_with(self, images: Tensor, expert: Expert) -> Tensor:
        embeddings = self.towers.embed(images, expert.prompt, [own.expand(2, -1, -1) for own in expert.prefixes])
        if isinstance(expert.classifier, LinearHead):
            return expert.classifier(embeddings)
        texts = self.towers.texts(expert.classifier) if expert.texts is None else expert.texts
        return self.towers.logit_scale * embeddings @ texts.T

    def optimizer(self, parameters: Sequence[Tensor], rate: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, rate, self.settings.momentum, weight_decay=self.settings.weight_decay)


def k_means(points: Tensor, count: int) -> Tensor:
    """Lloyd's rounds, from points drawn at random."""
    centroids = points[torch.randperm(len(points))[:count]]
    for _ in range(_ROUNDS):
        members = (
            torch.cdist(centroids, points).argmin(dim=0) == torch.arange(len(centroids)).to(points.device)[:, None]
        )
        sizes = members.sum(dim=1, keepdim=True)
        centroids = torch.where(sizes > 0, members.float() @ points / sizes, centroids)
    return centroids
