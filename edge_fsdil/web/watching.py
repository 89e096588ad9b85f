"""The routes that show what the cameras see, and what they have seen."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from typing import Annotated, Any
from zoneinfo import ZoneInfo, available_timezones

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from edge_fsdil.api import framing_of
from edge_fsdil.cameras.address import CameraSettings
from edge_fsdil.cameras.pinning import changed_certificates
from edge_fsdil.classifier.classifier import Prediction
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.outputs.history import Change, parse_since
from edge_fsdil.pictures.region import within
from edge_fsdil.site.config import Setup, View, choose_name
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.site.rules import VIEW_RULES
from edge_fsdil.teaching.lesson_job import LessonJob
from edge_fsdil.watching.states import Row, ViewState
from edge_fsdil.web.gatekeeper import RefusedError
from edge_fsdil.web.service import (
    IMAGE_BODY,
    JPEG,
    ChosenCamera,
    ChosenView,
    ClassifierName,
    JsonBody,
    Running,
    Service,
    ViewFilter,
    jpeg,
)

_TICK_SECONDS, _SHORTEST_SECONDS = 0.2, 1.0
_MOST_NEWS, _MOST_EVENTS = 200, 10_000
_STEPS = 600  # a shorter span would be thinner than a pixel

Overview = dict[str, dict[str, Any]]  # parts, each with its entries by name

routes = APIRouter()


@routes.get("/site")
def overview(service: Running) -> Overview:
    """Cameras, views, classifiers, every view's state, and the work that is under way."""
    site, table, held = service.site, service.table, service.held
    with table.lock:
        table.follow()
        setup, versions, rows = table.setup, table.versions, table.rows
    views, spare, framings = _of_setup(site, setup)
    classifiers: dict[str, Any] = {}
    for name, version in versions.items():
        trouble = service.loop.troubles.get(name)
        classifiers[name] = {
            "started": version is not None,
            "trouble": trouble and str(trouble),
            "classes": version.class_names if version else [],
            "untaught": version.untaught if version else (),
            "conditions": version.domains if version else [],
            "stale": version.stale_domains(framings[name].watched, framings[name].known_rotation) if version else [],
            "domain": version.latest_domain if version and version.lessons else None,
        }
        if version:
            backbone = version.backbone
            classifiers[name] |= {
                "version": version.number,
                "backbone": backbone.name,
                "image_size": backbone.image_size,
                "found_regions": {
                    view.name: within(view.region, version.found_region)
                    for view in setup.views.values()
                    if version.found_region and view.classifier == name
                },
            }
    return {
        "about": {
            "is_site": not setup.is_lone,
            "problem": site.problem and str(site.problem),
            "fleet": service.outputs.fleet,
            "spare_classifiers": spare,
            "certificates": changed_certificates(),
        },
        "cameras": {name: _camera(service, name, settings) for name, settings in setup.cameras.items()},
        "views": views,
        "classifiers": classifiers,
        "states": {name: _state(row, setup.views[name]) for name, row in rows.items()},
        "readings": service.outputs.meters.overview(),
        "work": {
            "shots": [shot.summary for shot in held.shots],
            "capturing": held.capturing.copy(),
            "lesson": _lesson(service.job),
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
    return service.row(view.name).state


@routes.get("/states")
def states(service: Running) -> list[ViewState]:
    """That of every view."""
    return [row.state for row in service.table.rows.values()]


@routes.get("/reading")
def reading(service: Running, view: ChosenView) -> dict[str, Any]:
    """The latest frame's own result, as a line of `infer --json`."""
    return service.row(view.name).reading.as_json()


@routes.post("/look")
async def look_now(service: Running, view: ChosenView) -> ViewState:
    """Judge a fresh picture at once. The state needs no `hold`, and is published even if it is unchanged."""
    answer = await run_in_threadpool(service.commands.look_now, view.name)
    try:
        return (await asyncio.shield(asyncio.wrap_future(answer))).state  # others may be waiting for it too
    except EdgeFsdilError as error:
        raise RefusedError(503, error.cause, error.next_step) from None


class PauseBody(JsonBody):
    paused: bool


@routes.put("/pause", status_code=204)
def pause(service: Running, view: ChosenView, body: PauseBody) -> None:
    """A paused view is unavailable, with the reason "paused". It stays so across a restart."""
    service.commands.set_paused(view.name, body.paused)


@routes.get("/picture", **JPEG)
def picture_of_change(service: Running, view: ChosenView) -> Response:
    """The view's region at its last change of state."""
    if (picture := service.commands.picture(view.name)) is None:
        next_step = "Try again when it has shown a state." if view.picture else "Set `picture = true` for it."
        raise RefusedError(404, f"No picture of {view.name!r} is kept.", next_step)
    return Response(picture, media_type="image/jpeg")


class PositionBody(JsonBody):
    move_regions: bool = True


@routes.post("/position")
def accept_position(service: Running, camera: ChosenCamera, body: PositionBody | None = None) -> dict[str, list[str]]:
    """Take where a moved camera is now for its place. Its regions move along; those that cannot are paused."""
    return {"paused": service.commands.accept_position(camera, body.move_regions if body else True)}


@routes.get("/timeline")
def news(service: Running, view: ViewFilter) -> list[ViewState]:
    """The last changes of state or version since the start, oldest first. They need no stored history."""
    return [entry for entry in service.news.copy() if view in (None, entry.view)][-_MOST_NEWS:]


@routes.get("/frame", **JPEG)
def frame(service: Running, camera: ChosenCamera, size: Annotated[int, Query(ge=16, le=4096)] = 960) -> Response:
    """A camera's whole picture, at most `size` pixels a side."""
    return jpeg(service.camera(camera)[1].image(), size)


@routes.post("/classify", openapi_extra=IMAGE_BODY)
async def classify(service: Running, view: ChosenView, request: Request) -> Prediction:
    """Classify the image that is the request's body, turned and cut as the view's frames are. It stays in memory."""
    return await service.with_upload(request, lambda picture: service.classifier(None, view.name).predict(picture))


@dataclass
class Span:
    state: str
    label: str | None
    available: bool
    time: float
    until: float
    times: int = 1  # how many stretches it stands for, that lie too close together to be drawn apart


@dataclass
class Total:
    state: str
    label: str | None
    available: bool
    seconds: float


@dataclass
class Timeline:
    view: str
    spans: list[Span] = field(default_factory=list)  # the longest first, since short ones are drawn over them
    totals: list[Total] = field(default_factory=list)  # exact, and the longest first


@dataclass
class Period:
    since: float
    until: float
    views: list[Timeline]
    removed: list[str]  # views that only the history knows


def _bounds(
    service: Running,
    since: Annotated[str, Query(description="An age such as 2h or 7d, a date or a time.")] = "1d",
    until: Annotated[str | None, Query(description="In the same forms. Default: now.")] = None,
    view: Annotated[str | None, Query(description="It may have been removed. Default: all.")] = None,
) -> tuple[float, float, str | None]:
    if view and view not in service.table.setup.views:
        view = choose_name(view, [*service.outputs.events.views(), *service.table.setup.views], "view")
    return parse_since(since), min(parse_since(until or "0s"), time.time()), view or None


Bounds = Annotated[tuple[float, float, str | None], Depends(_bounds)]


@routes.get("/events")
def events(
    service: Running, bounds: Bounds, limit: Annotated[int, Query(ge=1, le=_MOST_EVENTS)] = 1_000
) -> list[Change]:
    """The stored changes of state, oldest first. The limit keeps the newest."""
    return service.outputs.events.events(*bounds, limit)


@routes.get("/events.csv", response_class=StreamingResponse, responses={200: {"content": {"text/csv": {}}}})
def events_as_csv(service: Running, bounds: Bounds, zone: str | None = None) -> Response:
    """All of them, for a spreadsheet. Times are in a `zone` such as Europe/Paris, or else in the device's."""
    service.outputs.events.events(*bounds, limit=1)  # an unreadable history is refused before the 200
    rows = service.outputs.events.csv(*bounds, ZoneInfo(zone) if zone and zone in available_timezones() else None)
    headers = {"content-disposition": 'attachment; filename="history.csv"'}
    return StreamingResponse(rows, media_type="text/csv", headers=headers)


@routes.get("/spans")
def spans(service: Running, bounds: Bounds) -> Period:
    """For each view, a timeline at a screen's resolution and the exact seconds in each state.

    A history that is younger than the period fills the timelines all the same.
    """
    (since, until, view), history, views = bounds, service.outputs.events, service.table.setup.views
    since = min(history.beginning(since, until), until - _SHORTEST_SECONDS)
    removed = [name for name in history.views() if name not in views]
    found = timelines(history.stream(since, until, view), [view] if view else list(views) or removed, since, until)
    return Period(since, until, found, removed)


def timelines(events: Iterable[Change], views: list[str], since: float, until: float) -> list[Timeline]:
    """`events` come oldest first. Only stretches of one state are ever joined, so that none is hidden."""
    step, found = (until - since) / _STEPS, {view: Timeline(view) for view in views}
    latest: dict[tuple[object, ...], Span] = {}
    totals: dict[tuple[object, ...], Total] = {}
    for event in (event for event in events if event.view in found):
        kind, timeline = (event.state, event.label, event.available), found[event.view]
        for start, end in event.stretches(since, until):
            if (last := latest.get(key := (event.view, kind))) is None:
                timeline.totals.append(totals.setdefault(key, Total(*kind, 0)))
            totals[key].seconds = round(totals[key].seconds + end - start, 3)
            if last and last.time <= start < last.until + step:
                last.until, last.times = max(last.until, end), last.times + 1
            else:
                timeline.spans.append(span := Span(*kind, start, end))
                latest[key] = span
    for timeline in found.values():
        timeline.spans.sort(key=lambda span: span.time - span.until)
        timeline.totals.sort(key=lambda total: -total.seconds)
    return list(found.values())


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
def _of_setup(site: SiteFolder, setup: Setup) -> tuple[dict[str, Any], list[str], dict[str, Any]]:
    """The views, the spare classifiers, and each classifier's framing."""
    keys = ("camera", "classifier", "region", *VIEW_RULES)
    views = {name: {key: getattr(view, key) for key in keys} for name, view in setup.views.items()}
    return (
        views,
        site.spare_classifiers(),
        {name: framing_of(setup, home)[0] for name, home in setup.homes.items()},
    )


def _camera(service: Service, name: str, settings: CameraSettings) -> dict[str, Any]:
    camera, position = service.loop.cameras.get(name), service.loop.position(name)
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


def _lesson(job: LessonJob) -> dict[str, Any]:
    """Without each shot's answer, which is too much to copy five times a second. /api/learn has them."""
    latest = job.latest
    results = {name: result.without_answers() for name, result in latest.results.items()}
    return asdict(replace(latest, results=results)) | {"in_use": job.is_in_use(), "has_shots": job.has_shots()}


def _state(row: Row, view: View) -> dict[str, Any]:
    now, found = row.state, row.reading.prediction
    return {
        "state": now.state,
        "label": now.label,
        "available": now.available,
        "confidence": now.confidence and round(now.confidence, 2),
        "best": found.best if found and now.label is None else None,
        "reason": now.reason,
        "drift": now.drift,
        "since": row.since,
        "looked": crop.time if view.look == "asked" and (crop := row.reading.crop) else None,
    }
