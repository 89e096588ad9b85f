"""What counts as unknown; one class alone; and the map of why. test_photographs.py has the same on CLIP."""

import numpy as np
import pytest
from PIL import Image

from edge_fsdil import Classifier
from edge_fsdil.head.head import TOO_CLOSE, UNLIKE
from edge_fsdil.versions.store import Home
from edge_fsdil.workbench.shots import Shots
from pictures import CLASSES, odd_picture, picture, shots, write_folder


def novelties(classifier, pictures):
    return [found.novelty for own in pictures.values() for found in classifier.predict(own)]


def test_lessons_of_still_scenes_do_not_make_a_varied_domain_unknown(home):
    classifier = Classifier(home)
    for seed in range(12):
        classifier.learn(f"still {seed}", {"red": [odd_picture(seed)] * 3}, method="lda", force=True)
    assert max(novelties(classifier, shots("day", 6, first_seed=50))) < 1


def test_a_class_that_is_known_by_name_alone_can_be_unknown(tmp_path, tiny_clip):
    classifier = Classifier.create(tmp_path, CLASSES, tiny_clip)
    classifier.learn("day", shots("day", 4, ["red"]), method="lda")
    found = classifier.predict([odd_picture(seed) for seed in range(20)])
    assert {each.reason for each in found} == {UNLIKE} and {each.best for each in found} != {"red"}


@pytest.mark.parametrize(
    ("counts", "sampled"), [((200, 8, 30), [90, 8, 30]), ((99, 99, 99), [42, 43, 43]), ((1, 2, 3),) * 2]
)
def test_a_rare_class_is_sampled_whole(home, counts, sampled):
    pictures = {name: [picture(name, "day", 0)] * count for name, count in zip(CLASSES, counts, strict=True)}
    chosen = (lesson := Shots(Home(home).active(), pictures)).sample(128)
    assert np.bincount(lesson.labels[chosen]).tolist() == list(sampled) and len(set(chosen)) == len(chosen)


def test_a_coin_toss_is_unknown_and_the_threshold_alone_decides_what_is_unlike(home):
    classifier = Classifier(home)
    version, found = classifier.store.version(), classifier.predict(odd_picture(0))
    for factor, label in ((0.99, None), (1.01, found.best)):
        assert Classifier(home, unknown_threshold=factor * found.novelty).predict(odd_picture(0)).label == label
    linear, patches = version.head.linear, np.zeros((1, 16, 32))
    tie = np.linalg.lstsq(linear.weight, -linear.bias, rcond=None)[0][None]
    assert version.head.judge(tie, patches, np.inf).reasons == [TOO_CLOSE]


def with_thing(pixels):
    """A chequered square in the bottom right corner."""
    pixels = pixels.copy()
    pixels[-20:, -28:] = 255 * (np.indices((20, 28)).sum(axis=0)[..., None] // 4 % 2)
    return pixels


def test_a_small_strange_thing_is_unknown_until_it_is_corrected(home):
    classifier, odd = Classifier(home), with_thing(picture("red", seed=100))
    found = classifier.predict(odd)
    assert (found.label, found.reason) == (None, UNLIKE)
    assert classifier.correct(odd, "red").fixed
    assert classifier.predict(picture("yellow")).label is None
    assert classifier.score(shots("day", 4, first_seed=100)).accuracy == 100


def test_prompts_that_move_far_leave_an_earlier_domain_known(tmp_path, tiny_clip):
    classifier = Classifier.create(tmp_path / "home", CLASSES, tiny_clip)
    classifier.learn("day", shots("day", 4), method="lda", force=True)
    classifier.learn(
        "night", shots("night", 4, CLASSES[:2]), method="pgo-ben", force=True, epochs=10, learning_rate=0.05
    )
    assert (
        max(found.novelty for own in shots("day", 4, first_seed=100).values() for found in classifier.predict(own)) < 1
    )


def test_one_class_is_learned_from_an_inspection_layout_and_explained(tmp_path, tiny_dino, run):
    data, home, out = tmp_path / "data", tmp_path / "home", tmp_path / "map.png"
    good, cracked = shots("day", 4, ["red"], 100)["red"], [with_thing(picture("red", seed=seed)) for seed in (7, 8)]
    write_folder(data / "train", {"good": shots("day", 8, ["red"])["red"]})
    write_folder(data / "test", {"good": good, "crack": cracked})
    (data / "ground_truth" / "crack").mkdir(parents=True)
    (data / "ground_truth" / "crack" / "0_mask.png").write_bytes(b"reading this would fail")
    done = run("learn", "--home", home, "--from", data, "--domain", "day", "--backbone", tiny_dino)
    assert "100.0% after" in done.out and "Of 2 pictures of 'crack', which it did not train on, 2 read" in done.out
    assert all(found.label == "good" and found.confidence > 0.5 for found in Classifier(home).predict(good))

    found = run("explain", data / "test" / "crack" / "0.png", "--home", home, "--out", out, "--json").json
    assert (found["label"], found["reason"], found["evidence"]) == (None, UNLIKE, None)
    assert np.argmax(found["map"]) == 15 and np.shape(found["map"]) == (4, 4)
    reds = np.asarray(Image.open(out), int) @ (1, 0, -1)
    assert reds[-60:, -60:].mean() > 100  # where the picture itself is grey


def test_explain_finds_what_spoke_for_the_class_within_the_region(tmp_path, tiny_dino, run):
    def lamp(name, seed):
        pixels = np.random.default_rng(seed).normal(120, 8, (32, 64, 3)).astype(np.uint8)
        pixels[:10, 32:42] = (250, 250, 0) if name == "on" else (0, 0, 0)
        return pixels

    home, path, out = tmp_path / "home", tmp_path / "lamp.png", tmp_path / "map.png"
    Image.fromarray(lamp("on", 9)).save(path)
    (classifier := Classifier.create(home, ["on", "off"], tiny_dino)).set_region("0.5,0,0.5,1")
    assert "has no map" in run("explain", path, "--home", home, "--out", out, expect=1).err
    classifier.learn("day", {name: [lamp(name, seed) for seed in range(4)] for name in ("on", "off")}, method="lda")
    found = classifier.explain(path)
    assert found.prediction == classifier.predict(path) and found.prediction.label == "on"
    assert np.argmax(found.evidence) == 0
    assert "green spoke for 'on'" in run("explain", path, "--home", home, "--out", out).out
    assert Image.open(out).size == (896, 448)
    before = path.read_bytes()
    for flags in ((), ("--out", path), ("--out", tmp_path / "map.toml")):
        run("explain", path, "--home", home, *flags, expect=2)
    assert path.read_bytes() == before
