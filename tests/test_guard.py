from dataclasses import replace

import numpy as np
import pytest

from edge_fsdil import Classifier
from edge_fsdil.head.vote import Linear
from edge_fsdil.learning import guard
from edge_fsdil.prompts import methods
from edge_fsdil.versions.store import Home
from edge_fsdil.workbench.shots import Shots
from pictures import picture, shots, write_folder


def swapped():
    night = shots("night", 4)
    return night | {"red": night["blue"], "blue": night["red"]}


def test_swapped_labels_are_named_and_stored_but_not_activated(home, tmp_path, run):
    command = (
        "learn",
        "--domain",
        "night",
        "--from",
        write_folder(tmp_path / "shots", swapped()),
        "--method",
        "lda",
        "--home",
        home,
        "--json",
    )
    refused = run(*command, expect=3)
    assert (refused.json["activated"], refused.json["version"]) == (False, 2)
    assert "'red' and 'blue' look swapped" in refused.err
    assert refused.json["swapped"] == [["red", "blue"]]
    assert Classifier(home).status().version == 1
    assert run(*command, "--force").json["activated"]
    assert Classifier(home).status().version == 3


@pytest.mark.parametrize("count", [1, 2, 4])
def test_an_honest_hard_domain_passes(home, count):
    result = Classifier(home).learn("night", shots("night", count), epochs=3)
    assert (result.activated, result.objections) == (True, [])


@pytest.mark.parametrize("noise", [0, 1])
def test_one_picture_under_two_labels_is_named(home, noise):
    night = shots("night", 4)
    night["green"][2] = night["red"][1] ^ np.random.default_rng(0).integers(
        0, noise + 1, night["red"][1].shape, np.uint8
    )
    result = Classifier(home).learn("night", night, method="lda")
    assert not result.activated
    assert "shot 2 of 'red' and shot 3 of 'green'" in " ".join(result.objections)


def test_a_collapse_is_named(home, monkeypatch):
    def always_green(task):
        ids = task.parent.class_ids
        return replace(task.parent, own_head=Linear.of(np.zeros((3, 32)), ids, ids == 1))

    monkeypatch.setitem(methods.METHODS, "pgo-ben", always_green)
    result = Classifier(home).learn("night", shots("night", 4), method="pgo-ben")
    assert (
        result.costs == {"day": pytest.approx(66.7, abs=1)}
        and "in 'day' would then read as 'green'" in result.objections[0]
    )
    assert "collapses" in result.objections[1] and "'green'" in result.objections[1]


@pytest.mark.parametrize("method", ["pgo-lda", "pgo-ben"])
def test_values_that_are_not_finite_never_become_active(home, method):
    """The default's version from the sums stays."""
    wild = {"learning_rate": 1e9, "weight_decay": 1e9, "epochs": 4, "force": True}
    with np.errstate(all="ignore"):
        result = Classifier(home).learn("night", shots("night", 4), method=method, **wild)
    expected = (True, "lda", []) if method == "pgo-lda" else (False, method, [guard.NOT_FINITE])
    assert (result.activated, result.method, result.objections) == expected
    Classifier(home).rollback(result.version)
    assert Classifier(home).predict(picture("red")).label == "red"


def test_a_fall_on_held_out_pictures_must_exceed_chance(home):
    version = Home(home).active()
    held_out, right = Shots(version, shots("day", 6)), np.ones(18, bool)
    assert guard.check_held_out(version, held_out, right, np.arange(18) > 1) == []
    assert "'red'" in guard.check_held_out(version, held_out, right, np.arange(18) > 6)[0]
