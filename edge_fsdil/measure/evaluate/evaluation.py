"""Running a protocol, for one method with one number of shots and one seed at a time.

Work that runs have in common, or that an interrupted command finished, is done once. Its time is charged to each.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from edge_fsdil.answering import Demands, prediction_of
from edge_fsdil.cameras.scene import Scene
from edge_fsdil.core.arrays import Array, checksum, chunks
from edge_fsdil.core.files import make_private_folder, write_atomically
from edge_fsdil.engines.encoder import Encoder, shared_encoder
from edge_fsdil.engines.interface import Choice
from edge_fsdil.engines.selection import select
from edge_fsdil.engines.table import EngineSettings
from edge_fsdil.learning.edits import with_classes
from edge_fsdil.learning.first_version import first_version
from edge_fsdil.learning.next_version import Learning
from edge_fsdil.learning.regions import with_found_region
from edge_fsdil.measure.evaluate.comparison import Comparison, FrozenTowers
from edge_fsdil.measure.evaluate.methods import COMPARISONS, TRAINERS, Ewc, FinetuneTasks, with_fisher
from edge_fsdil.measure.evaluate.protocol import Mark, Matrix, Pictures, Protocol, Tests, outcomes, owners_part
from edge_fsdil.prompts.methods import Settings, Task, Trainer
from edge_fsdil.prompts.pgo_ben import PgoBen, has_teacher
from edge_fsdil.versions.file import DamagedError, encode_version, read_note, read_version
from edge_fsdil.versions.version import DEFAULT_METHOD, SUMS_ONLY, Version
from edge_fsdil.workbench.framing import Framing
from edge_fsdil.workbench.shots import Shots
from edge_fsdil.workbench.workbench import Progress, Workbench

_TESTED_AT_ONCE = 32
_NO_NUMBERS = "Some answers were not numbers, and count as wrong."

_MOST_BYTES = 1 << 30
_HEAD_ONLY = ("shrinkage", "blend", "correct_drift")
_TEACHER_ONLY = ("projection", "conflict_angle", "average", "beta", "ema_decay", "penalty")

log = logging.getLogger(__name__)


class Run(msgspec.Struct):
    """One method with one number of shots and one seed, as far as it has come."""

    seed: int
    matrix: Matrix = []
    outcomes: dict[str, float] = {}  # right, unknown and wrong, after the last stage
    seconds: float = 0.0
    lessons: list[dict[str, Any]] = []  # for each stage, its pictures and the method's own settings as they were used
    learned_on: str | None = None
    tested_on: str | None = None
    objections: list[str] = []  # the guard's; a protocol goes on regardless


class Evaluation:
    """What is finished is saved in `folder`, so the same command on the same code goes on where it was interrupted."""

    def __init__(self, protocol: Protocol, engine: EngineSettings, folder: Path, progress: Progress) -> None:
        self.protocol, self.fingerprint = protocol, protocol.fingerprint()
        self.first = first_version(protocol.new_classes(0), protocol.backbone, protocol.image_size)
        self.bench = _ReusingBench(shared_encoder(self.first.backbone, engine), progress, folder)
        runtime = self.bench.encoder.runtime
        self.choice = Choice(runtime.engine, runtime.precision, runtime.device)

    def run(self, name: str, kind: type[Comparison] | None, shots: int | None, settings: Settings) -> Run:
        """A user's own `kind` always runs anew: nothing shows whether the code behind it has changed."""
        if kind and kind is not COMPARISONS.get(name):
            return self._run_comparison(name, kind, shots, settings)
        depends_on, stages = [self.fingerprint, self.protocol.base_shots, settings], len(self.protocol.stages)
        path = self.bench.checkpoint(f"{name}-{shots or 'all'}-{settings.seed}", depends_on)
        try:
            version, run = read_version(path), read_note(path, Run)
            log.info("%s, seed %d: %d of %d stages are taken from %s.", name, run.seed, len(run.matrix), stages, path)
        except DamagedError:  # also where there is none
            version, run = self.first, Run(settings.seed, tested_on=str(self.choice))
        if len(run.matrix) == stages:
            return run
        if kind:  # what it keeps cannot be saved, so only a whole run is
            run = self._run_comparison(name, kind, shots, settings)
            _write_checkpoint(path, version, run)
            return run
        aligns = name in (DEFAULT_METHOD, SUMS_ONLY) and not self.protocol.adds_classes
        framing = Framing(scene=Scene() if aligns else None)  # the papers' methods read pictures as they are
        for index in range(stages):
            started, drawn = self.bench.clock(), self.protocol.drawn(index, shots, settings.seed)
            if aligns:  # also of the stages that were saved, without the scene
                Shots(version, drawn, framing).show_scene()
            if index == len(run.matrix):
                version = self._learn_stage(name, run, version, drawn, framing, settings)
                run.seconds += self.bench.clock() - started
                self._test(name, run, partial(self._marks_of_version, version, framing))
                _write_checkpoint(path, version, run)
        return run

    def _learn_stage(
        self, name: str, run: Run, version: Version, drawn: Pictures, framing: Framing, settings: Settings
    ) -> Version:
        """The run's next stage, of which it gets the record."""
        protocol, index = self.protocol, len(run.matrix)
        added = protocol.new_classes(index) if index else []
        if added and name == "zero-shot":
            version = first_version([*version.class_names, *added], protocol.backbone, protocol.image_size)
        elif added:
            version = with_classes(version, added)
        if name == "zero-shot" or (name == "base-only" and index):
            run.lessons.append({"pictures": 0})
            return version
        lesson = Shots(version, drawn, framing)
        if framing.scene and settings.find_region and not index:
            version, lesson = with_found_region(version, lesson, self.bench)
        trainer = FinetuneTasks if name == "finetune" and protocol.adds_classes else TRAINERS[name]
        train = partial(self._train, trainer) if trainer else None
        domain = "all" if protocol.adds_classes else protocol.stages[index].name
        version = Learning(version, domain, lesson, settings, self.bench).by(name, train).draft
        run.lessons.append({"pictures": len(lesson)} | (trainer.own_settings(settings, len(lesson)) if trainer else {}))
        run.objections += version.origin.objections
        if trainer and self.bench.choice:
            run.learned_on = run.learned_on or str(self.bench.choice)
        return version

    def _train(self, trainer: type[Trainer], task: Task) -> Version:
        if not (issubclass(trainer, PgoBen) and trainer.reads_images):
            return trainer(task).train()
        trained = self.bench.train(trainer, task)
        return with_fisher(task, trained) if trainer is Ewc else trained

    def _run_comparison(self, name: str, kind: type[Comparison], shots: int | None, settings: Settings) -> Run:
        protocol, whole = self.protocol, self._with_every_class
        if kind.description:
            log.info("%s is %s.", name, kind.description)
        ran_on = kind.description or str(self._towers.choice)
        run = Run(settings.seed, learned_on=ran_on, tested_on=ran_on)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(settings.seed)
            method = kind(lambda: self._towers, settings, whole.class_names, len(protocol.stages), self.bench.progress)
            method.start()
            for index in range(method.stages):
                method.stage, method.arrived = index, sum(len(protocol.new_classes(at)) for at in range(index + 1))
                started, lesson = time.perf_counter(), Shots(whole, protocol.drawn(index, shots, settings.seed))
                method.learn(lesson)
                run.seconds += time.perf_counter() - started
                run.lessons.append({"pictures": len(lesson)} | method.used)
                self._test(name, run, partial(self._marks_of_method, method, run))
        return run

    @cached_property
    def _with_every_class(self) -> Version:
        later = [name for index in range(1, len(self.protocol.stages)) for name in self.protocol.new_classes(index)]
        return with_classes(self.first, later)

    @cached_property
    def _towers(self) -> FrozenTowers:
        """On the device and in the precision in which PyTorch passes its check for learning."""
        checked = select(self.first.backbone, "learning", replace(self.bench.encoder.settings, engine="torch"))
        return FrozenTowers(self._with_every_class, checked.recipe)

    def _test(self, name: str, run: Run, marks_of: Callable[[Tests], list[Mark]]) -> None:
        stages, marks = self.protocol.stages[: len(run.matrix) + 1], list[list[Mark]]()
        for tests in (stage.tests for stage in stages):
            marks.append([])
            for part in chunks(len(tests), _TESTED_AT_ONCE):
                marks[-1] += marks_of(tests[part])
                self.bench.progress("Testing", part.stop, len(tests))
        run.matrix.append([round(100 * sum(mark.is_right for mark in own) / max(len(own), 1), 2) for own in marks])
        run.outcomes = outcomes(list(map(owners_part, marks)))
        row = " ".join(f"{value:.1f}" for value in run.matrix[-1])
        log.info("%s, seed %d, after %s: %s", name, run.seed, stages[-1].name, row)

    def _marks_of_version(self, version: Version, framing: Framing, tests: Tests) -> list[Mark]:
        crops = list(framing.crops((picture for picture, _ in tests), version.cut))
        judged = version.head.judge(*self.bench.see(version, np.stack([each.pixels for each in crops])))
        found = (prediction_of(version, judged, at, crop.doubt, Demands()) for at, crop in enumerate(crops))
        return [Mark.of(prediction, name) for prediction, (_, name) in zip(found, tests, strict=True)]

    @torch.no_grad()
    def _marks_of_method(self, method: Comparison, run: Run, tests: Tests) -> list[Mark]:
        pictures, names = zip(*tests, strict=True)
        found = method.predict(pictures)
        if -1 in found and _NO_NUMBERS not in run.objections:
            run.objections.append(_NO_NUMBERS)
        are_right = np.equal(found, list(map(self._with_every_class.class_index, names))).tolist()
        return list(map(Mark, are_right, method.are_sure(pictures)))


@cache
def source_digest() -> str:
    """Of this package's code. What other code worked out is never taken for this one's result."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def _write_checkpoint(path: Path, version: Version, note: object) -> None:
    write_atomically(path, encode_version(version, note=msgspec.json.encode(note).decode()))


class _ReusingBench(Workbench):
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
            _write_checkpoint(path, replace(trained, lessons=()), time.perf_counter() - started)
        return trained
