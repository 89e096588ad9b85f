"""Work that runs of a protocol have in common is done once. Its time is still charged to each of them."""

import json
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from edge_fsdil.core.arrays import Array, Arrays, checksum
from edge_fsdil.core.prompts import Embed
from edge_fsdil.core.version import Origin
from edge_fsdil.learning.method import Task, Trained
from edge_fsdil.learning.pgo_ben import PgoBen, has_teacher
from edge_fsdil.learning.settings import Settings
from edge_fsdil.store.files import write_atomically
from edge_fsdil.store.version_file import DamagedError, encode_version, read_version

_MOST_BATCHES = 100_000
_HEAD_ONLY = ("shrinkage", "blend", "correct_drift")
_TEACHER_ONLY = ("projection", "average", "beta", "ema_decay", "penalty")


class Reuse:
    def __init__(self, engine: Embed, folder: Path, context: str) -> None:
        """`context` names whatever else a training depends on."""
        self._engine, self._folder, self._context = engine, folder, context
        self._embeddings: dict[str, tuple[Array, float]] = {}
        self.saved_seconds = 0.0

    def embed(self, inputs: Arrays) -> Array:
        key = checksum(b"", inputs.items())
        if key in self._embeddings:
            self.saved_seconds += self._embeddings[key][1]
            return self._embeddings[key][0]
        started = time.perf_counter()
        embeddings = self._engine(inputs)
        if len(self._embeddings) < _MOST_BATCHES:
            self._embeddings[key] = embeddings, time.perf_counter() - started
        return embeddings

    def training(self, kind: type[PgoBen]) -> Callable[[Task], Trained]:
        def train(task: Task) -> Trained:
            path = self._folder / f"training-{self._key(kind, task)}.safetensors"
            try:
                stored = read_version(path)
            except DamagedError:
                started = time.perf_counter()
                trained = kind(task).train()
                origin = Origin("evaluate", settings={"seconds": time.perf_counter() - started})
                kept = replace(task.parent, origin=origin, statistics=(), **vars(trained))
                write_atomically(path, encode_version(kept))
                return trained
            self.saved_seconds += stored.origin.settings["seconds"]
            return Trained(stored.state, stored.prompts, stored.head)

        return train

    def _key(self, kind: type[PgoBen], task: Task) -> str:
        """Without a teacher every kind does the same, provided that every class is present."""
        lesson = task.lesson
        is_plain = not has_teacher(task) and len(lesson.present) == len(task.parent.classes)
        ignored = _HEAD_ONLY + (_TEACHER_ONLY if is_plain else ())
        settings = task.settings.changed({name: getattr(Settings(), name) for name in ignored})
        described = [
            self._context,
            None if is_plain else kind.__name__,
            msgspec.structs.asdict(settings),
            task.parent.class_names,
        ]
        tensors = [
            *sorted(task.parent.state.items()),
            ("labels", lesson.labels),
            ("shots", np.round(task.embeddings, 4)),
        ]
        return checksum(json.dumps(described).encode(), tensors)[:32]
