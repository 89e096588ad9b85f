"""A frame's way, from a camera or a file into the table of states.

The newest frame is taken. Each of its views reuses its last answer if it is unchanged, and otherwise waits for the
engine, which answers a batch of crops. The answer is held until it has lasted, and the reading goes into the table.
The loop sleeps until a camera, which keeps to its `fps`, has news.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from edge_fsdil.answering import answers
from edge_fsdil.cameras.lending import Lender
from edge_fsdil.cameras.scene import Position
from edge_fsdil.core.arrays import Array
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.pictures.crops import Cut
from edge_fsdil.pictures.folders import listed_files
from edge_fsdil.pictures.frame import Frame
from edge_fsdil.pictures.likeness import THUMBNAIL_SIZE, is_unchanged
from edge_fsdil.pictures.pixels import ArrayPixels
from edge_fsdil.pictures.playback import decoded, read_ahead
from edge_fsdil.pictures.region import Area, within
from edge_fsdil.site.config import choose_name
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.watching.capture import remember_camera
from edge_fsdil.watching.feeds import FOLLOW_SECONDS, Arrival, CameraFeed, Feed, Feeds, Judge, Judges, Look, Track
from edge_fsdil.watching.priority import INFERENCE, EngineShare
from edge_fsdil.watching.states import PAUSED, Debouncer, Reading, State, StateTable

_UNTAUGHT_CUT = Cut(112)
_CELL_PIXELS, _FEWEST_CELLS = 12, 6  # along one side of a thumbnail

log = logging.getLogger(__name__)


class FrameLoop:
    def __init__(self, site: SiteFolder, camera: str | None = None) -> None:
        """`camera` names the only one to watch."""
        self.site, self.table = site, StateTable(site)
        self.is_started = self.is_stopped = False
        self._only = camera and choose_name(camera, self.table.setup.cameras, "camera")
        self._news, self._share, self._resources = threading.Event(), EngineShare(), ExitStack()
        self.judges = Judges(self.table)
        self._feeds = Feeds(self.table, self.judges, self._only, self._news.set)
        self._asked: set[str] = set()  # views; the table's lock guards it

    @property
    def feeds(self) -> dict[str, CameraFeed]:
        """By camera."""
        return self._feeds.by_camera

    def ask(self, views: Iterable[str]) -> None:
        """Judge them on their camera's newest frame, and settle and report their states at once. From any thread."""
        with self.table.lock:
            self._asked.update(views)
        self._news.set()

    def start(self) -> None:
        """Open the engines, which may have to be built, and only then the cameras. `watch` does it if need be."""
        if not self.is_started:
            self.judges.open_all()
            self._feeds.follow_edit()
            lender = Lender(self.site.path, lambda: {name: feed.camera for name, feed in self.feeds.items()})
            self._resources.enter_context(closing(lender))
            self._resources.enter_context(INFERENCE.running())
            self.is_started = True

    def stop(self) -> None:
        """End `watch`, from any thread."""
        self.is_stopped = True
        self._news.set()

    def close(self) -> None:
        self.stop()
        self._resources.close()
        self._feeds.close()

    def play(
        self,
        paths: list[Path],
        on_error: Callable[[EdgeFsdilError], object] | None = None,
        frames: int | None = None,
        usual_fps: float | None = None,
    ) -> Iterator[Reading]:
        """Files in a camera's place, turned as its frames are. Each stands alone; a recording keeps its own time.

        A file that cannot be read raises, unless there is an `on_error`.
        """
        setup, files, feed = self.table.setup, listed_files(paths), Feed()
        name = choose_name(self._only, setup.cameras, "camera")
        if not setup.views_of(name):
            raise EdgeFsdilError(f"The camera {name!r} has no views.", "Add one in site.toml, or name another camera.")
        self.judges.open_all()
        settings, scene = setup.cameras[name], setup.scene(name)
        for item, seconds in read_ahead(decoded(files, settings.rotation, settings.fps or usual_fps)):
            if isinstance(item, EdgeFsdilError):
                if on_error is None:
                    raise item
                on_error(item)
                continue
            file, frame, is_first = item
            self.table.follow()
            setup = self.table.setup
            feed.track(setup.views_of(name), [] if is_first else feed.tracks)
            feed.frames_taken += 1
            if frame.offset is None:  # a picture has no earlier frame to be compared with
                frame, longest_reuse = scene.steady(frame), 0.0
            else:
                if is_first:
                    position = Position(setup.scene(name), name, is_live=False)
                frame, longest_reuse = position.steady(frame), setup.config.skip_unchanged
            arrival = Arrival(frame, str(file), frame.offset or 0, time.monotonic() - seconds, longest_reuse)
            readings = self._share_out(feed, arrival, feed.tracks)
            while feed.waiting:
                readings += self._answer_batch([feed])
            by_view = {reading.view: reading for reading in readings}
            for reading in (by_view[view] for view in setup.views if view in by_view):
                self.table.record(reading)
                yield reading
            if feed.frames_taken == frames:
                return

    def watch(self, frames: int | None = None, forever: bool = False) -> Iterator[Reading]:
        """A reading for each view and frame, and one for each view when its camera is lost.

        It ends when every camera is a recording that has ended or, with `frames`, has given that many or is lost.
        With `forever` it never ends, and the end of a recording is a loss. Without, running it counts as asking the
        views that wait for that.
        """
        self._feeds.is_served = forever
        self.start()
        while not self.is_stopped:
            self._news.clear()
            yield from filter(self._record_unless_paused, self._step(frames))
            feeds = self.feeds.values()
            wanted = [feed for feed in feeds if feed.frames_taken != frames]
            if any(feed.waiting for feed in feeds) or any(feed.has_new_frame for feed in wanted):
                continue
            awaited = [feed for feed in wanted if feed.tracks and (frames is None or not feed.is_reported_lost)]
            if not forever and all(feed.camera.ended and not feed.has_new_frame for feed in awaited):
                return
            self._news.wait(FOLLOW_SECONDS)

    def _step(self, frames: int | None) -> Iterator[Reading]:
        yield from self._feeds.follow()
        feeds = self.feeds.values()
        for feed in feeds:
            if not feed.waiting and feed.frames_taken != frames:
                yield from self._take_newest_frame(feed)
        with self._share.working():
            readings = self._answer_batch(feeds)
        yield from readings
        self._share.rest_if_due()

    def _take_newest_frame(self, feed: CameraFeed) -> list[Reading]:
        camera, asked = feed.camera, self._take_asked(feed)
        frame, now = camera.latest, time.monotonic()
        is_new = frame is not feed.frame
        if frame is None or not (is_new or asked):
            return self._feeds.follow_loss(feed)
        if feed.is_reported_lost:
            log.info("The camera %s is back.", camera.address)
        if not feed.frames_taken:
            remember_camera(self.site, is_chosen=False)
        feed.frame, feed.is_reported_lost = frame, False
        feed.frames_taken += is_new
        clock = now if frame.offset is None else frame.offset
        arrival = Arrival(frame, str(camera.address), clock, now, self.table.setup.config.skip_unchanged, camera.fps)
        readings = self._share_out(feed, arrival._replace(longest_reuse=0, is_asked=True), asked)
        others = [track for track in feed.tracks if is_new and track not in asked and not self._feeds.rests(track.view)]
        return readings + self._share_out(feed, arrival, others)

    def _take_asked(self, feed: Feed) -> list[Track]:
        if not self._asked:
            return []
        with self.table.lock:
            asked = [track for track in feed.tracks if track.view.name in self._asked]
            self._asked &= self.table.setup.views.keys() - {track.view.name for track in asked}
        return [track for track in asked if not track.view.paused]

    def _share_out(self, feed: Feed, arrival: Arrival, tracks: list[Track]) -> list[Reading]:
        """The readings that need no engine. The other views begin to wait, the changed ones first."""
        homes = {track.view.classifier: track.view.home for track in tracks}
        judges = {name: self.judges.get(name, home) for name, home in homes.items()}
        readings, looks = [], []
        for track in tracks:
            judge = judges[track.view.classifier]
            if judge is None and self.judges.is_opening(track.view.classifier):
                continue
            doubt = track.view.doubt_about(arrival.frame, judge.version.cut if judge else _UNTAUGHT_CUT)
            if doubt or judge is None:
                readings.append(self._hold(track, arrival, None, doubt))
            elif look := _look_unless_unchanged(track, arrival, judge):
                looks.append((track, look))
            else:
                readings.append(self._hold(track, arrival, track.last))
        feed.waiting.update(sorted(looks, key=lambda each: each[1].is_refresh))
        return readings

    def _answer_batch(self, feeds: Iterable[Feed]) -> list[Reading]:
        """Cameras take turns, so that one with hundreds of changed views holds up no other."""
        in_turn = sorted((feed for feed in feeds if feed.waiting), key=lambda feed: feed.last_turn)
        if not in_turn:
            return []
        in_turn[0].last_turn = time.monotonic()
        judge = next(iter(in_turn[0].waiting.values())).judge
        alike = ((feed, track) for feed in in_turn for track, look in feed.waiting.items() if look.judge == judge)
        batch = {track: feed.waiting.pop(track) for feed, track in list(islice(alike, judge.encoder.batch_size))}
        asked, readings = [], []
        for track, look in batch.items():
            crop = look.answer.crop if look.answer else track.view.crop(look.arrival.frame, judge.version.cut)
            asked.append((crop, track.view.demands))
        for (track, look), answer in zip(batch.items(), answers(judge.version, judge.encoder, asked), strict=True):
            small = replace(look.arrival.frame, pixels=ArrayPixels(answer.crop.pixels))  # so that the frame is freed
            answered = look._replace(arrival=look.arrival._replace(frame=small), answer=answer)
            readings.append(self._hold(track, look.arrival, answered))
            track.last = answered
        return readings

    def _hold(self, track: Track, arrival: Arrival, look: Look | None, doubt: str | None = None) -> Reading:
        """With no `look`, there is a `doubt` about the frame, or no classifier that could judge it."""
        view, answer, hold = track.view, look.answer if look else None, track.view.hold
        if answer:
            found, crop = answer.prediction, answer.crop
            seen = State(found.label, reason=found.reason)
            track.drift.update(not (found.label or found.withheld), arrival.clock, self.table.setup.config.drift_after)
            if track.last and track.last.judge.version.number != found.version and track.debouncer.is_steady:
                hold = 0  # holding is for a scene that flickers; what a lesson or a correction changes shows at once
        elif doubt:
            seen, crop, track.last = State(None, reason=doubt), None, None
            track.drift.pause()
        else:
            seen, crop, hold = State(None), view.crop(arrival.frame, _UNTAUGHT_CUT), 0
        if arrival.is_asked:
            track.debouncer = Debouncer()  # which takes its first state at once
        track.is_reported = True
        return Reading(
            view=view.name,
            camera=view.camera,
            classifier=view.classifier,
            source=arrival.source,
            time=arrival.frame.time,
            version=answer.prediction.version if answer else 0,
            held=track.debouncer.update(seen, arrival.clock, hold),
            frame=arrival.frame.number,
            offset=arrival.frame.offset,
            prediction=answer.prediction if answer else None,
            runtime=look.judge.encoder.runtime if look else None,
            latency_ms=round(1000 * (time.monotonic() - arrival.taken), 2),
            camera_fps=arrival.camera_fps,
            reused=look is not None and look is track.last,
            drift=track.drift.is_lasting,
            crop=crop,
            signature=answer.signature if answer else None,
            asked=arrival.is_asked,
        )

    def _record_unless_paused(self, reading: Reading) -> bool:
        """An answer that was under way when its view was paused is dropped."""
        with self.table.lock:
            view = self.table.setup.views.get(reading.view)
            if view and view.paused and reading.reason != PAUSED.reason:
                return False
            self.table.record(reading)
            return True


def _look_unless_unchanged(track: Track, arrival: Arrival, judge: Judge) -> Look | None:
    """It is compared with the picture that was judged, not the previous frame, so that a slow fade adds up."""
    if not arrival.longest_reuse:
        return Look(arrival, judge)
    thumbnail, last = _thumbnail(arrival.frame, within(track.view.region, judge.version.cut.part)), track.last
    before = last.thumbnail if last and last.judge == judge else None
    if not last or before is None or before.shape != thumbnail.shape or not is_unchanged(before, thumbnail):
        return Look(arrival, judge, thumbnail)
    lifetime = arrival.longest_reuse * (1 if last.is_refresh else track.first_reuse)
    if not 0 <= arrival.clock - last.arrival.clock < lifetime:
        return Look(arrival, judge, thumbnail, is_refresh=True)
    return None


def _thumbnail(frame: Frame, area: Area | None) -> Array:
    """Coarser for a small view, since in cells of a few pixels a video's compression looks like change."""
    left, top, right, bottom = area.box(*frame.pixels.size) if area else (0, 0, *frame.pixels.size)
    cells = round(math.sqrt((right - left) * (bottom - top)) / _CELL_PIXELS)
    return frame.pixels.crop(area, min(max(cells, _FEWEST_CELLS), THUMBNAIL_SIZE)).astype(np.int16)
