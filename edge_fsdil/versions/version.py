"""A version: one immutable state of the classifier."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import Struct, field, structs

from edge_fsdil.core.arrays import Array, Arrays, Spans
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import distinct_names, name_key, quoted
from edge_fsdil.head.corrections import Points
from edge_fsdil.head.head import Head
from edge_fsdil.head.novelty import gauges_of
from edge_fsdil.head.sums import Lessons, Outline, taught_ids
from edge_fsdil.head.tuning import FOR_ONE_CLASS, Tuning
from edge_fsdil.head.vote import Linear, are_plain, voted
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.model.inputs import Prompts, See
from edge_fsdil.model.readout import HALF, PROMPTED, WHOLE, Blocks, spans_of
from edge_fsdil.pictures.crops import Cut
from edge_fsdil.pictures.region import Area, Region

DEFAULT_METHOD, SUMS_ONLY = "pgo-lda", "lda"  # the others answer by their trained head alone, as their papers do
WHOLE_FRAME: Outline = (0.0, 0.0, 1.0, 1.0)  # a camera's; a file that is not cut has none, and may be cut out already


class ClassEntry(Struct, frozen=True):
    id: int  # never reused, and ascending in a version's list
    name: str
    text: str  # what the text tower reads
    tokens: tuple[int, ...] = ()  # of the text after its prefix, through the end token


def outline(region: Area | None) -> Outline:
    """A region's numbers, which can be stored and compared; none for the whole frame."""
    return tuple(np.round(np.array(region or (), float), 6).ravel().tolist())


def _is_watched(seen: Collection[Outline], watched: Collection[Outline]) -> bool:
    """Whether any of a lesson's regions is. What several views pooled still fits pictures that come cut out."""
    fitting = set(watched)
    if () in watched:
        fitting.add(WHOLE_FRAME)
    elif len(watched) > 1:  # several views take cut-out files
        fitting.add(())
    fits_cut_out = len(seen) > 1 and set(watched) == {()}
    return not seen or fits_cut_out or not fitting.isdisjoint(seen)


def _overlap(one: Outline, other: Outline) -> bool:
    """Whether the middle of the first lies within the second's bounds."""
    (xs, ys), (wide, high) = (
        ((each[0], each[0] + each[2]), (each[1], each[1] + each[3])) if len(each) == 4 else (each[::2], each[1::2])
        for each in (one, other)
    )
    return min(wide) < sum(xs) / len(xs) < max(wide) and min(high) < sum(ys) / len(ys) < max(high)


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


class Origin(Struct, frozen=True):
    """How a version came to be."""

    action: str
    created: str = field(default_factory=now)  # for people only: the clock orders nothing
    domain: str | None = None
    method: str | None = None
    settings: dict[str, Any] = {}
    engine: str | None = None
    images: int = 0
    before: float | None = None
    after: float | None = None
    costs: dict[str, float] = {}  # points of accuracy that each earlier domain loses, as its sums estimate them
    objections: tuple[str, ...] = ()
    swapped: tuple[tuple[str, str], ...] = ()  # the pairs of classes that the objections call swapped
    label: str | None = None  # the class that a correction gave
    sender: str | None = None  # the device or the files that a merge took from
    cautions: tuple[str, ...] = ()  # what its owner should know, though it is no reason to refuse the version


@dataclass(frozen=True, eq=False)
class Version:
    number: int
    parent: int | None
    origin: Origin
    backbone: Backbone
    region: Region | None  # that of its only view, when it last learned; `load` gives it to a new home
    classes: tuple[ClassEntry, ...]
    next_class_id: int
    method: str | None  # of its last lesson
    state: Arrays  # what the next lesson goes on training
    prompts: Prompts  # the image tower's
    own_head: Linear  # on the embedding: the classes' names, or trained with the prompts
    blocks: Blocks
    tuning: Tuning
    lessons: Lessons = ()
    corrections: Points = ()
    former_head: Linear | None = None  # what an older format stored, which answers until the lessons change
    found_region: Region | None = None  # the part of a view's picture that it reads, if a lesson found that better

    @cached_property
    def cut(self) -> Cut:
        return Cut(self.backbone.image_size, self.found_region)

    @cached_property
    def class_ids(self) -> Array:
        return np.array([entry.id for entry in self.classes], np.int64)

    @cached_property
    def class_names(self) -> list[str]:
        return [entry.name for entry in self.classes]

    @property
    def domains(self) -> list[str]:
        taught = (name for lesson in self.lessons for name in lesson.names)
        return distinct_names([*taught, *(point.domain for point in self.corrections)])

    @property
    def latest_domain(self) -> str:
        return self.origin.domain or next(reversed(self.domains), "default")

    def stale_domains(self, watched: Collection[Outline], rotation: int | None = None) -> list[str]:
        """Those with a class that was never seen through any of the `watched` regions, or not since one moved."""

        def is_stale(domain: str) -> bool:
            own = [lesson for lesson in self.lessons if name_key(domain) in map(name_key, lesson.names)]
            current = [lesson for lesson in own if _is_watched(lesson.outlines, watched)]
            current = [
                lesson for lesson in current if None in (rotation, lesson.rotation) or lesson.rotation == rotation
            ]
            seen = {each for lesson in own for each in lesson.outlines} - {()}
            has_moved = any(_overlap(old, new) for old in seen - {*watched} for new in {*watched} - seen - {()})
            return has_moved or len(taught_ids(current)) < len(taught_ids(own))

        return list(filter(is_stale, self.domains))

    @property
    def shots(self) -> int:
        return sum(int(lesson.pictures.sum()) for lesson in self.lessons)

    @property
    def has_old_readout(self) -> bool:
        """Its sums began in format 1, so it reads only the embedding until it starts afresh."""
        return len(self.blocks) == 1

    @cached_property
    def taught(self) -> Array:
        """For each class, whether a lesson has shown it."""
        return np.isin(self.class_ids, taught_ids(self.lessons))

    @property
    def knows_only_normal(self) -> bool:
        """Its lessons show one class, and the others came later or have corrections. All else reads unknown."""
        if len(self.classes) == 1 or self.taught.sum() != 1:
            return len(self.classes) == 1
        began_alone = self.tuning.worst_share == FOR_ONE_CLASS.worst_share  # which older formats do not tell
        return began_alone or {*self.class_ids[~self.taught].tolist()} <= {point.class_id for point in self.corrections}

    @cached_property
    def untaught(self) -> tuple[str, ...]:
        return tuple(name for name, is_taught in zip(self.class_names, self.taught, strict=True) if not is_taught)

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

    def class_name(self, class_id: int) -> str:
        return self.class_names[int(np.searchsorted(self.class_ids, class_id))]

    @property
    def spans(self) -> Spans:
        return spans_of(self.blocks)

    def noting(self, **found: Any) -> "Version":
        """With these fields of its origin."""
        return replace(self, origin=structs.replace(self.origin, **found))

    def with_lessons(self, lessons: Lessons) -> "Version":
        return self if lessons == self.lessons else replace(self, lessons=lessons, former_head=None)

    @cached_property
    def stops_early(self) -> bool:
        """Whether its lessons have shown that half of the tower is enough for its vote and its novelty."""
        is_voting = self.method in (DEFAULT_METHOD, SUMS_ONLY) and not (self.former_head or self.has_old_readout)
        return is_voting and not (self.untaught or self.prompts.tokens.size) and are_plain(self.lessons, self.tuning)

    @cached_property
    def graph(self) -> str:
        """The shortest that gives its answers. A correction reads every block."""
        return PROMPTED if self.prompts.tokens.size else HALF if self.stops_early and not self.corrections else WHOLE

    def linear_for(self, lessons: Lessons) -> Linear:
        """What its method makes of these."""
        is_voting = self.method in (None, DEFAULT_METHOD, SUMS_ONLY) or not self.own_head.knows(taught_ids(lessons))
        if not (is_voting and lessons):
            return self.own_head
        class_ids = self.class_ids[self.taught] if self.knows_only_normal else self.class_ids
        return voted(lessons, self.own_head, class_ids, self.spans, self.tuning, self.stops_early)

    @cached_property
    def head(self) -> Head:
        linear = self.former_head or self.linear_for(self.lessons)
        gauges = gauges_of(self.lessons, self.knows_only_normal, self.spans, self.tuning, self.stops_early)
        chance = 0 if self.knows_only_normal else 1 / len(self.classes)
        return Head(self.class_ids, linear, gauges, self.corrections, self.spans, self.tuning.least_lead, chance)

    def see(self, engine: See, images: Array) -> tuple[Array, Array]:
        """Its own features of images [batch, size, size, 3], and their patches."""
        features, patches = engine(self.prompts, images)
        return features[:, -self.spans[-1].stop :], patches
