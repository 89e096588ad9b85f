"""The API of a site: naming views, what the page may and may not set, and the pictures that are held."""

import io
import json
import threading

import numpy as np
import pytest
from PIL import Image

from camera import MjpegCamera, wait_for
from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.outputs.history import Bounds
from edge_fsdil.pictures.crops import Crop
from edge_fsdil.pictures.frame import Frame
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.teaching import held
from edge_fsdil.teaching.held import DistinctPictures, HeldPicture, HeldPictures, group_alike
from edge_fsdil.watching.states import Reading, State, StateTable
from edge_fsdil.web.history import timelines
from pictures import picture
from recorded import history
from sites import editing, record, two_bays, write_site

pytest_plugins = ["browsing"]


@pytest.fixture
def yard():
    with MjpegCamera(two_bays, (("red", "green"), "day"), fps=10) as camera:
        yield camera


@pytest.fixture
def served(start, yard, quick_home, tmp_path):
    running = start(write_site(tmp_path / "site", yard.url, quick_home, {"password": "hunter2"}))
    running.wait_until(available=True)
    return running


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_routes_name_their_view_and_refuse_in_one_form(served):
    http = served.http
    assert [(state["view"], state["label"]) for state in served.get("states")] == [("left", "red"), ("right", "green")]
    assert served.get("reading?view=RIGHT").items() >= {"view": "right", "camera": "yard", "label": "green"}.items()
    assert served.get("status?view=left").items() >= {"roi": [0, 0, 0.5, 1], "classifier": "bays"}.items()
    assert {event["view"] for event in wait_for(lambda: served.get("events?view=left"))} == {"left"}
    assert http.post("/api/classify?view=right", content=png(two_bays(("red", "blue")))).json()["label"] == "blue"

    as_json = {"headers": {"content-type": "application/json"}}
    for status, cause, answer in [
        (400, "This site has 2 views", http.get("/api/state")),
        (404, "There is no view 'gate'", http.get("/api/state?view=gate")),
        (404, "There is no route", http.get("/api/nothing")),
        (404, "There is no route", http.get("/page/..%2Fserver.py")),
        (405, "does not take DELETE", http.delete("/api/state")),
        (400, "not JSON", http.post("/api/learn", content=b'{"domain": "\xff"}', **as_json)),
        (422, "not as expected", http.post("/api/learn", content=b"{", **as_json)),
        (400, "control character", http.post("/api/classes", content=rb'{"name": "\ud800"}', **as_json)),
        (400, "is not a time", http.get("/api/events?since=soon")),
        (413, "megapixels", http.post("/api/moments?view=left", content=png(np.zeros((4100, 4100), np.uint8)))),
    ]:
        assert (answer.status_code, set(answer.json())) == (status, {"error", "next_step"}), answer.text
        assert cause in answer.json()["error"]


def test_the_page_names_no_file_and_learns_no_password(served, yard, quick_home, tmp_path):
    http, file = served.http, tmp_path / "site/site.toml"
    before = file.read_text()
    for source in (str(file), f"file://{file}", "../clip.mp4", "concat:a|b", "/dev/v4l/../../etc/hostname", ""):
        assert http.post("/api/cameras", json={"name": "new", "source": source}).status_code == 400
        assert http.patch("/api/cameras", json={"source": source}).status_code == 400
        assert http.post("/api/cameras/test", json={"source": source}).status_code == 400
    (tmp_path / "site/link").symlink_to(quick_home)
    for folder in (str(quick_home), "../home", "~", "a/b", ".", "site.toml", "link", "versions", ""):
        assert http.post("/api/views", json={"classifier": folder, "views": [{"name": "x"}]}).status_code == 400
        assert http.patch("/api/views?view=left", json={"classifier": folder}).status_code == 400
    assert http.post("/api/views", json={"views": [{"name": "x"}, {"name": "LEFT"}]}).status_code == 400
    assert file.read_text() == before

    assert served.post("views", views=[{"name": "../site.toml"}])["classifier"] == "site-toml"
    body = {"classes": ["a", "b"], "backbone": str(tmp_path)}
    assert "not on offer" in http.post("/api/classifiers?classifier=site-toml", json=body).text
    assert "hunter2" not in http.get("/api/site").text
    http.patch("/api/cameras", json={"source": f"{yard.url}?elsewhere"}).raise_for_status()
    assert "hunter2" not in file.read_text(), "a stored password is never sent to a new address"


def test_shots_that_are_taken_while_the_region_changes_are_dropped(served):
    answers = []
    taking = threading.Thread(
        target=lambda: answers.append(served.http.post("/api/shots?view=left", json={"label": "red", "count": 16}))
    )
    served.post("shots?view=right", label="green", count=1)
    taking.start()
    wait_for(lambda: served.get("site")["work"]["capturing"])
    served.http.patch("/api/views?view=left", json={"region": [0, 0, 0.4, 1]}).raise_for_status()
    taking.join()
    assert answers[0].status_code == 409 and [shot["view"] for shot in served.get("shots")] == ["right"]
    assert "the region changed while" in served.get("site")["work"]["notices"][0]["text"]


def test_an_undo_takes_nothing_later_with_it(served):
    first = served.post("correct?view=left", label="red")
    second = served.post("correct?view=right", label="green")
    assert served.http.post("/api/undo", json={"version": first["version"]}).status_code == 409
    assert served.post("undo", version=second["version"])["version"] == first["version"]


def test_the_stream_gives_all_and_then_only_changes(served, yard):
    with served.http.stream("GET", "/api/changes") as stream:
        events = (json.loads(line.removeprefix("data:")) for line in stream.iter_lines() if line)
        assert set(next(events)["views"]) == {"left", "right"}
        served.http.delete("/api/views?view=right").raise_for_status()
        change = next(event for event in events if "removed" in event)
    assert change["removed"] == {"views": ["right"], "states": ["right"]} and "cameras" not in change


def test_a_recording_leaves_moments_to_name(start, quick_home, tmp_path):
    scenes = [("red", "red")] * 12 + [("blue", "red")] * 4 + [("red", "red")] * 4
    clip = record(tmp_path / "clip.mkv", [two_bays(scene, seed=seed) for seed, scene in enumerate(scenes)], fps=5)
    served = start(write_site(tmp_path / "site", clip, quick_home))
    wait_for(lambda: served.get("site")["cameras"]["yard"]["status"] == "ended")

    def strongest_channel(moment):
        return (
            np.asarray(Image.open(io.BytesIO(served.http.get(f"/api/shots/{moment['id']}").content)))
            .mean((0, 1))
            .argmax()
        )

    groups = [set(map(strongest_channel, group)) for group in served.get("moments?view=left")]
    assert {0} in groups and {2} in groups and all(len(group) == 1 for group in groups)


def test_a_rare_state_outlasts_any_number_of_common_ones():
    random, moments = np.random.default_rng(0), DistinctPictures(most=12, room=1 << 20)
    common, rare, other = np.eye(64)[:3]
    for index in range(2000):
        look = (rare if index == 50 else other if index % 400 == 0 else common) + random.normal(0, 0.02, 64)
        moments.consider(look / np.linalg.norm(look), lambda at=index: HeldPicture("gate", "gate", None, at, None, b""))
    groups = [[moments.kept[row].time for row in group] for group in group_alike(moments.signatures)]
    assert len(moments.kept) == 12 and len(groups) == 3 and [50] in groups


def test_all_that_is_held_stays_within_its_bound_at_400_views(quick_home, tmp_path, monkeypatch):
    """In less room, with pictures that JPEG cannot shrink."""
    monkeypatch.setattr(held, "ROOM", room := dict.fromkeys(held.ROOM, 2 << 20) | {"shots": 64 << 20})
    with editing(write_site(tmp_path / "site", 0, quick_home, unsure_frames=500)) as (_, views):
        views.update({str(number): {"camera": "yard", "classifier": "bays"} for number in range(400)})
    random, table = np.random.default_rng(0), StateTable(SiteFolder(tmp_path / "site", {}))
    pictures, prediction = HeldPictures(table), Classifier(quick_home).predict(0 * picture("red"))
    for index in range(800):
        crop, look = Crop(random.integers(0, 256, (32, 32, 3), np.uint8)), random.normal(size=32)
        view, look, state = table.setup.views[str(index % 400)], look / np.linalg.norm(look), State(str(index))
        table.record(
            Reading(view.name, "yard", "bays", "", index, 1, state, prediction=prediction, crop=crop, signature=look)
        )
        pictures.add_moment("uploaded", view, look, index, crop)
    for kind in ("recent", "unsure"):
        assert room[kind] / 2 < sum(one.nbytes for one in pictures.newest(kind, None)) <= room[kind]
    for kind, by_view in pictures._moments.items():
        assert room[kind] / 2 < sum(own.nbytes for own in by_view.values()) <= room[kind]
        assert all(own.kept for own in by_view.values())
    for side in (800, 800, 800, 2000):
        pictures.freeze("yard", Frame.of(np.zeros((side, side, 3), np.uint8), 0, 0))
        assert 0 < sum(3 * np.prod(frozen.frame.pixels.size) for frozen in pictures._frozen) <= room["frozen"]
    with pytest.raises(EdgeFsdilError, match="2,000 shots"):
        pictures.add_shots([HeldPicture("0", "bays", "red", 0, None, crop.pixels) for _ in range(2001)])
    assert pictures.shots == []


def test_a_timeline_is_bounded_and_its_totals_are_exact(tmp_path):
    flicker = [("gate", ("open", "shut")[second % 2], second, second + 1) for second in range(40_000)]
    late = [("gate", "open", 50_000, 55_000), ("gate", "shut", 55_000, 55_001), ("gate", "open", 55_001, 90_000)]
    (found,) = timelines(history(tmp_path, [*flicker, *late]).stretches(Bounds(0, 60_000)), ["gate"], gap=100)
    assert {total.state: total.seconds for total in found.totals} == {"open": 29_999, "shut": 20_001}
    drawn = [(span.state, span.time, span.until, span.times) for span in found.spans]
    assert drawn[2:] == [("open", 50_000, 60_000, 2), ("shut", 55_000, 55_001, 1)]
