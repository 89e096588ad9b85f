"""Version 0."""

from collections.abc import Iterable

import numpy as np

from edge_fsdil.core.names import clean_class_names
from edge_fsdil.head.tuning import FOR_ONE_CLASS, Tuning
from edge_fsdil.head.vote import Linear
from edge_fsdil.learning.edits import class_entries
from edge_fsdil.model.calibration import neutral_text_tokens
from edge_fsdil.model.inputs import Prompts, pack_texts, prompt_inputs, text_chunks
from edge_fsdil.model.loading import load_weights, obtain_backbone
from edge_fsdil.model.readout import standard_blocks
from edge_fsdil.model.tower import make_tower, tensors
from edge_fsdil.versions.version import Origin, Version

_CHUNK_TOKENS = 512


def first_version(names: Iterable[str], backbone_name: str, image_size: int | None = None) -> Version:
    """With a text tower it classifies by name; without one it knows nothing yet."""
    cleaned = clean_class_names(names)
    backbone = obtain_backbone(backbone_name, image_size)
    classes, text = class_entries(backbone, cleaned, 0), backbone.architecture.text
    state, head = {}, Linear.empty(backbone.architecture.embedding_width)
    if text is not None:
        weights, tokens = load_weights(backbone), [entry.tokens for entry in classes]
        state["context"] = weights["text.vocabulary"][list(text.prefix_tokens[1:])].numpy()
        tower, prompts = make_tower(backbone, weights, "text"), prompt_inputs(state["context"][None], text.layers, 1)
        state["neutral.text"] = neutral_text_tokens(text, tower, state["context"])
        parts = text_chunks(tokens, _CHUNK_TOKENS)
        rows = [tower(tensors(pack_texts(text, tokens[part]) | prompts)).numpy() for part in parts]
        head = Linear.of(backbone.architecture.logit_scale * np.concatenate(rows), np.arange(len(classes)))
    return Version(
        number=0,
        parent=None,
        origin=Origin("init"),
        backbone=backbone,
        region=None,
        classes=classes,
        next_class_id=len(classes),
        method=None,
        state=state,
        prompts=Prompts.none(backbone.architecture.image),
        own_head=head,
        blocks=standard_blocks(backbone.architecture),
        tuning=Tuning() if len(classes) > 1 else FOR_ONE_CLASS,
    )
