"""The routes for the history: its changes of state, the time in each state, and timelines to draw."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any
from zoneinfo import ZoneInfo, available_timezones

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import StreamingResponse

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.outputs.history import Bounds, Change, parse_since
from edge_fsdil.outputs.totals import StateTotal, Step, Stretches, add_up, totals_as_csv
from edge_fsdil.site.config import choose_name
from edge_fsdil.web.choices import Running

_MOST_EVENTS, _MOST_TOTALS = 10_000, 50_000
_SHORTEST_SECONDS = 1.0
_STEPS = 600  # a shorter bar would be thinner than a pixel
_CSV: dict[str, Any] = {"response_class": StreamingResponse, "responses": {200: {"content": {"text/csv": {}}}}}

routes = APIRouter()


@dataclass
class TimelineBar:
    state: str
    label: str | None
    available: bool
    time: float
    until: float
    times: int = 1  # how many stretches it stands for, that lie too close together to be drawn apart


@dataclass
class Timeline:
    view: str
    spans: list[TimelineBar] = field(default_factory=list)  # the longest first, since short ones are drawn over them
    totals: list[StateTotal] = field(default_factory=list)  # exact, and the longest first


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
) -> Bounds:
    if view and view not in service.table.setup.views:
        view = choose_name(view, [*service.outputs.history.views(), *service.table.setup.views], "view")
    return Bounds(parse_since(since), min(parse_since(until or "0s"), time.time()), view or None)


def _zone(zone: Annotated[str | None, Query(description="Such as Europe/Paris. Default: the device's.")] = None) -> Any:
    return ZoneInfo(zone) if zone and zone in available_timezones() else None


ChosenBounds = Annotated[Bounds, Depends(_bounds)]
Zone = Annotated[ZoneInfo | None, Depends(_zone)]
Limit = Annotated[int, Query(ge=1, le=_MOST_EVENTS)]


@routes.get("/events")
def events(service: Running, bounds: ChosenBounds, limit: Limit = 1_000) -> list[Change]:
    """The stored changes of state, oldest first. The limit keeps the newest."""
    return service.outputs.history.events(bounds, limit)


@routes.get("/events.csv", **_CSV)
def events_as_csv(service: Running, bounds: ChosenBounds, zone: Zone) -> Response:
    """All of them, for a spreadsheet."""
    service.outputs.history.events(bounds, limit=1)  # an unreadable history is refused before the 200
    return _download("history.csv", service.outputs.history.csv(bounds, zone))


@routes.get("/totals")
def totals(service: Running, bounds: ChosenBounds, zone: Zone, by: Step | None = None) -> list[StateTotal]:
    """The seconds in each state and the changes into it: in all, or `by` the whole local hour or day."""
    found = service.outputs.history.totals(bounds, by, zone)
    if len(found) > _MOST_TOTALS:
        raise EdgeFsdilError(
            f"That is {len(found):,} rows, and {_MOST_TOTALS:,} are allowed.",
            "Choose one view, days or a shorter time, or take the CSV file.",
        )
    return found


@routes.get("/totals.csv", **_CSV)
def totals_for_a_spreadsheet(service: Running, bounds: ChosenBounds, zone: Zone, by: Step | None = None) -> Response:
    """The same, with no limit."""
    return _download("totals.csv", totals_as_csv(service.outputs.history.totals(bounds, by, zone), by))


@routes.get("/spans")
def spans(service: Running, bounds: ChosenBounds) -> Period:
    """For each view, a timeline at a screen's resolution and the exact seconds in each state.

    A history that is younger than the period fills the timelines all the same.
    """
    (since, until, view), history, views = bounds, service.outputs.history, service.table.setup.views
    since = min(history.beginning(since, until), until - _SHORTEST_SECONDS)
    removed = [name for name in history.views() if name not in views]
    shown = [view] if view else list(views) or removed
    found = timelines(history.stretches(Bounds(since, until, view)), shown, (until - since) / _STEPS)
    return Period(since, until, found, removed)


def timelines(stretches: Stretches, views: list[str], gap: float) -> list[Timeline]:
    """Stretches less than `gap` apart are joined, but only those of one state, so that none is hidden."""
    found = {kind.view: Timeline(kind.view) for kind in stretches.kinds}
    latest: dict[int, TimelineBar] = {}
    columns = stretches.times.tolist(), stretches.ends.tolist(), stretches.own.tolist()
    for start, end, own in sorted(zip(*columns, strict=True)):
        if (last := latest.get(own)) and start < last.until + gap:
            last.until, last.times = max(last.until, end), last.times + 1
        else:
            view, state, label, available = stretches.kinds[own]
            latest[own] = TimelineBar(state, label, available, start, end)
            found[view].spans.append(latest[own])
    for total in sorted(add_up(stretches), key=lambda total: -total.seconds):
        found[total.view].totals.append(total)
    for timeline in found.values():
        timeline.spans.sort(key=lambda bar: bar.time - bar.until)
    return [found.get(view) or Timeline(view) for view in views]


def _download(name: str, rows: Iterator[bytes]) -> Response:
    headers = {"content-disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(rows, media_type="text/csv", headers=headers)
