"""The states that come out of frames, for a home alone."""

import itertools
import json
import os
import signal
import time
from contextlib import closing

import numpy as np
import pytest

from camera import Lines, MjpegCamera
from edge_fsdil import EdgeFsdilError, Site
from edge_fsdil.cameras.address import CameraAddress
from edge_fsdil.pictures.frame import Frame
from edge_fsdil.pictures.likeness import is_blank
from edge_fsdil.watching.capture import require_real_picture
from edge_fsdil.watching.states import UNAVAILABLE, UNKNOWN, Debouncer, Drift, State
from pictures import picture


def debounced(labels, hold=1.0, gap=0.1):
    debouncer = Debouncer()
    return [
        debouncer.update(State(label) if label else UNAVAILABLE, step * gap, hold).name
        for step, label in enumerate(labels)
    ]


def test_hold_ignores_flicker_and_follows_a_lasting_change():
    states = debounced(["a"] * 20 + ["b"] * 3 + ["a"] * 10 + ["b"] * 5 + ["a"] + ["b"] * 15)
    assert [name for name, _ in itertools.groupby(states)] == ["a", "b"]
    assert states.index("b") >= 33 + 10


def test_without_hold_every_frame_counts_and_a_lost_camera_is_never_held():
    assert debounced(["a", "b", "a"], hold=0) == ["a", "b", "a"]
    assert debounced(["a"] * 20 + [None, "a"])[-3:] == ["a", "unavailable", "a"]


@pytest.mark.parametrize("gap", [0.04, 0.5, 1.99, 2.01, 5, 20])
def test_a_clean_change_passes_through_no_unknown_at_any_frame_rate(gap):
    states = debounced(["a"] * 100 + ["blur"] + ["b"] * 100 + [None] + ["a"] * 3, hold=2, gap=gap)
    assert [name for name, _ in itertools.groupby(states)] == ["a", "b", "unavailable", "a"]


def test_a_state_that_is_no_longer_seen_expires_even_if_nothing_settles():
    assert debounced(["a"] * 20 + ["b", "c"] * 20)[-1] == UNKNOWN.name


def test_lasting_drift_gives_one_notice_each_time():
    frames = [True] * 5 + [False] * 20 + [True] * 30 + [False] + [True] * 30 + [False] * 20 + [True] * 20
    drift, beginnings = Drift(), []
    for second, is_unknown in enumerate(frames):
        was_lasting = drift.is_lasting
        drift.update(is_unknown, second, 10)
        if drift.is_lasting and not was_lasting:
            beginnings.append(second)
    assert beginnings == [34, 115]


def test_a_covered_lens_is_blank_and_a_dim_scene_is_not():
    noise = np.random.default_rng(0).normal(0, 4, (112, 112, 3))
    shading, scene = np.linspace(10, 90, 112)[:, None, None] + noise, 15 + noise
    scene[30:70, 40:90] += 25
    assert is_blank(shading.clip(0).astype(np.uint8)) and not is_blank(scene.clip(0).astype(np.uint8))


def test_flat_green_frames_suggest_the_csi_source():
    usb = CameraAddress.parse(0)
    with pytest.raises(EdgeFsdilError, match="csi://0"):
        require_real_picture(Frame.of(np.full((48, 64, 3), (0, 154, 0), np.uint8), 0, 0), usb)
    require_real_picture(Frame.of(picture("green"), 0, 0), usb)


def test_a_still_scene_skips_the_engine_but_not_for_long_or_past_a_change(home):
    with (
        MjpegCamera(lambda name, domain, seed: picture(name, domain)) as camera,
        closing(Site(home, skip_unchanged=1, camera=camera.url).readings()) as readings,
    ):
        first = list(itertools.islice(readings, 30))
        assert 2 <= sum(not reading.reused for reading in first) < 15
        camera.show("blue")
        changed = next(reading for reading in readings if reading.crop.pixels[..., 2].mean() > 150)
        assert (changed.prediction.best, changed.reused) == ("blue", False)


def test_python_watches_a_lone_home_and_hears_only_of_changes(home, camera):
    with Site(home, camera=camera.url) as site, closing(site.readings(changes=True)) as changes:
        for name in ("red", "blue", "green"):
            camera.show(name)
            assert next(changes).state == name
    assert site.classifier().status().camera == camera.url


def test_fps_caps_the_looks_of_a_home_alone(home, camera, run):
    started = time.monotonic()
    lines = run("infer", "--home", home, "--camera", camera.url, "--fps", 4, "--frames", 6, "--json").lines
    assert [line["label"] for line in lines] == ["red"] * 6 and time.monotonic() - started >= 5 / 4


def test_files_that_are_left_unread_make_the_exit_non_zero(home, folders, spawn):
    infer = spawn("infer", "--home", home, "--json", *[folders] * 200)
    Lines(infer.stdout).wait(bool)
    infer.terminate()
    assert infer.wait(30) != 0 and "Stopped before" in infer.stderr.read()


def test_infer_outlives_a_lost_camera_a_killed_learn_and_a_broken_config(home, spawn, camera):
    settings = {
        "EDGE_FSDIL_CAMERA_TIMEOUT": "0.5",
        "EDGE_FSDIL_DRIFT_AFTER": "0.3",
    }
    infer = spawn("infer", "--camera", camera.url, "--home", home, "--json", env=os.environ | settings)
    frames, told = Lines(infer.stdout, json.loads), Lines(infer.stderr)
    assert frames.wait(lambda line: line["camera_fps"])["label"] == "red"
    camera.stop()
    lost = frames.wait(lambda line: not line["available"])
    assert (lost["state"], lost["label"], lost["best"]) == ("unavailable", None, None)
    camera.show("blue")
    camera.start()
    frames.wait(lambda line: line["state"] == "blue")

    learn = spawn("learn", "--domain", "night", "--countdown", 30, "--home", home)
    Lines(learn.stderr).wait(lambda line: "Show" in line)
    learn.kill()
    (home / "config.toml").write_text("camera = ")
    told.wait(lambda line: "config.toml" in line)
    camera.show("yellow")
    frames.wait(lambda line: line["state"] == "unknown" and line["best"], start=len(frames.items))
    told.wait(lambda line: "edge-fsdil learn" in line)
    infer.send_signal(signal.SIGINT)
    assert infer.wait(20) == 0 and not (home / "camera.sock").exists()
    assert sum("edge-fsdil learn" in line for line in told.items) == 1
