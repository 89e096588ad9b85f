"""The routes that change cameras, views, regions and classes."""

from contextlib import closing
from dataclasses import asdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from edge_fsdil.api import Status
from edge_fsdil.cameras.address import CameraAddress, CameraSettings, ListedCamera
from edge_fsdil.cameras.camera import Camera
from edge_fsdil.cameras.devices import find_cameras
from edge_fsdil.cameras.hubs import FrigateCamera, HomeAssistantCamera, home_assistant_for
from edge_fsdil.cameras.pinning import accept_certificate
from edge_fsdil.core.limits import MAX_IMAGE_SIZE, MAX_VIEWS
from edge_fsdil.core.names import find_name
from edge_fsdil.site.config import choose_name
from edge_fsdil.site.folder import Changes, checked_camera_changes
from edge_fsdil.site.rules import DeviceClass, Rotation
from edge_fsdil.teaching import lesson_job
from edge_fsdil.teaching.starting import StartStatus
from edge_fsdil.web.choices import ChosenCamera, ChosenClassifier, ChosenView, ClassifierName, Running
from edge_fsdil.web.gatekeeper import RefusedError
from edge_fsdil.web.service import JPEG, JsonBody, jpeg

Corner = tuple[float, float]
Area = tuple[float, float, float, float] | tuple[Corner, Corner, Corner, Corner]

_TEST_PICTURE_SIZE = 960

routes = APIRouter()


class ServerBody(JsonBody):
    source: str
    user: str | None = None
    password: str | None = None
    token: str | None = None


class NewCamera(ServerBody):
    name: str
    fps: Annotated[float, Field(gt=0, le=1_000)] | None = None
    rotation: Rotation | None = None


class CameraChanges(NewCamera):
    """What is left out stays as it is, except that a new `source` drops the password and the token."""

    name: str | None = None  # type: ignore[assignment]
    source: str | None = None  # type: ignore[assignment]


class CertificateBody(JsonBody):
    fingerprint: str


class NewView(JsonBody):
    name: str
    region: Area | None = None


class NewViews(JsonBody):
    camera: str | None = None
    classifier: str | None = None  # None makes a new one
    views: Annotated[list[NewView], Field(min_length=1, max_length=MAX_VIEWS)]


class ViewChanges(JsonBody):
    name: str | None = None
    region: Area | None = None
    classifier: str | None = None
    paused: bool | None = None
    look: Literal["always", "asked"] | None = None
    picture: bool | None = None
    least_confidence: dict[str, Annotated[float, Field(ge=0, le=1)]] | None = None  # replaces that of every class
    device_class: DeviceClass | None = None
    on_class: str | None = None


class StartBody(JsonBody):
    classes: list[str]
    backbone: str | None = None
    image_size: Annotated[int, Field(ge=0, le=MAX_IMAGE_SIZE)] | None = None  # 0: the backbone's default


class NameBody(JsonBody):
    name: str


@routes.get("/cameras/found")
def found_cameras() -> list[ListedCamera]:
    """USB and CSI cameras on this device."""
    return find_cameras()


@routes.post("/cameras/listed")
def listed_cameras(service: Running, body: ServerBody) -> list[ListedCamera]:
    """The cameras of `homeassistant://` (404 if the site knows none), or of `frigate://HOST:PORT` with its login."""
    address, table = CameraAddress.parse_server(body.source), service.table.setup.home_assistant
    settings = CameraSettings(address, body.user or None, body.password or None, body.token, home_assistant=table)
    if address.scheme == "frigate":
        return FrigateCamera(settings).cameras()
    if home_assistant_for(table).url is None:
        raise RefusedError(404, "This site knows no Home Assistant.", "Set `url` and `token` under [home_assistant].")
    return HomeAssistantCamera(settings).cameras()


@routes.post("/cameras/test", **JPEG)
def test_camera(service: Running, body: CameraChanges, camera: str | None = None) -> Response:
    """A picture from a camera that is not added yet, or from the one named as it would be after these changes."""
    cameras = service.table.setup.cameras
    old = cameras[choose_name(camera, cameras, "camera")] if camera else None
    changes = checked_camera_changes(body.changes() if old else {"source": ""} | body.changes())
    address = CameraAddress.parse(changes["source"]) if "source" in changes or old is None else old.address
    told = {key: changes.get(key, getattr(old, key, None)) for key in ("user", "password", "token", "rotation")}
    given: Changes = {key: value for key, value in told.items() if value}
    settings = CameraSettings(address, home_assistant=service.table.setup.home_assistant, **given)
    for other in (feed.camera for feed in service.loop.feeds.values()):
        if other.address == address and address.kind != "stream" and (frame := other.latest):  # it has one owner
            turn = (settings.rotation - other.settings.rotation) % 360
            return jpeg(frame.pixels.turned(turn).image(), _TEST_PICTURE_SIZE)
    with closing(Camera(settings)) as opened:
        opened.wait_until_open()
        return jpeg((opened.latest or opened.fresh_frame()).pixels.image(), _TEST_PICTURE_SIZE)


@routes.put("/cameras/certificate", status_code=204)
def accept_changed_certificate(body: CertificateBody) -> None:
    """One of `about.certificates` in /api/site. The camera's login is then sent to whoever shows it."""
    accept_certificate(body.fingerprint)


@routes.post("/cameras", status_code=201)
def add_camera(service: Running, body: NewCamera) -> dict[str, str]:
    """The source is a device or an rtsp, http(s), homeassistant, frigate or csi address, and never a file."""
    return {"name": service.site.add_camera(body.name, body.changes())}


@routes.patch("/cameras")
def change_camera(service: Running, camera: ChosenCamera, body: CameraChanges) -> dict[str, str]:
    """A new `rotation` turns its views' regions with the picture."""
    return {"name": service.site.change_camera(camera, body.name, body.changes())}


@routes.delete("/cameras", status_code=204)
def remove_camera(service: Running, camera: ChosenCamera) -> None:
    """With its views. Their classifiers stay in their folders."""
    service.site.remove_camera(camera)


@routes.post("/views", status_code=201)
def add_views(service: Running, body: NewViews) -> dict[str, Any]:
    """The classifier is one of the site's, or a plain folder name in it. Left out, it is a new one."""
    camera = choose_name(body.camera, service.table.setup.cameras, "camera")
    regions = [(view.name, view.changes().get("region")) for view in body.views]
    names, classifier = service.site.add_views(camera, body.classifier, regions)
    return {"views": names, "classifier": classifier}


@routes.patch("/views")
def change_view(service: Running, view: ChosenView, body: ViewChanges) -> dict[str, str]:
    """A `region` of null is the whole frame, and a `classifier` of null a new one. Either change drops its shots."""
    changes = body.changes()
    classes = service.table.classes(changes.get("classifier", view.classifier))
    if "least_confidence" in changes:
        least = (body.least_confidence or {}).items()
        changes["least_confidence"] = {find_name(name, classes, "class"): share for name, share in least} or None
    if body.on_class:
        changes["on_class"] = find_name(body.on_class, classes, "class")
    if "device_class" in changes and not body.device_class:
        changes["on_class"] = None
    return {"name": service.site.change_view(view.name, body.name, changes)}


@routes.delete("/views", status_code=204)
def remove_view(service: Running, view: ChosenView) -> None:
    service.site.remove_view(view.name)


@routes.get("/backbones")
def backbones(service: Running) -> list[dict[str, Any]]:
    """What a new classifier can be started on. The first, and its first size, are the default."""
    return [
        asdict(offer) | {"sizes": [{"pixels": pixels, "words": words} for pixels, words in offer.sizes.items()]}
        for offer in service.starter.offers()
    ]


@routes.post("/classifiers", status_code=202)
def start_classifier(service: Running, classifier: ClassifierName, body: StartBody) -> StartStatus:
    """Start a classifier whose home is empty. `work.starting` in /api/site follows the download and the build."""
    return service.starter.start(classifier, body.classes, body.backbone, body.image_size)


@routes.post("/classes", status_code=201)
def add_class(classifier: ChosenClassifier, body: NameBody) -> dict[str, str]:
    lesson_job.add_class(classifier, body.name)
    version = classifier.store.version()
    return {"name": version.class_names[version.class_index(body.name)]}


@routes.patch("/classes")
def rename_class(classifier: ChosenClassifier, label: str, body: NameBody) -> Status:
    """Its waiting shots follow the name."""
    return classifier.rename_class(label, body.name)


@routes.delete("/classes")
def remove_class(classifier: ChosenClassifier, label: str) -> Status:
    return classifier.remove_class(label)
