"""A sequence of stages to learn: new domains of the same classes, or new classes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from edge_fsdil.core.backbone import DEFAULT_BACKBONE
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import name_key
from edge_fsdil.sources.folders import class_folders, subfolders

Pictures = dict[str, list[Any]]  # paths or arrays, by class name


@dataclass(frozen=True)
class Stage:
    name: str
    train: Pictures
    test: Pictures


@dataclass(frozen=True)
class Protocol:
    stages: list[Stage]
    adds_classes: bool = False
    backbone: str = DEFAULT_BACKBONE
    settings: dict[str, Any] = field(default_factory=dict)
    published: dict[str, dict[str, float]] = field(default_factory=dict)  # by method; at 4 shots for domains

    def classes_of(self, stage: Stage) -> list[str]:
        """The classes that exist from this stage on and did not before it."""
        if not self.adds_classes and stage is not self.stages[0]:
            return []
        sources = [stage] if self.adds_classes else self.stages
        return list({name_key(name): name for source in sources for name in (*source.train, *source.test)}.values())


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
