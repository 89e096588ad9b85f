"""Class texts as a text engine's inputs."""

from collections.abc import Iterator, Sequence

import numpy as np

from edge_fsdil.core.arrays import Arrays
from edge_fsdil.core.backbone import TextTowerShape
from edge_fsdil.core.prompts import PROMPT_LENGTH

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
