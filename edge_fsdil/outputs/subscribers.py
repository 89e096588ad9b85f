"""The subscribers by which states leave the process: the history, MQTT and fleets, webhooks and metrics."""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict

import httpx
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.meters.meters import Meters, MeterState
from edge_fsdil.meters.odometer import NOT_SEEN
from edge_fsdil.outputs import fleet
from edge_fsdil.outputs.broker import Broker
from edge_fsdil.outputs.device import Device, alone_on_this_host
from edge_fsdil.outputs.history import VIEWS, Change, History
from edge_fsdil.outputs.mqtt_commands import CommandListener
from edge_fsdil.outputs.mqtt_state import StatePublisher
from edge_fsdil.outputs.recorder import Recorder
from edge_fsdil.outputs.state_counters import StateCounters
from edge_fsdil.outputs.webhooks import Webhook
from edge_fsdil.teaching.commands import ViewCommands
from edge_fsdil.watching.states import Edit, Row, StateTable

_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2)
_LABELS = ["view", "camera", "classifier"]
_GAUGES: dict[str, tuple[str, Callable[[Row], float | None]]] = {
    "camera_available": ("1 while frames arrive", lambda row: row.state.available),
    "camera_fps": ("The camera's own rate", lambda row: row.reading.camera_fps),
    "unknown": (
        "1 while the state is unknown",
        lambda row: row.state.available and not row.state.label,
    ),
    "confidence": ("In the state, from 0 to 1", lambda row: row.state.confidence),
    "drift": ("1 while pictures have long been unfamiliar", lambda row: row.state.drift),
    "version": ("The version in use", lambda row: row.state.version),
    "answer_age_seconds": (
        "Since the latest answer's frame",
        lambda row: max(time.time() - row.state.time, 0) if row.state.available else None,
    ),
}

log = logging.getLogger(__name__)


class Subscribers(Collector):
    """The table only ever hands over; it waits for none of them. The broker's settings are read once."""

    def __init__(
        self, table: StateTable, is_learning: Callable[[], bool], commands: ViewCommands | None = None
    ) -> None:
        """Without `commands`, MQTT offers none."""
        self._table, self._is_learning, folder = table, is_learning, table.site.path
        self._config = config = table.setup.config
        if (config.fleet and not config.mqtt) or (config.adopt and not config.fleet):
            raise EdgeFsdilError("--adopt needs --fleet, and --fleet needs --mqtt.", "Add what is missing.")
        self.fleet, self.events = config.fleet, History(folder)
        self.is_stopping = False  # the views are then unavailable to others, and in no state for the history
        self._device = Device.of(config, folder, table.setup.is_lone)
        self._webhooks: dict[httpx.URL, Webhook] = {}
        self._broker: Broker | None = None
        self._adopter: fleet.Adopter | None = None
        self._frames, self._reused, self._registry = Counter[str](), Counter[str](), CollectorRegistry()
        self._latency = Histogram(
            "edge_fsdil_latency_seconds", "From frame to label", buckets=_BUCKETS, registry=self._registry
        )
        ProcessCollector(registry=self._registry)
        self._registry.register(self)
        with ExitStack() as parts:
            self._recorder = parts.enter_context(closing(Recorder(self.events, config.history_days, config.history_mb)))
            self._follow_names({})
            parts.callback(self._close_webhooks)
            self._keep_webhooks()
            self.meters = parts.enter_context(closing(Meters(table)))
            if config.mqtt:
                broker = Broker(config, client_id := self._device.client_id(folder))
                parts.enter_context(alone_on_this_host(self._device, config))
                self._broker = parts.enter_context(closing(broker))
                publisher = StatePublisher(broker, self._device, client_id, table, self.meters, commands)
                parts.callback(publisher.close)
                parts.callback(self.meters.close)  # while its last value can still be sent
                if commands:
                    parts.callback(
                        CommandListener(broker, self._device, table, commands, self.meters, publisher.has_name).close
                    )
                if config.adopt:
                    self._adopter = parts.enter_context(closing(fleet.Adopter(broker, self._device.name)))
                    self._follow_fleets()
                broker.start()
            self.meters.on_news.append(self._on_reading)
            table.on_row.append(self._on_row)
            table.on_edit.append(self._on_edit)
            self._registry.register(StateCounters(table))
            self.close = parts.pop_all().close

    def metrics(self) -> bytes:
        return generate_latest(self._registry)

    def publish(self, classifier: str) -> "fleet.Published":
        if not self.fleet:
            raise EdgeFsdilError("This device is in no fleet.", "Start `serve` with --mqtt URL and --fleet NAME.")
        return fleet.publish(
            self._config,
            fleet.fleet_of(self.fleet, classifier),
            self._table.site.homes()[classifier],
            self._device.name,
        )

    def collect(self) -> Iterator[Metric]:
        gauges = {
            key: GaugeMetricFamily(f"edge_fsdil_{key}", text, labels=_LABELS) for key, (text, _) in _GAUGES.items()
        }
        states = GaugeMetricFamily("edge_fsdil_state", "1 for the class that is the state", labels=[*_LABELS, "label"])
        frames = CounterMetricFamily("edge_fsdil_frames", "Frames classified", labels=_LABELS)
        reused = CounterMetricFamily("edge_fsdil_reused", "Frames that needed no run of the engine", labels=_LABELS)
        for view, row in self._table.rows.items():
            labels = [view, row.state.camera, row.state.classifier]
            for key, (_, value_of) in _GAUGES.items():
                if (value := value_of(row)) is not None:
                    gauges[key].add_metric(labels, value)
            for name in self._table.classes(row.state.classifier):
                states.add_metric([*labels, name], name == row.state.label)
            frames.add_metric(labels, self._frames[view])
            reused.add_metric(labels, self._reused[view])
        values = GaugeMetricFamily("edge_fsdil_reading", "The last value that passed", labels=["reading", "unit"])
        held = GaugeMetricFamily("edge_fsdil_reading_held_back", "1 while looks give no value", labels=["reading"])
        since = GaugeMetricFamily("edge_fsdil_reading_held_since", "Unix time of a held value", labels=["reading"])
        for meter in self.meters.states():
            held.add_metric([meter.reading], meter.reason is not None)
            if meter.value is not None:
                values.add_metric([meter.reading, meter.unit], meter.value)
            if meter.held_since:
                since.add_metric([meter.reading], meter.held_since)
        yield from (
            family for family in (states, *gauges.values(), frames, reused, values, held, since) if family.samples
        )
        yield GaugeMetricFamily("edge_fsdil_learning", "1 while a lesson is being learned", self._is_learning())
        if self._broker:
            yield GaugeMetricFamily("edge_fsdil_mqtt_connected", "1 while connected", self._broker.connected.is_set())
        if webhooks := list(self._webhooks.values()):
            waiting, dropped = sum(each.waiting for each in webhooks), sum(each.dropped for each in webhooks)
            yield GaugeMetricFamily("edge_fsdil_webhook_waiting", "Changes that are yet to be sent", waiting)
            yield CounterMetricFamily("edge_fsdil_webhook_dropped", "Changes that were given up", dropped)

    def _on_row(self, row: Row) -> None:
        if (reading := row.reading).latency_ms is not None:
            self._frames[reading.view] += 1
            self._reused[reading.view] += reading.reused
            self._latency.observe(reading.latency_ms / 1000)
        if row.is_event or reading.asked:
            fields = asdict(row.state)
            event = Change(until=row.state.time, **{key: fields[key] for key in fields.keys() & Change.__annotations__})
            with self._recorder.lock:  # so that the change and what is owed for it reach the disk as one
                if row.is_event:
                    self._recorder.end(event.view) if self.is_stopping else self._recorder.record(event)
                self._post(fields | {"previous": row.previous and row.previous.state, "asked": reading.asked})

    def _on_reading(self, state: MeterState) -> None:
        if state.reason != NOT_SEEN and not self.is_stopping:
            self._post(asdict(state))

    def _post(self, fields: dict[str, object]) -> None:
        change = fields | {"device": self._device.name, "id": str(uuid.uuid4())}
        for webhook in self._webhooks.values():
            webhook.send(change)

    def _follow_names(self, renamed: dict[str, str]) -> None:
        places = {
            name: f"{view.camera} {view.classifier} {view.region}" for name, view in self._table.setup.views.items()
        }
        self._recorder.follow(VIEWS, places, renamed)
        for name, version in self._table.versions.items():
            if version:  # a version from elsewhere uses the same ids for other classes, but has other means
                records = reversed(version.lessons)
                means = {key: mean[0] for one in records for key, mean in zip(one.class_ids, one.means, strict=True)}
                marks = {entry.name: f"{entry.id} {means.get(entry.id)}" for entry in version.classes}
                self._recorder.follow(name, marks, {})

    def _on_edit(self, edit: Edit) -> None:
        for view in edit.ended:
            self._recorder.end(view)
        self._follow_names(edit.renamed)
        self._follow_fleets()
        if (config := self._table.setup.config) != edit.setup.config:
            self._recorder.days, self._recorder.megabytes = config.history_days, config.history_mb
            try:
                self._keep_webhooks()
            except EdgeFsdilError as error:
                log.warning("%s Going on with the webhooks as they were. %s", error.cause, error.next_step)

    def _follow_fleets(self) -> None:
        if self._adopter and self.fleet:
            self._adopter.follow(
                {fleet.fleet_of(self.fleet, name): home for name, home in self._table.setup.homes.items()}
            )

    def _close_webhooks(self) -> None:
        for webhook in self._webhooks.values():
            webhook.close()

    def _keep_webhooks(self) -> None:
        before, addresses = self._webhooks, self._table.setup.config.webhooks()
        self._webhooks = {
            address: before.get(address) or Webhook(address, self.events, self._recorder) for address in addresses
        }
        self._recorder.owe_only([webhook.key for webhook in self._webhooks.values()])
        for address in before.keys() - self._webhooks.keys():
            before[address].close(wait=False)
