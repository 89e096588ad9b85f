import csv
import io
import json
import pickle
import random
import shutil
from dataclasses import asdict

import pytest
import tomlkit
from PIL import Image
from scipy import stats

from edge_fsdil import Classifier, EdgeFsdilError, Score, Site
from edge_fsdil.cameras.scene import Position
from edge_fsdil.cli import score as command
from edge_fsdil.learning.report import ScoredPicture, ThresholdEffect
from edge_fsdil.measure.plots import plot_score
from edge_fsdil.pictures.frame import MOVED, Frame
from edge_fsdil.site.folder import SiteFolder
from hubs import Frigate
from pictures import contents, picture, shots, write_folder
from scenery import write_yard, yard
from sites import two_bays, write_site


def row(label, answer, confidence=0.9, **more):
    return ScoredPicture(f"{label}.png", label, answer, {answer or more.get("withheld") or "cat": confidence}, **more)


def sheet(data):
    return list(csv.DictReader(io.StringIO(data.removeprefix("\ufeff"))))


def test_counts_with_unknown_apart_a_foreign_label_and_an_empty_class():
    rows = [row("Cat", "cat")] * 6 + [row("cat", None, reason="dark"), row("cat", "prey", 0.55)]
    rows += [row("prey", "cat", 0.7), row("prey", "prey"), row("fox", "cat", 0.85), row("fox", None)]
    found = Score.of(iter(rows), ["cat", "prey", "empty"])

    assert (found.images, found.right, found.wrong, found.unknown, found.accuracy) == (10, 7, 2, 1, 70)
    expected = stats.binomtest(7, 10).proportion_ci(method="wilson")
    assert found.interval == pytest.approx((100 * expected.low, 100 * expected.high), abs=0.01)
    assert found.confusion == {
        "cat": {"cat": 6, "prey": 1},
        "prey": {"cat": 1, "prey": 1},
        "empty": {},
        "fox": {"cat": 1},
    }
    assert (found.per_class, found.foreign, found.reasons) == ({"cat": 75, "prey": 50}, ["fox"], {"dark": 1})
    assert [(own.images, own.unknown, own.accuracy) for own in found.by_label.values()][2:] == [
        (0, 0, None),
        (2, 1, None),
    ]
    assert [(each.label, each.answer) for each in found.mistakes] == [
        ("fox", "cat"),
        ("prey", "cat"),
        ("cat", "prey"),
        ("cat", None),
    ]
    assert found.thresholds["cat"][2:] == [
        ThresholdEffect(0.7, 0, 0),
        ThresholdEffect(0.8, 1, 0),
        ThresholdEffect(0.86, 2, 0),
        ThresholdEffect(0.9, 2, 0),
        ThresholdEffect(0.95, 2, 6),
    ]
    json.dumps(asdict(found), allow_nan=False)
    with pytest.raises(EdgeFsdilError, match="no pictures"):
        Score.of([], ["cat", "prey"])


def test_a_classifier_of_one_class_is_right_to_call_the_others_unknown():
    draw = random.Random(0)
    good, bad = ([round(draw.gauss(mean, 0.3), 1) for _ in range(40)] for mean in (0.7, 1.2))
    rows = [
        row(label, None if each > 1 else "good", novelty=each)
        for label, own in [("good", good), ("cracked", bad)]
        for each in own
    ]
    found = Score.of(rows, ["good"])
    assert found.right == sum(each <= 1 for each in good) + sum(each > 1 for each in bad) < found.images == 80
    assert found.auroc == pytest.approx(100 * stats.mannwhitneyu(bad, good).statistic / 1600, abs=0.01)
    assert len(found.mistakes) == 80 - found.right and found.per_class["cracked"] == 2.5 * sum(each > 1 for each in bad)


def test_a_sites_table_by_camera_and_view_under_a_least_confidence(home, tmp_path, run):
    site = write_site(tmp_path / "site", 0, home)
    (frames := tmp_path / "frames").mkdir()
    for name, seed in (("a", 50), ("=b\x1b[2J", 51)):
        Image.fromarray(two_bays(["red", "green"], seed=seed)).save(frames / f"{name}.png")
    (table := tmp_path / "labels.csv").write_text(
        "frame;view;label\na;left;red\na;right;green\n=b\x1b[2J;left;RED\n=b\x1b[2J;right;blue\n"
    )
    settings = tomlkit.parse((site / "site.toml").read_text())
    settings["cameras"]["=lane"], settings["views"]["right"]["camera"] = {"source": "1"}, "=lane"
    (site / "site.toml").write_text(tomlkit.dumps(settings))
    score = ("score", "--site", site, "--from", frames, "--labels", table)

    found = run(*score, "--json").json
    assert {name: own["accuracy"] for name, own in found["by_camera"].items()} == {"yard": 100, "=lane": 50}
    assert (found["classifier"], found["accuracy"], found["confusion"]["blue"]) == ("bays", 75, {"green": 1})
    assert [(each["name"], each["view"]) for each in found["mistakes"]] == [(str(frames / "=b\x1b[2J.png"), "right")]
    assert list(run(*score, "--camera", "yard", "--json").json["by_view"]) == ["left"]

    shown = run(*score, "--out", tmp_path / "out").out
    assert "75.0% of 4 pictures" in shown and "\\x1b[2J.png, view right: blue, read as green" in shown
    counts = sheet(run(*score, "--csv").out)
    assert counts == sheet((tmp_path / "out/score.csv").read_text())
    assert [(each["name"], each["right"]) for each in counts if each["by"] == "camera"] == [
        ("yard", "2"),
        ("'=lane", "1"),
    ]
    assert [each["read as green"] for each in counts if each["name"] == "blue"] == ["1"]
    assert [each["answer"] for each in sheet((tmp_path / "out/mistakes.csv").read_text())] == ["green"]
    assert Image.open(tmp_path / "out/score.png").width > 1000

    # What the report says that a threshold would cost is what it costs, once it is set.
    cost = next(each for each in found["thresholds"]["green"] if each["wrong_avoided"])
    settings["views"]["right"]["least_confidence"] = {"green": cost["least_confidence"]}
    (site / "site.toml").write_text(tomlkit.dumps(settings))
    strict = Site(site).score(frames, table)["bays"]
    assert (strict.wrong, strict.right) == (0, 3 - cost["right_lost"])
    assert asdict(strict)["thresholds"] == found["thresholds"] and "green" in {
        each.withheld for each in strict.mistakes
    }
    assert Classifier(site, view="right").predict(frames / "=b\x1b[2J.png").label is None
    Classifier(site).rename_class("green", "lime")
    assert Site(site).status().views["right"].rules["least_confidence"] == {"lime": cost["least_confidence"]}


def test_a_folder_that_is_no_class_is_told_apart(home, tmp_path, run):
    folder = write_folder(tmp_path / "pictures", shots("day", 2, ["red"], 50) | {"rde": [picture("red", seed=60)]})
    outcome = run("score", "--home", home, "--from", folder)
    assert "100.0% of 2 pictures" in outcome.out and "no such class: 'rde'" in outcome.err
    assert "leaves out 1 whose label" in outcome.out
    assert f"{folder / 'rde/0.png'}: rde, read as red" in outcome.out


def test_a_thousand_classes_stay_short(tmp_path, capsys):
    names = [f"$[red]{number}$" for number in range(1000)]
    found = Score.of([row(name, names[number - (number > 900)]) for number, name in enumerate(names)], names)
    command._show(found, "Version")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 200 and max(map(len, lines)) < 120 and "$[red]901$  $[red]900$ (1)" in "\n".join(lines)
    plot_score(found, "夜", tmp_path / "score.png")
    assert max(Image.open(tmp_path / "score.png").size) < 3000


def test_each_classifier_of_a_site_gets_its_own_report(home, tmp_path, run):
    site = write_site(tmp_path / "site", 0, home)
    settings = tomlkit.parse((site / "site.toml").read_text())
    settings["views"]["right"]["classifier"] = "../home"
    (site / "site.toml").write_text(tomlkit.dumps(settings))
    Classifier(home).rename_class("green", "=lime")
    frames = write_folder(tmp_path / "frames", {"monday": [two_bays(["red", "green"], seed=50)]})
    (table := tmp_path / "labels.csv").write_text("frame,view,label\n0,left,red\n0,right,=lime\n")
    score = ("score", "--site", site, "--from", frames, "--labels", table)
    found = [(each["classifier"], each["per_class"]) for each in run(*score, "--json").lines]
    assert found == [("bays", {"red": 100}), ("../home", {"=lime": 100})]
    assert [each["read as =lime"] for each in sheet(run(*score, "--csv").out) if each["name"] == "'=lime"] == ["1"]
    assert "No row of" in run(*score, "--view", "left", "--classifier", "../home", expect=1).err


def test_a_moved_camera_is_scored_as_it_would_be_watched_and_nothing_is_stored(home, tmp_path):
    shutil.copytree(home, (site := write_yard(tmp_path / "site")) / "signs")
    frames = write_folder(tmp_path / "frames", {"monday": [yard("red"), yard("green", x=8), yard("red", x=30)]})
    (table := tmp_path / "labels.csv").write_text("frame,view,label\n0,sign,red\n1,sign,green\n2,sign,red\n")
    lenient, before = Site(site, unknown_threshold=1e9), contents(site)
    assert Site(site).score(frames, table)["signs"].per_class["green"] == 0 and contents(site) == before
    Position(SiteFolder(site, {}).setup().scene("yard"), "yard").steady(Frame.of(yard(), 0, 0))
    found = lenient.score(frames, table)["signs"]
    assert (found.right, found.reasons) == (2, {MOVED: 1})
    gate, moved = lenient.classifier(), yard("green", x=8)
    assert gate.score({"green": [moved]}).right == 1 and gate.explain(moved).prediction.label == "green"
    far = gate.predict(yard(x=30))
    assert far.reason == MOVED and gate.explain(yard(x=30)).prediction == far
    assert pickle.loads(pickle.dumps(gate.framing)).scene.is_known()  # a lesson's second phase runs in a child
    done = gate.correct(yard(x=30), far.best)
    assert (done.was, done.now, done.fixed, done.reason) == (None, None, False, MOVED)


def test_frigates_recordings_are_scored_by_their_times(home, tmp_path, run):
    (table := tmp_path / "times.csv").write_text("frame,view,label\n1772000000,gate,red\n1772000060,gate,red\n")
    assert "--from" in run("score", "--home", home, "--labels", table, expect=2).err
    with Frigate() as frigate:
        frigate.recordings = {1_772_000_000: "red", 1_772_000_060: "green"}
        view = '[views.gate]\ncamera="yard"\nclassifier="home"\nunknown_threshold=1e9\n'
        (tmp_path / "site.toml").write_text(f'[cameras.yard]\nsource="{frigate.source}/yard"\n{view}')
        found = run("score", "--site", tmp_path, "--labels", table, "--json").json
    assert found["confusion"]["red"] == {"red": 1, "green": 1} and found["mistakes"][0]["name"].startswith("2026-02-2")
