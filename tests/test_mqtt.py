import json
import os
import select
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import suppress

import pytest

from camera import wait_for
from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.learning.edits import renamed
from edge_fsdil.outputs import mqtt
from edge_fsdil.outputs.broker import topic_level
from edge_fsdil.versions.store import Home
from services import Mosquitto, Served, Subscriber
from staged import Listener, Staged, write_site


@pytest.fixture
def broker(tmp_path, monkeypatch):
    monkeypatch.setattr(mqtt, "_SETTLE_SECONDS", 0.1)
    with Mosquitto(tmp_path, "allow_anonymous true\nmax_queued_messages 0") as running:
        yield running


@pytest.fixture
def heard(broker):
    with Listener(broker) as listener:
        yield listener


def test_any_name_is_one_topic_level_of_its_own():
    levels = [topic_level(name) for name in ("<b>x</b>", "a/b", "a_b", "a+b", "#", "+", "[red]", "夜", "昼")]
    assert len(set(levels)) == 9 and all(
        level.replace("-", "").replace("_", "").isalnum() and level.isascii() for level in levels
    )


def test_the_state_is_retained_through_lost_cameras_brokers_and_power(home, spawn, camera, broker):
    Classifier(home).rename_class("red", "a/# 夜")
    quick = os.environ | {"EDGE_FSDIL_CAMERA_TIMEOUT": "2"}
    served = Served(spawn, home, camera.url, "--mqtt", broker.url, "--name", "gate/#", env=quick)
    device = f"edge-fsdil/{topic_level('gate/#')}"
    state, availability = (f"{device}/views/default/{leaf}" for leaf in ("state", "availability"))
    with Subscriber(broker) as heard:
        heard.wait_until(state, state="a/# 夜", label="a/# 夜", version=2, view="default")
        heard.wait_until(availability, b"online")
        assert json.loads(heard.latest[state])["confidence"] > 0.5 and json.loads(heard.latest[state])["time"] > 0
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
        heard.wait_until(f"{device}/availability", b"online")
        served.process.kill()
        heard.wait_until(f"{device}/availability", b"offline")


def test_a_home_alone_has_the_topics_of_a_site_and_clears_its_former_ones(home, broker, heard):
    former = ["edge-fsdil/gate/state", "homeassistant/binary_sensor/edge-fsdil_gate/drift/config"]
    former += [f"homeassistant/sensor/edge-fsdil_gate/{key}/config" for key in ("state", "confidence")]
    for topic in former:  # as release 0.3 left them
        heard.client.publish(topic, '{"name": "former"}', qos=1, retain=True).wait_for_publish(10)
    wait_for(lambda: set(heard.kept("")) == set(former))
    with Staged(home, mqtt=broker.url, name="gate") as gate:
        gate.show("red")
        heard.wait_until("edge-fsdil/gate/views/default/availability", b"online")
        heard.wait_until("edge-fsdil/gate/classifiers/default/counts", total=1)
        heard.wait_until("edge-fsdil/gate/availability", b"online")
        assert {topic.removeprefix("edge-fsdil/gate/") for topic in heard.kept("edge-fsdil/")} == {
            "availability",
            "views/default/state",
            "views/default/availability",
            "classifiers/default/counts",
        }
        others = ("look now", "pause", "drift", "red", "green", "blue")
        assert set(heard.entities()) == {"default", *(f"default {other}" for other in others)}
        state = heard.entities()["default"]
        assert state.pop("device")["identifiers"] == ["edge-fsdil_gate"]
        assert "value_json.reason" in state.pop("json_attributes_template")
        assert state == {
            "json_attributes_topic": "edge-fsdil/gate/views/default/state",
            "name": "default",
            "unique_id": "edge-fsdil_gate_view_default",
            "state_topic": "edge-fsdil/gate/views/default/state",
            "availability": [
                {"topic": "edge-fsdil/gate/availability"},
                {"topic": "edge-fsdil/gate/views/default/availability"},
            ],
            "availability_mode": "all",
            "value_template": "{{ value_json.label }}",
            "device_class": "enum",
            "options": ["red", "green", "blue"],
        }

        Home(home).update(lambda active: renamed(active, "red", "unknown"))  # as release 0.2 allowed
        gate.show("unknown")
        wait_for(lambda: heard.entities()["default"]["options"] == ["unknown (class)", "green", "blue"])
        heard.wait_until("edge-fsdil/gate/views/default/state", label="unknown")
    heard.wait_until("edge-fsdil/gate/availability", b"offline")


def test_a_sites_entities_come_and_go_with_its_views(home, tmp_path, broker, heard, run):
    bays = {f"bay {number}": "bays" for number in range(400)}
    settings = {"mqtt": broker.url, "name": "lot"}
    site = write_site(tmp_path / "site", bays | {"gate": "gate", "new": "unstarted"}, home, **settings)
    shutil.rmtree(site / "unstarted")
    with Staged(site) as lot:
        lot.show("red", *bays)
        lot.show("blue", "bay 7", "gate")
        lot.show(None, "bay 8", "new")
        lot.show(None, "bay 9", available=False)
        counts = {"red": 397, "green": 0, "blue": 1}
        heard.wait_until("edge-fsdil/lot/classifiers/bays/counts", counts=counts, unknown=1, unavailable=1, total=400)
        heard.wait_until("edge-fsdil/lot/availability", b"online")
        entities = heard.entities()
        assert set(entities) >= {*bays, "gate", "bays red", "gate blue", "bays drift"}
        assert entities["bay 7"]["options"] == ["red", "green", "blue"] and "options" not in entities["new"]
        heard.wait_until(entities["bay 7"]["state_topic"], label="blue", view="bay 7", camera="yard", classifier="bays")
        assert [heard.latest[each["topic"]] for each in entities["bay 9"]["availability"]] == [b"online", b"offline"]
        assert "is running" in run("retire", "--site", site, expect=1).err

        write_site(site, bays | {"bay 7": "other"}, **settings)
        lot.table.follow()
        heard.wait_until(entities["bay 7"]["state_topic"], state="unavailable", classifier="other")
        wait_for(lambda: not any("gate" in topic or "new" in topic for topic in heard.kept("")))

    write_site(site, {"bay 1": "bays"}, **settings)
    with Staged(site):
        left = {"bay 1", "bay 1 look now", "bay 1 pause", "bays red", "bays green", "bays blue", "bays drift"}
        wait_for(lambda: set(heard.entities()) == left)
        wait_for(lambda: len(heard.kept("edge-fsdil/")) == 4)

    assert "'lot'" in run("retire", "lott", "--mqtt", broker.url, "--home", tmp_path / "none", expect=1).err
    assert run("retire", "--site", site, "--json").json == {"name": "lot", "topics": 11}
    wait_for(lambda: heard.kept("") == {})


def test_two_homes_cannot_drive_one_entity(home, tmp_path, broker, heard, notices, monkeypatch):
    first, second = (shutil.copytree(home, tmp_path / side / "gate") for side in ("north", "south"))
    state = f"edge-fsdil/{topic_level(f'{socket.gethostname()}-gate')}/views/default/state"
    with Staged(first, mqtt=broker.url) as north:
        north.show("red")
        heard.wait_until(state, label="red")
        with pytest.raises(EdgeFsdilError, match="already has the name"):
            Staged(second, mqtt=broker.url).__enter__()

        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "as on another machine"))
        with Staged(second, mqtt=broker.url) as south:
            wait_for(lambda: "Another running device" in notices.text)
            south.show("blue")
        north.show("green")
        heard.wait_until(state, label="green")
        heard.wait_until(state.replace("/views/default/state", "/availability"), b"online")
    assert not any(b'"label": "blue"' in payload for _, payload in heard.messages)


class Relay:
    """Between a client and the broker. `cut` drops the client's side, and leaves the broker's open and silent."""

    def __init__(self, broker):
        self._listener, self.pairs = socket.create_server(("127.0.0.1", 0)), []
        self.url = f"mqtt://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._run, args=(broker.port,), daemon=True).start()

    def cut(self):
        client, upstream = self.pairs[-1]
        client.shutdown(socket.SHUT_RDWR)
        return upstream

    def _run(self, port):
        for _ in range(2):
            pair = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port), timeout=15)
            self.pairs.append(pair)
            with suppress(OSError):
                while data := (ready := select.select(pair, [], [])[0][0]).recv(1 << 16):
                    pair[ready is pair[0]].sendall(data)
        self._listener.close()


def test_a_half_open_connection_leaves_the_device_online(home, broker, heard):
    relay, availability = Relay(broker), "edge-fsdil/gate/availability"
    with Staged(home, mqtt=relay.url, name="gate") as gate:
        gate.show("red")
        heard.wait_until(availability, b"online")
        start, abandoned = len(heard.messages), relay.cut()
        while abandoned.recv(1 << 16):  # the broker ends it as soon as the device is back, long before its keepalive
            pass
        gate.show("blue")
        heard.wait_until("edge-fsdil/gate/views/default/state", label="blue")
        assert (availability, b"offline") not in heard.messages[start:]

        heard.client.publish(availability, "offline", retain=True)  # as the last will of an earlier release would
        wait_for(lambda: (availability, b"offline") in heard.messages[start:])
        wait_for(lambda: heard.latest[availability] == b"online", 30)


def test_credentials_and_tls(home, spawn, camera, tmp_path, run, notices):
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
        wrong = url.replace("/@#", "x")
        with Staged(home, mqtt=url, name="untrusting"), Staged(home, mqtt=wrong, mqtt_ca=certificate, name="wrong"):
            wait_for(lambda: "certificate" in notices.text and "Not authorized" in notices.text)
        refused = run("publish", "--home", home, "--fleet", "f", "--mqtt", wrong, "--mqtt-ca", certificate, expect=1)
        assert "Not authorized" in refused.err

        served = Served(spawn, home, camera.url, "--mqtt", url, "--mqtt-ca", certificate, "--name", "gate")
        heard.wait_until("edge-fsdil/gate/views/default/state", label="red")
        served.process.send_signal(signal.SIGTERM)
        assert served.process.wait(20) == 0
        heard.wait_until("edge-fsdil/gate/availability", b"offline")
        assert not any("wrong" in topic or "untrusting" in topic for topic in heard.latest)
    assert "hunter2" not in "".join([notices.text, refused.err, *served.err.items])
