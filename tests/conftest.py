import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass

# Before NumPy and PyTorch load. Their threads spin, and starve the other worker.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")

import pytest
from hypothesis import settings

from camera import MjpegCamera
from edge_fsdil import Classifier
from edge_fsdil.cli.main import main
from edge_fsdil.core.paths import shipped
from pictures import CLASSES, shots, write_folder

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def user_folders(tmp_path_factory):
    """Backbones and engines are shared by the whole run, and never touch the user's own."""
    root = tmp_path_factory.mktemp("user")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("EDGE_FSDIL_")]:
            patch.delenv(name)
        hub = os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")  # noqa: PTH118
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", hub))
        patch.setenv("XDG_DATA_HOME", str(root / "data"))
        patch.setenv("XDG_CACHE_HOME", str(root / "cache"))
        one_thread = (shipped("device_configs") / "cpu.toml").read_text().replace("threads = 0", "threads = 1")
        (root / "device.toml").write_text(one_thread)  # tiny towers gain nothing from more
        patch.setenv("EDGE_FSDIL_DEVICE_CONFIG", str(root / "device.toml"))
        yield root


@pytest.fixture(scope="session")
def tiny_dino(tmp_path_factory):
    import backbones  # late, since the cameras' tests also run where there is no PyTorch

    return str(backbones.save_transformer(tmp_path_factory.mktemp("dino"), "dinov2"))


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    import backbones

    return f"local-dir:{backbones.save_clip(tmp_path_factory.mktemp('clip'))}"


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    for domain in ("day", "night"):
        write_folder(root / domain / "train", shots(domain, 6))
        write_folder(root / domain / "test", shots(domain, 6, first_seed=100))
    return root


@pytest.fixture(scope="session")
def _day_home(tmp_path_factory, tiny_dino):
    path = tmp_path_factory.mktemp("day") / "home"
    assert Classifier.create(path, CLASSES, tiny_dino).learn("day", shots("day", 6), epochs=3).activated
    return path


@pytest.fixture
def home(tmp_path, _day_home):
    """At version 1, which has learned the day."""
    return shutil.copytree(_day_home, tmp_path / "home")


@pytest.fixture
def gaining(monkeypatch):
    """These pictures are too easy for trained prompts to show a gain, so the guard is told that they do."""
    monkeypatch.setattr("edge_fsdil.versions.version.are_plain", lambda *_: False)
    monkeypatch.setattr("edge_fsdil.learning.guard.lack_of_gain", lambda *_: None)


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def run(capsys, monkeypatch):
    """A command in this process, through the real entry point."""

    def command(*arguments, expect=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["edge-fsdil", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        outcome = Outcome(ended.value.code or 0, *capsys.readouterr())
        assert outcome.code == expect, outcome.err
        return outcome

    return command


@pytest.fixture
def spawn():
    """A command as a process, which is killed after the test."""
    started = []

    def command(*arguments, python=("-m", "edge_fsdil"), **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([sys.executable, *python, *map(str, arguments)], **pipes | options))
        return started[-1]

    yield command
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def camera():
    with MjpegCamera() as running:
        yield running


@pytest.fixture
def notices(caplog):
    log = logging.getLogger("edge_fsdil")
    log.addHandler(caplog.handler)
    yield caplog
    log.removeHandler(caplog.handler)
