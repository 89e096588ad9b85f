"""From pixels to the answer in one graph: on every engine, at half the depth, and in the export."""

import json
import platform
import runpy

import numpy as np
import pytest
from PIL import Image

from edge_fsdil import Classifier
from edge_fsdil.answering import Demands, answers
from edge_fsdil.engines.encoder import reference_encoder, shared_encoder
from edge_fsdil.engines.table import EngineSettings
from edge_fsdil.pictures.crops import Crop, prepare
from pictures import CLASSES, odd_picture, picture, shots
from test_tensorrt import gpu  # noqa: F401

PICTURES = [picture(name, domain, 70) for name in [*CLASSES, "yellow"] for domain in ("day", "night")]
PICTURES += [odd_picture(seed) for seed in range(3)]
IMAGES = np.stack([prepare(each, 32) for each in PICTURES])
INT8_ENGINES = ["onnxruntime", *["openvino"] * (platform.machine() == "x86_64")]


def numbers(predictions):
    return np.array([[each.novelty or 0, *each.probabilities.values()] for each in predictions])


def hard_lesson(classifier):
    """Nothing tells its classes apart."""
    pictures = {name: [odd_picture(10 * at + seed) for seed in range(4)] for at, name in enumerate(CLASSES)}
    classifier.learn("fog", pictures, method="lda", force=True)


def versions_of(classifier):
    """Of every graph, and with heads of other sizes."""
    changes = (
        lambda: None,
        lambda: classifier.correct(PICTURES[6], "green"),
        lambda: classifier.learn("night", shots("night", 4), method="lda", force=True),
        lambda: classifier.add_class("yellow", shots("day", 3, ["yellow"])["yellow"], method="lda", force=True),
        lambda: classifier.learn("dusk", shots("night", 2), method="pgo-ben", epochs=1, force=True),
    )
    return [(change(), classifier.store.version())[1] for change in changes]


@pytest.mark.parametrize("engine", ["onnxruntime", "torch", "tensorrt"])
def test_an_engine_answers_as_numpy_does_whatever_it_held_before(home, request, engine):
    versions, random = versions_of(Classifier(home)), np.random.default_rng(0)
    assert {version.graph for version in versions} == {"half", "whole", "prompted"}
    backbone, reasons = versions[0].backbone, set()
    if engine == "tensorrt":
        request.getfixturevalue("gpu")
    encoder = shared_encoder(backbone, EngineSettings(engine, "fp32", "orin-nano" if engine == "tensorrt" else None))
    seen = [version.see(reference_encoder(backbone).see, IMAGES) for version in versions]
    for at in random.integers(len(versions), size=60):
        some = random.integers(len(IMAGES), size=random.choice([1, 1, 3, 19]))
        thresholds = random.choice([0.4, 1.0, 50.0], len(some)).tolist()
        found = answers(versions[at], encoder, zip(map(Crop, IMAGES[some]), map(Demands, thresholds), strict=True))
        for each, index, threshold in zip(found, some, thresholds, strict=True):
            expected = versions[at].head.judge(*(part[[index]] for part in seen[at]), threshold)
            assert each.prediction.reason == expected.reasons[0]
            assert numbers([each.prediction])[0] == pytest.approx(
                np.r_[expected.novelties, expected.probabilities[0]], rel=2e-3, abs=2e-3
            )
            reasons.add(each.prediction.reason)
    assert {None, "unlike anything taught"} <= reasons


@pytest.mark.parametrize("engine", INT8_ENGINES)
def test_in_int8_no_picture_changes_anothers_answer(tmp_path, tiny_clip, engine):
    classifier = Classifier.create(tmp_path, CLASSES, tiny_clip, engine=engine, precision="int8")
    assert classifier.learn("day", shots("day", 4), epochs=1).activated
    assert (classifier.runtime.engine, classifier.runtime.precision) == (engine, "int8")
    together = classifier.predict(PICTURES)
    assert [each.label for each in together[:6:2]] == CLASSES
    assert numbers(together) == pytest.approx(numbers(map(classifier.predict, PICTURES)), rel=1e-4, abs=1e-5)


def test_it_stops_at_half_the_depth_only_while_every_lesson_allows_it(home):
    classifier = Classifier(home)
    graph, early = lambda: classifier.store.version().graph, classifier.predict(PICTURES)
    assert graph() == "half"
    classifier.correct(PICTURES[-1], "red")
    assert graph() == "whole" and numbers(classifier.predict(PICTURES[:-1])) == pytest.approx(
        numbers(early[:-1]), rel=1e-4
    )
    for change in (
        lambda: hard_lesson(classifier),
        lambda: classifier.name_class("yellow"),
        lambda: classifier.learn("night", shots("night", 2), method="lda"),
        lambda: classifier.learn("day", shots("day", 4, first_seed=9), method="lda", blend=0, force=True),
    ):
        classifier.rollback(1)
        assert graph() == "half"
        change()
        assert graph() == "whole"


def test_a_value_that_is_no_number_is_unknown(home):
    version = Classifier(home).store.version()
    features, patches = version.see(reference_encoder(version.backbone).see, IMAGES[:3:2])
    features[0, 5] = patches[0, 0, 0] = np.nan
    judged = version.head.judge(features, patches)
    assert judged.reasons == ["unlike anything taught", None] and np.isfinite(judged.probabilities).all()


def exported_answers(folder):
    model = runpy.run_path(folder / "classify.py")["Model"](folder)
    return [model.classify(Image.fromarray(each)) for each in PICTURES]


@pytest.mark.parametrize("region", [None, "0.13,0.21,0.7,0.6", [(0.1, 0.2), (0.9, 0.1), (0.8, 0.9), (0.15, 0.8)]])
def test_an_export_with_its_corrections_answers_as_the_product_does(home, tmp_path, region):
    classifier = Classifier(home)
    classifier.set_region(region)
    classifier.site.change_view("default", None, {"least_confidence": {"green": 1.0}, "unknown_threshold": 1.5})
    classifier.learn("night", shots("night", 2), method="lda", force=True)
    assert classifier.correct(PICTURES[6], "blue").fixed
    assert classifier.export(tmp_path / "model", with_corrections=True).left_out == []
    expected = Classifier(home, precision="fp32").predict(PICTURES)  # as the export is
    assert [each.label for each in expected] == [each.label for each in classifier.predict(PICTURES)]
    assert (expected[2].best, expected[2].label, expected[6].label) == ("green", None, "blue")
    for found, own in zip(exported_answers(tmp_path / "model"), expected, strict=True):
        assert (found["label"], found["best"]) == (own.label, own.best)
        assert (found["confidence"], found["novelty"]) == pytest.approx(
            (own.confidence, own.novelty), rel=1e-4, abs=1e-4
        )


def test_an_export_says_what_it_left_out_and_keeps_nothing_of_an_earlier_one(tmp_path, tiny_clip, run):
    classifier, out = Classifier.create(tmp_path / "home", CLASSES, tiny_clip), tmp_path / "model"
    classifier.learn("day", shots("day", 4), method="lda")
    uncorrected = Classifier(classifier.home, precision="fp32").predict(PICTURES[6])
    classifier.correct(PICTURES[6], "blue")
    flags = ("export", "--out", out, "--home", classifier.home)
    assert "It leaves out nothing." in run(*flags, "--with-corrections", "--with-text").out
    assert (out / "text.onnx").exists() and exported_answers(out)[6]["label"] == "blue"
    left_out = run(*flags, "--json").json["left_out"]
    assert left_out == ["1 correction", "the text tower"] == json.loads((out / "model.json").read_text())["left_out"]
    assert not list(out.glob("text.*")) and not np.load(out / "model.npz")["sketches"].any()
    assert exported_answers(out)[6]["confidence"] == pytest.approx(uncorrected.confidence, rel=1e-4)


def test_files_and_a_reused_array_are_answered_in_their_order(home, tmp_path):
    names, buffer = [CLASSES[at] for at in np.random.default_rng(0).integers(3, size=60)], picture("red")

    def pictures():
        for number, name in enumerate(names):
            buffer[...] = picture(name, seed=number)
            Image.fromarray(buffer).save(file := tmp_path / f"{number}.png")
            yield buffer if number % 25 < 5 else file

    assert [each.label for each in Classifier(home).predict(pictures())] == names
