"""Labelled pictures as people keep them and tools export them, and the text files that name classes."""

import io
import shutil
import tracemalloc
import unicodedata
import zipfile

import numpy as np
import pytest
from PIL import Image

from edge_fsdil import EdgeFsdilError
from edge_fsdil.pictures.crops import prepare
from edge_fsdil.pictures.folders import read_examples
from edge_fsdil.pictures.labels import Label, read_class_list, read_labels
from edge_fsdil.pictures.region import Region
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.site.labelled import labelled_views
from pictures import picture
from rtsp import write_clip
from sites import write_site

Image.fromarray(picture("red")).save(_file := io.BytesIO(), "PNG")
PNG = _file.getvalue()


@pytest.fixture(params=["folder", "archive"])
def lay_out(request, tmp_path):
    """Puts a picture under each name, in a folder or in a zip archive."""

    def write(names, data=PNG):
        if request.param == "archive":
            with zipfile.ZipFile(tmp_path / "export.tm", "w", zipfile.ZIP_DEFLATED) as archive:
                for name in names:
                    archive.writestr(name, data)
            return tmp_path / "export.tm"
        for name in names:
            (tmp_path / "export" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "export" / name).write_bytes(data)
        return tmp_path / "export"

    return write


def counts(examples):
    return tuple({name: len(own) for name, own in split.items()} for split in examples[:2])


def classes(split, each=1, names=("open", "shut")):
    return [f"{split}/{name}/{number}.png" for name in names for number in range(each)]


BOTH, TWICE = {"open": 1, "shut": 1}, {"open": 2, "shut": 2}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (classes("train", 2) + classes("valid") + classes("test", 3), (TWICE, BOTH)),
        (classes("Training Set", 2) + classes("TEST"), (TWICE, BOTH)),
        (classes("doors v2/train", 2) + classes("doors v2/val") + ["README.txt"], (TWICE, BOTH)),
        (classes("seg_train/seg_train", 2) + classes("seg_test/seg_test") + ["seg_pred/1.png"], (TWICE, BOTH)),
        (classes("train"), (BOTH, {})),
        (classes("train") + classes("validation", names=("OPEN", "ajar")), (BOTH, {"open": 1})),
        ([f"{name}/{split}/1.png" for name in BOTH for split in ("Train", "val")], (BOTH, BOTH)),
        (["open-!-0.png", "open-!-1.png", "shut-!-0.png", "shut-!-1.png", "manifest.json"], (TWICE, {})),
        (["dataset/open/1.png", "dataset/shut/1.png", "train/1-unknown.png"], (BOTH, {})),
        (["train/1.png", "bus/1.png"], ({"bus": 1, "train": 1}, {})),
        (["train/good/1.png", "test/crack/1.png", "ground_truth/crack/1.png"], ({"good": 1}, {})),
        (["train/good/1.png", "test/good/1.png", "test/crack/1.png", "masks/1.png"], ({"good": 1}, {"good": 1})),
        ([*classes("train", names=("june", "july")), "bus/june/1.png"], ({"bus": 1, "train": 2}, {})),
    ],
)
def test_layouts(lay_out, names, expected):
    examples = read_examples(lay_out(names))
    assert counts(examples) == expected
    assert np.array_equal(prepare(next(iter(examples.learn.values()))[0], 16), prepare(PNG, 16))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train/images/1.png", "valid/images/1.png"], "no training split with a folder for each class"),
        (["train/1.png", "test/1.png", "valid/1.png"], "no training split with a folder for each class"),
        (["train/1.png", "test/1.png", "runs/1.png"], "no training split with a folder for each class"),
        (["a/train/good/1.png", "a/test/bad/1.png", "a/masks/1.png", "b/1.png"], "splits inside 'a'"),
        (["1.png", "2.png"], "no class folders with pictures"),
    ],
)
def test_pictures_without_classes_are_refused(lay_out, names, cause):
    with pytest.raises(EdgeFsdilError, match=cause):
        read_examples(lay_out(names))


def test_names_and_litter_as_systems_leave_them(lay_out, tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "tür auf") for form in ("NFC", "NFD"))
    kept = [f"{composed}/A.JPG", f"{decomposed.upper()}/june/week 1/b.Png", "夜/c.jpeg", "夜/no ending"]
    litter = [
        "夜/.DS_Store",
        "夜/._c.jpeg",
        "夜/@eaDir/c.jpg",
        "__MACOSX/夜/c.jpg",
        ".git/x.png",
        "夜/c.txt",
        "../up/x.png",
    ]
    path = lay_out(kept + litter)
    if path.is_dir():
        (path / "夜/Thumbs.db").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(600))
        (path / "夜/loop").symlink_to(path / "夜")
    found = {name.lower(): sorted(file.name for file in own) for name, own in read_examples(path).learn.items()}
    assert found == {composed: ["A.JPG", "b.Png"], "夜": ["c.jpeg", "no ending"]}


def test_numbered_files_and_folders_go_by_their_numbers(lay_out):
    numbers = [0, 1, 2, 9, 10, 11, 100]
    names = [(f"bay {bay}", f"Frame_{number}.png") for bay in (2, 10) for number in numbers]
    learn = read_examples(lay_out(sorted(map("/".join, names)))).learn
    assert [(name, file.name) for name, own in learn.items() for file in own] == names


def test_folders_that_are_nested_past_the_limit_are_refused(lay_out):
    assert counts(read_examples(lay_out(["a/" * 64 + "1.png", "b/1.png"]))) == ({"a": 1, "b": 1}, {})
    with pytest.raises(EdgeFsdilError, match="'a' are nested more than 64 deep"):
        read_examples(lay_out(["a/" * 300 + "1.png"]))


def test_teachable_machines_samples_are_turned_back_when_asked_and_else_get_a_word(lay_out, notices):
    project = lay_out(["left-!-0.png", "right-!-0.png"])
    turned = prepare(read_examples(project, are_mirrored=True).learn["left"][0], 48)
    assert not notices.text
    stored = prepare(read_examples(project).learn["left"][0], 48)
    assert "--mirrored" in notices.text and np.abs(turned.astype(int) - stored[:, ::-1]).max() <= 1


def test_an_archive_is_read_in_place_and_a_bad_one_is_named(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "doors.zip", "w") as archive:
        for name in ("doors\\open\\1.png", "doors/tXXr/1.png"):
            archive.writestr(name, PNG)
    path.write_bytes(path.read_bytes().replace(b"tXXr", "tür".encode()).replace(PNG[-40:], bytes(40), 1))
    learn = read_examples(path).learn
    assert list(learn) == ["open", "tür"] and list(tmp_path.iterdir()) == [path]
    with pytest.raises(EdgeFsdilError, match=r"doors/open/1\.png in .*doors\.zip: Bad CRC"):
        prepare(learn["open"][0], 16)
    path.write_bytes(path.read_bytes().replace("tür".encode(), "空闲".encode("gbk")))
    with pytest.raises(EdgeFsdilError, match="named in a Windows code page"):
        read_examples(path)
    with pytest.raises(EdgeFsdilError, match="Unpack any other kind of archive"):
        read_examples(type(path)(shutil.make_archive(tmp_path / "doors", "gztar", tmp_path, "doors.zip")))


@pytest.mark.parametrize("keyframe_every", [1, 40])
def test_a_video_gives_the_frames_that_differ_in_the_region(lay_out, tmp_path, keyframe_every):
    names = ["red"] * 90 + ["green"] * 4 + ["red"] * 20 + ["blue"] * 6
    frames = [
        np.hstack([picture(name), np.full((48, 192, 3), number * 2, np.uint8)]) for number, name in enumerate(names)
    ]
    faded = [np.zeros_like(frames[0])] * 4 + frames
    video = write_clip(tmp_path / "clip.mp4", faded, keyframe_every=keyframe_every, b_frames=2).read_bytes()
    region = Region(0, 0, 0.25, 1)
    stills = read_examples(lay_out(["any/clip.dat"], video), region, per_video=3).learn["any"]
    assert [prepare(still, 8, region).mean(axis=(0, 1)).argmax() for still in stills] in ([0, 1, 2], [1, 0, 2])


def test_a_video_five_times_as_long_takes_no_more_memory(tmp_path):
    def peak(count):
        (folder := tmp_path / str(count) / "red").mkdir(parents=True)
        write_clip(folder / "clip.mp4", (picture("red", seed=seed) for seed in range(count)))
        tracemalloc.start()
        assert len(read_examples(folder.parent).learn["red"]) == 16
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(128) * 1.5 > peak(640)


def test_a_class_list_skips_comments_and_asks_about_what_may_be_one(tmp_path):
    path = tmp_path / "classes.txt"
    path.write_bytes("\ufeff# states\r\nopen \r\n\r\n  half open\t\r\n###\r\n\\#1\r\nC#\r\n夜\r\n\r\n".encode())
    assert read_class_list(path) == ["open", "half open", "#1", "C#", "夜"]
    path.write_text("open\n#ajar\nshut")
    with pytest.raises(EdgeFsdilError, match=r"Line 2 .* a comment or a class: '#ajar'"):
        read_class_list(path)


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ('frame,view,label\na.jpg,01,free\nb.jpg,01,"taken, badly"', (2, 3)),
        (
            "\ufeffsep=;\r\nLabel; Note ;VIEW;Frame\r\n;;;\r\nfree;;01;a.jpg\r\ntaken, badly;x;01;b.jpg\r\n;;;\r\n",
            (4, 5),
        ),
        (
            "Bays, by frame\n\nframe\tview\tlabel\n a.jpg \t01\tfree\t\n\nb.jpg\t01\ttaken, badly\n",
            (4, 6),
        ),
    ],
)
def test_a_table_as_spreadsheets_save_it_equals_a_clean_one(tmp_path, text, lines):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    expected = [Label("a.jpg", "01", "free", lines[0]), Label("b.jpg", "01", "taken, badly", lines[1])]
    assert read_labels(tmp_path / "labels.csv") == expected


@pytest.mark.parametrize(
    ("label", "encoding"),
    [("occupé", "cp1252"), ("Tür geöffnet", "cp1252"), ("занято", "cp1251"), ("占用", "gbk"), ("占用", "utf-16")],
)
def test_excels_plain_csv_and_unicode_text_equal_utf_8(tmp_path, label, encoding):
    (path := tmp_path / "labels.csv").write_bytes(f"frame\tview\tlabel\r\na.jpg\t01\t{label}\r\n".encode(encoding))
    assert read_labels(path) == [Label("a.jpg", "01", label, 2)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("frame,bay,label\na,1,x", "names the columns frame, view and label"),
        ("frame,view,label\n\na,1,", "Line 3 .* has no label"),
        ("frame,view,label\na,1,x,y", "Line 2 .* more cells"),
        ("frame,view,label,Label\na,1,x,y", "two columns named label"),
        ("frame,view,label\n", "no rows below"),
    ],
)
def test_a_wrong_table_is_refused_by_line(tmp_path, text, cause):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(EdgeFsdilError, match=cause):
        read_labels(tmp_path / "labels.csv")


def test_a_repeated_row_counts_once_and_one_that_contradicts_another_is_refused(tmp_path):
    setup, table = SiteFolder(write_site(tmp_path / "site", 0), {}).setup(), tmp_path / "labels.csv"
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg")
    table.write_text("frame,view,label\na.jpg,left,free\na.jpg,Left,Free\na,left,free")
    by_label = labelled_views(setup, table, tmp_path, None)["bays"]
    assert {label: len(own) for label, own in by_label.items()} == {"free": 1}
    table.write_text("frame,view,label\na.jpg,left,x\na.jpg,left,y")
    with pytest.raises(EdgeFsdilError, match=r"Line 3 .* 'y', and line 2 calls it 'x'"):
        labelled_views(setup, table, tmp_path, None)
