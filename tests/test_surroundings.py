"""What a shell, a container or a network hands the program: its home, proxies, limits and lists of files."""

import io
import os
import pwd
import socketserver
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import tqdm
from PIL import Image

from camera import serving
from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.core import process
from edge_fsdil.core.paths import downloads_path
from edge_fsdil.model import checkpoints
from edge_fsdil.model.loading import obtain_backbone
from edge_fsdil.teaching import starting
from pictures import picture


@pytest.mark.parametrize(
    ("given", "expected"),
    [(["1", "10", "2"], ["1", "2", "10"]), (["10", "1", "2"], ["1", "2", "10"]), (["2", "10", "1"], ["2", "10", "1"])],
)
def test_a_shells_list_of_numbered_files_goes_by_their_numbers(home, tmp_path, run, given, expected):
    for name in given:
        Image.fromarray(picture("red")).save(tmp_path / f"{name}.png")
    lines = run("infer", "--home", home, "--json", *(tmp_path / f"{name}.png" for name in given)).lines
    assert [Path(line["source"]).stem for line in lines] == expected


def test_a_user_without_a_home_is_told_what_to_set(tmp_path, run, monkeypatch, tiny_dino):
    for name in ("HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert "Set HOME" in run("status", expect=1).err
    assert "Set HOME" in run("init", "--home", tmp_path, "--classes", "a,b", "--backbone", tiny_dino, expect=1).err
    for flags in (["--home", "~/x"], ["--home", tmp_path, "--backbone", "~no-such-user/x"]):
        assert "names a home folder that is not known" in run("init", "--classes", "a,b", *flags, expect=1).err


@pytest.mark.parametrize("scheme", ["socks5", "socks"])
def test_the_first_download_goes_through_a_socks_proxy(tmp_path, spawn, scheme):
    class Proxy(socketserver.BaseRequestHandler):
        def handle(self):  # it passes nothing on
            greetings.append(self.request.recv(1))

    with socketserver.TCPServer(("127.0.0.1", 0), Proxy) as proxy, serving(proxy):
        here, greetings = f"127.0.0.1:{proxy.server_address[1]}", []
        environment = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
        environment |= {"ALL_PROXY": f"{scheme}://{here}", "HF_ENDPOINT": f"http://{here}", "HF_HOME": str(tmp_path)}
        flags = "--home", tmp_path / "home", "--classes", "a,b", "--backbone", "facebook/none"
        said = spawn("init", *flags, env=environment).communicate()[1]
    assert set(greetings) == {b"\x05"} and "the proxy in ALL_PROXY" in said


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_download_leaves_one_copy_and_the_hubs_own_cache_alone(tmp_path, monkeypatch, tiny_dino, is_cached):
    def download(repository, name, cache_dir):
        (folder := Path(cache_dir or tmp_path, "models--facebook--tiny")).mkdir(exist_ok=True)
        (folder / name).write_bytes(Path(tiny_dino, name).read_bytes())
        return folder / name

    monkeypatch.setattr(checkpoints, "hf_hub_download", download)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    if is_cached:
        download("", "config.json", None)
    obtain_backbone("facebook/tiny")
    assert len(list(tmp_path.rglob("*.safetensors"))) == 1 + is_cached and not list(downloads_path().glob("models*"))


def test_the_downloads_progress_never_goes_back_with_two_bars(monkeypatch):
    monkeypatch.setattr(tqdm, "update", tqdm.update)
    starting.report_downloads((heard := []).append)
    with tqdm(total=4 << 20, disable=True) as arrived, tqdm(total=4 << 20, disable=True) as written:
        for bar, halves in [(arrived, 5), (written, 2), (arrived, 1), (written, 6)]:
            for _ in range(halves):
                bar.update(1 << 19)
    assert [(done >> 20, total >> 20) for _, done, total in heard] == [(1, 4), (2, 4), (3, 4), (4, 4)]


def test_no_core_is_dumped_and_memory_is_locked_only_where_there_is_no_limit():
    program = f"""
import resource, {process.__name__} as process
def locked():
    return int(open("/proc/self/status").read().partition("VmLck:")[2].split()[0])
resource.setrlimit(resource.RLIMIT_MEMLOCK, (1 << 16, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]))
process.prepare_process()
assert resource.getrlimit(resource.RLIMIT_CORE) == (0, 0) and not locked()
resource.getrlimit = lambda _: (resource.RLIM_INFINITY,) * 2
process.prepare_process()
print(locked())
"""
    locked = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    may_lock = int(Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0], 16) >> 14 & 1
    assert bool(int(locked)) == bool(may_lock)  # by the capability IPC_LOCK


def test_a_site_with_nothing_in_it_and_one_nested_without_end_are_refused(tmp_path, run):
    (tmp_path / "site.toml").touch()
    assert "names no camera" in run("status", "--site", tmp_path, expect=1).err
    (tmp_path / "site.toml").write_text("hold = " + "[" * 5_000)
    assert "Correct the file" in run("status", "--site", tmp_path, expect=1).err


@pytest.mark.parametrize("size", [(100_000_000, 1), (1, 65_536)])
def test_a_picture_with_an_endless_side_is_refused(home, size):
    (image := Image.new("1", size)).save(file := io.BytesIO(), "PNG")
    for given in (image, file.getvalue()):
        with pytest.raises(EdgeFsdilError, match="longer than 65,535 pixels"):
            Classifier(home).predict(given)
