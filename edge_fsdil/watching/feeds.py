"""What feeds the frame loop: its classifiers, cameras and views, kept in step with edits and lost cameras."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from edge_fsdil.answering import Answer
from edge_fsdil.cameras.camera import Camera
from edge_fsdil.cameras.scene import Position
from edge_fsdil.core.arrays import Array
from edge_fsdil.core.errors import EdgeFsdilError, as_ours
from edge_fsdil.engines.encoder import Encoder
from edge_fsdil.pictures.frame import Frame
from edge_fsdil.site.config import Setup, View
from edge_fsdil.versions.store import Home
from edge_fsdil.versions.version import Version
from edge_fsdil.watching.states import NOT_ASKED, PAUSED, Debouncer, Drift, Reading, StateTable

FOLLOW_SECONDS = 0.25  # edits are noticed this often
_GOLDEN_RATIO = 0.618034
_RETRY_SECONDS = 30.0  # for a classifier that cannot run

log = logging.getLogger(__name__)


class Judge(NamedTuple):
    """A classifier as it was when a frame was taken, so that an answer never mixes two versions."""

    version: Version
    encoder: Encoder


class Judges:
    """The classifiers that it runs. One that is empty, broken or still being built holds up no other."""

    def __init__(self, table: StateTable) -> None:
        self.table = table
        self.troubles: dict[str, EdgeFsdilError] = {}  # by classifier that cannot run
        self._open_at: dict[str, float] = {}  # by classifier: when to try again; never, while it is being opened

    def is_opening(self, name: str) -> bool:
        return self._open_at.get(name) == math.inf and name not in self.troubles

    def get(self, name: str, home: Path) -> Judge | None:
        """None while its home is empty or broken, or its engine is being built."""
        with suppress(EdgeFsdilError):
            if (store := self.table.site.store(home)).is_open:
                judge = Judge(version := store.version(), store.encoder(version))
                self.troubles.pop(name, None)
                return judge
        if time.monotonic() >= self._open_at.get(name, 0) and _is_started(home):
            self._open_at[name] = math.inf
            threading.Thread(target=self._open_engine, args=(name, home), name="engine", daemon=True).start()
        return None

    def open_all(self) -> None:
        """Raises if there are classifiers and none of them can run."""
        homes = {name: home for name, home in self.table.setup.homes.items() if _is_started(home)}
        for name, home in homes.items():
            self._open_engine(name, home, quietly=len(homes) == 1)
        if homes and self.troubles.keys() == homes.keys():
            raise next(iter(self.troubles.values()))

    def _open_engine(self, name: str, home: Path, quietly: bool = False) -> None:
        try:
            store = self.table.site.store(home)
            runtime = store.encoder(store.version()).runtime
            log.info("Running %s%s.", "" if len(self.table.setup.homes) == 1 else f"{name!r} on ", runtime)
        except Exception as failure:  # of any kind, or it would be opening for ever
            error = as_ours(failure)
            if not quietly and name not in self.troubles:
                log.warning("The classifier %r cannot run, so its views are unknown. %s", name, error)
            self.troubles[name], self._open_at[name] = error, time.monotonic() + _RETRY_SECONDS
        else:
            self.troubles.pop(name, None)
            self._open_at.pop(name, None)


def _is_started(home: Path) -> bool:
    """One that cannot be looked into counts, so that opening it says why."""
    with suppress(EdgeFsdilError):
        return Home(home).exists()
    return True


class Arrival(NamedTuple):
    """A frame, as all of its camera's views get it."""

    frame: Frame
    source: str
    clock: float  # seconds: a recording's own, or the monotonic clock
    taken: float  # on the monotonic clock
    longest_reuse: float  # the seconds for which an unchanged view may keep its answer
    camera_fps: float | None = None
    is_asked: bool = False  # by a "look now"


class Look(NamedTuple):
    """One judging of a view."""

    arrival: Arrival
    judge: Judge
    thumbnail: Array | None = None
    is_refresh: bool = False  # nothing has changed, but the last answer is getting old
    answer: Answer | None = None  # one that waits with an answer is to have that answer's crop judged again


class Track:
    """One view over time."""

    def __init__(self, view: View, place: int) -> None:
        self.view, self.debouncer, self.drift = view, Debouncer(), Drift()
        # Of `longest_reuse`, for its first answer to a scene. It differs by place, so that refreshes do not queue up.
        self.first_reuse = 1 - place * _GOLDEN_RATIO % 1 / 2
        self.last: Look | None = None
        self.is_reported = False  # whether the table has had a reading since the start, or since the camera was lost


class Feed:
    """The views of one source of frames. It takes no new frame until each of them has had its answer for the last."""

    def __init__(self) -> None:
        self.tracks: list[Track] = []
        self.waiting: dict[Track, Look] = {}  # for the engine, in order
        self.frames_taken = 0
        self.last_turn = 0.0  # when it last led a batch

    def track(self, views: list[View], known: Iterable[Track]) -> None:
        """A view goes on with its `known` track, unless it is now judged otherwise."""
        by_view = {_judged_as(track.view): track for track in known}
        self.tracks = [by_view.get(_judged_as(view)) or Track(view, place) for place, view in enumerate(views)]
        self.waiting = {track: look for track, look in self.waiting.items() if track in self.tracks}


class CameraFeed(Feed):
    def __init__(self, camera: Camera, position: Position) -> None:
        super().__init__()
        self.camera, self.position = camera, position
        self.frame: Frame | None = None  # the last that was taken, which its views' latest readings are of
        self.is_reported_lost = False

    @property
    def has_new_frame(self) -> bool:
        return self.camera.latest not in (None, self.frame)


class Feeds:
    """The site's open cameras. Its methods give the readings that no frame will bring."""

    def __init__(self, table: StateTable, judges: Judges, only: str | None, on_news: Callable[[], None]) -> None:
        """`only` names the one camera to open. Each calls `on_news` from its threads."""
        self._table, self._judges, self._only, self._on_news = table, judges, only, on_news
        self.by_camera: dict[str, CameraFeed] = {}  # an edit replaces the whole dictionary, so any thread may read it
        self.is_served = False  # only then can a view be asked, and so wait for that
        self._setup: Setup | None = None
        self._versions: dict[str, Version | None] = {}
        self._followed_at = 0.0
        self._closing: list[threading.Thread] = []

    def rests(self, view: View) -> bool:
        return view.paused or (view.look == "asked" and self.is_served)

    def follow(self) -> Iterator[Reading]:
        """Take in edits and new versions, if that is due."""
        if self._table.setup is self._setup and time.monotonic() - self._followed_at < FOLLOW_SECONDS:
            return
        self._table.follow()
        self._followed_at = time.monotonic()
        if (self._table.setup, self._table.versions) != (self._setup, self._versions):
            yield from self.follow_edit()
        for feed in self.by_camera.values():
            if not feed.waiting:
                yield from self._follow_resting(feed)

    def follow_edit(self) -> list[Reading]:
        """Cameras and views that it left alone keep their connections and their states."""
        setup, self._versions = self._table.setup, self._table.versions
        spare, feeds = list(self.by_camera.values()), {}
        known = [track for feed in spare for track in feed.tracks]
        # By the table, since a pause may have come and gone between two steps.
        paused = {name for name, row in self._table.rows.items() if row.state.reason == PAUSED.reason}
        resting = paused | {track.view.name for track in known if self.rests(track.view)}
        known = [track for track in known if track.view.paused or track.view.name not in paused]
        for name in (name for name in setup.cameras if self._only in (None, name)):
            feed = feeds[name] = self._feed_for(setup, name, spare)
            views = setup.views_of(name)
            feed.track(views, known)
            feed.camera.schedule.set_idle(self.is_served and bool(views) and all(map(self.rests, views)))
            if any(view.name in resting and not self.rests(view) for view in views):
                feed.camera.schedule.restart()  # however low its `fps`, a view that resumes has a state at once
        self._release(spare)
        self._setup, self.by_camera = setup, feeds
        lost = (track for feed in feeds.values() if feed.is_reported_lost for track in feed.tracks)
        return [self._lose(track) for track in lost if track not in known]

    def follow_loss(self, feed: CameraFeed) -> list[Reading]:
        """Tells once of a camera that is lost. To whoever is served, so is a recording that has ended."""
        camera = feed.camera
        if feed.is_reported_lost or not (camera.is_lost or (self.is_served and camera.ended)):
            return []
        feed.is_reported_lost = True
        if camera.is_lost:
            cause = camera.trouble or f"The camera {camera.address} gives no frames."
            log.warning("%s%s", cause, "" if camera.ended else " Trying again for as long as it takes.")
        else:
            log.info("The video %s has ended.", camera.address)
        return list(map(self._lose, feed.tracks))

    def close(self) -> None:
        self._release(self.by_camera.values())
        for thread in self._closing:
            thread.join()

    def _feed_for(self, setup: Setup, name: str, spare: list[CameraFeed]) -> CameraFeed:
        """A new one, unless one with the same settings can be taken out of `spare`."""
        kept = next((feed for feed in spare if feed.camera.settings == setup.cameras[name]), None)
        position = kept.position if kept else Position(setup.scene(name), name)
        versions = [self._versions.get(view.classifier) for view in setup.views_of(name)]
        is_taught = any(version and version.lessons for version in versions)
        position.watch(setup.scene(name), name, has_views=bool(versions), may_begin=is_taught)
        if kept:
            spare.remove(kept)
        return kept or CameraFeed(Camera(setup.cameras[name], self._on_news, position.steady), position)

    def _follow_resting(self, feed: CameraFeed) -> Iterator[Reading]:
        """A view that rests says so once. One that was asked shows what a new version makes of its last picture."""
        for track in (track for track in feed.tracks if self.rests(track.view)):
            view, last, version = track.view, track.last, self._versions.get(track.view.classifier)
            if not track.is_reported and (view.paused or (feed.frame and not feed.is_reported_lost)):
                track.is_reported = True
                yield replace(self._table.unavailable(view), held=PAUSED if view.paused else NOT_ASKED)
            elif last and last.answer and version and version.number != last.judge.version.number:
                judge, crop = self._judges.get(view.classifier, view.home), last.answer.crop
                if judge and crop.fits(crop.region, judge.version.cut):
                    frame = replace(last.arrival.frame, time=time.time())
                    again = last.arrival._replace(frame=frame, taken=time.monotonic())
                    feed.waiting[track] = Look(again, judge, answer=last.answer)
                elif judge:
                    track.last, track.is_reported = None, False

    def _lose(self, track: Track) -> Reading:
        runtime = track.last.judge.encoder.runtime if track.last else None
        track.last, track.debouncer, track.is_reported = None, Debouncer(), track.view.paused
        track.drift.pause()
        return replace(self._table.unavailable(track.view), runtime=runtime, drift=track.drift.is_lasting)

    def _release(self, feeds: Iterable[CameraFeed]) -> None:
        """A camera that hangs takes seconds to close."""
        self._closing = [thread for thread in self._closing if thread.is_alive()]
        for feed in feeds:
            thread = threading.Thread(target=feed.camera.close, name="closing", daemon=True)
            thread.start()
            self._closing.append(thread)


def _judged_as(view: View) -> View:
    """Without the keys that only say how its state is published."""
    return msgspec.structs.replace(view, picture=False, device_class=None, on_class=None)
