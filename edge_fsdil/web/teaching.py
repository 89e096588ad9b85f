"""The routes for shots, moments, lessons, corrections and versions."""

import itertools
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from PIL import Image
from pydantic import BaseModel, Field

from edge_fsdil.api import Status
from edge_fsdil.cameras.hubs import PastFrame
from edge_fsdil.classifier.classifier import ConflictError, Correction, CorrectionInfo, VersionInfo
from edge_fsdil.classifier.explanation import Explanation, has_map
from edge_fsdil.classifier.lesson import Lesson
from edge_fsdil.core.limits import MAX_CAMERA_SHOTS, MAX_IMAGE_SIZE
from edge_fsdil.outputs.fleet import Published
from edge_fsdil.pictures.crops import Crop
from edge_fsdil.pictures.frame import Frame
from edge_fsdil.site.config import View, choose_name
from edge_fsdil.teaching.held import MOST_SHOTS, HeldPicture
from edge_fsdil.teaching.lesson_job import JobStatus
from edge_fsdil.watching.capture import take_shots
from edge_fsdil.web.choices import ChosenCamera, ChosenClassifier, ChosenView, ClassifierName, Running, ViewFilter
from edge_fsdil.web.service import IMAGE_BODY, JPEG, JsonBody, Service, jpeg
from edge_fsdil.workbench.framing import Framing

_FROZEN_SIZE = 1920

routes = APIRouter()


class LabelBody(JsonBody):
    label: str


class CaptureBody(LabelBody):
    count: Annotated[int, Field(ge=1, le=MAX_CAMERA_SHOTS)] = 4


class PictureLabels(JsonBody):
    labels: Annotated[dict[int, str], Field(min_length=1, max_length=MOST_SHOTS)]


class ViewLabels(JsonBody):
    labels: Annotated[dict[str, str], Field(min_length=1, max_length=MOST_SHOTS)]


class LearnBody(JsonBody):
    domain: str
    method: str | None = None
    epochs: Annotated[int, Field(ge=1, le=10_000)] | None = None
    force: bool = False
    afresh: bool = False


class AmendBody(JsonBody):
    labels: Annotated[dict[int, str | None], Field(max_length=MOST_SHOTS)] = {}
    afresh: bool = False


class MqttBody(JsonBody):
    teach: bool


class CorrectBody(LabelBody):
    picture: int | None = None
    domain: str | None = None


class UndoBody(JsonBody):
    version: int


class PinBody(UndoBody):
    pinned: bool = True


class PictureInfo(BaseModel):
    id: int
    label: str | None
    time: float
    view: str
    classifier: str


class RollbackBody(JsonBody):
    version: int | None = None


def _listed(pictures: list[HeldPicture]) -> list[PictureInfo]:
    return [PictureInfo(**picture.summary) for picture in pictures]


def _cut_for(service: Service, view: View, label: str) -> Callable[[Frame], Crop]:
    """An unknown class is refused before anything is captured. From a first shot on, the camera is followed."""
    version = service.classifier(view.classifier).store.version()
    version.class_index(label)
    if feed := service.loop.feeds.get(view.camera):
        feed.position.may_begin = True
    return partial(view.shot, cut=version.cut, with_detail=service.table.setup.is_only_view(view))


def _drop(service: Service, numbers: set[int], may_return: bool) -> None:
    with service.table.lock:
        service.held.drop(numbers, may_return)
        service.job.follow_change(numbers)


@routes.get("/shots")
def shots(service: Running, view: ViewFilter) -> list[PictureInfo]:
    return _listed([shot for shot in service.held.shots if view in (None, shot.view)])


@routes.post("/shots", status_code=201)
def capture(service: Running, view: ChosenView, body: CaptureBody) -> list[PictureInfo]:
    """Take varied shots of a class over the next second or so."""
    cut, started, frames = _cut_for(service, view, body.label), time.monotonic(), itertools.count(1)

    def crop(frame: Frame) -> Crop:
        share = min(next(frames) / body.count, time.monotonic() - started)  # a frame a shot, and a second
        service.held.capturing[view.name] = round(min(share, 0.95), 2)
        return cut(frame)

    try:
        taken = take_shots(service.camera(view.camera)[0], body.count, crop)
    finally:
        service.held.capturing.pop(view.name, None)
    return _listed(service.held.add_shots([HeldPicture.shot(view, body.label, one) for one in taken]))


@routes.put("/shots")
def label_many(service: Running, body: PictureLabels) -> list[PictureInfo]:
    """Give each of many pictures a class, by id and in one step: name a group of moments, or swap or move shots."""
    with service.table.lock:
        found = service.held.find(body.labels, with_dropped=True)  # moments that have gone meanwhile are skipped
        added = service.held.add_shots([replace(one, label=body.labels[one.id]) for one in found])
        service.job.follow_change(body.labels)
    return _listed(added)


@routes.delete("/shots", status_code=204)
def drop_all(service: Running, view: ViewFilter, classifier: str | None = None, label: str | None = None) -> None:
    """Drop all shots, or those of a view, a classifier or a class."""
    classifier = classifier and service.site.choose_classifier(classifier)[0]
    own = (shot for shot in service.held.shots if view in (None, shot.view) and classifier in (None, shot.classifier))
    _drop(service, {shot.id for shot in own if label in (None, shot.label)}, may_return=False)


@routes.get("/shots/{id}", **JPEG)
def picture(service: Running, id: int) -> Response:
    """A shot, a moment, a recent reading or an unsure frame. They all share their ids."""
    return jpeg(Image.fromarray(service.held.find([id])[0].crop.pixels), MAX_IMAGE_SIZE)


@routes.get("/shots/{id}/why")
def why(service: Running, id: int) -> Explanation:
    """The active version's answer to a held picture, with where it is unusual and what spoke for the class."""
    held = service.held.find([id])[0]
    classifier = service.classifier(None, held.view)
    if not has_map(classifier.store.version()):
        raise ConflictError("It has no map until its next lesson.", "Teach it one, and ask again.")
    return classifier.explain(held.crop)


@routes.put("/shots/{id}")
def label_one(service: Running, id: int, body: LabelBody) -> PictureInfo:
    """Make a shot of any picture, or move a shot to another class."""
    return label_many(service, PictureLabels(labels={id: body.label}))[0]


@routes.delete("/shots/{id}", status_code=204)
def drop(service: Running, id: int) -> None:
    """PUT brings back any of the last eight shots that were dropped like this."""
    _drop(service, {service.held.find([id])[0].id}, may_return=True)


@routes.get("/unsure")
def unsure_frames(service: Running, view: ViewFilter) -> list[PictureInfo]:
    """The newest frames that it was unsure of since its last lesson, with its best guess."""
    return _listed(service.held.newest("unsure", view))


@routes.get("/moments")
def moments(service: Running, view: ChosenView) -> list[list[PictureInfo]]:
    """The most different pictures that a view has seen or been sent, in groups that look alike."""
    return list(map(_listed, service.held.groups(view.name)))


@routes.post("/moments", openapi_extra=IMAGE_BODY)
async def upload(service: Running, view: ChosenView, request: Request, whole_frame: bool = True) -> dict[str, bool]:
    """Add the image that is the body to the moments. A `whole_frame` is turned and cut as the view's frames are."""

    def add(image: Image.Image) -> bool:
        classifier = service.classifier(None, view.name)
        (found,) = classifier.answer([image], classifier.framing if whole_frame else Framing())
        crop = found.crop._replace(region=view.taught_region)
        return service.held.add_moment("uploaded", view, found.signature, time.time(), crop)

    return {"kept": await service.with_upload(request, add)}


@routes.post("/frozen", status_code=201)
def freeze(service: Running, camera: ChosenCamera, time: str | None = None) -> dict[str, Any]:
    """Hold a camera's newest frame, or the one that Frigate recorded at `time`, to label its views at leisure."""
    frame = PastFrame.parse(service.table.setup.cameras[camera], time).fetch() if time else service.camera(camera)[1]
    frozen = service.held.freeze(camera, frame)
    return {"id": frozen.id, "camera": camera, "time": frozen.frame.time}


@routes.get("/frozen/{id}", **JPEG)
def frozen_picture(service: Running, id: int) -> Response:
    return jpeg(service.held.frozen(id).frame.pixels.image(), _FROZEN_SIZE)


@routes.post("/frozen/{id}/shots", status_code=201)
def label_views(service: Running, id: int, body: ViewLabels) -> list[PictureInfo]:
    """Make a shot of each view named, with its class."""
    frozen, shots = service.held.frozen(id), []
    views = {view.name: view for view in service.table.setup.views_of(frozen.camera)}
    for name, label in body.labels.items():
        view = views[choose_name(name, views, "view")]
        shots.append(HeldPicture.shot(view, label, _cut_for(service, view, label)(frozen.frame)))
    return _listed(service.held.add_shots(shots))


@routes.post("/learn", status_code=202)
def learn(service: Running, name: ClassifierName, body: LearnBody) -> JobStatus:
    """Learn from a classifier's shots, which are forgotten once it has. `afresh` replaces all earlier lessons."""
    lesson = Lesson(**body.model_dump(exclude={"epochs"}), settings={"epochs": body.epochs})
    return service.job.start(service.classifier(name), lesson)


@routes.get("/learn")
def learning_progress(service: Running) -> JobStatus:
    return service.job.latest


@routes.delete("/learn", status_code=204)
def skip_refining(service: Running) -> None:
    """End the lesson now, and keep what it has learned so far."""
    service.job.skip()


@routes.get("/learn/shots/{id}", **JPEG)
def suspect_picture(service: Running, id: int) -> Response:
    """A shot of the last lesson, by the `name` of one of its `suspects`."""
    return jpeg(Image.fromarray(service.job.suspect(id).crop.pixels), MAX_IMAGE_SIZE)


@routes.post("/learn/amend", status_code=202)
def amend(service: Running, body: AmendBody) -> JobStatus:
    """Learn the last lesson again, in its place, with these shots relabelled or, for null, dropped.

    With `afresh` it replaces all earlier lessons, and looks for a tighter region.
    """
    return service.job.amend(body.labels, body.afresh)


@routes.get("/recent")
def recent_readings(service: Running, view: ChosenView) -> list[PictureInfo]:
    """The pictures at a view's last changes of state, oldest first."""
    return _listed(service.held.newest("recent", view.name))


@routes.post("/recent", status_code=201)
def hold_reading(service: Running, view: ChosenView) -> PictureInfo:
    """Add the latest reading to them, so that the picture which is looked at is the one that is corrected."""
    service.classifier(view.classifier)  # refuses one that is not started
    return _listed([service.held.add_recent(service.commands.latest_reading(view.name))])[0]


@routes.put("/recent/{id}", status_code=204)
def keep_reading(service: Running, id: int) -> None:
    """Hold one for a correction, though later changes push it off the list."""
    service.held.keep(id)


@routes.post("/correct")
def correct(service: Running, body: CorrectBody, view: ViewFilter) -> Correction:
    """Teach one picture's class at once: a held `picture`, or else that of the view's latest reading."""
    if body.picture is None:
        chosen = service.table.setup.view(view)
        service.classifier(chosen.classifier)  # refuses one that is not started
        return service.commands.correct(chosen.name, body.label, body.domain)
    found = service.held.find([body.picture])[0]
    return service.classifier(None, found.view).correct(found.crop, body.label, domain=body.domain)


@routes.delete("/correct")
def drop_correction(classifier: ChosenClassifier, version: int) -> Status:
    """Take away the correction that made this version, and keep everything since."""
    return classifier.drop_correction(version)


@routes.get("/correct")
def corrections(classifier: ChosenClassifier) -> list[CorrectionInfo]:
    """Those that the active version holds, however old."""
    return classifier.corrections()


@routes.get("/mqtt")
def teaching_over_mqtt(service: Running) -> dict[str, bool]:
    config = service.table.setup.config
    return {"has_broker": bool(config.mqtt), "teach": config.mqtt_teach}


@routes.put("/mqtt", status_code=204)
def allow_teaching_over_mqtt(service: Running, body: MqttBody) -> None:
    """Set `mqtt_teach`: whether commands over MQTT may correct a view or set a reading."""
    if os.environ.get("EDGE_FSDIL_MQTT_TEACH"):
        raise ConflictError(
            "That is set outside the site's file.",
            "Change `mqtt_teach` in the app's options, or EDGE_FSDIL_MQTT_TEACH.",
        )
    service.site.set_setting("mqtt_teach", body.teach or None)
    service.table.follow()


@routes.post("/undo")
def undo(classifier: ChosenClassifier, body: UndoBody) -> Status:
    """Go back from a version, but only if it is still the active one, so that nothing later is lost with it."""
    classifier.store.rollback(only_from=body.version)
    return classifier.status()


@routes.get("/history")
def versions(classifier: ChosenClassifier) -> list[VersionInfo]:
    return classifier.history()


@routes.post("/rollback")
def rollback(classifier: ChosenClassifier, body: RollbackBody | None = None) -> Status:
    """Activate a version; by default, the one before the active one."""
    return classifier.rollback(body.version if body else None)


@routes.put("/pin", status_code=204)
def pin(classifier: ChosenClassifier, body: PinBody) -> None:
    """Keep a version for good, or no longer."""
    classifier.pin(body.version, body.pinned)


@routes.post("/publish")
def publish(service: Running, name: ClassifierName) -> Published:
    """Offer the active version to the fleet, and tell what its devices made of it."""
    return service.outputs.publish(name)
