"""Work that runs of a protocol have in common is done once. Its time is still charged to each of them."""

import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from edge_fsdil.core.arrays import Array, checksum
from edge_fsdil.core.files import write_atomically
from edge_fsdil.model.inputs import Prompts, See
from edge_fsdil.prompts.methods import Task, Trained
from edge_fsdil.prompts.pgo_ben import PgoBen, has_teacher
from edge_fsdil.versions.file import DamagedError, encode_version, read_note, read_version
from edge_fsdil.versions.version import Version
from edge_fsdil.workbench.settings import Settings

_MOST_BYTES = 1 << 30
_HEAD_ONLY = ("shrinkage", "blend", "correct_drift")
_TEACHER_ONLY = ("projection", "conflict_angle", "average", "beta", "ema_decay", "penalty")


Note = TypeVar("Note")


@cache
def source_digest() -> str:
    """Of this package's code. What other code worked out is never taken for this one's result."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def write_checkpoint(path: Path, version: Version, note: object) -> None:
    write_atomically(path, encode_version(version, note=msgspec.json.encode(note).decode()))


def read_checkpoint(path: Path, kind: type[Note]) -> tuple[Version, Note]:
    """Raises DamagedError where there is none."""
    return read_version(path), read_note(path, kind)


class Reuse:
    def __init__(self, engine: See, folder: Path, context: str) -> None:
        """`context` names whatever else a training depends on."""
        self._engine, self._folder, self._context = engine, folder, context
        self._outputs: dict[str, tuple[tuple[Array, Array], float]] = {}
        self._bytes = 0
        self.saved_seconds = 0.0

    def see(self, prompts: Prompts, images: Array) -> tuple[Array, Array]:
        key = checksum(b"", [(name, each) for name, each in (vars(prompts) | {"": images}).items() if each is not None])
        if key in self._outputs:
            self.saved_seconds += self._outputs[key][1]
            return self._outputs[key][0]
        started = time.perf_counter()
        outputs = self._engine(prompts, images)
        self._outputs[key] = outputs, time.perf_counter() - started
        self._bytes += sum(each.nbytes for each in outputs)
        while self._bytes > _MOST_BYTES:
            self._bytes -= sum(each.nbytes for each in self._outputs.pop(next(iter(self._outputs)))[0])
        return outputs

    def training(self, kind: type[PgoBen]) -> Callable[[Task], Trained]:
        def train(task: Task) -> Trained:
            path = self._folder / f"training-{self._key(kind, task)}.safetensors"
            try:
                stored, seconds = read_checkpoint(path, float)
            except DamagedError:
                started = time.perf_counter()
                trained = kind(task).train()
                kept = replace(
                    task.parent, lessons=(), state=trained.state, prompts=trained.prompts, own_head=trained.head
                )
                write_checkpoint(path, kept, time.perf_counter() - started)
                return trained
            self.saved_seconds += seconds
            return Trained(stored.state, stored.prompts, stored.own_head)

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
