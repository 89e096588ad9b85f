"""Cameras that come through Home Assistant or Frigate. tools/check_home_assistant.py has the real core."""

import time
from contextlib import closing

import pytest

from camera import Mock, color_of, open_camera, self_signed, trouble_of, wait_for
from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.cameras import camera as camera_module
from edge_fsdil.cameras import hubs as hubs_module
from edge_fsdil.cameras.address import CameraAddress, CameraSettings, HomeAssistant
from edge_fsdil.cameras.hubs import PastFrame
from hubs import Frigate, Supervisor, jpeg
from pictures import CLASSES
from services import Running

LOGIN = {"user": "viewer", "password": "s3cret @#/ä"}


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(camera_module, "_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(hubs_module, "_STATS_SECONDS", 0)


@pytest.fixture
def assistant():
    with Supervisor() as mock:
        mock.table = HomeAssistant(f"{mock.url}/core", mock.TOKEN)
        yield mock


@pytest.mark.parametrize(
    ("state", "words"),
    [("unavailable", "is unavailable"), ("off", "camera.turn_on"), ("broken", "no picture"), (None, "'camera.porch'")],
)
def test_an_entity_says_why_it_is_lost_and_comes_back(assistant, state, words):
    with open_camera("HomeAssistant://camera.yard", home_assistant=assistant.table, fps=20, timeout=0.3) as camera:
        assert color_of(wait_for(lambda: camera.latest)) == "red"
        assistant.cameras = {"camera.porch": "red"} | ({"camera.yard": state} if state else {})
        wait_for(lambda: words in str(camera.trouble))
        assistant.cameras["camera.yard"] = "blue"
        assert color_of(wait_for(lambda: camera.latest)) == "blue"


@pytest.mark.parametrize(
    ("token", "words"), [("s3cret", "refuses the token"), ("s3cret\nx", "Copy it again"), (None, "does not have")]
)
def test_a_wrong_token_gets_its_cure_and_is_never_shown(assistant, token, words):
    table = HomeAssistant(assistant.table.url, token)
    assert words in trouble_of("homeassistant://camera.yard", home_assistant=table)
    assert "s3cret" not in repr(CameraSettings(CameraAddress.parse(0), home_assistant=table))


def test_a_token_goes_only_to_its_own_address_and_no_answer_is_quoted(assistant, monkeypatch):
    class Other(Mock):
        def answer(self, request, path):
            if path.startswith("/echo"):
                return 200, f"You sent {request.headers['authorization']}".encode()
            return (
                (302, b"", {"Location": f"http://localhost:{self.port}/far"}) if path != "/far" else (200, jpeg("red"))
            )

    monkeypatch.setenv("EDGE_FSDIL_SUPERVISOR", assistant.url)
    monkeypatch.setenv("SUPERVISOR_TOKEN", assistant.TOKEN)
    with Other() as other:
        source = "homeassistant://camera.yard"
        assert "does not have" in trouble_of(source, home_assistant=HomeAssistant(other.url)) and not other.requests
        assert "no picture" in trouble_of(source, home_assistant=HomeAssistant(f"{other.url}/echo", "s3cret"))
        with open_camera(source, home_assistant=HomeAssistant(other.url, "s3cret")):
            assert {token for path, token in other.requests if path == "/far"} == {None}
    assert not assistant.requests


@pytest.mark.parametrize("lost", ["preview", "drawing"])
def test_frigates_stand_in_for_a_lost_camera_is_no_frame(lost):
    with Frigate() as frigate:
        frigate.cameras["yard"] = lost
        assert "gets no frames from 'yard'" in trouble_of(f"{frigate.source}/yard")
        assert "are 'yard', 'back-door'" in trouble_of(f"{frigate.source}/garden")


def test_a_camera_that_is_turned_off_in_frigate_is_lost_though_its_last_picture_stays():
    with Frigate() as frigate, open_camera(f"{frigate.source}/yard", fps=20, timeout=0.3) as camera:
        frigate.off["yard"] = jpeg("red")
        wait_for(lambda: "has 'yard' turned off" in str(camera.trouble))
        frigate.cameras["yard"], frigate.off = "blue", {}
        assert wait_for(lambda: (frame := camera.latest) and color_of(frame) == "blue")  # a red one may be under way


def test_frigates_login_is_kept_renewed_and_never_sent_in_the_clear_after_https(tmp_path):
    with Frigate(LOGIN.values(), certificate=self_signed(tmp_path)) as frigate:
        source = f"{frigate.source}/yard"
        with open_camera(source, **LOGIN, fps=20, timeout=0.3) as camera:
            frigate.cameras["yard"] = "drawing"
            wait_for(lambda: "no frames from" in str(camera.trouble))
            frigate.cameras["yard"] = "green"
            assert (color_of(wait_for(lambda: camera.latest)), frigate.logins) == ("green", 1)
            frigate.sessions.clear()
            wait_for(lambda: frigate.sessions and camera.latest)
        assert "asks for a login" in trouble_of(source)
        assert "refuses the user name or password" in trouble_of(source.replace("//", "//viewer:s3cret@"))
        frigate.hidden.add("yard")
        assert "the user's role" in trouble_of(source, **LOGIN)
    with Frigate(LOGIN.values(), port=frigate.port) as plain:
        assert "no longer speaks HTTPS" in trouble_of(source, **LOGIN) and not plain.requests


def test_the_page_lists_tests_and_adds_cameras_of_both_and_sees_no_secret(assistant, tmp_path):
    (tmp_path / "site.toml").write_text("# empty\n")
    with closing(Running(tmp_path)) as served, Frigate(LOGIN.values()) as frigate:
        assert served.http.post("/api/cameras/listed", json={"source": "homeassistant://"}).status_code == 404
        assert served.http.post("/api/cameras/listed", json={"source": frigate.url}).status_code == 400
        (tmp_path / "site.toml").write_text(f'[home_assistant]\nurl="{assistant.url}/core"\ntoken="{assistant.TOKEN}"')
        porch, yard = served.post("cameras/listed", source="homeassistant://")
        assert porch == {"name": "camera.porch", "source": "homeassistant://camera.porch", "available": False}
        door, _ = served.post("cameras/listed", source=frigate.source, **LOGIN)
        assert door == {"name": "back-door", "source": f"{frigate.source}/back-door", "available": True}
        for name, body in {"yard": {"source": yard["source"]}, "door": {"source": door["source"], **LOGIN}}.items():
            assert served.http.post("/api/cameras/test", json=body).content.startswith(b"\xff\xd8")
            served.post("cameras", name=name, **body)
        wait_for(lambda: [camera["status"] for camera in served.get("site")["cameras"].values()] == ["ok", "ok"])
        assert "s3cret" not in served.http.get("/api/site").text


def test_a_lesson_comes_from_the_recordings_and_stores_no_picture(run, tmp_path, tiny_dino):
    Classifier.create(tmp_path / "gate", CLASSES, tiny_dino)
    with Frigate(LOGIN.values()) as frigate:
        (tmp_path / "site.toml").write_text(
            f'[cameras.yard]\nsource="{frigate.source}/yard"\nuser="viewer"\npassword="{LOGIN["password"]}"\n'
            '[views.gate]\ncamera="yard"\nclassifier="gate"\n'
        )
        frigate.recordings = {1_772_000_000 + 60 * number: CLASSES[number % 3] for number in range(12)}
        forms = str, lambda when: time.strftime("%F %T", time.localtime(when))
        rows = [f"{forms[when // 60 % 2](when)},gate,{label}" for when, label in frigate.recordings.items()]
        learn = "learn", "--site", tmp_path, "--domain", "day", "--method", "lda", "--labels", tmp_path / "times.csv"
        for row, words in {"monday": "Line 2 of", "2026-01-01T10:00Z": "has no recording of 'yard' at 2026-01"}.items():
            learn[-1].write_text("\n".join(["frame,view,label", f"{row},gate,red", *rows]))
            assert words in run(*learn, expect=1).err
        learn[-1].write_text("\n".join(["frame,view,label", *rows]))
        assert run(*learn, "--json").json["images"] == 12 and frigate.logins == 1
        assert run("infer", "--site", tmp_path, "--frames", 1, "--json").json["label"] == "red"
    assert not any(b"JFIF" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    with pytest.raises(EdgeFsdilError, match="has no recordings"):
        PastFrame.parse(CameraSettings(CameraAddress.parse(0)), "1772000000")
