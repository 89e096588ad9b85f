"""What a method that trains prompts takes and gives. Nothing here needs PyTorch."""

from dataclasses import dataclass, replace
from typing import Any

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.head.vote import Linear
from edge_fsdil.model.inputs import Prompts
from edge_fsdil.versions.version import Version
from edge_fsdil.workbench.settings import Settings
from edge_fsdil.workbench.shots import Shots
from edge_fsdil.workbench.workbench import Workbench

PER_CLASS = "class."  # state under this prefix has a row for each of the version's classes


@dataclass(frozen=True, eq=False)
class Task:
    parent: Version
    lesson: Shots
    embeddings: Array  # [shots, views, embedding], under the parent's prompts
    settings: Settings
    bench: Workbench


@dataclass(frozen=True, eq=False)
class Trained:
    state: Arrays
    prompts: Prompts
    head: Linear


class Trainer:
    """A method at work on one task."""

    defaults: dict[str, float] = {}  # its own values for the settings that have none
    fixed: dict[str, Any] = {}  # the settings that define it, whatever is given

    def __init__(self, task: Task) -> None:
        self.task = replace(task, settings=task.settings.changed(self.fixed))
        self.settings, self.lesson = self.task.settings, task.lesson
        self.used = self.own_settings(task.settings, len(task.lesson))

    @classmethod
    def own_settings(cls, settings: Settings, pictures: int) -> dict[str, Any]:
        return settings.changed(cls.fixed).filled(cls.schedule(pictures) | cls.defaults)

    @staticmethod
    def schedule(pictures: int) -> dict[str, float]:
        """PGO-BEn's. The paper has 20 epochs, which take two cores minutes for a dozen shots."""
        return {"epochs": 6, "batch": 4 if pictures <= 32 else 8, "learning_rate": 0.002}

    def train(self) -> Trained:
        raise NotImplementedError
