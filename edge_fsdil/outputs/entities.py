"""The entities that a device announces to Home Assistant, as payloads by discovery topic."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from edge_fsdil.core.names import name_key
from edge_fsdil.core.release import release
from edge_fsdil.outputs.broker import ROOT_TOPIC, topic_level
from edge_fsdil.outputs.device import Device
from edge_fsdil.site.config import View
from edge_fsdil.site.rules import Meter

Entities = dict[str, bytes]

_RELEASE = release()
# Home Assistant gives these states a meaning of its own, so a class with such a name gets a suffix there.
_RESERVED, _SUFFIX = ["None", "unknown", "unavailable"], " (class)"
_LABEL = "{{ value_json.label }}"
_LABEL_WITH_SUFFIX = f"{_LABEL}{{{{ {_SUFFIX!r} if value_json.label in {_RESERVED} else '' }}}}"
_PERCENT = "none if value_json.confidence is none else (100 * value_json.confidence) | round"
_EXPLAINED = ("reason", "probabilities", "untaught")
_DRIFT = {"value_template": "{{ 'ON' if value_json.drift else 'OFF' }}", "device_class": "problem"}
_PAUSED = "{{ 'ON' if value_json.reason == 'paused' else 'OFF' }}"


def view_entities(device: Device, view: View, options: Sequence[str], classes: Sequence[str]) -> Entities:
    """`options` are the `classes`, and any former one that still shows."""
    state: dict[str, Any] = {"value_template": _LABEL_WITH_SUFFIX if set(options) & set(_RESERVED) else _LABEL}
    if options:  # Home Assistant refuses an empty list
        shown = dict.fromkeys(name + _SUFFIX if name in _RESERVED else name for name in options)
        state |= {"device_class": "enum", "options": list(shown)}
    topics, fields = _while_seen(device, view.name), list(_EXPLAINED)
    if device.is_lone:
        confidence = {"value_template": f"{{{{ {_PERCENT} }}}}", "unit_of_measurement": "%"}
        entities = _entity(device, "sensor", "confidence", "Confidence", topics | confidence)
        entities |= _entity(device, "binary_sensor", "drift", "Drift", topics | _DRIFT)
    else:
        entities, fields = {}, [f"'confidence': {_PERCENT}", *fields, "drift", "camera", "classifier"]
    topics |= _attributes(topics["state_topic"], *fields)
    entities |= _of_view(device, view, "sensor", "view", "", topics | state)
    if view.device_class:
        # Any state that it cannot place is unknown, and never off.
        on = {name: name_key(name) == name_key(view.on_class or "") for name in classes}
        words = {name: "ON" if is_on else "OFF" for name, is_on in on.items() if any(on.values())}
        binary = {"value_template": f"{{{{ {_literal(words)}.get(value_json.label) }}}}"}
        binary["device_class"], role = view.device_class, view.device_class.replace("_", " ")
        entities |= _of_view(device, view, "binary_sensor", "binary", role, topics | binary)
    if view.picture:
        image = {"image_topic": device.view_topic(view.name, "picture"), "content_type": "image/jpeg"}
        entities |= _of_view(device, view, "image", "picture", "last change", image | _while_running(device))
    return entities


def view_controls(device: Device, view: View, options: Sequence[str], may_teach: bool) -> Entities:
    def command(verb: str) -> dict[str, Any]:
        return {"command_topic": device.view_topic(view.name, verb)} | _while_running(device)

    switch = {"state_topic": device.view_topic(view.name, "state"), "value_template": _PAUSED}
    entities = _of_view(device, view, "button", "look", "look now", command("look"))
    entities |= _of_view(device, view, "switch", "pause", "pause", command("pause") | switch)
    if may_teach and options:
        choice = {
            "command_topic": device.view_topic(view.name, "correct"),
            "options": options,
            "value_template": _LABEL,
        }
        # As a setting, it is left out when a scene or a voice addresses the whole room.
        choice |= {"entity_category": "config"} | _while_seen(device, view.name)
        entities |= _of_view(device, view, "select", "correct", "correct", choice)
    return entities


def classifier_entities(device: Device, classifier: str, classes: Iterable[str]) -> Entities:
    counts_topic = device.counts_topic(classifier)
    topics = {"state_topic": counts_topic, "availability_topic": device.topic("availability")}
    entities = _entity(
        device, "binary_sensor", f"drift_{topic_level(classifier)}", f"{classifier} drift", topics | _DRIFT
    )
    for name in classes:
        count = f"value_json.counts.get({_literal(name)})"
        details = {
            "value_template": f"{{{{ {count} if value_json.unavailable < value_json.total else none }}}}",
            "state_class": "measurement",
            **_attributes(counts_topic, "total", "unknown", "unavailable", "reasons", "untaught"),
        }
        key = "count_" + topic_level(f"{classifier}\n{name}")  # no name holds a line break, so no two pairs agree
        entities |= _entity(device, "sensor", key, f"{classifier} {name}", topics | details)
    return entities


def reading_entities(device: Device, name: str, meter: Meter, is_asked: bool, may_teach: bool) -> Entities:
    """In a `total_increasing`, Home Assistant takes a meter's way through zero for the start of a new cycle."""
    key, running = f"reading_{topic_level(name)}", {"availability_topic": device.topic("availability")}
    kinds = {"unit_of_measurement": meter.unit, "device_class": meter.device_class}
    total = {
        "state_topic": (topic := device.reading_topic(name, "state")),
        "value_template": "{{ value_json.value }}",
        "state_class": ("total" if meter.device_class else "measurement") if meter.may_fall else "total_increasing",
        "suggested_display_precision": meter.decimals,
        **{field: value for field, value in kinds.items() if value},
        **_attributes(topic, "reason", "seen", "held_since"),
    }
    entities = _entity(device, "sensor", key, name, total | running)
    if is_asked:
        look = {"command_topic": device.reading_topic(name, "look")}
        entities |= _entity(device, "button", f"read_{topic_level(name)}", f"{name} look now", look | running)
    if may_teach:
        text = {"command_topic": device.reading_topic(name, "set"), "entity_category": "config"}
        entities |= _entity(device, "text", f"set_{topic_level(name)}", f"{name} set", text | running)
    return entities


def _while_running(device: Device) -> dict[str, Any]:
    """A lone home's one availability is its view's, and a paused view must still be resumed."""
    return {} if device.is_lone else {"availability_topic": device.topic("availability")}


def _while_seen(device: Device, view: str) -> dict[str, Any]:
    state, own = {"state_topic": device.view_topic(view, "state")}, device.view_topic(view, "availability")
    if device.is_lone:
        return state | {"availability_topic": own}
    return state | {
        "availability": [{"topic": device.topic("availability")}, {"topic": own}],
        "availability_mode": "all",
    }


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _attributes(topic: str, *fields: str) -> dict[str, str]:
    pairs = (f"'{field}': value_json.{field}" if field.isidentifier() else field for field in fields)
    return {"json_attributes_topic": topic, "json_attributes_template": "{{ {" + ", ".join(pairs) + "} | to_json }}"}


def _of_view(device: Device, view: View, kind: str, key: str, role: str, details: dict[str, Any]) -> Entities:
    if device.is_lone:
        return _entity(device, kind, key if role else "state", role.capitalize() or "State", details)
    return _entity(device, kind, f"{key}_{topic_level(view.name)}", f"{view.name} {role}".rstrip(), details)


def _entity(device: Device, kind: str, key: str, name: str, details: dict[str, Any]) -> Entities:
    if not device.discovery_prefix:
        return {}
    identity = {
        "name": name,
        "unique_id": f"{device.id}_{key}",
        "device": {"identifiers": [device.id], "name": device.name, "model": ROOT_TOPIC, "sw_version": _RELEASE},
    }
    return {device.entity_topic(kind, key): json.dumps(details | identity).encode()}
