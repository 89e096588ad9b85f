"""Settings and class names as people really write them, and the limits."""

import io
import json
import os
import resource
import struct
import tracemalloc
import zlib

import pytest
from PIL import Image

from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.site.config import read_setup
from edge_fsdil.site.folder import SiteFolder
from pictures import picture, shots, write_folder


def test_class_folders_match_in_any_case(home, tmp_path):
    assert Classifier(home).score(write_folder(tmp_path / "loud", {"RED": [picture("red")]})).per_class == {"red": 100}


def test_a_class_that_only_the_test_split_has_is_checked_for_reading_unknown(tmp_path, tiny_dino, run):
    day = shots("day", 6)
    write_folder(tmp_path / "set/train", {name: day[name] for name in ("red", "green")})
    for split in ("test", "ground_truth"):
        write_folder(tmp_path / "set" / split, {"blue": day["blue"]})
    flags = "--home", tmp_path / "home", "--backbone", tiny_dino, "--method", "lda", "--domain", "day"
    told = run("learn", "--from", tmp_path / "set", *flags).out
    found = Classifier(tmp_path / "home").predict(day["blue"])
    assert set(found[0].probabilities) == {"red", "green"}
    assert f"pictures of 'blue', which it did not train on, {sum(not each.label for each in found)} read" in told


def test_files_from_windows_editors_equal_clean_ones(tmp_path):
    (tmp_path / "config.toml").write_bytes('\ufeff# the gate\r\n\r\n  camera = " csi://1 "  \r\nhold = 3\r\n'.encode())
    SiteFolder(tmp_path, {}).set_setting("roi", "0,0,1,1")
    config = read_setup(tmp_path, {}).config
    assert (config.camera, config.hold, config.roi) == ("csi://1", 3, "0,0,1,1")
    assert "# the gate" in (tmp_path / "config.toml").read_text()


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text("hold = 1\nport = 1\ncamera = 1")
    monkeypatch.setenv("EDGE_FSDIL_HOLD", "2")
    monkeypatch.setenv("EDGE_FSDIL_PORT", "2")
    config = read_setup(tmp_path, {"hold": 3}).config
    assert (config.hold, config.port, config.camera) == (3, 2, 1)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (b"camrea = 0", "camrea"),
        (b"hold = -1", "hold"),
        ("hold = 1".encode("utf-16"), "UTF-8"),
        (b'mqtt = "mqtt://me:s3cret@x', "line 1"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, named):
    (tmp_path / "config.toml").write_bytes(text)
    with pytest.raises(EdgeFsdilError, match=named) as refusal:
        read_setup(tmp_path, {})
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("names", "named"),
    [
        (["Open", "shut", "open "], "'open' is given twice"),
        (["a", "夜" * 60], "夜' is too long for the text tower"),
        ([], "1 to 1000"),
    ],
)
def test_a_wrong_class_is_named(tmp_path, tiny_clip, names, named):
    with pytest.raises(EdgeFsdilError, match=named):
        Classifier.create(tmp_path / "home", names, tiny_clip)
    assert not (tmp_path / "home").exists()


def test_past_the_limits_it_refuses_within_little_memory_and_time(home, tmp_path, spawn):
    Image.new("L", (1, 1)).save(png := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">IIBBBBB", 12_000, 12_000, 8, 6, 0, 0, 0)
    (tmp_path / "huge.png").write_bytes(
        png.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + png.getvalue()[33:]
    )
    (tmp_path / "classes.txt").write_text("\n".join(map(str, range(100_000))))
    layout = json.dumps(
        {"__metadata__": {"format": "1"}, "x": {"dtype": "F32", "shape": [1 << 29], "data_offsets": [0, 1 << 31]}}
    ).encode()
    (tmp_path / "huge.fsdil").write_bytes(struct.pack("<Q", len(layout)) + layout)
    os.truncate(tmp_path / "huge.fsdil", 8 + len(layout) + (1 << 31))

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (600 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    for command, cause in {
        ("infer", tmp_path / "huge.png", "--home", home): "120 megapixels",
        ("init", "--classes-file", tmp_path / "classes.txt", "--home", tmp_path / "new"): "1 to 1000 classes",
        ("load", tmp_path / "huge.fsdil", "--home", home): "at most 1 GB",
        ("learn", "--domain", "x", "--shots", 10**9, "--home", home): "at most 64",
    }.items():
        process = spawn(*command, preexec_fn=cap, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
        assert cause in process.communicate()[1] and process.returncode == 1, command


def test_ten_times_the_pictures_take_score_no_more_memory(home):
    def peak(count):
        tracemalloc.start()
        assert classifier.score({"red": (picture("red", seed=seed) for seed in range(count))}).images == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    classifier = Classifier(home)
    classifier.score(shots("day", 1))
    assert peak(400) < 1.5 * peak(40)
