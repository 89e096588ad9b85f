"""Teaching on the page before a camera that stands still, of which only the sensor's noise changes."""

import re
from contextlib import closing

import numpy as np
import pytest
from playwright.sync_api import expect

from browsing import Owner
from camera import MjpegCamera, wait_for
from edge_fsdil import Classifier
from edge_fsdil.teaching import held
from edge_fsdil.workbench import shots as lesson_shots
from pictures import odd_picture, picture
from scenery import busy_yard, write_yard, yard
from sites import two_bays, write_site
from test_page import stored

pytest_plugins = ["browsing"]


def noisy(pixels, seed):
    return (pixels + np.random.default_rng(seed).normal(0, 12, pixels.shape)).clip(0, 255).astype(np.uint8)


@pytest.fixture(autouse=True)
def short_moments(monkeypatch):
    monkeypatch.setattr(lesson_shots, "_MOMENT_SECONDS", 0.8)
    monkeypatch.setattr(
        "edge_fsdil.learning.next_version._SUSPECT_ODDS", 1.5
    )  # the random tower is less sure than CLIP


def capture(owner, served, camera, label, *scene):
    served.wait_for_scene(camera, *scene)
    before = len(served.get("shots"))
    owner.press(f"Capture {label}")
    wait_for(lambda: len(served.get("shots")) > before)


def test_a_wrong_tap_is_named_until_it_is_put_right_and_the_report_outlasts_a_restart(owner, start, quick_home):
    with MjpegCamera(lambda name, pose, seed: noisy(picture(name, "night", pose), seed), ("red", 0), fps=10) as camera:
        served = start(quick_home, camera.url)
        owner.open(served, "#/teach")
        for pose, name in enumerate(["red", "blue"] * 3):
            capture(owner, served, camera, name, name, pose)
        capture(owner, served, camera, "red", "blue", 1)
        owner.type("Domain", "night")
        owner.press("Learn")
        owner.sees("Learned “night”")
        served.http.delete("/api/learn")
        result = served.finished_job()["result"]
        assert (result["report"]["right"], result["report"]["images"], result["after"]) == (6, 7, None)
        assert {(shot["label"], shot["answer"]) for shot in result["suspects"]} == {("red", "blue")}
        owner.sees_no("It gets")

        Classifier(quick_home).correct(odd_picture(0), "green")
        wait_for(lambda: served.get("status")["version"] > result["version"])
        owner.page.reload()
        expect(owner.page.locator(".suspect")).to_have_count(1)
        owner.sees("Teach more of 'red'")
        owner.look("advice")
        owner.press("It shows “red” now")
        owner.sees("Took 4 shots")
        owner.page.wait_for_function("() => JSON.parse(sessionStorage['waiting shots']).shots")

        served.close()
        start(quick_home, camera.url, port=served.port)
        owner.sees("They went with the restart")
        owner.sees("The 4 waiting shots went")
        owner.page.get_by_text("How good is it?").tap()
        owner.sees("6 of 7 right")


def test_shots_wait_across_a_correction_a_second_phone_and_a_move(owner, browser, start, tmp_path, tiny_dino):
    with (
        MjpegCamera(lambda name, x, seed: noisy(yard(name, x), seed), ("red", 0), fps=10) as camera,
        closing((other := Owner(browser, "phone")).page),
    ):
        Classifier.create(site := write_yard(tmp_path / "site", camera.url), ["red", "green"], tiny_dino)
        served = start(site)
        for phone in (owner, other):
            phone.open(served, "#/teach")
        capture(owner, served, camera, "red", "red", 0)
        assert served.post("correct", label="red")["fixed"]
        other.press("A shot of red")
        other.press("Drop this shot")
        owner.sees("3 shots")

        camera.show("green", 30)
        served.wait_until(reason="the camera has moved")
        frozen = served.http.post(
            f"/api/frozen/{served.post('frozen')['id']}/shots", json={"labels": {"sign": "green"}}
        )
        assert "the camera has moved" in frozen.json()["error"]
        other.visit("Watch")
        other.press("Accept the new position")
        other.press("Accept it")
        other.sees("Accepted")
        assert stored(site)["sign"]["region"][0] == pytest.approx(0.75, abs=0.01)
        capture(owner, served, camera, "green", "green", 30)
        owner.press("Learn")
        owner.sees("Learned “day”")
        assert served.finished_job()["result"]["images"] == 7 and served.get("status")["stale_domains"] == []
        owner.sees("Show each again at another moment")
        for name in ("red", "green"):
            camera.show(name, 30)
            served.wait_until(label=name)


def test_a_first_lesson_finds_the_region_and_later_it_asks(owner, start, tmp_path, tiny_dino, monkeypatch):
    monkeypatch.setattr(held, "_UNSURE_GAP_SECONDS", 0.2)
    with MjpegCamera(lambda name, pose, seed: noisy(busy_yard(name, pose, 0), seed), ("red", 0), fps=10) as camera:
        served = start(Classifier.create(tmp_path / "home", ["red", "blue"], tiny_dino).home, camera.url)
        served.wait_until(available=True)
        monkeypatch.setattr(lesson_shots, "_MOMENT_SECONDS", 0.1)
        for pose in range(8):
            served.wait_for_scene(camera, name := ("red", "blue")[pose % 2], pose)
            served.post(f"frozen/{served.post('frozen')['id']}/shots", labels={"default": name})
        served.post("learn", domain="day", method="lda")
        owner.open(served, "#/teach")
        owner.sees("It reads only the dashed part")
        expect(owner.page.get_by_label("The part that default reads")).to_be_attached()
        owner.look("found-region")
        served.wait_for_scene(camera, "red", 20)
        served.wait_until(label="red")

        camera.draw = lambda name, pose, seed: np.kron(odd_picture(seed), np.ones((6, 6, 1), np.uint8))
        owner.visit("Watch")
        owner.press("Name them", "link")
        wait_for(lambda: len(served.get("unsure")) >= 4)
        camera.draw = lambda *_: busy_yard("red", 20, 0)
        served.wait_until(label="red")
        asked = len(served.get("unsure"))
        owner.sees(f"{asked} questions left")
        owner.look("questions")
        owner.press("It is blue")
        owner.sees("1 shot")
        owner.press("Skip it")
        wait_for(lambda: len(served.get("unsure")) == asked - 2)


def test_a_rollback_ends_the_refining_and_a_view_gets_its_classes_back(owner, start, tmp_path, quick_home):
    with MjpegCamera(two_bays, (("red", "green"), "night"), fps=10) as camera:
        served = start(site := write_site(tmp_path / "site", camera.url, quick_home))
        for _ in range(3):
            served.wait_for_frames()
            served.post(f"frozen/{served.post('frozen')['id']}/shots", labels={"left": "red", "right": "green"})
        served.post("learn", domain="night", epochs=10_000, force=True)
        owner.open(served, "#/teach")
        owner.sees("It is being refined")
        served.post("rollback")
        owner.sees_no("refined")
        assert served.finished_job()["status"] == "done" and served.get("status")["version"] == 1

        owner.open(served, "#/regions?camera=yard&view=left")
        owner.page.get_by_label("Its classes").select_option("New ones, named next")
        owner.press("Save")
        owner.press("Change it")
        owner.press("Undo")
        wait_for(lambda: stored(site)["left"]["classifier"] == "bays")

        served.http.delete("/api/views?view=left"), served.http.delete("/api/views?view=right")
        owner.open(served, "#/start")
        owner.type("Name", "Bays")
        expect(owner.page.get_by_label("Its classes").locator("option")).to_have_text(
            [re.compile("New"), re.compile("before")]
        )
        owner.press("Save")
        wait_for(lambda: stored(site).get("Bays", {}).get("classifier") == "bays")
