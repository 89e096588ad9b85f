"""The two learning calls over any number of images or classes, in chunks, so that memory never changes a result."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from edge_fsdil.core.arrays import Array, Arrays, chunks
from edge_fsdil.core.prompts import prompt_inputs
from edge_fsdil.core.texts import Tokens, pack_texts, text_chunks
from edge_fsdil.engines.interface import Engine, scaled_gradients
from edge_fsdil.engines.selection import Towers


class ImageSide:
    def __init__(self, towers: Towers) -> None:
        self._engine, self._chunk = towers.image, towers.recipe.config.image_chunk
        self._layers = towers.recipe.backbone.architecture.image.layers

    def embed(self, images: Array, tokens: Array) -> Tensor:
        """With the same tokens [depth, slots, width] for all."""
        return torch.cat([self._embed(images[part], tokens) for part in chunks(len(images), self._chunk)])

    def backward(self, images: Array, tokens: Tensor, cotangents: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Gradients [losses, images, depth, slots, width] for tokens [images, depth, slots, width].

        `cotangents` turns a chunk's embeddings into each loss's gradient for them.
        """
        gradients = []
        for part in chunks(len(images), self._chunk):
            embeddings = self._embed(images[part], tokens[part].detach().numpy()).requires_grad_()
            gradients.append(
                scaled_gradients(self._engine, cotangents(embeddings, part).numpy())[:, :, : tokens.shape[1]]
            )
        return torch.from_numpy(np.concatenate(gradients, axis=1))

    def _embed(self, images: Array, tokens: Array) -> Tensor:
        return torch.from_numpy(
            self._engine.embed({"image": images, **prompt_inputs(tokens, self._layers, len(images))})
        )


class TextSide:
    def __init__(self, towers: Towers, texts: Sequence[Tokens]) -> None:
        shape = towers.recipe.backbone.architecture.text
        assert towers.text is not None and shape is not None
        self._engine: Engine = towers.text
        self._layers = shape.layers
        parts = text_chunks(texts, towers.recipe.config.text_chunk_tokens)
        self._chunks = [(part, pack_texts(shape, texts[part])) for part in parts]
        self._prompts: Arrays = {}

    def embed(self, tokens: Tensor) -> Tensor:
        """The class matrix for tokens [depth, slots, width]."""
        self._prompts, self._depth = prompt_inputs(tokens.detach().numpy(), self._layers, 1), len(tokens)
        return torch.from_numpy(
            np.concatenate([self._engine.embed(packed | self._prompts) for _, packed in self._chunks])
        )

    def backward(self, cotangents: Tensor) -> Tensor:
        """[losses, classes, embedding] → [losses, depth, slots, width], for the latest `embed`."""
        total = np.zeros((), np.float32)
        for position, (part, packed) in enumerate(reversed(self._chunks)):
            if position > 0:  # the engine holds only the last chunk's activations
                self._engine.embed(packed | self._prompts)
            total = total + scaled_gradients(self._engine, cotangents[:, part].numpy())[:, 0, : self._depth]
        return torch.from_numpy(total)
