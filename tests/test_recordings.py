"""Teaching from a video with a table of times, and reading a video's states as a table."""

import csv
import io
import itertools

import numpy as np
import pytest

from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.pictures.labels import read_labels, read_stretches
from edge_fsdil.watching.states import UNKNOWN, Debouncer, State
from pictures import odd_picture, picture
from sites import record, two_bays, write_site

FPS = 20


def rows(outcome):
    return list(csv.DictReader(io.StringIO(outcome.out.removeprefix("\ufeff"))))


def test_a_recording_teaches_and_then_gives_each_pass_as_one_row(tmp_path, tiny_dino, run):
    frames, seeds = [], itertools.count()
    for _ in range(3):  # two seconds of green, and a red that is hard to make out as it comes and goes
        names = ["green"] * 2 * FPS + [None, "red", None] + ["red"] * (FPS - 6) + [None, "green", None]
        frames += [picture(name, seed=next(seeds)) if name else odd_picture(next(seeds)) for name in names]
    clip, table = record(tmp_path / "clip.mkv", [*frames, *frames[:FPS]], FPS), tmp_path / "times.csv"
    table.write_text("Start;End;Label\n0;0:02;green\n2,0;0:00:03;=red\n3;5;green\n5;6;=red\n")
    home, flags = ("--home", tmp_path / "home"), ("--from", clip, "--labels", table, "--json")
    done = run("learn", *home, "--domain", "day", "--backbone", tiny_dino, "--method", "lda", *flags).json
    assert (done["images"], done["after"], done["report"]["images"]) == (32, None, 4), "a stretch is one moment"
    assert run("score", *home, *flags).json["accuracy"] == 100

    lasted = rows(run("infer", clip, *home, "--csv"))
    assert [row["state"] for row in lasted] == ["green", "'=red"] * 3 + ["green"]
    assert [float(row["start"]) for row in lasted] == pytest.approx([0, 2, 3, 5, 6, 8, 9], abs=0.25)
    assert [row["end"] for row in lasted[:-1]] == [row["start"] for row in lasted[1:]]
    assert sum(float(row["seconds"]) for row in lasted) == pytest.approx(10) and lasted[0]["view"] == "default"
    assert len(run("infer", clip, *home, "--changes", "--json").lines) == 7
    assert "one video" in run("infer", *home, "--csv", expect=2).err


def test_a_table_names_its_views_and_each_mistake_by_its_line(home, tmp_path, run):
    site, table = write_site(tmp_path / "site", 0, home), tmp_path / "times.csv"
    clip = record(tmp_path / "clip.mkv", [two_bays(("red", "blue"), "night", seed) for seed in range(20)])
    learn = "learn", "--site", site, "--domain", "night", "--method", "lda", "--from", clip, "--labels", table
    for text, told in {
        "start,end,label\n0,1,red": "needs the column view",
        "start,end,label,view\n0,1,red,middle": "names the view 'middle'",
        "start,end,label,view\n0,1,red,left\n1:00,1:30,red,left": "Line 3 of",
        "start,end,label,view\n0,2,red,left\n1,1.5,blue,left": "and line 2 'red'",
        "start,end,label,view\n1,1,red,left": "Let it end later",
        "start,end,label,view\n0:75,2,red,left": "has '0:75' for a time",
        "frame,view,label\n1,left,red": "columns start, end and label",
    }.items():
        table.write_text(text)
        assert told in run(*learn, expect=1).err
    assert Classifier(site).status().version == 1
    table.write_text("start,end,label,view\n0,2,red,left\n0,2,blue,right")
    assert run(*learn, "--shots", 4, "--json").json["images"] == 8
    assert [(row["view"], row["state"]) for row in rows(run("infer", clip, "--site", site, "--csv"))] == [
        *(("left", "red"), ("right", "blue"))
    ]


def test_an_unclosed_quote_swallows_no_row(tmp_path):
    for read, text in (
        (read_stretches, 'start,end,label,note\n0,1,a,\n1,2,b,"wet\n2,3,a,'),
        (read_labels, 'frame,view,label\n1,v,a\n2,v,"b\n3,v,a\n'),
    ):
        (table := tmp_path / "table.csv").write_text(text)
        with pytest.raises(EdgeFsdilError, match=r"Line 3 .* never closed"):
            read(table)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("fps", [2, 5, 10, 30])
def test_a_pass_of_a_second_is_one_event_at_any_rate(fps, seed):
    random, debouncer, states = np.random.default_rng(seed), Debouncer(), []
    for now in np.arange(random.random(), 47, 1 / fps).tolist():
        into = now % 5 - 3
        seen = State("car" if 0 <= into < 1 else "road")
        if fps > 2 and (-0.15 < into < 0.05 or 0.95 < into < 1.15):
            seen = [UNKNOWN, State("car"), State("road")][random.integers(3)]
        states.append(debouncer.update(seen, now, None).name)
    assert [name for name, _ in itertools.groupby(states)] == ["road", "car"] * 9 + ["road"]
