import json
import logging
import shutil
import socket
from contextlib import closing, suppress

import msgspec
import numpy as np
import pytest
from paho.mqtt.enums import MQTTProtocolVersion

from camera import wait_for
from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.learning.edits import child_of
from edge_fsdil.outputs.broker import OneShotClient, topic_level
from edge_fsdil.outputs.fleet import PART_BYTES, Part, publish
from edge_fsdil.site.config import Config
from edge_fsdil.versions.store import Home
from pictures import picture, shots
from services import Mosquitto, Subscriber
from staged import Staged, write_site

RULES = """
user writer
topic write #
user reader
topic read #
user full
topic readwrite #
"""


@pytest.fixture
def broker(tmp_path):
    (tmp_path / "rules").write_text(RULES)
    with Mosquitto(tmp_path, f"allow_anonymous true\nacl_file {tmp_path / 'rules'}") as running:
        running.as_user = lambda user: running.url.replace("//", f"//{user}@")
        yield running


def versions(home):
    return [(info.version, info.active) for info in Classifier(home).history()]


def members(broker):
    with closing(OneShotClient.connect(Config(mqtt=broker.as_user("full")))) as session:
        return session.retained(["edge-fsdil/+/fleets/+"])


def offers(home):
    """Those that it has had or made."""
    return json.loads((home / "fleet.json").read_text())["answers"] if (home / "fleet.json").exists() else {}


def add_ballast(home):
    large = child_of(Home(home).active(), "test")  # as CLIP's are: more than one packet can carry
    large.state["ballast"] = np.ones(3 * PART_BYTES // 4, np.float32)
    Home(home).update(lambda _: large)


def send_junk(broker, fleet, payload, notices, cause):
    """It comes after the retained offer, so that offer has been dealt with once the junk has."""
    notices.clear()
    with Subscriber(broker, lambda client: client.username_pw_set("writer")) as stranger:
        topic = f"edge-fsdil/fleet/{topic_level(fleet)}/0"
        wait_for(lambda: stranger.client.publish(topic, payload) and cause in notices.text)


def test_devices_share_a_version_and_a_rollback_lasts(home, tmp_path, broker, run, notices):
    second, bystander = (shutil.copytree(home, tmp_path / name) for name in ("second", "bystander"))
    fleet = {"mqtt": broker.as_user("full"), "fleet": "gates/#"}
    Classifier(home).learn("night", shots("night", 4), method="lda")
    add_ballast(home)
    with Staged(home, **fleet, adopt=True) as first, Staged(second, **fleet, adopt=True), Staged(bystander, **fleet):
        wait_for(lambda: len(members(broker)) == 2)
        assert first.outputs.publish("default").version == 3
        wait_for(lambda: all(offers(each) for each in (home, second)))
    night = picture("blue", "night")
    assert Classifier(second).predict(night).probabilities == Classifier(home).predict(night).probabilities
    assert [versions(each)[-1] for each in (home, second, bystander)] == [(3, True), (2, True), (1, True)]

    Classifier(second).rollback()
    refused = run("publish", "--home", second, "--mqtt", broker.as_user("reader"), "--fleet", "gates/#", expect=1)
    assert "Not authorized" in refused.err and refused.out == ""
    run("publish", "--home", second, "--mqtt", broker.as_user("writer"), "--fleet", "others", expect=1)
    logging.getLogger("edge_fsdil").addHandler(notices.handler)  # a command puts its own in the place of all others
    with Staged(second, **fleet, adopt=True):
        send_junk(broker, "gates/#", b"\xc1", notices, "not part of a version")
        send_junk(broker, "gates/#", msgspec.msgpack.encode(Part("0" * 64, 0, 1, b"x")), notices, "checksum")
        Classifier(home).rename_class("red", "crimson")
        with pytest.raises(EdgeFsdilError, match=r"Every device refused.*'crimson'"):
            first.outputs.publish("default")
    assert versions(second) == [(0, False), (1, True), (2, False)]


def test_a_site_shares_each_classifier_with_sites_and_homes(home, tmp_path, broker, run):
    views, settings = {"a": "bays", "b": "bays", "c": "gate", "d": "lot"}, {"mqtt": broker.as_user("full")}
    teacher = write_site(tmp_path / "teacher", views, home, fleet="lot", **settings)
    pupil = write_site(tmp_path / "pupil", views, fleet="lot", adopt=True, **settings)
    Classifier(teacher / "gate").rename_class("red", "open")
    with Staged(shutil.copytree(pupil, tmp_path / "early")):
        wait_for(lambda: len(members(broker)) == 3)
        published = run("publish", "--site", teacher, "--json").lines
    assert [(line["classifier"], line["fleet"]) for line in published] == [
        ("bays", "lot/bays"),
        ("gate", "lot/gate"),
        ("lot", "lot"),
    ]
    with Staged(pupil), Staged(home, fleet="lot/bays", adopt=True, **settings) as alone:
        wait_for(lambda: all(offers(pupil / name) for name in views.values()))
        assert [Classifier(pupil / name).status().classes[0] for name in ("bays", "gate")] == ["red", "open"]
        Classifier(home).learn("night", shots("night", 3), method="lda")
        alone.outputs.publish("default")
        wait_for(lambda: len(versions(pupil / "bays")) == 2)
    assert len(versions(pupil / "gate")) == len(versions(pupil / "lot")) == 1


def test_a_fleet_adds_up_and_a_lesson_that_was_rolled_back_stays_away(home, tmp_path, broker):
    first, second, late = (shutil.copytree(home, tmp_path / name) for name in ("first", "second", "late"))
    settings = {"mqtt": broker.as_user("full"), "fleet": "gates"}

    def teach_and_publish(device, domain, seed):
        Classifier(device).learn(domain, shots(domain, 3, first_seed=seed), method="lda")
        with suppress(EdgeFsdilError):  # the broker keeps an offer that nobody has taken yet
            publish(Config(**settings), "gates", device, device.name)

    def holds(device, count):
        return wait_for(lambda: Home(device).active().shots == count)

    assert Classifier(first).correct(picture("yellow"), "red").activated
    teach_and_publish(first, "night", 10)
    teach_and_publish(second, "day", 20)
    with Staged(first, **settings, adopt=True), Staged(late, **settings, adopt=True):
        holds(first, 36), holds(late, 36)
        assert [len(Home(each).active().corrections) for each in (first, late)] == [1, 0]
        wait_for(lambda: len(offers(late)) == 2)
        Classifier(late).rollback(1)
        teach_and_publish(first, "night", 30)
        holds(late, 27)
    with closing(OneShotClient.connect(Config(**settings))) as session:
        assert len({topic.split("/")[3] for topic in session.retained(["edge-fsdil/fleet/#"])}) == 2


@pytest.mark.parametrize("noted", ["fleet-offer.txt", "fleet-lessons.txt"])
def test_what_an_older_release_noted_keeps_an_offer_away(home, tmp_path, broker, noted):
    """Either file alone does so."""
    old, settings = shutil.copytree(home, tmp_path / "old"), {"mqtt": broker.as_user("full"), "fleet": "gates"}
    Classifier(home).learn("night", shots("night", 3), method="lda")
    with suppress(EdgeFsdilError):  # the broker keeps an offer that nobody has taken yet
        publish(Config(**settings), "gates", home, "teacher")
    (offer,), earlier = offers(home), "edge-fsdil/fleet/gates/0/0"
    lessons = [str(each) for lesson in Home(home).active().lessons for each in lesson.ids]
    (old / noted).write_text(offer if noted == "fleet-offer.txt" else "\n".join(lessons))
    (old / "fleet-published.txt").write_text(f"{'0' * 64}\n{earlier}")
    with Staged(old, **settings, adopt=True):
        wait_for(lambda: any(offer.encode() in told for told in members(broker).values()))
    assert versions(old) == [(0, False), (1, True)]

    with closing(OneShotClient.connect(Config(**settings))) as session:
        session.store([(earlier, b"a part")], "it")
        with suppress(EdgeFsdilError):
            publish(Config(**settings), "gates", old, "old")
        assert session.retained([earlier]) == {}
    assert offer in offers(old) and not list(old.glob("fleet-*"))


def test_publish_says_what_became_of_its_offer_and_an_adopter_names_the_sender(home, tmp_path, broker, run, tiny_dino):
    taker, other, off = (shutil.copytree(home, tmp_path / name) for name in ("taker", "other", "off"))
    settings, flags = (
        {"mqtt": broker.as_user("full"), "fleet": "gates", "adopt": True},
        ["--mqtt", broker.as_user("full")],
    )
    Classifier(other).rename_class("red", "open")
    Classifier(home).learn("night", shots("night", 3), method="lda")
    with Staged(off, name="off", **settings):
        wait_for(lambda: members(broker))
    with Staged(taker, name="taker", **settings), Staged(other, name="other", **settings):
        wait_for(lambda: len(members(broker)) == 3)
        assert "No other device has joined" in run("publish", "--home", home, *flags, "--fleet", "gaets", expect=1).err
        done = run("publish", "--home", home, *flags, "--fleet", "gates", "--json").json
    assert (done["taken_by"], list(done["refused_by"]), done["no_answer"]) == (["taker"], ["other"], ["off"])
    assert Classifier(taker).history()[-1].sender == socket.gethostname()
    untaught = Classifier.create(tmp_path / "new", ["a", "b"], tiny_dino).home
    assert "learned nothing" in run("publish", "--home", untaught, *flags, "--fleet", "gates", expect=1).err
    run("retire", "off", "--home", off, *flags)
    assert len(members(broker)) == 2


@pytest.mark.parametrize("limit", ["message_size_limit 1000", "max_packet_size 1000", "retain_available false"])
def test_what_the_broker_refuses_is_not_called_published(home, tmp_path, run, limit):
    with Mosquitto(tmp_path, f"allow_anonymous true\n{limit}") as broker:
        refused = run("publish", "--home", home, "--mqtt", broker.url, "--fleet", "gates", "--json", expect=1)
    assert "did not take the version" in refused.err and "bytes" in refused.err and refused.out == ""


def test_a_broker_that_cannot_say_no_is_checked_by_reading_back(broker):
    def store(user):
        with closing(OneShotClient(Config(mqtt=broker.as_user(user)), MQTTProtocolVersion.MQTTv311)) as session:
            session.client.connect(*session.host_and_port)
            session.store([("test", user.encode())], "it")

    store("full")
    with pytest.raises(EdgeFsdilError, match="cannot be read back"):
        store("reader")
