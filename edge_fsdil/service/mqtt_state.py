"""The state, the availability and Home Assistant's discovery, all retained."""

import json
import threading
import time
from dataclasses import asdict
from importlib.metadata import version

from edge_fsdil.live.reading import Reading
from edge_fsdil.service.broker import ROOT_TOPIC, Broker, topic_level
from edge_fsdil.service.station import Announcement

_REFRESH_SECONDS = 60
_ENTITIES = {
    ("sensor", "state"): {"value_template": "{{ value_json.label }}"},
    ("sensor", "confidence"): {
        "value_template": "{{ none if value_json.confidence is none else (100 * value_json.confidence) | round }}",
        "unit_of_measurement": "%",
    },
    ("binary_sensor", "drift"): {
        "value_template": "{{ 'ON' if value_json.drift else 'OFF' }}",
        "device_class": "problem",
    },
}


class StatePublisher:
    def __init__(self, broker: Broker, name: str, first: Announcement) -> None:
        self._broker, self._name, self._id = broker, name, topic_level(name)
        self._state_topic, self._availability_topic = (
            f"{ROOT_TOPIC}/{self._id}/{leaf}" for leaf in ("state", "availability")
        )
        self._lock = threading.Lock()
        self._latest, self._sent_at = first, 0.0
        broker.client.will_set(self._availability_topic, "offline", qos=1, retain=True)
        broker.on_connect.append(self._introduce)

    def update(self, reading: Reading, announcement: Announcement) -> None:
        with self._lock:
            is_due = announcement.gist != self._latest.gist or time.monotonic() - self._sent_at > _REFRESH_SECONDS
            self._latest = announcement
            if is_due:
                self._send()

    def _introduce(self) -> None:
        for (kind, key), details in _ENTITIES.items():
            entity = details | {
                "name": key.capitalize(),
                "unique_id": f"{ROOT_TOPIC}_{self._id}_{key}",
                "state_topic": self._state_topic,
                "availability_topic": self._availability_topic,
                "device": {
                    "identifiers": [f"{ROOT_TOPIC}_{self._id}"],
                    "name": self._name,
                    "model": ROOT_TOPIC,
                    "sw_version": version("edge-fsdil"),
                },
            }
            self._broker.client.publish(
                f"homeassistant/{kind}/{ROOT_TOPIC}_{self._id}/{key}/config", json.dumps(entity), retain=True
            )
        with self._lock:
            self._send()

    def _send(self) -> None:
        """At most once, and never queued: after a reconnection, only the newest state may arrive."""
        self._sent_at = time.monotonic()
        if self._broker.connected.is_set():
            self._broker.client.publish(self._state_topic, json.dumps(asdict(self._latest)), retain=True)
            self._broker.client.publish(
                self._availability_topic, "online" if self._latest.available else "offline", retain=True
            )
