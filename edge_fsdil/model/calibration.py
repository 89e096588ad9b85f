"""Values taken from inside a tower as it looks at drawn pictures: neutral prompts, and weights fit for 8 bits."""

from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.model.backbone import Backbone, TextTowerShape
from edge_fsdil.model.inputs import PROMPT_LENGTH, Prompts, pack_texts, prompt_inputs
from edge_fsdil.model.loading import load_weights
from edge_fsdil.model.tower import Tower, Weights, make_tower, tensors
from edge_fsdil.pictures.crops import prepare
from edge_fsdil.pictures.drawn import LIGHTS, gate_picture

_NORMS_READERS = {"norm1": ("query", "key", "value"), "norm2": ("fc1",)}
_LEAST_ROWS = 8


def _drawn_inputs(backbone: Backbone, tokens: Array) -> Arrays:
    drawn = [gate_picture("half open", light, 100, raining=True) for light in LIGHTS]
    images = np.stack([prepare(picture, backbone.image_size) for picture in drawn])
    return {"image": images, **prompt_inputs(tokens, backbone.architecture.image.layers, len(images))}


def _seen_by_norms(tower: Tower, inputs: Arrays) -> dict[str, tuple[Tensor, Tensor]]:
    """What went into each normalisation, and what came out."""
    tower.seen = {}
    tower(tensors(inputs))
    seen, tower.seen = tower.seen, None
    return seen


@cache
def neutral_vision_tokens(backbone: Backbone) -> Array:
    """[layers, slots, width]: median patch tokens, which as prompts leave the tower's output nearly as it is."""
    tower = make_tower(backbone, load_weights(backbone), "image")
    seen = _seen_by_norms(tower, _drawn_inputs(backbone, Prompts.none(tower.shape).tokens))
    names = [f"{layer}.norm1" for layer in range(tower.shape.layers)]
    names[0] = "pre_norm" if "pre_norm" in seen else names[0]
    patches = np.stack([seen[name][0][:, 1 : backbone.image_tokens].flatten(0, 1).numpy() for name in names])
    rows = np.resize(np.arange(patches.shape[1]), (-(-patches.shape[1] // PROMPT_LENGTH), PROMPT_LENGTH))
    return np.median(patches[:, rows], axis=1)


def neutral_text_tokens(shape: TextTowerShape, tower: Tower, context: Array) -> Array:
    """[layers, slots, width]: what the context turns into by itself, so as prompts they change nothing."""
    inputs = pack_texts(shape, [[shape.end_token]]) | prompt_inputs(context[None], shape.layers, 1)
    seen = _seen_by_norms(tower, inputs)
    deeper = [seen[f"{layer}.norm1"][0][0, -PROMPT_LENGTH:].numpy() for layer in range(1, shape.layers)]
    return np.stack([0 * context, *deeper])  # the first layer's are added to the context


def in_8_bits(backbone: Backbone, weights: Weights, may_saturate: bool) -> Arrays:
    """An image tower's weights, with each block's matrices as whole numbers and a `scale` for each of their outputs.

    An x86 CPU without VNNI may saturate: it adds each two neighbouring products in 16 bits, which hold 255 × 128.
    """
    arrays = {name: tensor.numpy() for name, tensor in _evened_out(backbone, weights).items()}
    # Only the blocks': rounding the pixels' projection does more harm than all the rest.
    for name in [name for name, array in arrays.items() if name[0].isdigit() and array.ndim == 2]:
        matrix = arrays[name]  # [outputs, inputs]
        peaks = np.abs(matrix).max(axis=1)
        if may_saturate:
            pairs = np.add.reduceat(matrix, np.arange(0, matrix.shape[1], 2), axis=1)
            peaks = np.maximum(peaks, np.abs(pairs).max(axis=1))
        scale = arrays[name.replace(".weight", ".scale")] = np.maximum(peaks, 1e-12) / 127
        arrays[name] = np.round(matrix / scale[:, None]).astype(np.int8)
    return arrays


def _evened_out(backbone: Backbone, weights: Weights) -> Weights:
    """The same function, with each normalised channel's mean, and half its loudness, moved into what reads it.

    A ViT's few loud channels would leave the rest only a few of the 255 levels.
    """
    shape = backbone.architecture.image
    tokens = np.random.default_rng(0).normal(0, 0.02, (shape.layers, PROMPT_LENGTH, shape.width))
    seen = _seen_by_norms(Tower(shape, weights, "cpu", torch.float32), _drawn_inputs(backbone, tokens))
    evened = dict(weights)
    for layer, (norm, readers) in product(range(shape.layers), _NORMS_READERS.items()):
        name, rows = f"{layer}.{norm}", seen[f"{layer}.{norm}"][1].flatten(0, 1)
        mean = rows.mean(dim=0) * (len(rows) > _LEAST_ROWS)  # the last MLP sees one token a picture
        peaks = (rows - mean).abs().amax(dim=0)
        loudness = peaks.clamp(min=1e-3 * float(peaks.max())).sqrt()
        evened[f"{name}.weight"] = weights[f"{name}.weight"] / loudness
        evened[f"{name}.bias"] = (weights[f"{name}.bias"] - mean) / loudness
        for reader in (f"{layer}.{reader}" for reader in readers):
            evened[f"{reader}.weight"] = weights[f"{reader}.weight"] * loudness
            evened[f"{reader}.bias"] = weights[f"{reader}.bias"] + weights[f"{reader}.weight"] @ mean
    return evened
