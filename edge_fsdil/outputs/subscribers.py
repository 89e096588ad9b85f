"""The subscribers by which states leave the process: the history, MQTT and fleets, webhooks and metrics."""

import logging
import uuid
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import httpx

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.meters.meters import Meters, MeterState
from edge_fsdil.meters.odometer import NOT_SEEN
from edge_fsdil.outputs import fleet
from edge_fsdil.outputs.device import Device, DeviceLink
from edge_fsdil.outputs.history import VIEWS, Change, History
from edge_fsdil.outputs.metrics import Metrics
from edge_fsdil.outputs.mqtt import CommandListener, StatePublisher
from edge_fsdil.outputs.recorder import Recorder
from edge_fsdil.outputs.webhooks import Webhook
from edge_fsdil.teaching.commands import ViewCommands
from edge_fsdil.watching.states import Edit, Row, StateTable

log = logging.getLogger(__name__)


class Subscribers:
    """The table only ever hands over; it waits for none of them. The broker's settings are read once."""

    def __init__(self, table: StateTable, commands: ViewCommands) -> None:
        self._table, folder = table, table.site.path
        self._config = config = table.setup.config
        if (config.fleet and not config.mqtt) or (config.adopt and not config.fleet):
            raise EdgeFsdilError("--adopt needs --fleet, and --fleet needs --mqtt.", "Add what is missing.")
        self.fleet, self.history = config.fleet, History(folder)
        self.is_stopping = False  # the views are then unavailable to others, and in no state for the history
        self._device = Device(config, folder)
        self._webhooks: dict[httpx.URL, Webhook] = {}
        self._link: DeviceLink | None = None
        self._adopter: fleet.Adopter | None = None
        with ExitStack() as parts:
            self._recorder = Recorder(self.history, config.history_days, config.history_mb)
            parts.callback(self._recorder.close)
            self._follow_names({})
            parts.callback(self._close_webhooks)
            self._keep_webhooks()
            self.meters = parts.enter_context(closing(Meters(table)))
            if config.mqtt:
                self._start_mqtt(parts, commands)
            self.meters.on_news.append(self._on_reading)
            table.on_row.append(self._on_row)
            table.on_edit.append(self._on_edit)
            self._metrics = Metrics(table)
            self.close = parts.pop_all().close

    def _start_mqtt(self, parts: ExitStack, commands: ViewCommands) -> None:
        self._link = link = DeviceLink(self._device)
        link.hold_name_on_this_host(parts)
        parts.callback(link.close)
        parts.callback(StatePublisher(link, self._table, self.meters, commands).close)
        parts.callback(self.meters.close)  # while its last value can still be sent
        parts.callback(CommandListener(link, self._table, self.meters, commands).close)
        if self._config.adopt:
            self._adopter = parts.enter_context(closing(fleet.Adopter(link, self._device.name)))
            self._follow_fleets()
        link.client.loop_start()

    def metrics(self, is_learning: bool = False) -> bytes:
        is_connected = self._link.connected.is_set() if self._link else None
        return self._metrics.text(self.meters.states(), list(self._webhooks.values()), is_learning, is_connected)

    def publish(self, classifier: str) -> "fleet.Published":
        if not self.fleet:
            raise EdgeFsdilError("This device is in no fleet.", "Start `serve` with --mqtt URL and --fleet NAME.")
        home = self._table.site.homes()[classifier]
        return fleet.publish(self._config, fleet.fleet_of(self.fleet, classifier), home, self._device.name)

    def _on_row(self, row: Row) -> None:
        if row.is_event or row.reading.asked:
            fields: dict[str, Any] = dict(row.as_json())
            event = Change(until=fields["time"], **{key: fields[key] for key in fields.keys() & Change.__annotations__})
            with self._recorder.lock:  # so that the change and what is owed for it reach the disk as one
                if row.is_event and self.is_stopping:
                    self._recorder.end(event.view)
                elif row.is_event:
                    self._recorder.record(event)
                self._post(fields | {"previous": row.previous and row.previous.name, "asked": row.reading.asked})

    def _on_reading(self, state: MeterState) -> None:
        if state.reason != NOT_SEEN and not self.is_stopping:
            self._post(asdict(state))

    def _post(self, fields: dict[str, object]) -> None:
        change = fields | {"device": self._device.name, "id": str(uuid.uuid4())}
        for webhook in self._webhooks.values():
            webhook.send(change)

    def _follow_names(self, renamed: dict[str, str]) -> None:
        views = self._table.setup.views.values()
        places = {view.name: f"{view.camera} {view.classifier} {view.region}" for view in views}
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
            homes = self._table.setup.homes
            self._adopter.follow({fleet.fleet_of(self.fleet, name): home for name, home in homes.items()})

    def _close_webhooks(self) -> None:
        for webhook in self._webhooks.values():
            webhook.close()

    def _keep_webhooks(self) -> None:
        before, addresses = self._webhooks, self._table.setup.config.webhooks()
        self._webhooks = {address: before.get(address) or Webhook(address, self._recorder) for address in addresses}
        self._recorder.owe_only([webhook.key for webhook in self._webhooks.values()])
        for address in before.keys() - self._webhooks.keys():
            before[address].close(wait=False)
