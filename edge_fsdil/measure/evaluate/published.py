"""The methods that PGO-BEn's paper compares with. Each says where it departs from its own paper."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edge_fsdil.measure.evaluate.comparison import Comparison
from edge_fsdil.prompts.training import MASKED
from edge_fsdil.workbench.shots import Shots

_UNIFORM_SPREAD = 3**-0.5  # as between −1 and 1


class LinearHead:
    """The papers' classifier on the embedding. On CLIP it starts as the zero-shot one, as the other methods do."""

    def __init__(self, method: Comparison) -> None:
        self._towers = method.towers
        weight, bias = torch.zeros(method.classes, method.towers.embedding_width), torch.zeros(method.classes)
        self.parameters = [method.parameter(weight), method.parameter(bias)]

    def __call__(self, embeddings: Tensor) -> Tensor:
        towers = self._towers
        logits = F.linear(towers.embedding_width**0.5 * embeddings, *self.parameters)  # a class token's length
        return logits + towers.logit_scale * embeddings @ towers.zero_shot.T if towers.has_text else logits


class TextHead:
    """The classes' names after a context that is learned."""

    def __init__(self, method: Comparison) -> None:
        self._towers, self.parameters = method.towers, [method.parameter(method.towers.context)]
        self._learned: Tensor | None = None

    def __call__(self, embeddings: Tensor) -> Tensor:
        texts = self._towers.texts(self.parameters[0]) if self._learned is None else self._learned
        if not torch.is_grad_enabled():  # the tests have begun, and the context stays as it is
            self._learned = texts
        return self._towers.logit_scale * embeddings @ texts.T


class L2p(Comparison):
    """Learning to prompt (Wang et al., 2022): each image takes the pool's four prompts whose keys are nearest."""

    TOP = 4
    defaults = {"learning_rate": 0.03, "prompt_length": 10, "pool": 10}
    decays, spread = False, _UNIFORM_SPREAD

    def start(self) -> None:
        self.pool = self.new_tokens(self.used["pool"], self.used["prompt_length"])
        self.keys = self.parameter(2 * torch.rand(self.used["pool"], self.towers.embedding_width) - 1)
        self.head = LinearHead(self)

    def learn(self, lesson: Shots) -> None:
        def loss(images: Tensor, labels: Tensor) -> Tensor:
            distances = (1 - self.nearest(images)[0]).sum(dim=1).mean()
            return self.cross_entropy(self.logits(images), labels, lesson) + distances

        self.fit(lesson, [self.pool, self.keys, *self.head.parameters], loss)

    def logits(self, images: Tensor) -> Tensor:
        return self.head(self.towers.embed(images, self.pool[self.nearest(images)[1]].flatten(1, 2)))

    def nearest(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and indices [images, top] of the nearest keys."""
        return torch.topk(self.query(images) @ F.normalize(self.keys, dim=-1).T, min(self.TOP, len(self.keys)))

    def optimizer(self, parameters: Sequence[Tensor], rate: float) -> torch.optim.Optimizer:
        """Its authors quote their rates for a batch of 256, and run 16."""
        return super().optimizer(parameters, rate * 16 / 256)


class DualPrompt(Comparison):
    """Wang et al., 2022: a general prefix in layers 1-2, and in layers 3-5 the expert whose key is nearest.

    Departure: a stage's key is not trained, but set to where the matching loss is least: along its mean query.
    """

    GENERAL_LAYERS, ALL_LAYERS = 2, 5
    GENERAL_LENGTH = 3  # for keys, and as many for values
    defaults = {"learning_rate": 0.005, "prompt_length": 20}  # the expert's, of which half is for keys
    decays, spread = False, _UNIFORM_SPREAD

    def start(self) -> None:
        layers = range(min(self.GENERAL_LAYERS, self.towers.layers))
        self.general = [self.new_tokens(2, self.GENERAL_LENGTH, layer=layer) for layer in layers]
        self.experts: list[list[Tensor]] = []
        self.keys: list[Tensor] = []
        self.head = LinearHead(self)

    def learn(self, lesson: Shots) -> None:
        def loss(images: Tensor, labels: Tensor) -> Tensor:
            return self.cross_entropy(self.logits_with(images, self.experts[-1]), labels, lesson)

        layers = range(self.GENERAL_LAYERS, min(self.ALL_LAYERS, self.towers.layers))
        self.experts.append([self.new_tokens(2, math.ceil(self.used["prompt_length"] / 2), layer=at) for at in layers])
        self.keys.append(F.normalize(self.queries(lesson).mean(dim=0), dim=0))
        self.fit(lesson, [*self.general, *self.experts[-1], *self.head.parameters], loss)

    def logits(self, images: Tensor) -> Tensor:
        chosen = (self.query(images) @ torch.stack(self.keys).T).argmax(dim=1)
        return self.logits_with(images, [torch.stack(layer)[chosen] for layer in zip(*self.experts, strict=True)])

    def logits_with(self, images: Tensor, expert: list[Tensor]) -> Tensor:
        return self.head(self.towers.embed(images, prefixes=[*self.general, *expert]))


@dataclass
class Expert:
    prompt: Tensor
    prefixes: list[Tensor]  # CP-Prompt's, which serve as both keys and values
    head: TextHead | LinearHead
    centroids: Tensor
    absent: Tensor


class SPrompt(Comparison):
    """Wang, Huang and Hong, 2022: prompts of its own for each stage, found again by the nearest centroid.

    On CLIP this is S-liPrompts, with a text context for each stage; without text, S-iPrompts, with a linear head.
    Departures: the context is four tokens that start as "a photo of a", not 16 random ones. The rate is PGO-BEn's.
    """

    CENTROIDS = 5
    defaults = {"prompt_length": 10}

    def start(self) -> None:
        self.experts: list[Expert] = []

    def new_prompts(self) -> tuple[Tensor, list[Tensor]]:
        return self.new_tokens(self.used["prompt_length"]), []

    def learn(self, lesson: Shots) -> None:
        def loss(images: Tensor, labels: Tensor) -> Tensor:
            return self.cross_entropy(self.logits_with(images, self.experts[-1]), labels, lesson)

        prompt, prefixes = self.new_prompts()
        head = TextHead(self) if self.towers.has_text else LinearHead(self)
        centroids = k_means(self.queries(lesson), self.CENTROIDS)
        self.experts.append(Expert(prompt, prefixes, head, centroids, self.absent(lesson)))
        self.fit(lesson, [prompt, *prefixes, *head.parameters], loss)

    def logits(self, images: Tensor) -> Tensor:
        queries = self.query(images)
        chosen = torch.stack([torch.cdist(queries, own.centroids).amin(dim=1) for own in self.experts]).argmin(dim=0)
        logits = queries.new_empty(len(images), self.classes)
        for stage in chosen.unique().tolist():
            expert, is_own = self.experts[stage], chosen == stage
            logits[is_own] = self.logits_with(images[is_own], expert).masked_fill(expert.absent, MASKED)
        return logits

    def logits_with(self, images: Tensor, expert: Expert) -> Tensor:
        return expert.head(self.towers.embed(images, expert.prompt, [own.expand(2, -1, -1) for own in expert.prefixes]))

    def optimizer(self, parameters: Sequence[Tensor], rate: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, rate, self.settings.momentum, weight_decay=self.settings.weight_decay)


def k_means(points: Tensor, count: int) -> Tensor:
    """Fifty of Lloyd's rounds, from points drawn at random."""
    centroids = points[torch.randperm(len(points))[:count]]
    for _ in range(50):
        members = F.one_hot(torch.cdist(centroids, points).argmin(dim=0), len(centroids)).T
        sizes = members.sum(dim=1, keepdim=True)
        centroids = torch.where(sizes > 0, members.float().contiguous() @ points / sizes, centroids)
    return centroids


class CpPrompt(SPrompt):
    """Feng et al., 2024: each stage trains a copy of the last one's common prompt, and a prefix in every layer.

    Departures: those of S-Prompts; and the text has only its context, with no prefixes.
    """

    COMMON_LENGTH = 6

    def new_prompts(self) -> tuple[Tensor, list[Tensor]]:
        common = self.parameter(self.experts[-1].prompt) if self.experts else self.new_tokens(self.COMMON_LENGTH)
        return common, [self.new_tokens(self.used["prompt_length"], layer=layer) for layer in range(self.towers.layers)]


class CodaPrompt(Comparison):
    """Smith et al., 2023: in layers 1-5, the prefix is Σ cos(query ⊙ A, K) P over all components.

    Each stage adds its share of them, and freezes the earlier ones. Departures: the orthogonality penalty is the mean
    square of B Bᵀ − I, not its norm; and with `start=neutral` the sum is added to fixed neutral tokens.
    """

    LAYERS = 5
    defaults = {"learning_rate": 0.001, "prompt_length": 8, "pool": 100, "penalty": 0.1}

    def start(self) -> None:
        layers, half = min(self.LAYERS, self.towers.layers), math.ceil(self.used["prompt_length"] / 2)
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


class InfLora(Comparison):
    """Liang and Li, 2024: each stage adds A B to every layer's key and value weights, and trains only A.

    B is fixed beforehand: the main directions of the stage's inputs that lie outside the space of the earlier stages'.
    Departure: that space is kept as in GPM, where DualGPM keeps its complement once that is smaller.
    """

    RANK = 10
    KEPT_SHARE = 0.95  # of the inputs' energy; it rises to 1 over the stages
    defaults = {"learning_rate": 0.0005}

    def start(self) -> None:
        layers, width, device = self.towers.layers, self.towers.width, self.towers.device
        self.free = torch.eye(width, device=device).repeat(layers, 1, 1)  # projects onto what no stage has used
        self.downs: list[Tensor] = []  # each stage's Bᵀ [layers, width, rank]
        self.ups: list[Tensor] = []  # and Aᵀ [layers, 2, rank, width]
        self.head = LinearHead(self)

    def learn(self, lesson: Shots) -> None:
        _, directions = torch.linalg.eigh(self.free @ self.moments(lesson) @ self.free)
        self.downs.append(self.free @ directions[..., -self.RANK :])
        self.ups.append(self.parameter(torch.zeros_like(self.downs[-1].mT[:, None].repeat(1, 2, 1, 1))))
        self.fit(lesson, [self.ups[-1], *self.head.parameters])
        if self.stage + 1 < self.stages:
            self.reserve(self.moments(lesson))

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

    def reserve(self, moments: Tensor) -> None:
        """Take the fewest directions out of the free space that leave it at most 1 − `share` of the energy."""
        share = self.KEPT_SHARE + (1 - self.KEPT_SHARE) * (self.stage + 1) / self.stages
        energies, directions = torch.linalg.eigh(self.free @ moments @ self.free)  # ascending
        allowed = (1 - share) * moments.diagonal(dim1=1, dim2=2).sum(dim=1, keepdim=True)
        taken = directions * (energies.cumsum(dim=1) > allowed)[:, None]
        self.free = self.free - taken @ taken.mT


class TaskAttention(nn.Module):
    HEADS = 12

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, self.HEADS if width % self.HEADS == 0 else 1, batch_first=True)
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
    """Douillard et al., 2022: one task-attention block reads the patches once for each stage's token and head.

    The loss is (1 − α) binary cross-entropy + α distillation from the last stage's model; α is the old heads' share.
    Departures: the frozen tower stands in for the self-attention blocks, which the paper trains from scratch. No
    pictures are rehearsed, so there is no divergence loss. Heads that know the same class are averaged.
    """

    defaults = {"learning_rate": 0.0005}

    def start(self) -> None:
        self.block = TaskAttention(self.towers.width).to(self.towers.device)
        self.tokens: list[Tensor] = []
        self.heads: list[nn.Module] = []
        self.knows = torch.zeros(0, self.classes, dtype=torch.bool, device=self.towers.device)  # [stages, classes]

    def learn(self, lesson: Shots) -> None:
        width, device, teacher = self.towers.width, self.towers.device, copy.deepcopy(self.block)
        present = ~self.absent(lesson)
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
