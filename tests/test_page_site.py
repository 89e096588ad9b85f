"""The page with Home Assistant, Frigate and a meter, and what it says of its own doubts."""

import csv

import pytest
import tomlkit
from playwright.sync_api import expect

from camera import MjpegCamera, self_signed, wait_for
from edge_fsdil import Classifier
from edge_fsdil.meters import meters
from edge_fsdil.pictures.crops import prepare
from edge_fsdil.teaching import starting
from edge_fsdil.teaching.held import HeldPicture
from edge_fsdil.teaching.starting import StartStatus
from hubs import Frigate, Supervisor
from pictures import picture, shots
from scenery import write_yard, yard
from services import Mosquitto
from sites import two_bays, write_site

pytest_plugins = ["browsing"]


def stored(site):
    return tomlkit.parse((site / "site.toml").read_text()).unwrap()


@pytest.fixture
def quick_start(monkeypatch, tiny_dino):
    """A classifier is started in this process, which spares a child's imports."""

    def start(starter, classifier, classes, *choices):
        Classifier.create(starter._table.site, classes, tiny_dino, classifier=classifier)
        return StartStatus(classifier, classes, "done")

    monkeypatch.setattr(starting.Starter, "start", start)


def test_normal_alone_on_a_camera_of_home_assistant_and_one_of_frigate(owner, start, tmp_path, quick_start):
    with Supervisor() as assistant, Frigate(("me", "s3cret")) as frigate:
        (site := tmp_path / "site").mkdir()
        (site / "site.toml").write_text(f'[home_assistant]\nurl="{assistant.url}/core"\ntoken="{assistant.TOKEN}"')
        served = start(site)
        owner.open(served)
        owner.sees("camera.porch (no picture)")
        owner.press("camera.yard")
        expect(owner.page.get_by_alt_text("The test picture")).to_be_visible()
        owner.look("assistant")
        owner.press("Add this camera")
        owner.press("Whole picture")
        owner.type("Name", "floor")
        owner.press("Save")
        owner.press("Normal alone")
        owner.look("normal")
        owner.press("Continue")
        owner.sees("while all is as it should be")
        served.http.patch("/api/cameras", json={"fps": 20})
        served.wait_for_frames()  # the edit opens the camera anew
        served.post("shots", label="normal", count=8)
        served.post("learn", domain="day", method="lda")
        owner.press("See it at work", "link")
        owner.sees("normal", "h1")

        assistant.cameras["camera.yard"] = "blue"
        owner.sees("Unlike anything taught.", "hgroup")
        owner.press("Why?")
        owner.sees("Red is unlike what it was taught", "dialog")
        owner.sees_no("Green spoke")
        tints = owner.page.locator("canvas").evaluate("one => [...one.getContext('2d').getImageData(0, 0, 1, 1).data]")
        assert tints[0] > 250 and tints[3] > 100
        owner.look("why")
        owner.press("Cancel")

        owner.visit("Set up")
        owner.press("Add a camera")
        owner.press("Pick from Frigate…")
        owner.type("Frigate's address", f"{frigate.url}/review")
        owner.press("List its cameras", within=(asking := owner.page.get_by_role("dialog").last))
        owner.sees("asks for a login")
        owner.type("User", "me")
        owner.type("Password", "s3cret")
        owner.press("List its cameras", within=asking)
        owner.look("frigate")
        owner.press("back-door", within=asking)
        owner.press("Add this camera")
        owner.sees("Mark what to watch")
        picked = {"source": f"{frigate.source}/back-door", "user": "me", "password": "s3cret"}
        assert stored(site)["cameras"]["back-door"].items() >= picked.items()

        served.post("views", camera="back-door", classifier="floor", views=[{"name": "step"}])
        owner.visit("Teach")
        owner.press("Tap views")
        owner.press("back-door")
        owner.type("Or from Frigate's recordings", "2024-05-06T07:08:09")
        owner.press("Fetch")
        owner.sees("has no recording")
        frigate.recordings[then := owner.page.evaluate("new Date('2024-05-06T07:08:09') / 1000")] = "red"
        owner.press("Fetch")
        expect(owner.page.locator("[aria-busy]")).to_have_count(0)
        owner.press("The rest are normal")
        owner.look("recordings")
        owner.press("Add 1 to the lesson")
        # The first lesson's shots may still wait, since it yields to all else.
        assert wait_for(lambda: [shot["time"] for shot in served.get("shots") if shot["view"] == "step"]) == [then]


def test_frigates_new_certificate_is_explained_and_accepted_in_one_tap(owner, start, tmp_path, quick_home):
    def frigate(name, port=None):
        (tmp_path / name).mkdir()
        return Frigate(("me", "s3cret"), port=port, certificate=self_signed(tmp_path / name))

    with frigate("old") as old:
        login = {"user": "me", "password": "s3cret"}
        served = start(write_site(tmp_path / "site", f"{old.source}/yard", quick_home, login))
        served.wait_until(available=True)
    owner.open(served)
    with frigate("new", old.port) as new:
        owner.sees("Frigate makes a new one with each update", "#banners")
        owner.look("certificate")
        assert served.http.put("/api/cameras/certificate", json={"fingerprint": "00:11"}).status_code == 400
        assert not new.requests
        owner.press("Accept it")
        wait_for(lambda: new.logins)
        served.wait_until(available=True)
        owner.sees_no("another certificate")


def test_suspects_the_report_options_and_totals(owner, start, tmp_path, quick_home):
    with MjpegCamera(two_bays, (("red", "green"), "day"), fps=5) as camera, Mosquitto(tmp_path) as broker:
        served = start(site := write_site(tmp_path / "site", camera.url, quick_home, mqtt=broker.url))
        served.wait_until(available=True)
        night = shots("night", 8)
        night["red"][2], night["blue"][2] = picture("green", "night", 77), picture("red", "night", 77)
        region = served.service.table.setup.views["left"].region
        served.service.held.add_shots(
            [HeldPicture("left", "bays", name, 0, region, prepare(one, 32)) for name in night for one in night[name]]
        )
        served.post("learn", domain="night", method="lda")
        owner.open(served, "#/teach")
        owner.sees("2 shots may have the wrong class")
        expect(owner.page.locator(".suspect img").first).to_have_js_property("naturalWidth", 32)
        owner.page.get_by_text("How good is it?").tap()
        owner.sees("22 of 24 right")
        matrix = owner.control("What each class was taken for", "group")
        expect(matrix.get_by_role("row").nth(1).locator("th, td")).to_have_text(["red", "7", "1", "0", "0"])
        safest = served.get("learn")["results"]["bays"]["report"]["thresholds"]["red"][-1]["least_confidence"]
        owner.press(f"Use {safest:.0%} for red")
        owner.sees(f"only when {safest:.0%} sure")
        assert [view["least_confidence"] for view in stored(site)["views"].values()] == [{"red": safest}] * 2
        owner.look("report")
        owner.press("Undo")
        wait_for(lambda: "least_confidence" not in str(stored(site)))
        owner.page.get_by_label("Named “red”, but looks “green”").select_option("It is “green”")
        owner.page.get_by_label("Named “blue”, but looks “red”").select_option("Drop it")
        owner.page.locator(".suspect").first.evaluate("one => one.parentNode.scrollIntoView()")
        owner.look("suspects")
        owner.press("Learn it again with these changes")
        owner.sees("23 of 23 right")
        assert served.get("history")[-1]["all_shots"] == 18 + 23

        served.post("classes", name="<b>x</b>")
        owner.visit("Watch")
        owner.sees("Never taught: “<b>x</b>”.", ".counts")
        owner.press("left: red")
        owner.sees("Never taught", "hgroup")
        owner.press("Why?")
        owner.sees("Green spoke for “red”.")
        owner.look("evidence")
        owner.press("Cancel")
        owner.press("Pause")
        owner.sees("paused", "h1")
        owner.look("paused")
        owner.press("Resume")
        owner.press("Options")
        owner.page.get_by_label("It looks").select_option("Only when asked")
        for summary in owner.page.locator("dialog summary").all():
            summary.tap()
        owner.type("red", "101")
        owner.page.get_by_label("Binary sensor").select_option("garage door")
        owner.page.get_by_label("It is on for").select_option("green")
        owner.page.get_by_label("Send a picture").tap()
        owner.press("Save")
        owner.sees("red: ", ".problem")
        owner.type("red", "100")
        owner.look("options")
        owner.press("Save")
        owner.sees("The options are changed")
        rules = {"look": "asked", "picture": True, "device_class": "garage_door", "on_class": "green"}
        assert stored(site)["views"]["left"].items() >= (rules | {"least_confidence": {"red": 1}}).items()
        owner.press("Look now")
        owner.sees("Below its least confidence. Nearest: red. Looked at")
        owner.look("unsure")

        owner.visit("History")
        owner.sees("below its least confidence")
        owner.press("By the hour")
        owner.sees("1×", "table")
        owner.look("totals")
        with owner.page.expect_download() as download:
            owner.press("Download these totals")
        rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
        assert ("right", "green") in [(row["view"], row["state"]) for row in rows] and ":00" in rows[0]["period"]

        owner.visit("Set up")
        owner.press("Allow it")
        owner.sees("they can correct")
        assert stored(site)["mqtt_teach"] is True


def test_a_refused_correction_and_a_camera_that_moves(owner, start, tmp_path, tiny_dino):
    with MjpegCamera(lambda name, x, seed: yard(name, x), ("green", 0), fps=5) as camera:
        site = write_yard(tmp_path / "site", camera.url)
        Classifier.create(site, ["red", "green"], tiny_dino)
        served = start(site)
        for name in ("red", "green"):
            served.wait_for_scene(camera, name, 0)
            served.post(f"frozen/{served.post('frozen')['id']}/shots", labels={"sign": name})
        served.post("learn", domain="day", method="lda")
        owner.open(served)
        owner.sees("green", "h1")
        for ending in ("Keep as it is", "Use it anyway"):
            owner.press("That's wrong")
            owner.press("red")
            owner.sees("cannot be told from what was taught as 'green'")
            assert served.get("status")["version"] == 1
            owner.look("refused-correction")
            owner.press(ending, within=owner.page.get_by_role("dialog").last)
        owner.sees("Corrected")
        forced = served.get("status")["version"]
        owner.visit("Set up")
        owner.press(f"Drop the correction of version {forced}")
        owner.sees("A correction dropped")
        owner.look("dropped")
        assert served.get("history")[-1].items() >= {"active": True, "all_corrections": 0}.items()

        camera.show("green", 5)
        owner.sees("moved by 5")
        camera.show("green", 30)
        owner.visit("Watch")
        owner.sees("The camera has moved.", "hgroup")
        owner.look("moved")
        owner.press("Accept the new position")
        owner.press("Accept it")
        owner.sees("green", "h1")
        assert stored(site)["views"]["sign"]["region"][0] == pytest.approx(0.75, abs=0.01)
        assert served.get("status")["stale_domains"] == [] and served.get("history")[-1]["all_shots"] == 2


def test_a_meter_from_its_digits_to_a_value_that_is_held_back(owner, start, tmp_path, quick_start, monkeypatch):
    monkeypatch.setattr(meters, "_GAP_SECONDS", 0.05)
    with MjpegCamera(lambda names, domain, seed: two_bays(names), (("red", "green"), "day"), fps=5) as camera:
        served = start(site := write_site(tmp_path / "site", camera.url))
        owner.open(served)
        owner.press("A meter")
        owner.press("Continue")
        owner.type("Name", "<i>gas</i>")
        owner.type("Decimals", "1")
        owner.look("reading")
        owner.press("Add this reading")
        owner.type("What does the meter show?", "123")
        assert stored(site)["readings"]["<i>gas</i>"].items() >= {"views": ["left", "right"], "decimals": 1}.items()
        owner.press("Teach these digits")
        owner.sees("Type its 2 digits")
        owner.type("What does the meter show?", "1,2")
        owner.look("number")
        owner.press("Teach these digits")
        owner.sees("Learned 2 digits. The value is 1.2 m³.")
        owner.press("See it at work", "link")
        owner.sees("1.2 m³", ".big")
        owner.sees("Never taught: “0”, “3”")

        owner.press("Type the number")
        owner.type("What does the meter show?", "0.2")
        owner.press("Teach these digits")
        owner.sees("That is lower than the last value")
        owner.look("number-refused")
        owner.type("What does the meter show?", "0.5")
        owner.press("Only set the value")
        owner.sees("If it is right, set it again.")
        owner.press("Only set the value")
        owner.sees("Held since ")
        owner.sees("0.5 m³", ".big")
        owner.look("held-back")
        owner.press("Undo")
        owner.sees("1.2 m³", ".big")

        owner.visit("Set up")
        owner.press("Change the reading <i>gas</i>")
        owner.type("Unit", "L")
        owner.page.get_by_text("More settings").tap()
        owner.page.get_by_label("Its value may fall").check()
        owner.press("Save")
        owner.sees("2 digits · L")
        assert stored(site)["readings"]["<i>gas</i>"]["may_fall"] is True
        owner.press("Remove the reading <i>gas</i>")
        owner.press("Remove it")
        wait_for(lambda: served.get("readings") == [])
