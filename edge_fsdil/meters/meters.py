"""Readings: the number that several views show together, checked against the last one and kept across restarts."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from edge_fsdil.answering import Prediction
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.files import locked, write_atomically
from edge_fsdil.meters.digits import spelled
from edge_fsdil.meters.odometer import Odometer, Record
from edge_fsdil.site.config import choose_name
from edge_fsdil.site.rules import Meter
from edge_fsdil.watching.states import Edit, Reading, Row, StateTable

VALUES_FILE = "readings.json"
_GAP_SECONDS = 2.0  # between two writes, and so between two announcements
_REFRESH_SECONDS = 900  # for the stored time of a value that stands still
_PICTURE_SECONDS = 3_600  # from one picture file to the next, since they have no clock

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MeterState:
    reading: str
    value: float | None  # the last one that passed the checks
    unit: str
    time: float | None  # when the meter was last seen at that value
    reason: str | None = None  # why the latest look gave no value
    seen: str | None = None  # what that look's digits were taken for
    held_since: float | None = None  # `time`, while there is a reason

    @classmethod
    def of(cls, name: str, odometer: Odometer) -> "MeterState":
        record, reason = odometer.record, odometer.reason
        value, at = (None, None) if record.number is None else (record.number / 10**record.meter.decimals, record.time)
        return cls(name, value, record.meter.unit, at, reason, odometer.seen, at if reason else None)

    @property
    def essence(self) -> tuple[object, ...]:
        return self.reading, self.value, self.unit, self.reason

    def as_json(self) -> dict[str, Any]:
        """A line of `infer --json`."""
        return {key: value for key, value in asdict(self).items() if self.reason or key not in ("reason", "held_since")}


class Meters:
    """A subscriber of the table, whose lock guards it too. A value is announced only once it is on the disk.

    With `is_live` false the looks are files, which begin without a value and leave the stored ones alone.
    """

    def __init__(self, table: StateTable, is_live: bool = True) -> None:
        self.on_look: list[Callable[[MeterState], object]] = []
        self.on_news: list[Callable[[MeterState], object]] = []  # from another thread, under the table's lock
        self.announced: dict[str, MeterState] = {}
        self._table, self._path, self._is_live = table, table.site.path / VALUES_FILE, is_live
        records = _read(self._path) if is_live else {}
        self._odometers = {name: Odometer(record) for name, record in records.items()}
        self._stored = _roughly(records)
        self._looks: dict[str, dict[str, Reading]] = {}  # by reading and view, until every view has answered
        self._is_failing = False
        self._questioned: tuple[str, int] | None = None
        self._news, self._closing, self._writing = threading.Event(), threading.Event(), threading.Lock()
        with table.lock:
            self._follow({})
            table.on_row.append(self._on_row)
            table.on_edit.append(self._on_edit)
        self._thread = threading.Thread(target=self._run, name="readings", daemon=True)
        if is_live:
            self._thread.start()

    def states(self) -> list[MeterState]:
        with self._table.lock:
            return [MeterState.of(name, odometer) for name, odometer in self._odometers.items()]

    def overview(self) -> dict[str, Any]:
        """By reading: its table and its state, but for the time, which changes with every look."""
        with self._table.lock:
            return {
                name: msgspec.structs.asdict(own.record.meter) | asdict(MeterState.of(name, own)) | {"time": None}
                for name, own in self._odometers.items()
            }

    def choose(self, name: str | None) -> tuple[str, Meter]:
        readings = self._table.setup.readings
        name = choose_name(name, readings, "reading")
        return name, readings[name]

    def questions(self, name: str, number: int, predictions: Sequence[Prediction], at: float) -> list[str]:
        """A number that is typed again has been questioned already."""
        with self._table.lock:
            found = self._odometers[self.choose(name)[0]].questions(number, predictions, at)
            is_again, self._questioned = self._questioned == (name, number), (name, number) if found else None
            return [] if is_again else found

    def set(self, name: str, number: int, predictions: Sequence[Prediction] = (), at: float = 0) -> MeterState:
        """The owner's word, about the present or about a picture from `at` and the answers to it."""
        with self._table.lock:
            odometer = self._odometers[self.choose(name)[0]]
            odometer.set(number, predictions, at or time.time())
            state, self._questioned = MeterState.of(name, odometer), None
        self._store_and_announce()
        return state

    def close(self) -> None:
        self._closing.set()
        self._news.set()
        if self._is_live:
            self._thread.join(5)

    def _on_row(self, row: Row) -> None:
        reading = row.reading
        for name in self._readings_of.get(reading.view, ()):
            odometer, earlier = self._odometers[name], self._looks.pop(name, {})
            look = {view: each for view, each in earlier.items() if _go_together(each, reading)}
            look[reading.view] = reading
            if reading.prediction is None:
                reason = reading.reason or ("nothing taught yet" if reading.available else "its camera is unavailable")
                if reason == odometer.reason:
                    continue
                odometer.reason, odometer.seen = reason, None
            elif len(look) < len(odometer.record.meter.views):
                self._looks[name] = look
                continue
            else:
                predictions = [found for view in odometer.record.meter.views if (found := look[view].prediction)]
                usual = time.monotonic() if self._is_live else (odometer.clock or 0) + _PICTURE_SECONDS
                odometer.look(predictions, reading.time, usual if reading.offset is None else reading.offset)
            self._news.set()
            for subscriber in self.on_look:
                subscriber(MeterState.of(name, odometer))

    def _on_edit(self, edit: Edit) -> None:
        if edit.setup is not self._table.setup:
            self._follow(edit.renamed)

    def _follow(self, renamed: dict[str, str]) -> None:
        """A value goes with its reading's name, or else with its views. It is lost if its digits change meaning."""
        readings, before, self._odometers = self._table.setup.readings, self._odometers, {}
        gone = (odometer for name, odometer in before.items() if name not in readings)
        by_views = {tuple(renamed.get(view, view) for view in own.record.meter.views): own for own in gone}
        self._readings_of: dict[str, list[str]] = {}
        for name, meter in readings.items():
            odometer = before.get(name) or by_views.pop(meter.views, None)
            if not odometer or spelled(0, odometer.record.meter) != spelled(0, meter):
                odometer = Odometer(Record(meter))
            odometer.record.meter, self._odometers[name] = meter, odometer
            for view in meter.views:
                self._readings_of.setdefault(view, []).append(name)
        self._looks.clear()
        self._news.set()

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._news.wait()
            self._news.clear()
            self._store_and_announce(is_last := self._closing.is_set())
            self._closing.wait(_GAP_SECONDS)

    def _store_and_announce(self, is_last: bool = False) -> None:
        with self._writing:
            with self._table.lock:
                states = self.states()
                records = {
                    name: copy(own.record) for name, own in self._odometers.items() if own.record.number is not None
                }
            if (is_last and records) or _roughly(records) != self._stored:
                self._store(records)
            with self._table.lock:
                before = {state.essence: state for state in self.announced.values()}
                self.announced = {state.reading: before.get(state.essence, state) for state in states}
                for state in (state for state in states if state.essence not in before):
                    for subscriber in self.on_news:
                        subscriber(state)

    def _store(self, records: dict[str, Record]) -> None:
        try:
            with locked(self._path.parent):
                write_atomically(self._path, msgspec.json.encode(records))
            self._stored, self._is_failing = _roughly(records), False
        except EdgeFsdilError as error:
            if not self._is_failing:
                log.warning("%s The readings go on, but a restart would take them back.", error.cause)
            self._is_failing = True


def _go_together(one: Reading, other: Reading) -> bool:
    """Digits from two frames of a camera could make a number that the meter never showed."""
    return one.camera != other.camera or (one.frame, one.time) == (other.frame, other.time)


def _roughly(records: dict[str, Record]) -> object:
    return {name: (own.number, own.meter, own.time // _REFRESH_SECONDS) for name, own in records.items()}


def _read(path: Path) -> dict[str, Record]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Record])
    except FileNotFoundError:
        return {}
    except (OSError, msgspec.MsgspecError, UnicodeDecodeError) as error:
        log.warning("Cannot read %s: %s. The readings begin again from what they see.", path, summarize(error))
        return {}
