"""Sharing what classifiers learned through the broker, as retained parts small enough for most brokers.

Each device's offer has topics of its own, so one that was off still finds them all. A device that adopts keeps one
retained message, which says that it is in the fleet, and what it made of the last offers.
"""

import hashlib
import logging
import time
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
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
from edge_fsdil.site.config import LONE_NAME, Config
from edge_fsdil.versions.file import encode_version
from edge_fsdil.versions.store import Home
from edge_fsdil.versions.version import Version

PART_BYTES = 1_000_000
_MOST_PARTS = MAX_VERSION_BYTES // PART_BYTES + 1
# A retained offer arrives again with every connection, and other devices pass its lessons on. Neither may undo a
# rollback, so a home notes the offers and the lessons that it has had.
_HEARD, _PUBLISHED, _LESSONS = "fleet-offer.txt", "fleet-published.txt", "fleet-lessons.txt"
_REFUSED, _OWN = "refused:", "It is its own."
_MOST_NOTED = 10_000  # in each of these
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


@dataclass(frozen=True)
class Published:
    version: int
    taken_by: list[str]  # devices
    refused_by: dict[str, str]  # each with its reason
    no_answer: list[str]  # they get it when they are next on


def fleet_of(fleet: str, classifier: str) -> str:
    """Each classifier of a site has a fleet of its own, which a lone home joins by this name."""
    return fleet if classifier in (fleet, LONE_NAME) else f"{fleet}/{classifier}"


def publish(config: Config, fleet: str, home: Path, sender: str) -> Published:
    """Raises if the fleet has no other device, or if all refuse. Even then, the broker keeps the offer."""
    if not (version := without_lone_shots(Home(home).active())).lessons:
        raise EdgeFsdilError(f"Version {version.number} has learned nothing to publish.", "Teach it a lesson first.")
    content = encode_version(version)
    digest, pieces = hashlib.sha256(content).hexdigest(), list(chunks(len(content), PART_BYTES))
    topics = [f"{_topic(fleet)}/{digest[:_TOPIC_DIGITS]}/{index}" for index in range(len(pieces))]
    parts = (Part(digest, index, len(pieces), content[at], sender[:200]) for index, at in enumerate(pieces))
    with closing(OneShotClient.connect(config)) as session:
        with locked(home):
            earlier = {each for each in _noted(home / _PUBLISHED) if each.startswith(f"{_topic(fleet)}/")} - {*topics}
            _note(home / _PUBLISHED, [digest, *topics])
            _note(home / _LESSONS, _lessons_of(version))
        session.store(zip(topics, map(msgspec.msgpack.encode, parts), strict=True), "the version")
        session.store(((topic, b"") for topic in earlier), "the removal of this device's earlier offer")
        with locked(home):
            _note(home / _PUBLISHED, (), without=earlier)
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
            self._subscribe(fleet)
            self._tell(fleet)

    def close(self) -> None:
        self._is_on = False
        self._tell_all()
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _subscribe(self, fleet: str) -> None:
        self._broker.subscribe(f"{_topic(fleet)}/#", lambda part: self._worker.submit(self._receive, fleet, part))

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
        if part.sha256 in _noted(home / _HEARD):
            if part.sha256 not in self._answers.get(fleet, {}):  # since before a restart
                self._tell(fleet, **{part.sha256: _earlier_answer(home, part.sha256)})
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
    if hashlib.sha256(content).hexdigest() != (digest := part.sha256):
        raise EdgeFsdilError("Its checksum does not match.", "Publish it again.")
    done = None
    if digest not in _noted(home / _PUBLISHED):
        with TemporaryDirectory() as folder:
            (file := Path(folder, "offer")).write_bytes(content)
            declined = [int(each) for each in _noted(home / _LESSONS) if each.isdecimal()]
            done = merge_versions(Home(home), [file], declined, part.sender)
    with locked(home):
        if done and done.changed:
            _note(home / _LESSONS, _lessons_of(Home(home).read(done.version)))
        _note(home / _HEARD, [digest, *[f"{_REFUSED}{digest}"] * bool(done and done.objections)])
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
    return done.objections[0] if done and done.objections else _earlier_answer(home, digest)


def _earlier_answer(home: Path, digest: str) -> str | None:
    if digest in _noted(home / _PUBLISHED):
        return _OWN
    return "It refused that offer before." if _REFUSED + digest in _noted(home / _HEARD) else None


def _lessons_of(version: Version) -> list[str]:
    return [str(each) for lesson in version.lessons for each in lesson.ids]


def _topic(fleet: str) -> str:
    return f"{ROOT_TOPIC}/fleet/{topic_level(fleet)}"


def _member_topic(fleet: str, device: str | None) -> str:
    """Among the device's own, so that `retire` removes it. For None, the pattern of all."""
    return f"{ROOT_TOPIC}/{'+' if device is None else topic_level(device)}/fleets/{topic_level(fleet)}"


def _noted(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []


def _note(path: Path, words: Iterable[str], without: Collection[str] = ()) -> None:
    kept = [word for word in dict.fromkeys([*_noted(path), *words]) if word not in without]
    write_atomically(path, "\n".join(kept[-_MOST_NOTED:]).encode())
