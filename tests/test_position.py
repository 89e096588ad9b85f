"""A camera that moves is followed, and nothing else is taken for that."""

import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from camera import MjpegCamera, wait_for
from edge_fsdil import Classifier, EdgeFsdilError, Site
from edge_fsdil.cameras.lending import BorrowedCamera
from edge_fsdil.cameras.scene import Position, landmarks_file
from edge_fsdil.pictures.crops import Cut
from edge_fsdil.pictures.frame import MOVED, OUT_OF_PICTURE, TORN, Frame, mapped
from edge_fsdil.pictures.pixels import opencv
from edge_fsdil.pictures.region import Region
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.site.labelled import crop_views, labelled_views
from pictures import shots
from scenery import HEIGHT, SIGN, WIDTH, clutter, write_yard, yard
from sites import record

pytest_plugins = ["browsing"]


class Watcher:
    def __init__(self, folder, camera="yard"):
        self.site, self.clock = SiteFolder(folder, {}), 0
        self.position = Position(self.site.setup().scene(camera), camera)

    def sees(self, pixels, after=3):
        """How far it takes the middle of the picture to have moved, in percent."""
        self.clock += after
        frame = Frame.of(pixels, 0, 0, self.position.scene.rotation)
        self.frame = self.position.steady(replace(frame, offset=self.clock))
        return tuple(np.round(100 * self.frame.shift.moved(np.array([0.5, 0.5])) - 50).tolist())


@pytest.fixture
def watcher(tmp_path):
    watcher = Watcher(write_yard(tmp_path / "site"))
    assert watcher.sees(yard()) == (0, 0)
    return watcher


def covered(pixels, left, top, right, bottom, slid=0):
    """By something with corners of its own, which has slid to the left."""
    pixels = pixels.copy()
    pixels[top:bottom, left:right] = np.asarray(clutter(7))[top:bottom, left + slid : right + slid]
    return pixels


@pytest.mark.parametrize("x, y, roll", [(2, 0, 0), (-5, 4, 0), (0, -10, 0), (3, 0, 3), (20, -20, 0), (-20, 5, 6)])
def test_a_nudged_camera_gives_the_same_crops_and_then_comes_back(watcher, x, y, roll):
    assert watcher.sees(yard(x=x, y=y, roll=roll)) == (x, y) and watcher.frame.doubt is None
    for region in (Region(*SIGN), Region(0.3, 0.3, 0.2, 0.2)):
        wanted = Frame.of(yard(), 0, 0).pixels.crop(region, 32).astype(int)
        assert np.abs(watcher.frame.pixels.crop(region, 32) - wanted).mean() < (8 if roll else 3)
    assert watcher.sees(pixels := yard(seed=1)) == (0, 0) and (watcher.frame.pixels.array() == pixels).all()


def test_a_wide_lens_that_is_turned_is_followed_to_its_edges(watcher):
    cv2, lens = opencv(), np.array([[240, 0, WIDTH / 2], [0, 240, HEIGHT / 2], [0, 0, 1]])  # 80 degrees
    turn = lens @ cv2.Rodrigues(np.array([0.02, 0.09, 0]))[0] @ np.linalg.inv(lens)
    watcher.sees(cv2.warpPerspective(yard(), turn, (WIDTH, HEIGHT)))
    edges = np.array([(0.05, 0.1), (0.85, 0.9)])
    wanted = mapped(turn, edges * (WIDTH, HEIGHT)) / (WIDTH, HEIGHT)
    assert np.abs(watcher.frame.shift.moved(edges) - wanted).max() < 0.006


def test_slow_drift_adds_up_and_ends_in_unknown(watcher):
    for x in np.arange(0.25, 27.5, 0.5):
        assert abs(watcher.sees(yard(x=x), after=700)[0] - x) <= 1 and (x > 24 or watcher.frame.doubt is None)
    assert watcher.frame.doubt == MOVED
    assert watcher.sees(yard(x=8)) == (8, 0) and watcher.frame.doubt is None
    assert watcher.frame.doubt_about(Region(0.9, 0.5, 0.1, 0.1)) == OUT_OF_PICTURE


@pytest.mark.parametrize("box", [(30, 0, 370, 300), (0, 80, 400, 300)])
def test_a_gate_that_fills_most_of_the_picture_moves_no_region(tmp_path, box):
    watcher = Watcher(write_yard(tmp_path))
    for slid in (0, 1, 2, 3, 4, 5, 6, 8, 20, 60, 0):
        assert watcher.sees(covered(yard(), *box, slid), after=700) == (0, 0) and watcher.frame.doubt is None


def test_a_fence_that_slides_along_bricks_is_neither_a_shift_nor_a_tear(tmp_path):
    watcher, wall = Watcher(write_yard(tmp_path)), np.full((360, 640), 150, np.uint8)
    for row, y in enumerate(range(0, 360, 18)):
        wall[y : y + 2] = wall[y : y + 18, row % 2 * 20 :: 40] = wall[y : y + 18, row % 2 * 20 + 1 :: 40] = 220
    for slid in range(0, 60, 4):
        pixels = wall + np.random.default_rng(slid).normal(0, 3, wall.shape)
        for x in range(24 - slid % 24, 640 - 5 * slid, 24):
            pixels[60:330, x : x + 5] = 30
        assert watcher.sees(pixels.astype(np.uint8)) == (0, 0) and watcher.frame.doubt is None


def test_a_lorry_a_cover_and_a_caption_change_nothing(watcher):
    def captioned(pixels):
        return covered(pixels, 0, 0, WIDTH, 20)

    assert watcher.sees(captioned(yard(x=4))) == (4, 0)
    for slid in range(0, 40, 8):
        assert watcher.sees(covered(yard(x=4), 0, 40, WIDTH, HEIGHT, slid)) == (4, 0)
    for level in (0, 0, 255):
        assert watcher.sees(np.full((HEIGHT, WIDTH, 3), level, np.uint8), after=700) == (4, 0)
    assert watcher.sees(captioned(yard(x=-3))) == (-3, 0)


def test_the_night_has_landmarks_of_its_own_which_the_day_overrules(watcher):
    def night(x):
        return [watcher.sees(yard(x=x, scene=1), after=31) for _ in range(2)][-1]

    assert [night(0), night(5), watcher.sees(yard(x=5)), watcher.sees(yard(x=2)), night(2)] == [
        *((0, 0), (5, 0), (5, 0), (2, 0), (2, 0))
    ]
    watcher.sees(yard(x=-4, scene=2), after=31)  # nudged in a light that it has never seen
    assert [watcher.sees(yard(x=-4, scene=2), after=31), watcher.sees(yard(x=-4))] == [(2, 0), (-4, 0)]
    assert watcher.sees(yard(x=-4, scene=2)) == (-4, 0)


def test_a_restart_finds_the_camera_wherever_it_is_and_keeps_no_picture(watcher):
    folder = watcher.site.path
    assert Watcher(folder).sees(yard(x=-6)) == (-6, 0), "nudged while it was off"
    assert Watcher(folder).sees(np.zeros((HEIGHT, WIDTH, 3), np.uint8)) == (-6, 0), "started in the dark"
    watcher.site.change_camera("yard", "roof", {"rotation": 90})
    assert Watcher(folder, "roof").sees(yard(x=-6)) == (0, -6)
    (file,) = folder.glob(".landmarks/*")
    assert file.stat().st_size < 12_000 and not file.stat().st_mode & 0o077
    for damage in (b"", b"[1", file.read_bytes().replace(b'sets":["', b'sets":["AAAA')):
        file.write_bytes(damage)
        assert Watcher(folder, "roof").sees(yard(x=3)) == (0, 0)
    watcher.site.remove_camera("roof")
    assert not file.exists()


def test_nothing_is_followed_before_a_lesson_or_without_a_region(tmp_path):
    watcher = Watcher(write_yard(tmp_path))
    watcher.site.change_view("sign", None, {"region": None})
    watcher.position.watch(watcher.site.setup().scene("yard"), "yard", has_views=True, may_begin=True)
    assert [watcher.sees(yard(x=x)) for x in (0, 5)] == [(0, 0)] * 2 and not landmarks_file(
        watcher.site.path, "yard"
    ).exists()
    watcher.site.change_view("sign", None, {"region": SIGN})
    watcher.position.watch(watcher.site.setup().scene("yard"), "yard", has_views=True, may_begin=False)
    assert [watcher.sees(yard(x=x)) for x in (0, 5)] == [(0, 0)] * 2


def test_a_moved_camera_that_loses_its_last_view_is_shown_as_it_is(watcher):
    assert watcher.sees(yard(x=8)) == (8, 0)
    watcher.site.remove_view("sign")
    watcher.position.watch(watcher.site.setup().scene("yard"), "yard", has_views=False, may_begin=False)
    assert watcher.sees(yard(x=8)) == (0, 0)


def test_a_torn_frame_is_unknown_and_the_next_is_not(watcher):
    torn = yard()
    torn[152:] = np.roll(torn[152:], 32, axis=1)
    assert watcher.sees(torn) == (0, 0) and watcher.frame.doubt == TORN
    assert watcher.sees(yard(), after=0.01) == (0, 0) and watcher.frame.doubt is None


def test_lessons_from_files_and_later_files_are_put_in_place(tmp_path, quick_home):
    site, frames = write_yard(tmp_path / "site"), tmp_path / "frames"
    shutil.copytree(quick_home, site / "signs")
    frames.mkdir()
    for name, pixels in {"a": yard("red"), "b": yard("green", x=8), "c": yard("blue", y=-8), "d": yard(x=30)}.items():
        Image.fromarray(pixels).save(frames / f"{name}.png")

    def crops(*rows):
        (tmp_path / "labels.csv").write_text("\n".join(["frame,view,label", *rows]))
        labelled = labelled_views(setup := SiteFolder(site, {}).setup(), tmp_path / "labels.csv", frames, None)["signs"]
        return list(crop_views(setup, (each for own in labelled.values() for each in own), Cut(32)).values())

    cut = [*crops("a,sign,red", "b,sign,green"), Classifier(site).framing.crop(frames / "c.png", Cut(32))]
    for crop, name in zip(cut, ("red", "green", "blue"), strict=True):
        assert np.abs(crop.pixels - Frame.of(yard(name), 0, 0).pixels.crop(Region(*SIGN), 32).astype(int)).mean() < 3
    with pytest.raises(EdgeFsdilError, match=r"d\.png, since the camera has moved"):
        crops("d,sign,red")
    stored = landmarks_file(site, "yard").read_bytes()
    found = [each.prediction.best if each.prediction else each.reason for each in Site(site).play(frames)]
    assert found == ["red", "green", "blue", MOVED] and landmarks_file(site, "yard").read_bytes() == stored

    shutil.rmtree(site / ".landmarks")
    clip = record(tmp_path / "clip.mkv", [yard("green"), yard("blue", x=8)], fps=1)
    assert [each.prediction.best for each in Site(site).play(clip)] == ["green", "blue"]
    assert not (site / ".landmarks").exists()


def test_a_lesson_on_whole_frames_stays_stale_when_views_are_added(quick_home):
    cut = (classifier := Classifier(quick_home)).store.version().cut
    taken = {
        name: [classifier.require_view().crop(Frame.of(each, 0, 1), cut) for each in own]
        for name, own in shots("day", 3).items()
    }
    classifier.learn("day", taken, method="lda", afresh=True, force=True)
    classifier.site.add_views("default", "default", [("corner", [0, 0, 0.2, 0.2])])
    assert classifier.status().stale_domains == []
    classifier.site.change_view("default", None, {"region": [0.6, 0.6, 0.3, 0.3]})
    assert classifier.status().stale_domains == ["day"]


def test_a_served_camera_is_followed_until_it_is_too_far_and_then_accepted(start, quick_home, tmp_path):
    with MjpegCamera(lambda name, x, seed: yard(name, x, seed=seed % 4), ("green", 0), fps=5) as camera:
        site = write_yard(tmp_path / "site", camera.url)
        shutil.copytree(quick_home, site / "signs")
        with (site / "site.toml").open("a") as file:
            file.write('[views.edge]\ncamera = "yard"\nclassifier = "signs"\nregion = [0.85, 0.1, 0.1, 0.1]\n')
        served = start(site)

        def shows(name, shift):
            camera.show(name, shift)
            wait_for(lambda: round(served.get("site")["cameras"]["yard"]["shift"]) == shift)

        wait_for(lambda: served.get("reading?view=sign")["best"] == "green")
        shows("blue", 8)
        wait_for(lambda: served.get("reading?view=sign")["best"] == "blue")
        shown = Frame.of(served.http.get("/api/frame").content, 0, 0)
        shot = served.post("shots?view=sign", label="blue", count=1)[0]
        for pixels in (
            shown.pixels.crop(Region(*SIGN), 8),
            BorrowedCamera.find(site).fresh_frame().pixels.crop(Region(*SIGN), 8),
            np.asarray(Image.open(io.BytesIO(served.http.get(f"/api/shots/{shot['id']}").content))),
        ):
            red, _, blue = pixels.mean(axis=(0, 1))
            assert blue > red + 100

        shows("red", 30)
        served.wait_until(state="unknown", reason=MOVED)
        assert MOVED in served.http.post("/api/shots?view=sign", json={"label": "red"}).json()["error"]
        assert served.http.post("/api/correct?view=sign", json={"label": "red"}).is_error
        with pytest.raises(EdgeFsdilError, match=MOVED):
            Classifier(site, view="sign").require_view().shot(BorrowedCamera.find(site).fresh_frame(), Cut(32))
        assert served.post("position") == {"paused": ["edge"]}
        wait_for(lambda: served.get("reading?view=sign")["best"] == "red")
        now = served.get("site")
        assert now["views"]["sign"]["region"] == pytest.approx([0.75, *SIGN[1:]], abs=0.003)
        assert now["cameras"]["yard"]["shift"] == 0
        assert [each["id"] for each in served.get("shots")] == [shot["id"]], "it has waited across the move"
