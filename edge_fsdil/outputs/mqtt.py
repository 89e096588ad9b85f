"""A site over MQTT: keeping the broker's retained topics equal to it, and obeying commands."""

import json
import logging
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial

from paho.mqtt.client import MQTTMessage

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.limits import MAX_NAME_LENGTH, MAX_VIEWS
from edge_fsdil.core.names import printable
from edge_fsdil.meters.digits import number_of
from edge_fsdil.meters.meters import Meters
from edge_fsdil.outputs.broker import topic_level
from edge_fsdil.outputs.device import DeviceLink
from edge_fsdil.outputs.entities import Classes, discovery
from edge_fsdil.site.config import Setup
from edge_fsdil.teaching.commands import ViewCommands
from edge_fsdil.watching.states import UNAVAILABLE, UNKNOWN, Essence, Reading, Row, StateTable, essence

_REFRESH_SECONDS = 60
_SETTLE_SECONDS = 1.0  # for Home Assistant to take in a list of options, before a state from it arrives
_COUNT_SECONDS = 3.0  # counts wait this long at most for a pause in the changes, so that a start shows no 1, 2, 3, …
_MOST_WAITING = 2_000

_COMMANDS = ("views/+/look", "views/+/pause", "views/+/correct", "readings/+/look", "readings/+/set")
_TEACHING = ("correct", "set")
_SWITCH = {"on": True, "true": True, "1": True, "off": False, "false": False, "0": False}
_MOST_BYTES = 4 * MAX_NAME_LENGTH

log = logging.getLogger(__name__)


class StatePublisher:
    """Sends from a thread of its own, at most once and never queued: after an outage, only the newest states arrive."""

    def __init__(self, link: DeviceLink, table: StateTable, meters: Meters, commands: ViewCommands) -> None:
        self._link, self._table, self._meters, self._commands = link, table, meters, commands
        self._device, self._availability, self._news = link.device, link.device.topic("availability"), threading.Event()
        self._changes: deque[Row] = deque(maxlen=_MOST_WAITING)
        self._must_introduce = self._is_introduced = self._is_closing = False

        self._on_broker: dict[str, bytes] = {}
        self._told: dict[str, Essence] = {}  # by view
        self._options: dict[str, tuple[str, ...]] = {}  # by view, as Home Assistant has them
        self._held_until: dict[tuple[str, str | None], float] = {}  # by view and label
        self._described: object = None
        self._pictures: dict[str, bytes] = {}  # by view, as they were last sent
        self._refresh_at = self._counted_at = self._pictures_at = 0.0

        link.client.will_set(self._availability, "offline", qos=1, retain=True)
        link.subscribe(self._availability, self._check_availability)
        link.on_connect.append(self._introduce_soon)
        link.on_contest = self._introduce_soon
        if prefix := link.device.discovery_prefix:
            link.subscribe(f"{prefix}/status", lambda message: self._show_pictures_again())
        meters.on_news.append(lambda state: self._news.set())
        table.on_row.append(self._on_row)
        table.on_edit.append(lambda edit: self._news.set())
        self._thread = threading.Thread(target=self._run, name="mqtt", daemon=True)
        self._thread.start()

    def _on_row(self, row: Row) -> None:
        if row.is_news:
            self._changes.append(row._replace(reading=replace(row.reading, crop=None)))  # no picture waits here
            self._news.set()

    def close(self) -> None:
        self._is_closing = True
        self._news.set()
        self._thread.join(3)
        if self._may_send():
            self._send(self._availability, b"offline")

    def _run(self) -> None:
        is_last = False
        while not is_last and self._link.has_name:
            self._news.wait(_SETTLE_SECONDS)
            self._news.clear()
            is_last = self._is_closing
            if self._must_introduce:
                self._must_introduce = False
                self._introduce()
            self._bring_up_to_date()
        if not self._link.has_name:
            self._link.client.will_clear()

    def _may_send(self) -> bool:
        return self._is_introduced and self._link.connected.is_set() and self._link.has_name

    def _introduce(self) -> None:
        """Send everything anew, and learn what else the broker has of this device, such as views that have gone."""
        self._on_broker, self._told, self._described = {}, {}, None
        self._bring_up_to_date()  # but not the first time, when a device with this name must get its chance to object
        left = self._link.retained(self._device.retained_patterns())
        self._on_broker = dict.fromkeys(left, b"") | self._on_broker
        self._described, self._is_introduced = None, True
        self._show_pictures_again()
        self._refresh_at = time.monotonic() + 2 * _SETTLE_SECONDS

    def _bring_up_to_date(self) -> None:
        with (table := self._table).lock:
            latest, changes = dict(table.rows), list(self._changes)
            classes = {name: table.classes(name) for name in table.versions}
            setup, readings = table.setup, self._meters.announced
            self._changes.clear()
        if not self._may_send():
            return
        self._describe(setup, latest, classes)
        now = time.monotonic()
        if is_refresh := now >= self._refresh_at:
            self._refresh_at = now + _REFRESH_SECONDS
        self._send_pictures()  # first, so that an automation on the state finds its picture
        for name in readings.keys() & setup.readings.keys():
            self._send(self._device.reading_topic(name, "state"), json.dumps(asdict(readings[name])).encode())
        for change in changes:
            if change.reading.view in self._told:
                self._send_state(change)
        for view, row in latest.items():
            if is_refresh or self._told.get(view) != essence(row.reading):
                self._send_state(row)
        if not changes or now - self._counted_at > _COUNT_SECONDS:
            self._counted_at = now
            self._send_counts(latest, classes)
        self._send(self._availability, b"online", again=is_refresh)

    def _describe(self, setup: Setup, latest: dict[str, Row], classes: Classes) -> None:
        """A view's options include the state that Home Assistant still shows, since it fails on any other."""
        device, options = self._device, {}
        for view, row in latest.items():
            labels = row.state.label, self._told[view][0].label if view in self._told else None
            options[view] = tuple(dict.fromkeys((*classes.get(row.reading.classifier, ()), *filter(None, labels))))
        if (setup, options, classes) == self._described:
            return
        entities, now = discovery(device, setup, classes, options), time.monotonic()
        self._held_until = {key: until for key, until in self._held_until.items() if until > now}
        for view, own in options.items():
            for label in set(own) - set(self._options.get(view, own)) if entities else ():
                self._held_until[view, label] = now + _SETTLE_SECONDS
        others = {self._availability, *map(device.counts_topic, classes)}
        others |= {device.view_topic(view, leaf) for view in latest for leaf in ("state", "availability")}
        others |= {device.reading_topic(name, "state") for name in setup.readings}
        for topic in [topic for topic in self._on_broker if topic not in entities and topic not in others]:
            del self._on_broker[topic]
            self._link.client.publish(topic, retain=True)
        changed = [topic for topic, payload in entities.items() if self._on_broker.get(topic) != payload]
        for topic in changed:
            self._send(topic, entities[topic])
        if any(view.device_class for view in setup.views.values()) and changed:  # a new template needs a new message
            self._refresh_at = min(self._refresh_at, now + _SETTLE_SECONDS)
        self._told = {view: told for view, told in self._told.items() if view in latest}
        self._options, self._described = options, (setup, options, classes)

    def _send_state(self, row: Row) -> None:
        """Offline goes before its state and online after it, so that no `unknown` shows in between."""
        view, state, device = row.reading.view, row.state, self._device
        if time.monotonic() < self._held_until.get((view, state.label), 0):
            return
        self._told[view] = essence(row.reading)
        if not state.available:
            self._send(device.view_topic(view, "availability"), b"offline")
        self._send(device.view_topic(view, "state"), json.dumps(row.as_json()).encode(), again=True)
        if state.available:
            self._send(device.view_topic(view, "availability"), b"online")

    def _send_pictures(self) -> None:
        """Never retained, since a broker writes that to its disk."""
        if time.monotonic() >= self._pictures_at:
            before, self._pictures = self._pictures, self._commands.pictures.copy()
            for view, picture in self._pictures.items():
                if picture is not before.get(view):
                    self._link.client.publish(self._device.view_topic(view, "picture"), picture)

    def _show_pictures_again(self) -> None:
        """Once Home Assistant, which may just have started, has had time to subscribe."""
        self._pictures, self._pictures_at = {}, time.monotonic() + 2 * _SETTLE_SECONDS

    def _send_counts(self, latest: dict[str, Row], classes: Classes) -> None:
        by_classifier: dict[str, list[Reading]] = {name: [] for name in classes}
        for row in latest.values():
            by_classifier[row.reading.classifier].append(row.reading)
        for name, readings in by_classifier.items():
            states, version = [reading.held for reading in readings], self._table.versions.get(name)
            counts = {
                "classifier": name,
                "total": len(states),
                "counts": dict.fromkeys(classes[name], 0) | Counter(state.label for state in states if state.label),
                "unknown": states.count(UNKNOWN),
                "unavailable": states.count(UNAVAILABLE),
                "reasons": Counter(state.reason for state in states if state.reason),
                "untaught": version.untaught if version else (),
                "drift": any(reading.drift for reading in readings),
            }
            self._send(self._device.counts_topic(name), json.dumps(counts).encode())

    def _send(self, topic: str, payload: bytes, again: bool = False) -> None:
        if again or self._on_broker.get(topic) != payload:
            self._on_broker[topic] = payload
            self._link.client.publish(topic, payload, retain=True)

    def _check_availability(self, message: MQTTMessage) -> None:
        """The last will of an earlier process may land late."""
        if message.payload != b"online" and self._on_broker.get(self._availability) == b"online":
            self._refresh_at = 0.0
            self._news.set()

    def _introduce_soon(self) -> None:
        self._must_introduce = True
        self._news.set()


class CommandListener:
    """Look now, pause, correct and set: in turn, in a thread of its own, so that a correction holds up no state."""

    def __init__(self, link: DeviceLink, table: StateTable, meters: Meters, commands: ViewCommands) -> None:
        self._link, self._table, self._meters, self._commands = link, table, meters, commands
        self._waiting, self._is_closing = queue.Queue[MQTTMessage | None](2 * MAX_VIEWS), False
        for pattern in _COMMANDS:
            link.subscribe(link.device.topic(pattern), self._hear)
        self._thread = threading.Thread(target=self._run, name="commands", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closing = True
        with suppress(queue.Full):
            self._waiting.put_nowait(None)
        self._thread.join(3)

    def _hear(self, message: MQTTMessage) -> None:
        try:
            if message.retain:  # it is of unknown age, and would come again with every connection
                raise EdgeFsdilError("A retained command is never obeyed.", "Clear it, and send it without retain.")
            if len(message.payload) > _MOST_BYTES:
                raise EdgeFsdilError(f"A command has at most {_MOST_BYTES} bytes.", "Send a word, a class or a number.")
            if message.payload:  # an empty one clears what was retained
                self._waiting.put_nowait(message)
        except queue.Full:
            self._refuse(message.topic, EdgeFsdilError("Too many commands are waiting.", "Send fewer."))
        except EdgeFsdilError as error:
            self._refuse(message.topic, error)

    def _run(self) -> None:
        while (message := self._waiting.get()) and not self._is_closing:
            try:
                if self._link.has_name:
                    self._obey(message.topic, message.payload.decode(errors="replace").strip())
            except EdgeFsdilError as error:
                self._refuse(message.topic, error)
            except Exception:  # the next command must still be heard
                log.exception("The command %s failed.", printable(message.topic))

    def _obey(self, topic: str, text: str) -> None:
        self._table.follow()
        setup, (kind, level, verb) = self._table.setup, topic.split("/")[2:]
        if verb in _TEACHING and not setup.config.mqtt_teach:
            raise EdgeFsdilError("Commands that teach are off.", "Allow them with the setting `mqtt_teach = true`.")
        if kind == "readings":
            reading, meter = self._meters.choose(_named(level, setup.readings))
            if verb == "set":
                self._meters.set(reading, number_of(text, meter))
            else:
                self._look(topic, meter.views)
            return
        view = setup.view(_named(level, setup.views)).name
        if verb == "look":
            self._look(topic, [view])
        elif verb == "correct":
            done = self._commands.correct(view, text)
            log.info("Corrected %r to %r over MQTT, as version %d.", view, done.label, done.version)
        elif text.lower() in _SWITCH:
            self._commands.set_paused(view, _SWITCH[text.lower()])
        else:
            raise EdgeFsdilError(f"{text[:40]!r} is neither ON nor OFF.", "Send ON to pause, and OFF to resume.")

    def _look(self, topic: str, views: Iterable[str]) -> None:
        with self._table.lock:  # so that they share one frame
            for view in views:
                self._commands.look_now(view).add_done_callback(partial(self._check_answer, topic))

    def _check_answer(self, topic: str, answer: "Future[Row]") -> None:
        if isinstance(error := answer.exception(), EdgeFsdilError):
            self._refuse(topic, error)

    def _refuse(self, topic: str, error: EdgeFsdilError) -> None:
        log.warning("The command %s was not carried out. %s", printable(topic[:200]), error)
        refusal = {"command": topic[:200], "error": error.cause, "next_step": error.next_step}
        self._link.client.publish(self._link.device.topic("error"), json.dumps(refusal))


def _named(level: str, names: Iterable[str]) -> str:
    """The name that a topic's level stands for. It may also be spelled out."""
    return next((name for name in names if topic_level(name) == level), level)
