"""A lesson from start to finish, wherever it comes from. `LessonRun.teach` takes the steps in their order.

In the first phase the sums learn it, with no PyTorch, and their version answers at once. In the second the prompts
are trained from the same start, so that no shot counts twice, and take its place only where they show a gain.
"""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from edge_fsdil.classifier.classifier import ClassifierStore, known_spelling
from edge_fsdil.core.arrays import Array, evenly
from edge_fsdil.core.files import locked, write_atomically
from edge_fsdil.core.names import clean_name
from edge_fsdil.engines.encoder import Encoder, reference_encoder, shared_encoder
from edge_fsdil.learning.edits import carried_corrections, child_of, with_classes
from edge_fsdil.learning.guard import NOT_FINITE
from edge_fsdil.learning.next_version import Learned, Learning, are_right, has_prompts_to_try, percent, scored
from edge_fsdil.learning.regions import tighter_region, with_found_region
from edge_fsdil.learning.report import Advice, Flags, Score, ScoredPicture, advice_for
from edge_fsdil.pictures.crops import Color
from edge_fsdil.pictures.region import Region
from edge_fsdil.prompts.methods import Settings, method_for
from edge_fsdil.versions.file import DamagedError
from edge_fsdil.versions.store import CORRECTION, DROPPING, RENAMING, Home
from edge_fsdil.versions.version import DEFAULT_METHOD, SUMS_ONLY, Version
from edge_fsdil.workbench.framing import Framing
from edge_fsdil.workbench.shots import PicturesByClass, Shots
from edge_fsdil.workbench.workbench import Progress

_FIRST_COMPARED, _MOST_COMPARED = 3, 16  # shots; the rest only if FP32 makes a difference to the first
_TIE = 0.1  # between two classes this close in probability, any rounding decides

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Lesson:
    domain: str
    pictures: PicturesByClass = field(default_factory=dict)
    held_out: PicturesByClass = field(default_factory=dict)  # for the accuracy before and after
    method: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # `epochs`, `seed` and the rest of docs/settings.md
    force: bool = False  # activate the result even if the guard objects
    afresh: bool = False  # forget the earlier lessons, and keep the classes
    color: Color = "rgb"  # the channel order of arrays
    new_class: str | None = None  # one that the classifier gains with this lesson
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of `pictures` that are no files, for the result
    is_left_over: bool = False  # whether `held_out` are only the shots that were not chosen, and so may be neighbours
    flags: Flags | None = None  # for the commands that it advises

    def __post_init__(self) -> None:
        Settings().changed(self.settings)
        object.__setattr__(self, "domain", clean_name(self.domain, "domain"))


@dataclass(frozen=True)
class LearnResult:
    version: int
    domain: str
    method: str
    backbone: str
    engine: str
    precision: str
    device: str
    images: int
    seconds: float
    activated: bool
    before: float | None  # percent, on pictures that it did not train on; None if there were none
    after: float | None
    checked_images: int
    objections: list[str]  # why it was not activated, or what `force` overrode
    swapped: list[list[str]] = field(default_factory=list)  # the pairs of classes that the objections call swapped
    cautions: list[str] = field(default_factory=list)  # what to know about the version, though it is no objection
    answers: list[ScoredPicture] = field(default_factory=list)  # to its own shots, each by heads that had not seen it
    suspects: list[ScoredPicture] = field(default_factory=list)  # whose label may be wrong, the clearest first
    report: Score | None = None  # of the answers
    costs: dict[str, float] = field(default_factory=dict)  # points that each earlier domain loses, by its sums
    found_region: Region | None = None  # the part of the view's picture that it reads
    advice: list[Advice] = field(default_factory=list)  # the best first

    def without_answers(self) -> "LearnResult":
        return replace(self, answers=[], report=self.report and replace(self.report, mistakes=[]))


OnFirst = Callable[[LearnResult], object] | None
Finish = Callable[["LessonRun"], LearnResult] | None  # takes the second phase elsewhere


class LessonRun:
    """It can be pickled between its phases, so that a child process takes over the second."""

    def __init__(
        self,
        store: ClassifierStore,
        lesson: Lesson,
        framing: Framing,
        threshold: float,
        unfinished: "LessonRun | None" = None,
    ) -> None:
        """Refuses at once what could only fail after the training. It takes the place of an `unfinished` run."""
        self._store, self._threshold, self._started = store, threshold, time.monotonic()
        self._lesson = replace(lesson, pictures={}, held_out={})
        self._settings = Settings().changed(lesson.settings)
        if store.home.exists():
            with store.home.changing():  # fails in a read-only home, and migrates an older one before it is read
                pass
        active = store.version()
        self._base = active  # the version whose place the lesson takes
        self.start: Version = _untaught(store.home, active) if lesson.afresh else active  # what it learns from
        if unfinished and unfinished.first and unfinished.can_be_replaced() and not lesson.afresh:
            self._base, self.start = unfinished.first, replace(unfinished.start, classes=active.classes)
        elif lesson.new_class is not None:
            self.start = with_classes(self.start, [lesson.new_class])
        self._method = method_for(self.start, lesson.method)
        self._shots = Shots(self.start, lesson.pictures, framing, lesson.color)
        held_out = {name: list(own) for name, own in lesson.held_out.items()}
        self._held_out = Shots(self.start, held_out, framing, lesson.color) if any(held_out.values()) else None
        self._names = [name for each in sorted(lesson.names, key=self.start.class_index) for name in lesson.names[each]]
        self.first: Version | None = None  # from the sums, once it is active
        self._result: LearnResult  # this and the next are of the version that was stored last
        self._checked: Score | None = None  # on the held-out pictures

    def teach(self, progress: Progress, on_first: OnFirst = None, finish: Finish = None) -> LearnResult:
        """`on_first` hears of the sums' version only if more follows. The papers' methods have no such version."""
        is_awaited = on_first or self._store.version().lessons
        if is_awaited and self._method in (DEFAULT_METHOD, SUMS_ONLY):
            result = self.run_sums(progress)
            if not (self.first and (self._has_prompts_to_train(self.first) or self._is_reduced())):
                return self._advised(result, progress)
            if on_first:
                on_first(result)
        else:
            self._frame(progress)
        return self._advised(finish(self) if finish else self.finish(progress), progress)

    def run_sums(self, progress: Progress) -> LearnResult:
        """The first phase, whatever the method. It needs no PyTorch, and is enough for a few shots in passing."""
        self._frame(progress)
        self.first = self._conclude(self._learn(SUMS_ONLY, progress))
        return self._result

    def finish(self, progress: Progress) -> LearnResult:
        """The second phase, or the only one. Returns the result of whichever version stays."""
        if self.first:
            self._improve_on(self.first, progress)
        else:
            learned = self._learn(self._method, progress)
            self._conclude(self._again_in_fp32(learned.draft, progress) or learned)
        return replace(self._result, seconds=self._seconds())

    def can_be_replaced(self) -> bool:
        """Whether nothing but corrections and renamings builds on it, so that a new run can take its place."""
        return _edits_since(self._store.home, self.first or self._base) is not None

    def _advised(self, result: LearnResult, progress: Progress) -> LearnResult:
        """With the next steps: by the held-out pictures, or else by its own shots."""
        if not result.activated:
            return result
        version, score = self._store.home.read(result.version), self._checked or result.report
        may_gain = score and score.mistakes and self._settings.find_region and not self._is_first_lesson()
        tighter = tighter_region(self.start, self._shots, self._store.bench(self.start, progress)) if may_gain else None
        return replace(result, advice=advice_for(version, result.domain, score, tighter, self._lesson.flags or Flags()))

    def _frame(self, progress: Progress) -> None:
        """Put the pictures in one place. A first lesson also chooses the part that is read."""
        self._shots.show_scene()
        if self._is_first_lesson() and self._settings.find_region:
            bench = self._store.bench(self.start, progress)
            self.start, self._shots = with_found_region(self.start, self._shots, bench)
        elif self._lesson.afresh and self._shots.can_be_cut_again:
            self.start = replace(self.start, found_region=None)
        self._shots = self._shots.cut_as(self.start.cut)
        if self._held_out and self._lesson.is_left_over:
            whole = self.start.cut._replace(part=None)
            self._held_out = self._held_out.cut_as(whole).apart_from(self._shots.cut_as(whole))
        self._held_out = self._held_out and self._held_out.cut_as(self.start.cut)

    def _improve_on(self, first: Version, progress: Progress) -> None:
        """Trained prompts that show a gain take its place, and so does the lesson in FP32 if that is needed."""
        better = None
        if self._has_prompts_to_train(first):
            trained = self._learn(self._method, progress)
            better = trained if trained.draft.method == self._method else None  # without a gain it is the sums' again
        better = self._again_in_fp32(better.draft if better else first, progress) or better
        if not (better and self._is_wanted(better.draft)):
            return
        if stored := _activate_in_place_of(self._store.home, first, better.draft):
            self._take_result(better, stored, activated=True)
        else:
            log.warning("The trained prompts are not used: the active version changed while they were learned.")

    def _again_in_fp32(self, draft: Version, progress: Progress) -> Learned | None:
        """None unless its shots show that the classifier must step down."""
        is_at_risk = self._is_wanted(draft) and self._is_reduced()
        if not (is_at_risk and _step_down_if_needed(self._store, draft, self._shots, progress)):
            return None
        for shots in filter(None, (self._shots, self._held_out)):
            shots.seen.clear()
        return self._learn(draft.origin.method or self._method, progress)

    def _learn(self, method: str, progress: Progress) -> Learned:
        lesson, start, base, held_out = self._lesson, self.start, self._base, self._held_out
        bench, domain = self._store.bench(start, progress), known_spelling(start, lesson.domain)
        learning = Learning(start, domain, self._shots, self._settings, bench, held_out, self._threshold, self._names)
        learned = learning.by(method)
        draft = learned.draft
        is_other_start = (lesson.afresh or start.cut != base.cut) and not base.head.linear.is_empty
        if held_out and is_other_start and held_out.can_be_cut_again:  # "before" is what its owner had
            draft = draft.noting(before=percent(are_right(scored(base, held_out, bench, self._threshold))))
        if lesson.afresh or lesson.new_class is not None:
            draft = draft.noting(action="start afresh" if lesson.afresh else "add class")
        return learned._replace(draft=draft)

    def _conclude(self, learned: Learned) -> Version | None:
        """Store the lesson's first version, even if it is refused. Returns it if it is active."""
        home, is_wanted = self._store.written_home(), self._is_wanted(learned.draft)
        if is_wanted and (stored := _activate_in_place_of(home, self._base, learned.draft)):
            self._take_result(learned, stored, activated=True)
            return stored
        with home.changing():
            stored = home.store(learned.draft)
        self._take_result(learned, stored, activated=False)
        if is_wanted:
            overtaken = f"Version {self._base.number}, which it learned from, is no longer the active one."
            self._result.objections.append(overtaken)
        return None

    def _take_result(self, learned: Learned, stored: Version, activated: bool) -> None:
        origin, told = stored.origin, self.first.origin.cautions if self.first else ()
        for caution in (each for each in origin.cautions if each not in told):
            log.warning("%s", caution)
        self._checked = learned.checked
        self._result = LearnResult(
            version=stored.number,
            domain=str(origin.domain),
            method=str(origin.method),
            backbone=stored.backbone.name,
            engine=learned.ran_on.engine,
            precision=learned.ran_on.precision,
            device=learned.ran_on.device,
            images=len(self._shots),
            seconds=self._seconds(),
            activated=activated,
            before=origin.before,
            after=origin.after,
            checked_images=len(self._held_out or ()),
            objections=list(origin.objections),
            swapped=[list(pair) for pair in origin.swapped],
            cautions=list(origin.cautions),
            answers=list(learned.answers),
            suspects=list(learned.suspects),
            costs=origin.costs,
            report=Score.of(learned.answers, stored.class_names, stored.number) if learned.answers else None,
            found_region=stored.found_region,
        )

    def _is_first_lesson(self) -> bool:
        """Or as good as: it teaches the only domain whole, after its region changed. A new part spoils any other."""
        start, framing = self.start, self._shots.framing
        is_only_domain = start.domains == [known_spelling(start, self._lesson.domain)]
        is_whole = is_only_domain and len(self._shots.present) == len(start.classes)
        is_stale = len(framing.watched) == 1 and start.stale_domains(framing.watched, framing.known_rotation)
        return not start.lessons or bool(is_whole and is_stale)

    def _is_wanted(self, draft: Version) -> bool:
        objections = draft.origin.objections
        return not objections or (self._lesson.force and NOT_FINITE not in objections)

    def _has_prompts_to_train(self, first: Version) -> bool:
        return self._method == DEFAULT_METHOD and has_prompts_to_try(first, self._shots)

    def _is_reduced(self) -> bool:
        return self._store.encoder(self.start).runtime.precision != "fp32"

    def _seconds(self) -> float:
        return round(time.monotonic() - self._started, 2)


def _untaught(home: Home, active: Version) -> Version:
    """A version with today's classes that has learned nothing, in the active one's place."""
    with suppress(DamagedError):
        first = home.read(home.numbers()[0]) if home.exists() else active
        texts = [[(entry.id, entry.text) for entry in version.classes] for version in (first, active)]
        if not (first.lessons or first.corrections) and texts[0] == texts[1]:
            first = replace(first, classes=active.classes, next_class_id=active.next_class_id)
            return replace(first, number=active.number, found_region=active.found_region)
    from edge_fsdil.learning.first_version import first_version

    made = first_version(active.class_names, active.backbone.name, active.backbone.image_size)
    return replace(made, number=active.number, found_region=active.found_region)


def _activate_in_place_of(home: Home, base: Version, draft: Version) -> Version | None:
    """The draft as it is stored; None if more than corrections and renamings have come since `base`.

    Each of those is made again as a version of its own, so that `rollback` undoes them in the owner's order.
    """
    with home.changing():
        edits = _edits_since(home, base)
        if edits is None or (edits and not _same_classes(draft, base)):
            return None
        stored = newest = home.store(draft)
        for before, after in pairwise([base, *edits]):
            child = replace(child_of(newest, after.origin.action), origin=after.origin, classes=after.classes)
            newest = home.store(carried_corrections(child, before, after))
        home.point_at(newest)
    return stored


def _edits_since(home: Home, base: Version) -> list[Version] | None:
    """The corrections and renamings from `base` to the active version, oldest first; None if more has happened."""
    active = home.active()
    line = [active.number, *home.ancestors(active)]
    if base.number not in line:
        return None
    edits = []
    for number in reversed(line[: line.index(base.number)]):
        with suppress(DamagedError):  # the next one holds its sums too
            edits.append(home.read(number))
    are_small = (edit.origin.action in (CORRECTION, DROPPING, RENAMING) and _same_classes(edit, base) for edit in edits)
    return edits if all(are_small) else None


def _same_classes(one: Version, other: Version) -> bool:
    return one.class_ids.tolist() == other.class_ids.tolist()


def _step_down_if_needed(store: ClassifierStore, draft: Version, shots: Shots, progress: Progress) -> bool:
    """An engine that passed its own check may label these shots otherwise than FP32. If so, FP32 runs from now on."""
    reduced, exact = store.encoder(draft), reference_encoder(draft.backbone, store.engine.device_config)
    compared = evenly(len(shots), _MOST_COMPARED)
    for some in (compared[evenly(len(compared), _FIRST_COMPARED)], compared):
        progress("Comparing with FP32", 0, len(some))
        found, expected = (_probabilities(draft, encoder, shots.batch(some)) for encoder in (reduced, exact))
        progress("Comparing with FP32", len(some), len(some))
        if np.allclose(found, expected, atol=_TIE / 2):
            return False
    differences = int((np.maximum(_lead(found, expected), _lead(expected, found)) >= _TIE).sum())
    if not differences:
        return False
    reason = (
        f"{reduced.runtime.engine} {reduced.runtime.precision} labelled {differences} of {len(compared)} shots of "
        f"{draft.origin.domain!r} differently from FP32."
    )
    log.warning("%s This classifier runs in FP32 from now on, until you delete %s.", reason, store.home.step_down_path)
    _built_before_anyone_is_sent_to_it = shared_encoder(draft.backbone, store.engine.in_fp32(), draft.graph)
    with locked(store.home.path):
        write_atomically(store.home.step_down_path, f"{reason}\n".encode())
    return True


def _probabilities(version: Version, encoder: Encoder, images: Array) -> Array:
    """[images, classes]"""
    judged, _ = encoder.answer(version.graph, version.prompts, version.head, images, [1.0] * len(images))
    return judged.probabilities


def _lead(one: Array, other: Array) -> Array:
    """For each shot, how far the first puts its own answer ahead of the other's."""
    return one.max(axis=1) - one[np.arange(len(one)), other.argmax(axis=1)]
