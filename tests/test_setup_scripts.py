"""The set-up scripts' branches. Stand-ins play apt, pip, torch and the release file, and nothing is fetched."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LOG = 'echo "${0##*/} $*" >> "$CALLS"'
PROGRAMS = {
    "apt-get": f'{LOG}; case "$*" in *"${{APT_LACKS:-nothing}}"*) exit 100; esac',
    "sudo": 'exec "$@"',
    "ldconfig": 'echo "$SYSTEM_LIBRARIES"',
    "nvidia-smi": '[ -n "$GPU" ]',
    # Real venvs, but quick ones that see nothing of this machine's packages.
    "python3": f"""[ "$2" = venv ] || exec "{sys.executable}" -S "$@"
        {LOG}; "{sys.executable}" -m venv --without-pip "$VENV" && install /dev/null "$VENV/bin/pip" """,
}
CHECKS = """
import os, sys, torchvision
sys.exit(os.environ.get("VIDEO_FAULT") if "pyav" in sys.argv or not sys.argv[1:] else None)
"""


class Machine:
    def __init__(self, folder):
        self.folder, self.venv, self.modules = folder, folder / "a venv", folder / "modules"
        for made in (folder / "bin", self.modules):
            made.mkdir()
        for name, script in PROGRAMS.items():
            (folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / "bin" / name).chmod(0o755)
        shutil.copy(ROOT / "tests/doubles/fake_pip.py", self.modules / "pip.py")
        shutil.copytree(ROOT / "tools", folder / "checkout/tools")
        (checks := self.modules / "edge_fsdil/measure/doctor").mkdir(parents=True)
        (checks / "libraries.py").write_text(CHECKS)
        (self.modules / "edge_fsdil/__init__.py").touch()
        (self.modules / "edge_fsdil/__main__.py").write_text("raise SystemExit('doctor found a problem')")

    def flash(self, l4t, opencv_numpy="1.21.5"):
        major, minor = l4t.split(".", 1)
        (self.folder / "release").write_text(
            f"# R{major} (release), REVISION: {minor}, GCID: 1, BOARD: generic\n# R99, REVISION: 9.0\n"
        )
        if opencv_numpy:
            build = f"  Python 3:\n    numpy:    /usr/lib/python3/numpy/core/include (ver {opencv_numpy})"
            (self.modules / "cv2.py").write_text(f"getBuildInformation = lambda: {build!r}")

    def run(self, script, *arguments, expect=0, **variables):
        """Returns the calls that the script made, one a line."""
        calls = self.folder / "calls"
        calls.write_text("")
        environment = {
            "PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": self.modules,
            "PYTHONDONTWRITEBYTECODE": "1",
            "SYSTEM_PYTHON": "python3",
            "L4T_RELEASE_FILE": self.folder / "release",
            "VENV": self.venv,
            "CALLS": calls,
            "GPU": "Orin",
            "SYSTEM_LIBRARIES": "libcudnn.so.9 libnvdla_compiler.so",
        }
        command = ["bash", self.folder / "checkout/tools" / script, *arguments]
        ended = subprocess.run(command, env=environment | variables, capture_output=True, text=True, timeout=120)
        assert ended.returncode == expect, ended.stderr
        self.said = ended.stdout + ended.stderr
        return calls.read_text()

    def torch_builds(self):
        return sorted(path.stem for path in self.venv.glob("lib/*/site-packages/torch*.dist-info"))

    def pins(self):
        return (self.venv / "constraints.txt").read_text().split()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("l4t", "gpu", "opencv_numpy", "build", "pins"),
    [
        ("36.4.3", "Orin", "2.0.2", "cu126", ["numpy>=1.26,<2", "cuda-python==12.6.*"]),
        ("38.2.0", "Thor", "1.26.4", "cu130", ["numpy>=1.26,<2", "cuda-bindings==13.*"]),
        ("39.2.0", "Orin", "2.3.5", "cu132", ["numpy>=2,<3", "cuda-bindings==13.*"]),
    ],
)
def test_each_jetpack_gets_its_own_builds_and_ends_on_the_gpu(machine, l4t, gpu, opencv_numpy, build, pins):
    machine.flash(l4t, opencv_numpy)
    calls = machine.run("setup_jetson.sh", GPU=gpu)
    assert machine.pins() == [*pins, f"torch==2.11.0+{build}", f"torchvision==2.11.0+{build}"]
    assert all("--constraint" in call for call in calls.splitlines() if call.startswith("pip install"))
    assert ("--no-deps --ignore-installed nvidia-cudss-cu12" in calls) == (build == "cu126")
    assert "venv --system-site-packages" in calls and "python3-libnvinfer" in calls
    assert "python3-opencv" not in calls and "nvidia-jetpack" not in calls and "dla-compiler" not in calls
    assert calls.endswith("compute on cuda\n") and f"computed correctly on {gpu}" in machine.said


@pytest.mark.parametrize(("l4t", "package"), [("36.4.0", "nvidia-jetpack"), ("38.4.0", "python3-opencv")])
def test_a_bare_board_gets_what_it_lacks(machine, l4t, package):
    machine.flash(l4t, opencv_numpy=None)
    calls = machine.run("setup_jetson.sh", GPU="Thor", SYSTEM_LIBRARIES="", APT_LACKS="dla-compiler")
    assert ("nvidia-l4t-dla-compiler" in calls) == ("a slower engine" in machine.said) == l4t.startswith("36")
    assert "--no-remove" in calls and f"libopenblas0 {package}\n" in calls and machine.pins()[0] == "numpy>=1.26,<2"


def test_a_torch_that_was_not_built_for_the_board_is_replaced_and_a_good_one_kept(machine):
    machine.flash("39.2.0")
    machine.run("setup_jetson.sh", TORCH_INDEX="mirror/cu130")
    assert "torch==2.11.0+cu130" in machine.pins()
    machine.run("setup_jetson.sh")
    assert machine.pins()[2:] == ["torch==2.11.0+cu132", "torchvision==2.11.0+cu132"]
    assert "--index-url" not in machine.run("setup_jetson.sh")


def test_a_gpu_out_of_reach_fails_the_set_up_until_it_computes(machine):
    machine.flash("36.4.3")
    machine.run("setup.sh", GPU="", expect=1)
    assert "video,render" in machine.said
    assert "compute on cuda" in machine.run("setup.sh")
    install, _ = machine.run("setup.sh", "test", VIDEO_FAULT="No video", expect=1).splitlines()
    assert install == f"pip install --progress-bar off --constraint {machine.venv}/constraints.txt --editable .[test]"


def test_an_image_is_built_without_a_release_file_or_a_gpu(machine):
    assert "dla-compiler" not in machine.run("setup_jetson.sh", "--no-check", L4T="36.4", GPU="", SYSTEM_LIBRARIES="")
    assert "torch==2.11.0+cu126" in machine.pins() and "doctor" not in machine.said


@pytest.mark.parametrize(
    ("l4t", "cause"),
    [(None, "not a Jetson"), ("35.6.0", "older than JetPack 6.1"), ("36.3.0", "older than JetPack 6.1")],
)
def test_other_machines_are_refused_before_anything_is_installed(machine, l4t, cause):
    if l4t:
        machine.flash(l4t)
    assert machine.run("setup_jetson.sh", expect=1) == "" and cause in machine.said


def test_it_tells_its_steps_and_its_result_and_pips_own_words_only_if_that_fails(machine):
    machine.run("setup.sh", GPU="", INDEX_IS_DOWN="1")
    assert "  Downloading torch (555.1 MB)" in machine.said and "WARNING" not in machine.said
    assert len(machine.said.splitlines()) < 15 and machine.said.splitlines()[-1].startswith("edge-fsdil is installed")
    shutil.rmtree(machine.venv)
    machine.run("setup.sh", GPU="", INDEX_IS_DOWN="1", TORCH_INDEX="mirror/cpu", expect=1)
    assert "No matching distribution" in machine.said and "WARNING" not in machine.said


def test_a_machine_without_a_gpu_gets_the_cpu_builds_once(machine):
    *_, torch, project = machine.run("setup.sh", GPU="").splitlines()
    assert torch.endswith("--index-url https://download.pytorch.org/whl/cpu torch torchvision")
    assert project == "pip install --progress-bar off --editable ."
    assert {part.name for part in machine.venv.glob("lib/*/site-packages/torch/*")} == {"__init__.py", "lib"}
    assert machine.run("setup.sh", GPU="") == f"{project}\n"


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [([], {"GPU": "RTX"}), (["tensorrt"], {"GPU": ""}), ([], {"GPU": "", "TORCH_INDEX": ""})],
)
def test_pip_chooses_torch_for_a_gpu_or_when_told_to(machine, arguments, variables):
    calls = machine.run("setup.sh", *arguments, **variables)
    assert "--index-url" not in calls and "--editable" in calls


def test_only_an_index_that_the_user_named_is_never_replaced(machine):
    assert "--editable" not in machine.run("setup.sh", GPU="", INDEX_IS_DOWN="1", TORCH_INDEX="mirror/cpu", expect=1)
    assert "--editable" in machine.run("setup.sh", GPU="", INDEX_IS_DOWN="1") and "fills 6 GB" in machine.said


@pytest.mark.parametrize("variables", [{"GPU": "", "INDEX_IS_DOWN": "1"}, {"GPU": ""}, {"GPU": "RTX"}])
def test_a_lone_cpu_torch_on_disk_is_not_left_beside_another_builds_torchvision(machine, variables):
    machine.run("setup.sh", LOCAL_TORCH="2.11.0+local", **variables)
    assert machine.torch_builds() == ["torch-2.11.0", "torchvision-2.11.0"]


def test_a_broken_pair_is_mended_and_any_other_fault_fails_the_set_up_with_its_cause(machine):
    machine.run("setup.sh", GPU="")
    (torchvision,) = machine.venv.glob("lib/*/site-packages/torchvision/__init__.py")
    torchvision.write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    assert "pip uninstall" in machine.run("setup.sh", GPU="")
    assert machine.torch_builds() == ["torch-2.11.0+cpu", "torchvision-2.11.0+cpu"]
    assert "pip uninstall" not in machine.run("setup.sh", GPU="", VIDEO_FAULT="No video", expect=1)
    assert "No video" in machine.said and "repeat this script" in machine.said
    torchvision.write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    machine.run("setup.sh", TORCH_INDEX="mirror/cpu", LOCAL_TORCH="2.11.0+local", expect=1)
    assert "nms does not exist" in machine.said and "repeat this script" in machine.said
