"""Lessons in two phases, corrections, and the service's job that runs them."""

import io
import os
import signal
from collections import defaultdict

import numpy as np
import pytest
from PIL import Image

from camera import wait_for
from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.classifier.classifier import ConflictError
from edge_fsdil.classifier.lesson import Lesson
from edge_fsdil.learning import guard
from edge_fsdil.pictures.crops import prepare
from edge_fsdil.prompts.pgo_ben import PgoBen
from edge_fsdil.teaching.held import HeldPicture, HeldPictures
from edge_fsdil.teaching.lesson_job import LessonJob
from edge_fsdil.versions.store import Home
from edge_fsdil.versions.version import Origin
from edge_fsdil.watching.states import StateTable
from edge_fsdil.workbench.workbench import Workbench
from pictures import CLASSES, picture, shots, write_folder


def counts(home):
    """The pictures of each class in each domain, corrections included."""
    version, found = Home(home).active(), defaultdict(lambda: np.zeros(3, int))
    for lesson in version.lessons:
        found[lesson.domain][lesson.class_ids] += lesson.pictures
    for point in version.corrections:
        found[point.domain][point.class_id] += 1
    return {domain: own.tolist() for domain, own in found.items()}


def ended(job):
    wait_for(lambda: not job.is_running(), 200)
    return job.latest


def test_the_sums_answer_first_and_one_rollback_undoes_the_lesson(home, gaining):
    classifier, seen = Classifier(home), []

    def on_first(result):
        seen.append((result.method, result.version, classifier.predict(picture("blue", "night", 9)).best))

    result = classifier.learn("night", shots("night", 3), epochs=1, on_first=on_first)
    assert seen == [("lda", 2, "blue")] and (result.method, result.version, result.activated) == ("pgo-lda", 3, True)
    assert counts(home) == {"day": [6, 6, 6], "night": [3, 3, 3]}
    assert classifier.rollback().version == 1


@pytest.mark.parametrize(("method", "first_versions"), [("pgo-lda", 1), ("pgo-ben", 0)])
def test_corrections_made_while_prompts_are_trained_are_kept(home, gaining, method, first_versions):
    def meanwhile():
        other = Classifier(home)
        other.correct(picture("red", seed=50), "red", domain="day")
        other.rename_class("blue", "navy")
        other.correct(picture("blue", seed=51), "navy", domain="day")

    pending, classifier = [meanwhile], Classifier(home)

    def progress(stage, *_):
        if stage == "Learning" and pending:
            pending.pop()()

    heard = []
    result = classifier.learn(
        "night", shots("night", 3), method=method, epochs=1, progress=progress, on_first=heard.append
    )
    assert len(heard) == first_versions
    assert result.activated and result.method == method and classifier.status().classes[2] == "navy"
    assert counts(home) == {"day": [7, 6, 7], "night": [3, 3, 3]}
    assert [classifier.rollback().version for _ in range(4)][2:] == [result.version, 1]


def test_a_rollback_between_the_phases_stands(home, gaining):
    classifier = Classifier(home)
    classifier.learn("night", shots("night", 2), epochs=1, on_first=lambda _: classifier.rollback())
    assert classifier.status().version == 1


def test_trained_prompts_are_tried_on_shots_that_they_did_not_see_and_need_a_gain(home, monkeypatch):
    monkeypatch.setattr("edge_fsdil.versions.version.are_plain", lambda *_: False)
    train, seen = PgoBen.train, []
    monkeypatch.setattr(PgoBen, "train", lambda self: seen.append({*self.lesson.places.tolist()}) or train(self))
    result = Classifier(home).learn("night", shots("night", 4), epochs=1, blend=1)  # which leaves them no say
    assert (result.method, result.version) == ("lda", 2)
    assert len(seen) == 2 and not seen[0] & seen[1] and len(seen[0] | seen[1]) == 12


def test_a_lesson_that_stops_early_trains_no_prompts(home, monkeypatch):
    monkeypatch.delattr(PgoBen, "train")
    classifier = Classifier(home)
    assert classifier.learn("night", shots("night", 4)).method == "lda" and classifier.store.version().stops_early


@pytest.mark.parametrize(("after", "gains"), [([0.9, 0.6], True), ([0.62, 0.6], False), ([0.999, 0.49], False)])
def test_a_gain_is_a_clearly_lower_loss_with_no_fewer_right(after, gains):
    before, after = (np.stack([own, 1 - np.array(own)], axis=1)[:, None] for own in ([0.6, 0.6], after))
    assert (guard.lack_of_gain(before, after, np.zeros(2, int)) is None) == gains


@pytest.mark.parametrize(
    ("found", "words"),
    [({"after": 50.0}, "50.0%"), ({"objections": ("It collapses.",)}, "collapses"), ({"costs": {"day": 0.5}}, "'day'")],
)
def test_a_gain_is_not_enough_if_an_earlier_domain_or_the_check_loses(found, words):
    plain = {"after": 80.0, "costs": {"day": 0.0}}
    assert guard.shortcoming(Origin("learn", **plain), Origin("learn", **plain)) is None
    assert words in guard.shortcoming(Origin("learn", **plain | found), Origin("learn", **plain))


def test_the_first_version_has_its_figures_and_no_picture_is_read_twice(home, monkeypatch, gaining):
    see, read, firsts = Workbench.see, [], []
    monkeypatch.setattr(Workbench, "see", lambda *given: read.extend(map(bytes, given[-1])) or see(*given))
    result = Classifier(home).learn(
        "night",
        shots("night", 2),
        check=shots("night", 10, first_seed=20),
        epochs=1,
        on_first=lambda first: firsts.append((first.checked_images, len(read))),
    )
    views_and_strangers = 4 * 6 + 16
    assert firsts == [(30, views_and_strangers + 30)] and (result.method, result.checked_images) == ("pgo-lda", 30)
    assert len(read) == len(set(read)) == views_and_strangers + 30


def test_a_version_that_its_held_out_pictures_speak_against_never_answers(home, monkeypatch):
    monkeypatch.setattr(guard, "check_held_out", lambda draft, pictures, *_: ["It falls."] * (len(pictures) > 8))
    classifier, firsts, check = Classifier(home), [], shots("night", 4, first_seed=20)
    result = classifier.learn("night", shots("night", 2), check=check, method="lda", on_first=firsts.append)
    assert not firsts and (result.activated, result.objections) == (False, ["It falls."])
    assert classifier.status().version == 1


def test_unknown_is_never_right(home):
    """In `score`, in the accuracies of a lesson, and so in its guard."""
    lenient, strict = Classifier(home, unknown_threshold=1e9), Classifier(home, unknown_threshold=1e-9)
    fresh = shots("day", 4, first_seed=50)
    assert (lenient.score(fresh).accuracy, strict.score(fresh).accuracy) == (100, 0)
    result = strict.learn("day", shots("day", 2, first_seed=70), check=fresh, method="lda")
    assert (result.before, result.after) == (0, 0)
    pictures = [*fresh["red"], *fresh["green"], *fresh["blue"]]
    all_but_one = sorted(found.novelty for found in lenient.predict(pictures))[-2:]
    some = Classifier(home, unknown_threshold=sum(all_but_one) / 2)
    assert some.score(fresh).accuracy == some.learn("dusk", shots("day", 1), check=fresh, method="lda").before == 91.67


def test_a_fresh_start_replaces_a_first_lesson_that_was_swapped(tmp_path, tiny_dino):
    right = shots("day", 3)
    classifier = Classifier.create(tmp_path, CLASSES, tiny_dino)
    classifier.learn("day", right | {"red": right["green"], "green": right["red"]}, method="lda")
    assert not classifier.learn("day", right, method="lda").activated
    assert classifier.learn("day", right, method="lda", afresh=True).activated
    assert classifier.predict(picture("red", seed=9)).label == "red" and counts(tmp_path) == {"day": [3, 3, 3]}
    assert classifier.rollback().version == 1


def test_a_stacked_array_is_learned_and_a_condition_has_one_spelling(home):
    stacked = {name: np.stack(own) for name, own in shots("day", 2, first_seed=30).items()}
    result = Classifier(home).learn("Day", stacked, method="lda")
    assert (result.images, result.domain, Classifier(home).status().domains) == (6, "day", ["day"])


def test_a_correction_is_a_version_that_rollback_undoes(home):
    classifier, odd = Classifier(home), picture("yellow")
    classifier.learn("night", shots("night", 3), method="lda")
    before = classifier.predict(odd)
    label = min(before.probabilities, key=before.probabilities.get)
    done = classifier.correct(odd, label.upper())
    assert (done.version, done.parent, done.label, done.was) == (3, 2, label, before.label)
    assert done.fixed and classifier.predict(odd).label == label
    assert classifier.correct(picture("red", "night", 8), "red").domain == "night"
    assert classifier.correct(picture("red", "day", 8), "red").domain == "day"
    assert classifier.correct(picture("red", "day", 9), "red", domain="NIGHT").domain == "night"
    classifier.rollback(3)
    assert classifier.rollback().version == 2 and classifier.predict(odd) == before
    with pytest.raises(EdgeFsdilError, match="Unknown class 'pink'"):
        classifier.correct(odd, "pink")


def test_the_command_corrects_from_a_file_a_camera_and_a_view_of_a_site(home, tmp_path, camera, run):
    Image.fromarray(np.hstack([picture("red"), picture("green")])).save(file := tmp_path / "frame.png")
    assert f"rollback --home {home}` undoes it" in run("correct", "red", file, "--home", home, "--domain", "dusk").out
    assert run("correct", "red", "--camera", camera.url, "--home", home, "--json").json["now"] == "red"
    assert "Unknown class" in run("correct", "pink", "--home", home, expect=1).err
    (tmp_path / "site.toml").write_text(
        f'''cameras.yard = {{ source = "{camera.url}", warmup = 0 }}
        views.left = {{ camera = "yard", classifier = "home", region = [0, 0, 0.5, 1] }}
        views.right = {{ camera = "yard", classifier = "home", region = [0.5, 0, 0.5, 1] }}'''
    )
    assert "Name the view" in run("correct", "red", "--site", tmp_path, expect=1).err
    assert run("correct", "green", file, "--site", tmp_path, "--view", "right", "--json").json["was"] == "green"
    assert run("correct", "red", "--site", tmp_path, "--view", "left", "--json").json["version"] == 5


def test_a_folder_with_splits_is_learned_from_one_and_checked_on_the_other(home, tmp_path):
    write_folder(tmp_path / "export/Train", shots("night", 2))
    write_folder(tmp_path / "export/valid", shots("night", 1, first_seed=9))
    result = Classifier(home).learn("night", tmp_path / "export", method="lda")
    assert (result.images, result.checked_images, Classifier(home).score(tmp_path / "export").images) == (6, 3, 3)


def test_a_class_without_pictures_is_taught_later(home):
    classifier = Classifier(home)
    assert classifier.name_class("yellow").classes == [*CLASSES, "yellow"]
    assert classifier.predict(picture("red", seed=9)).label == "red"
    assert classifier.correct(picture("yellow"), "yellow").fixed


def test_predict_takes_a_batch_and_bytes_and_a_region(home):
    classifier, pictures = Classifier(home), [picture(name, seed=9) for name in CLASSES * 12]
    for batch in (pictures, np.stack(pictures), iter(pictures)):
        assert [found.label for found in classifier.predict(batch)] == CLASSES * 12
    assert classifier.predict([]) == []
    Image.fromarray(np.hstack(pictures[:3])).save(file := io.BytesIO(), "JPEG")
    assert classifier.predict(file.getvalue(), region=(1 / 3, 0, 1 / 3, 1)).best == "green"
    assert classifier.predict([file.getvalue()], region=[[0.67, 0], [1, 0], [1, 1], [0.67, 1]])[0].best == "blue"
    with pytest.raises(EdgeFsdilError, match="not a box"):
        classifier.predict(pictures[0], region=(0, 0, 2, 2))


@pytest.fixture
def taught(home):
    """A classifier, and the page's pictures with two shots of each class at night."""
    classifier = Classifier(home)
    held = HeldPictures(StateTable(classifier.site))
    night = [(name, prepare(each, 32)) for name, own in shots("night", 2).items() for each in own]
    held.add_shots([HeldPicture("default", "default", name, 0, None, pixels) for name, pixels in night])
    return classifier, held


def refining(classifier, held):
    (job := LessonJob(classifier.home, held)).start(classifier, Lesson("night", settings={"epochs": 10_000}))
    wait_for(lambda: job.latest.phase == "refining")
    return job


def test_the_job_reports_a_crash_as_it_was_and_a_second_try_counts_no_shot_twice(home, taught):
    job, (classifier, held) = refining(*taught), taught
    with pytest.raises(ConflictError):
        job.start(classifier, Lesson("night"))
    assert (job.latest.results["default"].version, classifier.status().version) == (2, 2)
    os.kill(job._child.pid, signal.SIGSEGV)
    failed = ended(job)
    assert failed.status == "failed" and "Segmentation fault" in failed.error and "memory" not in failed.error
    assert len(held.shots) == 6

    job.start(classifier, Lesson("night", settings={"epochs": 1}))
    assert (ended(job).status, job.latest.results["default"].activated, held.shots) == ("done", True, [])
    assert counts(home)["night"] == [2, 2, 2] and classifier.rollback().version == 1
    assert LessonJob(home, held).latest.status == "idle"


def test_the_job_can_skip_the_prompts(taught):
    (job := refining(*taught)).skip()
    assert (ended(job).status, taught[1].shots, taught[0].status().domains) == ("done", [], ["day", "night"])


def test_after_a_restart_the_job_tells_of_the_lesson_that_was_cut_short(home, taught, notices):
    refining(*taught).close()
    told = LessonJob(home, taught[1]).latest
    assert told.lost and told.status == "failed" and "'night'" in told.error and "is kept" in told.error
    assert "memory" not in notices.text and LessonJob(home, taught[1]).latest.status == "idle"
