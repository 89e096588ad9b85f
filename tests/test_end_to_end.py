"""The README's commands on what users get: CLIP's own weights, as processes, with an MJPEG camera on loopback."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import time
from contextlib import nullcontext
from pathlib import Path

import pytest

from camera import Lines, MjpegCamera, free_port
from edge_fsdil import Classifier
from edge_fsdil.cli import demo
from edge_fsdil.core.paths import engines_path
from edge_fsdil.engines import hardware
from edge_fsdil.model.backbone import DEFAULT_BACKBONE, DEFAULT_SIZE
from edge_fsdil.pictures.drawn import gate_picture
from edge_fsdil.web import server
from edge_fsdil.web.service import Service

README = (Path(__file__).parents[1] / "README.md").read_text()
COMMANDS = re.findall(r"^edge-fsdil (\w.*)", README, re.MULTILINE)
SERVE, LEARN_DAY, INFER, LEARN_NIGHT, CORRECT, ROLLBACK = (shlex.split(line, comments=True) for line in COMMANDS)
STATES = ("open", "closed")
RELEASED_WEIGHTS = "5cbc784eec36a21111909ab02f32f1cb8f6c140c406034be3dffb5328b3beec1"  # as release 0.2 read them


@pytest.fixture(autouse=True)
def defaults(monkeypatch, tmp_path):
    """Beside a torchvision that does not load, as one from another index than torch's does not."""
    monkeypatch.delenv("EDGE_FSDIL_DEVICE_CONFIG")
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("EDGE_FSDIL_HOME", str(tmp_path / "home"))


def test_a_running_infer_learns_the_night_and_goes_back(tmp_path, spawn, run):
    still, said = False, []

    def draw(state, light, seed):
        """One unchanging picture around the swaps, so that each version has exactly one right answer for it."""
        return gate_picture(state, light, 0 if still else seed)

    def with_camera(command):
        return [camera.url if word == "0" else word for word in command]

    def teach(light, command):
        """One epoch, where users get several."""
        learn = spawn(*with_camera(command), "--epochs", 1, "--json", stdin=subprocess.PIPE)
        told = Lines(learn.stderr)
        for state in STATES:
            told.wait(lambda line, state=state: f"Show {state!r}" in line, 600)
            camera.show(state, light)
            time.sleep(0.5)
            print(file=learn.stdin, flush=True)
        told.wait(lambda line: "is active already" in line, 180)
        said.append(told)
        return learn

    def result_of(learn):
        result = json.loads(learn.stdout.read())
        assert learn.wait() == 0 and result["activated"]
        return result

    def frame_of(version):
        moved, count = (tmp_path / "home/active.json").stat().st_mtime, len(frames.items)
        latest = frames.wait(lambda line: line["time"] > moved + 1, start=count)
        assert latest["version"] == version
        return latest

    with MjpegCamera(draw, ("open", "day"), fps=10) as camera:
        day = result_of(teach("day", LEARN_DAY))
        classifier = Classifier()
        runtime, precision = classifier.runtime, "int8" if hardware.cpu_has_int8() else "fp32"
        assert (runtime.backbone, runtime.image_size) == (DEFAULT_BACKBONE, DEFAULT_SIZE)
        assert classifier.store.version().backbone.sha256 == RELEASED_WEIGHTS
        assert runtime.precision == precision or runtime.device == "cuda"
        engines, connections = set(engines_path().glob("inference*/*")), camera.connections

        still = True
        camera.show("open", "night")
        infer = spawn(*with_camera(INFER), "--fps", 2, "--json")
        frames = Lines(infer.stdout, json.loads)
        first = frames.wait(lambda line: line["version"] == day["version"])
        assert first["label"] is None

        still = False
        learn = teach("night", LEARN_NIGHT)
        still = True
        camera.show("open", "night")
        night = result_of(learn)
        steady_from = len(frames.items)
        assert night["after"] is None and frame_of(night["version"])["label"] == "open"
        assert classifier.score({state: [gate_picture(state, "day", 50)] for state in STATES}).accuracy == 100
        corrected = run(*CORRECT, "--json").json
        assert corrected["fixed"] and frame_of(corrected["version"])["label"] == "open"
        assert run(*ROLLBACK, "--json").json["version"] == night["version"]
        run(*ROLLBACK)
        assert frame_of(day["version"])["confidence"] == first["confidence"]
        infer.send_signal(signal.SIGTERM)
        assert infer.wait(20) == 0
        assert camera.connections == connections + 1, "learn must borrow the camera"

    assert not [line for told in said for line in told.items if "Not using" in line], "the fastest engines must pass"
    answers = {(line["version"], line["confidence"], line["novelty"]) for line in frames.items[steady_from:]}
    versions = [each["version"] for each in (day, night, corrected)]
    assert sorted(answer[0] for answer in answers) == versions, "a frame mixed two versions"
    assert set(engines_path().glob("inference*/*")) == engines


def test_serve_starts_in_an_empty_folder_and_prints_a_link_for_a_phone(run, monkeypatch):
    """On loopback, since the tests open no port to the network."""
    monkeypatch.setenv("EDGE_FSDIL_PORT", str(free_port()))
    monkeypatch.setattr(server, "_listen", lambda config: socket.create_server(("127.0.0.1", config.port)))
    monkeypatch.setattr("edge_fsdil.cli.watch.queued_output", lambda: nullcontext(print))
    monkeypatch.setattr(Service, "run", lambda _: None)
    assert re.search(r"https://\S+#pair=\S+", run(*SERVE).err)


def test_the_demo_learns_the_night_and_undoes_it(run, monkeypatch):
    monkeypatch.setattr(demo, "_SHOTS", 2)
    monkeypatch.setattr(demo, "_TEST_PICTURES", 1)
    told = run("demo", "--epochs", 1, "--json").json
    day, night, undone = told["steps"]
    assert told["backbone"] == DEFAULT_BACKBONE and night["night"] > day["night"] and night["day"] == 100
    assert undone | {"step": day["step"]} == day
