"""Every way to a label ends in the same one."""

import numpy as np
import pytest
from PIL import Image

from edge_fsdil import Classifier, Site
from edge_fsdil.answering import BELOW_LEAST, Demands, answers
from edge_fsdil.head.head import UNLIKE
from edge_fsdil.pictures.frame import TORN
from pictures import picture
from sites import record


def test_a_doubt_comes_before_the_heads_reason_and_that_before_a_least_confidence(home):
    classifier = Classifier(home)
    version = classifier.store.version()
    crop = classifier.framing.crop(picture("red", seed=9), version.cut)
    sure = classifier.predict(crop).confidence
    cases = [
        (crop._replace(doubt=TORN), Demands(1e-9, {"red": 1}), TORN),
        (crop, Demands(1e-9, {"red": 1}), UNLIKE),
        (crop, Demands(1, {"Red": 1}), BELOW_LEAST),
        (crop, Demands(1, {"rde": 1}), BELOW_LEAST),
        (crop, Demands(1, {"Red": sure}), None),
        (crop, Demands(1, {"blue": 1}), None),
    ]
    for own, demands, reason in cases:
        found = next(answers(version, classifier.store.encoder(version), [(own, demands)])).prediction
        assert (found.reason, found.label) == (reason, None if reason else "red")
        assert found.withheld == ("red" if reason == BELOW_LEAST else None)


@pytest.mark.parametrize(("settings", "reason"), [({"least_confidence": {"red": 1}}, BELOW_LEAST), ({}, None)])
def test_predict_explain_score_correct_and_the_frame_loop_agree(home, tmp_path, settings, reason):
    Image.fromarray(picture("red", seed=9)).save(file := tmp_path / "red.png")
    classifier = Classifier(home, **settings)
    found = classifier.predict(file)
    assert found.reason == reason
    assert classifier.explain(file).prediction == found == next(Site(home, **settings).play(file)).prediction
    assert classifier.score({"red": [file]}).reasons == ({reason: 1} if reason else {})
    done = classifier.correct(file, "red")
    assert (done.was, done.now) == (found.label, classifier.predict(file).label)


def test_a_least_confidence_is_no_drift(home, tmp_path):
    film = record(tmp_path / "red.mkv", np.stack([picture("red", seed=9)] * 5))
    withheld = list(Site(home, drift_after=0.1, least_confidence={"red": 1}).play(film))
    assert withheld[-1].reason == BELOW_LEAST and not withheld[-1].drift
    assert list(Site(home, drift_after=0.1, unknown_threshold=1e-9).play(film))[-1].drift
