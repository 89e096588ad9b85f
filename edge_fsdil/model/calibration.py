"""Values taken from inside a tower as it looks at drawn pictures: neutral prompts, and the loudness of its channels."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.model.backbone import Backbone, TextTowerShape
from edge_fsdil.model.inputs import PROMPT_LENGTH, Prompts, pack_texts, prompt_inputs
from edge_fsdil.model.loading import load_weights
from edge_fsdil.model.tower import Tower, make_tower
from edge_fsdil.pictures.crops import prepare
from edge_fsdil.pictures.drawn import LIGHTS, gate_picture


def drawn_inputs(backbone: Backbone, tokens: Array) -> Arrays:
    images = np.stack(
        [prepare(gate_picture("half open", light, 100, raining=True), backbone.image_size) for light in LIGHTS]
    )
    return {"image": images, **prompt_inputs(tokens, backbone.architecture.image.layers, len(images))}


def normalisations(tower: Tower, inputs: Arrays) -> dict[str, tuple[Tensor, Tensor]]:
    """What went into each normalisation, and what came out."""
    tower.seen = {}
    tower({name: torch.from_numpy(array) for name, array in inputs.items()})
    seen, tower.seen = tower.seen, None
    return seen


@cache
def neutral_vision_tokens(backbone: Backbone) -> Array:
    """[layers, slots, width]: median patch tokens, which as prompts leave the tower's output nearly as it is."""
    tower = make_tower(backbone, load_weights(backbone), "image")
    seen = normalisations(tower, drawn_inputs(backbone, Prompts.none(tower.shape).tokens))
    names = [f"{layer}.norm1" for layer in range(tower.shape.layers)]
    names[0] = "pre_norm" if "pre_norm" in seen else names[0]
    patches = np.stack([seen[name][0][:, 1 : backbone.image_tokens].flatten(0, 1).numpy() for name in names])
    rows = np.resize(np.arange(patches.shape[1]), (-(-patches.shape[1] // PROMPT_LENGTH), PROMPT_LENGTH))
    return np.median(patches[:, rows], axis=1)


def neutral_text_tokens(shape: TextTowerShape, tower: Tower, context: Array) -> Array:
    """[layers, slots, width]: what the context turns into by itself, so as prompts they change nothing."""
    seen = normalisations(tower, pack_texts(shape, [[shape.end_token]]) | prompt_inputs(context[None], shape.layers, 1))
    deeper = [seen[f"{layer}.norm1"][0][0, -PROMPT_LENGTH:].numpy() for layer in range(1, shape.layers)]
    return np.stack([0 * context, *deeper])  # the first layer's are added to the context
