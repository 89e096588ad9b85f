"""Connections to an MQTT broker: a lasting one that keeps coming back, and a short one that proves what it did."""

import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

from edge_fsdil.cameras.address import redact
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.site.config import Config

ROOT_TOPIC = "edge-fsdil"
_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_SECONDS, _ANSWER_SECONDS, _TRANSFER_SECONDS = 15, 10, 60
_QUIET_SECONDS, _POLL_SECONDS = 0.2, 0.01

log = logging.getLogger(__name__)


def topic_level(name: str) -> str:
    """Any name as one level with no wildcard, in the characters that Home Assistant's ids allow."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
    return name if plain == name else f"{plain}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


class _Connection:
    def __init__(self, config: Config, client_id: str, protocol: MQTTProtocolVersion) -> None:
        scheme, _, rest = (config.mqtt or "").partition("://")
        login, _, place = rest.rpartition("@")  # the last one, since passwords are seldom escaped
        self.address, self.host_and_port = redact(config.mqtt or ""), _host_and_port(scheme, place)
        is_clean = False if client_id else None
        self.client = Client(CallbackAPIVersion.VERSION2, client_id, clean_session=is_clean, protocol=protocol)
        user, _, password = login.partition(":")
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
        self.connected = threading.Event()
        self._answered, self._subscriptions = set[int](), set[str]()
        self.client.on_unsubscribe = lambda client, userdata, number, *_: self._answered.add(number)

    def subscribe(self, pattern: str, receive: Callable[[MQTTMessage], Any]) -> None:
        """On this connection and every later one."""
        self.client.message_callback_add(pattern, lambda client, userdata, message: receive(message))
        self._subscriptions.add(pattern)
        self.client.subscribe(pattern)

    def unsubscribe(self, pattern: str) -> None:
        self._subscriptions.discard(pattern)
        self.client.unsubscribe(pattern)
        self.client.message_callback_remove(pattern)

    def retained(self, patterns: list[str]) -> dict[str, bytes]:
        """What the broker keeps under these patterns, as far as this user may read it."""
        found: dict[str, bytes] = {}

        def keep(message: MQTTMessage) -> None:
            if message.retain and message.payload:
                found[message.topic] = bytes(message.payload)

        for pattern in patterns:  # one by one, since Mosquitto drops what exceeds 1,000 waiting messages
            self.subscribe(pattern, keep)
            self._round_trip()
        seen = None
        while seen != len(found):  # other brokers answer first and send afterwards
            seen = len(found)
            self.wait(lambda: False, _QUIET_SECONDS)
        for pattern in patterns:
            self.unsubscribe(pattern)
        return dict(found)

    def wait(self, is_done: Callable[[], object], seconds: float) -> bool:
        """False if the time runs out, or the connection ends."""
        deadline = time.monotonic() + seconds
        while not is_done() and time.monotonic() < deadline and self._pass_time():
            pass
        return bool(is_done())

    def _pass_time(self) -> bool:
        time.sleep(_POLL_SECONDS)
        return self.connected.is_set()

    def _round_trip(self) -> None:
        self._answered.clear()
        _, number = self.client.unsubscribe(f"{ROOT_TOPIC}/none")
        self.wait(lambda: number in self._answered, _TRANSFER_SECONDS)


class Broker(_Connection):
    """Resumes the session of its `client_id`, which ends a half-open connection without that one's last will.

    It subscribes at QoS 0, so that the broker queues nothing in the session of a device that is off.
    """

    def __init__(self, config: Config, client_id: str) -> None:
        super().__init__(config, client_id, MQTTProtocolVersion.MQTTv311)
        self.on_connect: list[Callable[[], object]] = []
        self._was_reported = False
        self.client.connect_async(*self.host_and_port, _KEEPALIVE_SECONDS)
        self.client.reconnect_delay_set(1, 8)
        self.client.suppress_exceptions = True  # or one would end the thread that reconnects
        self.client.on_connect, self.client.on_disconnect = self._connected, self._disconnected
        self.client.on_connect_fail = lambda *_: self._report("it cannot be reached, or its certificate is not trusted")

    def close(self) -> None:
        self._was_reported = True
        for pattern in self._subscriptions.copy():
            self.unsubscribe(pattern)
        self.client.disconnect()
        self.client.loop_stop()

    def _connected(self, client: Client, userdata: Any, flags: Any, reason: Any, properties: Any) -> None:
        if reason.is_failure:
            self._report(f"it answers {str(reason)!r}")
            return
        log.info("Connected to the broker %s.", self.address)
        self._was_reported = False
        self.connected.set()
        for pattern in self._subscriptions.copy():
            client.subscribe(pattern)
        for call in self.on_connect:
            call()

    def _disconnected(self, *details: Any) -> None:
        self.connected.clear()
        self._report("the connection was lost")

    def _report(self, trouble: str) -> None:
        if not self._was_reported:
            self._was_reported = True
            log.warning(
                "No connection to the broker %s: %s. Trying again for as long as it takes.", self.address, trouble
            )


class OneShotClient(_Connection):
    """Runs in the caller's thread, and never reconnects: what the broker refused must not be sent again unasked."""

    def __init__(self, config: Config, protocol: MQTTProtocolVersion) -> None:
        super().__init__(config, "", protocol)
        self._trouble: str | None = None
        self.client.on_connect = self._connected
        self.client.on_publish = self.client.on_disconnect = self._note_refusal

    @classmethod
    def connect(cls, config: Config) -> "OneShotClient":
        """In MQTT 5 if the broker speaks it, because only that version lets it say no to a message."""
        for protocol in (MQTTProtocolVersion.MQTTv5, MQTTProtocolVersion.MQTTv311):
            session = cls(config, protocol)
            try:
                session.client.connect(*session.host_and_port, _TRANSFER_SECONDS)
            except OSError as error:
                session._trouble = summarize(error)
                break
            if session.wait(session.connected.is_set, _ANSWER_SECONDS):
                return session
            session.close()
        raise EdgeFsdilError(
            f"No connection to the broker {session.address}: {session._trouble or 'it does not answer'}.",
            "Check its address and the password.",
        )

    def close(self) -> None:
        self.client.on_disconnect = None
        self.client.disconnect()

    def retained(self, patterns: list[str]) -> dict[str, bytes]:
        found = super().retained(patterns)
        if self._trouble:
            raise EdgeFsdilError(f"Cannot read from the broker {self.address}: {self._trouble}.", "Try again.")
        return found

    def store(self, messages: Iterable[tuple[str, bytes]], what: str) -> None:
        """Retain each message, or remove it if it is empty, and stop at the first that the broker does not take."""
        for topic, payload in messages:
            sent = self.client.publish(topic, payload, qos=1, retain=True)
            if sent.rc or not self.wait(sent.is_published, _TRANSFER_SECONDS) or self._trouble:
                raise self._refusal(what, topic, payload, self._trouble or "it did not confirm the message")
            must_read_back = payload and self.client.protocol != MQTTProtocolVersion.MQTTv5
            if must_read_back and self.retained([topic]).get(topic) != payload:
                raise self._refusal(what, topic, payload, "the message cannot be read back")

    def _refusal(self, what: str, topic: str, payload: bytes, trouble: str) -> EdgeFsdilError:
        size = f", and that it takes retained messages of {len(payload) + len(topic) + 16:,} bytes" if payload else ""
        return EdgeFsdilError(
            f"The broker {self.address} did not take {what}: {trouble}.",
            f"Check that it lets this user write and read {topic}{size}.",
        )

    def _pass_time(self) -> bool:
        try:
            return not self.client.loop(_POLL_SECONDS) and not self._trouble
        except (KeyError, ValueError):  # Mosquitto refuses a large message with a code that is not in the standard
            return False

    def _connected(self, *details: Any) -> None:
        self._note_refusal(*details)
        if not self._trouble:
            self.connected.set()

    def _note_refusal(self, client: Client, userdata: Any, subject: Any, reason: Any, properties: Any) -> None:
        if reason.is_failure and not self._trouble:
            is_vague = str(reason) in ("Unspecified error", "Protocol error")  # paho's own words for a lost connection
            self._trouble = "the connection ended" if is_vague else f"it answers {str(reason)!r}"


def _host_and_port(scheme: str, place: str) -> tuple[str, int]:
    with suppress(KeyError, ValueError):
        url, usual_port = urlsplit(f"//{place}"), _PORTS[scheme]
        if url.hostname and url.hostname.encode("idna"):
            return url.hostname, url.port or usual_port
    raise EdgeFsdilError(
        "The broker's address is not understood.", "Write mqtt://[user:password@]host[:port], or mqtts:// for TLS."
    )
