"""Variations that cannot change a state: nothing is mirrored, no edge is cut off and no hue is shifted."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from edge_fsdil.core.arrays import Array
from edge_fsdil.workbench.settings import Settings
from edge_fsdil.workbench.shots import Shots, relit

_MOST_PADDING = 0.2  # of the side
_MOST_LIGHT_CHANGE = 0.2
_KEPT_BYTES = 1 << 28  # views past it are made again each time


def augment(pixels: Array, random: np.random.Generator) -> Array:
    """Step back and aside, by padding with the border, and vary brightness and contrast."""
    size = len(pixels)
    padding = random.integers(0, round(size * _MOST_PADDING / 2) + 1, (2, 2))
    padded = Image.fromarray(np.pad(pixels, [*padding, (0, 0)], mode="edge"))
    moved = np.asarray(padded.resize((size, size), Image.Resampling.BICUBIC))
    return relit(moved, *(1 + random.uniform(-_MOST_LIGHT_CHANGE, _MOST_LIGHT_CHANGE, 2)))


class Views:
    """A lesson's pictures on the learning device. View 0 is the picture itself, and a view is always the same."""

    def __init__(self, lesson: Shots, settings: Settings, device: torch.device) -> None:
        self._lesson, self._settings, self._device = lesson, settings, device
        self._labels = torch.tensor(lesson.labels, device=device).unbind()
        self._kept: dict[tuple[int, int], Tensor] = {}

    def keys(self, view: int, indices: Array) -> list[tuple[int, int]]:
        """Equal keys are equal pixels, so a teacher need see each only once."""
        return [(view if self._settings.augment else 0, int(index)) for index in indices]

    def batch(self, view: int, indices: Array) -> tuple[Tensor, Tensor]:
        """The pictures [batch, size, size, 3], and their labels."""
        pictures = [self._picture(*key) for key in self.keys(view, indices)]
        return torch.stack(pictures), torch.stack([self._labels[index] for index in indices])

    def _picture(self, view: int, index: int) -> Tensor:
        if (view, index) in self._kept:
            return self._kept[view, index]
        pixels = self._lesson.pixels(index)
        if view > 0:
            pixels = augment(pixels, np.random.default_rng([self._settings.seed, index, view]))
        picture = torch.tensor(pixels, device=self._device)
        if len(self._kept) * pixels.nbytes < _KEPT_BYTES:
            self._kept[view, index] = picture
        return picture
