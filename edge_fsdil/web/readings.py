"""The routes for readings: numbers that several views show together."""

from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Depends
from pydantic import Field

from edge_fsdil.cameras.pictures import Crop
from edge_fsdil.classifier.classifier import ConflictError
from edge_fsdil.classifier.lesson import LearnResult
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.site.config import View, choose_name
from edge_fsdil.site.meters import MeterState, number_of
from edge_fsdil.site.rules import MOST_DIGITS, Measured, usual_rate
from edge_fsdil.web.service import JsonBody, Name, Running, Service

_KNOWN = 0.95  # confidence; a picture that is read as surely as that would teach nothing

routes = APIRouter()


class ReadingChanges(JsonBody):
    name: str | None = None
    views: Annotated[list[str], Field(min_length=1, max_length=MOST_DIGITS)] | None = None
    decimals: Annotated[int, Field(ge=0, le=MOST_DIGITS)] | None = None
    unit: str | None = None
    most_per_hour: Annotated[float, Field(gt=0)] | None = None
    device_class: Measured | None = None


class NewReading(ReadingChanges):
    name: str
    views: Annotated[list[str], Field(min_length=1, max_length=MOST_DIGITS)]


class ValueBody(JsonBody):
    value: str | float


class NumberBody(JsonBody):
    number: str
    frozen: int | None = None
    domain: str | None = None
    force: bool = False


def _reading(service: Running, reading: Name = None) -> str:
    return service.outputs.meters.choose(reading)[0]


ChosenReading = Annotated[str, Depends(_reading)]


@routes.get("/readings")
def readings(service: Running) -> list[MeterState]:
    return service.outputs.meters.states()


@routes.post("/readings", status_code=201)
def add_reading(service: Running, body: NewReading) -> dict[str, str]:
    """`views` run from the most significant digit down. Left out, `most_per_hour` is a household's, by the unit."""
    changes = {"most_per_hour": usual_rate(body.unit or "")} | _changes(service, body)
    return {"name": service.site.change_reading(None, body.name, changes)}


@routes.patch("/readings")
def change_reading(service: Running, reading: ChosenReading, body: ReadingChanges) -> dict[str, str]:
    """Null removes a key. With more or fewer digits or decimals, its value begins again."""
    return {"name": service.site.change_reading(reading, body.name, _changes(service, body))}


@routes.delete("/readings", status_code=204)
def remove_reading(service: Running, reading: ChosenReading) -> None:
    """Its views stay."""
    service.site.remove_reading(reading)


@routes.put("/readings/value")
def set_value(service: Running, reading: ChosenReading, body: ValueBody) -> MeterState:
    """The value that later looks are checked against. It may be lower than the last."""
    meters, value = service.outputs.meters, body.value
    return meters.set(reading, value if isinstance(value, str) else f"{value:.{meters.choose(reading)[1].decimals}f}")


@routes.post("/readings/teach")
def teach(service: Running, reading: ChosenReading, body: NumberBody) -> dict[str, Any]:
    """Learn the digits that are not yet read surely, from the `number` that the meter shows, and take it as the value.

    It is that of the newest frame, or of a `frozen` one. If a lesson is objected to, the value stays.
    """
    meter, setup = service.outputs.meters.choose(reading)[1], service.table.setup
    digits = f"{number_of(body.number, meter, is_whole=True):0{len(meter.views)}d}"
    if service.job.is_running():
        raise ConflictError("It is learning already.", "Wait for that to end.")
    views = [setup.views[name] for name in meter.views]
    lessons: dict[str, dict[str, list[Crop]]] = {}  # by classifier and class
    for view, digit, crop in zip(views, digits, _crops(service, views, body.frozen), strict=True):
        classifier = service.classifier(None, view.name)
        classifier.store.version().class_index(digit)
        if (found := classifier.predict(crop)).label != digit or found.confidence < _KNOWN:
            lessons.setdefault(view.classifier, {}).setdefault(digit, []).append(crop)
    results: dict[str, LearnResult] = {}
    for name, pictures in lessons.items():
        classifier = service.classifier(name)
        domain = body.domain or classifier.store.version().latest_domain
        results[name] = classifier.learn(domain, pictures, method="lda", force=body.force)
    is_taken = all(result.activated for result in results.values())
    state = service.outputs.meters.set(reading, digits) if is_taken else None
    return {"state": state, "results": {name: asdict(result) for name, result in results.items()}}


def _crops(service: Service, views: list[View], frozen: int | None) -> list[Crop]:
    if frozen is None:
        frames = {camera: service.camera(camera)[1] for camera in {view.camera for view in views}}
    else:
        frames = {(held := service.held.frozen(frozen)).camera: held.frame}
    if any(view.camera not in frames for view in views):
        raise EdgeFsdilError("That frozen frame does not show all of the digits.", "Leave `frozen` out.")
    return [view.shot(frames[view.camera], service.classifier(view.classifier).store.version().cut) for view in views]


def _changes(service: Service, body: ReadingChanges) -> dict[str, Any]:
    changes = body.model_dump(exclude_unset=True, exclude={"name"})
    views = service.table.setup.views
    return changes | ({"views": [choose_name(name, views, "view") for name in body.views]} if body.views else {})
