"""The routes for the time in each state, by the hour or the day."""

from typing import Annotated
from zoneinfo import ZoneInfo, available_timezones

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import StreamingResponse

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.outputs.totals import StateTotal, Step, totals_as_csv
from edge_fsdil.web.service import Running
from edge_fsdil.web.watching import Bounds

_MOST_ROWS = 50_000

routes = APIRouter()


def _totals(
    service: Running,
    bounds: Bounds,
    by: Step | None = None,
    zone: Annotated[str | None, Query(description="Such as Europe/Paris. Default: the device's.")] = None,
) -> list[StateTotal]:
    return service.outputs.events.totals(
        *bounds, by, ZoneInfo(zone) if zone and zone in available_timezones() else None
    )


Totals = Annotated[list[StateTotal], Depends(_totals)]


@routes.get("/totals")
def totals(found: Totals) -> list[StateTotal]:
    """The seconds in each state and the changes into it: in all, or `by` the whole local hour or day."""
    if len(found) > _MOST_ROWS:
        raise EdgeFsdilError(
            f"That is {len(found):,} rows, and {_MOST_ROWS:,} are allowed.",
            "Choose one view, days or a shorter time, or take the CSV file.",
        )
    return found


@routes.get("/totals.csv", response_class=StreamingResponse, responses={200: {"content": {"text/csv": {}}}})
def totals_for_a_spreadsheet(found: Totals, by: Step | None = None) -> Response:
    """The same, with no limit."""
    headers = {"content-disposition": 'attachment; filename="totals.csv"'}
    return StreamingResponse(totals_as_csv(found, by), media_type="text/csv", headers=headers)
