"""The time in each state and the changes into it: in all, by the local hour, or by the local day."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import tzinfo
from enum import Enum
from functools import cache
from typing import NamedTuple

from edge_fsdil.core.names import name_order
from edge_fsdil.outputs.spreadsheet import as_csv, local_time

_QUARTER = 900  # seconds; every zone's offset and every change of its clocks is a multiple
_LAST_TIME = 2**37  # within every calendar

Kind = tuple[str, str | None, int]  # a view, its label, and whether it is available
Stretch = tuple[Kind, float, float, bool]  # from when to when it was seen without a pause, and whether it was a change


class Step(str, Enum):
    hour = "hour"
    day = "day"


class Period(NamedTuple):
    name: str | None
    time: float
    until: float


@dataclass
class StateTotal:
    period: str | None  # a local date, or an hour with its offset from UTC; None for all of the time asked for
    time: float | None  # from when to when that is, in Unix seconds
    until: float | None
    view: str
    state: str
    label: str | None
    available: bool
    seconds: float
    changes: int
    unrecorded: float | None  # the period's seconds in which the view has no state, the rest of today included

    @property
    def name(self) -> str:
        """Of the state, even where an old class has one of the two names that are now reserved."""
        return f"{self.label} (class)" if self.label in ("unknown", "unavailable") else self.state


class Calendar(dict[int, Period]):
    """The local hours or days that have been asked for, by each of their quarters of an hour since 1970."""

    def __init__(self, step: Step, zone: tzinfo | None) -> None:
        self._step, self._zone = step, zone

    def widened(self, since: float, until: float) -> tuple[float, float]:
        """The bounds, moved out to those of the periods that they fall in."""
        first, last = (min(max(time, 0), _LAST_TIME) for time in (since, math.nextafter(until, 0)))
        return self[int(first // _QUARTER)].time, self[int(last // _QUARTER)].until

    def __missing__(self, quarter: int) -> Period:
        """A day has 23 to 25 hours."""
        name, first, end = self._name_of(quarter), quarter, quarter
        while self._name_of(first - 1) == name:
            first -= 1
        while self._name_of(end) == name:
            end += 1
        self.update(dict.fromkeys(range(first, end), Period(name, float(first * _QUARTER), float(end * _QUARTER))))
        return self[quarter]

    def _name_of(self, quarter: int) -> str:
        local = local_time(quarter * _QUARTER, self._zone)
        return local[:10] if self._step == Step.day else f"{local[:13]}:00{local[19:]}"


def add_up(stretches: Iterable[Stretch], since: float, until: float, calendar: Calendar | None) -> list[StateTotal]:
    """By period, view and state. Time in which nothing was running belongs to no state, and gives no row."""
    totals: dict[tuple[Period, Kind], StateTotal] = {}
    whole = Period(None, since, until)
    for kind, start, end, is_change in stretches:
        is_change = is_change and since <= start < until
        start, end = max(start, since), min(end, until)
        while start < end or is_change:  # once for each period that it touches
            period = whole if calendar is None else calendar[int(start // _QUARTER)]
            total = totals.get((period, kind)) or totals.setdefault((period, kind), _empty_total(period, kind))
            total.seconds += min(end, period.until) - start
            total.changes += is_change
            start, is_change = period.until, False
    watched = defaultdict[tuple[Period, str], float](float)
    for (period, _), total in totals.items():
        watched[period, total.view] += total.seconds
    for (period, _), total in totals.items():
        total.seconds = round(total.seconds, 3)
        if period.name:
            total.unrecorded = round(max(period.until - period.time - watched[period, total.view], 0.0), 3)
    order = cache(name_order)
    return sorted(totals.values(), key=lambda total: (total.time or 0, order(total.view), order(total.state)))


def _empty_total(period: Period, kind: Kind) -> StateTotal:
    view, label, available = kind
    name, time, until = period if period.name else (None, None, None)
    return StateTotal(name, time, until, view, state_name(label, available), label, bool(available), 0.0, 0, None)


def state_name(label: str | None, available: int) -> str:
    return label or ("unknown" if available else "unavailable")


def totals_as_csv(totals: Iterable[StateTotal], step: Step | None) -> Iterator[bytes]:
    first, end = (0, None) if step else (1, -1)
    rows = ((each.period, each.view, each.name, each.seconds, each.changes, each.unrecorded) for each in totals)
    columns = "period", "view", "state", "seconds", "changes", "unrecorded"
    return as_csv(columns[first:end], (row[first:end] for row in rows))
