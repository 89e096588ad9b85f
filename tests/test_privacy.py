"""Every file that capture, `learn` and `serve` write, and every connection they open, seen from outside by strace."""

import io
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image
from safetensors.numpy import load_file

from edge_fsdil.versions.file import read_summary, read_version
from pictures import CLASSES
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
    trace = ["strace", "-f", "-qq", "-A", "-y", "--seccomp-bpf", "-o", log]
    trace += ["-e", "trace=open,openat,creat,/^rename,connect,sendto", sys.executable, "-B", "-m", "edge_fsdil"]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}

    def traced(*arguments, **options):
        return subprocess.Popen(
            [*trace, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
        )

    flags = ["--classes", ",".join(CLASSES), "--backbone", tiny_dino, "--countdown", 0, "--shots", 1]
    flags += ["--method", "lda", "--force"]  # the page's lesson trains prompts
    first = traced("learn", "--domain", "day", "--camera", camera.url, "--home", home, *flags)
    assert first.communicate() and first.returncode == 0
    served = Served(traced, home, camera.url, "--unsure-frames", 5)
    try:
        for name in CLASSES:
            served.capture(camera, name)
        noise = np.random.default_rng(0).integers(0, 256, (1000, 1000, 3), np.uint8)
        Image.fromarray(noise).save(upload := io.BytesIO(), "PNG")  # larger than web frameworks keep in memory
        for route in ("classify", "moments"):
            served.http.post(f"/api/{route}", content=upload.getvalue()).raise_for_status()
        frozen, moments = served.post("frozen")["id"], [one["id"] for group in served.get("moments") for one in group]
        assert len(moments) > len(CLASSES)
        for route in ("frame", f"frozen/{frozen}", f"shots/{moments[0]}", "events.csv"):
            served.http.get(f"/api/{route}").raise_for_status()
        served.http.put(f"/api/shots/{moments[-1]}", json={"label": "red"}).raise_for_status()
        served.post("learn", domain="night", epochs=1, force=True)
        assert served.finished_job()["result"]["activated"]
        last = served.post("correct", label="red", picture=served.post("recent")["id"])["version"]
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

    # Beside scratch files that take their place, only the history is written.
    files = [path for path in home.rglob("*") if path.is_file() and path.stat().st_size]
    versions = [f"{number:06}.safetensors" for number in range(last + 1)]
    parts = {f"{digest}.part" for name in versions for digest in read_summary(home / "versions" / name).parts.values()}
    small = {"active.json", "active.json.copy", "config.toml", "last-lesson.json", ".events.pulse"}
    assert {path.name for path in files} | small == {*versions, *parts, *small, "events.sqlite"}
    assert all(path.stat().st_size < 8000 for path in files if path.name in small)
    in_home = {path for path in written if home in path.parents and not path.name.endswith(".lock")}
    moves = dict(re.findall(r'rename\w*\([^"]*"([^"]+)", [^"]*"([^"]+)"', calls))
    lasting = {path.name for path in files} | {"events.sqlite-journal", "lesson-in-progress.json"}
    assert {Path(moves.get(str(path), path)).name for path in in_home} <= lasting
    assert home.stat().st_mode & 0o077 == 0 and all(path.stat().st_mode & 0o077 == 0 for path in files)

    with closing(sqlite3.connect(home / "events.sqlite")) as history:
        assert history.execute("SELECT count(*) FROM events").fetchone()[0] > 0
        assert all(len(line) < 300 and "X'" not in line for line in history.iterdump() if line.startswith("INSERT"))

    # Every tensor is a parameter or a sum of features, and the file holds next to nothing beside them.
    width = read_version(home / "versions" / versions[-1]).spans[-1].stop
    for path in (home / "versions").iterdir():
        tensors = load_file(path)
        assert all(array.dtype.kind == "f" or array.ndim == 1 for array in tensors.values())
        assert all(array.shape[-1:] <= (width,) for array in tensors.values())
        assert path.stat().st_size < sum(array.nbytes for array in tensors.values()) + 8000
