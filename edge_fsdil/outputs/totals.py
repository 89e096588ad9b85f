"""The time in each state and the changes into it: in all, by the local hour, or by the local day."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import tzinfo
from enum import Enum
from typing import NamedTuple

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.outputs.spreadsheet import as_csv, local_time

_QUARTER = 900  # seconds; every zone's offset and every change of its clocks is a multiple
_LAST_TIME = 2**37  # within every calendar


class Step(str, Enum):
    hour = "hour"
    day = "day"


class Kind(NamedTuple):
    view: str
    state: str
    label: str | None
    available: bool


class Stretches(NamedTuple):
    """For which views were seen in one state without a pause. Each array has one entry for each."""

    kinds: list[Kind]  # by view and state
    own: Array  # indices into those
    times: Array
    ends: Array
    are_changes: Array  # it began with a change from another state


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


def add_up(stretches: Stretches, step: Step | None = None, zone: tzinfo | None = None) -> list[StateTotal]:
    """By period, view and state. Time in which nothing was running belongs to no state, and gives no row."""
    kinds, own, times, ends, are_changes = stretches
    if not len(own):
        return []
    periods = list(_periods(times, ends, step, zone)) if step else [(None, times.min(), ends.max())]
    begins, closes = np.array([period[1:] for period in periods]).T

    # Each stretch is cut into one piece for each period that it touches.
    firsts = np.searchsorted(begins, times, "right") - 1
    pieces = np.maximum(np.searchsorted(begins, ends) - firsts, 1)
    whose = np.repeat(np.arange(len(times)), pieces)
    when = firsts[whose] + np.arange(len(whose)) - (pieces.cumsum() - pieces)[whose]
    keys, places = np.unique(when * len(kinds) + own[whose], return_inverse=True)
    seconds = np.bincount(places, np.minimum(ends[whose], closes[when]) - np.maximum(times[whose], begins[when]))
    changes = np.bincount(places, are_changes[whose] & (when == firsts[whose])).astype(int)

    when, own = np.divmod(keys, len(kinds))
    views = np.unique([kind.view for kind in kinds], return_inverse=True)[1]
    _, places = np.unique(when * len(kinds) + views[own], return_inverse=True)
    left = np.maximum((closes - begins)[when] - np.bincount(places, seconds)[places], 0).round(3)

    shown, unrecorded = (periods, left.tolist()) if step else ([(None,) * 3], [None] * len(keys))
    rows = zip(when.tolist(), own.tolist(), seconds.round(3).tolist(), changes.tolist(), unrecorded, strict=True)
    return [StateTotal(*shown[period], *kinds[kind], *sums) for period, kind, *sums in rows]


def whole_periods(since: float, until: float, step: Step, zone: tzinfo | None) -> tuple[float, float]:
    """The bounds, moved out to those of the hours or days that they fall in."""
    first, last = np.clip([since, np.nextafter(until, 0)], 0, _LAST_TIME)
    return _period_at(first, step, zone)[1], _period_at(last, step, zone)[2]


def _periods(times: Array, ends: Array, step: Step, zone: tzinfo | None) -> Iterator[tuple[str | None, float, float]]:
    """Only those that the stretches touch, as a wrong clock leaves decades between."""
    order = times.argsort()
    times, reached = np.append(times[order], np.inf), np.maximum.accumulate(ends[order])
    now = times[0]
    while now < np.inf:
        yield (period := _period_at(now, step, zone))
        begun = np.searchsorted(times, now := period[2])
        now = now if reached[begun - 1] > now else times[begun]


def _period_at(time: float, step: Step, zone: tzinfo | None) -> tuple[str, float, float]:
    """Its name, start and end. A day has 23 to 25 hours."""

    def name_of(quarter: int) -> str:
        local = local_time(quarter * _QUARTER, zone)
        return local[:10] if step == Step.day else f"{local[:13]}:00{local[19:]}"

    first = end = int(time // _QUARTER)
    name = name_of(first)
    while name_of(first - 1) == name:
        first -= 1
    while name_of(end) == name:
        end += 1
    return name, float(first * _QUARTER), float(end * _QUARTER)


def totals_as_csv(totals: Iterable[StateTotal], step: Step | None) -> Iterator[bytes]:
    first, end = (0, None) if step else (1, -1)
    rows = ((each.period, each.view, each.name, each.seconds, each.changes, each.unrecorded) for each in totals)
    columns = "period", "view", "state", "seconds", "changes", "unrecorded"
    return as_csv(columns[first:end], (row[first:end] for row in rows))
