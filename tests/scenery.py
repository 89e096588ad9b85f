"""A yard with enough detail to be registered, seen by a camera that can be moved."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw

from pictures import picture

WIDTH, HEIGHT, _BORDER = 400, 300, 100
SIGN = [0.45, 0.45, 0.08, 0.08]  # the region in which the class is shown


@cache
def clutter(seed, width=WIDTH + 2 * _BORDER, height=HEIGHT + 2 * _BORDER):
    random, image = np.random.default_rng(seed), Image.new("RGB", (width, height), "gray")
    for x, y, wide, high, grey in random.integers((0, 0, 5, 5, 0), (width, height, 40, 40, 255), (900, 5)).tolist():
        ImageDraw.Draw(image).rectangle((x - 20, y - 20, x - 20 + wide, y - 20 + high), (grey,) * 3)
    return image


def yard(name="red", x=0, y=0, roll=0, seed=0, scene=0, zoom=1):
    """The picture has moved right by `x` and down by `y` percent. Another `scene` has no corner in common."""
    world = clutter(scene).copy()
    world.paste(Image.fromarray(picture(name, seed=seed)).resize((32, 24)), (_BORDER + 180, _BORDER + 135))
    left, top = _BORDER - round(x * WIDTH / 100), _BORDER - round(y * HEIGHT / 100)
    image = world.rotate(roll, Image.Resampling.BILINEAR)
    margins = np.array([WIDTH, HEIGHT]) * (1 - 1 / zoom) / 2
    box = np.array([left, top, left + WIDTH, top + HEIGHT]) + np.r_[margins, -margins]
    pixels = np.asarray(image.transform((WIDTH, HEIGHT), Image.Transform.EXTENT, tuple(box), Image.Resampling.BILINEAR))
    return (pixels + np.random.default_rng(seed).normal(0, 2, (HEIGHT, WIDTH, 1))).clip(0, 255).astype(np.uint8)


def busy_yard(name, seed, sway=10):
    """Seen from somewhere else each time, and under a coloured light that outshines the sign."""
    random = np.random.default_rng([seed, len(name)])
    pixels = yard(name, *random.uniform(-sway, sway, 2), seed=seed)
    return (pixels * random.uniform(0.7, 1, 3)).astype(np.uint8)


def write_yard(folder, source=0, **settings):
    folder.mkdir(exist_ok=True)
    camera = "".join(f"{key} = {value!r}\n" for key, value in {"source": source, **settings}.items())
    view = f'[views.sign]\ncamera = "yard"\nclassifier = "signs"\nregion = {SIGN}\n'
    (folder / "site.toml").write_text(f"[cameras.yard]\n{camera}\n{view}")
    return folder
