"""An engine's inputs, from deployed prompts and from class texts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from edge_fsdil.core.arrays import Array, Arrays, softmax
from edge_fsdil.model.backbone import TextTowerShape, TowerShape

PROMPT_LENGTH = 4  # also the length of "a photo of a"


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


@dataclass(frozen=True, eq=False)
class Prompts:
    """The same tokens for every image or, with keys, a pool that each image mixes for itself."""

    tokens: Array  # [depth, slots, width]; with keys, [pool, depth, slots, width]
    keys: Array | None = None  # [pool, embedding], unit length divided by the temperature

    @classmethod
    def none(cls, tower: TowerShape) -> "Prompts":
        return cls(np.zeros((0, PROMPT_LENGTH, tower.width), np.float32))

    def mixed(self, embeddings: Array) -> tuple[Array, Array]:
        """Of a pool, from the unprompted tower's embeddings: each image's tokens, and the entropy of their mixture."""
        assert self.keys is not None
        mixture = softmax(embeddings @ self.keys.T)
        return np.tensordot(mixture, self.tokens, axes=1), -(mixture * np.log(np.maximum(mixture, 1e-30))).sum(axis=1)


See = Callable[[Prompts, Array], tuple[Array, Array]]  # from images [batch, size, size, 3] to features and patches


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
