"""Running a protocol, for one method with one number of shots and one seed at a time."""

import hashlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from edge_fsdil.cameras.scene import Scene
from edge_fsdil.core.arrays import chunks
from edge_fsdil.core.files import make_private_folder
from edge_fsdil.engines.encoder import shared_encoder
from edge_fsdil.engines.interface import Choice
from edge_fsdil.engines.selection import select
from edge_fsdil.learning.edits import with_classes
from edge_fsdil.learning.first_version import first_version
from edge_fsdil.learning.next_version import learn
from edge_fsdil.learning.regions import with_found_region
from edge_fsdil.measure.comparisons.comparison import Comparison, Experiment
from edge_fsdil.measure.comparisons.ewc import Ewc, with_fisher
from edge_fsdil.measure.comparisons.finetune import Finetune, FinetuneTasks
from edge_fsdil.measure.comparisons.lwf import Lwf
from edge_fsdil.measure.comparisons.table import COMPARISONS
from edge_fsdil.measure.comparisons.towers import FrozenTowers
from edge_fsdil.measure.protocol import Mark, Matrix, Pictures, Protocol, Stage, outcomes, owners_part
from edge_fsdil.measure.reuse import Reuse, read_checkpoint, source_digest, write_checkpoint
from edge_fsdil.prompts.methods import METHODS, Method, Task, Trained
from edge_fsdil.prompts.names import PgoNames
from edge_fsdil.prompts.pgo_ben import PgoBen
from edge_fsdil.prompts.vprompt import VPrompt
from edge_fsdil.site.config import Config
from edge_fsdil.versions.file import DamagedError
from edge_fsdil.versions.version import DEFAULT_METHOD, SUMS_ONLY, Version
from edge_fsdil.workbench.framing import Framing
from edge_fsdil.workbench.settings import Settings
from edge_fsdil.workbench.shots import Shots, choose_shots
from edge_fsdil.workbench.workbench import Progress, Workbench, no_progress

_TESTED_AT_ONCE = 32
_NO_NUMBERS = "Some answers were not numbers, and count as wrong."
_TRAINERS: dict[str, type[PgoBen]] = {
    "pgo-lda": PgoNames,
    "pgo-ben": PgoBen,
    "base-only": PgoBen,
    "finetune": Finetune,
    "lwf": Lwf,
    "ewc": Ewc,
}

Tests = list[tuple[Any, str]]  # pictures and their labels

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    methods: list[str]
    shots: list[int | None]  # None: every training picture
    base_shots: int | None
    seeds: list[int]
    backbone: str
    image_size: int | None
    settings: Settings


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

    def __init__(
        self, protocol: Protocol, plan: Plan, config: Config, folder: Path, progress: Progress = no_progress
    ) -> None:
        self.protocol, self.plan, self._config, self._folder = protocol, plan, config, folder
        self.first = first_version(protocol.classes_of(protocol.stages[0]), plan.backbone, plan.image_size)
        backbone = self.first.backbone
        make_private_folder(folder)
        deployed, self.data = shared_encoder(backbone, config), protocol.fingerprint()
        self.choice = Choice(deployed.runtime.engine, deployed.runtime.precision, deployed.runtime.device)
        described = source_digest(), backbone.sha256, backbone.image_size, config.engine, config.precision, self.choice
        self._context = " ".join(map(str, described))
        self.reuse = Reuse(deployed.see, folder, self._context)
        self.bench = Workbench(
            backbone, deployed.device_config, self.reuse.see, config.engine, config.precision, progress
        )

    def run(self, name: str, kind: type[Comparison] | None, shots: int | None, settings: Settings) -> Run:
        """A user's own `kind` always runs anew: nothing shows whether the code behind it has changed."""
        if kind and kind is not COMPARISONS.get(name):
            return self._run_comparison(name, kind, shots, settings)
        key = msgspec.json.encode([self._context, self.data, shots, self.plan.base_shots, settings])
        stem = f"{name}-{shots or 'all'}-{settings.seed}-{hashlib.sha256(key).hexdigest()[:16]}"
        path, stages = self._folder / f"{stem}.safetensors", self.protocol.stages
        try:
            version, run = read_checkpoint(path, Run)
            log.info(
                "%s, seed %d: %d of %d stages are taken from %s.", name, run.seed, len(run.matrix), len(stages), path
            )
        except DamagedError:
            version, run = self.first, Run(settings.seed, tested_on=str(self.choice))
        if kind and not run.matrix:  # what it keeps cannot be saved, so only a whole run is
            write_checkpoint(path, version, run := self._run_comparison(name, kind, shots, settings))
        # The papers' methods read whole pictures, as they were published.
        framing = Framing(
            scene=Scene() if name in (DEFAULT_METHOD, SUMS_ONLY) and not self.protocol.adds_classes else None
        )
        for index, stage in enumerate(stages):
            started, saved = time.perf_counter(), self.reuse.saved_seconds
            drawn = self._drawn(stage, self._shots_at(index, shots), settings.seed)
            if framing.scene and len(run.matrix) < len(stages):  # also of the stages that were saved without it
                Shots(version, drawn, framing).show_scene()
            if index < len(run.matrix):
                continue
            parent, version = version, self._learn_stage(version, name, index, drawn, framing, settings)
            run.seconds += time.perf_counter() - started + self.reuse.saved_seconds - saved
            pictures = version.origin.images if version.number > parent.number else 0
            trainer = self._trainer(name) if pictures else None
            run.lessons.append({"pictures": pictures} | settings.filled(trainer.defaults(pictures) if trainer else {}))
            run.learned_on = run.learned_on or (str(self.bench.choice) if trainer and self.bench.choice else None)
            run.objections += version.origin.objections if pictures else ()
            self._test(name, run, partial(self._marks_of_version, version, framing))
            write_checkpoint(path, version, run)
        return run

    def _run_comparison(self, name: str, kind: type[Comparison], shots: int | None, settings: Settings) -> Run:
        protocol, whole, run = self.protocol, self._with_every_class, Run(settings.seed)
        if kind.description:
            log.info("%s is %s.", name, kind.description)
        run.learned_on = run.tested_on = kind.description or str(self._towers.choice)
        size, stages = whole.backbone.image_size, len(protocol.stages)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(settings.seed)
            method = kind(
                Experiment(lambda: self._towers, settings, whole.class_names, stages, size, self.bench.progress)
            )
            method.start()
            for index, stage in enumerate(protocol.stages):
                method.stage = index
                method.arrived = sum(len(protocol.classes_of(own)) for own in protocol.stages[: index + 1])
                started = time.perf_counter()
                lesson = Shots(whole, self._drawn(stage, self._shots_at(index, shots), settings.seed))
                method.learn(lesson)
                run.seconds += time.perf_counter() - started
                run.lessons.append({"pictures": len(lesson)} | method.used)
                self._test(name, run, partial(self._marks_of_method, method, run))
        return run

    @cached_property
    def _with_every_class(self) -> Version:
        later = [name for stage in self.protocol.stages[1:] for name in self.protocol.classes_of(stage)]
        return with_classes(self.first, later)

    @cached_property
    def _towers(self) -> FrozenTowers:
        """On the device and in the precision in which PyTorch passes its check for learning."""
        checked = select(self.first.backbone, "learning", self.bench.config, "torch", self._config.precision)
        return FrozenTowers(self._with_every_class, checked.recipe)

    def _shots_at(self, index: int, shots: int | None) -> int | None:
        return self.plan.base_shots if index == 0 and not self.protocol.adds_classes else shots

    def _drawn(self, stage: Stage, shots: int | None, seed: int) -> Pictures:
        return stage.owners_shots(shots, seed) if self.plan.base_shots else choose_shots(stage.train, shots, seed)[0]

    def _learn_stage(
        self, version: Version, name: str, index: int, drawn: Pictures, framing: Framing, settings: Settings
    ) -> Version:
        stage = self.protocol.stages[index]
        added = self.protocol.classes_of(stage) if index else []
        if name == "zero-shot":
            names = [*version.class_names, *added]
            return first_version(names, self.plan.backbone, self.plan.image_size) if added else version
        version = with_classes(version, added) if added else version
        if name == "base-only" and index:
            return version
        lesson = Shots(version, drawn, framing)
        if framing.scene and settings.find_region and not index:
            version, lesson = with_found_region(version, lesson, self.bench)
        domain = "all" if self.protocol.adds_classes else stage.name
        return learn(version, domain, lesson, self._method(name), settings, self.bench).draft

    def _trainer(self, name: str) -> type[PgoBen] | type[VPrompt] | None:
        if name == "finetune" and self.protocol.adds_classes:
            return FinetuneTasks
        return VPrompt if name == "vprompt" else _TRAINERS.get(name)

    def _method(self, name: str) -> Method:
        trainer = self._trainer(name)
        if trainer is None or trainer is PgoNames:
            return METHODS[name]

        def train(task: Task) -> Trained:
            trained = self.reuse.training(trainer)(task) if issubclass(trainer, PgoBen) else trainer(task).train()
            return with_fisher(task, trained) if trainer is Ewc else trained

        return Method(name, train)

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
        probabilities, _, reasons = version.head.judge(
            *self.bench.see(version, np.stack([each.pixels for each in crops]))
        )
        found = zip(probabilities.argmax(axis=1).tolist(), reasons, crops, tests, strict=True)
        return [
            Mark(best == version.class_index(name), not (why or crop.doubt)) for best, why, crop, (_, name) in found
        ]

    @torch.no_grad()
    def _marks_of_method(self, method: Comparison, run: Run, tests: Tests) -> list[Mark]:
        pictures, names = zip(*tests, strict=True)
        if -1 in (found := method.predict(pictures)) and _NO_NUMBERS not in run.objections:
            run.objections.append(_NO_NUMBERS)
        are_right = np.equal(found, list(map(self._with_every_class.class_index, names))).tolist()
        return list(map(Mark, are_right, method.are_sure(pictures)))
