"""A connection to an MQTT broker that keeps coming back."""

import hashlib
import logging
import re
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.sources.address import redact
from edge_fsdil.store.config import Config

ROOT_TOPIC = "edge-fsdil"
_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_SECONDS = 15

log = logging.getLogger(__name__)


def topic_level(name: str) -> str:
    """Any name as one level with no wildcard, in the characters that Home Assistant's ids allow."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
    return name if plain == name else f"{plain}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


class Broker:
    def __init__(self, config: Config) -> None:
        self.client = Client(CallbackAPIVersion.VERSION2)
        self.on_connect: list[Callable[[], object]] = []
        self.connected = threading.Event()
        self.trouble = "it does not answer"
        self._was_reported = False
        self.address = redact(config.mqtt or "")
        try:
            scheme, _, rest = (config.mqtt or "").partition("://")
            credentials, _, place = rest.rpartition("@")  # the last one, since passwords are seldom escaped
            url = urlsplit(f"//{place}")
            self._place = url.hostname or "", url.port or _PORTS[scheme]
            self.client.connect_async(*self._place, _KEEPALIVE_SECONDS)
        except (KeyError, ValueError):
            raise EdgeFsdilError(
                "The broker's address is not understood.",
                "Write mqtt://[user:password@]host[:port], or mqtts:// for TLS.",
            ) from None
        user, _, password = credentials.partition(":")
        if user:
            self.client.username_pw_set(unquote(user), config.mqtt_password or unquote(password) or None)
        if scheme == "mqtts":
            try:
                self.client.tls_set(config.mqtt_ca)
            except OSError as error:
                raise EdgeFsdilError(
                    f"Cannot use the certificate {config.mqtt_ca}: {summarize(error)}.", "Give a PEM file as mqtt_ca."
                ) from error
        elif config.mqtt_ca:
            raise EdgeFsdilError("mqtt_ca is set, but the broker's address asks for no TLS.", "Write it as mqtts://….")
        self.client.reconnect_delay_set(1, 8)
        self.client.suppress_exceptions = True  # or one would end the thread that reconnects
        self.client.on_connect, self.client.on_disconnect = self._connected, self._disconnected
        self.client.on_connect_fail = lambda *_: self._report("it cannot be reached, or its certificate is not trusted")

    def start(self) -> None:
        self.client.loop_start()

    def close(self) -> None:
        self._was_reported = True
        self.client.disconnect()
        self.client.loop_stop()

    def _connected(self, client: Client, userdata: Any, flags: Any, reason: Any, properties: Any) -> None:
        if reason.is_failure:
            self._report(f"it answers {str(reason)!r}")
            return
        log.info("Connected to the broker %s.", self.address)
        self._was_reported = False
        self.connected.set()
        for call in self.on_connect:
            call()

    def _disconnected(self, *details: Any) -> None:
        self.connected.clear()
        self._report("the connection was lost")

    def _report(self, trouble: str) -> None:
        if not self._was_reported:
            self.trouble, self._was_reported = trouble, True
            log.warning(
                "No connection to the broker %s: %s. Trying again for as long as it takes.", self.address, trouble
            )
