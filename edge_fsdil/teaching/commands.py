"""What automations ask of a running site, over HTTP and MQTT alike."""

import io
import threading
from concurrent.futures import Future, wait
from typing import Any

import numpy as np
from PIL import Image

from edge_fsdil.api import Classifier
from edge_fsdil.cameras.scene import Position
from edge_fsdil.classifier.classifier import ConflictError, Correction
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.pictures.frame import Shift
from edge_fsdil.pictures.region import Area, corners_of, parse_area, written_area
from edge_fsdil.site.config import View
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.teaching.held import ROOM
from edge_fsdil.watching.frame_loop import FrameLoop
from edge_fsdil.watching.states import Edit, Reading, Row

_ANSWER_SECONDS = 60.0  # from the frame on
_PICTURE_SIZE = 640


class UnavailableError(EdgeFsdilError):
    """There is no picture just now."""


class ViewCommands:
    """Safe across threads. Make it before the subscribers that publish its pictures."""

    def __init__(self, loop: FrameLoop) -> None:
        self._loop, self._table = loop, loop.table
        # By camera and view. Whoever asks while a frame is being fetched waits for the next one.
        self._wanted: dict[str, dict[str, Future[Row]]] = {}
        self._judging: dict[str, Future[Row]] = {}  # by view
        self.pictures: dict[str, bytes] = {}  # by view with `picture`: a JPEG of its last change, the oldest first
        self._table.on_row.append(self._on_row)
        self._table.on_edit.append(self._on_edit)

    def look_now(self, view: str) -> "Future[Row]":
        """Returns at once. The answer is of a frame that arrives after this call."""
        with self._table.lock:
            own = self._view(view)
            if own.paused:
                raise ConflictError(f"The view {own.name!r} is paused.", "Resume it first.")
            if own.camera not in self._wanted:
                threading.Thread(target=self._serve_looks, args=(own.camera,), name="look", daemon=True).start()
            return self._wanted.setdefault(own.camera, {}).setdefault(own.name, Future())

    def set_paused(self, view: str, paused: bool) -> None:
        if (own := self._view(view)).paused != paused:
            self._table.site.change_view(own.name, None, {"paused": paused or None})
        with self._table.lock:
            if (own := self._view(view)).paused:
                self._table.record(self._table.unavailable(own))
        if own.paused != paused:
            raise ConflictError("EDGE_FSDIL_PAUSED overrides the file.", "Start `serve` without that variable.")

    def latest_reading(self, view: str) -> Reading:
        """One with a picture, which the view would still cut out like that."""
        with self._table.lock:
            name = self._view(view).name
            reading = self._table.rows[name].reading
            if not (reading.crop and reading.prediction and self._table.is_current(name, reading.crop)):
                raise UnavailableError(f"There is no current picture of {name!r}.", "Try again when it shows a state.")
        return reading

    def correct(self, view: str, label: str, domain: str | None = None) -> Correction:
        """Teach the class of that picture."""
        crop = self.latest_reading(view).crop
        assert crop is not None
        return Classifier(self._table.site, view=view).correct(crop, label, domain=domain)

    def accept_position(self, camera: str, move_regions: bool) -> list[str]:
        """Returns the views that were paused, since they have left the picture."""
        if (feed := self._loop.feeds.get(camera)) is None:
            raise ConflictError(f"The camera {camera!r} is still being opened.", "Try again in a moment.")
        with feed.position.lock:
            paused = accept(feed.position, self._table.site, camera, move_regions)
            self._table.follow()  # before any frame comes unshifted
        feed.camera.schedule.restart()
        return paused

    def _view(self, name: str) -> View:
        self._table.follow()
        return self._table.setup.view(name)

    def _serve_looks(self, camera: str) -> None:
        while True:
            with self._table.lock:
                answers, self._wanted[camera] = self._wanted[camera], {}
                if not answers:
                    del self._wanted[camera]
                    return
            failure = EdgeFsdilError("There was no answer in time.", "Ask again once the engine has been built.")
            try:
                if feed := self._loop.feeds.get(camera):
                    feed.camera.one_fresh_frame()
                    with self._table.lock:
                        self._judging |= answers
                        self._loop.ask(answers)
                    wait(answers.values(), _ANSWER_SECONDS)
            except EdgeFsdilError as error:
                failure = error
            with self._table.lock:
                for view, answer in answers.items():
                    if not answer.done():
                        self._judging.pop(view, None)
                        answer.set_exception(failure)

    def _on_row(self, row: Row) -> None:
        reading = row.reading
        if row.is_new_state and reading.crop and (view := self._table.setup.views[reading.view]).picture:
            pixels, feed = reading.crop.pixels, self._loop.feeds.get(view.camera)
            if feed and (frame := feed.frame) and frame.time == reading.time:  # else only its crop is left
                pixels = frame.pixels.array(view.region and view.region.box(*frame.pixels.size))
            self.pictures.pop(view.name, None)
            self.pictures[view.name] = as_jpeg(Image.fromarray(pixels), _PICTURE_SIZE)
            while sum(map(len, self.pictures.values())) > ROOM["changes"]:
                del self.pictures[next(iter(self.pictures))]
        if (reading.asked or not reading.available) and (answer := self._judging.pop(reading.view, None)):
            answer.set_result(row)

    def _on_edit(self, edit: Edit) -> None:
        views = self._table.setup.views
        kept = {edit.renamed.get(name, name): own for name, own in self.pictures.items() if name not in edit.ended}
        self.pictures = {name: own for name, own in kept.items() if name in views and views[name].picture}
        for name in [name for name in self._judging if views.get(name) != edit.setup.views.get(name)]:
            self._judging.pop(name).set_exception(EdgeFsdilError(f"The view {name!r} was changed.", "Ask again."))


def accept(position: Position, site: SiteFolder, camera: str, move_regions: bool) -> list[str]:
    """Where the camera is now becomes its place, and every lesson still holds. Returns the views that have left it."""
    setup, scene, shift = site.setup(), position.scene, position.shift
    views = setup.views_of(camera) if move_regions and shift != Shift() else []
    if not all(view.region for view in views):  # a whole picture cannot move along, so it is still put back
        scene.accepted = scene.last = shift
        scene.save()
        return []
    regions = {view.name: _moved(view.region, shift) for view in views if view.region}
    scene.moved_regions |= {
        parse_area(new): first for view in views if (new := regions[view.name]) and (first := view.taught_region)
    }
    scene.save()  # first, so that whoever reads the new regions knows them for the old
    site.update_views({name: {"region": new} if new else {"paused": True} for name, new in regions.items()})
    scene.forget()
    position.restart()
    position.watch(site.setup().scene(camera), camera, has_views=bool(setup.views_of(camera)), may_begin=True)
    return [name for name, region in regions.items() if not region]


def _moved(region: Area, shift: Shift) -> list[Any] | None:
    return written_area(shift.moved(np.array(corners_of(region))), 4) if shift.shows(region) else None


def as_jpeg(image: Image.Image, size: int) -> bytes:
    """The image is shrunk to at most `size` pixels a side."""
    image.thumbnail((size, size), Image.Resampling.BILINEAR, reducing_gap=1.0)
    image.save(encoded := io.BytesIO(), "JPEG", quality=80)
    return encoded.getvalue()
