"""Building one recipe, and checking it against FP32 PyTorch on the CPU: outputs, their differences, and gradients."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from edge_fsdil.core.arrays import Array, Arrays, Spans, chunks, normalize
from edge_fsdil.core.child import Send
from edge_fsdil.core.errors import as_ours
from edge_fsdil.engines.gradients import GradientPass
from edge_fsdil.engines.interface import ANSWERS, FEATURES, PATCHES, Reader, Recipe, Verdict
from edge_fsdil.engines.pytorch import TorchGradientPass, TorchReader
from edge_fsdil.engines.table import build_files, open_engines
from edge_fsdil.head.corrections import Point
from edge_fsdil.head.head import Head, judged
from edge_fsdil.head.novelty import gauges_of
from edge_fsdil.head.sums import Encoded, Lessons
from edge_fsdil.head.trial import tried
from edge_fsdil.head.tuning import Tuning
from edge_fsdil.head.vote import Linear, voted
from edge_fsdil.model.inputs import PROMPT_LENGTH, pack_texts, prompt_inputs
from edge_fsdil.model.loading import load_weights
from edge_fsdil.model.readout import PROMPTED, blocks_of, patch_channels, spans_of, tower_of
from edge_fsdil.model.tower import Tower, Weights, make_tower, tensors
from edge_fsdil.pictures.crops import prepare
from edge_fsdil.pictures.drawn import LIGHTS, STATES, gate_picture

EMBEDDINGS, POOLED, DIFFERENCES, GRADIENTS = "embeddings", "pooled patches", "differences between states", "gradients"
SINGLE_PATCHES = "single patches"
_LEAST_FOR_ANSWERS = 0.9999  # the head is in FP32 in every engine
LEAST_COSINES = {
    "fp32": {EMBEDDINGS: 0.9999, POOLED: 0.9999, SINGLE_PATCHES: 0.999, DIFFERENCES: 0.999, GRADIENTS: 0.9999},
    "fp16": {EMBEDDINGS: 0.998, POOLED: 0.998, SINGLE_PATCHES: 0.99, DIFFERENCES: 0.995, GRADIENTS: 0.99},
    "bf16": {EMBEDDINGS: 0.995, POOLED: 0.995, SINGLE_PATCHES: 0.97, DIFFERENCES: 0.97, GRADIENTS: 0.97},
    "int8": {EMBEDDINGS: 0.98, POOLED: 0.98, SINGLE_PATCHES: 0.9, DIFFERENCES: 0.94},
}

Cosines = Iterator[tuple[str, Array]]


def build(recipe: Recipe, folder: Path) -> Verdict:
    """A runtime's failure is a verdict too."""
    weights = load_weights(recipe.backbone)
    try:
        build_files(recipe, weights, folder)
        return check_parity(recipe, open_engines(replace(recipe, wanted=recipe.graphs), folder), weights)
    except OSError:  # the disk's fault, not the engine's
        raise
    except Exception as error:  # each runtime raises its own kinds
        return Verdict.of_error(as_ours(error))


def build_in_child(order: tuple[Recipe, Path], send: Send) -> None:
    send(build(*order))


def check_parity(recipe: Recipe, engines: dict[str, Any], weights: Weights) -> Verdict:
    worst: dict[str, float] = defaultdict(lambda: 1.0)
    frozen = {tower: make_tower(recipe.backbone, weights, tower) for tower in {*map(tower_of, engines)}}
    for graph, engine in engines.items():
        compare = _compare_gradients if recipe.has_gradients else _compare_text if graph == "text" else _compare_reader
        for what, cosines in compare(recipe, graph, engine, frozen[tower_of(graph)]):
            worst[what] = min(worst[what], float(cosines.min()))
    least = LEAST_COSINES[recipe.choice.precision] | {ANSWERS: _LEAST_FOR_ANSWERS}
    failures = [
        f"its {what} match PyTorch's to a cosine of {cosine:.5f}, and {least[what]} is needed"
        for what, cosine in worst.items()
        if cosine < least[what]
    ]
    return Verdict(f"{'; '.join(failures)}." if failures else None, dict(worst))


def _compare_reader(recipe: Recipe, graph: str, reader: Reader, frozen: Tower) -> Cosines:
    blocks = blocks_of(recipe.backbone.architecture, graph)
    states = np.stack([_drawn(recipe, state, "day", 0) for state in STATES])
    spans, cases = spans_of(blocks), [{"image": states}]
    if graph == PROMPTED:
        layers, prompted = frozen.shape.layers, list(_cases(recipe, "image"))[1:]
        cases[0] |= prompt_inputs(prompted[0][1], layers, len(states))
        cases += [arrays | prompt_inputs(tokens, layers, len(tokens)) for arrays, tokens in prompted[1:]]
        cases[-1]["gates"][-1] = 0  # slots that stay hidden
    nothing, reference = Head.of_nothing(spans), TorchReader(frozen, recipe.backbone, graph)
    _, found, patches = _read(recipe, reader, cases, nothing, spans)
    _, expected, their_patches = _read(recipe, reference, cases, nothing, spans)
    for block, span in zip(blocks, spans, strict=True):
        # CLIP turns a few patches into huge scratch tokens, and the least noise can choose others. That moves one
        # cell of one picture, where a fault moves it in most.
        cosines = _cosines(found[:, span], expected[:, span])
        yield (EMBEDDINGS, cosines) if block.tap is None else (POOLED, np.median(cosines))
        if block.kind != "maximum":  # two states can be closer than an engine's error, so their mean is left out
            both = (each[: len(states), span] for each in (found, expected))
            yield DIFFERENCES, _cosines(*((each - each.mean(axis=0)).ravel() for each in both))
    # Novelty reads how a patch differs from the others, so what they all share is left out.
    own = (each - each.mean(axis=1, keepdims=True) for each in (patches, their_patches))
    yield SINGLE_PATCHES, np.median(_cosines(*own), axis=1)

    head = _sample_head(expected[: len(states)], their_patches[: len(states)], spans)
    answers, found, patches = _read(recipe, reader, cases[:1], head, spans)
    given = head.inputs(spans, patches.shape[-1]) | {"thresholds": np.ones(1)}
    wanted = judged(np, given, found, patches, spans)
    yield ANSWERS, _cosines(*(np.log1p(each[:, 1 : wanted.shape[1]]) for each in (answers, wanted)))


def _read(recipe: Recipe, reader: Reader, cases: list[Arrays], head: Head, spans: Spans) -> list[Array]:
    given, parts = head.inputs(spans, patch_channels(recipe.backbone.architecture.image.width)), []
    for case in cases:
        for part in chunks(len(case["image"]), recipe.batch_size):
            inputs = {name: array[part] for name, array in case.items()}
            inputs["thresholds"] = np.ones((len(inputs["image"]), 1), np.float32)
            parts.append(reader.run(given | inputs, [ANSWERS, FEATURES, PATCHES]))
    return [np.concatenate(each) for each in zip(*parts, strict=True)]


def _sample_head(features: Array, patches: Array, spans: Spans) -> Head:
    """Of two domains and a correction. Each picture is taught as a class, with the next one as its other view."""
    class_ids, tuning, lessons = np.arange(len(features)), Tuning(), Lessons()
    for step in (1, 2):
        views = np.stack([class_ids, np.roll(class_ids, step)], axis=1)
        encoded = Encoded(features[views], patches[views], class_ids)
        lessons += tried(lessons, str(step), encoded, class_ids, encoded, spans, tuning)[:1]
    linear = voted(lessons, Linear.empty(1), class_ids, spans, tuning)
    gauges = gauges_of(lessons, False, spans, tuning, stops_early=False)
    point = Point.of("1", 0, features[[0, 0, 0, 1]], spans)
    return Head(class_ids, linear, gauges, (point,), spans, tuning.least_lead, 1 / len(class_ids))


def _compare_text(recipe: Recipe, graph: str, reader: Reader, frozen: Tower) -> Cosines:
    reference = TorchReader(frozen, recipe.backbone, graph)
    for arrays, tokens in _cases(recipe, graph):
        inputs = arrays | prompt_inputs(tokens, frozen.shape.layers, 1)
        yield EMBEDDINGS, _cosines(*(each.run(inputs, ["embedding"])[0] for each in (reader, reference)))


def _compare_gradients(recipe: Recipe, tower: str, engine: GradientPass, frozen: Tower) -> Cosines:
    reference, random, worst = TorchGradientPass(frozen), np.random.default_rng(0), []
    for arrays, tokens in _cases(recipe, tower):
        rows = len(arrays["image" if tower == "image" else "readout"])
        cotangents = random.standard_normal((2, rows, recipe.backbone.architecture.embedding_width), np.float32)
        found, expected = (_step(each, arrays, tokens, normalize(cotangents)) for each in (engine, reference))
        yield EMBEDDINGS, _cosines(found[0], expected[0])
        worst += _cosines(found[1], expected[1]).min(axis=(0, 2)).tolist()
    # Where two patches are level in becoming a scratch token, any rounding turns that one picture's gradient.
    yield GRADIENTS, np.sort(worst)[0 if recipe.choice.precision == "fp32" or tower == "text" else 1 :]


def _step(engine: GradientPass, arrays: Arrays, tokens: Array, cotangents: Array) -> tuple[Array, Array]:
    """The embeddings, and a gradient for each loss, picture and layer."""
    embeddings = engine.embed(tensors(arrays, engine.device), torch.tensor(tokens, device=engine.device))
    gradients = engine.token_gradients(torch.tensor(cotangents, device=engine.device))
    return embeddings.cpu().numpy(), gradients.flatten(3).cpu().numpy()


def _cases(recipe: Recipe, tower: str) -> Iterator[tuple[Arrays, Array]]:
    """Inputs and tokens: one shape three times with other prompts, which a CUDA graph must follow, then another."""
    shape, text = recipe.backbone.shape_of(tower), recipe.backbone.architecture.text
    random, usual_depth = np.random.default_rng(0), min(9, shape.layers)
    for case, (depth, spread) in enumerate([(usual_depth, 0.02), (usual_depth, 0.2), (shape.layers, 0.05), (1, 0.1)]):
        is_last = case == 3
        if text is not None and tower == "text":
            words = [[*random.integers(1, text.end_token, length), text.end_token] for length in range(1, 5 - is_last)]
            arrays, count, slots = pack_texts(text, words), 1, PROMPT_LENGTH
        else:
            count, slots = (min(2, recipe.config.image_chunk), 2 * PROMPT_LENGTH) if is_last else (1, PROMPT_LENGTH)
            drawn = [_drawn(recipe, STATES[(case + n) % 3], LIGHTS[(case + n) % 2], case) for n in range(count)]
            arrays = {"image": np.stack(drawn)}
        yield arrays, random.normal(0, spread, (count, depth, slots, shape.width)).astype(np.float32)


def _drawn(recipe: Recipe, state: str, light: str, seed: int) -> Array:
    return prepare(gate_picture(state, light, seed, raining=True), recipe.backbone.image_size)


def _cosines(found: Array, expected: Array) -> Array:
    """−1 where a value is not finite."""
    with np.errstate(invalid="ignore"):
        cosines = (normalize(found.astype(np.float64)) * normalize(expected.astype(np.float64))).sum(axis=-1)
    return np.nan_to_num(cosines, nan=-1.0)
