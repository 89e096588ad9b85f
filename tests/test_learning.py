from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.core.paths import engines_path
from edge_fsdil.prompts import pgo_ben
from edge_fsdil.prompts.training import augment
from edge_fsdil.versions.store import Home
from pictures import CLASSES, picture, shots


@pytest.mark.parametrize("method", ["pgo-lda", "pgo-ben", "lda", "vprompt"])
@pytest.mark.parametrize("backbone", ["tiny_dino", "tiny_clip"])
def test_each_method_learns_the_night_and_keeps_the_day(tmp_path, request, gaining, backbone, method):
    with Classifier.create(tmp_path, CLASSES, request.getfixturevalue(backbone)) as classifier:
        classifier.learn("day", shots("day", 10), method=method, force=True)
        result = classifier.learn(
            "night", shots("night", 4), method=method, check=shots("night", 6, first_seed=50), force=True
        )
        made = 3 if method == "pgo-lda" else 2  # its sums answered first
        assert (result.version, result.method, result.images, result.checked_images) == (made, method, 12, 18)
        assert result.after >= max(result.before, 80)
        assert classifier.score(shots("day", 6, first_seed=50)).accuracy >= 80
        assert classifier.status().domains == ["day", "night"]
        assert (classifier.predict(picture("red")).entropy is not None) == (method == "vprompt")


@pytest.mark.parametrize(("count", "switch", "taught"), [(4, True, True), (4, False, False), (9, True, False)])
def test_zero_shot_clip_teaches_a_few_shot_first_domain(tmp_path, tiny_clip, monkeypatch, count, switch, taught):
    projected = []
    monkeypatch.setattr(pgo_ben, "project", lambda task, knowledge, angle: projected.append(1) or task)
    Classifier.create(tmp_path, CLASSES, tiny_clip).learn(
        "day", shots("day", count), method="pgo-ben", epochs=1, zero_shot_teacher=switch
    )
    assert bool(projected) == taught


def test_the_defaults_prompts_move_no_feature_and_the_papers_can_follow_them(tmp_path, tiny_clip, gaining):
    classifier = Classifier.create(tmp_path, CLASSES, tiny_clip)
    named = classifier.store.version().own_head
    assert (
        classifier.learn("day", shots("day", 4)).method
        == classifier.learn("night", shots("night", 4)).method
        == "pgo-lda"
    )
    version, first = classifier.store.version(), Home(tmp_path).read(1)
    assert not len(version.prompts.tokens) and np.array_equal(version.lessons[0].means, first.lessons[0].means)
    assert not np.allclose(version.own_head.weight, named.weight, atol=1e-3) and "text.0" in version.state
    classifier.learn("dusk", shots("day", 2, first_seed=9), method="pgo-ben", epochs=1, force=True)
    assert "projector.0.weight" in (state := classifier.store.version().state) and "text.0" not in state
    assert classifier.learn("fog", shots("day", 2, first_seed=20)).method == "lda"


def test_the_seed_decides_the_result(home):
    def tokens(seed):
        classifier = Classifier(home)
        classifier.rollback(1)
        classifier.learn("night", shots("night", 4), method="pgo-ben", epochs=2, seed=seed, force=True)
        return Home(home).active().prompts.tokens

    first = tokens(1)
    assert np.array_equal(first, tokens(1))
    assert not np.array_equal(first, tokens(2))


@pytest.mark.parametrize("shown", [["red"], ["red", "green"]])
def test_a_domain_with_some_classes_warns_and_keeps_the_others(home, notices, shown):
    classifier = Classifier(home)
    assert classifier.learn("night", shots("night", 4, shown), epochs=3).activated
    assert "'blue'" in notices.text
    assert classifier.score(shots("day", 6, first_seed=50)).per_class["blue"] == 100


def test_augmentation_keeps_a_mark_in_the_corner_and_its_side():
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[1:7, 1:7, 0] = 255
    for seed in range(100):
        red = augment(pixels, np.random.default_rng(seed)).astype(int)
        ys, xs = np.nonzero(red[..., 0] - red[..., 2] > 128)
        assert len(xs) >= 16 and xs.max() < 16 and ys.max() < 16


@pytest.mark.parametrize("method", ["pgo-lda", "pgo-ben", "lda", "vprompt"])
def test_classes_change_without_a_new_engine(tmp_path, tiny_dino, method):
    classifier = Classifier.create(tmp_path, CLASSES, tiny_dino)
    classifier.learn("day", shots("day", 6), method=method)
    engines = sorted(engines_path().iterdir())
    assert classifier.add_class("yellow", shots("day", 4, ["yellow"])["yellow"]).activated
    assert classifier.score(shots("day", 5, [*CLASSES, "yellow"], 50)).accuracy >= 95
    before = classifier.predict(picture("green"))
    classifier.rename_class("GREEN", "<b>x</b>")
    after = classifier.predict(picture("green"))
    assert (after.best, after.confidence) == ("<b>x</b>", before.confidence)
    assert classifier.remove_class("red").classes == ["<b>x</b>", "blue", "yellow"]
    assert classifier.score(shots("day", 5, ["blue", "yellow"], 50)).accuracy == 100
    assert classifier.learn("night", shots("night", 4, ["blue", "yellow"]), epochs=1, force=True).activated
    assert [entry.id for entry in Home(tmp_path).active().classes] == [1, 2, 3]
    assert sorted(engines_path().iterdir()) == engines


def test_clip_keeps_a_class_that_it_knows_by_name_alone(tmp_path, tiny_clip):
    classifier = Classifier.create(tmp_path, CLASSES, tiny_clip)
    classifier.learn("day", shots("day", 4, ["red", "blue"]), epochs=1, force=True)
    assert classifier.predict(picture("green")).probabilities["green"] > 0
    classifier.add_class("yellow", shots("day", 4, ["yellow"])["yellow"])
    assert classifier.predict(picture("yellow", seed=9)).best == "yellow"


def test_the_kinds_of_prompt_do_not_mix(home):
    Classifier(home).learn("night", shots("night", 2), method="pgo-ben", epochs=1, force=True)
    with pytest.raises(EdgeFsdilError, match="another home"):
        Classifier(home).learn("night", shots("night", 1), method="vprompt")


def test_predictions_go_on_in_other_threads_while_it_learns(home, gaining):
    with Classifier(home) as classifier, ThreadPoolExecutor(3) as pool:
        learning = pool.submit(classifier.learn, "night", shots("night", 4), epochs=3)

        def watch():
            seen = [classifier.predict(picture("blue")[..., ::-1], color="bgr")]
            while not learning.done() or seen[-1].version < 3:
                seen.append(classifier.predict(picture("blue")))
            return {(found.version, found.best, found.confidence) for found in seen}

        watchers = [pool.submit(watch) for _ in range(2)]
        assert learning.result().activated
        answers = set.union(*(watcher.result() for watcher in watchers))
    assert sorted((version, best) for version, best, _ in answers) == [(1, "blue"), (2, "blue"), (3, "blue")]


@pytest.mark.parametrize("lone", [picture("red"), "red.png"])
def test_one_picture_is_not_taken_for_a_list(home, lone):
    for call in (lambda pictures: Classifier(home).learn("night", pictures), Classifier(home).score):
        with pytest.raises(EdgeFsdilError, match="not a list"):
            call({"red": lone})
