"""What leaves the device: no correction, and no mean of one or two shots."""

import numpy as np
import pytest

from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.classifier.transfer import without_lone_shots
from edge_fsdil.core.arrays import normalize
from edge_fsdil.pictures.crops import prepare
from edge_fsdil.versions.file import is_coherent
from edge_fsdil.versions.store import Home
from pictures import CLASSES, picture, shots


def test_an_export_and_a_fleets_version_are_as_if_the_lone_shots_had_not_been(home, tmp_path, notices):
    classifier, before = Classifier(home), Home(home).active()
    assert without_lone_shots(before).lessons == before.lessons and not notices.text
    classifier.export(tmp_path / "before")
    classifier.correct(picture("yellow"), "green")
    classifier.learn("night", shots("night", 2), method="lda", force=True)
    shared = without_lone_shots(Home(home).active())
    assert is_coherent(shared) and not shared.corrections and "'night', 'day'" in notices.text
    assert [lesson.ids for lesson in shared.lessons] == [before.lessons[0].ids]

    classifier.export(tmp_path / "after")
    old, new = (dict(np.load(tmp_path / name / "model.npz")) for name in ("before", "after"))
    assert old.keys() == new.keys() and all(np.array_equal(old[name], new[name]) for name in old)


def test_a_class_of_lone_shots_alone_stops_an_export_until_it_has_three_and_then_goes_as_their_mean(home, tmp_path):
    classifier, copies = Classifier(home), []
    classifier.store.name_class("yellow")
    for seed in range(4):
        classifier.learn("day", shots("day", 1, ["yellow"], seed), method="lda", force=True)
        if seed < 2:
            with pytest.raises(EdgeFsdilError, match="'yellow' is one or two shots"):
                classifier.export(tmp_path / "model")
        else:
            copies.append(np.vstack([lesson.means for lesson in without_lone_shots(Home(home).active()).lessons[1:]]))
    own = np.vstack([lesson.means for lesson in Home(home).active().lessons[1:4]])
    assert not (tmp_path / "model").exists() and np.array_equal(*copies), "two copies differ by no shot"
    assert np.allclose(copies[0], own.mean(axis=0), atol=1e-6) and len(copies[0]) == 3


@pytest.mark.parametrize("names", [CLASSES[:1], CLASSES])
@pytest.mark.parametrize("count", [1, 2, 3, 4, 9])
def test_a_fifth_of_how_each_shot_differs_from_its_mean_is_never_kept(home, names, count):
    classifier, pictures = Classifier(home), shots("night", count, names)
    classifier.learn("night", pictures, method="lda", force=True)
    version, images = Home(home).active(), np.stack([prepare(each, 32) for own in pictures.values() for each in own])
    lesson = version.lessons[-1]
    deviations = version.see(classifier.store.encoder(version).see, images)[0] - lesson.means.repeat(count, axis=0)
    for span in version.spans:
        revealed = np.square(normalize(deviations[:, span]) @ normalize(lesson.axes[:, span]).T).sum(axis=1)
        assert revealed.max() < 0.81
