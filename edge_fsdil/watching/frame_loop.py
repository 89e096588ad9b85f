"""The frame loop: frames in, from cameras or files; readings out, into the table of states.

A frame is decoded once. Each of its views reuses its last answer if it is unchanged, and otherwise waits for the
engine, in batches. The loop sleeps until a camera, which keeps to its `fps`, has news.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np

from edge_fsdil.cameras.camera import Camera
from edge_fsdil.cameras.lending import Lender
from edge_fsdil.classifier.classifier import answer
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.pictures.frame import Frame
from edge_fsdil.pictures.playback import decoded, listed_files, read_ahead
from edge_fsdil.site.config import Setup, View, choose_name
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.versions.version import Version
from edge_fsdil.watching.capture import remember_camera
from edge_fsdil.watching.judges import Judges
from edge_fsdil.watching.position import Position
from edge_fsdil.watching.priority import EngineShare, inference_running
from edge_fsdil.watching.states import PAUSED, Reading, Row, StateTable
from edge_fsdil.watching.view_tracker import Look, Query, ViewTracker

_FOLLOW_SECONDS = 0.25  # edits are noticed this often

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Feed:
    """One camera's views. It takes no new frame until each of them has had its answer for the last."""

    position: Position
    trackers: list[ViewTracker] = field(default_factory=list)
    waiting: deque[Query] = field(default_factory=deque)
    frame: Frame | None = None
    looks: int = 0
    is_reported_lost: bool = False


class FrameLoop:
    def __init__(self, site: SiteFolder, camera: str | None = None) -> None:
        """`camera` names the only one to watch."""
        self.site, self.table = site, StateTable(site)
        self._only = camera and choose_name(camera, self.table.setup.cameras, "camera")
        self.cameras: dict[str, Camera] = {}
        self._judges = Judges(self.table)
        self.troubles = self._judges.troubles
        self.is_started = self.is_stopped = False
        self._setup: Setup | None = None
        self._versions: dict[str, Version | None] = {}
        self._feeds: dict[str, _Feed] = {}  # by camera, in the order of their turns
        self._news, self._share, self._followed_at = threading.Event(), EngineShare(), 0.0
        self._asked: set[str] = set()  # views; the table's lock guards it
        self._is_served = False  # only then can a view be asked, and so wait for that
        self._closing: list[threading.Thread] = []
        self._resources = ExitStack()
        self.table.on_row.append(self._warn_of_drift)

    def start(self) -> None:
        """Open the engines, which may have to be built, and only then the cameras. `watch` does it if need be."""
        if not self.is_started:
            self._judges.open_all()
            self._follow_edit(self.table.setup)
            self._resources.enter_context(closing(Lender(self.site.path, lambda: self.cameras)))
            self._resources.enter_context(inference_running())
            self.is_started = True

    def watch(self, frames: int | None = None, forever: bool = False) -> Iterator[Reading]:
        """A reading for each view and look, and one for each view when its camera is lost.

        It ends when every camera is a recording that has ended, or has had `frames` looks; a site does not wait for
        a lost camera's share. With `forever` it never ends, and the end of a recording is a loss. Without, running
        it counts as asking the views that wait for that.
        """
        self._is_served = forever
        self.start()
        while not self.is_stopped:
            self._news.clear()
            yield from filter(self._record_unless_paused, self._step(frames, forever))
            left = [(feed, self.cameras[name]) for name, feed in self._feeds.items() if feed.looks != frames]
            has_frames = any(camera.latest not in (None, feed.frame) for feed, camera in left)
            if has_frames or any(feed.waiting for feed in self._feeds.values()):
                continue
            gives_up = frames is not None and not self.table.setup.is_lone
            left = [(feed, each) for feed, each in left if feed.trackers and not (gives_up and feed.is_reported_lost)]
            if not forever and all(camera.ended and camera.latest in (None, feed.frame) for feed, camera in left):
                return
            self._news.wait(_FOLLOW_SECONDS)

    def play(
        self,
        paths: Sequence[Path],
        on_error: Callable[[EdgeFsdilError], object],
        frames: int | None = None,
        usual_fps: float | None = None,
    ) -> Iterator[Reading]:
        """Files in a camera's place, turned as its frames are. Each stands alone; a recording keeps its own time."""
        files, name = listed_files(paths), choose_name(self._only, self.table.setup.cameras, "camera")
        if not self.table.setup.views_of(name):
            raise EdgeFsdilError(f"The camera {name!r} has no views.", "Add one in site.toml, or name another camera.")
        self._judges.open_all()
        settings, position = self.table.setup.cameras[name], Position(self.table.setup, name, is_live=False)
        feed = self._feeds[name] = _Feed(position)
        scene = self.table.setup.scene(name)
        for item, seconds in read_ahead(decoded(files, settings.rotation, settings.fps or usual_fps)):
            if isinstance(item, EdgeFsdilError):
                on_error(item)
                continue
            file, frame, is_first = item
            self.table.follow()
            setup = self.table.setup
            self._track(feed, setup.views_of(name), [] if is_first else feed.trackers)
            is_recording = frame.offset is not None  # a picture has no earlier frame to be compared with
            if is_first and is_recording:
                position = Position(setup, name, is_live=False)
            frame = position.steady(frame) if is_recording else scene.steady(frame)
            look = Look(frame, str(file), frame.offset or 0, time.monotonic() - seconds, setup, is_recording)
            readings = self._look(feed, look, feed.trackers)
            while feed.waiting:
                readings += self._answer_batch()
            by_view = {reading.view: reading for reading in readings}
            yield from (self._record(by_view[view]) for view in setup.views if view in by_view)
            if feed.looks == frames:
                return

    def ask(self, views: Iterable[str]) -> None:
        """Judge them on their camera's newest frame, and settle and report their states at once. From any thread."""
        with self.table.lock:
            self._asked.update(views)
        self._news.set()

    def position(self, camera: str) -> Position | None:
        return feed.position if (feed := self._feeds.get(camera)) else None

    def frame(self, camera: str) -> Frame | None:
        """The one that its views' latest readings are of."""
        return feed.frame if (feed := self._feeds.get(camera)) else None

    def unfinished(self, frames: int | None) -> list[str]:
        """The cameras that were lost before `watch` had all that it wanted of them."""
        feeds = self._feeds.items()
        return [name for name, feed in feeds if feed.trackers and self.cameras[name].is_lost and feed.looks != frames]

    def stop(self) -> None:
        """End `watch`, from any thread."""
        self.is_stopped = True
        self._news.set()

    def close(self) -> None:
        self.stop()
        self._resources.close()
        for camera in self.cameras.values():
            self._release(camera)
        for thread in self._closing:
            thread.join()

    def _step(self, frames: int | None, forever: bool) -> Iterator[Reading]:
        if self.table.setup is not self._setup or time.monotonic() - self._followed_at >= _FOLLOW_SECONDS:
            yield from self._follow()
        setup = self.table.setup
        for name, feed in self._feeds.items():
            camera, now = self.cameras[name], time.monotonic()
            if feed.waiting or feed.looks == frames:
                continue
            asked = self._take_asked(feed)
            if (frame := camera.latest) is not None and (frame is not feed.frame or asked):
                if feed.is_reported_lost:
                    log.info("The camera %s is back.", camera.address)
                if not feed.looks:
                    remember_camera(self.site, is_chosen=False)
                clock = now if frame.offset is None else frame.offset
                look = Look(frame, str(camera.address), clock, now, setup, True, camera.fps)
                own = [each for each in feed.trackers if each not in asked and not self._rests(each.view)]
                own = own if frame is not feed.frame else []
                yield from self._look(feed, replace(look, is_asked=True), asked) + self._look(feed, look, own)
            elif not feed.is_reported_lost and (camera.is_lost or (forever and camera.ended)):
                feed.is_reported_lost = True
                if camera.is_lost:
                    cause = camera.trouble or f"The camera {camera.address} gives no frames."
                    log.warning("%s%s", cause, "" if camera.ended else " Trying again for as long as it takes.")
                else:
                    log.info("The video %s has ended.", camera.address)
                yield from (tracker.lose_camera(self.table) for tracker in feed.trackers)
        with self._share.working():
            readings = self._answer_batch()
        yield from readings
        self._share.rest_if_due()

    def _rests(self, view: View) -> bool:
        return view.paused or (view.look == "asked" and self._is_served)

    def _take_asked(self, feed: _Feed) -> list[ViewTracker]:
        if not self._asked:
            return []
        with self.table.lock:
            asked = [tracker for tracker in feed.trackers if tracker.view.name in self._asked]
            self._asked &= self.table.setup.views.keys() - {tracker.view.name for tracker in asked}
        return [tracker for tracker in asked if not tracker.view.paused]

    def _look(self, feed: _Feed, look: Look, trackers: list[ViewTracker]) -> list[Reading]:
        """The readings that need no engine. The other views begin to wait, the changed ones first."""
        feed.looks += look.frame is not feed.frame
        feed.frame, feed.is_reported_lost = look.frame, False
        homes = {tracker.view.classifier: tracker.view.home for tracker in trackers}
        judges = {name: self._judges.get(name, home) for name, home in homes.items()}
        found = [
            tracker.reuse_or_query(look, judges[name])
            for tracker in trackers
            if judges[name := tracker.view.classifier] or not self._judges.is_opening(name)
        ]
        feed.waiting += sorted((each for each in found if isinstance(each, Query)), key=lambda query: query.is_refresh)
        return [each for each in found if isinstance(each, Reading)]

    def _answer_batch(self) -> list[Reading]:
        """Cameras take turns, so that one with hundreds of changed views holds up no other."""
        name = next((name for name, feed in self._feeds.items() if feed.waiting), None)
        if name is None:
            return []
        judge = self._feeds[name].waiting[0].judge
        alike = (query for feed in self._feeds.values() for query in feed.waiting if query.judge == judge)
        batch = list(islice(alike, judge.encoder.batch_size))
        for query in batch:
            self._feeds[query.tracker.view.camera].waiting.remove(query)
        self._feeds = {other: feed for other, feed in self._feeds.items() if other != name} | {name: self._feeds[name]}
        crops = [query.crop or query.tracker.view.crop(query.look.frame, judge.version.cut) for query in batch]
        thresholds = [query.tracker.view.unknown_threshold for query in batch]
        answers = answer(*judge, np.stack([crop.pixels for crop in crops]), thresholds)
        found = zip(batch, crops, answers, strict=True)
        return [query.tracker.take_answer(query, crop, its_answer) for query, crop, its_answer in found]

    def _record(self, reading: Reading) -> Reading:
        self.table.record(reading)
        return reading

    def _record_unless_paused(self, reading: Reading) -> bool:
        """An answer that was under way when its view was paused is dropped."""
        with self.table.lock:
            view = self.table.setup.views.get(reading.view)
            if view and view.paused and reading.reason != PAUSED.reason:
                return False
            self.table.record(reading)
            return True

    def _warn_of_drift(self, row: Row) -> None:
        """Once for a classifier, however many of its views night falls on."""
        if row.state.drift and not (row.previous and row.previous.drift):
            others = (other.state for other in self.table.rows.values() if other is not row)
            if not any(other.drift and other.classifier == row.state.classifier for other in others):
                log.warning(
                    "The pictures%s have been unlike anything learned for a while. "
                    "If the light or the scene has changed, run `edge-fsdil learn`.",
                    "" if self.table.setup.is_lone else f" of {row.state.view!r}",
                )

    def _follow(self) -> list[Reading]:
        """Take in edits and new versions. Returns the readings that no frame will bring."""
        self.table.follow()
        self._followed_at, setup, versions = time.monotonic(), self.table.setup, self.table.versions
        readings = []
        if (setup, versions) != (self._setup, self._versions):
            readings = self._follow_edit(setup)
        for feed in self._feeds.values():
            for tracker in [each for each in feed.trackers if self._rests(each.view) and not feed.waiting]:
                view, version = tracker.view, versions.get(tracker.view.classifier)
                if not tracker.is_reported and (view.paused or (feed.frame and not feed.is_reported_lost)):
                    readings.append(tracker.rest(self.table))
                elif version and tracker.version not in (None, version.number):
                    feed.waiting += filter(None, [tracker.query_again(self._judges.get(view.classifier, view.home))])
        return readings

    def _follow_edit(self, setup: Setup) -> list[Reading]:
        """Cameras and views that it left alone keep their connections and their states.

        Returns the readings of views that have come to a camera whose loss is old news.
        """
        self._versions = self.table.versions
        known = [tracker for feed in self._feeds.values() for tracker in feed.trackers]
        # By the table, since a pause may have come and gone between two steps.
        paused = {name for name, row in self.table.rows.items() if row.state.reason == PAUSED.reason}
        resting = paused | {tracker.view.name for tracker in known if self._rests(tracker.view)}
        known = [tracker for tracker in known if tracker.view.paused or tracker.view.name not in paused]
        spare = [(camera, self._feeds[name]) for name, camera in self.cameras.items()]
        cameras, feeds = {}, {}
        for name, settings in setup.cameras.items():
            if self._only in (None, name):
                index = next((index for index, (camera, _) in enumerate(spare) if camera.settings == settings), None)
                kept = None if index is None else spare.pop(index)
                feed, views = kept[1] if kept else _Feed(Position(setup, name)), setup.views_of(name)
                taught = (version.lessons for view in views if (version := self._versions.get(view.classifier)))
                feed.position.watch(setup, name, may_begin=any(taught))
                camera = kept[0] if kept else Camera(settings, self._news.set, feed.position.steady)
                cameras[name], feeds[name] = camera, feed
                self._track(feed, views, known)
                camera.pace.set_idle(self._is_served and bool(views) and all(map(self._rests, views)))
                if any(view.name in resting and not self._rests(view) for view in views):
                    camera.pace.restart()  # however low its `fps`, a view that resumes has a state at once
        for camera, _ in spare:
            self._release(camera)
        self._setup, self.cameras, self._feeds = setup, cameras, feeds
        lost = (tracker for feed in feeds.values() if feed.is_reported_lost for tracker in feed.trackers)
        return [tracker.lose_camera(self.table) for tracker in lost if tracker not in known]

    def _track(self, feed: _Feed, views: list[View], known: list[ViewTracker]) -> None:
        by_view = {_judged_as(tracker.view): tracker for tracker in known}
        feed.trackers = [by_view.get(_judged_as(view)) or ViewTracker(view, index) for index, view in enumerate(views)]
        feed.waiting = deque(query for query in feed.waiting if query.tracker in feed.trackers)

    def _release(self, camera: Camera) -> None:
        """A camera that hangs takes seconds to close."""
        self._closing = [thread for thread in self._closing if thread.is_alive()]
        self._closing.append(threading.Thread(target=camera.close, name="closing", daemon=True))
        self._closing[-1].start()


def _judged_as(view: View) -> View:
    """Without the keys that only say how its state is published."""
    return replace(view, picture=False, device_class=None, on_class=None)
