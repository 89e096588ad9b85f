"""Pictures that even a random tower can tell apart."""

import numpy as np
from PIL import Image

CLASSES = ["red", "green", "blue"]
_COLORS = {"red": (220, 40, 40), "green": (40, 200, 60), "blue": (50, 60, 220), "yellow": (230, 220, 30)}


def picture(name, domain="day", seed=0):
    random = np.random.default_rng([seed, list(_COLORS).index(name), domain == "night"])
    pixels = np.full((48, 64, 3), _COLORS[name], float)
    top, left = random.integers(4, 30, 2)
    pixels[top : top + 12, left : left + 16] = 255
    if domain == "night":
        pixels = pixels * 0.3 + (70, 10, 0)
    return (pixels + random.normal(0, 8, pixels.shape)).clip(0, 255).astype(np.uint8)


def odd_picture(seed):
    """Of no class, and unlike any other."""
    cells = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return cells.repeat(16, axis=0).repeat(16, axis=1)


def shots(domain, count, names=CLASSES, first_seed=0):
    return {name: [picture(name, domain, first_seed + seed) for seed in range(count)] for name in names}


def write_folder(folder, pictures):
    for name, own in pictures.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index, pixels in enumerate(own):
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.stat().st_size}
