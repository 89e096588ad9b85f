"""Classify pictures with an exported model: python classify.py [--model FOLDER] PICTURE...

Needs only numpy, pillow, opencv-python-headless and onnxruntime.
"""

import argparse
import json
import os
import runpy
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps


class Model:
    def __init__(self, folder: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        self.about = json.loads((folder / "model.json").read_bytes())
        self.inputs = dict(np.load(folder / "model.npz"))
        self.inputs["thresholds"] = np.array([[self.about["unknown_threshold"]]], np.float32)
        self.keys = self.inputs.pop("keys", None)
        self.square = runpy.run_path(str(folder / "squares.py"))["square"]
        self.session = onnxruntime.InferenceSession(folder / "image.onnx", providers=["CPUExecutionProvider"])

    def classify(self, picture: Image.Image) -> dict[str, Any]:
        inputs, about = self.inputs | {"image": self.pixels(picture)}, self.about
        if self.keys is not None:  # VPrompt: the unprompted embedding decides how the pool is mixed
            pool, gates = inputs["prompts"], inputs["gates"][:1]
            (features,) = self.session.run(["features"], inputs | {"prompts": pool[:1], "gates": 0 * gates})
            scores = features[:, -self.keys.shape[1] :] @ self.keys.T
            odds = np.exp(scores - scores.max())
            inputs |= {"prompts": np.tensordot(odds / odds.sum(), pool, axes=1), "gates": gates}
        (answers,) = self.session.run(["answers"], inputs)
        reason, novelty, *shares = answers[0, : 2 + len(about["classes"])].tolist()
        best, confidence = about["classes"][np.argmax(shares)], max(shares)
        return {
            "label": None if reason or confidence < about["least_confidence"][best] else best,
            "best": best,
            "confidence": confidence,
            "novelty": novelty if about["domains"] else None,
        }

    def pixels(self, picture: Image.Image) -> np.ndarray:
        about, corners = self.about, None
        picture = ImageOps.exif_transpose(picture)
        if about["rotation"] or picture.mode != "RGB":
            picture = picture.convert("RGB").rotate(-about["rotation"], expand=True)
        if about["roi"] or about["corners"]:
            points = np.array(about["corners"] or np.reshape(about["roi"], (2, 2)).cumsum(axis=0)) * picture.size
            start = np.minimum(points.min(axis=0).round(), np.subtract(picture.size, 1))
            picture = picture.crop((*start, *points.max(axis=0).round().clip(start + 1, picture.size)))
            corners = about["corners"] and tuple(map(tuple, (points - start).tolist()))
        return self.square(np.asarray(picture), about["image_size"], corners)[None]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=Path(__file__).parent)
    parser.add_argument("pictures", nargs="+")
    arguments = parser.parse_args()
    model = Model(arguments.model)
    for path in arguments.pictures:
        print(json.dumps({"source": path} | model.classify(Image.open(path))))
