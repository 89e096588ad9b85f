"""A lesson's answers to its own shots, and the labels that they cast doubt on."""

import pytest

from camera import wait_for
from edge_fsdil import Classifier
from edge_fsdil.classifier.classifier import ConflictError
from edge_fsdil.classifier.lesson import Lesson
from edge_fsdil.pictures.crops import prepare
from edge_fsdil.teaching.held import HeldPicture, HeldPictures
from edge_fsdil.teaching.lesson_job import LessonJob
from edge_fsdil.watching.states import StateTable
from pictures import picture, shots, write_folder


def with_a_slip():
    night = shots("night", 6)
    night["red"][2] = picture("green", "night", 77)
    return night


def test_learn_names_the_file_with_the_wrong_label_and_stores_no_name(home, tmp_path, run):
    folder = write_folder(tmp_path / "shots", with_a_slip())
    done = run("learn", "--domain", "night", "--from", folder, "--method", "lda", "--home", home, "--json")
    assert f"Check {folder / 'red/2.png'}: it is labelled 'red', and looks like 'green'" in done.err
    assert [(shot["name"], shot["answer"]) for shot in done.json["suspects"]] == [(str(folder / "red/2.png"), "green")]
    assert len(done.json["answers"]) == 18 and done.json["report"]["confusion"]["red"] == {"red": 5, "green": 1}
    assert all(b"2.png" not in file.read_bytes() for file in home.rglob("*.safetensors"))


@pytest.mark.parametrize(("label", "counts"), [("lime", [5, 7, 6]), (None, [5, 6, 6])])
def test_the_pages_lesson_is_learned_again_in_its_place_with_a_suspect_put_right(home, label, counts):
    classifier = Classifier(home)
    job = LessonJob(home, held := HeldPictures(StateTable(classifier.site)))
    night = [(name, prepare(each, 32)) for name, own in with_a_slip().items() for each in own]
    slip = held.add_shots([HeldPicture("default", "default", name, 0, None, pixels) for name, pixels in night])[2]
    job.start(classifier, Lesson("night", method="lda"))
    wait_for(lambda: not job.is_running())
    assert [shot.name for shot in job.latest.results["default"].suspects] == [str(slip.id)]
    assert held.shots == [] and job.suspect(slip.id).label == "red"

    classifier.rename_class("green", "lime")
    classifier.rollback(1)
    with pytest.raises(ConflictError, match="has changed"):
        job.amend({slip.id: label})
    classifier.rollback(3)
    job.amend({slip.id: label})
    wait_for(lambda: not job.is_running())
    assert (job.latest.results["default"].suspects, held.shots) == ([], [])
    assert [lesson.counts.tolist() for lesson in classifier.store.version().lessons] == [[6, 6, 6], counts]
    with pytest.raises(ConflictError, match="gone"):
        job.suspect(slip.id)
