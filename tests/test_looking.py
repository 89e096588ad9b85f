"""Look now, the pause, views that wait to be asked, and the picture of a change."""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from camera import MjpegCamera, color_of, serving, wait_for
from edge_fsdil import Site
from edge_fsdil.pictures.frame import Frame
from edge_fsdil.site.folder import SiteFolder
from pictures import contents
from sites import editing, two_bays, write_site

pytest_plugins = ["browsing"]


class Snapshots(ThreadingHTTPServer):
    def __init__(self):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(handler):
                self.requests += 1
                Image.fromarray(two_bays(self.scene, seed=self.requests)).save(jpeg := io.BytesIO(), "JPEG")
                handler.send_response(self.status)
                handler.end_headers()
                handler.wfile.write(jpeg.getvalue())

            def log_message(*arguments):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.scene, self.status, self.requests = ("red", "green"), 200, 0
        self.url = f"http://127.0.0.1:{self.server_port}/"

    def is_left_alone(self):
        before = self.requests
        time.sleep(0.5)
        return self.requests == before


@pytest.fixture
def camera():
    with Snapshots() as camera, serving(camera):
        yield camera


def states(served):
    return [state["reason"] or state["state"] for state in served.get("states")]


def pause(served, view, paused=True):
    served.http.put(f"/api/pause?view={view}", json={"paused": paused}).raise_for_status()


def test_look_now_skips_the_pace_and_the_hold_and_reports_an_unchanged_state(start, camera, quick_home, tmp_path):
    served = start(write_site(tmp_path / "site", camera.url, quick_home, {"fps": 0.001}), hold=1000)
    wait_for(lambda: states(served) == ["red", "green"])
    rows = []
    served.service.table.on_row.append(rows.append)
    camera.scene = "blue", "red"
    assert served.post("look?view=LEFT")["state"] == "blue" and states(served) == ["blue", "green"]
    with ThreadPoolExecutor(6) as pool:
        assert {state["state"] for state in pool.map(served.post, ["look?view=left"] * 6)} == {"blue"}
    with served.service.table.lock:
        news = [row.state.name for row in rows if row.is_news and row.reading.view == "left"]
    assert news[:2] == ["blue", "blue"] and len(news) <= 7
    assert served.http.post("/api/look?view=gate").status_code == 404


def test_a_view_that_waits_to_be_asked_leaves_its_camera_alone(start, camera, quick_home, tmp_path):
    site = write_site(tmp_path / "site", camera.url, quick_home, {"timeout": 3})
    with editing(site) as (_, views):
        views["left"]["look"], views["right"]["paused"] = "asked", True
    served = start(site)
    wait_for(lambda: states(served) == ["not asked yet", "paused"])
    assert camera.is_left_alone() and served.http.get("/health").status_code == 200
    assert served.post("look?view=left")["state"] == "red"
    camera.scene, looked = ("blue", "blue"), served.get("site")["states"]["left"]["looked"]
    wait_for(camera.is_left_alone)

    version = served.service.commands.correct("left", "red").version
    wait_for(lambda: served.get("state?view=left")["version"] == version)
    assert states(served) == ["red", "paused"] and served.get("site")["states"]["left"]["looked"] == looked

    camera.status = 500
    refused = served.http.post("/api/look?view=left")
    assert refused.status_code == 503 and "an error of its own" in refused.json()["error"]
    wait_for(lambda: states(served) == ["unavailable", "paused"])
    camera.status = 200
    wait_for(lambda: states(served) == ["not asked yet", "paused"])
    wait_for(camera.is_left_alone)
    assert served.post("look?view=left")["state"] == "blue"
    assert {each.view: each.reason or each.state for each in Site(site).readings(1)} == {
        "left": "blue",
        "right": "paused",
    }


def test_a_pause_shows_at_once_and_outlasts_a_restart(start, camera, quick_home, tmp_path):
    site = write_site(tmp_path / "site", camera.url, quick_home, {"fps": 0.001})
    served = start(site)
    wait_for(lambda: states(served) == ["red", "green"])
    pause(served, "left")
    assert served.get("state?view=left").items() >= {"reason": "paused", "label": None, "confidence": None}.items()
    assert served.http.post("/api/look?view=left").status_code == 409
    assert served.http.post("/api/correct?view=left", json={"label": "red"}).is_error
    served.close()

    camera.scene, served = ("blue", "green"), start(site)
    wait_for(lambda: states(served) == ["paused", "green"])
    pause(served, "left", False)
    wait_for(lambda: states(served) == ["blue", "green"])
    with served.service.table.lock:  # the frame loop never sees this pause
        for paused in (True, False):
            served.service.commands.set_paused("left", paused)
    wait_for(lambda: states(served) == ["blue", "green"])
    assert "paused" not in (site / "site.toml").read_text()


def test_a_flat_file_stays_flat_and_a_stream_answers_when_asked(start, quick_home):
    with MjpegCamera() as stream:
        served = start(quick_home, stream.url)
        served.wait_until(state="red")
        pause(served, "default")
        assert (setup := SiteFolder(quick_home, {}).setup()).is_flat and setup.view(None).paused
        served.http.patch("/api/views", json={"look": "asked", "paused": False}).raise_for_status()
        served.wait_until(reason="not asked yet")
        stream.show("blue")
        wait_for(lambda: served.post("look")["state"] == "blue")


def test_the_picture_of_a_change_is_kept_in_memory_for_those_who_ask(start, camera, quick_home, tmp_path):
    site = write_site(tmp_path / "site", camera.url, quick_home, {"fps": 5})
    with editing(site) as (_, views):
        views["left"]["picture"] = True
    served = start(site)
    for name in ("red", "blue"):
        camera.scene = name, "green"
        wait_for(lambda: states(served) == list(camera.scene))
        picture = Frame.of(served.http.get("/api/picture?view=left").content, 0, 0)
        assert (color_of(picture), picture.pixels.size) == (name, (64, 48))
    assert "picture = true" in served.http.get("/api/picture?view=right").json()["next_step"]
    assert not any(b"JFIF" in content for content in contents(site).values())
    served.http.patch("/api/views?view=left", json={"name": "gate"})
    assert served.http.get("/api/picture?view=gate").status_code == 200
    served.http.patch("/api/views?view=gate", json={"picture": False})
    assert served.http.get("/api/picture?view=gate").status_code == 404
