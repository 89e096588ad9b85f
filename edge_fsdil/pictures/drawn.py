"""Drawn pictures, which need nobody's photographs: a gate for the demo and the engines' check, and strangers."""

from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from edge_fsdil.core.arrays import Array

STATES = ("closed", "half open", "open")
LIGHTS = ("day", "night")

_WIDTH, _HEIGHT = 480, 360
_GATE_SHARES = {"closed": 1.0, "half open": 0.5, "open": 0.08}


def gate_picture(state: str, light: str, seed: int, raining: bool = False) -> Array:
    """uint8 RGB. The seed moves the clouds, the bushes and the camera a little."""
    random = np.random.default_rng([seed, STATES.index(state), LIGHTS.index(light)])
    image = Image.new("RGB", (_WIDTH, _HEIGHT))
    draw = ImageDraw.Draw(image)
    _draw_garden(draw, random)
    _draw_gate(draw, _GATE_SHARES[state] + random.uniform(-0.04, 0.0))
    left, top, right, bottom = random.integers(0, 16, 4).tolist()
    image = image.crop((left, top, _WIDTH - right, _HEIGHT - bottom)).resize((_WIDTH, _HEIGHT))
    if light == "night":
        pixels = _under_infrared(
            np.asarray(image.convert("L").filter(ImageFilter.GaussianBlur(2)), float), raining, random
        )
    else:
        pixels = np.asarray(image, float) * random.uniform(0.85, 1.1) + random.normal(0, 3, (_HEIGHT, _WIDTH, 1))
    return pixels.clip(0, 255).astype(np.uint8)


@lru_cache(maxsize=32)
def stranger_picture(seed: int, size: int) -> Array:
    """A heap of polygons, few or many, grey or gaudy. To a tower it is as strange as an unrelated photograph."""
    random = np.random.default_rng(seed)
    image = Image.new("RGB", (size, size), tuple(random.integers(0, 256, 3).tolist()))
    count, saturation = int(2 ** random.uniform(2, 9)), random.uniform(0, 80)
    for _ in range(count):
        corners = random.uniform(0, size, 2) + random.normal(0, size / count**0.4, (random.integers(3, 7), 2))
        color = (random.uniform(0, 255) + random.normal(0, saturation, 3)).clip(0, 255).astype(int)
        ImageDraw.Draw(image).polygon(corners.ravel().tolist(), tuple(color.tolist()))
    return np.asarray(image.filter(ImageFilter.GaussianBlur(random.uniform(0, size / 80))))


def _draw_garden(draw: ImageDraw.ImageDraw, random: np.random.Generator) -> None:
    for y in range(170):
        draw.line((0, y, _WIDTH, y), (110 + y // 2, 165 + y // 3, 235))
    for x, y, size in random.integers((0, 5, 25), (_WIDTH, 80, 70), (4, 3)):
        draw.ellipse((x - size, y, x + size, y + size // 2), (245, 247, 250))
    draw.rectangle((0, 170, _WIDTH, _HEIGHT), (96, 150, 70))
    for x, size, shade in random.integers((0, 18, 0), (_WIDTH, 42, 40), (16, 3)):
        draw.ellipse((x - size, 172 - 2 * size, x + size, 180), (35 + shade, 90 + shade, 45))
    draw.polygon([(205, 176), (275, 176), (440, _HEIGHT), (40, _HEIGHT)], (178, 170, 158))
    for left in (0, 390):
        draw.rectangle((left, 140, left + 90, 300), (165, 85, 62))
        for y in range(140, 300, 16):
            draw.line((left, y, left + 90, y), (215, 200, 185), 2)


def _draw_gate(draw: ImageDraw.ImageDraw, share: float) -> None:
    right = 90 + round(300 * share)
    for x in range(right, 90, -20):
        draw.rectangle((x - 7, 150, x, 296), (40, 44, 52))
    for y in (165, 275):
        draw.rectangle((90, y, right, y + 9), (40, 44, 52))


def _under_infrared(grey: Array, raining: bool, random: np.random.Generator) -> Array:
    """A lamp beside the lens, a black sky, sensor noise, and streaks: of rain, or dried onto the housing."""
    y, x = np.mgrid[:_HEIGHT, :_WIDTH]
    lamp = np.exp(-(((x - random.uniform(150, 330)) / 210) ** 2) - ((y - 270) / 120) ** 2)
    rain = Image.new("L", (_WIDTH, _HEIGHT))
    for left, top, length in (random if raining else np.random.default_rng(1)).integers(
        (0, 0, 30), (_WIDTH, _HEIGHT, 110), (45, 3)
    ):
        ImageDraw.Draw(rain).line((left, top, left + length // 6, top + length), 70, 3)
    lit = 12 + (220 - grey) * lamp * 0.55 + np.asarray(rain.filter(ImageFilter.GaussianBlur(1.5)))
    return np.repeat((lit + random.normal(0, 14, grey.shape))[..., None], 3, axis=2)
