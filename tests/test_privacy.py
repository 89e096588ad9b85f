"""Every file that capture, `learn` and `serve` write, and every connection they open, seen from outside by strace."""

import io
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from edge_fsdil.sources.pictures import prepare
from edge_fsdil.store.version_file import read_version
from pictures import CLASSES, picture
from services import Served

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="strace is Linux's")

# Importing filelock 4.1, the newest for Python 3.10, makes an empty file to try hard links on,
# after Python's own 4-byte trial of the temp folder.
FILELOCK_PROBES = re.compile(
    f'"{re.escape(tempfile.gettempdir())}/' + r'(\w{8}", O_RDWR\|O_CREAT\|O_EXCL|tmp\w{8}/probe-source")'
)


def test_no_pixels_are_written_and_no_outside_connection_is_opened(tmp_path, camera, tiny_dino, spawn):
    assert shutil.which("strace"), "strace is missing: tools/test.sh installs it"
    home, log = tmp_path / "home", tmp_path / "calls"
    trace = [
        "strace",
        "-f",
        "-qq",
        "-A",
        "-y",
        "--seccomp-bpf",
        "-o",
        log,
        "-e",
        "trace=open,openat,creat,connect,sendto",
        sys.executable,
        "-B",
        "-m",
        "edge_fsdil",
    ]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}

    def traced(*arguments, **options):
        return subprocess.Popen(
            [*trace, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
        )

    flags = (
        "--classes",
        ",".join(CLASSES),
        "--backbone",
        tiny_dino,
        "--countdown",
        0,
        "--shots",
        1,
        "--epochs",
        1,
        "--force",
    )
    first = traced("learn", "--domain", "day", "--camera", camera.url, "--home", home, *flags)
    assert first.communicate() and first.returncode == 0
    served = Served(traced, home, camera.url, "--unsure-frames", 5)
    try:
        for name in CLASSES:
            served.capture(camera, name)
        noise = np.random.default_rng(0).integers(0, 256, (1000, 1000, 3), np.uint8)
        Image.fromarray(noise).save(upload := io.BytesIO(), "PNG")  # larger than web frameworks keep in memory
        served.http.post("/api/classify", content=upload.getvalue()).raise_for_status()
        served.http.get("/api/frame").raise_for_status()
        served.post("learn", domain="night", epochs=1, force=True)
        assert served.finished_job()["result"]["activated"]
    finally:
        psutil.Process(served.process.pid).children()[0].send_signal(signal.SIGTERM)
        served.process.wait(30)

    calls = log.read_text()
    assert set(re.findall(r'inet_(?:addr|pton)\((?:AF_INET6, )?"([^"]+)"', calls)) == {"127.0.0.1"}
    assert set(re.findall(r"port=htons\((\d+)\)", calls)) == {str(camera.port)}

    opened = re.findall(r'"([^"]+)", [A-Z_|]*O_(?:WRONLY|RDWR)', FILELOCK_PROBES.sub("", calls))
    written = {Path(path) for path in opened if not path.startswith(("/dev/null", "/proc/"))}
    ours = [home, *(Path(os.environ[name], "edge-fsdil") for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"))]
    assert any(home in path.parents for path in written)
    assert [path for path in written if not any(folder in path.parents for folder in ours)] == []

    # The home got one write for each file that it holds and for each move of the pointer, and none came and went.
    files = [path for path in home.rglob("*") if path.is_file() and path.stat().st_size]
    assert sorted(path.name for path in files) == [
        "000000.safetensors",
        "000001.safetensors",
        "000002.safetensors",
        "active.json",
        "config.toml",
    ]
    assert (
        len([path for path in written if home in path.parents and path.name.startswith(".partial")]) == len(files) + 2
    )
    assert home.stat().st_mode & 0o077 == 0 and all(path.stat().st_mode & 0o077 == 0 for path in files)

    version, size = read_version(home / "versions/000002.safetensors"), prepare(picture("red"), 32).size
    tensors = [
        *version.state.values(),
        *(
            array
            for part in (version.prompts, version.head, *version.statistics)
            for array in vars(part).values()
            if isinstance(array, np.ndarray)
        ),
    ]
    assert all(array.dtype in (np.float32, np.int64) and array.size < size / 4 for array in tensors)
    assert (home / "versions/000002.safetensors").stat().st_size < sum(array.nbytes for array in tensors) + 5000
