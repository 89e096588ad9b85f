"""Classify pictures with an exported model: python classify.py [--model FOLDER] PICTURE...

Needs only numpy, pillow and onnxruntime.
"""

import argparse
import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def features(blocks: list[dict[str, Any]], embedding: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    parts = []
    for block in blocks:
        if block["kind"] == "embedding":
            values = embedding
        elif block["kind"] == "maximum":
            values = pooled[block["tap"], -1]
        else:  # in each cell, channel c is added to channel c modulo `channels`
            cells = pooled[block["tap"], :-1]
            channels = block["width"] // len(cells)
            values = np.concatenate([np.bincount(np.arange(len(cell)) % channels, cell) for cell in cells])
        parts.append(values / np.linalg.norm(values))
    return np.concatenate(parts)


def windows(patches: np.ndarray) -> np.ndarray:
    """The averages of overlapping windows of 2 × 2 patches."""
    side = round(len(patches) ** 0.5)
    grid = patches.reshape(side, side, -1)
    if side > 1:
        grid = (grid[1:, 1:] + grid[1:, :-1] + grid[:-1, 1:] + grid[:-1, :-1]) / 4
    return grid.reshape(-1, patches.shape[-1])


def straightened(picture: Image.Image, corners: np.ndarray) -> Image.Image:
    """What lies between four corners, clockwise from the top left, as a rectangle at the picture's own resolution."""
    sides = np.hypot(*(np.roll(corners, -1, axis=0) - corners).T)
    width, height = (max(round(sides[first::2].mean()), 1) for first in (0, 1))
    rows = []
    for (u, v), (x, y) in zip([(0, 0), (width, 0), (width, height), (0, height)], corners, strict=True):
        rows += [[u, v, 1, 0, 0, 0, -u * x, -v * x], [0, 0, 0, u, v, 1, -u * y, -v * y]]
    perspective = np.linalg.solve(rows, corners.ravel()).tolist()
    return picture.transform((width, height), Image.Transform.PERSPECTIVE, perspective, Image.Resampling.BICUBIC)


class Model:
    def __init__(self, folder: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        self.about = json.loads((folder / "model.json").read_bytes())
        self.tensors = dict(np.load(folder / "model.npz"))
        self.session = onnxruntime.InferenceSession(folder / "image.onnx", providers=["CPUExecutionProvider"])

    def classify(self, picture: Image.Image) -> dict[str, Any]:
        pixels, tensors, about = self.pixels(picture), self.tensors, self.about
        prompts, gates = tensors["prompts"], tensors["gates"][:1]
        if "keys" in tensors:  # VPrompt: the unprompted embedding decides how the pool is mixed
            mixture = softmax(tensors["keys"] @ self.run(pixels, prompts[:1], 0 * gates)[0])
            prompts = np.tensordot(mixture, prompts, axes=1)[None]
        *outputs, patches = self.run(pixels, prompts, gates)
        found, classes = features(about["vote_blocks"], *outputs), about["classes"]
        rows = softmax(tensors["vote_weight"] @ found + tensors["vote_bias"])
        second, first = sorted([0.0, *(shares := np.bincount(tensors["vote_row_class"], rows, len(classes)))])[-2:]
        novelty = min((self.novelty(index, found, patches[0]) for index in range(len(about["gauges"]))), default=None)
        excess = (novelty or 0) / about["unknown_threshold"]
        sureness = 1 / (1 + min(excess, 2) ** about["doubt_power"])
        confidence = float(sureness * first + (1 - sureness) * (len(classes) > 1) / len(classes))
        best, is_unknown = classes[shares.argmax()], excess > 1 or first - second < about["least_lead"] * first
        return {"label": None if is_unknown else best, "best": best, "confidence": confidence, "novelty": novelty}

    def novelty(self, index: int, found: np.ndarray, patches: np.ndarray) -> float:
        """For one domain: a half for its usual pictures, and 1 at its limit."""
        gauge = self.about["gauges"][index]
        names = "means", "patch_mean", "whitening", "limits"
        means, mean, whitening, limits = (self.tensors[f"gauge{index}_{name}"] for name in names)
        distances = np.square(means - found[-means.shape[1] :]).sum(axis=1)
        score, limit = gauge["mean_share"] * np.log(distances.min() + 1e-4), limits[distances.argmin()]
        if mean.size:
            oddness = np.sort(np.square((windows(patches) - mean) @ whitening).mean(axis=1))
            worst = oddness[-math.ceil(gauge["worst_share"] * len(oddness)) :]
            score += (1 - gauge["mean_share"]) * np.log(worst.mean() + 1e-4)
        return float(2 ** min((score - limit) / (limit - gauge["usual"]), 20))

    def pixels(self, picture: Image.Image) -> np.ndarray:
        picture, size = ImageOps.exif_transpose(picture).convert("RGB"), self.about["image_size"]
        picture = picture.rotate(-self.about["rotation"], expand=True)
        if self.about["roi"]:
            x, y, width, height = self.about["roi"]
            left, top, right, bottom = np.round(np.array([x, y, x + width, y + height]) * np.tile(picture.size, 2))
            picture = picture.crop((left, top, right, bottom))
        elif self.about["corners"]:
            picture = straightened(picture, np.array(self.about["corners"]) * picture.size)
        return np.asarray(picture.resize((size, size), Image.Resampling.BICUBIC, reducing_gap=2.0))[None]

    def run(self, pixels: np.ndarray, prompts: np.ndarray, gates: np.ndarray) -> list[np.ndarray]:
        inputs = {"image": pixels, "prompts": prompts, "gates": gates}
        return [output[0] for output in self.session.run(["embedding", "pooled", "patches"], inputs)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=Path(__file__).parent)
    parser.add_argument("pictures", nargs="+")
    arguments = parser.parse_args()
    model = Model(arguments.model)
    for path in arguments.pictures:
        print(json.dumps({"source": path} | model.classify(Image.open(path))))
