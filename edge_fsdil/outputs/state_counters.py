"""The metrics that count the seconds in each state and the changes into it, since the process started."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from edge_fsdil.watching.states import UNAVAILABLE, UNKNOWN, Edit, Row, StateTable

_LABELS = ["view", "camera", "classifier", "state"]


class StateCounters(Collector):
    """By the steady clock, so that setting the time never makes a counter fall or leap."""

    def __init__(self, table: StateTable) -> None:
        self._table = table
        self._current: dict[str, tuple[str, float]] = {}  # by view: its state, and up to when that is counted
        self._seconds = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))  # by view and state
        self._changes = defaultdict[str, Counter[str]](Counter)
        table.on_row.append(self._on_row)
        table.on_edit.append(self._on_edit)

    def collect(self) -> Iterator[Metric]:
        seconds = CounterMetricFamily("edge_fsdil_state_seconds", "Time spent in the state", labels=_LABELS)
        changes = CounterMetricFamily("edge_fsdil_state_changes", "Changes into the state", labels=_LABELS)
        with self._table.lock:
            for name, view in self._table.setup.views.items():
                if name in self._current:
                    self._enter(name, self._current[name][0])
                # Each has a zero from the start, or Prometheus would miss its first change.
                for state in dict.fromkeys([*self._table.classes(view.classifier), UNKNOWN.name, UNAVAILABLE.name]):
                    labels = [name, view.camera, view.classifier, state]
                    seconds.add_metric(labels, self._seconds[name].get(state, 0))
                    changes.add_metric(labels, self._changes[name][state])
        yield from (family for family in (seconds, changes) if family.samples)

    def _on_row(self, row: Row) -> None:
        if row.is_new_state:
            self._changes[row.state.view][row.state.state] += row.previous is not None  # a start is no change
            self._enter(row.state.view, row.state.state)

    def _on_edit(self, edit: Edit) -> None:
        """A view that was renamed or has moved is another series, which begins at zero."""
        for view in (*edit.ended, *edit.renamed):
            for counts in (self._current, self._seconds, self._changes):
                counts.pop(view, None)

    def _enter(self, view: str, state: str) -> None:
        now = time.monotonic()
        left, since = self._current.get(view, (state, now))
        self._seconds[view][left] += now - since
        self._current[view] = state, now
