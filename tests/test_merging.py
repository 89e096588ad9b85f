"""What several devices taught, added up."""

import shutil
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.classifier.transfer import merge_versions
from edge_fsdil.learning.merging import merged
from edge_fsdil.versions.file import is_coherent
from edge_fsdil.versions.store import Home
from pictures import CLASSES, picture, shots


def copies(home, folder, count):
    return [Classifier(shutil.copytree(home, folder / f"device {at}")) for at in range(count)]


def saved(classifier):
    classifier.save(file := classifier.home.with_suffix(".fsdil"))
    return file


@pytest.mark.parametrize("seed", range(3))
def test_any_order_counts_each_lesson_once_and_answers_as_one_device_would(home, tmp_path, seed):
    """Three devices teach lessons, and now and then take in each other's. A fourth sees every lesson."""
    random, (*devices, alone) = np.random.default_rng(seed), copies(home, tmp_path, 4)
    for step in range(6):
        (at, other), domain = random.integers(3, size=2), str(random.choice(["day", "night"]))
        for device in (devices[at], alone):
            device.learn(domain, shots(domain, 1 + step % 4, first_seed=10 + 5 * step), method="lda")
        if random.random() < 0.4:
            devices[other].merge(saved(devices[at]))
    fleet, whole = [device.store.version() for device in devices], alone.store.version()
    one_by_one = reduce(lambda own, other: merged(own, [other]) or own, fleet)
    at_once = merged(fleet[2], fleet[1::-1]) or fleet[2]
    for result in (one_by_one, at_once):
        assert is_coherent(result) and not result.origin.objections and merged(result, fleet) is None
        assert sorted(lesson.ids for lesson in result.lessons) == sorted(lesson.ids for lesson in whole.lessons)
        assert np.allclose(result.head.means, whole.head.means, atol=1e-6)
        assert (
            result.head.linear.probabilities(whole.head.means, whole.class_ids).argmax(1) == whole.head.mean_ids
        ).all()
    between = (whole.head.means + whole.head.means[::-1]) / 2
    first, second = (each.head.linear.probabilities(between, whole.class_ids) for each in (one_by_one, at_once))
    assert np.allclose(first, second, atol=2e-2)


def test_a_device_that_swapped_two_labels_is_refused(home, tmp_path):
    [device], night = copies(home, tmp_path, 1), shots("night", 4)
    device.learn("night", night | {"red": night["green"], "green": night["red"]}, method="lda", force=True)
    done = Classifier(home).merge(saved(device))
    assert not done.activated and "'red' and 'green' look swapped" in done.objections[0]


def test_a_merge_that_would_cost_an_earlier_lesson_much_is_refused(home, tmp_path):
    [device] = copies(home, tmp_path, 1)
    device.learn("day", {"red": shots("day", 12, ["green"], 30)["green"]}, method="lda", force=True)
    done = Classifier(home).merge(saved(device))
    assert not done.activated and "taught as 'green'" in done.objections[0] and done.costs["day"] > 1


def test_files_with_other_prompts_classes_and_corrections_add_up(home, tmp_path, run, gaining):
    first, second = copies(home, tmp_path, 2)
    assert first.learn("night", shots("night", 3), epochs=1).method == "pgo-lda"
    first.rename_class("red", "crimson")
    second.add_class("yellow", shots("day", 4, ["yellow"])["yellow"], method="lda")
    assert second.correct(picture("yellow", "night"), "yellow").activated
    files = [saved(first), saved(second)]

    done = run("merge", *files, "--home", home, "--json").json
    assert [done[key] for key in ("shots", "corrections", "domains", "classes")] == [13, 1, ["night"], ["yellow"]]
    assert done["costs"] == pytest.approx({"day": 0, "night": 0}, abs=2)  # points, by an estimate
    classifier = Classifier(home)
    assert classifier.score(shots("day", 3, [*CLASSES, "yellow"], 50)).accuracy == 100
    assert [classifier.predict(picture(name, "night")).best for name in ("red", "yellow")] == ["red", "yellow"]
    assert "nothing was changed" in run("merge", *files[::-1], "--home", home).out
    assert run("merge", *files, "--home", tmp_path / "new", "--json").json["shots"] == 31
    assert classifier.learn("dusk", shots("day", 1, [*CLASSES, "yellow"], 70), epochs=1).activated
    assert [classifier.rollback().version for _ in range(2)] == [2, 1]


def test_a_merge_into_an_empty_home_keeps_its_lessons_through_the_next_one(home, tmp_path):
    (sender := Classifier(home)).set_region("0,0,0.9,0.9")
    sender.learn("day", shots("day", 4, first_seed=10), method="lda")
    merge_versions(Home(tmp_path / "new"), [saved(sender)])
    Classifier(tmp_path / "new").learn("day", shots("day", 1, first_seed=20), method="lda")
    assert Home(tmp_path / "new").active().shots == 18 + 12 + 3


def test_sums_under_other_prompts_are_taken_whole_or_not_at_all(home, tmp_path):
    trained, follower, other = copies(home, tmp_path, 3)
    trained.learn("night", shots("night", 3), method="pgo-ben", epochs=1, force=True)
    assert follower.merge(saved(trained)).activated
    assert follower.predict(picture("red")).probabilities == trained.predict(picture("red")).probabilities
    other.learn("dusk", shots("day", 3, first_seed=10), method="lda")
    with pytest.raises(EdgeFsdilError, match="different prompts"):
        other.merge(saved(trained))
    assert other.store.home.numbers() == [0, 1, 2]


def test_another_backbone_is_refused_with_the_reason_and_changes_nothing(home, tmp_path):
    foreign = Path(__file__).parent / "fixtures/format-2/saved.fsdil"
    for target in (home, tmp_path / "new"):
        with pytest.raises(EdgeFsdilError, match=r"other weights.*another home"):
            merge_versions(Home(target), [saved(Classifier(home)), foreign])
    assert Home(home).numbers() == [0, 1] and not Home(tmp_path / "new").exists()


@pytest.mark.parametrize("format", [1, 2, 3])
def test_a_file_of_an_earlier_release_counts_once(tmp_path, format):
    fixture = Path(__file__).parent / f"fixtures/format-{format}"
    first = merge_versions(home := Home(tmp_path / "home"), [fixture / "saved.fsdil"] * 2)
    assert first.shots == home.active().shots > 0
    assert not merge_versions(home, [fixture / "saved.fsdil"]).changed
