"""No run of corrections, and no one-sided lesson, wrecks what was taught."""

import numpy as np
import pytest
from PIL import Image

from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.learning import edits
from edge_fsdil.versions import store
from edge_fsdil.versions.file import is_coherent
from edge_fsdil.versions.store import Home
from pictures import CLASSES, contents, odd_picture, picture, shots


@pytest.mark.parametrize("seed", range(4))
def test_in_any_order_the_newest_label_of_each_picture_holds_and_the_rest_stays(home, seed):
    """With repeats, contradictions, drops, and lessons in between."""
    classifier, random, newest = Classifier(home), np.random.default_rng(seed), {}
    odd, others = [odd_picture(each) for each in range(6)], shots("day", 4, first_seed=50)
    for step, at in enumerate(random.integers(6, size=20).tolist()):
        if step % 7 == 6:
            classifier.learn("night", shots("night", 3, first_seed=3 * step), method="lda")
        elif at in newest and random.random() < 0.3:
            classifier.drop_correction(newest.pop(at).version)
        else:
            done = classifier.correct(odd[at], str(random.choice(CLASSES)))
            assert done.fixed and done.replaced == ([newest[at].version] if at in newest else [])
            newest[at] = done
        assert {at: classifier.predict(odd[at]).label for at in newest} == {at: newest[at].label for at in newest}
        assert len(classifier.corrections()) == len(newest)
    assert is_coherent(Home(home).active()) and classifier.score(others).accuracy == 100


def test_a_later_lesson_replaces_a_correction_of_its_picture_and_says_so(home):
    classifier, odd = Classifier(home), picture("yellow")
    assert classifier.correct(odd, "red").fixed
    result = classifier.learn("dusk", shots("day", 2, first_seed=30) | {"green": [odd]}, method="lda", force=True)
    assert classifier.corrections() == [] and classifier.predict(odd).best == "green"
    assert "1 corrected picture another label" in result.cautions[0]


def test_a_correction_is_dropped_after_its_version_has_gone_and_writes_only_itself(home, run, monkeypatch):
    monkeypatch.setattr(store, "KEPT_VERSIONS", 1)
    classifier, before = Classifier(home), contents(home)
    for seed in range(5):
        classifier.correct(odd_picture(seed), "blue")
        new = contents(home).keys() - before.keys()
        assert sorted(path.suffix for path in new) == [".part", ".safetensors"]
        before = contents(home)
    assert 2 not in Home(home).numbers() and "also holds these corrections" in run("history", "--home", home).out
    run("rollback", "--only", 2, "--home", home)
    assert [classifier.predict(odd_picture(seed)).label for seed in range(3)] == [None, "blue", "blue"]
    for number in (1, 2, 99):
        assert f"no correction of version {number}" in run("rollback", "--only", number, "--home", home, expect=1).err


def test_corrections_from_a_file_get_numbers_of_their_own(home, tmp_path):
    classifier = Classifier(home)
    assert [classifier.correct(odd_picture(seed), "blue").version for seed in range(2)] == [2, 3]
    classifier.save(tmp_path / "file")
    classifier.rollback(1)
    classifier.correct(odd_picture(0), "red")
    assert classifier.merge(tmp_path / "file").corrections == 1
    assert [(each.version, each.label) for each in classifier.corrections()] == [(4, "red"), (5, "blue")]
    assert [each.version for each in Classifier.load(home, tmp_path / "file").corrections()] == [6, 7]


def test_past_the_most_corrections_only_an_earlier_one_can_be_replaced(home, monkeypatch):
    monkeypatch.setattr(edits, "MAX_CORRECTIONS", 1)
    classifier = Classifier(home)
    assert classifier.correct(odd_picture(0), "blue").fixed
    with pytest.raises(EdgeFsdilError, match="which is the most"):
        classifier.correct(odd_picture(1), "blue")
    assert classifier.correct(odd_picture(0), "red").fixed


def test_a_correction_against_a_still_scene_is_refused_and_can_be_used_anyway(tmp_path, tiny_dino, run):
    classifier = Classifier.create(home := tmp_path / "home", CLASSES, tiny_dino)
    classifier.learn("day", shots("day", 1), method="lda")
    Image.fromarray(picture("red")).save(file := tmp_path / "red.png")
    refused = run("correct", "green", file, "--home", home, expect=3).out
    assert "taught as 'red'" in refused and "roll that lesson back" in refused and "rollback 2" in refused
    assert classifier.status().version == 1 and classifier.rollback(2).version == 2


def test_one_class_under_anothers_name_is_refused_and_so_is_a_lesson_that_gets_nothing_right(home):
    classifier, green = Classifier(home), shots("day", 4, first_seed=30)["green"]
    (objection,) = classifier.learn("day", {"red": green}, method="lda").objections
    assert "'red'" in objection and "taught as 'green'" in objection
    result = classifier.learn("night", shots("night", 3), check={"red": green}, method="lda")
    assert not result.activated and "none of the 4" in result.objections[0]
    assert classifier.learn("day", {"green": green}, method="lda").activated


def test_a_class_known_only_from_a_correction_leaves_the_one_that_was_taught_alone(tmp_path, tiny_dino):
    """As in a classifier of one class from an older format, which does not say how it began."""
    classifier = Classifier.create(tmp_path, ["red", "fault"], tiny_dino)
    classifier.learn("day", shots("day", 6, ["red"]), method="lda")
    assert classifier.correct(odd_picture(0), "fault").fixed
    assert [each.label for each in classifier.predict([picture("red", seed=1), odd_picture(0), odd_picture(1)])] == [
        "red",
        "fault",
        None,
    ]
