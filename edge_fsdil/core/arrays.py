"""Array types and the few operations that every layer needs."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
Spans = Sequence[slice]  # where each block lies in a picture's features; the last is the embedding

# What a frame goes through after the tower is written once, for any `xp` that has NumPy's asarray, concatenate, sum,
# amax, amin, minimum, clip, where, exp, log, sqrt and sort: NumPy itself, PyTorch's, or a graph that is being written.
Operations = Any
Tensor = Any  # of those operations


def normalize(vectors: Array) -> Array:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def squared_distances(rows: Array, others: Array) -> Array:
    """[rows, others]"""
    distances: Array = (rows**2).sum(axis=1, keepdims=True) - 2 * rows @ others.T + (others**2).sum(axis=1)
    return distances.clip(0)


@cache
def folding(width: int, channels: int) -> Array:
    """[width, channels]: it adds number n to channel n modulo `channels`."""
    return np.eye(channels, dtype=np.float32)[np.arange(width) % channels]


def evenly(count: int, most: int) -> Array:
    """All indices below `count`, or `most` of them at even steps."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def chunks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def checksum(description: bytes, tensors: Iterable[tuple[str, Array]]) -> str:
    """SHA-256 of a description and of tensors given in name order, whatever file holds them."""
    digest = hashlib.sha256(description)
    for name, tensor in tensors:
        digest.update(f"\n{name} {tensor.dtype.str} {list(tensor.shape)}\n".encode())
        digest.update(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
