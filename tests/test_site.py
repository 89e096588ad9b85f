"""Sites at work: through the commands, and through `Site`."""

import itertools
import re
import shutil
import time
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from camera import MjpegCamera, free_port
from edge_fsdil import Classifier, Site
from edge_fsdil.answering import answers
from edge_fsdil.cli import guided
from edge_fsdil.versions.store import Home
from pictures import CLASSES, picture, shots, write_folder
from sites import editing, record, two_bays, write_site


@pytest.fixture
def yard():
    with MjpegCamera(lambda names, domain, seed: two_bays(names, domain), (("red", "blue"), "day")) as camera:
        yield camera


def until(readings, **expected):
    """The first reading like that, of a few hundred."""
    return next(
        reading
        for reading in itertools.islice(readings, 2000)
        if all(getattr(reading, key) == value for key, value in expected.items())
    )


def test_each_view_gets_a_line_for_each_frame_and_a_dead_camera_delays_none(tmp_path, home, yard, run):
    site = write_site(tmp_path / "site", yard.url, home)
    lines = run("infer", "--site", site, "--frames", 3, "--json").lines
    assert sorted((line["view"], line["camera"], line["label"], line["reused"]) for line in lines) == [
        (view, "yard", label, reused)
        for view, label in (("left", "red"), ("right", "blue"))
        for reused in (False, True, True)
    ]
    with editing(site) as (cameras, views):
        cameras["shed"] = {"source": f"http://127.0.0.1:{free_port()}/stream"}
        views["door"] = {"camera": "shed", "classifier": "bays"}
    told = run("infer", "--site", site, "--frames", 3, "--json", expect=1)
    assert sorted(line["state"] for line in told.lines) == ["blue"] * 3 + ["red"] * 3 + ["unavailable"]
    assert "too few frames from 'shed'" in told.err
    assert len(run("infer", "--site", site, "--camera", "yard", "--frames", 1, "--json").lines) == 2


def test_a_running_site_follows_edits_lessons_and_a_lost_camera(tmp_path, home, yard):
    folder = write_site(tmp_path / "site", yard.url, home, camera={"timeout": 2}, hold=0.2)
    with Site(folder) as site, closing(site.readings()) as readings:
        until(readings, view="right", state="blue", reused=True)
        yard.show(("green", "blue"))
        assert not until(readings, view="left", label="green").reused
        until(readings, view="left", state="green")
        assert until(readings, view="right").reused

        with editing(folder) as (_, views):
            views["gate"] = {"camera": "yard", "classifier": "gate", "region": [0.5, 0, 0.5, 1]}
            del views["left"]
        assert until(readings, view="gate", available=True).prediction is None
        shutil.copytree(home, tmp_path / "gate").rename(folder / "gate")
        until(readings, view="gate", state="blue")
        stores = [site.classifier(name).store for name in ("gate", "bays")]
        assert len({store.encoder(store.version()) for store in stores}) == 1 == yard.connections

        Classifier(folder / "bays").rename_class("blue", "taken")
        assert until(readings, view="right", version=2).state == "taken", "a new version is not held back"
        yard.stop()
        assert {until(readings, state="unavailable").view for _ in range(2)} == {"right", "gate"}
        yard.start()
        assert until(readings, view="right").state == "taken"


def test_cameras_take_turns_when_the_engine_cannot_keep_up(tmp_path, home, yard, camera, monkeypatch):
    monkeypatch.setattr("edge_fsdil.watching.frame_loop.answers", lambda *given: time.sleep(0.01) or answers(*given))
    folder = write_site(tmp_path / "site", yard.url, home, skip_unchanged=0)
    with editing(folder) as (cameras, views):
        cameras["porch"] = {"source": camera.url}
        views["door"] = {"camera": "porch", "classifier": "bays"}
        for number in range(400):
            views[f"bay {number}"] = {"camera": "yard", "classifier": "bays"}
    with closing(Site(folder).readings()) as readings:
        until(readings, view="door")
        until(readings, view="bay 399")
        seen = [reading.view for reading in itertools.takewhile(lambda reading: reading.view != "bay 399", readings)]
    assert len([view for view in seen if view != "door"]) == len(set(seen) - {"door"}) == 401
    assert "door" in seen[seen.index("bay 0") :]


def test_a_recording_is_held_and_capped_by_its_own_time(tmp_path, home, run):
    left = ["red"] * 20 + ["green"] * 3 + ["red"] * 17 + ["blue"] * 20
    film = record(tmp_path / "film.mkv", [two_bays((name, "green")) for name in left])
    site = write_site(tmp_path / "site", 0, home, hold=1)
    lines = run("infer", "--site", site, film, "--changes", "--json").lines
    assert [(line["view"], line["state"], line["offset"]) for line in lines] == [
        ("left", "red", 0),
        ("right", "green", 0),
        ("left", "blue", pytest.approx(5, abs=0.11)),
    ]
    offsets = [reading.offset for reading in Site(site, fps=2).play(film) if reading.view == "left"]
    assert offsets == pytest.approx(np.arange(12) / 2, abs=0.11)
    alone = run("infer", "--home", home, record(tmp_path / "red.mkv", [picture("red")] * 3), "--json").lines
    assert [line["offset"] for line in alone] == pytest.approx([0, 0.1, 0.2])


def test_skipping_misses_no_step_of_a_slow_fade_and_is_bounded_in_time(tmp_path, home):
    red, blue = two_bays(("red", "green")), two_bays(("blue", "green"))
    film = record(tmp_path / "fade.mkv", [np.uint8(red + (1.0 * blue - red) * n / 299) for n in range(300)])
    site = write_site(tmp_path / "site", 0, home)
    gated, every = (list(Site(site, skip_unchanged=seconds).play(film)) for seconds in (10, 0))

    def turning_point(readings):
        return until((each for each in readings if each.prediction.best == "blue"), view="left").frame

    assert 0 <= turning_point(gated) - turning_point(every) <= 10
    still = [reading.offset for reading in gated if reading.view == "right" and not reading.reused]
    assert 3 <= len(still) <= 7 and np.diff(still).max() <= 10.1
    assert sum(not reading.reused for reading in gated) < len(gated) / 5


@pytest.fixture
def labelled(tmp_path):
    """Frames, and the rows of their table."""
    (tmp_path / "frames").mkdir()
    rows = []
    for seed, names in enumerate(itertools.permutations(CLASSES, 2)):
        Image.fromarray(two_bays(names, seed=seed)).save(tmp_path / f"frames/{seed:02}.png")
        rows += [f"{seed:02}.png,{view},{name}" for view, name in zip(("left", "right"), names, strict=True)]
    return rows


def test_a_table_of_labels_starts_and_teaches_each_classifier(tmp_path, labelled, tiny_dino, run):
    site = write_site(tmp_path / "site", 0)
    with editing(site) as (_, views):
        views["07"] = {"camera": "yard", "classifier": "other", "region": [0, 0, 0.4, 0.9]}
    resaved = [f"C:\\frames\\{row.upper()}".replace(",LEFT,", ",7,") for row in labelled if "left" in row]
    (tmp_path / "labels.csv").write_text("\n".join(["frame,view,label", *labelled, labelled[0], *resaved]))
    flags = ("--labels", tmp_path / "labels.csv", "--from", tmp_path / "frames", "--domain", "day", "--json")
    told = run("learn", "--site", site, *flags, "--backbone", tiny_dino, "--epochs", 1)
    assert [(line["classifier"], line["images"], line["activated"]) for line in told.lines] == [
        ("bays", 12, True),
        ("other", 6, True),
    ]
    assert "Found 3 classes: 'blue', 'green', 'red'" in told.err
    Image.fromarray(two_bays(("green", "red"), seed=50)).save(tmp_path / "new.png")
    lines = run("infer", "--site", site, tmp_path / "new.png", "--json").lines
    assert [(line["view"], line["best"]) for line in lines] == [("left", "green"), ("right", "red"), ("07", "green")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("00.png,middle,red", "Line 14.*'middle'"),
        ("99.png,left,red", "Line 14.*'99.png'"),
        ("00.png,left,blue", "Line 14.*line 2"),
    ],
)
def test_a_wrong_row_is_named_and_nothing_is_learned(tmp_path, home, labelled, run, row, cause):
    site = write_site(tmp_path / "site", 0, home)
    (tmp_path / "labels.csv").write_text("\n".join(["frame,view,label", *labelled, row]))
    flags = ("--labels", tmp_path / "labels.csv", "--from", tmp_path / "frames", "--domain", "day")
    assert re.search(cause, run("learn", "--site", site, *flags, expect=1).err)
    assert Home(site / "bays").numbers() == [0, 1]


def test_views_of_one_classifier_pool_what_they_learn(tmp_path, tiny_dino, run):
    site = write_site(tmp_path / "site", 0)
    for view, order in (("left", 1), ("right", -1)):
        frames = {
            name: [two_bays((name, "yellow")[::order], seed=3 + order * seed) for seed in (1, 2, 3)] for name in CLASSES
        }
        flags = ("--from", write_folder(tmp_path / view, frames), "--backbone", tiny_dino, "--method", "lda")
        run("learn", "--site", site, "--view", view, "--domain", "day", *flags)
    assert Home(site / "bays").active().shots == 18
    assert Site(site).classifier("bays").score(shots("day", 3, first_seed=50)).accuracy == 100


def test_shots_from_before_a_change_of_region_are_taken_again(tmp_path, home, run, monkeypatch):
    asked = []

    def pose(name, countdown):
        asked.append(name)
        if len(asked) == 2:
            with editing(site) as (_, views):
                views["left"]["region"] = [0, 0, 0.45, 1]
        camera.show((name, "yellow"), "night")
        time.sleep(0.5)
        return True

    monkeypatch.setattr(guided, "_is_ready", pose)
    with MjpegCamera(two_bays, (("red", "yellow"), "night")) as camera:
        site = write_site(tmp_path / "site", camera.url, home)
        flags = ("--view", "left", "--only", "red,blue", "--shots", 2, "--method", "lda", "--force", "--json")
        told = run("learn", "--site", site, "--domain", "night", *flags)
    assert asked == ["red", "blue", "red"] and "shots of 'red' are dropped" in told.err and told.json["images"] == 4
