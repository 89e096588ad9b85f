"""The commands as a user meets them: their JSON, their refusals and their output."""

import io
import json
import os
import pty
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import edge_fsdil
from camera import free_port
from edge_fsdil import Classifier
from pictures import contents, picture, shots, write_folder
from rtsp import write_clip
from sites import write_site

ODD_NAMES = ["<b>x</b>", "a/b", "#", "[red]", "夜"]


def test_the_public_names():
    assert set(edge_fsdil.__all__) >= {"Classifier", "EdgeFsdilError", "LearnResult", "Prediction", "Score", "Status"}


def test_the_reference_lists_the_flags_that_each_command_has(run):
    sections = (Path(__file__).parent.parent / "docs/cli.md").read_text().split("\n## ")[1:]
    for section in sections:
        listed = set(re.findall(r"^\| `(--[\w-]+)", section, re.MULTILINE))
        shown = run(*section.split("\n")[0].split(), "--help").out
        assert listed | {"--help"} == set(re.findall(r"^  (--[\w-]+)", shown, re.MULTILINE))
    assert len(sections) > 20


def test_from_an_empty_home_to_a_rollback(tmp_path, run, folders, tiny_clip, monkeypatch, gaining):
    monkeypatch.setenv("EDGE_FSDIL_HOME", str(tmp_path / "home"))
    flags = ("--epochs", 2, "--json", "--from")
    first = run("learn", "--domain", "day", "--backbone", tiny_clip, *flags, folders / "day/train")
    assert (
        first.json.items() >= {"version": 2, "method": "pgo-lda", "images": 18, "before": None, "after": None}.items()
    )
    assert "Version 1, from the lesson's sums, is active" in first.err and "no accuracy before and after" in first.err
    second = run("learn", "--domain", "night", "--shots", 4, "--method", "lda", *flags, folders / "night/train").json
    engine = Classifier(tmp_path / "home").runtime.engine
    assert second.items() >= {"version": 3, "domain": "night", "engine": engine, "activated": True}.items()
    assert (second["images"], second["after"], second["checked_images"]) == (12, 100, 6) and second["seconds"] > 0

    scored = run("score", "--from", folders / "night/test", "--json").json
    assert (
        scored.items()
        >= {"accuracy": 100, "per_class": {"blue": 100, "green": 100, "red": 100}, "images": 18, "version": 3}.items()
    )
    lines = run("infer", folders / "day/test/red", "--frames", 2, "--json").lines
    assert [(line["label"], line["best"], line["version"]) for line in lines] == [("red", "red", 3)] * 2
    assert lines[0].keys() >= {"source", "frame", "time", "confidence", "latency_ms"}
    assert (
        run("status", "--json").json.items()
        >= {
            "version": 3,
            "classes": ["blue", "green", "red"],
            "domains": ["day", "night"],
            "backbone": tiny_clip,
        }.items()
    )

    assert run("rollback", "--json").json["domains"] == ["day"]
    assert [(row["version"], row["active"]) for row in run("history", "--json").json["versions"]] == [
        (0, False),
        (1, False),
        (2, True),
        (3, False),
    ]
    assert run("rollback", 3, "--json").json["version"] == 3
    assert "night" in run("history").out


def test_every_refusal_gives_a_cause_and_a_next_step_and_changes_nothing(home, tmp_path, run, folders):
    (tmp_path / "empty").mkdir()
    strangers, broken = (
        write_folder(tmp_path / "strangers", shots("day", 1, ["red", "yellow"])),
        write_folder(tmp_path / "broken", shots("day", 2)),
    )
    (broken / "red" / "cut.png").write_bytes((broken / "red" / "0.png").read_bytes()[:200])
    learn = ("learn", "--domain", "night")
    refusals = {
        (*learn, "--camera", 97, "--countdown", 0): "camera 97 cannot be opened",
        ("infer", "--camera", f"rtsp://admin:hunter2@127.0.0.1:{free_port()}/x"): "rtsp://***@127.0.0.1",
        ("infer", "--camera", "ftp://x"): "is not a camera",
        ("infer", tmp_path / "nowhere.jpg"): "no file or folder",
        ("infer", tmp_path / "empty"): "no pictures",
        (*learn, "--from", tmp_path / "empty"): "no class folders",
        (*learn, "--from", tmp_path / "nowhere"): "Cannot read the folder",
        (*learn, "--from", strangers): "Unknown class 'yellow'",
        (*learn, "--from", broken): "cut.png",
        (*learn, "--from", folders / "night/train", "--only", "purple"): "Unknown class 'purple'",
        (*learn, "--from", folders / "night/train", "--method", "magic"): "Unknown method",
        (*learn, "--from", folders / "night/train", "--set", "dept=3"): "dept",
        (*learn, "--from", folders / "night/train", "--image-size", 64): "--image-size differs",
        (*learn, "--from", folders / "night/train", "--engine", "tensorrt"): "without a GPU",
        (*learn, "--from", folders / "night/train", "--device-config", "toaster"): "orin-nano",
        (*learn, "--shots", 65): "at most 64",
        ("learn", "--domain", " ", "--from", folders / "night/train"): "name is empty",
        ("score", "--from", write_folder(tmp_path / "foreign", shots("day", 1, ["yellow"]))): "Unknown class 'yellow'",
        ("init", "--classes", "a,b"): "already holds",
        ("rollback", 9): "no version 9",
        ("roi", "set", "0.5,0.5,0.6,0.1"): "not a box",
        ("roi", "set", "nan,0,1,1"): "not a box",
        ("classes", "rename", "red", "GREEN"): "given twice",
        ("classes", "add", "Red", "--from", strangers): "given twice",
        ("classes", "remove", "purple"): "Unknown class",
        ("load", broken / "red" / "0.png"): "not a version",
        ("save", tmp_path / "nowhere" / "file"): "Cannot write",
        ("save", tmp_path / "empty"): "is a folder",
        ("export", "--out", broken): "holds other files",
    }
    before = contents(home)
    for command, cause in refusals.items():
        outcome = run(*command, "--home", home, "--json", expect=1)
        *_, error, next_step = outcome.err.splitlines()
        assert error.startswith("Error: ") and cause in error + next_step and next_step.endswith("."), command
        assert outcome.out == "" and "hunter2" not in outcome.err and contents(home) == before, command


def test_a_hub_that_fails_is_reported_once_without_its_clients_retries(tmp_path, spawn):
    program = "import time; time.sleep = lambda _: None; from edge_fsdil.cli.main import main; main()"
    own = dict.fromkeys(("HF_HOME", "HF_HUB_CACHE", "XDG_DATA_HOME"), str(tmp_path))
    own |= {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "no_proxy": "*"}
    process = spawn("init", "--classes", "a,b", python=("-c", program), env=os.environ | own)
    getting, error, _ = process.communicate()[1].splitlines()
    assert getting.startswith("Getting the backbone") and "cannot be downloaded" in error


@pytest.mark.parametrize("backbone", ["ViT-B-16-quickgelu/openai", "facebook/not-here"])
def test_a_backbone_that_cannot_be_downloaded_leaves_no_home(tmp_path, spawn, backbone):
    offline = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
    }
    process = spawn("init", "--classes", "a,b", "--backbone", backbone, "--home", tmp_path / "home", env=offline)
    errors = process.communicate()[1]
    assert (
        process.returncode == 1
        and "cannot be downloaded" in errors
        and "--backbone" in errors
        and "Traceback" not in errors
    )
    assert not (tmp_path / "home").exists()


def test_a_failed_first_learn_leaves_no_home(tmp_path, run, tiny_dino):
    run(
        "learn",
        "--domain",
        "day",
        "--classes",
        "a,b",
        "--camera",
        97,
        "--backbone",
        tiny_dino,
        "--home",
        tmp_path / "home",
        expect=1,
    )
    assert "no classifier" in run("status", "--home", tmp_path / "home", expect=1).err
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(
    "command",
    [
        ("init",),
        ("learn",),
        ("infer", "x", "--camera", "0"),
        ("evaluate", ".", "--shots", "x"),
        ("infer", "--engine", "x"),
    ],
)
def test_wrong_usage_exits_2(run, command):
    assert "Usage" in run(*command, expect=2).err


def test_infer_goes_on_past_a_broken_file_and_then_fails(home, tmp_path, run):
    folder = write_folder(tmp_path / "mixed", shots("day", 2, ["red"]))
    (folder / "red" / "0a.jpg").write_bytes(b"no picture")
    outcome = run("infer", folder, "--home", home, "--json", expect=1)
    assert len(outcome.lines) == 2 and "0a.jpg" in outcome.err


def test_a_video_gives_every_frame_as_a_path_and_plays_as_a_camera(home, tmp_path, run):
    import cv2

    video = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 20, (64, 48))
    for name in ["red"] * 10 + ["blue"] * 10:
        video.write(picture(name)[..., ::-1].copy())
    video.release()
    assert [line["best"] for line in run("infer", tmp_path / "clip.avi", "--home", home, "--json").lines] == [
        "red"
    ] * 10 + ["blue"] * 10
    assert run("infer", "--camera", tmp_path / "clip.avi", "--home", home, "--json").lines[-1]["best"] == "blue"


def test_the_region_is_cut_before_resizing(home, run):
    frame = picture("red").repeat(10, axis=0).repeat(10, axis=1)
    frame[-48:, -64:] = picture("blue")
    classifier = Classifier(home)
    assert classifier.predict(frame).best == "red"
    assert "learn" in run("roi", "set", "0.9,0.9,0.1,0.1", "--home", home).err
    assert classifier.predict(frame).best == "blue"
    assert run("roi", "show", "--home", home, "--json").json == {"roi": [0.9, 0.9, 0.1, 0.1]}
    run("roi", "clear", "--home", home)
    assert classifier.predict(frame).best == "red"


def test_names_stay_text_in_the_terminal_and_out_of_file_names(tmp_path, run, tiny_dino):
    home = tmp_path / "home"
    classifier = Classifier.create(home, ODD_NAMES, tiny_dino)
    for name in ODD_NAMES:
        classifier.learn(name, {name: [picture("red")]}, method="lda", force=True)
    shown = run("status", "--home", home).out, run("history", "--home", home).out
    assert all(name in text for name in ODD_NAMES for text in shown)
    assert {path.name for path in home.rglob("*") if not re.fullmatch(r"[0-9a-f]{32}\.part", path.name)} == {
        ".lock",
        "active.json",
        "active.json.copy",
        "versions",
        *(f"00000{n}.safetensors" for n in range(6)),
    }
    assert "\x1b" not in run("classes", "rename", "#", "\x1b[2J", "--home", home, expect=1).err


def test_an_ascii_terminal_spells_a_name_out(home, spawn):
    process = spawn("classes", "rename", "red", "夜", "--home", home, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "\\u591c, green" in process.communicate()[0] and process.returncode == 0


def test_enter_guides_the_capture_and_the_home_remembers_its_camera(home, run, camera, monkeypatch):
    class Owner:
        scenes = iter(["red", "green", None])

        def readline(self):
            if name := next(self.scenes):
                camera.show(name, "night")
                time.sleep(0.3)
            return "\n" if name else "s\n"

    monkeypatch.setattr(sys, "stdin", Owner())
    lesson = ("--domain", "night", "--shots", 2, "--method", "lda")
    ridge = ("--set", "shrinkage=0.1")  # the tiny backbone's random features need more than CLIP's
    outcome = run("learn", *lesson, *ridge, "--camera", camera.url, "--home", home, "--json")
    assert (outcome.json["images"], outcome.json["checked_images"], outcome.json["report"]) == (4, 0, None), (
        "one burst each"
    )
    assert outcome.json["after"] is None and Classifier(home).predict(picture("red", "night")).label == "red"
    assert "No pictures of 'blue'" in outcome.err and "▀" not in outcome.err
    assert run("infer", "--frames", 1, "--home", home, "--json").json["source"] == camera.url
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    assert "--countdown" in run("learn", "--domain", "night", "--home", home, expect=1).err


def test_a_terminal_gets_a_preview_of_the_shots(home, spawn, camera):
    camera.show("yellow")
    ours, theirs = pty.openpty()
    terminal = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {
        "TERM": "xterm",
        "COLORTERM": "truecolor",
    }
    process = spawn(
        "classes",
        "add",
        "yellow",
        "--camera",
        camera.url,
        "--countdown",
        0,
        "--method",
        "lda",
        "--home",
        home,
        stderr=theirs,
        env=terminal,
    )
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError):  # how a terminal reports that its program has ended
        while True:
            shown += os.read(ours, 1 << 16) or os.read(-1, 1)
    assert process.wait() == 0
    assert shown.decode().count("▀") >= 4 * 32 and b"38;2;2" in shown


def test_everyday_commands_and_a_lessons_first_phase_never_import_torch(home, folders, spawn):
    program = """if True:
        import json, sys
        from edge_fsdil.classifier.lesson import LessonRun
        from edge_fsdil.cli.main import app
        for command in json.loads(sys.argv[1]):
            LessonRun.finish = lambda *_: sys.exit(json.dumps([name for name in sys.argv[2:] if name in sys.modules]))
            app(command, standalone_mode=False)"""
    day, night = str(folders / "day/test"), str(folders / "night/test")
    commands = [["--help"], ["status"], ["history"], ["infer", day], ["score", "--from", day]]
    commands += [["correct", "red", f"{day}/red/0.png"], ["rollback"], ["learn", "--domain", "night", "--from", night]]
    commands[-1] += ["--shots", "2"]  # too few to stop early, so that there is a second phase
    watched = ("numpy", "torch", "fastapi", "paho")
    process = spawn(
        json.dumps(commands), *watched, python=("-c", program), env=os.environ | {"EDGE_FSDIL_HOME": str(home)}
    )
    assert process.communicate()[1].splitlines()[-1] == '["numpy"]'
    assert Classifier(home).status().domains == ["day", "night"]


@pytest.mark.parametrize(("backbone", "method"), [("tiny_clip", "pgo-lda"), ("tiny_dino", "vprompt")])
def test_an_export_runs_without_this_package(tmp_path, request, run, folders, backbone, method):
    classifier = Classifier.create(tmp_path / "home", ["red", "green", "blue"], request.getfixturevalue(backbone))
    classifier.set_region("0.1,0.2,0.7,0.6")
    classifier.learn("day", folders / "day/train", method=method, epochs=2, force=True)
    run("export", "--out", tmp_path / "model", "--home", classifier.home)
    file = folders / "night/test/green/0.png"
    without = (
        "import runpy, sys; sys.modules.update(edge_fsdil=None, torch=None); sys.argv.pop(0); "
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    found = json.loads(
        subprocess.check_output([sys.executable, "-c", without, tmp_path / "model/classify.py", file], cwd=tmp_path)
    )
    assert found["best"] == classifier.predict(file).best
    expected = Classifier(classifier.home, precision="fp32").predict(file)  # as the export is
    assert (found["best"], found["confidence"]) == (expected.best, pytest.approx(expected.confidence, abs=1e-4))
    assert (found["label"], found["novelty"]) == (expected.label, pytest.approx(expected.novelty, rel=1e-4))

    trtexec = tmp_path / "trtexec"
    trtexec.write_text('#!/bin/sh\necho "$@"\nexit 7\n')
    trtexec.chmod(0o755)
    script = subprocess.run(
        ["bash", tmp_path / "model/build_engine.sh"],
        env=os.environ | {"TRTEXEC": str(trtexec)},
        capture_output=True,
        text=True,
    )
    assert script.returncode == 7 and "--shapes=image:1x32x32x3,thresholds:1x1,weight:3x" in script.stdout
    assert (",prompts:1x3x10x32," in script.stdout) == (method == "vprompt")


def test_a_class_is_added_from_a_video(home, tmp_path, run):
    (tmp_path / "yellow").mkdir()
    write_clip(tmp_path / "yellow/clip.mp4", [picture("yellow", seed=seed) for seed in range(12)])
    assert (
        run("classes", "add", "yellow", "--from", tmp_path, "--home", home, "--method", "lda", "--json").json["images"]
        > 3
    )
    assert Classifier(home).predict(picture("yellow", seed=40)).best == "yellow"


def test_one_correction_is_dropped_and_the_later_one_stays(home, run):
    classifier = Classifier(home)
    first, later = (classifier.correct(picture(name, "night"), name).version for name in ("red", "green"))
    found = run("rollback", "--only", first, "--home", home, "--json").json
    assert (found["version"], found["left"], found["taken_away"][0]) == (later + 1, later, "1 correction")
    assert classifier.predict(picture("green", "night")).label == "green"


def test_a_lone_home_and_a_site_of_one_camera_behave_alike(home, tmp_path, run):
    status = run("status", "--home", home, "--json").json
    assert status["version"] == 1 and list(status["views"]) == ["default"]
    site = write_site(tmp_path / "site", 97, home)
    for place in (("--site", site), ("--home", home, "--camera", 97)):
        assert "camera 97 cannot be opened" in run("infer", *place, expect=1).err


def test_publish_goes_by_the_name_that_it_is_given(home, run, monkeypatch):
    def refuse(config, fleet, its_home, sender):
        raise edge_fsdil.EdgeFsdilError(f"{sender} offered it to {fleet}.", "That is all.")

    monkeypatch.setattr("edge_fsdil.outputs.fleet.publish", refuse)
    flags = ("--mqtt", f"mqtt://127.0.0.1:{free_port()}", "--fleet", "gates", "--name", "north")
    assert "north offered it to gates" in run("publish", "--home", home, *flags, expect=1).err
