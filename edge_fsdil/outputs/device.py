"""This process as a device on a broker: its name and topics, which no other may use, and its entities."""

import hashlib
import json
import logging
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import msgspec
import psutil
from filelock import FileLock, Timeout
from paho.mqtt.client import MQTTMessage

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.files import make_private_folder
from edge_fsdil.core.names import name_key, quoted
from edge_fsdil.core.paths import engines_path
from edge_fsdil.core.release import release
from edge_fsdil.outputs.broker import ROOT_TOPIC, Broker, OneShotClient, topic_level
from edge_fsdil.site.config import Config, Setup, View

_ANOTHER_NAME = "Give this one a name of its own, with --name or the setting `name`."
_LOCALLY_ADMINISTERED = 0x02  # of a hardware address: made up for a container, a bridge or privacy

Entity = tuple[str, str, str, dict[str, Any]]  # its kind, key, name and details
Classes = Mapping[str, Sequence[str]]  # by classifier, or by view

_RELEASE = release()
_MOST_CONTROLLED = 100  # views; with more, their buttons and switches would overflow Mosquitto's usual queue
# Home Assistant gives these states a meaning of its own, so a class with such a name gets a suffix there.
_RESERVED, _SUFFIX = ["None", "unknown", "unavailable"], " (class)"
_LABEL = "{{ value_json.label }}"
_LABEL_WITH_SUFFIX = f"{_LABEL}{{{{ {_SUFFIX!r} if value_json.label in {_RESERVED} else '' }}}}"
_PERCENT = "'confidence': none if value_json.confidence is none else (100 * value_json.confidence) | round"
_DRIFT = {"value_template": "{{ 'ON' if value_json.drift else 'OFF' }}", "device_class": "problem"}
_PAUSED = "{{ 'ON' if value_json.reason == 'paused' else 'OFF' }}"

log = logging.getLogger(__name__)


class Device:
    def __init__(self, config: Config, folder: Path) -> None:
        if set(config.discovery_prefix) & set("#+"):
            raise EdgeFsdilError("discovery_prefix holds a wildcard.", "Use Home Assistant's own, without # or +.")
        host = socket.gethostname()
        self.config, self.folder, self.discovery_prefix = config, folder, config.discovery_prefix.strip("/")
        self.name = config.name or (host if folder.name == "home" else f"{host}-{folder.name}")
        self.id = f"{ROOT_TOPIC}_{topic_level(self.name)}"

    def topic(self, leaf: str) -> str:
        return f"{ROOT_TOPIC}/{topic_level(self.name)}/{leaf}"

    def view_topic(self, view: str, leaf: str) -> str:
        return self.topic(f"views/{topic_level(view)}/{leaf}")

    def reading_topic(self, reading: str, leaf: str) -> str:
        return self.topic(f"readings/{topic_level(reading)}/{leaf}")

    def counts_topic(self, classifier: str) -> str:
        return self.topic(f"classifiers/{topic_level(classifier)}/counts")

    def entity_topic(self, kind: str, key: str) -> str:
        return f"{self.discovery_prefix}/{kind}/{self.id}/{key}/config"

    def retained_patterns(self) -> list[str]:
        """All that it may have left on the broker, but for its availability. Up to 0.4, a lone home had `state`."""
        leaves = ("state", "views/+/state", "views/+/availability", "classifiers/+/counts", "readings/+/state")
        return [*([self.entity_topic("+", "+")] if self.discovery_prefix else []), *map(self.topic, leaves)]

    def client_id(self) -> str:
        """The same at every start, and another on a copy of the SD card. Every broker takes 23 letters and digits."""
        cards = (address for addresses in psutil.net_if_addrs().values() for address in addresses)
        hardware = [card.address for card in cards if card.family == psutil.AF_LINK and card.address.strip("0:")]
        lasting = min((each for each in hardware if not int(each[:2], 16) & _LOCALLY_ADMINISTERED), default="")
        return f"edgefsdil{_digest(self.name, str(self.folder.resolve()), socket.gethostname(), lasting)}"


class _Claim(msgspec.Struct, order=True, frozen=True):
    started: float
    client: str


class DeviceLink(Broker):
    """Of two running devices with one name, the one that started first keeps it. No claim is retained."""

    def __init__(self, device: Device) -> None:
        self.device, self.has_name, self._own = device, True, _Claim(time.time(), device.client_id())
        super().__init__(device.config, self._own.client)
        self.on_contest: Callable[[], object] = lambda: None
        self.subscribe(device.topic("claim"), self._hear_claim)
        self.on_connect.append(self._claim)

    def hold_name_on_this_host(self, parts: ExitStack) -> None:
        """Until `parts` close. Refuses at once, whether or not the broker is up."""
        folder, name = engines_path().with_name("names"), self.device.name
        try:
            make_private_folder(folder)
            lock = FileLock(folder / _digest(name, self.host_and_port), timeout=0, mode=0o600, thread_local=False)
            parts.enter_context(lock)
        except Timeout:
            cause = f"Another `serve` on this machine already has the name {name!r} on this broker."
            raise EdgeFsdilError(cause, _ANOTHER_NAME) from None
        except (OSError, EdgeFsdilError):  # a read-only cache; the claim through the broker still holds
            pass

    def _claim(self) -> None:
        self.client.publish(self.device.topic("claim"), msgspec.json.encode(self._own))

    def _hear_claim(self, message: MQTTMessage) -> None:
        try:
            other = msgspec.json.decode(message.payload, type=_Claim)
        except (msgspec.MsgspecError, UnicodeDecodeError):
            return
        if message.retain or other.client == self._own.client or not self.has_name:
            return
        if self._own < other:
            self._claim()
        else:
            self.has_name = False
            warning = "Another running device has the name %r on the broker, so this one sends no states to it. %s"
            log.warning(warning, self.device.name, _ANOTHER_NAME)
        self.on_contest()


def retire(device: Device, force: bool = False) -> int:
    """Remove all that a device left on the broker, and with that its entities. Returns the number of topics."""
    availability = device.topic("availability")
    patterns, removed = [*device.retained_patterns(), device.topic("fleets/+"), availability], set[str]()
    with closing(OneShotClient.connect(device.config)) as session:
        if not force and _is_running(session, device):
            raise EdgeFsdilError(
                f"The device {device.name!r} is running, and would announce itself again.",
                "Stop it first. If the broker is wrong about that, add --force.",
            )
        while found := session.retained(patterns):  # a broker hands out only so many at a time
            if found.keys() & removed:
                raise EdgeFsdilError(
                    f"The broker {session.address} still keeps {min(found.keys() & removed)}.",
                    "Check that the device is stopped, and that this user may write to that topic.",
                )
            session.store(((topic, b"") for topic in found), "the removal")
            removed |= found.keys()
        if not removed:
            known = [topic.split("/")[1] for topic in sorted(session.retained([f"{ROOT_TOPIC}/+/availability"]))]
            raise EdgeFsdilError(
                f"The broker {session.address} shows nothing of a device {device.name!r}.",
                f"Name one of {quoted(known)}." if known else "Check that this user may read its topics.",
            )
    return len(removed)


def _is_running(session: OneShotClient, device: Device) -> bool:
    """One whose camera is lost is offline too, but it answers a claim."""
    availability, claim, heard = device.topic("availability"), device.topic("claim"), set[bytes]()
    own = msgspec.json.encode(_Claim(1e18, ""))
    session.subscribe(claim, lambda message: heard.add(bytes(message.payload)))
    session.client.publish(claim, own)
    is_online = session.retained([availability]).get(availability) == b"online"
    return is_online or session.wait(lambda: heard - {own}, 0.5)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:14]


def discovery(device: Device, setup: Setup, classes: Classes, options: Classes) -> dict[str, bytes]:
    """The entities that it announces to Home Assistant, as payloads by topic.

    `classes` are by classifier. `options` are by view: its classes, and any former one that still shows.
    """
    if not device.discovery_prefix:
        return {}
    may_teach, entities = setup.config.mqtt_teach, list[Entity]()
    for name, view in setup.views.items():
        entities += _of_view(device, view, options[name], classes[view.classifier])
        if len(setup.views) <= _MOST_CONTROLLED:
            entities += _controls(device, name, options[name] if may_teach else ())
    for name, own in classes.items():
        entities += _of_classifier(device, name, own)
    for name in setup.readings:
        entities += _of_reading(device, setup, name, may_teach)
    about = {"identifiers": [device.id], "name": device.name, "model": ROOT_TOPIC, "sw_version": _RELEASE}
    payloads = {}
    for kind, key, name, details in entities:
        running = {} if "availability" in details else {"availability_topic": device.topic("availability")}
        identity = {"name": name, "unique_id": f"{device.id}_{key}", "device": about}
        payloads[device.entity_topic(kind, key)] = json.dumps(details | running | identity).encode()
    return payloads


def _of_view(device: Device, view: View, options: Sequence[str], classes: Sequence[str]) -> Iterator[Entity]:
    name, level, topics = view.name, topic_level(view.name), _while_seen(device, view.name)
    fields = "reason", "probabilities", "untaught", "drift", "camera", "classifier"
    topics |= _attributes(topics["state_topic"], _PERCENT, *fields)
    state: dict[str, Any] = {"value_template": _LABEL_WITH_SUFFIX if set(options) & set(_RESERVED) else _LABEL}
    if options:  # Home Assistant refuses an empty list
        shown = dict.fromkeys(each + _SUFFIX if each in _RESERVED else each for each in options)
        state |= {"device_class": "enum", "options": list(shown)}
    yield "sensor", f"view_{level}", name, topics | state
    if view.device_class:
        # Any state that it cannot place is unknown, and never off.
        on = {each: name_key(each) == name_key(view.on_class or "") for each in classes}
        words = {each: "ON" if is_on else "OFF" for each, is_on in on.items() if any(on.values())}
        template = f"{{{{ {_literal(words)}.get(value_json.label) }}}}"
        binary = topics | {"value_template": template, "device_class": view.device_class}
        yield "binary_sensor", f"binary_{level}", f"{name} {view.device_class.replace('_', ' ')}", binary
    if view.picture:
        image = {"image_topic": device.view_topic(name, "picture"), "content_type": "image/jpeg"}
        yield "image", f"picture_{level}", f"{name} last change", image


def _controls(device: Device, view: str, corrections: Sequence[str]) -> Iterator[Entity]:
    level, switch = topic_level(view), {"state_topic": device.view_topic(view, "state"), "value_template": _PAUSED}
    yield "button", f"look_{level}", f"{view} look now", {"command_topic": device.view_topic(view, "look")}
    yield "switch", f"pause_{level}", f"{view} pause", {"command_topic": device.view_topic(view, "pause")} | switch
    if corrections:
        choice = {"command_topic": device.view_topic(view, "correct"), "options": corrections, "value_template": _LABEL}
        choice["entity_category"] = "config"  # so that it is left out when a scene or a voice addresses the whole room
        yield "select", f"correct_{level}", f"{view} correct", choice | _while_seen(device, view)


def _of_classifier(device: Device, classifier: str, classes: Sequence[str]) -> Iterator[Entity]:
    topic = device.counts_topic(classifier)
    yield "binary_sensor", f"drift_{topic_level(classifier)}", f"{classifier} drift", {"state_topic": topic} | _DRIFT
    for name in classes:
        count = f"value_json.counts.get({_literal(name)})"
        details = {
            "state_topic": topic,
            "value_template": f"{{{{ {count} if value_json.unavailable < value_json.total else none }}}}",
            "state_class": "measurement",
            **_attributes(topic, "total", "unknown", "unavailable", "reasons", "untaught"),
        }
        key = "count_" + topic_level(f"{classifier}\n{name}")  # no name holds a line break, so no two pairs agree
        yield "sensor", key, f"{classifier} {name}", details


def _of_reading(device: Device, setup: Setup, name: str, may_teach: bool) -> Iterator[Entity]:
    """In a `total_increasing`, Home Assistant takes a meter's way through zero for the start of a new cycle."""
    meter, level, topic = setup.readings[name], topic_level(name), device.reading_topic(name, "state")
    kinds = {"unit_of_measurement": meter.unit, "device_class": meter.device_class}
    total = {
        "state_topic": topic,
        "value_template": "{{ value_json.value }}",
        "state_class": ("total" if meter.device_class else "measurement") if meter.may_fall else "total_increasing",
        "suggested_display_precision": meter.decimals,
        **{field: value for field, value in kinds.items() if value},
        **_attributes(topic, "reason", "seen", "held_since"),
    }
    yield "sensor", f"reading_{level}", name, total
    if any(setup.views[view].look == "asked" for view in meter.views):
        yield "button", f"read_{level}", f"{name} look now", {"command_topic": device.reading_topic(name, "look")}
    if may_teach:
        text = {"command_topic": device.reading_topic(name, "set"), "entity_category": "config"}
        yield "text", f"set_{level}", f"{name} set", text


def _while_seen(device: Device, view: str) -> dict[str, Any]:
    both = [{"topic": device.topic("availability")}, {"topic": device.view_topic(view, "availability")}]
    return {"state_topic": device.view_topic(view, "state"), "availability": both, "availability_mode": "all"}


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _attributes(topic: str, *fields: str) -> dict[str, str]:
    pairs = (f"'{field}': value_json.{field}" if field.isidentifier() else field for field in fields)
    return {"json_attributes_topic": topic, "json_attributes_template": "{{ {" + ", ".join(pairs) + "} | to_json }}"}
