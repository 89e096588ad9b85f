"""An engine that passed its own check, and still cannot tell one home's states apart as FP32 does."""

from dataclasses import replace

import numpy as np
import pytest

from edge_fsdil import Classifier
from edge_fsdil.classifier import classifier, lesson
from edge_fsdil.engines import encoder as tower
from pictures import CLASSES, picture, shots


@pytest.fixture
def int8(monkeypatch):
    """A test double: the FP32 engine under the name INT8, behind a change of the pixels that the test chooses."""
    open_tower, distortion = tower.shared_encoder, {"change": lambda images: images}

    class Rounding:
        def __init__(self, exact):
            self._exact, self.runtime = exact, replace(exact.runtime, precision="int8")

        def __getattr__(self, name):
            return getattr(self._exact, name)

        def ready_for(self, graph):
            return self

        def see(self, prompts, images):
            return self._exact.see(prompts, distortion["change"](images))

        def answer(self, graph, prompts, head, images, thresholds):
            return self._exact.answer(graph, prompts, head, distortion["change"](images), thresholds)

    def opened(backbone, config, *graph):
        exact = open_tower(backbone, replace(config, precision="fp32"), *graph)
        return Rounding(exact) if config.precision == "int8" else exact

    for module in (classifier, lesson):
        monkeypatch.setattr(module, "shared_encoder", opened)
    return distortion


@pytest.mark.parametrize("on_first", [None, print])
def test_a_home_steps_down_for_good_when_fp32_labels_its_shots_otherwise(tmp_path, tiny_dino, int8, notices, on_first):
    int8["change"] = lambda images: np.ascontiguousarray(images[..., ::-1])
    learner = Classifier.create(tmp_path, CLASSES, tiny_dino, precision="int8")
    running = Classifier(tmp_path, precision="int8")
    assert running.runtime.precision == "int8"
    result = learner.learn("day", shots("day", 3), method="lda", on_first=on_first)
    assert result.activated and result.precision == "fp32" and "runs in FP32 from now on" in notices.text
    assert running.runtime.precision == "fp32" and running.predict(picture("red", seed=9)).label == "red"
    assert "differently from FP32" in Classifier(tmp_path).status().stepped_down
    (tmp_path / "fp32-only.txt").unlink()
    assert running.runtime.precision == "int8"


def test_an_engine_that_agrees_stays(home, int8):
    reduced = Classifier(home, precision="int8")
    assert reduced.learn("night", shots("night", 2), method="lda").precision == "int8"
    assert reduced.status().stepped_down is None
