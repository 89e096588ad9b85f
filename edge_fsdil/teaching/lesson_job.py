"""The page's lesson, in the background. Its second phase runs in a child, whose crash and memory stay there."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from edge_fsdil.api import Classifier
from edge_fsdil.classifier.classifier import ConflictError
from edge_fsdil.classifier.lesson import LearnResult, Lesson, LessonRun
from edge_fsdil.core.child import Child, KilledError, Send
from edge_fsdil.core.errors import EdgeFsdilError, as_ours
from edge_fsdil.core.files import write_atomically
from edge_fsdil.teaching.held import HeldPicture, HeldPictures
from edge_fsdil.watching.priority import LEARNING, lower_priority
from edge_fsdil.watching.states import Edit

MARKER_FILE = "lesson-in-progress.json"  # so that the next start can tell what became of a lesson
LAST_FILE = "last-lesson.json"  # what it found, without any picture
_STOP_SECONDS = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobStatus:
    status: Literal["idle", "running", "done", "failed"] = "idle"
    stage: str | None = None
    done: int = 0
    total: int = 0
    error: str | None = None
    warnings: tuple[str, ...] = ()
    classifier: str | None = None
    domain: str | None = None
    phase: Literal["statistics", "refining"] | None = None
    results: dict[str, LearnResult] = field(default_factory=dict)  # so far, by classifier
    lost: bool = False  # the service stopped during the lesson
    lesson_id: int | None = None  # among its version's, once that is active


class _Marker(msgspec.Struct):
    domain: str
    is_answering: bool


class _Taught(NamedTuple):
    classifier: Classifier
    lesson: Lesson  # without its pictures
    shots: list[HeldPicture]
    run: LessonRun


class LessonJob:
    def __init__(self, folder: Path, held: HeldPictures) -> None:
        self._marker_path, self._last_path = folder / MARKER_FILE, folder / LAST_FILE
        self._held, self._lock = held, threading.Lock()
        self._thread: threading.Thread | None = None
        self._child: Child | None = None
        self._is_skipping = self._is_stopping = False
        self._replaceable: dict[Path, tuple[set[int], LessonRun]] = {}  # by home: shots, and the run that learned them
        self._last: _Taught | None = None  # if it has suspects, or would gain by a tighter region
        self._changed: set[int] = set()  # shots that were moved or dropped while they were being learned
        self._learning: set[int] = set()
        self.latest: JobStatus = self._lost_lesson() or _read(self._last_path, JobStatus) or JobStatus()
        held.table.on_edit.append(self._on_edit)

    def is_running(self) -> bool:
        return self.latest.status == "running"

    def is_in_use(self) -> bool:
        """Whether the last lesson is its classifier's newest. Corrections and renamings leave it so."""
        version = self._held.table.versions.get(self.latest.classifier or "")
        return bool(version and version.lessons and self.latest.lesson_id in version.lessons[-1].ids)

    def overview(self) -> dict[str, Any]:
        """The status without each shot's answer, which is too much to copy five times a second."""
        latest = self.latest
        brief = replace(latest, results={name: result.without_answers() for name, result in latest.results.items()})
        return asdict(brief) | {"in_use": self.is_in_use(), "has_shots": self._last is not None}

    def start(self, classifier: Classifier, lesson: Lesson) -> JobStatus:
        """From the classifier's held shots, which go once they are learned. Refused ones stay, to be put right."""
        with self._lock:
            self.require_idle()
            shots = [shot for shot in self._held.shots if shot.classifier == classifier.name]
            return self._start(classifier, lesson, shots)

    def suspect(self, number: int) -> HeldPicture:
        """A shot of the last lesson."""
        for shot in self._last.shots if self._last else ():
            if shot.id == number:
                return shot
        raise _shots_gone()

    def amend(self, labels: Mapping[int, str | None], afresh: bool = False) -> JobStatus:
        """Learn the last lesson again, in its place, with these of its shots relabelled or, for None, dropped."""
        with self._lock:
            self.require_idle()
            changed = {number: replace(self.suspect(number), label=label) for number, label in labels.items()}
            if not (changed or afresh):
                raise EdgeFsdilError("No shot was changed.", "Relabel or drop one first.")
            if not self._last:
                raise _shots_gone()
            classifier, lesson, shots, run = self._last
            if not run.can_be_replaced():
                raise ConflictError(
                    "The classifier has changed since that lesson.", "Go back to its version first, or teach it again."
                )
            names = dict(zip(run.start.class_ids.tolist(), run.start.class_names, strict=True))
            renamed = {names.get(entry.id): entry.name for entry in classifier.store.version().classes}
            shots = [changed.get(shot.id) or replace(shot, label=renamed.get(shot.label)) for shot in shots]
            shots = self._held.add_shots([shot for shot in shots if shot.label is not None])
            self._held.drop(changed.keys() - {shot.id for shot in shots})
            if run.first:
                self._replaceable[classifier.home] = {shot.id for shot in shots}, run
            return self._start(classifier, replace(lesson, afresh=afresh or (lesson.afresh and not run.first)), shots)

    def follow_change(self, numbers: Collection[int]) -> None:
        """Of shots, under the table's lock. A lesson that has them begins again, in its own place."""
        if changed := self._learning.intersection(numbers):
            self._changed |= changed
            self.skip()

    def skip(self) -> None:
        """Train no more prompts: what the sums have learned stays."""
        self._is_skipping = True
        if child := self._child:
            child.kill()

    def close(self) -> None:
        """For the end of the process. The next start tells of a lesson that this cuts short."""
        self._is_stopping = True
        self.skip()
        if self._thread:
            self._thread.join(_STOP_SECONDS)

    def require_idle(self) -> None:
        if self.is_running():
            raise ConflictError("It is learning already.", "Wait for that to end.")

    def _on_edit(self, edit: Edit) -> None:
        if self.is_running() and self.latest.lesson_id is not None and not self.is_in_use():  # it was rolled back
            self.skip()

    def _start(self, classifier: Classifier, lesson: Lesson, shots: list[HeldPicture]) -> JobStatus:
        taught = self._prepared(classifier, lesson, shots)
        started = self.latest
        self._thread = threading.Thread(target=self._run, args=[taught], name="lesson", daemon=True)
        self._thread.start()
        return started

    def _prepared(self, classifier: Classifier, lesson: Lesson, shots: list[HeldPicture]) -> _Taught:
        if not shots:
            raise EdgeFsdilError("There are no shots to learn from.", "Capture some of each class first.")
        pictures, names = defaultdict(list), defaultdict(list)  # by class
        for shot in shots:
            pictures[str(shot.label)].append(shot.crop)
            names[str(shot.label)].append(str(shot.id))
        full = replace(lesson, pictures=dict(pictures), names=dict(names))
        numbers = {shot.id for shot in shots}
        # The shots of a lesson that failed half-way or is amended are in the sums, and must not count twice.
        earlier, replaced = self._replaceable.get(classifier.home, (set(), None))
        self._is_skipping, self._learning, self._changed = False, numbers, set()
        run = classifier.prepare(full, replaced if earlier & numbers else None)
        self._mark(lesson.domain, is_answering=False)
        self._last = None
        self.latest = JobStatus(
            "running", "Starting", classifier=classifier.name, domain=lesson.domain, phase="statistics"
        )
        return _Taught(classifier, lesson, shots, run)

    def _run(self, taught: _Taught) -> None:
        try:
            while shots := self._learn(taught):
                taught = self._prepared(taught.classifier, replace(taught.lesson, afresh=False), shots)
        except Exception as error:
            if self._is_stopping:
                return
            message = str(as_ours(error))
            if first := taught.run.first:
                message += f" Version {first.number}, from the sums alone, answers meanwhile."
            log.warning("%s", message, exc_info=not isinstance(error, EdgeFsdilError))
            self._take_in({"error": message})
        self._learning = set()
        self._unmark()
        self._take_in({"status": "failed" if self.latest.error else "done", "phase": None})

    def _learn(self, taught: _Taught) -> list[HeldPicture]:
        """Returns the shots with which to learn it again, if some were changed meanwhile."""
        (classifier, _, shots, run), numbers = taught, self._learning

        def on_first(result: LearnResult) -> None:
            run.first = classifier.store.home.read(result.version)  # the child may have put another in its place
            self._replaceable[classifier.home] = numbers, run
            self._held.table.follow()
            self._take_in({"lesson_id": run.first.lessons[-1].ids[0]})
            self._mark(result.domain, is_answering=True)
            self._take_in(result)

        with LEARNING.running(), _reporting(self._take_in):
            result = run.teach(self._advance, on_first, self._finish_in_child)
        on_first(result) if result.activated else self._take_in(result)
        self._last = taught if result.suspects or any(step.kind == "region" for step in result.advice) else None
        if not result.activated:
            return []
        with self._held.table.lock:
            if self._changed and run.can_be_replaced():
                if shots := [shot for shot in self._held.shots if shot.id in numbers]:
                    return shots
                classifier.store.rollback(only_from=result.version)
            self._held.drop(numbers - self._changed)
        del self._replaceable[classifier.home]
        kept = replace(self.latest, status="idle", phase=None, results={classifier.name: result.without_answers()})
        with suppress(EdgeFsdilError):  # a full disk takes nothing from the lesson
            write_atomically(self._last_path, msgspec.json.encode(kept))
        return []

    def _finish_in_child(self, run: LessonRun) -> LearnResult:
        self._child = child = Child(f"{__name__}:finish_lesson", run, "Learning")
        lower_priority(child.pid)  # from here, so that even its imports hold up no frame
        if self._is_skipping:
            child.kill()
        self._take_in({"phase": "refining", "stage": "Starting", "done": 0, "total": 0})
        try:
            for message in child.messages(object):
                log.warning("%s", message) if isinstance(message, str) else self._take_in(message)
        except KilledError as error:
            if self._is_stopping or not self._is_skipping:
                raise
            if not self.latest.results:
                raise EdgeFsdilError("Learning was cancelled.", "The shots are kept.") from error
        finally:
            self._child = None
        return next(iter(self.latest.results.values()))

    def _advance(self, stage: str, done: int, total: int) -> None:
        if self._is_stopping:
            raise EdgeFsdilError("The service is stopping.", "Teach the lesson again.")
        self._take_in({"stage": stage, "done": done, "total": total})

    def _take_in(self, message: Any) -> None:
        """A warning's text, a result, or fields of the status."""
        latest = self.latest
        if isinstance(message, str):
            message = {"warnings": tuple(dict.fromkeys((*latest.warnings, message)))}
        elif isinstance(message, LearnResult):
            if message.version not in [result.version for result in latest.results.values()]:
                state = "active" if message.activated else "not active"
                log.info("Learned %r as version %d, which is %s.", message.domain, message.version, state)
            message = {"results": {latest.classifier: message}}
        self.latest = replace(self.latest, **message)

    def _mark(self, domain: str, is_answering: bool) -> None:
        write_atomically(self._marker_path, msgspec.json.encode(_Marker(domain, is_answering)))

    def _unmark(self) -> None:
        with suppress(OSError):
            self._marker_path.unlink()

    def _lost_lesson(self) -> JobStatus | None:
        if (marker := _read(self._marker_path, _Marker)) is None:
            return None
        self._unmark()
        error = f"The service stopped during the lesson {marker.domain!r}, and its shots were lost. " + (
            "What the sums had learned from them is kept; only the training of the prompts did not finish."
            if marker.is_answering
            else "Take them again."
        )
        log.warning("%s", error)
        return JobStatus("failed", error=error, domain=marker.domain, lost=True)


def _read(path: Path, kind: type) -> Any:
    with suppress(OSError, msgspec.MsgspecError):
        return msgspec.json.decode(path.read_bytes(), type=kind)
    return None


def _shots_gone() -> ConflictError:
    return ConflictError("That lesson's shots are gone.", "If a label was wrong, undo the lesson and teach it again.")


def finish_lesson(run: LessonRun, send: Send) -> None:
    """In the child. Sends what `_take_in` takes, and last the result."""
    lower_priority()
    logging.getLogger("edge_fsdil").setLevel(logging.INFO)
    with _reporting(send):
        send(run.finish(lambda stage, done, total: send({"stage": stage, "done": done, "total": total})))


def add_class(classifier: Classifier, name: str) -> None:
    """`Classifier.name_class`, without bringing a text tower's PyTorch into this process."""
    if classifier.store.version().backbone.has_text:
        list(Child(f"{__name__}:name_class", (classifier.store, name), "Adding the class").messages(object))
    else:
        classifier.store.name_class(name)


def name_class(order: tuple[Any, str], send: Send) -> None:
    order[0].name_class(order[1])


@contextmanager
def _reporting(send: Callable[[Any], None]) -> Iterator[None]:
    """What this thread logs is sent on: a warning as its text, and anything else as the stage."""
    thread, logger = threading.get_ident(), logging.getLogger("edge_fsdil")

    class Reporter(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread:
                text = record.getMessage()
                send(text if record.levelno >= logging.WARNING else {"stage": text, "done": 0, "total": 0})

    logger.addHandler(handler := Reporter(logging.INFO))
    try:
        yield
    finally:
        logger.removeHandler(handler)
