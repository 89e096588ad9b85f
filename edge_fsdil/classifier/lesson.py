"""A lesson from start to finish, wherever it comes from.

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

import msgspec
import numpy as np

from edge_fsdil.classifier.classifier import ClassifierStore, answer, known_spelling
from edge_fsdil.core.arrays import Array, evenly
from edge_fsdil.core.files import locked, write_atomically
from edge_fsdil.core.names import clean_name
from edge_fsdil.engines.encoder import Runtime, reference_encoder, shared_encoder
from edge_fsdil.engines.interface import Choice
from edge_fsdil.learning import label_set
from edge_fsdil.learning.advice import Flags, advice_for
from edge_fsdil.learning.answers import answers_and_suspects, checked_answers
from edge_fsdil.learning.correction import carried_corrections
from edge_fsdil.learning.guard import NOT_FINITE
from edge_fsdil.learning.next_version import Learned, are_right, has_prompts_to_try, judged_pictures, learn, percent
from edge_fsdil.learning.regions import tighter_region, with_found_region
from edge_fsdil.learning.report import Advice, Answered, Score
from edge_fsdil.pictures.crops import Color
from edge_fsdil.pictures.region import Region
from edge_fsdil.prompts.methods import METHODS, method_for
from edge_fsdil.versions.file import DamagedError
from edge_fsdil.versions.store import CORRECTION, DROPPING, RENAMING, Home
from edge_fsdil.versions.version import DEFAULT_METHOD, SUMS_ONLY, Version
from edge_fsdil.workbench.framing import Framing
from edge_fsdil.workbench.settings import Settings
from edge_fsdil.workbench.shots import PicturesByClass, Shots
from edge_fsdil.workbench.workbench import Progress

_FIRST_COMPARED, _MOST_COMPARED = 3, 16  # shots, with FP32; the rest only if it makes a difference to the first
_TIE = 0.1  # between two classes this close in probability, any rounding decides

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Lesson:
    domain: str
    pictures: PicturesByClass = field(default_factory=dict)
    held_out: PicturesByClass = field(default_factory=dict)  # for the accuracy before and after
    method: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # `epochs`, `seed` and the rest of docs/method.md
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
    answers: list[Answered] = field(default_factory=list)  # to its own shots, each by heads that had not seen it
    suspects: list[Answered] = field(default_factory=list)  # those of them whose label may be wrong, the clearest first
    report: Score | None = None  # of the answers
    costs: dict[str, float] = field(default_factory=dict)  # points that each earlier domain loses, by its sums
    found_region: Region | None = None  # the part of the view's picture that it reads
    advice: list[Advice] = field(default_factory=list)  # the best first

    def without_answers(self) -> "LearnResult":
        return replace(self, answers=[], report=self.report and replace(self.report, mistakes=[]))


class LessonRun:
    """It can be pickled between the phases, so that a child process takes over the second."""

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
        self._base = active = store.version()  # the version whose place the lesson takes
        self.first: Version | None = None  # from the sums, once it is active
        self.start: Version  # what it learns from
        earlier = unfinished and not lesson.afresh and unfinished.first
        if unfinished and earlier and _edits_since(store.home, earlier) is not None:
            self._base, self.start = earlier, replace(unfinished.start, classes=active.classes)
        else:
            self.start = (
                replace(_untaught(store.home, active), found_region=active.found_region) if lesson.afresh else active
            )
            if lesson.new_class is not None:
                self.start = label_set.with_classes(self.start, [lesson.new_class])
        self._method = method_for(self.start, lesson.method).name
        self._shots = Shots(self.start, lesson.pictures, framing, lesson.color)
        held_out = {name: list(own) for name, own in lesson.held_out.items()}
        self._held_out = Shots(self.start, held_out, framing, lesson.color) if any(held_out.values()) else None
        self._names = [name for each in sorted(lesson.names, key=self.start.class_index) for name in lesson.names[each]]
        self._learned: dict[str | None, Learned] = {}  # by method
        self._ran: dict[str, Choice | Runtime] = {}  # by method

    def run(
        self,
        progress: Progress,
        on_first: Callable[[LearnResult], object] | None,
        finish_elsewhere: Callable[["LessonRun"], LearnResult] | None = None,
    ) -> LearnResult:
        """`on_first` hears that the first version is active, if more follows. Without it there is no first phase.

        The papers' methods have no head from sums, so they have none either.
        """
        self._frame(progress)
        if on_first and self._method in (DEFAULT_METHOD, SUMS_ONLY):
            stored, result = self._conclude(self._learn(SUMS_ONLY, progress))
            self.first = stored if result.activated else None
            if not (result.activated and (self._trains_prompts() or self._is_reduced())):
                return self._advised(result, progress)
            on_first(result)
        return self._advised(finish_elsewhere(self) if finish_elsewhere else self.finish(progress), progress)

    def run_sums(self, progress: Progress) -> LearnResult:
        """The first phase and no more, for a few shots in passing. It needs no PyTorch."""
        self._frame(progress)
        return self._conclude(self._learn(SUMS_ONLY, progress))[1]

    def finish(self, progress: Progress) -> LearnResult:
        """The second phase, or the only one. Returns the result of whichever version stays."""
        if (first := self.first) is None:
            draft = self._learn(self._method, progress)
            return self._conclude(self._after_step_down(draft, progress) or draft)[1]
        best = first
        if self._trains_prompts() and (trained := self._learn(self._method, progress)).method == self._method:
            best = trained
        best, home = self._after_step_down(best, progress) or best, self._store.home
        for caution in (each for each in best.origin.cautions if each not in first.origin.cautions):
            log.warning("%s", caution)
        with home.changing():
            edits = _edits_since(home, first)
            if best is not first and edits is None:
                log.warning("The trained prompts are not used: the active version changed while they were learned.")
            elif best is not first and edits is not None and self._is_wanted(best):
                return self._result(_activate_with_edits(home, best, first, edits), True)
        return self._result(first, True)

    def can_be_replaced(self) -> bool:
        """Whether nothing but corrections and renamings builds on it, so that a new run can take its place."""
        return _edits_since(self._store.home, self.first or self._base) is not None

    def _frame(self, progress: Progress) -> None:
        """Put the pictures in one place. A first lesson also chooses the part that is read."""
        self._shots.show_scene()
        if self._is_first() and self._settings.find_region:
            self.start, self._shots = with_found_region(
                self.start, self._shots, self._store.bench(self.start, progress)
            )
        elif self._lesson.afresh and self._shots.can_be_cut_again:
            self.start = replace(self.start, found_region=None)
        self._shots = self._shots.cut_as(self.start.cut)
        if self._held_out and self._lesson.is_left_over:
            whole = self.start.cut._replace(part=None)
            self._held_out = self._held_out.cut_as(whole).apart_from(self._shots.cut_as(whole))
        self._held_out = self._held_out and self._held_out.cut_as(self.start.cut)

    def _is_first(self) -> bool:
        """Or as good as: it teaches the only domain whole, after its region changed. A new part spoils any other."""
        start, framing = self.start, self._shots.framing
        is_only_domain = start.domains == [known_spelling(start, self._lesson.domain)]
        is_whole = is_only_domain and len(self._shots.present) == len(start.classes)
        is_stale = len(framing.watched) == 1 and start.stale_domains(framing.watched, framing.known_rotation)
        return not start.lessons or bool(is_whole and is_stale)

    def _learn(self, method: str, progress: Progress) -> Version:
        lesson, start, base, held_out = self._lesson, self.start, self._base, self._held_out
        bench, domain = self._store.bench(self.start, progress), known_spelling(start, lesson.domain)
        learned = learn(start, domain, self._shots, METHODS[method], self._settings, bench, held_out, self._threshold)
        origin, runtime = learned.draft.origin, self._store.encoder(start).runtime
        self._ran |= {SUMS_ONLY: runtime, method: bench.choice or runtime}
        self._learned[origin.method], before = learned, origin.before
        is_other_start = (lesson.afresh or start.cut != base.cut) and not base.head.linear.is_empty
        if held_out and is_other_start and held_out.can_be_cut_again:  # "before" is what its owner had
            before = percent(are_right(judged_pictures(base, held_out, bench, self._threshold), held_out))
        action = "start afresh" if lesson.afresh else "learn" if lesson.new_class is None else "add class"
        return replace(learned.draft, origin=msgspec.structs.replace(origin, action=action, before=before))

    def _advised(self, result: LearnResult, progress: Progress) -> LearnResult:
        """By the pictures that were given to check with, or else by its own shots."""
        if not result.activated:
            return result
        version, score = self._store.home.read(result.version), result.report
        if self._held_out and (checked := self._learned[result.method].checked):
            score = Score.of(checked_answers(checked, self._held_out, version.class_names), version.class_names)
        may_gain = score and score.mistakes and self._settings.find_region and not self._is_first()
        tighter = tighter_region(self.start, self._shots, self._store.bench(self.start, progress)) if may_gain else None
        return replace(result, advice=advice_for(version, result.domain, score, tighter, self._lesson.flags or Flags()))

    def _after_step_down(self, draft: Version, progress: Progress) -> Version | None:
        """If FP32 labels the shots otherwise, the classifier runs in FP32 from now on, and learns the lesson in it."""
        store = self._store
        if not self._is_wanted(draft) or not self._is_reduced():
            return None
        encoders = store.encoder(draft), reference_encoder(draft.backbone, store.engine.device_config)
        compared = evenly(len(self._shots), _MOST_COMPARED)

        def shares(indices: Array) -> tuple[Array, Array]:
            """[shots, classes] in this engine, and in FP32."""
            progress("Comparing with FP32", 0, len(indices))
            answers = (answer(draft, encoder, self._shots.batch(indices)) for encoder in encoders)
            found, exact = (np.array([[*each.prediction.probabilities.values()] for each in own]) for own in answers)
            progress("Comparing with FP32", len(indices), len(indices))
            return found, exact

        if np.allclose(*shares(compared[evenly(len(compared), _FIRST_COMPARED)]), atol=_TIE / 2):
            return None
        both, rows = shares(compared), np.arange(len(compared))
        gaps = [one.max(axis=1) - one[rows, other.argmax(axis=1)] for one, other in (both, both[::-1])]
        differences = int((np.maximum(*gaps) >= _TIE).sum())
        if not differences:
            return None
        runtime, marker = encoders[0].runtime, store.home.step_down_path
        reason = (
            f"{runtime.engine} {runtime.precision} labelled {differences} of {len(compared)} shots of "
            f"{draft.origin.domain!r} differently from FP32."
        )
        log.warning("%s This classifier runs in FP32 from now on, until you delete %s.", reason, marker)
        _built_before_anyone_is_sent_to_it = shared_encoder(draft.backbone, store.engine.in_fp32(), draft.graph)
        with locked(store.home.path):
            write_atomically(marker, f"{reason}\n".encode())
        for shots in filter(None, (self._shots, self._held_out)):
            shots.seen.clear()
        return self._learn(draft.origin.method or self._method, progress)

    def _conclude(self, draft: Version) -> tuple[Version, LearnResult]:
        home, base = self._store.written_home(), self._base
        with home.changing():
            edits = _edits_since(home, base) if self._is_wanted(draft) else None
            activated = edits is not None and (not edits or _same_classes(draft, base))
            stored = _activate_with_edits(home, draft, base, edits or []) if activated else home.store(draft)
        for caution in stored.origin.cautions:
            log.warning("%s", caution)
        result = self._result(stored, activated)
        if self._is_wanted(draft) and not activated:
            result.objections.append(f"Version {base.number}, which it learned from, is no longer the active one.")
        return stored, result

    def _is_wanted(self, draft: Version) -> bool:
        objections = draft.origin.objections
        return not objections or (self._lesson.force and NOT_FINITE not in objections)

    def _trains_prompts(self) -> bool:
        is_plain = self.first is not None and self.first.stops_early
        return self._method == DEFAULT_METHOD and not is_plain and has_prompts_to_try(self.start, self._shots)

    def _is_reduced(self) -> bool:
        return self._store.encoder(self.start).runtime.precision != "fp32"

    def _result(self, stored: Version, activated: bool) -> LearnResult:
        origin = stored.origin
        assert origin.domain and origin.method
        ran, name_of = self._ran[origin.method], self._names.__getitem__ if self._names else self._shots.describe
        answers, suspects = answers_and_suspects(self._learned[origin.method], self._shots, name_of)
        return LearnResult(
            *(stored.number, origin.domain, origin.method, stored.backbone.name, ran.engine, ran.precision, ran.device),
            images=len(self._shots),
            seconds=round(time.monotonic() - self._started, 2),
            activated=activated,
            before=origin.before,
            after=origin.after,
            checked_images=len(self._held_out or ()),
            objections=list(origin.objections),
            swapped=[list(pair) for pair in origin.swapped],
            cautions=list(origin.cautions),
            answers=answers,
            suspects=suspects,
            costs=origin.costs,
            report=Score.of(answers, self.start.class_names, stored.number) if answers else None,
            found_region=stored.found_region,
        )


def _untaught(home: Home, active: Version) -> Version:
    """A version with today's classes that has learned nothing, in the active one's place."""
    with suppress(DamagedError):
        first = home.read(home.numbers()[0]) if home.exists() else active
        texts = [[(entry.id, entry.text) for entry in version.classes] for version in (first, active)]
        if not (first.lessons or first.corrections) and texts[0] == texts[1]:
            return replace(first, number=active.number, classes=active.classes, next_class_id=active.next_class_id)
    from edge_fsdil.learning.first_version import first_version

    made = first_version(active.class_names, active.backbone.name, active.backbone.image_size)
    return replace(made, number=active.number)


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
    are_small = all(
        edit.origin.action in (CORRECTION, DROPPING, RENAMING) and _same_classes(edit, base) for edit in edits
    )
    return edits if are_small else None


def _same_classes(one: Version, other: Version) -> bool:
    return one.class_ids.tolist() == other.class_ids.tolist()


def _activate_with_edits(home: Home, draft: Version, base: Version, edits: list[Version]) -> Version:
    """Each edit is made again as a version of its own, so that `rollback` undoes them in the owner's order."""
    stored = newest = home.store(draft)
    for before, after in pairwise([base, *edits]):
        child = replace(label_set.child_of(newest, after.origin.action), origin=after.origin, classes=after.classes)
        newest = home.store(carried_corrections(child, before, after))
    home.point_at(newest)
    return stored
