"""The page, used as an owner would use it."""

import csv
import io
import re
import time

import pytest
import tomlkit
from PIL import Image
from playwright.sync_api import expect

from camera import MjpegCamera, wait_for
from edge_fsdil.teaching import starting
from edge_fsdil.teaching.starting import Offer
from pictures import picture
from sites import two_bays, write_site

pytest_plugins = ["browsing"]


@pytest.fixture
def yard():
    with MjpegCamera(two_bays, (("red", "green"), "day"), fps=10) as camera:
        yield camera


@pytest.fixture
def site(tmp_path, yard, quick_home):
    return write_site(tmp_path / "site", yard.url, quick_home, {"password": "hunter2"})


def stored(site, part="views"):
    return tomlkit.parse((site / "site.toml").read_text()).unwrap().get(part, {})


def corners(site, view):
    return [part for corner in stored(site)[view]["region"] for part in corner]


def add_shots(served, **classes):
    """One for each view named. From a frozen picture, since a capture takes a second."""
    served.post(f"frozen/{served.post('frozen')['id']}/shots", labels=classes)


def labels(served):
    return sorted((shot["view"], shot["label"]) for shot in served.get("shots"))


def test_from_nothing_to_a_first_lesson_under_a_path_prefix(owner, start, yard, tmp_path, tiny_dino, monkeypatch):
    offers = Offer(str(tmp_path / "not-to-be-had"), "Standard", {32: ""}), Offer(tiny_dino, "Small", {32: ""})
    monkeypatch.setattr(starting, "OFFERS", offers)
    served = start(site := tmp_path / "site")
    owner.open(served, prefix="/behind/proxy")
    owner.type("Address", "/etc/hostname")
    owner.press("Show a test picture")
    owner.sees("is not a camera")
    for label, text in {"Address": yard.url, "User": "admin", "Password": "p#ss/word", "Name": "<b>yard</b>"}.items():
        owner.type(label, text)
    owner.press("Show a test picture")
    expect(owner.page.get_by_alt_text("The test picture")).to_have_js_property("naturalWidth", 128)
    owner.look("camera")
    owner.type("Address", f"{yard.url}-typo")
    expect(owner.page.get_by_alt_text("The test picture")).to_have_count(0)
    owner.press("Add this camera")
    owner.press("Change the camera")
    expect(owner.page.get_by_label("Address")).to_have_value(f"{yard.url}-typo")
    owner.type("Address", yard.url)
    owner.type("Password", "p#ss/word")
    owner.press("Save")

    owner.press("Row")
    owner.type("Name", "bay")
    owner.type("Views in the row", "0")
    owner.press("Save")
    owner.sees("Views in the row: ", ".problem")
    owner.type("Views in the row", "2")
    owner.move("top left corner", 0.65, 0)
    owner.press("Save")
    owner.sees("The corners cross")
    owner.move("top left corner", -0.9, -0.3)
    owner.move("top right corner", 0.25, -0.3)
    owner.move("bottom right corner", 0.25, 0.3)
    owner.move("bottom left corner", -0.25, 0.3)
    owner.look("row")
    owner.press("Save")

    owner.type("Class 1", "free")
    owner.type("Class 2", "Unknown")
    owner.press("Continue")
    owner.sees("'Unknown' is what a view says when it cannot tell. Give the class another name")
    owner.type("Class 2", "taken")
    owner.press("Change the region", "link")
    owner.page.reload()
    owner.sees("Region", "[aria-current=step]")
    owner.press("Change bay-01")
    owner.press("Cancel")
    owner.press("Continue")
    owner.sees("does not exist")
    owner.look("no-backbone")
    owner.press("Use the small backbone")
    assert corners(site, "bay-02") == pytest.approx([0.5, 0, 1, 0, 1, 1, 0.5, 1], abs=0.02)
    assert stored(site, "cameras")["<b>yard</b>"].items() >= {"source": yard.url, "password": "p#ss/word"}.items()

    owner.sees("The picture is frozen")
    for scene, free in ((("red", "green"), "bay-02"), (("green", "red"), "bay-01")):
        served.wait_for_scene(yard, scene)
        owner.press("New picture")
        expect(owner.page.locator("[aria-busy]")).to_have_count(0)
        owner.press("free")
        expect(owner.control("The rest are free")).to_be_enabled()
        owner.press(free)
        owner.press("Show it")
        owner.press("Tap views")  # the marks have stayed
        owner.press("Add 1 to the lesson")
        owner.sees("Tap Learn")
        owner.press("Dismiss")
        owner.press("taken")
        owner.press("The rest are taken")
        owner.look("tapping")
        owner.press("Add 1 to the lesson")
        expect(owner.control("Add to the lesson")).to_be_visible()
    owner.sees("First lesson", "[aria-current=step]")
    assert labels(served) == [(bay, label) for bay in ("bay-01", "bay-02") for label in ("free", "taken")]
    owner.press("Learn")
    owner.sees("It is being refined")
    owner.press("Skip the refining")
    owner.press("See it at work", "link")
    owner.sees("1 of 2 free")
    expect(owner.control("bay-01: free")).to_be_visible()
    assert "p#ss" not in owner.page.content() + served.http.get("/api/site").text


def test_tokens_a_lost_camera_and_restarts(owner, start, site, yard):
    yard.stop()
    served = start(site, token="se+same", drift_after=0.2)
    owner.open(served, "#token=sesäme")
    owner.sees("That is not this device's token.")
    owner.type("This device's token", "se+same")
    owner.press("Open")
    owner.sees("No picture from the camera")
    expect(owner.page.locator(".big")).to_have_text("2 unavailable")
    owner.look("camera-off")
    owner.visit("Teach")
    owner.press("New picture")
    expect(owner.page.locator(".toast.problem")).to_be_visible()
    expect(owner.control("The rest are red")).to_be_disabled()
    yard.start()
    expect(owner.page.locator(".toast.problem")).to_have_count(0)
    owner.press("The rest are red")
    owner.press("Add 2 to the lesson")
    owner.sees("Added 2 shots")

    owner.open(served, "#token=outdated")
    yard.draw = lambda *scene: 0 * two_bays(*scene)
    owner.sees("has looked unfamiliar")
    expect(owner.page.locator(".big")).to_have_text("2 unknown")
    yard.draw = two_bays
    owner.sees("1 of 2 red")
    assert "token" not in owner.page.url and owner.page.evaluate("localStorage.token") == "se+same"

    served.close()
    owner.open(served, "#token=se%2Bsame")
    owner.visit("History")
    owner.sees("No connection", ".old #link")
    owner.sees("The device does not answer", "main")
    owner.sees_no("Loading")
    owner.look("away")
    other = start(site, token="another", port=served.port)
    owner.sees("That is not this device's token.")
    other.close()
    served = start(site, token="se+same", port=served.port)
    owner.sees("The 2 waiting shots went")

    served.wait_until(available=True)
    for _ in range(3):  # prompts need shots to hold out
        served.wait_for_frames()
        add_shots(served, left="red", right="green")
    served.post("learn", domain="<i>night</i>", method="pgo-lda", epochs=10_000, force=True)
    owner.visit("Teach")
    owner.sees("It is being refined")
    first = served.get("status")["version"]
    owner.press("A shot of red")
    owner.press("Drop this shot")
    wait_for(lambda: served.get("history")[-1].items() >= {"version": first + 1, "all_shots": 18 + 5}.items())
    owner.sees("It is being refined")
    served.close()
    start(site, token="se+same", port=served.port)
    owner.sees("during the lesson '<i>night</i>'", "#banners")


def test_changing_regions(owner, start, site):
    served = start(site)
    served.wait_until(available=True)
    served.post("views", classifier="bays", views=[{"name": "all"}, {"name": "tiny", "region": [0.2, 0.6, 0.01, 0.02]}])
    owner.open(served, "#/view?view=all")
    owner.press("Move or rename", "link")
    owner.type("Name", "a/b <i>1</i>")
    owner.press("Save")
    owner.sees("What “yard” watches")
    assert "region" not in stored(site)["a/b <i>1</i>"]
    owner.press("Back", "link")
    owner.sees("a/b <i>1</i>", "hgroup")
    owner.press("Move or rename", "link")
    served.http.delete("/api/views", params={"view": "a/b <i>1</i>"})
    owner.sees("This view was removed")
    owner.press("Cancel")

    owner.press("Change left")
    owner.page.set_viewport_size({"width": 360, "height": 500})
    box = owner.picture_box()
    owner.swipe(box["x"] + 0.9 * box["width"], box["y"] + 0.8 * box["height"], -40, -100)
    assert owner.page.evaluate("scrollY") > 0
    owner.page.set_viewport_size({"width": 360, "height": 740})
    served.http.patch("/api/views?view=left", json={"region": [0, 0, 0.4, 1]})  # by somebody else
    owner.type("Name", "gate")
    owner.press("Save")
    owner.press("Change gate")
    assert stored(site)["gate"]["region"] == [0, 0, 0.4, 1]
    add_shots(served, gate="red")
    owner.page.wait_for_function("() => JSON.parse(sessionStorage['waiting shots']).shots")
    owner.press("Whole picture")
    owner.sees("It watches all")
    owner.press("Save")
    owner.sees("The 1 shot waiting for a lesson will be dropped.")
    owner.look("region")
    owner.press("Change it")
    owner.sees("1 shot was dropped")
    assert "region" not in stored(site)["gate"]
    owner.press("Undo")
    wait_for(lambda: stored(site)["gate"].get("region") == [0, 0, 0.4, 1])
    owner.press("Dismiss")

    owner.press("Change tiny")
    owner.look("tiny")
    owner.move("region", 0.02, -0.04)
    owner.press("Save")
    owner.press("Change it")
    owner.press("Add views")
    assert stored(site)["tiny"]["region"] == pytest.approx([0.22, 0.56, 0.01, 0.02], abs=0.002)
    expect(owner.page.get_by_label("Its classes")).to_have_value("")
    owner.press("Cancel")

    bays = [[[x, 0.1], [x + 0.3, 0.1], [x + 0.3, 0.5], [x, 0.5]] for x in (0.1, 0.4)]
    served.post("views", classifier="bays", views=[{"name": f"bay-0{n}", "region": bays[n - 1]} for n in (1, 2)])
    owner.press("Change bay-02")
    owner.press("Change the whole row of 2")
    owner.type("Views in the row", "3")
    owner.move("region", 0.1, 0)
    owner.look("whole-row")
    owner.press("Save")
    owner.press("Change it")
    owner.press("Change bay-03")
    assert corners(site, "bay-01") == pytest.approx([0.2, 0.1, 0.4, 0.1, 0.4, 0.5, 0.2, 0.5], abs=0.01)
    assert corners(site, "bay-03") == pytest.approx([0.6, 0.1, 0.8, 0.1, 0.8, 0.5, 0.6, 0.5], abs=0.01)
    owner.press("Change the whole row of 3")
    owner.press("Remove")
    owner.press("Remove it")
    owner.sees("What “yard” watches")
    assert set(stored(site)) == {"gate", "right", "tiny"}


def test_a_home_alone_changes_its_region(owner, start, quick_home, camera):
    served = start(quick_home, camera.url)
    owner.open(served, "#/watch")
    owner.press("Move or rename", "link")
    owner.press("Box")
    owner.move("top left corner", -0.15, -0.2)
    owner.press("Save")
    owner.press("Change it")
    owner.sees("The region is changed")
    owner.press("Back", "link")
    owner.sees("teach “day” again")
    assert served.get("status")["roi"] == pytest.approx([0.1, 0.1, 0.65, 0.6], abs=0.015)
    owner.press("Undo")
    owner.sees_no("teach “day” again")


def test_shots_and_the_ways_out_of_a_refused_lesson(owner, start, site):
    served = start(site)
    served.wait_until(available=True)
    owner.open(served, "#/teach?view=left")
    owner.press("Capture green")
    expect(owner.page.get_by_role("progressbar", name="Taking shots")).to_be_visible()
    served.post("shots?view=right", label="red", count=4)
    owner.sees_no("Hold still")
    for ending in ("Undo", "Dismiss"):
        owner.press("A shot of green")
        owner.look("shot")
        owner.press("Drop this shot")
        owner.sees("3 shots")
        owner.press(ending)
    wait_for(lambda: len(served.get("shots")) == 7)
    expect(owner.page.get_by_label("Domain")).to_have_value("day")
    owner.type("Domain", "")
    owner.press("Learn")
    owner.sees("Name the domain")
    owner.type("Domain", "Day")
    owner.press("Learn")
    owner.sees("look swapped")
    owner.control("Drop all shots").scroll_into_view_if_needed()
    owner.look("refused")
    refused = served.finished_job()["results"]["bays"]["version"]

    owner.press("Change the shots of red")
    owner.press("Swap with “green”")
    owner.sees("The shots have changed")
    owner.sees_no("and learn")
    owner.press("Undo")
    owner.press("Swap “red” and “green”, and learn")
    owner.sees("Learned “day”, and it is in use.")
    served.http.delete("/api/learn")  # it skips the refining
    owner.sees_no("4 shots")
    owner.look("learned")

    owner.visit("Set up")
    owner.press(f"Use version {refused}")
    owner.sees("look swapped", "dialog")
    owner.press("Use it anyway")
    served.wait_until(version=refused)
    owner.sees(f"Version {refused} is in use")
    owner.look("versions")
    owner.visit("Teach")
    owner.sees("The lesson")
    expect(owner.page.locator(".outcome")).to_be_empty()
    owner.press("Undo")
    owner.sees("Learned “day”")

    add_shots(served, left="green", right="red")  # the owner has changed their mind
    owner.type("Domain", "day")
    owner.press("Learn")
    owner.press("These are right: replace the earlier lessons")
    owner.press("Replace them")
    owner.sees("Learned “day”")
    wait_for(lambda: served.get("state?view=left")["label"] == "green")


def test_correcting_and_naming_what_was_seen(owner, start, site, yard):
    served = start(site)
    owner.open(served)
    owner.sees("1 of 2 red")
    yard.draw = lambda *scene: two_bays(*scene[:2], 0)  # else the state flickers, and pushes the recent pictures out
    served.wait_for_scene(yard, ("yellow", "green"))
    owner.press(re.compile("^left: "))
    before, recent = served.get("state?view=left"), served.get("recent?view=left")
    owner.press(wrong := re.compile("That's wrong|Say what it is"))
    owner.press("Cancel")
    expect(owner.page.locator("[aria-busy]")).to_have_count(0)
    assert served.get("recent?view=left") == recent
    owner.press(wrong)
    expect(owner.page.locator("dialog img")).to_have_js_property("naturalWidth", 32)
    owner.look("correct")
    owner.press("A new class")
    owner.type("Name", "<b>x</b>")
    owner.press("Save")
    owner.sees("<b>x</b>", "h1")
    owner.sees("<b>x</b>corrected", ".strip")
    owner.look("corrected")
    owner.page.route("**/api/undo?*", lambda route: route.abort(), times=1)
    owner.press("Undo")
    owner.sees("The device does not answer")
    owner.press("Undo")
    owner.sees("The correction is undone")
    served.wait_until(version=before["version"])  # without the new class

    owner.press(re.compile("^Correct “red” at"))
    owner.press("red")
    owner.sees("Corrected: that is “red”")
    yard.draw = two_bays
    owner.press("Teach", "link", owner.page.get_by_role("main"))
    owner.press("Seen before")
    groups = owner.page.get_by_role("group", name=re.compile(r"Group \d"))
    expect(groups.nth(1)).to_be_visible()
    files = [{"name": "notes.png", "mimeType": "image/png", "buffer": b"no picture"}]
    for seed in range(3):
        Image.fromarray(two_bays(("blue", "red"), "night", seed)).save(file := io.BytesIO(), "PNG")
        files.append({"name": f"{seed}.png", "mimeType": "image/png", "buffer": file.getvalue()})
    with owner.page.expect_response(lambda answer: "/moments" in answer.url and answer.request.method == "GET") as seen:
        owner.page.locator("input[type=file]").set_input_files(files)
    owner.sees("1 picture could not be used. notes.png")
    expect(groups.locator(".thumb")).to_have_count(sum(map(len, seen.value.json())))
    owner.press(re.compile("^Picture from"), within=groups.last)
    owner.control("blue", within=groups.last).scroll_into_view_if_needed()
    owner.press("blue", within=groups.last)
    owner.sees("Added 1 shot to the lesson. Tap Learn")
    expect(groups.last.locator(".thumb span")).to_have_text(["blue"])
    expect(owner.control("blue", within=groups.last)).to_be_in_viewport()
    owner.look("seen")
    owner.press("red", within=groups.first)
    wait_for(lambda: len(labels(served)) == 1 + min(map(len, seen.value.json())))

    owner.page.evaluate("document.documentElement.style.fontSize = '200%'")
    for tab in ("Teach", "Watch", "History", "Set up"):
        owner.visit(tab)
        owner.sees(tab, "nav [aria-current]")
        owner.look(f"large-{tab}")


@pytest.mark.parametrize("owner", ["desk"], indirect=True)
def test_set_up_the_history_and_forty_views_by_keyboard(owner, start, camera, quick_home, tmp_path):
    served = start(site := write_site(tmp_path / "site", camera.url, quick_home, {"fps": 2, "password": "hunter2"}))
    owner.open(served)
    owner.sees("of 2 red")
    camera.draw = lambda name, domain, seed: picture("green", domain, seed)
    owner.sees("2 green")
    owner.visit("Set up")
    owner.press("Rename green")
    owner.type("Name", "=夜")
    owner.page.keyboard.press("Enter")
    owner.press("Remove blue")
    owner.press("Remove it")
    owner.sees_no("blue")
    owner.look("setup")
    wait_for(lambda: any(event["state"] == "=夜" for event in served.get("events")))
    owner.visit("History")
    owner.sees("=夜", ".history >> nth=0")
    owner.look("history")
    with owner.page.expect_download() as download:
        owner.press("Download for a spreadsheet")
    rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert {"red", "'=夜"} <= {row["state"] for row in rows}
    owner.page.locator(".spans").first.click()
    owner.sees(" to ", ".toast")
    owner.type("Up to", "2020-02-03")
    owner.sees("None in this period")
    owner.press("Later")
    owner.sees("Feb 4", ".axis")

    owner.visit("Set up")
    owner.press("Change the camera yard")
    owner.type("Name", "drive")
    owner.page.get_by_text("More settings").click()
    owner.type("Looks per second", "0")
    owner.press("Save")
    owner.sees("Looks per second: ", ".problem")
    owner.type("Looks per second", "2")
    owner.page.get_by_label("Turn the picture").select_option("Upside down")
    owner.press("Save")
    owner.press("Change it, and check the regions")
    owner.press("Change left")
    changed = {"source": camera.url, "fps": 2, "password": "hunter2", "rotation": 180}
    assert stored(site, "cameras") == {"drive": changed}
    box, mouse = owner.picture_box(), owner.page.mouse
    for share, act in ((0.2, mouse.down), (0.8, mouse.up)):
        mouse.move(box["x"] + share * box["width"], box["y"] + share * box["height"])
        act()
    owner.control("Move the region").press("Shift+ArrowRight")
    owner.look("editor")
    owner.press("Save")
    owner.press("Change it")
    owner.sees("The region is changed")
    assert stored(site)["left"]["region"] == pytest.approx([0.25, 0.2, 0.6, 0.6], abs=0.01)

    regions = [[index % 8 / 16, index // 8 / 10, 0.5, 0.5] for index in range(38)]
    served.post("views", classifier="bays", views=[{"name": str(n), "region": box} for n, box in enumerate(regions)])
    owner.visit("Watch")
    expect(owner.page.locator(".tile")).to_have_count(40)
    owner.requests.clear()
    started = time.monotonic()
    owner.sees(re.compile(r"[1-9]\d =夜"), ".legend")
    owner.page.wait_for_event("request")
    owner.look("forty")
    asked = [re.search(r"/api/(\w+)", url)[1] for url in owner.requests if "/api/" in url]
    assert set(asked) <= {"frame"} and len(asked) <= 1 + 3 * (time.monotonic() - started)

    owner.visit("Set up")
    owner.press("Remove the camera drive")
    owner.press("Remove it")
    owner.sees("Which camera should it watch?")
    assert stored(site) == {} and (site / "bays/active.json").exists()
    (site / "site.toml").write_text("[views")
    owner.sees("The last good settings stay in use")
