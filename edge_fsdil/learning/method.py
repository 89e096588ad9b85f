"""What a learning method takes and gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.core.head import Head
from edge_fsdil.core.prompts import Prompts
from edge_fsdil.core.statistics import DomainStatistics
from edge_fsdil.core.version import Version
from edge_fsdil.learning.lesson import Lesson
from edge_fsdil.learning.settings import Settings
from edge_fsdil.learning.workbench import Workbench

PER_CLASS = "class."  # state under this prefix has a row for each of the version's classes


@dataclass(frozen=True, eq=False)
class Task:
    parent: Version
    lesson: Lesson
    embeddings: Array  # of the lesson, under the parent's prompts
    settings: Settings
    bench: Workbench


@dataclass(frozen=True, eq=False)
class Trained:
    state: Arrays
    prompts: Prompts
    head: Head


def own_head(trained: Trained, statistics: Sequence[DomainStatistics], settings: Settings) -> Head:
    return trained.head


@dataclass(frozen=True)
class Method:
    name: str
    train: Callable[[Task], Trained]
    head: Callable[[Trained, Sequence[DomainStatistics], Settings], Head] = own_head
