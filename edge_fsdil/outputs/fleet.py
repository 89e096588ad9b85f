"""Sharing what classifiers learned through the broker, as retained parts small enough for most brokers.

Each device's offer has topics of its own, so one that was off still finds them all. A device that adopts keeps one
retained message, which says that it is in the fleet, and what it made of the last offers.
"""

import hashlib
import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import msgspec
from paho.mqtt.client import MQTTMessage

from edge_fsdil.classifier.transfer import merge_versions, without_lone_shots
from edge_fsdil.core.arrays import chunks
from edge_fsdil.core.errors import EdgeFsdilError, as_ours
from edge_fsdil.core.files import locked, write_atomically
from edge_fsdil.core.limits import MAX_VERSION_BYTES
from edge_fsdil.core.names import name_order
from edge_fsdil.learning.guard import costs_in_words
from edge_fsdil.outputs.broker import ROOT_TOPIC, Broker, OneShotClient, topic_level
from edge_fsdil.site.config import DEFAULT_NAME, Config
from edge_fsdil.versions.file import encode_version
from edge_fsdil.versions.store import Home
from edge_fsdil.versions.version import Version

PART_BYTES = 1_000_000
_MOST_PARTS = MAX_VERSION_BYTES // PART_BYTES + 1
_RECORD_FILE, _OLDER_FILES = "fleet.json", ("fleet-offer.txt", "fleet-published.txt", "fleet-lessons.txt")
_OWN = "It is its own."
_MOST_NOTED = 10_000  # offers, and lessons
_MOST_ARRIVING = 16  # offers
_TOPIC_DIGITS = 16
_ANSWER_SECONDS = 20.0

log = logging.getLogger(__name__)


class Part(msgspec.Struct):
    sha256: str  # of the whole file
    index: Annotated[int, msgspec.Meta(ge=0, lt=_MOST_PARTS)]
    count: Annotated[int, msgspec.Meta(ge=1, le=_MOST_PARTS)]
    data: Annotated[bytes, msgspec.Meta(max_length=PART_BYTES)]
    sender: Annotated[str, msgspec.Meta(max_length=200)] = "a device of the fleet"


class _Member(msgspec.Struct):
    name: str
    answers: dict[str, str | None]  # by offer: why it was refused, or None if it was taken
    is_on: bool = True


class _Record(msgspec.Struct):
    """A retained offer arrives with every connection, and others pass its lessons on. Neither may undo a rollback."""

    answers: dict[str, str | None] = {}  # to each offer that the home has had or made
    lessons: list[int] = []  # that it has had
    topics: list[str] = []  # of its own offers, which the broker may still keep


@dataclass(frozen=True)
class Published:
    version: int
    taken_by: list[str]  # devices
    refused_by: dict[str, str]  # each with its reason
    no_answer: list[str]  # they get it when they are next on


def fleet_of(fleet: str, classifier: str) -> str:
    """Each classifier of a site has a fleet of its own, which a site of one classifier joins by this name."""
    return fleet if classifier in (fleet, DEFAULT_NAME) else f"{fleet}/{classifier}"


def publish(config: Config, fleet: str, home: Path, sender: str) -> Published:
    """Raises if the fleet has no other device, or if all refuse. Even then, the broker keeps the offer."""
    if not (version := without_lone_shots(Home(home).active())).lessons:
        raise EdgeFsdilError(f"Version {version.number} has learned nothing to publish.", "Teach it a lesson first.")
    content = encode_version(version)
    digest, pieces = hashlib.sha256(content).hexdigest(), list(chunks(len(content), PART_BYTES))
    topics = [f"{_topic(fleet)}/{digest[:_TOPIC_DIGITS]}/{index}" for index in range(len(pieces))]
    parts = (Part(digest, index, len(pieces), content[at], sender[:200]) for index, at in enumerate(pieces))
    with closing(OneShotClient.connect(config)) as session:
        with _noting(home, version) as record:
            earlier = {each for each in record.topics if each.startswith(f"{_topic(fleet)}/")} - {*topics}
            record.answers[digest], record.topics = _OWN, sorted({*record.topics, *topics})
        session.store(zip(topics, map(msgspec.msgpack.encode, parts), strict=True), "the version")
        session.store(((topic, b"") for topic in earlier), "the removal of this device's earlier offer")
        with _noting(home, version) as record:
            record.topics = [topic for topic in record.topics if topic not in earlier]
        members = _answers(session, fleet, digest, sender)
    answers = {each.name: each.answers[digest] for each in members if digest in each.answers}
    refusals = {name: reason for name, reason in answers.items() if reason}
    if not members:
        raise EdgeFsdilError(
            f"No other device has joined the fleet {fleet!r}, so none took version {version.number}.",
            f"Check its name, and that this user may read {_member_topic(fleet, None)}. "
            "The broker keeps the offer for any `serve --adopt` that joins later.",
        )
    if len(refusals) == len(members):
        raise EdgeFsdilError(
            f"Every device refused version {version.number}.",
            " ".join(f"{name}: {why}" for name, why in refusals.items()),
        )
    silent = [each.name for each in members if each.name not in answers]
    return Published(version.number, [name for name in answers if name not in refusals], refusals, silent)


def _answers(session: OneShotClient, fleet: str, digest: str, sender: str) -> list[_Member]:
    """The other devices, once all that are on have answered the offer, or the time is up."""
    deadline = time.monotonic() + _ANSWER_SECONDS
    while True:
        members = []
        for payload in session.retained([_member_topic(fleet, None)]).values():
            with suppress(msgspec.MsgspecError, UnicodeDecodeError):
                members.append(msgspec.json.decode(payload, type=_Member))
        members = [each for each in members if each.name != sender and each.answers.get(digest) != _OWN]
        if not any(each.is_on and digest not in each.answers for each in members) or time.monotonic() > deadline:
            return sorted(members, key=lambda each: name_order(each.name))


class Adopter:
    def __init__(self, broker: Broker, name: str) -> None:
        self._broker, self._name, self._answers = broker, name, dict[str, dict[str, str | None]]()  # by fleet
        self._is_on = True
        broker.on_connect.append(self._tell_all)
        self._homes: dict[str, Path] = {}  # by fleet
        self._parts: dict[tuple[str, str], dict[int, Part]] = {}  # by fleet and offer
        self._worker = ThreadPoolExecutor(1, "adopt")  # the broker's thread must stay free to keep the connection alive

    def follow(self, homes: dict[str, Path]) -> None:
        """These homes take the offers of these fleets from now on."""
        before, self._homes = self._homes, homes
        for fleet in before.keys() - homes.keys():
            self._broker.unsubscribe(f"{_topic(fleet)}/#")
            self._broker.client.publish(_member_topic(fleet, self._name), b"", qos=1, retain=True)
        for fleet in homes.keys() - before.keys():
            self._broker.subscribe(f"{_topic(fleet)}/#", partial(self._hear, fleet))
            self._tell(fleet)

    def close(self) -> None:
        self._is_on = False
        self._tell_all()
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _hear(self, fleet: str, message: MQTTMessage) -> None:
        self._worker.submit(self._receive, fleet, message)

    def _tell_all(self) -> None:
        for fleet in self._homes:
            self._tell(fleet)

    def _tell(self, fleet: str, **answers: str | None) -> None:
        self._answers[fleet] = dict([*(self._answers.get(fleet, {}) | answers).items()][-_MOST_ARRIVING:])
        told = msgspec.json.encode(_Member(self._name, self._answers[fleet], self._is_on))
        self._broker.client.publish(_member_topic(fleet, self._name), told, retain=True)

    def _receive(self, fleet: str, message: MQTTMessage) -> None:
        if (home := self._homes.get(fleet)) is None or not message.payload:
            return
        try:
            part = msgspec.msgpack.decode(message.payload, type=Part)
        except (msgspec.MsgspecError, UnicodeDecodeError):
            log.warning("Ignored a message on the topic of the fleet %r that is not part of a version.", fleet)
            return
        if part.sha256 in (answers := _record(home).answers):
            if part.sha256 not in self._answers.get(fleet, {}):  # since before a restart
                self._tell(fleet, **{part.sha256: answers[part.sha256]})
            return
        received = self._parts.setdefault((fleet, part.sha256), {})
        received[part.index] = part
        if len(self._parts) > _MOST_ARRIVING:  # the parts of a publisher that was cut off never become whole
            del self._parts[next(iter(self._parts))]
        if all(index in received for index in range(part.count)):
            del self._parts[fleet, part.sha256]
            try:
                refusal = _adopt(fleet, home, part, b"".join(received[index].data for index in range(part.count)))
            except Exception as error:  # of any kind, since nobody waits for this thread
                log.warning("Did not adopt the version of the fleet %r. %s", fleet, as_ours(error))
                refusal = as_ours(error).cause
            self._tell(fleet, **{part.sha256: refusal})


def _adopt(fleet: str, home: Path, part: Part, content: bytes) -> str | None:
    """Returns the guard's objection, if it has one."""
    if hashlib.sha256(content).hexdigest() != part.sha256:
        raise EdgeFsdilError("Its checksum does not match.", "Publish it again.")
    with TemporaryDirectory() as folder:
        (file := Path(folder, "offer")).write_bytes(content)
        done = merge_versions(Home(home), [file], [each for each in _record(home).lessons if each >= 0], part.sender)
    objection, offer = next(iter(done.objections), None), f"The offer of the fleet {fleet!r}"
    with _noting(home, Home(home).read(done.version) if done.changed else None) as record:
        record.answers[part.sha256] = objection
    if objection:
        log.warning("%s is stored as version %d, but not active. %s", offer, done.version, objection)
    elif done.changed:
        costs = costs_in_words(done.costs) if done.costs else ""
        log.info("%s is added as version %d. A rollback undoes that. %s", offer, done.version, costs)
    return objection


def _topic(fleet: str) -> str:
    return f"{ROOT_TOPIC}/fleet/{topic_level(fleet)}"


def _member_topic(fleet: str, device: str | None) -> str:
    """Among the device's own, so that `retire` removes it. For None, the pattern of all."""
    return f"{ROOT_TOPIC}/{'+' if device is None else topic_level(device)}/fleets/{topic_level(fleet)}"


def _record(home: Path) -> _Record:
    """Before release 0.4, it was three files of words."""
    with suppress(OSError, msgspec.MsgspecError, UnicodeDecodeError):
        return msgspec.json.decode((home / _RECORD_FILE).read_bytes(), type=_Record)
    heard, published, lessons = (_words(home / name) for name in _OLDER_FILES)
    answers: dict[str, str | None] = {
        word.removeprefix("refused:"): "It refused that offer before." if ":" in word else None for word in heard
    }
    answers |= {word: _OWN for word in published if "/" not in word}
    topics = [word for word in published if "/" in word]
    return _Record(answers, [int(word) for word in lessons if word.isdecimal()], topics)


def _words(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text(errors="replace").split()
    return []


@contextmanager
def _noting(home: Path, version: Version | None) -> Iterator[_Record]:
    """The record, to be changed. The home has now had the lessons of `version`."""
    with locked(home):
        yield (record := _record(home))
        had = [int(each) for lesson in version.lessons for each in lesson.ids] if version else []
        record.lessons = list(dict.fromkeys(record.lessons + had))[-_MOST_NOTED:]
        record.answers = dict(list(record.answers.items())[-_MOST_NOTED:])
        write_atomically(home / _RECORD_FILE, msgspec.json.encode(record))
        for name in _OLDER_FILES:
            (home / name).unlink(missing_ok=True)
