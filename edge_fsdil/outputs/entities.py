"""The entities that a device announces to Home Assistant."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from edge_fsdil.core.names import name_key
from edge_fsdil.core.release import release
from edge_fsdil.outputs.broker import ROOT_TOPIC, topic_level
from edge_fsdil.outputs.device import Device
from edge_fsdil.site.config import Setup, View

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


def discovery(device: Device, setup: Setup, classes: Classes, options: Classes) -> dict[str, bytes]:
    """Their payloads, by topic.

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
