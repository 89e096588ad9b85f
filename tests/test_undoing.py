"""Going back says what it takes away, and takes nothing else."""

import pytest

from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.classifier.lesson import Lesson
from edge_fsdil.pictures.crops import Crop
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.teaching.held import HeldPicture, HeldPictures
from edge_fsdil.teaching.lesson_job import LessonJob
from edge_fsdil.versions import store
from edge_fsdil.watching.states import StateTable
from pictures import CLASSES, odd_picture, picture, shots
from sites import write_site


def held_in(home):
    return HeldPictures(StateTable(SiteFolder(home, {})))


def shot(held, label, seed=0):
    size = held.table.versions["default"].backbone.image_size
    return HeldPicture(
        "default", "default", label, 0, None, picture(label if label in CLASSES else "red", seed=seed)[:size, :size]
    )


def test_a_pinned_version_stays_and_a_rollback_counts_what_goes(home, run, monkeypatch):
    monkeypatch.setattr(store, "KEPT_VERSIONS", 1)
    classifier = Classifier(home)
    for seed in range(6):
        classifier.correct(odd_picture(seed), "red")
        if seed == 1:
            assert "pinned" in run("history", "--home", home, "--pin", 3).out
    assert [info.version for info in classifier.history()] == [0, 1, 3, 6, 7]
    assert "correct to 'red'" in run("history", "--home", home).out
    assert run("rollback", "--home", home, "--json").json["taken_away"] == ["1 correction"]
    assert "takes away 3 corrections. `edge-fsdil rollback 6`" in run("rollback", "--home", home).out
    assert "2 corrections, 18 shots, the domain 'day'" in run("rollback", "--home", home, 0).out
    assert "pinned" not in run("history", "--home", home, "--unpin", 3).out


def test_shots_of_a_class_outlast_a_rollback_past_it(home):
    (classifier := Classifier(home)).name_class("grey")
    (held := held_in(home)).add_shots([shot(held, "grey"), shot(held, "red")])
    for version, labels in ((1, ["red"]), (2, ["red", "grey"])):
        classifier.rollback(version)
        held.table.follow()
        assert [each.label for each in held.shots] == labels


@pytest.mark.parametrize(
    ("changes", "counts"),
    [({0: "blue"}, [[1, 2, 3]]), ({0: None}, [[1, 2, 2]]), (dict.fromkeys(range(6)), [])],
)
def test_shots_that_change_during_their_lesson_are_learned_as_they_end_up(home, changes, counts):
    (held := held_in(home)).add_shots([shot(held, label, 60 + seed) for label in CLASSES for seed in range(2)])
    job, taken = LessonJob(home, held), held.shots
    with held.table.lock:  # which the lesson needs at its end
        job.start(Classifier(home), Lesson("day", method="lda", force=True))
        held.drop({taken[at].id for at in changes})
        held.add_shots([HeldPicture(**vars(taken[at]) | {"label": label}) for at, label in changes.items() if label])
        job.follow_change([taken[at].id for at in changes])
        later = held.add_shots([shot(held, "red", 99)])
    job._thread.join()
    assert [lesson.pictures.tolist() for lesson in Classifier(home).store.version().lessons[1:]] == counts
    assert [each.id for each in held.shots] == [later[0].id] and job.latest.status == "done"


def test_a_picture_stays_while_it_is_corrected(home):
    held = held_in(home)
    reading = held.table.unavailable(held.table.setup.view(None))
    reading = type(reading)(**vars(reading) | {"crop": Crop(shot(held, "red").content)})
    kept, other = held.add_recent(reading), held.add_recent(reading)
    held.keep(kept.id)
    for _ in range(10):
        held.add_recent(reading)
    assert held.find([kept.id, other.id]) == [kept]


def test_one_moved_view_of_several_asks_to_be_taught_again(home, tmp_path):
    site = write_site(tmp_path / "site", 0, home)
    left, right = (Classifier(site, view=view) for view in ("left", "right"))
    for classifier in (left, right):
        classifier.learn("day", shots("day", 1), method="lda", force=True)
    assert left.status().stale_domains == [] and left.set_region("0.1,0,0.4,1").stale_domains == ["day"]
    left.learn("day", shots("day", 1), method="lda", force=True)
    assert left.status().stale_domains == []


def test_no_new_class_is_named_like_a_state(home, tmp_path):
    classifier = Classifier(home)
    for name_it in (
        classifier.name_class,
        lambda name: classifier.rename_class("red", name),
        lambda name: classifier.add_class(name, [picture("red")]),
        lambda name: Classifier.create(tmp_path / "new", ["a", name]),
    ):
        with pytest.raises(EdgeFsdilError, match="cannot tell"):
            name_it(" Unknown")
