"""Sharing what classifiers learned through the broker, as retained parts small enough for most brokers.

Each device's offer has topics of its own, so one that was off still finds them all.
"""

import hashlib
import logging
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import msgspec
from paho.mqtt.client import MQTTMessage

from edge_fsdil.classifier.transfer import merge_versions, without_lone_shots
from edge_fsdil.core.arrays import chunks
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.files import locked, write_atomically
from edge_fsdil.core.limits import MAX_VERSION_BYTES
from edge_fsdil.learning.guard import costs_in_words
from edge_fsdil.outputs.broker import ROOT_TOPIC, Broker, OneShotClient, topic_level
from edge_fsdil.site.config import LONE_NAME, Config
from edge_fsdil.versions.file import encode_version
from edge_fsdil.versions.store import Home
from edge_fsdil.versions.version import Version

PART_BYTES = 1_000_000
_MOST_PARTS = MAX_VERSION_BYTES // PART_BYTES + 1
# A retained offer arrives again with every connection, and other devices pass its lessons on. Neither may undo a
# rollback, so a home notes the offers and the lessons that it has had.
_HEARD, _PUBLISHED, _LESSONS = "fleet-offer.txt", "fleet-published.txt", "fleet-lessons.txt"
_MOST_NOTED = 10_000  # in each of these
_MOST_ARRIVING = 16  # offers
_TOPIC_DIGITS = 16

log = logging.getLogger(__name__)


class Part(msgspec.Struct):
    sha256: str  # of the whole file
    index: Annotated[int, msgspec.Meta(ge=0, lt=_MOST_PARTS)]
    count: Annotated[int, msgspec.Meta(ge=1, le=_MOST_PARTS)]
    data: Annotated[bytes, msgspec.Meta(max_length=PART_BYTES)]


def fleet_of(fleet: str, classifier: str) -> str:
    """Each classifier of a site has a fleet of its own, which a lone home joins by this name."""
    return fleet if classifier in (fleet, LONE_NAME) else f"{fleet}/{classifier}"


def publish(config: Config, fleet: str, home: Path) -> int:
    """Returns the version's number once the broker has all of it."""
    version = without_lone_shots(Home(home).active())
    content = encode_version(version)
    digest, pieces = hashlib.sha256(content).hexdigest(), list(chunks(len(content), PART_BYTES))
    topics = [f"{_topic(fleet)}/{digest[:_TOPIC_DIGITS]}/{index}" for index in range(len(pieces))]
    parts = (msgspec.msgpack.encode(Part(digest, index, len(pieces), content[at])) for index, at in enumerate(pieces))
    with closing(OneShotClient.connect(config)) as session:
        with locked(home):
            earlier = {each for each in _noted(home / _PUBLISHED) if each.startswith(f"{_topic(fleet)}/")} - {*topics}
            _note(home / _PUBLISHED, [digest, *topics])
            _note(home / _LESSONS, _lessons_of(version))
        session.store(zip(topics, parts, strict=True), "the version")
        session.store(((topic, b"") for topic in earlier), "the removal of this device's earlier offer")
    with locked(home):
        _note(home / _PUBLISHED, (), without=earlier)
    return version.number


class Adopter:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._homes: dict[str, Path] = {}  # by fleet
        self._parts: dict[tuple[str, str], dict[int, Part]] = {}  # by fleet and offer
        self._worker = ThreadPoolExecutor(1, "adopt")  # the broker's thread must stay free to keep the connection alive

    def follow(self, homes: dict[str, Path]) -> None:
        """These homes take the offers of these fleets from now on."""
        before, self._homes = self._homes, homes
        for fleet in before.keys() - homes.keys():
            self._broker.unsubscribe(f"{_topic(fleet)}/#")
        for fleet in homes.keys() - before.keys():
            self._subscribe(fleet)

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _subscribe(self, fleet: str) -> None:
        self._broker.subscribe(f"{_topic(fleet)}/#", lambda part: self._worker.submit(self._receive, fleet, part))

    def _receive(self, fleet: str, message: MQTTMessage) -> None:
        if (home := self._homes.get(fleet)) is None or not message.payload:
            return
        try:
            part = msgspec.msgpack.decode(message.payload, type=Part)
        except (msgspec.MsgspecError, UnicodeDecodeError):
            log.warning("Ignored a message on the topic of the fleet %r that is not part of a version.", fleet)
            return
        if part.sha256 in _noted(home / _HEARD):
            return
        received = self._parts.setdefault((fleet, part.sha256), {})
        received[part.index] = part
        if len(self._parts) > _MOST_ARRIVING:  # the parts of a publisher that was cut off never become whole
            del self._parts[next(iter(self._parts))]
        if all(index in received for index in range(part.count)):
            del self._parts[fleet, part.sha256]
            try:
                _adopt(fleet, home, part.sha256, b"".join(received[index].data for index in range(part.count)))
            except (EdgeFsdilError, OSError) as error:
                log.warning("Did not adopt the version of the fleet %r. %s", fleet, error)


def _adopt(fleet: str, home: Path, digest: str, content: bytes) -> None:
    if hashlib.sha256(content).hexdigest() != digest:
        raise EdgeFsdilError("Its checksum does not match.", "Publish it again.")
    done = None
    if digest not in _noted(home / _PUBLISHED):
        with TemporaryDirectory() as folder:
            (file := Path(folder, "offer")).write_bytes(content)
            done = merge_versions(
                Home(home), [file], [int(each) for each in _noted(home / _LESSONS) if each.isdecimal()]
            )
    with locked(home):
        if done and done.changed:
            _note(home / _LESSONS, _lessons_of(Home(home).read(done.version)))
        _note(home / _HEARD, [digest])
    if done and done.objections:
        log.warning(
            "The offer of the fleet %r is stored as version %d, but not active. %s",
            fleet,
            done.version,
            done.objections[0],
        )
    elif done and done.changed:
        costs = costs_in_words(done.costs) if done.costs else ""
        log.info(
            "Added the offer of the fleet %r as version %d. A rollback undoes that. %s", fleet, done.version, costs
        )


def _lessons_of(version: Version) -> list[str]:
    return [str(each) for lesson in version.lessons for each in lesson.ids]


def _topic(fleet: str) -> str:
    return f"{ROOT_TOPIC}/fleet/{topic_level(fleet)}"


def _noted(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []


def _note(path: Path, words: Iterable[str], without: Collection[str] = ()) -> None:
    kept = [word for word in dict.fromkeys([*_noted(path), *words]) if word not in without]
    write_atomically(path, "\n".join(kept[-_MOST_NOTED:]).encode())
