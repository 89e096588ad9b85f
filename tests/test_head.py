"""What the blocks and their vote add, and what a lesson says of itself."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest

from edge_fsdil import Classifier
from edge_fsdil.head.sums import Encoded, Sums, by_domain, pooled, pooled_patches, taught_ids
from edge_fsdil.head.trial import block_logits, tried
from edge_fsdil.head.tuning import Tuning
from edge_fsdil.head.vote import Linear, voted
from edge_fsdil.learning import next_version as learner
from edge_fsdil.model.readout import cell_weights
from edge_fsdil.versions.file import is_coherent
from edge_fsdil.versions.store import Home
from pictures import CLASSES, picture, shots

SPANS = [slice(0, 60), slice(60, 100)]
PLACES = {"left": 2, "middle": 24, "right": 46}


def marks(count, first_seed=0):
    """The same mark in three places, on grounds of any colour."""

    def one(left, seed):
        random = np.random.default_rng([seed, left])
        pixels = random.uniform(30, 120, 3) + random.normal(0, 6, (48, 64, 3))
        top = random.integers(12, 20)
        pixels[top : top + 16, left : left + 16] = 255
        return pixels.clip(0, 255).astype(np.uint8)

    return {name: [one(left, first_seed + seed) for seed in range(count)] for name, left in PLACES.items()}


def counts(home):
    """The pictures of each class in each domain."""
    domains = by_domain(Home(home).active().lessons).values()
    return [pooled(own, taught_ids(own))[0].tolist() for own in domains]


def encoded_of(features, labels, random):
    views = features[:, None] + 0.01 * random.normal(size=(len(features), 2, 100))
    return Encoded(views.astype(np.float32), random.normal(size=(len(features), 2, 4, 3)).astype(np.float32), labels)


def vote_of(features, labels, random):
    encoded, none = encoded_of(features, labels, random), Linear.empty(40)
    sums, trial = tried((), "day", encoded, np.arange(len(labels)), encoded, SPANS, Tuning())
    return voted((trial.as_evidence(sums),), none, np.unique(labels), SPANS, Tuning()), trial


@pytest.mark.parametrize("side", [1, 2, 4, 8, 14])
def test_the_cells_share_out_every_patch_evenly(side):
    weights = cell_weights(side)
    assert np.allclose(weights.sum(axis=1), 1) and np.allclose(weights.sum(axis=0), 9 / side**2)


def test_the_dual_form_is_the_discriminant_of_the_shrunk_covariance():
    random, tuning = np.random.default_rng(0), Tuning(giveback=0)
    sums = Sums.of("day", encoded_of(random.normal(size=(12, 100)), np.arange(12) % 3, random), SPANS, tuning)
    features = random.normal(size=(5, 100))
    found = block_logits((sums,), features, SPANS, tuning)
    for block, span in enumerate(SPANS):
        axes, means = sums.axes[:, span].astype(float), sums.means[:, span]
        precision = np.linalg.inv(
            axes.T @ axes + tuning.shrinkage * sums.variances[block] / 400 * np.eye(axes.shape[1])
        )
        gaps, pairs = features[:, None, span] - means, means - np.roll(means, 1, axis=0)
        expected = (
            -np.einsum("ncf,fg,ncg->nc", gaps, precision, gaps) / np.einsum("cf,fg,cg", pairs, precision, pairs) * 3
        )
        assert np.allclose(np.diff(found[..., block]), np.diff(expected), atol=2e-3)


def test_a_block_that_only_remembers_its_shots_loses_the_vote():
    random, labels = np.random.default_rng(0), np.arange(40) % 2
    features = random.normal(size=(40, 100))
    features[:, SPANS[1]] += 2 * labels[:, None]
    weight = vote_of(features, labels, random)[0].weight
    assert np.abs(weight[:, SPANS[0]]).sum() < 0.3 * np.abs(weight[:, SPANS[1]]).sum()


@pytest.mark.parametrize(("cameras", "count"), [(5, 4), (3, 4), (2, 2), (5, 1)])
@pytest.mark.parametrize("seed", range(3))
def test_one_lesson_from_several_cameras_gives_a_vote_that_works(cameras, count, seed):
    """The cameras differ far more than the classes do, and come in another order for each class."""
    random, labels = np.random.default_rng(seed), np.repeat([0, 1], cameras * count)
    scenes, signs = 0.15 * random.normal(size=(cameras, 100)), 0.05 * random.normal(size=(2, 100))

    def features():
        rows = np.concatenate([(random.permutation(scenes) + sign).repeat(count, axis=0) for sign in signs])
        return rows + 0.01 * random.normal(size=rows.shape)

    assert (vote_of(features(), labels, random)[0].rows(features()).argmax(axis=1) == labels).all()


def test_the_patches_of_lessons_add_up():
    random = np.random.default_rng(0)
    encoded = encoded_of(random.normal(size=(12, 100)), np.zeros(12, int), random)
    encoded.patches[:3] += 2
    parts = tuple(Sums.of("day", encoded.part(some), SPANS, Tuning()) for some in (slice(3), slice(3, None)))
    whole = Sums.of("day", encoded, SPANS, Tuning())
    assert all(map(np.allclose, pooled_patches(parts), (whole.patch_mean, whole.patch_covariance)))


def test_twins_count_once_and_do_not_vouch_for_each_other(tmp_path, tiny_dino):
    def taught(name, pictures):
        result = Classifier.create(tmp_path / name, PLACES, tiny_dino).learn("day", pictures, method="lda")
        return result, Home(tmp_path / name).active()

    random, single = np.random.default_rng(0), marks(3)
    bursts = {
        name: [*own, *(each ^ random.integers(0, 2, each.shape, np.uint8) for each in own[:1] * 4)]
        for name, own in single.items()
    }
    (once, plain), (repeated, version) = taught("once", single), taught("bursts", bursts)
    assert (repeated.images, version.shots, repeated.report.images, once.report.images) == (21, 21, 9, 9)
    assert np.array_equal(plain.head.linear.weight, version.head.linear.weight)
    assert all(
        np.array_equal(*(getattr(each.head.gauges[0], name) for each in (plain, version)))
        for name in ("limits", "whitening")
    )


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_lesson_that_is_taught_again_counts_once(home, count):
    classifier = Classifier(home)
    for first_seed in (0, 10, 10, 0):
        assert classifier.learn("night", shots("night", count, first_seed=first_seed), method="lda").activated
    assert counts(home) == [[6] * 3, [2 * count] * 3]


def test_the_rest_of_a_large_lesson_adds_to_its_means(home, monkeypatch):
    classifier, means = Classifier(home), []
    monkeypatch.setattr(learner, "_MOST_VARIED", 0)
    for most in (100, 12):
        monkeypatch.setattr(learner, "_MOST_TRIED", most)
        assert len(classifier.learn("night", shots("night", 9), method="lda").answers) == min(most, 27)
        means.append(Home(home).active().lessons[-1].means)
    assert np.allclose(*means, atol=1e-3) and counts(home)[1] == [9, 9, 9]


def test_a_version_answers_by_the_constants_that_it_stored(home):
    def retuned(version):
        return replace(version, tuning=msgspec.structs.replace(version.tuning, limit=0.9), parent=version.number)

    before = Classifier(home).predict(picture("yellow")).novelty
    assert (
        Home(home).update(retuned).tuning != Tuning() and Classifier(home).predict(picture("yellow")).novelty < before
    )


def test_sums_that_do_not_fit_are_not_coherent(home):
    version = Home(home).active()
    assert is_coherent(version)
    for name in ("means", "spreads", "usuals", "strangers", "patch_mean", "losses", "variances", "counts"):
        [lesson] = version.lessons
        assert not is_coherent(replace(version, lessons=(replace(lesson, **{name: getattr(lesson, name)[1:]}),)))


def test_a_still_scene_is_not_sure_of_everything(tmp_path, tiny_dino):
    classifier = Classifier.create(tmp_path, CLASSES, tiny_dino)
    classifier.learn("day", shots("day", 4), method="lda")
    assert 0.8 < classifier.predict(picture("red", seed=9)).confidence < 0.99
    black = classifier.predict(np.zeros((48, 64, 3), np.uint8))
    assert black.label is None and black.confidence < 0.6


@pytest.mark.parametrize("method", ["pgo-lda", "pgo-ben", "vprompt"])
def test_a_change_of_method_keeps_a_class_that_its_first_lesson_lacks(tmp_path, tiny_dino, method):
    classifier = Classifier.create(tmp_path, CLASSES, tiny_dino)
    classifier.learn("day", shots("day", 6), method="lda")
    classifier.learn("day", shots("day", 6, ["red", "blue"], 20), method=method, epochs=2, force=True)
    assert classifier.score(shots("day", 6, first_seed=50)).per_class == dict.fromkeys(CLASSES, 100)


def test_sums_alone_go_on_with_the_prompts_own_head(home, gaining):
    Classifier(home).learn("day", shots("day", 4, first_seed=10), epochs=1)
    trained = Home(home).active().own_head
    Classifier(home).learn("night", shots("night", 4), method="lda")
    assert not trained.is_empty and np.array_equal(Home(home).active().own_head.weight, trained.weight)


def test_a_change_of_region_drops_no_lesson_and_names_what_to_teach_again(home, run):
    classifier = Classifier(home)
    classifier.learn("night", shots("night", 3), method="lda")
    assert classifier.set_region("0,0,0.8,0.8").stale_domains == ["day", "night"]
    classifier.learn("night", shots("night", 4, ["red"], 20), method="lda")
    assert classifier.status().stale_domains == ["day", "night"]
    classifier.learn("night", shots("night", 4, ["green", "blue"]), method="lda")
    classifier.learn("night", shots("night", 1, ["red"], 9), method="lda")
    assert counts(home) == [[6, 6, 6], [8, 7, 7]]
    assert "teach 'day' again" in run("status", "--home", home).out
    assert classifier.set_region(None).stale_domains == []


def test_a_first_lesson_with_one_class_says_that_it_tells_nothing_apart(tmp_path, tiny_dino):
    classifier = Classifier.create(tmp_path, CLASSES, tiny_dino)
    result = classifier.learn("day", shots("day", 4, ["red"]), check=shots("day", 4, ["red"], 50))
    assert result.after is None and "cannot tell anything apart yet" in result.cautions[0]
    assert classifier.predict(picture("blue")).label is None
    assert classifier.learn("day", shots("day", 4, ["green", "blue"]), epochs=2).cautions == []
    for name, own in shots("day", 4, first_seed=50).items():
        assert {found.best for found in classifier.predict(own)} == {name}


def test_a_near_black_scene_that_was_taught_is_named(home):
    def dark(seed):
        return {"blue": list(np.random.default_rng(seed).poisson(3, (4, 48, 64, 3)).astype(np.uint8))}

    classifier = Classifier(home)
    assert classifier.predict(dark(2)["blue"][0]).label is None
    result = classifier.learn("dark", dark(0), check=dark(1), method="lda")
    assert result.after == 100 and [each[:47] for each in result.cautions] == [
        "No pictures of 'red', 'green' were taught in 'd"
    ]
    assert classifier.predict(dark(2)["blue"][0]).label == "blue"


def test_held_out_pictures_that_stay_unknown_do_not_count_as_right(home):
    result = Classifier(home, unknown_threshold=1e-4).learn(
        "night", shots("night", 4), check=shots("night", 4, first_seed=50), method="lda"
    )
    assert result.after == 0 and "still read as unknown" in result.cautions[0]
