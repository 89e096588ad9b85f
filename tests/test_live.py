"""Cameras as they misbehave, and the states that come out."""

import itertools
import json
import os
import signal
import time
from contextlib import closing

import numpy as np
import pytest

from camera import Lines, MjpegCamera, wait_for
from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.core.novelty import is_blank
from edge_fsdil.live.capture import most_varied, require_real_picture, take_shots
from edge_fsdil.live.decisions import UNAVAILABLE, UNKNOWN, Debouncer, DriftWatch, State
from edge_fsdil.live.watcher import Watcher
from edge_fsdil.sources import camera as camera_module
from edge_fsdil.sources.address import CameraAddress, redact
from edge_fsdil.sources.camera import Camera
from edge_fsdil.sources.lending import BorrowedCamera, Lender
from edge_fsdil.sources.video import has_gstreamer, open_capture
from pictures import picture

USB = CameraAddress.parse(0)


def debounced(labels, hold=1.0):
    debouncer = Debouncer()
    return [
        debouncer.update(State(label) if label else UNAVAILABLE, step / 10, hold).name
        for step, label in enumerate(labels)
    ]


def test_hold_ignores_flicker_and_follows_a_lasting_change():
    states = debounced(["a"] * 20 + ["b"] * 3 + ["a"] * 10 + ["b"] * 5 + ["a"] + ["b"] * 15)
    assert [name for name, _ in itertools.groupby(states)] == ["unknown", "a", "b"]
    assert states.index("b") >= 33 + 10


def test_without_hold_every_frame_counts_and_a_lost_camera_is_never_held():
    assert debounced(["a", "b", "a"], hold=0) == ["a", "b", "a"]
    assert debounced(["a"] * 20 + [None, "a"])[-3:] == ["a", "unavailable", "unknown"]


def test_a_state_that_is_no_longer_seen_expires_even_if_nothing_settles():
    assert debounced(["a"] * 20 + ["b", "c"] * 20)[-1] == UNKNOWN.name


def test_lasting_drift_gives_one_notice_each_time():
    watch, frames = (
        DriftWatch(),
        [True] * 5 + [False] * 20 + [True] * 30 + [False] + [True] * 30 + [False] * 20 + [True] * 20,
    )
    assert [second for second, unknown in enumerate(frames) if watch.update(unknown, second, 10)] == [34, 115]


def test_a_covered_lens_is_blank_and_a_dim_scene_is_not():
    noise = np.random.default_rng(0).normal(0, 4, (112, 112, 3))
    shading, scene = np.linspace(10, 90, 112)[:, None, None] + noise, 15 + noise
    scene[30:70, 40:90] += 25
    assert is_blank(shading.clip(0).astype(np.uint8)) and not is_blank(scene.clip(0).astype(np.uint8))


class Sensor:
    """Stands in for cv2.VideoCapture."""

    def __init__(self, monkeypatch, frames):
        self.frames, self.opened, self.released = frames, 0, 0
        monkeypatch.setattr(camera_module, "open_capture", self.open)

    def open(self, address):
        self.opened += 1
        return self

    def read(self):
        time.sleep(0.005)
        return True, next(self.frames)

    def release(self):
        self.released += 1


def test_frames_wait_for_exposure_and_a_slow_reader_gets_new_ones(monkeypatch):
    sensor = Sensor(
        monkeypatch, ((picture("red", seed=n) * min(n / 80, 1)).astype(np.uint8) for n in itertools.count(20))
    )
    with closing(Camera(USB, warmup_seconds=20)) as camera:
        assert camera.frames.item.pixels.mean() > 0.9 * picture("red").mean()
        time.sleep(0.2)
        asked = time.time()
        assert camera.fresh_frame().time >= asked - 0.05
    assert sensor.released == sensor.opened == 1


def test_a_camera_that_repeats_its_last_frame_is_reopened_and_never_learned_from(monkeypatch):
    monkeypatch.setattr(camera_module, "READ_TIMEOUT_SECONDS", 0.3)
    sensor = Sensor(monkeypatch, itertools.repeat(picture("red")))
    with closing(Camera(USB, warmup_seconds=0)) as camera:
        with pytest.raises(EdgeFsdilError, match="stopped giving frames"):
            take_shots(camera, 4, lambda frame: frame)
        wait_for(lambda: sensor.opened > 1)


def test_flat_green_frames_suggest_the_csi_source():
    with pytest.raises(EdgeFsdilError, match="csi://0"):
        require_real_picture(np.full((48, 64, 3), (0, 154, 0), np.uint8), USB)
    require_real_picture(picture("green"), USB)


def test_a_csi_camera_without_gstreamer_names_the_opencv_to_remove():
    if has_gstreamer():
        pytest.skip("this OpenCV has GStreamer")
    with pytest.raises(EdgeFsdilError, match=r"cv2.*pip uninstall"):
        open_capture(CameraAddress.parse("csi://0"))


def test_shots_are_varied():
    frames = [picture("red")] * 5 + [picture("red", seed=1), picture("red", "night")]
    assert len({frame.tobytes() for frame in most_varied(frames, 3)}) == 3


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://me:s3cret@cam/x",
        "rtsp://me:p@ss/s3cret@cam/x",
        "http://cam/v?user=me&pwd=s3cret",
        "rtsp://cam/user=me&password=s3cret&c=1",
    ],
)
def test_no_form_of_password_is_shown(url):
    assert "s3cret" not in redact(url) + repr(CameraAddress.parse(url))


def test_frames_are_lent_to_the_owner_alone_even_from_a_deep_home(tmp_path, camera):
    home = tmp_path / ("deep" * 30)
    home.mkdir()
    with closing(Camera(CameraAddress.parse(camera.url))) as own, closing(Lender(home, own)) as lender:
        assert (home / "camera.sock").stat().st_mode & 0o777 == 0o600
        with closing(BorrowedCamera.find(home)) as borrowed:
            assert borrowed.fresh_frame().pixels.shape == (48, 64, 3) and lender.in_use
        wait_for(lambda: not lender.in_use)
    assert BorrowedCamera.find(home) is None


def test_a_still_scene_skips_the_engine_but_not_for_long_or_past_a_change(home):
    with (
        MjpegCamera(lambda name, domain, seed: picture(name, domain)) as camera,
        closing(Watcher(Classifier(home, skip_unchanged=0.5), CameraAddress.parse(camera.url))) as watcher,
    ):
        readings = watcher.readings()
        first = list(itertools.islice(readings, 25))
        assert 2 <= sum(not reading.reused for reading in first) < 15
        camera.show("blue")
        changed = next(reading for reading in readings if reading.pixels[..., 2].mean() > 150)
        assert (changed.prediction.best, changed.reused) == ("blue", False)


def test_infer_outlives_a_lost_camera_a_killed_learn_and_a_broken_config(home, spawn, camera):
    settings = {
        "EDGE_FSDIL_CAMERA_TIMEOUT": "0.5",
        "EDGE_FSDIL_DRIFT_AFTER": "0.3",
        "EDGE_FSDIL_UNKNOWN_THRESHOLD": "0.2",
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
