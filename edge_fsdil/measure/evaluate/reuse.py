"""Work that runs have in common, or that an interrupted command finished, is done once. Its time is charged to each."""

import hashlib
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from edge_fsdil.core.arrays import Array, checksum
from edge_fsdil.core.files import make_private_folder, write_atomically
from edge_fsdil.engines.encoder import Encoder
from edge_fsdil.prompts.methods import Task
from edge_fsdil.prompts.pgo_ben import PgoBen, has_teacher
from edge_fsdil.versions.file import DamagedError, encode_version, read_note, read_version
from edge_fsdil.versions.version import Version
from edge_fsdil.workbench.workbench import Progress, Workbench

_MOST_BYTES = 1 << 30
_HEAD_ONLY = ("shrinkage", "blend", "correct_drift")
_TEACHER_ONLY = ("projection", "conflict_angle", "average", "beta", "ema_decay", "penalty")


@cache
def source_digest() -> str:
    """Of this package's code. What other code worked out is never taken for this one's result."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def write_checkpoint(path: Path, version: Version, note: object) -> None:
    write_atomically(path, encode_version(version, note=msgspec.json.encode(note).decode()))


class ReusingBench(Workbench):
    def __init__(self, encoder: Encoder, progress: Progress, folder: Path) -> None:
        super().__init__(encoder, progress)
        make_private_folder(folder)
        backbone, settings = encoder.backbone, encoder.settings
        self._folder = folder
        self._context = [source_digest(), backbone.sha256, settings.engine, settings.precision, str(encoder.runtime)]
        self._outputs: dict[str, tuple[tuple[Array, Array], float]] = {}
        self._bytes, self._saved_seconds = 0, 0.0

    def clock(self) -> float:
        """In seconds. It runs on by the time that reused work took at first."""
        return time.perf_counter() + self._saved_seconds

    def checkpoint(self, name: str, depends_on: object, tensors: Iterable[tuple[str, Array]] = ()) -> Path:
        digest = checksum(msgspec.json.encode([self._context, depends_on]), tensors)
        return self._folder / f"{name}-{digest[:32]}.safetensors"

    def see(self, version: Version, images: Array) -> tuple[Array, Array]:
        inputs = vars(version.prompts) | {"images": images}
        key = checksum(b"", [(name, each) for name, each in inputs.items() if each is not None])
        if key in self._outputs:
            self._saved_seconds += self._outputs[key][1]
            return self._outputs[key][0]
        started = time.perf_counter()
        outputs = super().see(version, images)
        self._outputs[key] = outputs, time.perf_counter() - started
        self._bytes += sum(each.nbytes for each in outputs)
        while self._bytes > _MOST_BYTES:
            self._bytes -= sum(each.nbytes for each in self._outputs.pop(next(iter(self._outputs)))[0])
        return outputs

    def train(self, kind: type[PgoBen], task: Task) -> Version:
        """Without a teacher every kind does the same, provided that every class is present."""
        parent, lesson = task.parent, task.lesson
        is_plain = not has_teacher(task) and len(lesson.present) == len(parent.classes)
        ignored = _HEAD_ONLY + (_TEACHER_ONLY if is_plain else ())
        settings = {key: value for key, value in msgspec.structs.asdict(task.settings).items() if key not in ignored}
        tensors = [*sorted(parent.state.items()), ("labels", lesson.labels), ("shots", np.round(task.embeddings, 4))]
        path = self.checkpoint("training", [None if is_plain else kind.__name__, settings, parent.class_names], tensors)
        try:
            trained = read_version(path)
            self._saved_seconds += read_note(path, float)
        except DamagedError:  # also where there is none
            started, trained = time.perf_counter(), kind(task).train()
            write_checkpoint(path, replace(trained, lessons=()), time.perf_counter() - started)
        return trained
