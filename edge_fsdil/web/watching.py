"""The routes that show what the cameras see now."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import asdict
from functools import lru_cache
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from edge_fsdil.answering import Prediction
from edge_fsdil.cameras.address import CameraSettings
from edge_fsdil.cameras.pinning import changed_certificates
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.pictures.region import within
from edge_fsdil.site.config import Setup, View
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.site.rules import VIEW_RULES
from edge_fsdil.teaching.commands import UnavailableError
from edge_fsdil.versions.version import Version
from edge_fsdil.watching.states import Row, ViewState
from edge_fsdil.web.choices import ChosenCamera, ChosenView, ClassifierName, Running, ViewFilter
from edge_fsdil.web.gatekeeper import RefusedError
from edge_fsdil.web.service import IMAGE_BODY, JPEG, JsonBody, Service, jpeg

_TICK_SECONDS = 0.2

Overview = dict[str, dict[str, Any]]  # parts, each with its entries by name

routes = APIRouter()


@routes.get("/site")
def overview(service: Running) -> Overview:
    """Cameras, views, classifiers, every view's state, and the work that is under way."""
    site, table, held = service.site, service.table, service.held
    with table.lock:
        table.follow()
        setup, versions, rows = table.setup, table.versions, table.rows
    views, spare = _of_setup(site, setup)
    return {
        "about": {
            "problem": site.problem and str(site.problem),
            "fleet": service.outputs.fleet,
            "spare_classifiers": spare,
            "certificates": changed_certificates(),
        },
        "cameras": {name: _camera(service, name, settings) for name, settings in setup.cameras.items()},
        "views": views,
        "classifiers": {name: _classifier(service, setup, name, version) for name, version in versions.items()},
        "states": {name: _state(row, setup.views[name]) for name, row in rows.items()},
        "readings": service.outputs.meters.overview(),
        "work": {
            "shots": [shot.summary for shot in held.shots],
            "capturing": held.capturing.copy(),
            "lesson": service.job.overview(),
            "questions": [each.summary for each in held.newest("unsure", None)],
            "starting": service.starter.latest and asdict(service.starter.latest),
            "notices": held.notices(),
        },
    }


@routes.get("/changes", response_class=StreamingResponse, responses={200: {"content": {"text/event-stream": {}}}})
def stream_of_changes(service: Running) -> Response:
    """Server-sent events: first all of /api/site, and then five times a second what has changed in it."""

    async def events() -> AsyncIterator[str]:
        before: Overview = {}
        while not service.loop.is_stopped:
            now = await run_in_threadpool(overview, service)
            yield f"data:{json.dumps(_changes(before, now), separators=(',', ':'))}\n\n"
            before = now
            await asyncio.sleep(_TICK_SECONDS)

    return StreamingResponse(events(), media_type="text/event-stream", headers={"x-accel-buffering": "no"})


@routes.get("/status")
def status(service: Running, name: ClassifierName, only: ViewFilter) -> dict[str, Any]:
    """A classifier's active version and engine, with the camera and region of the view named or of its first."""
    setup = service.table.setup
    view = only or next((one.name for one in setup.views.values() if one.classifier == name), None)
    found, about = service.classifier(name, view), {"fleet": service.outputs.fleet, "view": view, "classifier": name}
    camera = view and str(setup.cameras[setup.views[view].camera].address)
    return asdict(found.status()) | asdict(found.runtime) | about | {"camera": camera}


@routes.get("/state")
def state(service: Running, view: ChosenView) -> ViewState:
    """The held state, as MQTT gets it."""
    return service.row(view.name).as_json()


@routes.get("/states")
def states(service: Running) -> list[ViewState]:
    """That of every view."""
    return [row.as_json() for row in service.table.rows.values()]


@routes.get("/reading")
def reading(service: Running, view: ChosenView) -> dict[str, Any]:
    """The latest frame's own result, as a line of `infer --json`."""
    return service.row(view.name).reading.as_json()


@routes.post("/look")
async def look_now(service: Running, view: ChosenView) -> ViewState:
    """Judge a fresh picture at once. The state needs no `hold`, and is published even if it is unchanged."""
    answer = await run_in_threadpool(service.commands.look_now, view.name)
    try:
        return (await asyncio.shield(asyncio.wrap_future(answer))).as_json()  # others may be waiting for it too
    except EdgeFsdilError as error:
        raise UnavailableError(error.cause, error.next_step) from None


class PauseBody(JsonBody):
    paused: bool


@routes.put("/pause", status_code=204)
def pause(service: Running, view: ChosenView, body: PauseBody) -> None:
    """A paused view is unavailable, with the reason "paused". It stays so across a restart."""
    service.commands.set_paused(view.name, body.paused)


@routes.get("/picture", **JPEG)
def picture_of_change(service: Running, view: ChosenView) -> Response:
    """The view's region at its last change of state."""
    if (picture := service.commands.pictures.get(view.name)) is None:
        next_step = "Try again when it has shown a state." if view.picture else "Set `picture = true` for it."
        raise RefusedError(404, f"No picture of {view.name!r} is kept.", next_step)
    return Response(picture, media_type="image/jpeg")


class PositionBody(JsonBody):
    move_regions: bool = True


@routes.post("/position")
def accept_position(service: Running, camera: ChosenCamera, body: PositionBody | None = None) -> dict[str, list[str]]:
    """Take where a moved camera is now for its place. Its regions move along; those that cannot are paused."""
    return {"paused": service.commands.accept_position(camera, body.move_regions if body else True)}


@routes.get("/frame", **JPEG)
def frame(service: Running, camera: ChosenCamera, size: Annotated[int, Query(ge=16, le=4096)] = 960) -> Response:
    """A camera's whole picture, at most `size` pixels a side."""
    return jpeg(service.camera(camera)[1].pixels.image(), size)


@routes.post("/classify", openapi_extra=IMAGE_BODY)
async def classify(service: Running, view: ChosenView, request: Request) -> Prediction:
    """Classify the image that is the request's body, turned and cut as the view's frames are. It stays in memory."""
    return await service.with_upload(request, lambda picture: service.classifier(None, view.name).predict(picture))


def _changes(before: Overview, after: Overview) -> Overview:
    """The entries that are new or differ, and under "removed" the names of those that are gone."""
    changed, removed = {}, {}
    for part, entries in after.items():
        old = before.get(part, {})
        changed[part] = {name: entry for name, entry in entries.items() if name not in old or old[name] != entry}
        removed[part] = [name for name in old if name not in entries]
    changed["removed"] = {part: names for part, names in removed.items() if names}
    return {part: entries for part, entries in changed.items() if entries}


@lru_cache(maxsize=1)
def _of_setup(site: SiteFolder, setup: Setup) -> tuple[dict[str, Any], list[str]]:
    """The views, and the spare classifiers."""
    keys = ("camera", "classifier", "region", *VIEW_RULES)
    views = {name: {key: getattr(view, key) for key in keys} for name, view in setup.views.items()}
    return views, site.spare_classifiers()


def _classifier(service: Service, setup: Setup, name: str, version: Version | None) -> dict[str, Any]:
    trouble = service.loop.judges.troubles.get(name)
    about = {"started": version is not None, "trouble": trouble and str(trouble)}
    if version is None:
        return about | {"classes": [], "untaught": (), "conditions": [], "stale": [], "domain": None}
    home, part = setup.homes[name], version.found_region
    framing = setup.sight(home).framing
    return about | {
        "classes": version.class_names,
        "untaught": version.untaught,
        "conditions": version.domains,
        "stale": version.stale_domains(framing.watched, framing.known_rotation),
        "domain": version.latest_domain if version.lessons else None,
        "version": version.number,
        "backbone": version.backbone.name,
        "image_size": version.backbone.image_size,
        "found_regions": {view.name: within(view.region, part) for view in setup.views_using(home)} if part else {},
    }


def _camera(service: Service, name: str, settings: CameraSettings) -> dict[str, Any]:
    feed = service.loop.feeds.get(name)
    camera, position = (feed.camera, feed.position) if feed else (None, None)
    if camera is None or camera.settings != settings:
        status, camera = "opening" if service.loop.is_started else "building", None
    else:
        status = "lost" if camera.is_lost else "ended" if camera.ended else "ok" if camera.latest else "opening"
    return {
        "source": str(settings.address),
        "user": settings.user,
        "has_password": bool(settings.password),
        "fps": settings.fps,
        "rotation": settings.rotation,
        "status": status,
        "shift": round(100 * position.shift.distance(position.scene.accepted), 1) if position else 0,
        "moved": bool(position and position.is_too_far),
        "trouble": str(camera.trouble) if camera and camera.trouble else None,
    }


def _state(row: Row, view: View) -> dict[str, Any]:
    now, found = row.state, row.reading.prediction
    return {
        "state": now.name,
        "label": now.label,
        "available": now.available,
        "confidence": row.confidence and round(row.confidence, 2),
        "best": found.best if found and now.label is None else None,
        "reason": now.reason,
        "drift": row.reading.drift,
        "since": row.since,
        "looked": crop.time if view.look == "asked" and (crop := row.reading.crop) else None,
    }
