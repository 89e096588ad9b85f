"""Classify pictures with an exported model: python classify.py [--model FOLDER] PICTURE...

Needs only numpy, pillow and onnxruntime.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


class Model:
    def __init__(self, folder: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        self.about = json.loads((folder / "model.json").read_bytes())
        self.tensors = dict(np.load(folder / "model.npz"))
        self.session = onnxruntime.InferenceSession(folder / "image.onnx", providers=["CPUExecutionProvider"])

    def classify(self, picture: Image.Image) -> dict[str, Any]:
        pixels, tensors = self.pixels(picture), self.tensors
        prompts, gates = tensors["prompts"], tensors["gates"][:1]
        if "keys" in tensors:  # VPrompt: the unprompted embedding decides how the pool is mixed
            mixture = softmax(tensors["keys"] @ self.embed(pixels, prompts[:1], 0 * gates))
            prompts = np.tensordot(mixture, prompts, axes=1)[None]
        rows = softmax(tensors["weight"] @ self.embed(pixels, prompts, gates) + tensors["bias"])
        probabilities = np.bincount(tensors["row_class"], rows)
        return {"best": self.about["classes"][probabilities.argmax()], "confidence": float(probabilities.max())}

    def pixels(self, picture: Image.Image) -> np.ndarray:
        picture, size = ImageOps.exif_transpose(picture).convert("RGB"), self.about["image_size"]
        if self.about["roi"]:
            x, y, width, height = self.about["roi"]
            left, top, right, bottom = np.round(np.array([x, y, x + width, y + height]) * np.tile(picture.size, 2))
            picture = picture.crop((left, top, right, bottom))
        return np.asarray(picture.resize((size, size), Image.Resampling.BICUBIC, reducing_gap=2.0))[None]

    def embed(self, pixels: np.ndarray, prompts: np.ndarray, gates: np.ndarray) -> np.ndarray:
        return self.session.run(None, {"image": pixels, "prompts": prompts, "gates": gates})[0][0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=Path(__file__).parent)
    parser.add_argument("pictures", nargs="+")
    arguments = parser.parse_args()
    model = Model(arguments.model)
    for path in arguments.pictures:
        print(json.dumps({"source": path} | model.classify(Image.open(path))))
