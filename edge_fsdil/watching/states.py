"""From one prediction per frame to a view's state, and the one table of states that everything else subscribes to."""

import logging
import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

from msgspec import structs
from typing_extensions import TypedDict  # before Python 3.12, pydantic reads only this one

from edge_fsdil.answering import Prediction
from edge_fsdil.core.arrays import Array
from edge_fsdil.core.names import name_key, quoted
from edge_fsdil.engines.encoder import Runtime
from edge_fsdil.pictures.crops import Crop
from edge_fsdil.site.config import Setup, View
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.versions.version import Version

_SETTLED_SHARE = 0.8
# Seconds, where no `hold` is set. Something that passes is seen for a moment, and unknown as it comes and goes.
_CLASS_HOLD, _UNKNOWN_HOLD = 0.3, 2.0
_LEAST_DOUBTS = 5  # a slow camera needs a few frames to settle, however long they take
UNSETTLED = "changing too often"
_TOLD = ("label", "best", "confidence", "probabilities", "novelty", "entropy", "untaught")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class State:
    label: str | None
    available: bool = True
    reason: str | None = field(default=None, compare=False)  # why it has no label
    began: float = field(default=0.0, compare=False)  # when it was first seen, by the clock of its frames

    @property
    def name(self) -> str:
        return self.label or ("unknown" if self.available else "unavailable")


UNKNOWN, UNAVAILABLE = State(None), State(None, available=False)
PAUSED = State(None, available=False, reason="paused")
NOT_ASKED = State(None, reason="not asked yet")
Essence = tuple[State, str | None, int, bool]


class Debouncer:
    """A state is announced once it has filled most of the last `hold` seconds, so a stray frame restarts nothing."""

    def __init__(self) -> None:
        self.state = UNAVAILABLE
        self._recent: deque[tuple[float, State]] = deque()
        self._doubts, self._doubted_since = 0, 0.0  # frames in a row that were not the state

    @property
    def is_steady(self) -> bool:
        return not self._doubts

    def update(self, seen: State, now: float, hold: float | None) -> State:
        # The last state must not outlive the camera, and after that there is no state to protect.
        if not seen.available or not self.state.available:
            self._recent.clear()
            hold = 0
        longest = _UNKNOWN_HOLD if hold is None else hold
        if hold is None:
            hold = _CLASS_HOLD if seen.label else _UNKNOWN_HOLD
        self._recent.append((now, seen))
        while len(self._recent) > 1 and self._recent[1][0] <= now - longest:
            self._recent.popleft()
        first = max(bisect_right(self._recent, now - hold, key=itemgetter(0)) - 1, 0)
        began, oldest = self._recent[first]
        window = [state for _, state in islice(self._recent, first, None)]
        if oldest == seen and began <= now - hold and window.count(seen) >= _SETTLED_SHARE * len(window):
            if seen != self.state:
                self.state = replace(seen, began=began)
            elif seen.reason != self.state.reason and all(state.reason == seen.reason for state in window):
                self.state = replace(self.state, reason=seen.reason)
        if not self._doubts:
            self._doubted_since = now
        self._doubts = 0 if seen == self.state else self._doubts + 1
        if self._doubts >= _LEAST_DOUBTS and now - self._doubted_since > 2 * longest and self.state.label:
            # Nothing has settled, and what was announced is no longer seen.
            self.state = State(None, reason=UNSETTLED, began=self._doubted_since)
        return self.state


class Drift:
    """It lasts from when pictures have stayed unfamiliar for a while until they were familiar for as long."""

    def __init__(self) -> None:
        self.is_lasting = False
        self._seconds = 0.0  # for which they were unfamiliar, less those for which they were familiar
        self._last: float | None = None

    def update(self, is_unfamiliar: bool, now: float, patience: float) -> None:
        elapsed = 0.0 if self._last is None else now - self._last
        self._last = now
        self._seconds = min(max(self._seconds + (elapsed if is_unfamiliar else -elapsed), 0), patience)
        if is_unfamiliar and self._seconds == patience:
            self.is_lasting = True
        elif not is_unfamiliar and self._seconds == 0:
            self.is_lasting = False

    def pause(self) -> None:
        self._last = None


@dataclass(frozen=True, eq=False)
class Reading:
    view: str
    camera: str
    classifier: str
    source: str  # the camera's address without its password, or the file
    time: float  # Unix seconds
    version: int
    held: State  # after `hold`
    frame: int | None = None
    offset: float | None = None  # seconds into a recording
    prediction: Prediction | None = None  # None while the camera is unavailable, or the classifier's home is empty
    runtime: Runtime | None = None
    latency_ms: float | None = None
    camera_fps: float | None = None
    reused: bool = False  # the view was unchanged, so the engine did not run
    drift: bool = False  # its pictures have long been unlike anything learned
    crop: Crop | None = field(default=None, repr=False)  # the picture that the prediction was made from
    signature: Array | None = field(default=None, repr=False)  # a unit vector that is alike for crops that look alike
    asked: bool = False  # it answers a "look now"

    @property
    def state(self) -> str:
        """A class, "unknown" or "unavailable"."""
        return self.held.name

    @property
    def available(self) -> bool:
        return self.held.available

    @property
    def label(self) -> str | None:
        """This frame's own class, or None when it cannot tell."""
        return self.prediction.label if self.prediction else None

    @property
    def reason(self) -> str | None:
        """Why the state is no class, or else why this frame has none."""
        return self.held.reason or (self.prediction.reason if self.prediction else None)

    def as_json(self) -> dict[str, Any]:
        """A line of `infer --json`."""
        return {
            "view": self.view,
            "camera": self.camera,
            "source": self.source,
            "frame": self.frame,
            "time": self.time,
            "offset": self.offset,
            **{name: getattr(self.prediction, name, None) for name in _TOLD},
            "version": self.version,
            "latency_ms": self.latency_ms,
            "state": self.state,
            "reason": self.reason,
            "available": self.available,
            "camera_fps": self.camera_fps,
            "reused": self.reused,
            "engine": self.runtime and self.runtime.engine,
            "precision": self.runtime and self.runtime.precision,
        }


class ViewState(TypedDict):
    """A view's state as other systems get it."""

    state: str
    label: str | None
    available: bool
    confidence: float | None
    time: float
    version: int
    drift: bool
    view: str
    camera: str
    classifier: str
    reason: str | None
    probabilities: dict[str, float]
    untaught: tuple[str, ...]


class Row(NamedTuple):
    """A view's latest reading, and how it differs from the one before."""

    reading: Reading
    probabilities: dict[str, float]  # while a change is being held back, those of the last frame that showed the state
    previous: State | None = None  # that of the reading before
    since: float | None = None  # when the state began; None until the view has had a reading
    is_news: bool = True  # an event, a new version or drift, or an answer that was asked for

    def followed_by(self, reading: Reading) -> "Row":
        previous, found = None if self.since is None else self.state, reading.prediction
        probabilities = found.probabilities if found else {}
        if found and reading.held == previous and reading.held.label not in (None, found.label):
            probabilities = self.probabilities
        is_news = previous is None or reading.asked or essence(reading) != essence(self.reading)
        return Row(reading, probabilities, previous, self.since if reading.held == previous else reading.time, is_news)

    @property
    def state(self) -> State:
        return self.reading.held

    @property
    def confidence(self) -> float | None:
        return self.probabilities.get(self.state.label or "")

    @property
    def is_new_state(self) -> bool:
        return self.previous != self.state

    @property
    def is_event(self) -> bool:
        """A new state, or a new reason for having no class."""
        return self.previous is None or self.is_new_state or self.previous.reason != self.state.reason

    def as_json(self) -> ViewState:
        reading, state = self.reading, self.state
        return {
            "state": state.name,
            "label": state.label,
            "available": state.available,
            "confidence": self.confidence,
            "time": reading.time,
            "version": reading.version,
            "drift": reading.drift,
            "view": reading.view,
            "camera": reading.camera,
            "classifier": reading.classifier,
            "reason": state.reason,
            "probabilities": self.probabilities,
            "untaught": reading.prediction.untaught if reading.prediction else (),
        }


def essence(reading: Reading) -> Essence:
    """What is worth a message when it changes."""
    return reading.held, reading.held.reason, reading.version, reading.drift


class Edit(NamedTuple):
    """The site or one of its classifiers has changed. The table has what holds now, and this what held before."""

    setup: Setup
    versions: dict[str, Version | None]
    renamed: dict[str, str]  # views: the new name by the old one
    ended: list[str]  # the other views that are gone, or have moved to another camera or classifier


class StateTable:
    """A row for each view. Subscribers are called in order, under `lock`, and must not wait for anything."""

    def __init__(self, site: SiteFolder) -> None:
        self.site, self.lock = site, threading.RLock()
        self.on_row: list[Callable[[Row], object]] = []
        self.on_edit: list[Callable[[Edit], object]] = []
        self.setup = replace(site.setup(), views={})
        self.versions: dict[str, Version | None] = {}  # by classifier
        self.rows: dict[str, Row] = {}  # an edit replaces the whole dictionary, so any thread may go through it
        self.follow()

    def classes(self, classifier: str) -> list[str]:
        return version.class_names if (version := self.versions.get(classifier)) else []

    def is_current(self, name: str, crop: Crop, classifier: str | None = None) -> bool:
        """Whether the view would cut it out like that now."""
        view = self.setup.views.get(name)
        if view is None or (version := self.versions.get(view.classifier)) is None:
            return False
        return crop.fits(view.taught_region, version.cut) and classifier in (None, view.classifier)

    def follow(self) -> None:
        """Take in whatever anyone has changed. A view that is new, or has moved, is unavailable until it is read."""
        with self.lock:
            before, setup = self.setup, self.site.setup()
            versions = {name: self.site.version(home) for name, home in setup.homes.items()}
            if setup is before and versions == self.versions:
                return
            kept = {name: row for name, row in self.rows.items() if _is_about(row.reading, setup.views.get(name))}
            renamed = self._renamed(before, setup)
            edit = Edit(before, self.versions, renamed, [name for name in self.rows if name not in kept | renamed])
            self.setup, self.versions = setup, versions
            self._warn_of_strays(edit)
            self.rows = {name: kept.get(name) or Row(self.unavailable(view), {}) for name, view in setup.views.items()}
            for subscriber in self.on_edit:
                subscriber(edit)

    def record(self, reading: Reading) -> None:
        with self.lock:
            version = self.versions.get(reading.classifier)
            if reading.prediction and reading.version != (version and version.number):
                self.follow()
            if not _is_about(reading, self.setup.views.get(reading.view)):  # a last one from before an edit
                return
            if reading.drift and not self.rows[reading.view].reading.drift:
                self._warn_of_drift(reading)
            row = self.rows[reading.view] = self.rows[reading.view].followed_by(reading)
            for subscriber in self.on_row:
                subscriber(row)

    def unavailable(self, view: View) -> Reading:
        camera, version = self.setup.cameras.get(view.camera), self.versions.get(view.classifier)
        source, number = str(camera.address) if camera else "", version.number if version else 0
        held = PAUSED if view.paused else UNAVAILABLE
        return Reading(view.name, view.camera, view.classifier, source, time.time(), number, held)

    def _warn_of_drift(self, reading: Reading) -> None:
        """Once for a classifier, however many of its views night falls on."""
        if not any(row.reading.drift and row.reading.classifier == reading.classifier for row in self.rows.values()):
            log.warning(
                "The pictures%s have been unlike anything learned for a while. "
                "If the light or the scene has changed, run `edge-fsdil learn`.",
                "" if len(self.rows) == 1 else f" of {reading.view!r}",
            )

    def _warn_of_strays(self, edit: Edit) -> None:
        for name, view in self.setup.views.items():
            strays = _stray_classes(view, self.versions[view.classifier])
            old = edit.setup.views.get(name)
            if strays and strays != (old and _stray_classes(old, edit.versions.get(old.classifier))):
                log.warning(
                    f"The view {name!r} names {quoted(strays)}, which its classifier lacks. Correct that in "
                    f"{self.setup.file}. Until then such a least confidence holds for every class that has none."
                )

    def _renamed(self, before: Setup, after: Setup) -> dict[str, str]:
        """In an edit by hand, a view counts as renamed when one with all of its settings has come in its place."""
        added, renamed = [view for name, view in after.views.items() if name not in before.views], dict[str, str]()
        for name in before.views.keys() - after.views.keys():
            twins = [new.name for new in added if new.name == self.site.renamed.get(name)]
            twins = twins or [new.name for new in added if structs.replace(new, name=name) == before.views[name]]
            if len(twins) == 1 and twins[0] not in renamed.values():
                renamed[name] = twins[0]
        return renamed


def _stray_classes(view: View, version: Version | None) -> list[str]:
    """Those that its settings name and its classifier lacks."""
    named = dict.fromkeys(filter(None, (*view.least_confidence, view.on_class)))
    return [name for name in named if version and name_key(name) not in map(name_key, version.class_names)]


def _is_about(reading: Reading, view: View | None) -> bool:
    return view is not None and (reading.camera, reading.classifier) == (view.camera, view.classifier)


def only_changes(readings: Iterable[Reading]) -> Iterator[Reading]:
    """Each view's first reading, and those with which its state changes."""
    states: dict[str, State] = {}
    for reading in readings:
        if states.get(reading.view) != reading.held:
            states[reading.view] = reading.held
            yield reading


class Lasted(NamedTuple):
    view: str
    state: str
    start: float  # seconds into a recording
    end: float
    seconds: float


def lasted_states(readings: Iterable[Reading]) -> list[Lasted]:
    """Of one recording, the earliest first. A state counts from when it was first seen, not from when it had held."""
    starts: dict[str, list[tuple[float, str]]] = {}
    last = end = 0.0
    for reading in readings:
        own, now = starts.setdefault(reading.view, []), reading.offset or 0.0
        if not own or own[-1][1] != reading.state:
            own.append((max(reading.held.began, own[-1][0]) if own else 0.0, reading.state))
        last, end = (now, 2 * now - last) if now > last else (last, end)  # the last frame lasts as the one before did
    rows = (
        Lasted(view, state, round(start, 2), round(stop, 2), round(round(stop, 2) - round(start, 2), 2))
        for view, own in starts.items()
        for (start, state), (stop, _) in pairwise([*own, (end, "")])
    )
    return sorted((row for row in rows if row.seconds or not end), key=lambda row: row.start)
