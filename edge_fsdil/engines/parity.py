"""An engine beside FP32 PyTorch on the CPU: same embeddings, same gradients in every layer?"""

import time
from collections.abc import Iterator

import numpy as np

from edge_fsdil.core.arrays import Array, Arrays, normalize
from edge_fsdil.core.prompts import PROMPT_LENGTH, prompt_inputs
from edge_fsdil.core.texts import pack_texts
from edge_fsdil.engines.cache import Verdict
from edge_fsdil.engines.interface import Engine, Recipe, scaled_gradients
from edge_fsdil.engines.pytorch import TorchEngine
from edge_fsdil.model.tower import Weights, make_tower, tower_shape
from edge_fsdil.sources.pictures import prepare
from edge_fsdil.sources.scene import LIGHTS, STATES, gate_picture

# The least cosine of embeddings, and of gradients.
THRESHOLDS = {"fp32": (0.9999, 0.9999), "fp16": (0.998, 0.99), "bf16": (0.995, 0.97), "int8": (0.98, 1.0)}
_TIMED_TOKENS = 800


def check_parity(recipe: Recipe, engines: dict[str, Engine], weights: Weights) -> Verdict:
    outputs: list[Array] = []
    gradients: list[Array] = []
    milliseconds = 0.0
    for tower, engine in engines.items():
        reference = TorchEngine(make_tower(recipe.backbone, weights, tower), recipe.has_gradients)
        random = np.random.default_rng(0)
        cases = list(_cases(recipe, tower, random))
        for inputs in cases:
            expected = reference.embed(inputs)
            cotangents = normalize(random.standard_normal((2, *expected.shape), np.float32))
            outputs.append(_cosines(engine.embed(inputs), expected))
            if recipe.has_gradients:
                found, depth = scaled_gradients(engine, cotangents), int(inputs["gates"][0, :, 0].sum())
                gradients.append(
                    _cosines(_by_layer(found, depth), _by_layer(reference.prompt_gradients(cotangents), depth))
                )
        milliseconds += _time_step(recipe, engine, cases[0]) if recipe.has_gradients else 0
    worst = [float(np.concatenate(found).min()) if found else None for found in (outputs, gradients)]
    failures = [
        f"its {what} match PyTorch's to a cosine of {cosine:.5f}, and {least} is needed"
        for what, cosine, least in zip(
            ("embeddings", "gradients"), worst, THRESHOLDS[recipe.choice.precision], strict=True
        )
        if cosine is not None and cosine < least
    ]
    return Verdict("; ".join(failures) or None, worst[0], worst[1], milliseconds)


def _time_step(recipe: Recipe, engine: Engine, inputs: Arrays) -> float:
    """At a batch like learning's own: which engine is quicker changes with its size."""
    if "image" in inputs:
        batch = min(max(_TIMED_TOKENS // recipe.backbone.image_tokens, 1), recipe.config.image_chunk)
        inputs = {name: array[:1].repeat(batch, axis=0) for name, array in inputs.items()}
    times = []
    for _ in range(3):
        started = time.perf_counter()
        embeddings = engine.embed(inputs)
        engine.prompt_gradients(np.stack([embeddings[:, ::-1]] * 2))
        times.append(time.perf_counter() - started)
    return 1000 * min(times)


def _cases(recipe: Recipe, tower: str, random: np.random.Generator) -> Iterator[Arrays]:
    """One shape three times with other prompts, which a CUDA graph must follow, and then another shape."""
    backbone, shape = recipe.backbone, tower_shape(recipe.backbone, tower)
    batch = min(2, recipe.config.image_chunk)
    depth = min(9, shape.layers)
    for case, (layers, spread) in enumerate([(depth, 0.02), (depth, 0.2), (shape.layers, 0.05), (1, 0.1)]):
        is_last = case == 3
        if backbone.architecture.text is not None and tower == "text":
            text = backbone.architecture.text
            words = [[*random.integers(1, text.end_token, length), text.end_token] for length in range(1, 5 - is_last)]
            inputs, count, slots = pack_texts(text, words), 1, PROMPT_LENGTH
        else:
            count, slots = (1, 2 * PROMPT_LENGTH) if is_last else (batch, PROMPT_LENGTH)
            pictures = [
                gate_picture(STATES[(case + n) % 3], LIGHTS[(case + n) % 2], case, raining=True) for n in range(count)
            ]
            inputs = {"image": np.stack([prepare(picture, backbone.image_size) for picture in pictures])}
        yield inputs | prompt_inputs(random.normal(0, spread, (count, layers, slots, shape.width)), shape.layers, count)


def _by_layer(gradients: Array, depth: int) -> Array:
    return gradients[:, :, :depth].transpose(0, 2, 1, 3, 4).reshape(len(gradients) * depth, -1)


def _cosines(found: Array, expected: Array) -> Array:
    """−1 where a value is not finite."""
    with np.errstate(invalid="ignore"):
        cosines = (normalize(found.astype(np.float64)) * normalize(expected.astype(np.float64))).sum(axis=-1)
    return np.nan_to_num(cosines, nan=-1.0)
