"""Keeping the broker's retained topics equal to the site: states, availability, counts, readings and discovery."""

import json
import threading
import time
from collections import Counter, deque
from dataclasses import asdict

from paho.mqtt.client import MQTTMessage

from edge_fsdil.meters.meters import Meters, MeterState
from edge_fsdil.outputs.broker import Broker
from edge_fsdil.outputs.device import Device, NameClaim
from edge_fsdil.outputs.entities import Classes, discovery
from edge_fsdil.site.config import Setup
from edge_fsdil.teaching.commands import ViewCommands
from edge_fsdil.watching.states import Row, StateTable, ViewState

_REFRESH_SECONDS = 60
_SETTLE_SECONDS = 1.0  # for Home Assistant to take in a list of options, before a state from it arrives
_COUNT_SECONDS = 3.0  # counts wait this long at most for a pause in the changes, so that a start shows no 1, 2, 3, …
_MOST_WAITING = 2_000


class StatePublisher:
    """Sends from a thread of its own, at most once and never queued: after an outage, only the newest states arrive."""

    def __init__(
        self,
        broker: Broker,
        device: Device,
        client_id: str,
        table: StateTable,
        meters: Meters,
        commands: ViewCommands | None,
    ) -> None:
        self._meters, self._commands = meters, commands
        self._broker, self._device, self._availability = broker, device, device.topic("availability")
        self._table, self._news = table, threading.Event()
        self._changes: deque[ViewState] = deque(maxlen=_MOST_WAITING)
        self._must_introduce = self._is_introduced = self._is_closing = False

        self._on_broker: dict[str, bytes] = {}
        self._told: dict[str, ViewState] = {}
        self._options: dict[str, tuple[str, ...]] = {}  # by view, as Home Assistant has them
        self._held_until: dict[tuple[str, str | None], float] = {}  # by view and label
        self._described: object = None
        self._pictures: dict[str, bytes | None] = {}  # by view, as they were last sent
        self._refresh_at = self._counted_at = self._pictures_at = 0.0

        broker.client.will_set(self._availability, "offline", qos=1, retain=True)
        broker.subscribe(self._availability, self._check_availability)
        self._claim = NameClaim(broker, device, client_id, on_contest=self._introduce_soon)
        broker.on_connect.append(self._introduce_soon)
        if device.discovery_prefix:
            broker.subscribe(f"{device.discovery_prefix}/status", lambda message: self._show_pictures_again())
        meters.on_news.append(lambda state: self._news.set())
        table.on_row.append(self._on_row)
        table.on_edit.append(lambda edit: self._news.set())
        self._thread = threading.Thread(target=self._run, name="mqtt", daemon=True)
        self._thread.start()

    def _on_row(self, row: Row) -> None:
        if row.is_news:
            self._changes.append(row.state)
            self._news.set()

    def has_name(self) -> bool:
        return not self._claim.is_lost.is_set()

    def close(self) -> None:
        self._is_closing = True
        self._news.set()
        self._thread.join(3)
        if self._may_send():
            self._send(self._availability, b"offline")

    def _run(self) -> None:
        is_last = False
        while not is_last and not self._claim.is_lost.is_set():
            self._news.wait(_SETTLE_SECONDS)
            self._news.clear()
            is_last = self._is_closing
            if self._must_introduce:
                self._must_introduce = False
                self._introduce()
            self._bring_up_to_date()
        if self._claim.is_lost.is_set():
            self._broker.client.will_clear()

    def _may_send(self) -> bool:
        return self._is_introduced and self._broker.connected.is_set() and not self._claim.is_lost.is_set()

    def _introduce(self) -> None:
        """Send everything anew, and learn what else the broker has of this device, such as views that have gone."""
        self._on_broker, self._told, self._described = {}, {}, None
        self._bring_up_to_date()  # but not the first time, when a device with this name must get its chance to object
        left = self._broker.retained(self._device.retained_patterns())
        self._on_broker = dict.fromkeys(left, b"") | self._on_broker
        self._described, self._is_introduced = None, True
        self._show_pictures_again()
        self._refresh_at = time.monotonic() + 2 * _SETTLE_SECONDS

    def _bring_up_to_date(self) -> None:
        with (table := self._table).lock:
            latest, changes = {view: row.state for view, row in table.rows.items()}, list(self._changes)
            classes = {name: table.classes(name) for name in table.versions}
            setup, readings = table.setup, self._meters.announced
            self._changes.clear()
        if not self._may_send():
            return
        self._describe(setup, latest, classes)
        now = time.monotonic()
        if is_refresh := now >= self._refresh_at:
            self._refresh_at = now + _REFRESH_SECONDS
        self._send_pictures(setup)  # first, so that an automation on the state finds its picture
        self._send_readings(setup, readings)
        for change in changes:
            if change.view in self._told:
                self._send_state(change)
        for view, state in latest.items():
            if is_refresh or view not in self._told or self._told[view].essence != state.essence:
                self._send_state(state)
        if not changes or now - self._counted_at > _COUNT_SECONDS:
            self._counted_at = now
            self._send_counts(latest, classes)
        self._send(self._availability, b"online", again=is_refresh)

    def _describe(self, setup: Setup, latest: dict[str, ViewState], classes: Classes) -> None:
        """A view's options include the state that Home Assistant still shows, since it fails on any other."""
        device, options = self._device, {}
        for view, state in latest.items():
            labels = (state.label, self._told.get(view, state).label)
            options[view] = tuple(dict.fromkeys((*classes.get(state.classifier, ()), *filter(None, labels))))
        if (setup, options, classes) == self._described:
            return
        entities, now = discovery(device, setup, classes, options, self._commands is not None), time.monotonic()
        self._held_until = {key: until for key, until in self._held_until.items() if until > now}
        for view, own in options.items():
            for label in set(own) - set(self._options.get(view, own)) if entities else ():
                self._held_until[view, label] = now + _SETTLE_SECONDS
        others = {self._availability, *map(device.counts_topic, classes)}
        others |= {device.view_topic(view, leaf) for view in latest for leaf in ("state", "availability")}
        others |= {device.reading_topic(name, "state") for name in setup.readings}
        for topic in [topic for topic in self._on_broker if topic not in entities and topic not in others]:
            del self._on_broker[topic]
            self._broker.client.publish(topic, retain=True)
        changed = [topic for topic, payload in entities.items() if self._on_broker.get(topic) != payload]
        for topic in changed:
            self._send(topic, entities[topic])
        if any(view.device_class for view in setup.views.values()) and changed:  # a new template needs a new message
            self._refresh_at = min(self._refresh_at, now + _SETTLE_SECONDS)
        self._told = {view: told for view, told in self._told.items() if view in latest}
        self._options, self._described = options, (setup, options, classes)

    def _send_state(self, state: ViewState) -> None:
        """Offline goes before its state and online after it, so that no `unknown` shows in between."""
        view, device = state.view, self._device
        if time.monotonic() < self._held_until.get((view, state.label), 0):
            return
        self._told[view] = state
        if not state.available:
            self._send(device.view_topic(view, "availability"), b"offline")
        self._send(device.view_topic(view, "state"), json.dumps(asdict(state)).encode(), again=True)
        if state.available:
            self._send(device.view_topic(view, "availability"), b"online")

    def _send_pictures(self, setup: Setup) -> None:
        """Never retained, since a broker writes that to its disk."""
        if self._commands and time.monotonic() >= self._pictures_at:
            before = self._pictures
            self._pictures = {name: self._commands.picture(name) for name, view in setup.views.items() if view.picture}
            for view, picture in self._pictures.items():
                if picture and picture is not before.get(view):
                    self._broker.client.publish(self._device.view_topic(view, "picture"), picture)

    def _show_pictures_again(self) -> None:
        """Once Home Assistant, which may just have started, has had time to subscribe."""
        self._pictures, self._pictures_at = {}, time.monotonic() + 2 * _SETTLE_SECONDS

    def _send_readings(self, setup: Setup, readings: dict[str, MeterState]) -> None:
        for name in readings.keys() & setup.readings.keys():
            self._send(self._device.reading_topic(name, "state"), json.dumps(asdict(readings[name])).encode())

    def _send_counts(self, latest: dict[str, ViewState], classes: Classes) -> None:
        by_classifier: dict[str, list[ViewState]] = {name: [] for name in classes}
        for state in latest.values():
            by_classifier.get(state.classifier, []).append(state)
        for name, own in by_classifier.items():
            labels = Counter(state.label for state in own if state.label)
            version = self._table.versions.get(name)
            counts = {
                "classifier": name,
                "total": len(own),
                "counts": dict.fromkeys(classes[name], 0) | labels,
                "unknown": sum(state.available and not state.label for state in own),
                "unavailable": sum(not state.available for state in own),
                "reasons": Counter(state.reason for state in own if state.reason),
                "untaught": version.untaught if version else (),
                "drift": any(state.drift for state in own),
            }
            self._send(self._device.counts_topic(name), json.dumps(counts).encode())

    def _send(self, topic: str, payload: bytes, again: bool = False) -> None:
        if again or self._on_broker.get(topic) != payload:
            self._on_broker[topic] = payload
            self._broker.client.publish(topic, payload, retain=True)

    def _check_availability(self, message: MQTTMessage) -> None:
        """The last will of an earlier process may land late."""
        if message.payload != b"online" and self._on_broker.get(self._availability) == b"online":
            self._refresh_at = 0.0
            self._news.set()

    def _introduce_soon(self) -> None:
        self._must_introduce = True
        self._news.set()
