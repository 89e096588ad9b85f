import json
from contextlib import closing

import pytest

import sites
from camera import wait_for
from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.answering import BELOW_LEAST, Demands
from edge_fsdil.outputs import mqtt
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.watching.states import Debouncer, State
from pictures import picture
from services import Mosquitto, Receiver, Running
from sites import write_site
from staged import Listener
from staged import write_site as write_staged_site


@pytest.fixture
def broker(tmp_path, monkeypatch):
    monkeypatch.setattr(mqtt, "_SETTLE_SECONDS", 0.1)
    with Mosquitto(tmp_path) as running:
        yield running


def test_a_least_confidence_is_for_its_class_unless_that_is_missing(tmp_path):
    site = SiteFolder(write_staged_site(tmp_path / "site", {"flap": "cats"}), {})
    for least, expected in (({"Clear": 0.9}, 0.9), ({"prey": 1}, 0), ({"claer": 1}, 1)):
        site.change_view("flap", None, {"least_confidence": least})
        demands = Demands(least_confidence=site.setup().view(None).least_confidence)
        assert demands.least_confidences(["clear", "prey"])["clear"] == expected
    for wrong in ({"least_confidence": {"prey": 90}}, {"device_class": "door"}, {"look": "never"}):
        with pytest.raises(EdgeFsdilError, match=next(iter(wrong))):
            site.change_view("flap", None, wrong)


def test_a_reason_that_flickers_is_held_as_a_state_is():
    debouncer = Debouncer()
    reasons = [debouncer.update(State(None, reason=reason), at, 2).reason for at, reason in enumerate("ababbbb")]
    assert "".join(reasons) == "aaaaabb"


def test_a_least_confidence_reaches_every_output_and_follows_its_class(home, camera, broker):
    with (
        Receiver() as receiver,
        Listener(broker) as heard,
        closing(Running(home, camera.url, mqtt=broker.url, name="flap", webhook=receiver.url)) as served,
    ):
        served.wait_until(label="red")
        state = "edge-fsdil/flap/views/default/state"
        assert served.http.patch("/api/views", json={"least_confidence": {"rde": 1}}).status_code == 400
        rules = {"least_confidence": {"RED": 1}, "device_class": "door", "on_class": "red"}
        served.http.patch("/api/views", json=rules).raise_for_status()
        heard.wait_until(state, state="unknown", reason=BELOW_LEAST)
        assert set(json.loads(heard.latest[state])["probabilities"]) == {
            "red",
            "green",
            "blue",
        }
        wait_for(lambda: BELOW_LEAST in [change["reason"] for change in receiver.taken])
        wait_for(lambda: BELOW_LEAST in [event["reason"] for event in served.get("events")])

        served.http.patch("/api/classes?label=red", json={"name": "prey"}).raise_for_status()
        served.wait_until(version=2, reason=BELOW_LEAST)
        wait_for(lambda: '{"prey": "ON", "green": "OFF"' in heard.entities()["default door"]["value_template"])
        assert not any(change["label"] == "prey" for change in receiver.taken)

    classifier = Classifier(home)
    assert classifier.require_view().least_confidence == {"prey": 1}
    classifier.rollback()
    assert (classifier.require_view().least_confidence, classifier.require_view().on_class) == ({"red": 1}, "red")
    classifier.remove_class("red")
    assert (classifier.require_view().least_confidence, classifier.require_view().device_class) == ({}, None)


def test_commands_over_mqtt(home, tmp_path, camera, broker):
    readings = {"gas": {"views": ["left", "right"], "unit": "m3", "decimals": 1}}
    site = SiteFolder(write_site(tmp_path / "site", camera.url, home, readings=readings), {})
    site.change_view("left", "left bay", {"look": "asked", "picture": True})
    with Listener(broker) as heard:

        def refusal(topic, payload, retain=False):
            heard.latest.pop("edge-fsdil/lot/error", None)
            heard.client.publish(topic, payload, retain=retain)
            heard.wait_until("edge-fsdil/lot/error", command=topic)
            return json.loads(heard.latest["edge-fsdil/lot/error"])["error"]

        heard.client.publish("edge-fsdil/lot/views/right/pause", "ON", qos=1, retain=True).wait_for_publish(10)
        with closing(Running(site.path, mqtt=broker.url, name="lot")) as served:
            heard.wait_until("edge-fsdil/lot/error", error="A retained command is never obeyed.")
            heard.wait_until("edge-fsdil/lot/views/right/state", label="red")
            entities = heard.entities()
            state, picture = entities["left bay"]["state_topic"], entities["left bay last change"]["image_topic"]
            assert not {"right last change", "right correct", "gas set"} & entities.keys()
            total = {"device_class": "gas", "state_class": "total_increasing", "unit_of_measurement": "m³"}
            assert entities["gas"].items() >= total.items()

            camera.show("blue")
            heard.wait_until("edge-fsdil/lot/views/right/state", label="blue")
            assert json.loads(heard.latest[state])["label"] != "blue"
            heard.client.publish(entities["left bay look now"]["command_topic"], "PRESS")
            heard.wait_until(state, label="blue")
            wait_for(lambda: heard.latest.get(picture, b"").startswith(b"\xff\xd8"))
            with Listener(broker) as late:
                late.wait_until(state, label="blue")
                assert picture not in late.latest

            pause, look = (entities[f"right {role}"]["command_topic"] for role in ("pause", "look now"))
            heard.client.publish(pause, "ON")
            heard.wait_until("edge-fsdil/lot/views/right/state", state="unavailable", reason="paused")
            assert site.setup().views["right"].paused and "is paused" in refusal(look, "PRESS")
            assert "neither ON nor OFF" in refusal(pause, b"\xff") and "400 bytes" in refusal(pause, "x" * 1_000)
            assert "no view 'gone'" in refusal("edge-fsdil/lot/views/gone/look", "PRESS")
            heard.client.publish(pause, "OFF")
            heard.wait_until("edge-fsdil/lot/views/right/state", label="blue")

            correct, put = "edge-fsdil/lot/views/right/correct", "edge-fsdil/lot/readings/gas/set"
            assert refusal(correct, "blue") == refusal(put, "1.2") == "Commands that teach are off."
            site.set_setting("mqtt_teach", True)
            wait_for(lambda: heard.entities().get("right correct", {}).get("command_topic") == correct)
            assert "Unknown class" in refusal(correct, "pink") and served.get("status")["version"] == 1
            heard.client.publish(correct, "blue")
            heard.client.publish(put, "1.2")
            heard.wait_until("edge-fsdil/lot/views/right/state", version=2)
            heard.wait_until(entities["gas"]["state_topic"], value=1.2)

            site.remove_reading("gas")
            wait_for(lambda: not any("gas" in topic for topic in heard.kept("") if not topic.endswith("/set")))


def test_of_views_with_one_region_only_the_thresholds_that_they_share_hold_when_none_is_named(home, tmp_path):
    site, red = sites.write_site(tmp_path / "site", 0, home), picture("red", seed=9)

    def labels(left, right):
        """For the left view, and for none."""
        with sites.editing(site) as (_, views):
            for name, own in (("left", left), ("right", right)):
                views[name] = {"camera": "yard", "classifier": "bays"} | own
        return [Classifier(site, view=view).predict(red).label for view in ("left", None)]

    strict, wary = {"unknown_threshold": 1e-6}, {"least_confidence": {"red": 1.0}}
    assert labels({}, {}) == ["red", "red"]
    for demand in (strict, wary):
        assert labels(demand, {}) == [None, "red"]
        assert labels({}, demand) == ["red", "red"]
        assert labels(demand, demand) == [None, None]
    assert labels(wary | strict, wary) == [None, None]
