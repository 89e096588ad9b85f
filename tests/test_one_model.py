"""Everything is a site: each command works on whatever the page made, and every way in sees the same picture."""

import io
import json
import random
import runpy
import shutil
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from camera import MjpegCamera, wait_for
from edge_fsdil import Classifier, EdgeFsdilError, Reading, Site
from edge_fsdil.classifier.classifier import ConflictError
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.versions.store import Home
from edge_fsdil.watching.states import State, StateTable
from pictures import CLASSES, contents, picture, shots, write_folder
from services import Running
from sites import editing, two_bays, write_site

FIXTURES = Path(__file__).parent / "fixtures"
# As release 0.2 left the default home after `serve --phone` and the page's first steps.
MADE_BY_THE_PAGE = """\
token = "sesame"

[cameras.yard]
source = "http://127.0.0.1:9/stream"
fps = 2

[views.gate]
camera = "yard"
classifier = "gate"
region = [0, 0, 1, 0.9]
"""


def page_site(folder, home):
    shutil.copytree(home, folder / "gate")
    (folder / "gate/config.toml").unlink(missing_ok=True)
    (folder / "site.toml").write_text(MADE_BY_THE_PAGE)
    return folder


def one_view(folder, home, region, source=0, **camera):
    with editing(write_site(folder, source, home, camera)) as (_, views):
        del views["right"]
        views["left"]["region"] = region
    return folder


def test_every_command_works_on_what_the_page_made(tmp_path, home, folders, run, monkeypatch):
    monkeypatch.setenv("EDGE_FSDIL_HOME", str(site := page_site(tmp_path / "default", home)))
    file, red = tmp_path / "gate.fsdil", folders / "day/test/red/0.png"
    assert run("correct", "red", red).out.endswith("`edge-fsdil rollback` undoes it.\n")
    assert run("rollback", "--json").json["version"] == run("history", "--json").json["version"] == 1
    run("save", file)
    assert run("load", file, "--json").json["home"] == str(site / "gate") and not Home(site).exists()
    assert run("classes", "rename", "red", "open", "--json").json["classes"][0] == "open"
    run("classes", "rename", "open", "red")
    assert run("score", "--from", folders / "day/test", "--json").json["images"] == 18
    assert run("roi", "set", "0,0,1,0.8", "--json").json == run("roi", "show", "--json").json
    assert run("status", "--json").json["views"]["gate"]["region"] == [0, 0, 1, 0.8]
    assert "already holds" in run("init", "--classes", "a,b", expect=1).err

    with editing(site) as (_, views):
        views["bin"] = {"camera": "yard", "classifier": "bin"}
    for command in (["rollback"], ["history"], ["save", file], ["load", file], ["export", "--out", tmp_path / "model"]):
        assert "(--classifier): one of 'gate', 'bin'" in run(*command, expect=1).err
    run("load", file, "--classifier", "BIN")
    assert run("status", "--classifier", "bin", "--json").json["version"] == 1
    assert "rollback --classifier bin`" in run("correct", "red", red, "--classifier", "bin").out


@pytest.mark.parametrize("format", [1, 2])
def test_a_stored_home_that_serve_had_made_a_site_opens_whole(tmp_path, run, format):
    """With the classifier that a `load` then put beside site.toml, which hid the site."""
    fixture = FIXTURES / f"format-{format}"
    site, actions = page_site(tmp_path, fixture), [info.action for info in Classifier(fixture).history()]
    before = contents(site)
    assert [row["action"] for row in run("history", "--home", site, "--json").json["versions"]] == actions
    assert Classifier(site).status().roi == [0, 0, 1, 0.9]
    shutil.copytree(fixture, site, dirs_exist_ok=True)
    found = Site(site).status()
    assert list(found.views) == ["gate"] and {name: own.status.domains for name, own in found.classifiers.items()} == {
        "gate": ["day", "night"],
        "default": ["day", "night"],
    }
    assert before.items() <= contents(site).items()
    (site / "site.toml").write_text('token = "sesame"\n')  # the page was left before its first view
    assert run("status", "--home", site, "--json").json["roi"] == [0, 0, 1, 0.9]


def test_a_lone_home_takes_a_second_view_and_keeps_its_settings(home):
    (home / "config.toml").write_text('# mine\ncamera = 2\ncamera_user = "me"\nroi = "0,0,0.5,1"\nhold = 7\n')
    site = SiteFolder(home, {})
    before = site.setup()
    site.add_views("default", "default", [("right", [0.5, 0, 0.5, 1])])
    after = site.setup()
    assert (before.is_flat, after.is_flat, (home / "config.toml").exists()) == (True, False, False)
    assert (after.cameras, after.views["default"], after.homes) == (
        before.cameras,
        before.views["default"],
        before.homes,
    )
    assert "# mine" in (home / "site.toml").read_text() and Classifier(home).status().version == 1


def test_a_flat_file_takes_any_region_and_its_flags_go_on_working(home):
    corners = [[0.5, 0], [1, 0.02], [0.98, 1], [0.5, 1]]
    SiteFolder(home, {}).change_view("default", None, {"region": corners, "paused": True})
    view = SiteFolder(home, {}).setup().view(None)
    assert np.array(view.region).tolist() == corners and view.paused and not (home / "site.toml").exists()
    flagged = SiteFolder(home, {"camera": "3", "roi": "0,0,1,0.5"}).setup()
    assert (flagged.cameras["default"].address.target, flagged.view(None).region) == ("3", (0, 0, 1, 0.5))
    assert flagged.config.skip_unchanged == 30


@pytest.mark.parametrize("is_flat", [True, False])
def test_a_lesson_after_any_change_of_region_keeps_the_earlier_ones(tmp_path, home, is_flat):
    classifier = Classifier(home if is_flat else one_view(tmp_path / "site", home, [0, 0, 1, 0.9]))
    for region, count, total, is_new in (("0,0,0.99,1", 2, 8, 1), ("0,0,0.99,1", 3, 11, 0), ("0,0,0.991,1", 1, 12, 1)):
        assert classifier.set_region(region).stale_domains == ["day"] * is_new
        assert classifier.learn("day", shots("day", count, first_seed=10 * count), method="lda").activated
        assert classifier.store.version().shots == 3 * total
        assert classifier.status().stale_domains == []


def test_a_sites_settings_reach_its_classifiers(tmp_path, home):
    site, red = one_view(tmp_path / "site", home, [0, 0, 1, 1]), picture("red", seed=9)
    assert Classifier(site).predict(red).label == "red"
    (site / "site.toml").write_text("unknown_threshold = 1e-9\n" + (site / "site.toml").read_text())
    classifiers = Site(site).classifier(), Classifier(site), Classifier(site / "bays")
    for classifier in classifiers:
        assert classifier.predict(red).label is None and classifier.correct(red, "red").was is None
        classifier.rollback()


@pytest.mark.parametrize("region", [[0.5, 0, 0.5, 1], [[0.5, 0], [1, 0.02], [0.98, 1], [0.5, 1]], None])
def test_every_way_in_turns_and_cuts_a_picture_alike(tmp_path, home, run, region):
    """None is a lone home. Without the turn or without the cut, the picture would be red and blue."""
    lying = np.rot90(two_bays(("red", "blue"))).copy()
    file = write_folder(tmp_path / "frames", {"blue": [lying]}) / "blue/0.png"
    with MjpegCamera(lambda *_: lying) as camera:
        if region is None:
            (home / "config.toml").write_text(f'camera = "{camera.url}"\nrotation = 90\nroi = "0.5,0,0.5,1"')
        folder = home if region is None else one_view(tmp_path / "site", home, region, camera.url, rotation=90)
        with closing(Running(folder)) as served:
            served.wait_until(label="blue")
            posted = served.http.post("/api/classify", content=file.read_bytes()).json()
            served.http.post("/api/moments", content=file.read_bytes()).raise_for_status()
            moment = served.http.get(f"/api/shots/{served.get('moments')[0][0]['id']}").content
    (played,) = Site(folder).play(file)
    own_home = folder if region is None else folder / "bays"
    assert played.label == "blue" and posted["novelty"] == played.prediction.novelty
    assert Classifier(own_home).predict(file) == played.prediction
    assert np.abs(np.asarray(Image.open(io.BytesIO(moment)), int) - played.crop.pixels).mean() < 8
    assert run("score", "--from", tmp_path / "frames", "--home", own_home, "--json").json["accuracy"] == 100
    run("export", "--out", tmp_path / "model", "--home", own_home)
    exported = runpy.run_path(tmp_path / "model/classify.py")["Model"](tmp_path / "model")
    assert np.abs(exported.pixels(Image.open(file))[0].astype(int) - played.crop.pixels).mean() < 3
    assert exported.classify(Image.open(file))["label"] == "blue"


def test_an_export_for_several_views_names_one_or_says_that_it_cuts_nothing(tmp_path, home, run):
    flags = ("export", "--out", tmp_path / "model", "--site", write_site(tmp_path / "site", 0, home))
    assert "must be cut out already" in run(*flags).err
    run(*flags, "--view", "left")
    assert json.loads((tmp_path / "model/model.json").read_text())["roi"] == [0, 0, 0.5, 1]


def test_health_fails_while_a_classifier_cannot_run(tmp_path, home, camera):
    with closing(Running(site := one_view(tmp_path / "site", home, [0, 0, 1, 1], camera.url))) as served:
        wait_for(lambda: served.http.get("/health").status_code == 200)
        for file in (shutil.copytree(home, site / "broken") / "versions").iterdir():
            file.write_bytes(b"damaged")
        served.post("views", classifier="broken", views=[{"name": "bin"}])
        served.wait_until(available=True)
        assert "damaged" in served.get("site")["classifiers"]["broken"]["trouble"]
        assert served.http.get("/health").status_code == 503


def test_an_undo_is_checked_once_no_one_else_can_write(home, monkeypatch):
    classifier, activate = Classifier(home), Home.activate

    def overtaken(self, choose):
        Classifier(home).rename_class("red", "open")
        return activate(self, choose)

    monkeypatch.setattr(Home, "activate", overtaken)
    with pytest.raises(ConflictError):
        classifier.store.rollback(only_from=1)
    assert classifier.status().version == 2


def test_no_reader_or_edit_undoes_a_state_in_the_table(tmp_path, home):
    """Requests follow edits in their own threads, while the loop records."""
    site, order, heard = SiteFolder(write_site(tmp_path / "site", 0, home), {}), random.Random(0), []
    (table := StateTable(site)).on_row.append(heard.append)

    def edit():
        for number in range(20):
            site.change_view("right", None, {"hold": number})
            table.follow()

    (editor := threading.Thread(target=edit)).start()
    while editor.is_alive() or len(heard) < 100:
        state = order.choice([*map(State, CLASSES), State(None, available=False)])
        table.record(Reading("left", "yard", "bays", "", len(heard), 1, state))
        assert table.rows["left"].state.name == state.name
    assert [row.previous for row in heard[1:]] == [row.state for row in heard[:-1]]


def test_a_site_that_is_not_there_is_not_made_by_accident(tmp_path, run, folders):
    flags = ("--domain", "day", "--from", folders / "day/train", "--site", tmp_path / "typo")
    assert "no site.toml" in run("learn", *flags, expect=1).err and not (tmp_path / "typo").exists()
    with pytest.raises(EdgeFsdilError, match="no classifier"):
        Site(tmp_path)


def test_a_flat_file_takes_four_corners_and_stays_flat(home):
    corners = [[0.1, 0.1], [0.9, 0.2], [0.8, 0.9], [0.1, 0.8]]
    assert list(map(list, Classifier(home).set_region(corners).roi)) == corners
    assert SiteFolder(home, {}).setup().is_flat and not (home / "site.toml").exists()
