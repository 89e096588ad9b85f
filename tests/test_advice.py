"""Figures that can be believed, and the steps that they suggest."""

import shlex
from dataclasses import replace

import numpy as np

from camera import wait_for
from edge_fsdil import Classifier
from edge_fsdil.pictures.crops import Crop, prepare
from edge_fsdil.teaching.held import HeldPictures
from edge_fsdil.watching import feeds
from edge_fsdil.watching.states import StateTable
from pictures import CLASSES, odd_picture, picture, shots, write_folder
from scenery import yard


def take(run, step):
    return run(*shlex.split(step["command"])[1:])


def test_history_has_the_figures_that_learn_printed(home, tmp_path, run):
    check = shots("night", 5, first_seed=50)
    check["red"][3] = picture("blue", "night", 99)
    learn = "learn", "--home", home, "--domain", "night", "--method", "lda", "--json"
    folders = (write_folder(tmp_path / name, own) for name, own in (("a", shots("night", 4)), ("b", check)))
    done = run(*learn, "--from", next(folders), "--check", next(folders)).json
    kept = run("history", "--home", home, "--json").json["versions"][-1]
    assert (kept["before"], kept["after"]) == (done["before"], done["after"]) and 80 < done["after"] < 100
    assert run("score", "--home", home, "--from", tmp_path / "b", "--json").json["accuracy"] == done["after"]


def test_left_over_pictures_of_the_same_scene_give_no_accuracy(tmp_path, tiny_dino, run):
    folder = write_folder(tmp_path / "a", {name: [yard(name, seed=seed) for seed in range(6)] for name in CLASSES})
    flags = "--backbone", tiny_dino, "--method", "lda", "--shots", 3, "--force", "--json"
    done = run("learn", "--home", tmp_path / "home", "--domain", "day", "--from", folder, *flags).json
    assert (done["after"], done["checked_images"]) == (None, 0)


def test_a_burst_is_judged_whole_and_cannot_vouch_for_itself(home):
    def burst(name, minute):
        return [
            Crop(prepare(picture(name, "night", 10 * minute + at), 32), time=60 * minute + at / 4) for at in range(4)
        ]

    once = Classifier(home).learn("night", {"red": burst("red", 1), "blue": burst("blue", 2)}, method="lda")
    assert once.report is None and "Show each again" in once.advice[0].text
    Classifier(home).rollback()
    taps = {"red": burst("red", 1) + burst("blue", 3) + burst("red", 4), "blue": burst("blue", 2) + burst("blue", 5)}
    result = Classifier(home).learn("night", taps, method="lda")
    assert (result.report.right, result.report.images) == (4, 5)
    assert [shot.name for shot in result.suspects] == [f"shot {number} of 'red'" for number in (5, 6, 7, 8)]


def test_a_lesson_that_fails_on_its_own_shots_says_so_and_blames_no_label(tmp_path, tiny_dino):
    pictures = {name: [odd_picture(10 * at + seed) for seed in range(6)] for at, name in enumerate(CLASSES)}
    result = Classifier.create(tmp_path, CLASSES, tiny_dino).learn("day", pictures, method="lda")
    assert "fails on its own shots" in result.cautions[0] and result.suspects == [] and result.advice


def test_score_advises_a_new_domain_and_its_command_teaches_it(home, tmp_path, run):
    night = write_folder(tmp_path / "the night's", shots("night", 4))
    score = "score", "--home", home, "--from", night
    step = run(*score, "--json").json["advice"][0]
    assert step["kind"] == "domain" and step["command"] in run(*score).out
    take(run, step)
    assert run(*score, "--json").json.items() >= {"accuracy": 100, "advice": []}.items()


def test_score_advises_more_shots_and_a_threshold_that_does_what_it_says(home, tmp_path, run):
    pictures = shots("day", 4, first_seed=50)
    pictures["blue"] += [
        (0.7 * picture("red", seed=seed) + 0.3 * picture("blue", seed=seed)).astype(np.uint8) for seed in range(3)
    ]
    (classifier := Classifier(home)).site.set_setting("unknown_threshold", 1e9)
    classifier.rename_class("red", "-red; $x")
    pictures["-red; $x"] = pictures.pop("red")
    score = "score", "--home", home, "--from", write_folder(tmp_path / "a", pictures), "--json"
    before = run(*score).json
    assert [(step["kind"], step["label"]) for step in before["advice"]] == [
        ("shots", "blue"),
        ("threshold", "-red; $x"),
    ]
    take(run, before["advice"][1])
    after = run(*score).json
    assert (before["wrong"], after["wrong"], after["unknown"]) == (3, 0, 3)
    assert [step["kind"] for step in after["advice"]] == ["shots"], "a step that was taken is not advised again"
    run("classes", "threshold", "--home", home, "--", "-red; $x", 0)
    assert run(*score).json["wrong"] == 3


def test_a_correction_that_a_least_confidence_hides_is_not_called_one(home, tmp_path, run):
    (classifier := Classifier(home)).set_least_confidence("red", 1)
    done = classifier.correct(odd_picture(0), "red")
    assert (done.fixed, done.now, done.reason) == (False, None, "below its least confidence")


def test_a_merge_is_checked_on_pictures_and_names_its_file(home, tmp_path, run):
    (other := Classifier.load(tmp_path / "other", _saved(Classifier(home), tmp_path / "start"))).learn(
        "night", shots("night", 4), method="lda"
    )
    check = write_folder(tmp_path / "check", shots("night", 3, first_seed=50))
    done = run("merge", _saved(other, tmp_path / "north.fsdil"), "--home", home, "--check", check, "--json").json
    assert (done["before"], done["after"]) == (0, 100)
    assert Classifier(home).history()[-1].sender == "north.fsdil"


def _saved(classifier, file):
    classifier.save(file)
    return file


def test_it_asks_about_its_newest_doubts_until_its_next_lesson(home):
    classifier = Classifier(home)
    held = HeldPictures(table := StateTable(classifier.site))
    prediction, blank = classifier.predict(picture("red")), table.unavailable(classifier.require_view())
    for at in range(40):
        found = replace(prediction, confidence=0.6 if at % 2 else 0.9)
        table.record(replace(blank, time=10 * at, crop=Crop(prepare(odd_picture(at), 32)), prediction=found))
    assert [each.time for each in held.newest("unsure", None)] == list(range(250, 400, 20))
    classifier.correct(odd_picture(0), "red")
    table.follow()
    assert len(held.newest("unsure", None)) == 8
    classifier.learn("night", shots("night", 2), method="lda")
    table.follow()
    assert held.newest("unsure", None) == []


def test_an_engine_that_fails_in_any_way_says_so(home, monkeypatch):
    opener = feeds.Judges(StateTable(Classifier(home).site))
    monkeypatch.setattr("edge_fsdil.classifier.classifier.shared_encoder", lambda *_: 1 / 0)
    assert opener.get("default", home) is None
    assert "ZeroDivisionError" in str(wait_for(lambda: opener.troubles.get("default"))) and not opener.is_opening(
        "default"
    )
