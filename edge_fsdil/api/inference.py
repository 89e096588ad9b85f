"""The inference engine, shared between threads, and the way from pixels to a prediction."""

import threading

from edge_fsdil.api.follower import Snapshot
from edge_fsdil.api.results import Prediction, Runtime
from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.engines.cache import Verdict
from edge_fsdil.engines.device_config import load_device_config
from edge_fsdil.engines.interface import Recipe
from edge_fsdil.engines.selection import select


class Inference:
    def __init__(self, snapshot: Snapshot) -> None:
        self.backbone, config = snapshot.version.backbone, snapshot.config
        self.device_config = load_device_config(config.device_config)
        self._towers = select(self.backbone, "inference", self.device_config, config.engine, config.precision)
        self._lock = threading.Lock()
        self.runtime = runtime_of(self._towers.recipe, self._towers.verdict)

    def embed(self, inputs: Arrays) -> Array:
        with self._lock:
            return self._towers.image.embed(inputs)

    def predict(self, snapshot: Snapshot, pixels: Array) -> Prediction:
        return decide(snapshot, pixels, *snapshot.version.embed(self.embed, pixels[None]))


def decide(snapshot: Snapshot, pixels: Array, embeddings: Array, entropy: Array | None) -> Prediction:
    version = snapshot.version
    probabilities = version.probabilities(embeddings)[0]
    top = int(probabilities.argmax())
    # A class known only by its name has no statistics to be far from.
    is_measured = snapshot.novelty is not None and version.classes[top].id in snapshot.novelty.class_ids
    novelty = snapshot.novelty.distance(embeddings[0], pixels) if snapshot.novelty and is_measured else None
    is_unknown = version.head.is_empty or (novelty is not None and not novelty <= snapshot.config.unknown_threshold)
    return Prediction(
        label=None if is_unknown else version.class_names[top],
        best=version.class_names[top],
        confidence=float(probabilities[top]),
        version=version.number,
        probabilities=dict(zip(version.class_names, probabilities.tolist(), strict=True)),
        novelty=novelty,
        entropy=None if entropy is None else float(entropy[0]),
    )


def runtime_of(recipe: Recipe, verdict: Verdict) -> Runtime:
    backbone, choice = recipe.backbone, recipe.choice
    return Runtime(
        backbone.name, backbone.image_size, choice.engine, choice.precision, choice.device, verdict.embedding_cosine
    )
