"""A sequence of stages to learn: new domains of the same classes, or new classes. And the papers' metrics."""

import hashlib
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import numpy as np

from edge_fsdil.answering import Prediction
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import name_key
from edge_fsdil.model.backbone import DEFAULT_BACKBONE
from edge_fsdil.pictures.folders import class_folders, subfolders
from edge_fsdil.workbench.shots import choose_shots

OUTCOMES = ("right", "unknown", "wrong")
_MOST_ANSWERED = 120  # of a stage's test pictures, in the owner's protocol

Item = TypeVar("Item")
Pictures = dict[str, list[Any]]  # paths or arrays, by class name
Tests = list[tuple[Any, str]]  # pictures and their labels
Matrix = list[list[float]]  # accuracies: a row after each stage, with a column for each so far


@dataclass(frozen=True)
class Stage:
    name: str
    train: Pictures
    test: Pictures

    @property
    def tests(self) -> Tests:
        """Each test picture with its label, files in the order of their paths."""
        labelled = [(picture, name) for name, own in self.test.items() for picture in own]
        return sorted(labelled) if all(isinstance(picture, Path) for picture, _ in labelled) else labelled

    def owners_shots(self, shots: int | None, seed: int) -> Pictures:
        """The draw of the owner's protocol, which any program can repeat."""
        drawn = {}
        for name, own in self.train.items():
            ordered = sorted(own) if all(isinstance(picture, Path) for picture in own) else own
            places = random.Random(seed).sample(range(len(own)), min(shots or len(own), len(own)))
            drawn[name] = [ordered[place] for place in sorted(places)]
        return drawn


def owners_part(tests: Sequence[Item]) -> Sequence[Item]:
    """Those of a stage's `tests` that the owner's protocol answers."""
    return tests[:: max(math.ceil(len(tests) / _MOST_ANSWERED), 1)]


class Mark(NamedTuple):
    is_right: bool  # its best guess
    is_known: bool = True

    @classmethod
    def of(cls, prediction: Prediction, label: str) -> "Mark":
        return cls(name_key(prediction.best) == name_key(label), prediction.label is not None)

    @property
    def outcome(self) -> str:
        if not self.is_known:
            return "unknown"
        return "right" if self.is_right else "wrong"


def outcomes(stages: Sequence[Sequence[Mark]]) -> dict[str, float]:
    """What the owner gets, in percent. Stages count equally."""
    kinds = [[mark.outcome for mark in own] for own in stages if own]
    return {kind: round(100 * fmean([own.count(kind) / len(own) for own in kinds] or [0]), 2) for kind in OUTCOMES}


@dataclass(frozen=True)
class Protocol:
    stages: list[Stage]
    adds_classes: bool = False
    backbone: str = DEFAULT_BACKBONE
    settings: dict[str, Any] = field(default_factory=dict)
    published: dict[str, dict[str, float]] = field(default_factory=dict)  # by method; at 4 shots for domains
    image_size: int | None = None
    base_shots: int | None = None  # of the first domain. With them, the draws are those of the owner's protocol

    @property
    def usual_shots(self) -> int | None:
        """As in the papers. None is every training picture."""
        return None if self.adds_classes else 4

    def fingerprint(self) -> str:
        """Changes when a picture is added, removed, moved or replaced."""
        digest = hashlib.sha256()
        for stage in self.stages:
            for split, classes in (("train", stage.train), ("test", stage.test)):
                for name, pictures in classes.items():
                    digest.update(ascii((stage.name, split, name)).encode())
                    for picture in pictures:
                        digest.update(_described(picture) if isinstance(picture, Path) else picture.tobytes())
        return digest.hexdigest()[:16]

    def drawn(self, index: int, shots: int | None, seed: int) -> Pictures:
        """What a stage is taught."""
        stage, count = self.stages[index], shots if index or self.adds_classes else self.base_shots
        return stage.owners_shots(count, seed) if self.base_shots else choose_shots(stage.train, count, seed)[0]

    def new_classes(self, index: int) -> list[str]:
        """Those that exist from this stage on and did not before it."""
        if index and not self.adds_classes:
            return []
        sources = [self.stages[index]] if self.adds_classes else self.stages
        return list({name_key(name): name for source in sources for name in (*source.train, *source.test)}.values())


def _described(file: Path) -> bytes:
    found = file.stat() if file.exists() else None
    return ascii((file.name, found and (found.st_size, found.st_mtime_ns))).encode()


def domain_protocol(folder: Path, domains: list[str] | None) -> Protocol:
    """DIR/<domain>/{train,test}/<class>/. Unless an order is given, the domain with most pictures is the base."""
    names = domains or [entry.name for entry in subfolders(folder) if (entry / "train").is_dir()]
    if not names:
        raise EdgeFsdilError(
            f"There is no <domain>/train folder in {folder}.", "Arrange it so, or use --tasks N or --preset P."
        )
    stages = [
        Stage(name, class_folders(folder / name / "train"), class_folders(folder / name / "test")) for name in names
    ]
    if not domains:
        stages.sort(key=lambda stage: -sum(map(len, stage.train.values())))
    return Protocol(stages)


def class_stages(train: Pictures, test: Pictures, tasks: int) -> list[Stage]:
    if not 1 <= tasks <= len(train) // 2:
        raise EdgeFsdilError(
            f"{len(train)} classes cannot make {tasks} tasks of at least two classes.", "Choose another --tasks."
        )
    names = list(train)
    groups = [[names[index] for index in group] for group in np.array_split(np.arange(len(names)), tasks)]
    return [
        Stage(f"task {number}", {name: train[name] for name in group}, {name: test.get(name, []) for name in group})
        for number, group in enumerate(groups, 1)
    ]


def class_protocol(folder: Path, tasks: int) -> Protocol:
    """DIR/{train,test}/<class>/, in name order."""
    return Protocol(class_stages(class_folders(folder / "train"), class_folders(folder / "test"), tasks), True)


def average_accuracy(matrix: Matrix) -> float:
    """AA*, equations 7 and 8: the mean of the rows' means."""
    return fmean(fmean(row) for row in matrix)


def retained_accuracy(matrix: Matrix) -> float | None:
    """FA*, equations 9 and 10: over every stage but the last, the mean of its accuracies after later stages."""
    columns = [fmean(row[stage] for row in matrix[stage + 1 :]) for stage in range(len(matrix) - 1)]
    return fmean(columns) if columns else None


def final_accuracy(matrix: Matrix) -> float:
    return fmean(matrix[-1])


def forgetting(matrix: Matrix) -> float | None:
    """How far each earlier stage ends below its best, on average. Lower is better."""
    drops = [max(row[stage] for row in matrix[stage:-1]) - matrix[-1][stage] for stage in range(len(matrix) - 1)]
    return fmean(drops) if drops else None


METRICS = {"aa": average_accuracy, "fa": retained_accuracy, "final": final_accuracy, "forgetting": forgetting}
