"""The Prometheus series. Counters begin with the process."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace

from prometheus_client import Histogram, ProcessCollector, generate_latest
from prometheus_client.core import Metric

from edge_fsdil.meters.meters import MeterState
from edge_fsdil.outputs.webhooks import Webhook
from edge_fsdil.watching.states import UNAVAILABLE, UNKNOWN, Edit, Row, StateTable

Sample = tuple[str, str, dict[str, str], float | None]  # its series' name and help, its labels, and any value

_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2)


@dataclass
class _Counts:
    """Of one view. Seconds go by the steady clock, so that setting the time never makes a counter fall or leap."""

    frames: int = 0
    reused: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # by state
    changes: Counter[str] = field(default_factory=Counter)
    state: str | None = None
    counted_until: float = 0.0

    def go_on_in(self, state: str | None) -> None:
        now = time.monotonic()
        if self.state:
            self.seconds[self.state] = self.seconds.get(self.state, 0) + now - self.counted_until
        self.state, self.counted_until = state, now


class Metrics:
    def __init__(self, table: StateTable) -> None:
        self._table, self._counts = table, defaultdict[str, _Counts](_Counts)
        self._latency = Histogram("edge_fsdil_latency_seconds", "From frame to label", buckets=_BUCKETS, registry=None)
        self._process = ProcessCollector(registry=None)
        table.on_row.append(self._on_row)
        table.on_edit.append(self._on_edit)

    def text(
        self, readings: list[MeterState], webhooks: list[Webhook], is_learning: bool, is_connected: bool | None
    ) -> bytes:
        """`is_connected` is None without a broker."""
        samples: list[Sample] = [
            ("learning", "1 while a lesson is being learned", {}, is_learning),
            ("mqtt_connected", "1 while connected", {}, is_connected),
        ]
        if webhooks:
            waiting, dropped = sum(each.waiting for each in webhooks), sum(each.dropped for each in webhooks)
            samples.append(("webhook_waiting", "Changes that are yet to be sent", {}, waiting))
            samples.append(("webhook_dropped_total", "Changes that were given up", {}, dropped))
        for view, row in self._table.rows.items():
            with self._table.lock:
                samples += self._of_view(row, self._counts[view])
        for reading in readings:
            samples += _of_reading(reading)
        families = [*self._latency.collect(), *self._process.collect(), *_families(samples)]
        return generate_latest(SimpleNamespace(collect=lambda: families))

    def _of_view(self, row: Row, counts: _Counts) -> Iterator[Sample]:
        state, reading, classes = row.state, row.reading, self._table.classes(row.reading.classifier)
        labels = {"view": reading.view, "camera": reading.camera, "classifier": reading.classifier}
        age = max(time.time() - reading.time, 0) if state.available else None
        yield "camera_available", "1 while frames arrive", labels, state.available
        yield "camera_fps", "The camera's own rate", labels, reading.camera_fps
        yield "unknown", "1 while the state is unknown", labels, state.available and not state.label
        yield "confidence", "In the state, from 0 to 1", labels, row.confidence
        yield "drift", "1 while pictures have long been unfamiliar", labels, reading.drift
        yield "version", "The version in use", labels, reading.version
        yield "answer_age_seconds", "Since the latest answer's frame", labels, age
        yield "frames_total", "Frames classified", labels, counts.frames
        yield "reused_total", "Frames that needed no run of the engine", labels, counts.reused
        for name in classes:
            yield "state", "1 for the class that is the state", labels | {"label": name}, name == state.label
        counts.go_on_in(counts.state)
        # Each has a zero from the start, or Prometheus would miss its first change.
        for name in dict.fromkeys([*classes, UNKNOWN.name, UNAVAILABLE.name]):
            own = labels | {"state": name}
            yield "state_seconds_total", "Time spent in the state", own, counts.seconds.get(name, 0)
            yield "state_changes_total", "Changes into the state", own, counts.changes[name]

    def _on_row(self, row: Row) -> None:
        counts, reading = self._counts[row.reading.view], row.reading
        if reading.latency_ms is not None:
            counts.frames += 1
            counts.reused += reading.reused
            self._latency.observe(reading.latency_ms / 1000)
        if row.is_new_state:
            counts.changes[row.state.name] += row.previous is not None  # a start is no change
            counts.go_on_in(row.state.name)

    def _on_edit(self, edit: Edit) -> None:
        """A view that was renamed or has moved is another series, which begins at zero."""
        for view in (*edit.ended, *edit.renamed):
            self._counts.pop(view, None)


def _of_reading(state: MeterState) -> Iterator[Sample]:
    labels = {"reading": state.reading}
    yield "reading", "The last value that passed", labels | {"unit": state.unit}, state.value
    yield "reading_held_back", "1 while looks give no value", labels, state.reason is not None
    yield "reading_held_since", "Unix time of a held value", labels, state.held_since


def _families(samples: list[Sample]) -> list[Metric]:
    families: dict[str, Metric] = {}
    for name, meaning, labels, value in samples:
        if value is not None:
            if name not in families:
                kind = "counter" if name.endswith("_total") else "gauge"
                families[name] = Metric(f"edge_fsdil_{name.removesuffix('_total')}", meaning, kind)
            families[name].add_sample(f"edge_fsdil_{name}", labels, value)
    return list(families.values())
