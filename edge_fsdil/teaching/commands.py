"""What automations ask of a running site, over HTTP and MQTT alike."""

import io
import threading
from concurrent.futures import Future, wait
from typing import Any

import numpy as np
from PIL import Image

from edge_fsdil.api import Classifier
from edge_fsdil.cameras.camera import Camera
from edge_fsdil.cameras.scene import Position
from edge_fsdil.classifier.classifier import ConflictError, Correction
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.pictures.frame import Frame, Shift
from edge_fsdil.pictures.region import Area, corners_of, parse_area, written_area
from edge_fsdil.site.config import View
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.teaching.held import ROOM
from edge_fsdil.watching.frame_loop import FrameLoop
from edge_fsdil.watching.states import Edit, Row

_ANSWER_SECONDS = 60.0  # from the frame on
_PICTURE_SIZE = 640


class ViewCommands:
    """Safe across threads. Make it before the subscribers that publish its pictures."""

    def __init__(self, loop: FrameLoop) -> None:
        self._loop, self._table, self._site = loop, loop.table, loop.site
        # By camera and view. Whoever asks while a frame is being fetched waits for the next one.
        self._wanted: dict[str, dict[str, Future[Row]]] = {}
        self._judging: dict[str, Future[Row]] = {}  # by view
        self._pictures: dict[str, bytes] = {}  # by view, the oldest first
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
            self._site.change_view(own.name, None, {"paused": paused or None})
        with self._table.lock:
            if (own := self._view(view)).paused:
                self._table.record(self._table.unavailable(own))
        if own.paused != paused:
            raise ConflictError("EDGE_FSDIL_PAUSED overrides the file.", "Start `serve` without that variable.")

    def correct(self, view: str, label: str) -> Correction:
        """Teach the class of the picture that the view's latest reading is of."""
        with self._table.lock:
            own = self._view(view)
            crop = self._table.rows[own.name].reading.crop
        classifier = Classifier(self._site, view=own.name)
        if not (crop and crop.fits(own.taught_region, classifier.store.version().cut)):
            raise ConflictError(f"There is no current picture of {own.name!r}.", "Try again when it shows a state.")
        return classifier.correct(crop, label)

    def picture(self, view: str) -> bytes | None:
        """A JPEG of its region at the last change of state, if the view has `picture` set."""
        return self._pictures.get(view)

    def accept_position(self, camera: str, move_regions: bool) -> list[str]:
        """Returns the views that were paused, since they have left the picture."""
        if (position := self._loop.position(camera)) is None:
            raise ConflictError(f"The camera {camera!r} is still being opened.", "Try again in a moment.")
        with position.lock:
            paused = accept(position, self._site, camera, move_regions)
            self._table.follow()  # before any frame comes unshifted
        if opened := self._loop.cameras.get(camera):
            opened.schedule.restart()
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
                if opened := self._loop.cameras.get(camera):
                    fresh_frame(opened)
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
            pixels, frame = reading.crop.pixels, self._loop.frame(view.camera)
            if frame and frame.time == reading.time:  # of an earlier one that is judged again, only the crop is left
                pixels = frame.pixels.array(view.region and view.region.box(*frame.size))
            self._pictures.pop(view.name, None)
            self._pictures[view.name] = as_jpeg(Image.fromarray(pixels), _PICTURE_SIZE)
            while sum(map(len, self._pictures.values())) > ROOM["changes"]:
                del self._pictures[next(iter(self._pictures))]
        if (reading.asked or not reading.available) and (answer := self._judging.pop(reading.view, None)):
            answer.set_result(row)

    def _on_edit(self, edit: Edit) -> None:
        views = self._table.setup.views
        kept = {edit.renamed.get(name, name): own for name, own in self._pictures.items() if name not in edit.ended}
        self._pictures = {name: own for name, own in kept.items() if name in views and views[name].picture}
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
    site.move_regions(regions)
    scene.forget()
    position.restart()
    position.watch(site.setup().scene(camera), camera, has_views=bool(setup.views_of(camera)), may_begin=True)
    return [name for name, region in regions.items() if not region]


def _moved(region: Area, shift: Shift) -> list[Any] | None:
    return written_area(shift.moved(np.array(corners_of(region))), 4) if shift.shows(region) else None


def fresh_frame(camera: Camera) -> Frame:
    """One, after which a camera that is polled rests again."""
    try:
        return camera.fresh_frame()
    finally:
        camera.schedule.hurry(0)


def as_jpeg(image: Image.Image, size: int) -> bytes:
    """At most `size` pixels a side."""
    if (scale := size / max(image.size)) < 1:
        smaller = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
        image = image.resize(smaller, Image.Resampling.BILINEAR, reducing_gap=1.0)
    image.save(encoded := io.BytesIO(), "JPEG", quality=80)
    return encoded.getvalue()
