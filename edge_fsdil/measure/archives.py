"""The binary files in which the classic small datasets are published."""

import gzip
import pickle
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.engines.libraries import load_library
from edge_fsdil.measure.protocol import Pictures


class _ArraysOnly(pickle.Unpickler):
    """CIFAR comes as pickles, which could run any code if they were loaded freely."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in ("numpy", "_codecs") and name in ("_reconstruct", "ndarray", "dtype", "encode"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def unpickled(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return dict(_ArraysOnly(file, encoding="latin1").load())


def cifar_pictures(paths: Iterable[Path], label_key: str, names: Sequence[str]) -> Pictures:
    batches = [unpickled(path) for path in paths]
    images = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return _by_class(images, np.concatenate([batch[label_key] for batch in batches]), names)


def idx_pictures(folder: Path, split: str, names: Sequence[str]) -> Pictures:
    """MNIST's format, compressed or not."""

    def read(stem: str, header: int) -> Array:
        path = folder / stem
        return np.frombuffer(
            path.read_bytes() if path.exists() else gzip.decompress((folder / f"{stem}.gz").read_bytes()),
            np.uint8,
            offset=header,
        )

    images = read(f"{split}-images-idx3-ubyte", 16).reshape(-1, 28, 28)
    return _by_class(images, read(f"{split}-labels-idx1-ubyte", 8), names)


def svhn_pictures(path: Path, names: Sequence[str]) -> Pictures:
    stored = load_library("scipy.io").loadmat(path)
    return _by_class(stored["X"].transpose(3, 0, 1, 2), stored["y"].ravel() % 10, names)  # it calls zero 10


def _by_class(images: Array, labels: Array, names: Sequence[str]) -> Pictures:
    return {name: list(images[labels == label]) for label, name in enumerate(names)}
