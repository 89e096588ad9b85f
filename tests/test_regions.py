"""A lesson puts its pictures in one place, and finds the part of them that tells the classes apart."""

import json
import shlex
import shutil

import numpy as np
import pytest

from edge_fsdil import Classifier
from edge_fsdil.cameras.landmarks import MIDDLE
from edge_fsdil.cameras.scene import Position, Scene, landmarks_file
from edge_fsdil.pictures.crops import prepare, to_pixels
from edge_fsdil.pictures.frame import Frame, Shift
from edge_fsdil.pictures.region import Quad, Region, within
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.teaching.commands import accept
from pictures import CLASSES, shots, write_folder
from scenery import SIGN, busy_yard, write_yard, yard


def yards(seeds):
    return {name: [busy_yard(name, seed) for seed in seeds] for name in CLASSES}


def holds_the_sign(part):
    x, y, width, height = part
    return x < 0.49 < x + width and y < 0.49 < y + height and width * height < 0.1


@pytest.fixture(scope="module")
def _found(tmp_path_factory, tiny_dino):
    classifier = Classifier.create(tmp_path_factory.mktemp("found") / "home", CLASSES, tiny_dino)
    classifier.site.set_setting("precision", "fp32")  # to this random tower, one picture is within 8 bits of a tie
    classifier = Classifier(classifier.home)
    assert holds_the_sign(classifier.learn("day", yards(range(4)), method="lda").found_region)
    return classifier.home


@pytest.fixture
def found(_found, tmp_path):
    return Classifier(shutil.copytree(_found, tmp_path / "home"))


def test_the_found_region_holds_for_files_exports_and_copies_and_goes_with_a_rollback(found, tmp_path, run):
    later, part = yards(range(20, 24)), found.status().found_region
    assert found.score(later).accuracy > 90
    lines = run("infer", write_folder(tmp_path / "later", later), "--home", found.home, "--json").lines
    assert [line["best"] for line in lines] == [name for name in sorted(CLASSES) for _ in range(4)]
    assert "which a lesson found" in run("status", "--home", found.home).out
    assert "following the camera" in found.export(tmp_path / "model").left_out
    assert json.loads((tmp_path / "model/model.json").read_text())["roi"] == part
    found.save(tmp_path / "saved")
    assert Classifier.load(tmp_path / "copy", tmp_path / "saved").status().found_region == part
    assert found.learn("dusk", yards(range(30, 32)), method="lda").found_region == Region(*part)
    assert found.rollback(0).found_region is None and found.status().roi is None


def test_a_lesson_through_a_new_region_looks_anew_and_drops_no_lesson(found):
    assert found.set_region(SIGN).stale_domains == ["day"]
    assert found.learn("day", yards(range(4, 8)), method="lda", force=True).found_region is None
    assert found.store.version().shots == 24 and found.status().stale_domains == []


@pytest.mark.parametrize("find_region", [True, False])
def test_a_nudged_region_and_another_domain_leave_what_is_read_alone(tmp_path, tiny_dino, find_region):
    classifier = Classifier.create(tmp_path, CLASSES, tiny_dino)
    part = classifier.learn("day", yards(range(4)), method="lda", force=True, find_region=find_region).found_region
    assert classifier.set_region("0,0,0.99,0.99").stale_domains == ["day"] and bool(part) == find_region
    assert classifier.learn("dusk", yards(range(4, 8)), method="lda", force=True).found_region == part


def test_a_later_lesson_advises_the_region_and_its_command_takes_it(tmp_path, tiny_dino, run):
    classifier = Classifier.create(tmp_path / "my home", CLASSES, tiny_dino)
    classifier.learn("day", yards(range(4)), method="lda", find_region=False, force=True)
    folder, check = (write_folder(tmp_path / str(first), yards(range(first, first + 4))) for first in (4, 20))
    learn = "learn", "--home", classifier.home, "--domain", "day", "--method", "lda", "--force", "--json"
    done = run(*learn, "--from", folder, "--check", check).json

    assert classifier.score(check).advice[0].kind == done["advice"][0]["kind"] == "region"
    taken = run(*shlex.split(done["advice"][0]["command"])[1:], "--method", "lda", "--check", check, "--json").json
    assert (taken["before"], taken["after"]) == (done["after"], pytest.approx(100, abs=10)) and done["after"] < 70


def test_unrelated_pictures_and_a_door_that_fills_the_picture_are_left_alone():
    labels = np.repeat([0, 1], 3)
    for pictures, is_learned in (
        ([yard(scene=scene) for scene in range(6)], False),
        ([yard(x=10 * label, seed=seed) for seed, label in enumerate(labels)], False),
        ([yard(x=x) for x in (0, 10, 4, 0, 10, 4)], True),
    ):
        (scene := Scene()).learn_from(lambda at, own=pictures: to_pixels(own[at]), labels)
        assert scene.is_known() == is_learned
    other, middle = Frame.of(yard(scene=1, x=8), 0, 0), Frame.of(yard(x=4), 0, 0)
    assert scene.steady(other) is other and scene.steady(middle) is middle


@pytest.mark.parametrize(
    ("x", "y", "zoom", "roll"), [(20, 0, 1, 0), (0, 0, 1.15, 0), (0, 0, 0.87, 0), (-12, 9, 1.1, 4)]
)
def test_a_shift_a_zoom_and_a_turn_are_undone(x, y, zoom, roll):
    (scene := Scene()).add(scene.sighting(to_pixels(yard()), Shift()).seen)
    moved = yard("red", x, y, roll, seed=1, zoom=zoom)
    frame, sign = scene.steady(Frame.of(moved, 0, 0)), Region(*SIGN)
    assert (
        frame.doubt is None
        and np.abs(frame.pixels.crop(sign, 8) - prepare(yard(seed=1), 8, sign).astype(int)).mean() < 12
    )


@pytest.mark.parametrize(
    "area", [None, Region(0.1, 0.2, 0.6, 0.5), Quad((0.2, 0.1), (0.8, 0.2), (0.9, 0.9), (0.1, 0.7))]
)
def test_a_part_of_a_region_is_that_part_of_its_picture(area):
    pixels, part = to_pixels(yard()), Region(0.25, 0.5, 0.5, 0.25)
    wanted = prepare(pixels.crop(area, 512), 16, part).astype(int)
    assert np.abs(pixels.crop(within(area, part), 16) - wanted).mean() < 5


def test_landmarks_of_release_0_3_keep_their_shift(tmp_path):
    site = SiteFolder(write_yard(tmp_path), {})
    Position(site.setup().scene("yard"), "yard").steady(Frame.of(yard(), 0, 0))
    file = landmarks_file(tmp_path, "yard")
    older = {"rotation": 0, "tied": [[[10, 20]] * 40], "assumed": [], "shift": [1, 0, 0.05, 0, 1, 0, 0, 0]}
    file.write_text(json.dumps(older | {"source": json.loads(file.read_text())["source"]}))
    position = Position(site.setup().scene("yard"), "yard")
    seen = [position.steady(Frame(to_pixels(yard(x=x)), 0, 0, at)).shift for at, x in enumerate((5, 9, 0))]
    assert [round(100 * each.moved(MIDDLE)[0] - 50) for each in seen] == [5, 9, 0]


def test_accepting_a_whole_picture_keeps_it_in_place(found):
    position, far = Position(found.site.setup().scene("default"), "default"), Frame.of(yard("blue", x=20), 0, 0)
    assert position.steady(far).shift.size > 0.15 and accept(position, found.site, "default", move_regions=True) == []
    frame = Position(found.site.setup().scene("default"), "default").steady(far)
    assert found.predict(found.require_view().crop(frame, found.store.version().cut)).label == "blue"


def test_frigates_crops_are_not_cut_again(tmp_path, tiny_dino):
    site = write_yard(tmp_path / "site")
    crops = {name: [prepare(yard(name, seed=seed), 48, Region(*SIGN)) for seed in range(4)] for name in CLASSES}
    write_folder(tmp_path / "model/dataset", crops)
    classifier = Classifier.create(site, CLASSES, tiny_dino)
    classifier.learn("day", tmp_path / "model", method="lda")
    assert [classifier.predict(yard(name, seed=9)).label for name in CLASSES] == CLASSES


def test_turning_a_whole_picture_asks_for_a_lesson(home):
    (classifier := Classifier(home)).site.set_setting("rotation", 180)
    assert classifier.status().stale_domains == ["day"]
    classifier.learn("day", shots("day", 2, first_seed=50), method="lda", force=True)
    assert classifier.status().stale_domains == []


def test_a_lessons_check_counts_a_picture_that_has_moved_too_far_as_score_does(tmp_path, tiny_dino):
    classifier = Classifier.create(write_yard(tmp_path), CLASSES, tiny_dino, unknown_threshold=1e9)
    check = {"red": [yard("red", seed=9), yard("red", x=30)]}
    result = classifier.learn(
        "day", {name: [yard(name, seed=seed) for seed in range(3)] for name in CLASSES}, check=check, method="lda"
    )
    assert result.after == classifier.score(check).accuracy == 50
