"""What every method trains with, ours or a comparison: the same batches of the same views, and the image tower."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from edge_fsdil.core.arrays import Array, chunks
from edge_fsdil.engines.gradients import GradientPass
from edge_fsdil.engines.selection import Towers
from edge_fsdil.prompts.methods import Settings
from edge_fsdil.workbench.shots import Shots, relit
from edge_fsdil.workbench.workbench import Progress

MASKED = -1e4  # a logit that takes no part
_MOST_PADDING = 0.2  # of the side
_MOST_LIGHT_CHANGE = 0.2
_KEPT_BYTES = 1 << 28  # views past it are made again each time

Key = tuple[int, int]  # a view and a shot. View 0 is the picture itself, and equal keys are equal pixels


class Batch(NamedTuple):
    images: Tensor  # [batch, size, size, 3], or [batch, embedding]
    labels: Tensor
    keys: list[Key]
    decay: float  # of the rate: a linear warm-up over the first twentieth of the steps, times a cosine


@dataclass
class Batches:
    """Nothing is read back from the device, and as far as there is room, each view is sent to it once."""

    lesson: Shots
    settings: Settings
    used: dict[str, Any]  # the method's epochs and batch
    device: torch.device
    progress: Progress
    embeddings: Array | None = None  # [shots, views, embedding], to stand in for the pictures
    _kept: dict[Key, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.used["epochs"] * math.ceil(len(self.lesson) / self.used["batch"])

    def __iter__(self) -> Iterator[Batch]:
        random, step, steps = np.random.default_rng(self.settings.seed), 0, len(self)
        labels = torch.tensor(self.lesson.labels, device=self.device).unbind()
        for epoch in range(self.used["epochs"]):
            order = random.permutation(len(self.lesson)).tolist()
            view = epoch % self.settings.views if self.settings.augment else 0
            for part in chunks(len(order), self.used["batch"]):
                self.progress("Learning", step, steps)
                keys = [(view, shot) for shot in order[part]]
                images = torch.stack([self._image(*key) for key in keys])
                decay = min(1, (step + 1) / math.ceil(steps / 20)) * (1 + math.cos(math.pi * step / steps)) / 2
                yield Batch(images, torch.stack([labels[shot] for shot in order[part]]), keys, decay)
                step += 1
        self.progress("Learning", steps, steps)

    def _image(self, view: int, shot: int) -> Tensor:
        if (view, shot) in self._kept:
            return self._kept[view, shot]
        if self.embeddings is not None:
            array = self.embeddings[shot, view % self.embeddings.shape[1]].astype(np.float32)
        elif view == 0:
            array = self.lesson.pixels(shot)
        else:
            array = augment(self.lesson.pixels(shot), np.random.default_rng([self.settings.seed, shot, view]))
        image = torch.tensor(array, device=self.device)
        if len(self._kept) * array.nbytes < _KEPT_BYTES:
            self._kept[view, shot] = image
        return image


def once_for_each_view(frozen: Callable[[Tensor], Tensor]) -> Callable[[Batch], Tensor]:
    """What a model that does not learn makes of a batch's images."""
    outputs: dict[Key, Tensor] = {}

    def remembered(batch: Batch) -> Tensor:
        if batch.keys[0] not in outputs:  # an epoch shows one view of every picture
            outputs.update(zip(batch.keys, frozen(batch.images), strict=True))
        return torch.stack([outputs[key] for key in batch.keys])

    return remembered


def augment(pixels: Array, random: np.random.Generator) -> Array:
    """Step back and aside, and vary the light. A mirror, a cut edge or another hue could change the state."""
    size = len(pixels)
    padding = random.integers(0, round(size * _MOST_PADDING / 2) + 1, (2, 2))
    padded = Image.fromarray(np.pad(pixels, [*padding, (0, 0)], mode="edge"))
    moved = np.asarray(padded.resize((size, size), Image.Resampling.BICUBIC))
    return relit(moved, *(1 + random.uniform(-_MOST_LIGHT_CHANGE, _MOST_LIGHT_CHANGE, 2)))


class ImageSide:
    def __init__(self, towers: Towers[GradientPass]) -> None:
        self._learner, self._chunk = towers.opened["image"], towers.recipe.config.image_chunk

    def embed(self, images: Tensor, tokens: Tensor) -> Tensor:
        """With the same tokens [depth, slots, width] for all."""
        parts = images.split(self._chunk)
        return torch.cat([self._learner.embed({"image": part}, tokens.expand(len(part), -1, -1, -1)) for part in parts])

    def backward(
        self, images: Tensor, tokens: Tensor, cotangents: Callable[[Tensor, slice], Tensor], axis: Tensor | None = None
    ) -> Tensor:
        """Gradients [losses, images, depth, slots, width] for tokens [images, depth, slots, width].

        `cotangents` turns a chunk's embeddings into each loss's gradient for them.
        Where all of those lie along one unit `axis`, a single pass back serves every loss.
        """
        gradients = []
        for part in chunks(len(images), self._chunk):
            embeddings = self._learner.embed({"image": images[part]}, tokens[part]).requires_grad_()
            wanted = cotangents(embeddings, part)
            if axis is None:
                gradients.append(self._learner.token_gradients(wanted))
            else:
                along = self._learner.token_gradients(axis.expand_as(wanted[:1]))
                gradients.append((wanted @ axis)[..., None, None, None] * along)
        return torch.cat(gradients, dim=1)
