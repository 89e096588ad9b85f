"""A simulated camera before scikit-image's photographs: a workshop, in which a cat or a cup may turn up."""

from functools import cache

import numpy as np
import skimage.data
from PIL import Image, ImageDraw

SIZE = 320
STATES = ["empty", "cat", "cup"]
_THINGS = {"cat": ("chelsea", (100, 20, 380, 290)), "cup": ("coffee", (150, 10, 430, 320))}
_FOREIGN = ["astronaut", "brick", "camera", "coins", "grass", "hubble_deep_field", "moon", "page", "retina", "rocket"]


@cache
def photograph(name):
    pixels = skimage.data.stereo_motorcycle()[0] if name == "workshop" else getattr(skimage.data, name)()
    return Image.fromarray(pixels).convert("RGB")


def taken_again(pixels, seed, noise=3):
    return (pixels + np.random.default_rng(seed).normal(0, noise, pixels.shape)).clip(0, 255).astype(np.uint8)


def _filmed(image, light, random):
    """The camera sways and the light varies."""
    left, top = random.uniform(0, 8, 2)
    pixels = np.asarray(image.resize((SIZE, SIZE), box=(left, top, left + SIZE - 8, top + SIZE - 8)), float)
    if light == "night":
        pixels = 15 + 0.45 * pixels.mean(axis=2, keepdims=True).repeat(3, axis=2)
    return taken_again(pixels * random.uniform(0.8, 1.15), random.integers(1 << 30), 8 if light == "night" else 3)


def workshop(state="empty", light="day", seed=0):
    random = np.random.default_rng([seed, STATES.index(state), light == "night"])
    image = photograph("workshop").resize((SIZE, SIZE))
    if state in _THINGS:
        (name, box), side = _THINGS[state], int(random.integers(90, 120))
        image.paste(photograph(name).resize((side, side), box=box), tuple(random.integers(30, 170, 2).tolist()))
    return _filmed(image, light, random)


def gauge(position, seed=0):
    """On the workshop's wall, with a needle in one of eight positions."""
    random, image = np.random.default_rng([seed, position]), photograph("workshop").resize((SIZE, SIZE))
    draw, angle = ImageDraw.Draw(image), (position + random.uniform(-0.15, 0.15)) * np.pi / 4
    draw.ellipse((40, 40, 280, 280), "ivory", "black", 4)
    draw.line((160, 160, 160 + 105 * np.sin(angle), 160 - 105 * np.cos(angle)), "firebrick", 7)
    return _filmed(image, "day", random)


def panel(lit, seed=0):
    """Four small lamps on the workshop's wall, seen from somewhere else each time."""
    random, image = np.random.default_rng([seed, lit]), photograph("workshop").resize((480, 480))
    for lamp in range(4):
        box = 236, 190 + 26 * lamp, 245, 199 + 26 * lamp
        ImageDraw.Draw(image).ellipse(box, "deepskyblue" if lamp == lit else "black")
    (x, y), half = 240 + random.uniform(-40, 40, 2), random.uniform(160, 185)
    image = image.rotate(random.uniform(-2, 2), Image.Resampling.BICUBIC)
    return _filmed(image.resize((SIZE, SIZE), box=(x - half, y - half, x + half, y + half)), "day", random)


def workshops(light, count, first_seed=0, states=STATES):
    return {state: [workshop(state, light, first_seed + seed) for seed in range(count)] for state in states}


def foreign():
    return [np.asarray(photograph(name).resize((SIZE, SIZE))) for name in _FOREIGN]


def hidden(pixels, thing, share):
    """In its bottom right corner."""
    side, pixels = round(SIZE * share**0.5), pixels.copy()
    pixels[-side:, -side:] = Image.fromarray(thing).resize((side, side))
    return pixels
