"""Variations that cannot change a state: nothing is mirrored, no edge is cut off and no hue is shifted."""

import numpy as np
from PIL import Image

from edge_fsdil.core.arrays import Array
from edge_fsdil.learning.lesson import Lesson
from edge_fsdil.learning.settings import Settings

_MOST_PADDING = 0.2  # of the side
_MOST_LIGHT_CHANGE = 0.2


def augment(pixels: Array, random: np.random.Generator) -> Array:
    """Step back and aside, by padding with the border, and vary brightness and contrast."""
    size = len(pixels)
    padding = random.integers(0, round(size * _MOST_PADDING / 2) + 1, (2, 2))
    padded = Image.fromarray(np.pad(pixels, [*padding, (0, 0)], mode="edge"))
    moved = np.asarray(padded.resize((size, size), Image.Resampling.BICUBIC))
    brightness, contrast = 1 + random.uniform(-_MOST_LIGHT_CHANGE, _MOST_LIGHT_CHANGE, 2)
    level = pixels.mean()
    return (((np.arange(256) - level) * contrast + level) * brightness).round().clip(0, 255).astype(np.uint8)[moved]


def view_of(lesson: Lesson, indices: Array, view: int, settings: Settings) -> Array:
    """View 0 is the picture itself. A view is the same each time, so a teacher need see it only once."""
    if view == 0 or not settings.augment:
        return lesson.batch(indices)
    return np.stack(
        [augment(lesson.pixels(int(index)), np.random.default_rng([settings.seed, index, view])) for index in indices]
    )
