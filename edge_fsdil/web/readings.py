"""The routes for readings: numbers that several views show together."""

import time
from collections.abc import Iterable
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Depends
from pydantic import Field

from edge_fsdil.answering import Prediction
from edge_fsdil.api import Classifier
from edge_fsdil.classifier.classifier import ConflictError
from edge_fsdil.classifier.lesson import Lesson
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.meters.digits import BLANK, MINUS, number_of, symbol_of, symbols_of
from edge_fsdil.meters.meters import MeterState
from edge_fsdil.pictures.crops import Crop
from edge_fsdil.site.config import View
from edge_fsdil.site.rules import MOST_DIGITS, Measured
from edge_fsdil.teaching.lesson_job import add_class
from edge_fsdil.web.choices import Name, Running
from edge_fsdil.web.service import JsonBody, Service
from edge_fsdil.workbench.workbench import no_progress

_KNOWN = 0.95  # confidence; a picture that is read as surely as that would teach nothing
_AS_DRAWN = {"find_region": False}  # five digits cannot tell which part of a view the others need

routes = APIRouter()


class ReadingChanges(JsonBody):
    name: str | None = None
    views: Annotated[list[str], Field(min_length=1, max_length=MOST_DIGITS)] | None = None
    decimals: Annotated[int, Field(ge=0, le=MOST_DIGITS)] | None = None
    unit: str | None = None
    most_per_hour: Annotated[float, Field(gt=0)] | None = None
    device_class: Measured | None = None
    may_fall: bool | None = None


class NewReading(ReadingChanges):
    name: str
    views: Annotated[list[str], Field(min_length=1, max_length=MOST_DIGITS)]


class ValueBody(JsonBody):
    value: str | float
    force: bool = True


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
    """`views` run from the most significant digit down."""
    return {"name": service.site.change_reading(None, body.name, body.changes())}


@routes.patch("/readings")
def change_reading(service: Running, reading: ChosenReading, body: ReadingChanges) -> dict[str, str]:
    """Null removes a key. With more or fewer digits or decimals, its value begins again."""
    return {"name": service.site.change_reading(reading, body.name, body.changes())}


@routes.delete("/readings", status_code=204)
def remove_reading(service: Running, reading: ChosenReading) -> None:
    """Its views stay."""
    service.site.remove_reading(reading)


@routes.put("/readings/value")
def set_value(service: Running, reading: ChosenReading, body: ValueBody) -> MeterState:
    """The value that later looks are checked against. With `force` false, an unlikely one is refused once."""
    meters, value = service.outputs.meters, body.value
    meter = meters.choose(reading)[1]
    number = number_of(value if isinstance(value, str) else f"{value:.{meter.decimals}f}", meter)
    if not body.force and (questions := meters.questions(reading, number, (), time.time())):
        raise ConflictError(" ".join(questions), "If it is right, set it again.")
    return meters.set(reading, number)


@routes.post("/readings/teach")
def teach(service: Running, reading: ChosenReading, body: NumberBody) -> dict[str, Any]:
    """Learn the digits that are not yet read surely, from the `number` that the meter shows, and take it as the value.

    It is that of the newest frame, or of a `frozen` one. While there are `objections`, the value stays.
    """
    meters, setup = service.outputs.meters, service.table.setup
    meter = meters.choose(reading)[1]
    number = number_of(body.number, meter, is_whole=True)
    service.job.require_idle()
    views = [setup.views[name] for name in meter.views]
    crops, classifiers = _crops(service, views, body.frozen), [service.classifier(None, view.name) for view in views]

    def answers() -> list[Prediction]:
        return [classifier.predict(crop) for classifier, crop in zip(classifiers, crops, strict=True)]

    at, state, results = crops[-1].time or 0, None, {}
    objections = [] if body.force else meters.questions(reading, number, answers(), at)
    if not objections:
        results = _learn(service, zip(classifiers, crops, symbols_of(number, crops, meter), strict=True), body.domain)
        objections = [text for result in results.values() if not result.activated for text in result.objections]
        state = None if objections else meters.set(reading, number, answers(), at)
    return {"state": state, "objections": objections, "results": {name: asdict(own) for name, own in results.items()}}


def _learn(service: Service, shots: Iterable[tuple[Classifier, Crop, str]], domain: str | None) -> dict[str, Any]:
    """The number has been questioned already, and the guard would object to every digit that was misread."""
    pictures: dict[str, dict[str, list[Crop]]] = {}  # by classifier and class
    for classifier, crop, symbol in shots:
        names = classifier.store.version().class_names
        label = next((name for name in names if symbol_of(name) == symbol), symbol)
        if label in (BLANK, MINUS) and label not in names:
            add_class(classifier, label)
        if (found := classifier.predict(crop)).label != label or found.confidence < _KNOWN:
            pictures.setdefault(classifier.name, {}).setdefault(label, []).append(crop)
    results = {}
    for name, own in pictures.items():
        classifier = service.classifier(name)
        lesson = Lesson(domain or classifier.store.version().latest_domain, own, settings=_AS_DRAWN, force=True)
        results[name] = classifier.prepare(lesson).run_sums(no_progress)
    return results


def _crops(service: Service, views: list[View], frozen: int | None) -> list[Crop]:
    if frozen is None:
        frames = {camera: service.camera(camera)[1] for camera in {view.camera for view in views}}
    else:
        frames = {(held := service.held.frozen(frozen)).camera: held.frame}
    if any(view.camera not in frames for view in views):
        raise EdgeFsdilError("That frozen frame does not show all of the digits.", "Leave `frozen` out.")
    return [view.shot(frames[view.camera], service.classifier(view.classifier).store.version().cut) for view in views]
