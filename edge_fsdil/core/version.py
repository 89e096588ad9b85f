"""A version: one immutable state of the classifier."""

from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import Struct, field

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.core.backbone import Backbone
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.head import Head
from edge_fsdil.core.names import name_key, quoted
from edge_fsdil.core.prompts import Embed, Prompts
from edge_fsdil.core.region import Region
from edge_fsdil.core.statistics import DomainStatistics


class ClassEntry(Struct, frozen=True):
    id: int  # never reused, and ascending in a version's list
    name: str
    text: str  # what the text tower reads
    tokens: tuple[int, ...] = ()  # of the text after its prefix, through the end token


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


class Origin(Struct, frozen=True):
    """How a version came to be."""

    action: str
    created: str = field(default_factory=_now)  # for people only: the clock orders nothing
    domain: str | None = None
    method: str | None = None
    settings: dict[str, Any] = {}
    engine: str | None = None
    images: int = 0
    before: float | None = None
    after: float | None = None
    objections: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Version:
    number: int
    parent: int | None
    origin: Origin
    backbone: Backbone
    region: Region | None  # the region it last learned from
    classes: tuple[ClassEntry, ...]
    next_class_id: int
    method: str | None  # which method made the prompts and head
    state: Arrays  # what the next learn goes on training
    prompts: Prompts
    head: Head
    statistics: tuple[DomainStatistics, ...]

    @cached_property
    def class_ids(self) -> Array:
        return np.array([entry.id for entry in self.classes], np.int64)

    @cached_property
    def class_names(self) -> list[str]:
        return [entry.name for entry in self.classes]

    @property
    def domains(self) -> list[str]:
        return list(dict.fromkeys(name for record in self.statistics for name in (record.domain, *record.absorbed)))

    @cached_property
    def _class_indices(self) -> dict[str, int]:
        return {name_key(name): index for index, name in enumerate(self.class_names)}

    def class_index(self, name: str) -> int:
        if name_key(name) not in self._class_indices:
            raise EdgeFsdilError(
                f"Unknown class {name!r}: this classifier knows {quoted(self.class_names)}.",
                "Correct the name, or add the class with `edge-fsdil classes add`.",
            )
        return self._class_indices[name_key(name)]

    def embed(self, engine: Embed, images: Array) -> tuple[Array, Array | None]:
        return self.prompts.embed(engine, self.backbone.architecture.image.layers, images)

    def probabilities(self, embeddings: Array) -> Array:
        return self.head.probabilities(embeddings, self.class_ids)
