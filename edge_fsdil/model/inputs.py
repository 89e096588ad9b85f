"""An engine's inputs, from deployed prompts and from class texts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from edge_fsdil.core.arrays import Array, Arrays, softmax
from edge_fsdil.model.backbone import TextTowerShape, TowerShape
from edge_fsdil.model.readout import Outputs, Read

PROMPT_LENGTH = 4  # also the length of "a photo of a"

Embed = Callable[[Arrays], Array]


def prompt_inputs(tokens: Array, layers: int, batch: int) -> Arrays:
    """Engine inputs for tokens [batch?, depth, slots, width] that fill the first `depth` layers.

    A gate of 1 overwrites a slot before a layer; 0 lets it carry on. A slot is hidden until it is first written.
    """
    depth, slots, width = tokens.shape[-3:]
    prompts = np.zeros((batch, layers, slots, width), np.float32)
    gates = np.zeros((batch, layers, slots), np.float32)
    prompts[:, :depth] = tokens
    gates[:, :depth] = 1
    return {"prompts": prompts, "gates": gates}


def embedding_of(outputs: Outputs) -> Array:
    """Of a pass that went through every layer."""
    assert outputs.embedding is not None
    return outputs.embedding


@dataclass(frozen=True, eq=False)
class Prompts:
    """The same tokens for every image or, with keys, a pool that each image mixes for itself."""

    tokens: Array  # [depth, slots, width]; with keys, [pool, depth, slots, width]
    keys: Array | None = None  # [pool, embedding], unit length divided by the temperature

    @classmethod
    def none(cls, tower: TowerShape) -> "Prompts":
        return cls(np.zeros((0, PROMPT_LENGTH, tower.width), np.float32))

    def read(self, engine: Read, layers: int, images: Array) -> tuple[Outputs, Array | None]:
        """The tower's outputs for images [batch, size, size, 3] and, for a pool, each mixture's entropy."""
        inputs, entropies = self._inputs(lambda unprompted: embedding_of(engine(unprompted, None)), layers, images)
        return engine(inputs, None), entropies

    def embed(self, engine: Embed, layers: int, images: Array) -> tuple[Array, Array | None]:
        """As `read`, where only the unit embeddings are wanted."""
        inputs, entropies = self._inputs(engine, layers, images)
        return engine(inputs), entropies

    def _inputs(self, engine: Embed, layers: int, images: Array) -> tuple[Arrays, Array | None]:
        def with_tokens(tokens: Array) -> Arrays:
            return {"image": images, **prompt_inputs(tokens, layers, len(images))}

        if self.keys is None:
            return with_tokens(self.tokens), None
        scores = engine(with_tokens(self.tokens[0, :0])) @ self.keys.T  # the query comes from the unprompted tower
        mixture = softmax(scores)
        return with_tokens(self.tokens_for(scores)), -(mixture * np.log(np.maximum(mixture, 1e-30))).sum(axis=1)

    def tokens_for(self, scores: Array) -> Array:
        """[images, depth, slots, width] from each image's scores for the keys."""
        return np.tensordot(softmax(scores), self.tokens, axes=1)


HIDDEN = -1e4  # added to an attention score; larger constants overflow in FP16

Tokens = Sequence[int]


def pack_texts(tower: TextTowerShape, texts: Sequence[Tokens]) -> Arrays:
    """Lay out [start, text 1, text 2, …, slots] as one sequence, with no padding.

    The tower is causal, so the start token and the slots come out the same for every class and are computed once.
    Each text sees them and its own earlier tokens, exactly as it would alone.
    """
    lengths = np.array([len(text) for text in texts])
    tokens = np.concatenate([tower.prefix_tokens[:1], *texts])
    own_positions = [1 + PROMPT_LENGTH + np.arange(length) for length in lengths]
    positions = np.concatenate([[0], *own_positions, 1 + np.arange(PROMPT_LENGTH)])
    owner = np.concatenate([[-1], np.repeat(np.arange(len(texts)), lengths), [-1] * PROMPT_LENGTH])
    sees = (positions[None] <= positions[:, None]) & ((owner[None] == owner[:, None]) | (owner[None] == -1))
    return {
        "tokens": tokens.astype(np.int32),
        "positions": positions[: len(tokens)].astype(np.int32),
        "attention": np.where(sees, 0, HIDDEN).astype(np.float32),
        "readout": np.eye(len(positions), dtype=np.float32)[lengths.cumsum()],  # each text's end token
    }


def text_chunks(texts: Sequence[Tokens], most_tokens: int) -> Iterator[slice]:
    """Runs of texts that pack into at most `most_tokens` tokens."""
    start, used = 0, 1
    for index, text in enumerate(texts):
        if used + len(text) > most_tokens and index > start:
            yield slice(start, index)
            start, used = index, 1
        used += len(text)
    yield slice(start, len(texts))
