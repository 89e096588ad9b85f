"""The HTTP API and the page."""

import asyncio
import io
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from PIL import Image
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import ClientDisconnect

from edge_fsdil.api.results import Prediction, Status, VersionInfo
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.limits import MAX_CAMERA_SHOTS, MAX_UPLOAD_BYTES
from edge_fsdil.service.fleet import Fleet
from edge_fsdil.service.gatekeeper import UPLOAD_PATH, refusal, too_large
from edge_fsdil.service.learning_job import BusyError, JobStatus
from edge_fsdil.service.metrics import Metrics
from edge_fsdil.service.shots import NotFoundError, Shot
from edge_fsdil.service.station import Announcement, Station
from edge_fsdil.sources.pictures import decode, to_image

_PAGE = {
    "/": ("index.html", "text/html"),
    "/app.js": ("app.js", "text/javascript"),
    "/style.css": ("style.css", "text/css"),
}
_UPLOAD_SECONDS = 60
_VIEW_SIZE = (960, 960)
_JPEG: dict[int | str, dict[str, Any]] = {200: {"content": {"image/jpeg": {}}}}
_IMAGE_BODY = {
    "requestBody": {"required": True, "content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}
}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class RegionBody(Body):
    roi: tuple[float, float, float, float]


class LabelBody(Body):
    label: str


class CaptureBody(LabelBody):
    count: Annotated[int, Field(ge=1, le=MAX_CAMERA_SHOTS)] = 4


class LearnBody(Body):
    domain: str
    method: str | None = None
    epochs: Annotated[int, Field(ge=1, le=10_000)] | None = None
    force: bool = False


class RollbackBody(Body):
    version: int | None = None


class ShotInfo(BaseModel):
    id: int
    label: str
    time: float


def create_app(station: Station, metrics: Metrics, fleet: Fleet | None) -> FastAPI:
    app = FastAPI(
        title="edge-fsdil", version=version("edge-fsdil"), docs_url=None, redoc_url=None
    )  # those load from the internet
    for routes in (_watching(station, fleet), _teaching(station), _versions(station, fleet)):
        app.include_router(routes, dependencies=[Depends(HTTPBearer(auto_error=False))])

    @app.exception_handler(EdgeFsdilError)
    def explain(request: Request, error: EdgeFsdilError) -> Response:
        return refusal({NotFoundError: 404, BusyError: 409}.get(type(error), 400), error.cause, error.next_step)

    @app.exception_handler(RequestValidationError)
    def explain_body(request: Request, error: RequestValidationError) -> Response:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        return refusal(422, f"The request is not as expected: {faults!a}.", "/openapi.json describes each route.")

    @app.get("/health")
    async def health(response: Response) -> dict[str, str]:
        """200 while frames are being classified, and 503 while the camera is lost."""
        available = station.announcement.available
        response.status_code = 200 if available else 503
        return {"status": "ok" if available else "unavailable"}

    @app.get("/metrics", response_class=Response)
    def prometheus_metrics() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    def page(request: Request) -> Response:
        name, kind = _PAGE[request.scope["path"]]
        return Response((Path(__file__).parent / "page" / name).read_bytes(), media_type=kind)

    for path in _PAGE:
        app.get(path, include_in_schema=False)(page)
    return app


def _watching(station: Station, fleet: Fleet | None) -> APIRouter:
    routes, classifier, one_at_a_time = APIRouter(), station.classifier, asyncio.Lock()

    @routes.get("/api/status")
    def status() -> dict[str, Any]:
        """The active version, the engine and the camera."""
        found = asdict(classifier.status()) | asdict(classifier.runtime)
        return found | {"camera": str(station.watcher.camera.address), "fleet": fleet and fleet.name}

    @routes.get("/api/state")
    def state() -> Announcement:
        """The debounced state, as MQTT gets it."""
        return station.announcement

    @routes.get("/api/reading")
    def reading() -> dict[str, Any]:
        """The latest frame's own result, as a line of `infer --json`."""
        return station.reading.as_json()

    @routes.get("/api/timeline")
    def timeline() -> list[Announcement]:
        """Recent changes of state or version, oldest first."""
        return list(station.timeline.copy())

    @routes.get("/api/frame", response_class=Response, responses=_JPEG)
    def frame() -> Response:
        """The camera's whole picture."""
        newest = station.watcher.camera.frames.item
        if newest is None or not station.announcement.available:
            return refusal(503, "The camera is unavailable.", "It is being reconnected.")
        return _jpeg(to_image(newest.pixels, "bgr"))

    @routes.post(UPLOAD_PATH, response_model=Prediction, openapi_extra=_IMAGE_BODY)
    async def classify(request: Request) -> Prediction | Response:
        """Classify the image that is the request's body, of at most 32 MiB. It stays in memory."""
        if request.headers.get("content-type", "").startswith("multipart/"):
            return refusal(415, "The picture came inside a form.", "Send it as the body: curl --data-binary @FILE.")
        try:
            body = await asyncio.wait_for(_capped_body(request), _UPLOAD_SECONDS)
        except (asyncio.TimeoutError, ClientDisconnect):
            return refusal(408, f"The picture did not arrive within {_UPLOAD_SECONDS} seconds.", "Send it again.")
        if body is None:
            return refusal(*too_large(MAX_UPLOAD_BYTES))
        async with one_at_a_time:  # a decoded picture can take hundreds of megabytes
            return await run_in_threadpool(lambda: classifier.predict(decode(body, "that was posted")))

    @routes.put("/api/roi")
    def set_region(body: RegionBody) -> Status:
        """Watch x, y, width and height, as fractions of the frame. Shots taken before are dropped."""
        return classifier.set_region(body.roi)

    @routes.delete("/api/roi")
    def clear_region() -> Status:
        return classifier.set_region(None)

    return routes


def _teaching(station: Station) -> APIRouter:
    routes, box = APIRouter(prefix="/api"), station.box

    def described(shots: list[Shot]) -> list[ShotInfo]:
        return [ShotInfo(id=shot.id, label=shot.label, time=shot.time) for shot in shots]

    @routes.get("/shots")
    def shots() -> list[ShotInfo]:
        return described(box.shots())

    @routes.post("/shots", status_code=201)
    def capture(body: CaptureBody) -> list[ShotInfo]:
        """Take varied shots of a class over the next second or so."""
        return described(station.capture(body.label, body.count))

    @routes.delete("/shots", status_code=204)
    def drop_all() -> None:
        box.drop([shot.id for shot in box.shots()])

    @routes.get("/unsure")
    def unsure_frames() -> list[ShotInfo]:
        """Recent doubtful frames with their best guess, if `unsure_frames` is set. They share the shots' ids."""
        return described(box.unsure())

    @routes.get("/shots/{id}", response_class=Response, responses=_JPEG)
    def picture(id: int) -> Response:
        return _jpeg(Image.fromarray(box.find(id).pixels))

    @routes.put("/shots/{id}")
    def label(id: int, body: LabelBody) -> ShotInfo:
        """Make a shot of an unsure frame, or move a shot to another class."""
        return described([station.label(id, body.label)])[0]

    @routes.delete("/shots/{id}", status_code=204)
    def drop(id: int) -> None:
        box.drop([box.find(id).id])

    @routes.post("/learn", status_code=202)
    def learn(body: LearnBody) -> JobStatus:
        """Learn from the shots. They are forgotten once the new version is active."""
        return station.learn(body.domain, body.method, body.epochs, body.force)

    @routes.get("/learn")
    def learning_progress() -> JobStatus:
        return station.job.latest

    return routes


def _versions(station: Station, fleet: Fleet | None) -> APIRouter:
    routes = APIRouter(prefix="/api")

    @routes.get("/history")
    def history() -> list[VersionInfo]:
        return station.classifier.history()

    @routes.post("/rollback")
    def rollback(body: RollbackBody | None = None) -> Status:
        """Activate a version; by default, the one before the active one."""
        return station.classifier.rollback(body.version if body else None)

    @routes.post("/publish")
    def publish() -> dict[str, int]:
        """Offer the active version to the fleet."""
        if fleet is None:
            raise EdgeFsdilError("This device is in no fleet.", "Start `serve` with --mqtt URL and --fleet NAME.")
        return {"version": fleet.publish()}

    return routes


async def _capped_body(request: Request) -> io.BytesIO | None:
    body = io.BytesIO()
    async for chunk in request.stream():
        if body.tell() + len(chunk) > MAX_UPLOAD_BYTES:
            return None
        body.write(chunk)
    body.seek(0)
    return body


def _jpeg(image: Image.Image) -> Response:
    image.thumbnail(_VIEW_SIZE, Image.Resampling.BILINEAR, reducing_gap=1.0)
    image.save(encoded := io.BytesIO(), "JPEG", quality=80)
    return Response(encoded.getvalue(), media_type="image/jpeg")
