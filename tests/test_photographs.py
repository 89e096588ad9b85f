"""The default as users get it: CLIP's own weights, on the engine that this machine chooses, before photographs."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tomlkit
from PIL import Image
from scipy.optimize import least_squares

from camera import Lines, MjpegCamera
from edge_fsdil import Classifier
from edge_fsdil.classifier.transfer import without_lone_shots
from edge_fsdil.core.arrays import normalize
from edge_fsdil.head.head import UNLIKE
from edge_fsdil.head.sums import leading_axes, per_block
from edge_fsdil.pictures.crops import prepare
from edge_fsdil.versions.file import encode_version, read_version
from photographs import STATES, foreign, gauge, hidden, panel, taken_again, workshop, workshops
from pictures import CLASSES, contents, shots, write_folder
from services import Api, port_in
from wheels import display

pytest_plugins = ["browsing"]


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    """It stays open, so that the tests share its engine."""
    classifier = Classifier.create(tmp_path_factory.mktemp("day") / "home", STATES)
    assert classifier.learn("day", workshops("day", 4), method="lda").activated
    return classifier


@pytest.fixture
def taught(day, tmp_path):
    return Classifier(shutil.copytree(day.home, tmp_path / "home"))


def labels(classifier, pictures):
    return [found.label for found in classifier.predict(list(pictures))]


def test_night_falls_and_four_shots_teach_it_with_no_flags(taught, tmp_path, run):
    day, night = (workshops(light, 5, 100) for light in ("day", "night"))
    folder, file = write_folder(tmp_path / "night", workshops("night", 4)), tmp_path / "cat.png"
    assert taught.score(day).accuracy == 100
    done = run("learn", "--home", taught.home, "--domain", "night", "--from", folder)
    assert "By their sums, it costs" in done.out and taught.store.version().origin.costs["day"] < 8
    assert taught.score(day).accuracy == 100 and taught.score(night).accuracy > 90
    assert not len(taught.store.version().prompts.tokens), "the sums stay as they were taken"
    Image.fromarray(night["cat"][0]).save(file)
    assert run("infer", file, "--home", taught.home, "--json").json["label"] == "cat"


def test_two_shots_of_a_still_scene_outweigh_what_the_day_predicts(day, tmp_path):
    classifier, later = Classifier.create(tmp_path / "home", CLASSES), shots("night", 5, CLASSES[:2], 50)
    classifier.learn("day", shots("day", 6), method="lda")
    for first_seed in (0, 10, 20):
        assert classifier.learn("night", shots("night", 2, CLASSES[:2], first_seed), method="lda").activated
        assert classifier.score(later).accuracy == 100
        classifier.rollback()


def test_states_that_differ_only_in_position_work_from_four_shots(day, tmp_path):
    def needles(seeds):
        return {f"at {position}": [gauge(position, seed) for seed in seeds] for position in (0, 1, 2, 5)}

    classifier = Classifier.create(tmp_path, needles([]))
    classifier.learn("day", needles(range(4)), method="lda")
    assert classifier.score(needles(range(10, 14))).accuracy == 100


def test_strangers_read_unknown_until_the_threshold_is_moved_past_them(day):
    covered = taken_again(np.full((320, 320, 3), 30), 0)
    strangers = [*foreign(), covered, *(hidden(workshop(seed=50), thing, 1 / 3) for thing in foreign()[:3])]
    found = day.predict(strangers)
    assert {each.reason for each in found} == {UNLIKE} and max(each.confidence for each in found) < 0.7
    lenient = Classifier(day.home, unknown_threshold=1.01 * max(each.novelty for each in found))
    assert UNLIKE not in {each.reason for each in lenient.predict(strangers)}
    assert labels(lenient, strangers).count(None) <= 1


def test_a_correction_holds_for_its_scene_and_changes_nothing_else(taught):
    odd, stranger = hidden(workshop("cat", seed=60), foreign()[1], 1 / 3), foreign()[3]
    others = [*foreign()[4:], *(own[0] for own in workshops("day", 1, 70).values())]
    before, stored = taught.predict(others), contents(taught.home)
    assert taught.correct(taken_again(odd, 1), "cup").fixed
    assert sum(len(content) for path, content in contents(taught.home).items() if path not in stored) < 20_000
    assert taught.correct(taken_again(stranger, 1), "cat").fixed
    retakes = [taken_again(each, seed) for each in (odd, stranger) for seed in (2, 3, 4)]
    assert labels(taught, retakes) == ["cup"] * 3 + ["cat"] * 3
    assert [each.probabilities for each in taught.predict(others)] == [each.probabilities for each in before]

    again = taught.correct(taken_again(odd, 5), "empty")
    assert again.replaced == [2] and labels(taught, retakes[:3]) == ["empty"] * 3


def test_a_still_scene_taught_as_normal_notices_a_thing_and_shows_where(day, tmp_path):
    scene, classifier = workshop(), Classifier.create(tmp_path, ["normal"])
    result = classifier.learn("day", {"normal": [taken_again(scene, seed) for seed in range(4)]})
    assert result.activated and result.report is None, "twins do not vouch for each other"
    assert labels(classifier, [taken_again(scene, 9), workshop(seed=1)]) == ["normal"] * 2
    found = classifier.explain(hidden(taken_again(scene, 8), foreign()[0], 1 / 10))
    assert found.prediction.reason == UNLIKE and found.prediction.confidence < 0.5
    assert min(np.unravel_index(np.argmax(found.map), (10, 10))) >= 6


def test_one_missed_fault_is_corrected_and_costs_what_is_normal_nothing(day, tmp_path, run):
    classifier = Classifier.create(tmp_path / "home", ["normal"])
    classifier.learn("day", {"normal": workshops("day", 6)["empty"]}, method="lda")
    good = workshops("day", 10, 100)["empty"]
    before = labels(classifier, good)
    Image.fromarray(hidden(workshop(seed=50), foreign()[0], 1 / 12)).save(file := tmp_path / "fault.png")
    assert "edge-fsdil rollback 1 " in run("correct", "fault", file, "--home", classifier.home).out
    assert labels(classifier, [file, foreign()[1], *good]) == ["fault", None, *before] and before.count("normal") > 8


def test_lamps_before_a_camera_that_is_held_by_hand_are_found_with_no_flags(day, tmp_path, run):
    def panels(seeds):
        return {f"lamp {lamp}": [panel(lamp, seed) for seed in seeds] for lamp in range(4)}

    learn = "learn", "--domain", "day", "--from", write_folder(tmp_path / "shots", panels(range(3))), "--json"
    found = run(*learn, "--home", tmp_path / "home", "--method", "lda").json["found_region"]
    assert found[2] * found[3] < 0.15 and Classifier(tmp_path / "home").score(panels(range(10, 15))).accuracy >= 90
    whole = run(*learn, "--home", tmp_path / "whole", "--method", "lda", "--set", "find_region=false").json
    assert Classifier(tmp_path / "whole").score(panels(range(10, 15))).accuracy < 80 and not whole["found_region"]


def solved(means, axes, spans, shots):
    """The best cosine with each shot, of the points mean + q·axes whose every block has unit length."""
    random, found = np.random.default_rng(0), []
    for mean in means.astype(float).repeat(40, axis=0):

        def misfits(q, mean=mean):  # the last: a shot's leverage among four
            return np.append(per_block((mean + q @ axes) ** 2, spans) - 1, 0.1 * (q @ q - 3 / 4))

        found.append(mean + least_squares(misfits, random.normal(0, 0.4, len(axes)), max_nfev=60).x @ axes)
    return (normalize(shots) @ normalize(np.array(found)).T).max(axis=1)


def test_no_shot_can_be_solved_for_from_what_is_stored_published_or_exported(day, tmp_path):
    pictures, classifier = workshops("day", 4, states=["cat", "cup"]), Classifier.create(tmp_path / "a", ["cat", "cup"])
    classifier.learn("day", pictures, method="lda")
    version = classifier.store.version()
    images = np.stack([prepare(each, 160) for own in pictures.values() for each in own])
    shots = version.see(classifier.store.encoder(version).see, images)[0]
    means = shots.reshape(2, 4, -1).mean(axis=1)
    whole = leading_axes(shots - means.repeat(4, axis=0), 6)
    assert solved(means, whole, version.spans, shots).max() > 0.9999, "with every axis, the method works"

    (tmp_path / "offer").write_bytes(encode_version(without_lone_shots(version)))
    for [lesson] in (version.lessons, read_version(tmp_path / "offer").lessons):
        assert solved(lesson.means, lesson.axes, version.spans, shots).max() < 0.99
        for span in version.spans:  # nor could any other method: a part of each shot lies outside all that is kept
            known = np.linalg.qr(np.vstack([lesson.means, lesson.axes[lesson.axes[:, span].any(axis=1)]])[:, span].T)[0]
            deviations = (shots - lesson.means.repeat(4, axis=0))[:, span]
            assert (np.square(normalize(deviations) @ known).sum(axis=1) < 0.9).all()

    classifier.export(tmp_path / "model", with_corrections=True)
    exported = np.load(tmp_path / "model/model.npz")
    rows = np.vstack([exported["weight"], exported["means"]])
    for span in (span for span in version.spans if span.stop <= rows.shape[1]):
        known = np.linalg.qr(rows[:, span].T)[0]
        assert (np.square(normalize((shots - means.repeat(4, axis=0))[:, span]) @ known).sum(axis=1) < 0.5).all()


def test_a_lesson_that_contradicts_an_earlier_one_under_another_name_says_what_it_costs(taught):
    check, cups = workshops("day", 5, 100), workshops("day", 8, 20)["cup"]
    result = taught.learn("noon", {"cat": cups}, method="lda")
    assert not result.activated and "taught as 'cup' in 'day' would then read as 'cat'" in result.objections[0]
    taught.rollback(result.version)
    assert result.costs["day"] > 15 and taught.score(check).per_class["cup"] < 80, "and so it would"


def test_a_meter_is_taught_on_the_page_by_typing_alone(day, owner, spawn, tmp_path):
    """`serve` is a process, so that what it loads can be seen."""
    numbers = range(-1246, -1220)
    with MjpegCamera(lambda text, _, seed: display(text, seed), (f"{numbers[0]:6d}", None), fps=5) as camera:
        regions = {name: [place / 6, 0, 0.166, 1] for place, name in enumerate("abcdef")}
        tables = {
            "cameras": {"cellar": {"source": camera.url}},
            "views": {
                name: {"camera": "cellar", "classifier": "digits", "region": own} for name, own in regions.items()
            },
            "readings": {"heat": {"views": list(regions)}},
        }
        (tmp_path / "site.toml").write_text(tomlkit.dumps(tables))
        Classifier.create(tmp_path, list("0123456789"))
        process = spawn("serve", "--site", tmp_path, "--port", 0, stdout=subprocess.DEVNULL)
        served = Api(port_in(Lines(process.stderr)))
        owner.open(served)
        typed = []
        for number in numbers:
            served.wait_for_scene(camera, f"{number:6d}")
            if served.get("readings")[0]["reason"]:
                typed.append(number)
                owner.press("Type the number")
                owner.type("What does the meter show?", str(number))
                owner.press("Teach these digits")
                owner.sees(f"The value is {number}.")
            assert abs(served.get("readings")[0]["value"] - number) <= 1, typed
        owner.sees("-122", ".big")
        assert len(typed) <= 15 and len({*typed} & {*numbers[-8:]}) <= 1, typed
        assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()
        assert Classifier(tmp_path).status().classes[10:] == ["blank", "minus"]
