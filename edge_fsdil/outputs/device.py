"""This process as a device on a broker: its name and topics, which no other may use."""

import hashlib
import logging
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import psutil
from filelock import FileLock, Timeout
from paho.mqtt.client import MQTTMessage

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.files import make_private_folder
from edge_fsdil.core.names import quoted
from edge_fsdil.core.paths import engines_path
from edge_fsdil.outputs.broker import ROOT_TOPIC, Broker, OneShotClient, topic_level
from edge_fsdil.site.config import Config

_ANOTHER_NAME = "Give this one a name of its own, with --name or the setting `name`."
_LOCALLY_ADMINISTERED = 0x02  # of a hardware address: made up for a container, a bridge or privacy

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
        """All that it may have left on the broker, but for its availability. Before 0.4, a lone home had `state`."""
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
