import json
import os
import signal
import subprocess

import msgspec
import numpy as np
import pytest

from camera import wait_for
from edge_fsdil import Classifier
from edge_fsdil.learning.label_set import child_of
from edge_fsdil.service.broker import topic_level
from edge_fsdil.service.fleet import PART_BYTES, Part
from edge_fsdil.store.home import Home
from pictures import picture, shots
from services import Mosquitto, Served, Subscriber


@pytest.fixture
def broker(tmp_path):
    with Mosquitto(tmp_path) as running:
        yield running


def test_any_name_is_one_topic_level_of_its_own():
    levels = [topic_level(name) for name in ("<b>x</b>", "a/b", "a_b", "a+b", "#", "+", "[red]", "夜", "昼")]
    assert len(set(levels)) == 9 and all(
        level.replace("-", "").replace("_", "").isalnum() and level.isascii() for level in levels
    )


def test_the_state_is_retained_through_lost_cameras_brokers_and_power(home, spawn, camera, broker):
    Classifier(home).rename_class("red", "a/# 夜")
    served = Served(
        spawn,
        home,
        camera.url,
        "--mqtt",
        broker.url,
        "--name",
        "gate/#",
        env=os.environ | {"EDGE_FSDIL_CAMERA_TIMEOUT": "0.5"},
    )
    state, availability = (f"edge-fsdil/{topic_level('gate/#')}/{leaf}" for leaf in ("state", "availability"))
    with Subscriber(broker) as heard:
        heard.wait_until(state, state="a/# 夜", label="a/# 夜", version=2)
        heard.wait_until(availability, b"online")
        assert json.loads(heard.latest[state])["confidence"] > 0.5 and json.loads(heard.latest[state])["time"] > 0
        discovered = [
            json.loads(payload) for topic, payload in list(heard.latest.items()) if topic.startswith("homeassistant/")
        ]
        assert [
            (entity["state_topic"], entity["availability_topic"], entity["device"]["name"]) for entity in discovered
        ] == [(state, availability, "gate/#")] * 3
        camera.stop()
        heard.wait_until(state, state="unavailable", label=None)
        heard.wait_until(availability, b"offline")

    broker.stop()
    camera.show("blue")
    camera.start()
    served.wait_until(label="blue")
    broker.start()
    with Subscriber(broker) as heard:
        heard.wait_until(state, label="blue")
        heard.wait_until(availability, b"online")
        served.process.kill()
        heard.wait_until(availability, b"offline")


def test_credentials_and_tls(home, spawn, camera, tmp_path, run):
    key, certificate, passwords = (tmp_path / name for name in ("key.pem", "certificate.pem", "passwords"))
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test -addext "
        "subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    subprocess.run(["mosquitto_passwd", "-b", "-c", passwords, "gate", "hunter2/@#"], check=True, capture_output=True)

    def sign_in(client):
        client.tls_set(str(certificate))
        client.username_pw_set("gate", "hunter2/@#")

    with (
        Mosquitto(tmp_path, f"certfile {certificate}\nkeyfile {key}\npassword_file {passwords}") as broker,
        Subscriber(broker, sign_in) as heard,
    ):
        url = f"mqtts://gate:hunter2/@#@127.0.0.1:{broker.port}"
        untrusting = Served(spawn, home, camera.url, "--mqtt", url, "--name", "untrusting")
        untrusting.err.wait(lambda line: "certificate" in line)
        wrong = Served(
            spawn, home, camera.url, "--mqtt", url.replace("/@#", "x"), "--mqtt-ca", certificate, "--name", "wrong"
        )
        wrong.err.wait(lambda line: "Not authorized" in line)
        served = Served(spawn, home, camera.url, "--mqtt", url, "--mqtt-ca", certificate, "--name", "gate")
        heard.wait_until("edge-fsdil/gate/state", label="red")
        served.process.send_signal(signal.SIGTERM)
        assert served.process.wait(20) == 0
        heard.wait_until("edge-fsdil/gate/availability", b"offline")
        assert not any("wrong" in topic or "untrusting" in topic for topic in heard.latest)
    assert "hunter2" not in "".join(untrusting.err.items + wrong.err.items + served.err.items)


def test_two_devices_share_a_version(home, tmp_path, spawn, camera, broker, run):
    Classifier(home).save(tmp_path / "file")
    second, bystander = (Classifier.load(tmp_path / name, tmp_path / "file") for name in ("second", "bystander"))
    flags = ("--mqtt", broker.url, "--fleet", "gates/#")
    publisher, adopter = (Served(spawn, place, camera.url, *flags, "--adopt") for place in (home, second.home))
    Served(spawn, bystander.home, camera.url, *flags)

    Classifier(home).learn("night", shots("night", 4), epochs=2)
    large = child_of(Home(home).active(), "test")  # as CLIP's are: more than one packet can carry
    large.state["ballast"] = np.ones(3 * PART_BYTES // 4, np.float32)
    Home(home).add(large)
    assert publisher.post("publish") == {"version": 3}
    adopter.wait_until(version=2)
    assert (
        second.predict(picture("blue", "night")).probabilities
        == Classifier(home).predict(picture("blue", "night")).probabilities
    )
    assert (Classifier(home).status().version, bystander.status().version) == (3, 1)

    second.rollback()
    adopter.process.kill()
    adopter = Served(spawn, second.home, camera.url, *flags, "--adopt")  # the offer is retained, and arrives again
    adopter.err.wait(lambda line: "Connected" in line)
    with Subscriber(broker) as stranger:
        for payload, cause in (
            (b"\xc1", "not part of a version"),
            (msgspec.msgpack.encode(Part("0" * 64, 0, 1, b"x")), "checksum"),
        ):
            wait_for(
                lambda payload=payload, cause=cause: (
                    stranger.client.publish(f"edge-fsdil/fleet/{topic_level('gates/#')}/0", payload).wait_for_publish()
                    or any(cause in line for line in adopter.err.items)
                )
            )
    Classifier(home).rename_class("red", "crimson")
    run("publish", "--home", home, *flags)
    adopter.err.wait(lambda line: "'crimson'" in line)
    assert [(info.version, info.active) for info in second.history()] == [(1, True), (2, False)]
