"""Pictures and recordings in every form, and the crops that are cut from them."""

import io
import itertools
import struct
import zlib
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw, PngImagePlugin

from edge_fsdil import EdgeFsdilError
from edge_fsdil.pictures.crops import TooLargeError, decode, prepare, to_pixels
from edge_fsdil.pictures.drawn import gate_picture
from edge_fsdil.pictures.frame import Frame
from edge_fsdil.pictures.pixels import opencv
from edge_fsdil.pictures.region import Quad, Region
from edge_fsdil.pictures.video import is_video, recording_frames
from rtsp import write_clip

SCENE = np.zeros((40, 60, 3), np.uint8)
SCENE[:20, :30], SCENE[20:, 30:] = (250, 20, 20), (20, 20, 250)
GATE = gate_picture("half open", "day", 0)
THERMAL = GATE[::3, ::3].sum(axis=2, dtype=np.uint16) + 29_000
REGION = Region(0.31, 0.27, 0.37, 0.41)


def encoded(pixels, kind, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def seen(picture, color="rgb"):
    return np.asarray(to_pixels(picture, color).image()).astype(int)


def gap(one, other):
    return np.abs(np.asarray(one).astype(int) - np.asarray(other)).mean()


def write_lossless(path, frames, layout):
    with av.open(str(path), "w", "matroska") as container:
        stream = container.add_stream("ffv1", 5)
        codec = stream.codec_context
        (codec.height, codec.width), codec.pix_fmt = frames[0].shape[:2], layout
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format=layout)))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", "WEBP"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG"), ("P", "GIF"), ("RGBA", "PNG"), ("RGB", "BMP")],
)
def test_formats_read_as_they_look(mode, kind):
    assert gap(seen(encoded(Image.fromarray(SCENE).convert(mode, palette=Image.Palette.ADAPTIVE), kind)), SCENE) < 6


def test_heic_reads_as_it_looks():
    assert gap(seen(Path(__file__).parent / "fixtures/scene.heic"), SCENE) < 6


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "PNG", "WEBP"])
@pytest.mark.parametrize(("orientation", "quarters"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied_once(kind, orientation, quarters):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert gap(seen(encoded(np.rot90(SCENE, quarters), kind, exif=exif)), SCENE) < 6


@pytest.mark.parametrize(
    "thing", [None, np.zeros((4, 4, 3)), np.zeros((0, 4, 3), np.uint8), np.zeros((3, 9, 9), np.uint8)]
)
def test_what_is_no_picture_is_refused(thing):
    with pytest.raises(EdgeFsdilError, match="not a picture"):
        to_pixels(thing).image()


@pytest.mark.parametrize("size", [112, 224])
@pytest.mark.parametrize("shape", [(1080, 1920), (720, 1280), (479, 641), (241, 430), (1080, 130), (100, 150)])
def test_crops_are_antialiased_and_stay_near_pillows(shape, size):
    noise = np.random.default_rng(0).normal(120, 25, (*shape, 3)).clip(0, 255).astype(np.uint8)
    scene = np.asarray(Image.fromarray(GATE).resize(shape[::-1]))
    for pixels, most in ((noise, 1 if shape[1] == 1920 else 3), (scene, 1.1)):
        exact = Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC, reducing_gap=2.0)
        assert gap(prepare(pixels, size), exact) <= most


@pytest.mark.parametrize("area", [None, REGION, Quad.parse([(0.2, 0.3), (0.8, 0.2), (0.9, 0.9), (0.1, 0.7)])])
def test_every_form_of_one_scene_gives_the_same_crop(tmp_path, area):
    expected = prepare(GATE, 64, area)
    Image.fromarray(GATE).save(tmp_path / "gate.png")
    padded = np.dstack([GATE[..., ::-1], np.zeros(GATE.shape[:2], np.uint8)])
    recorded = next(recording_frames(write_lossless(tmp_path / "gate.mkv", [padded], "bgra")))
    crops = [prepare(picture, 64, area) for picture in (tmp_path / "gate.png", encoded(GATE, "PNG"))]
    crops += [prepare(array, 64, area, "bgr") for array in (GATE[..., ::-1], padded)]
    crops += [Frame.of(np.rot90(GATE, turns), 0, 0, 90 * turns).pixels.crop(area, 64) for turns in range(4)]
    assert all(np.array_equal(crop, expected) for crop in [*crops, recorded.pixels.crop(area, 64)])


def test_a_part_of_a_video_frame_has_the_colours_of_the_whole(tmp_path):
    clip = write_clip(tmp_path / "gate.mp4", [GATE], qp="4")
    for area in (REGION, Region(0.7, 0.7, 0.3, 0.3)):
        alone, whole = (next(recording_frames(clip)) for _ in range(2))
        assert gap(alone.pixels.crop(area, 64), prepare(whole.pixels.image(), 64, area)) < 0.05
        assert gap(alone.pixels.crop(area, 64), prepare(GATE, 64, area)) < 4
        assert np.array_equal(alone.pixels.image(), whole.pixels.image())


def test_four_corners_are_straightened_upright_and_antialiased():
    corners = [(200, 100), (900, 160), (1000, 700), (100, 560)]
    card = Image.new("RGB", (400, 400), "blue")
    ImageDraw.Draw(card).rectangle((0, 0, 199, 199), "red")
    cv2, square = opencv(), np.float32([(0, 0), (400, 0), (400, 400), (0, 400)])
    frame = cv2.warpPerspective(np.asarray(card), cv2.getPerspectiveTransform(square, np.float32(corners)), (1280, 720))
    quad = Quad.parse([(x / 1280, y / 720) for x, y in reversed(corners)])
    assert gap(prepare(frame, 64, quad), card.resize((64, 64))) < 2
    stripes = np.broadcast_to(np.arange(1280, dtype=np.uint8)[:, None] % 3 * 120, (720, 1280, 3))
    assert prepare(stripes, 64, quad).std() < 4


def spoiled(values, how):
    values, random = values.copy(), np.random.default_rng(0)
    if how == "telemetry":
        values[-3:] = random.integers(0, 65_536, values[-3:].shape)
    elif how == "dead pixels":
        values[random.random(values.shape[:2]) < 0.01] = 0
        values[50:53, 70:73] = 60_000
    elif how == "dead column":
        values[:, 80] = 16_383
    elif how == "no reading":
        values[:, :20] = 0
    return values


@pytest.mark.parametrize("how", ["clean", "telemetry", "dead pixels", "dead column", "no reading"])
def test_deep_pictures_keep_their_contrast_whatever_brings_them_and_whatever_outliers(tmp_path, how):
    values = spoiled(THERMAL, how)
    intact = values == THERMAL
    expected = np.round((THERMAL - THERMAL.min()) * (255 / np.ptp(THERMAL)))
    colored = np.dstack([values] * 3)
    forms = [values, values.astype(">u2"), values.astype(np.int32), np.where(values, values / 100 - 273, np.nan)]
    forms += [encoded(values, "PNG"), encoded(values, "TIFF"), colored]
    forms += [opencv().imencode(suffix, colored)[1].tobytes() for suffix in (".png", ".tif", ".ppm")]
    forms += [next(recording_frames(write_lossless(tmp_path / "thermal.mkv", [values], "gray16le"))).pixels.image()]
    for number, form in enumerate(forms):
        assert gap(seen(form)[..., 1][intact], expected[intact]) < (0.01 if how == "clean" else 4), number


def test_a_warm_body_is_no_outlier_and_a_deep_photograph_is_not_stretched():
    values = THERMAL.copy()
    values[40:52, 40:48] = 33_000
    assert np.array_equal(seen(values)[..., 0], np.round((values - values.min()) * (255 / np.ptp(values))))
    dim = GATE // 2 + 20
    assert np.array_equal(seen(opencv().imencode(".png", dim[..., ::-1] * np.uint16(257))[1].tobytes()), dim)


def test_what_is_transparent_is_white_and_padding_is_not_transparency():
    assert seen(encoded(Image.new("LA", (4, 4), (0, 0)), "PNG")).min() == 255
    padded = np.dstack([SCENE, np.zeros((40, 60), np.uint8)])
    for form in (padded, Image.fromarray(padded), encoded(padded, "PNG"), encoded(padded, "TIFF")):
        assert np.array_equal(seen(form), SCENE)
    padded[:, :30, 3] = 255
    for form in (padded, encoded(padded, "PNG")):
        assert np.array_equal(seen(form)[:, :30], SCENE[:, :30]) and seen(form)[:, 30:].min() == 255


@pytest.mark.parametrize(
    ("kind", "options", "trailer"),
    [
        ("JPEG", {}, 2),
        ("JPEG", {}, 1),
        ("JPEG", {"progressive": True}, 2),
        ("JPEG", {"restart_marker_rows": 1}, 2),
        ("PNG", {}, 12),
        ("PNG", {}, 18),
        ("GIF", {}, 2),
        ("BMP", {}, 1),
    ],
)
def test_a_file_is_read_if_and_only_if_its_pixels_are_all_there(kind, options, trailer):
    whole = encoded(GATE[:, :-1], kind, **options)
    assert np.array_equal(seen(whole[:-trailer]), seen(whole))
    for short in (whole[: len(whole) // 2], whole[:-200], whole[: max(whole.rfind(b"\xff\xd3"), 0) or 100]):
        with pytest.raises(EdgeFsdilError, match="Cannot read the picture"):
            to_pixels(short).image()


def test_broken_or_long_metadata_costs_no_pixels():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Comment", "x" * (2 << 20), zip=True)
    plain = encoded(SCENE, "PNG")
    bad_checksum = plain[:33] + struct.pack(">I", 3) + b"tEXta\0b" + struct.pack(">I", zlib.crc32(b"no")) + plain[33:]
    for data in (encoded(SCENE, "PNG", pnginfo=notes), bad_checksum, encoded(SCENE, "PNG", exif=b"Exif\0\0nonsense")):
        assert np.array_equal(seen(data), SCENE)


def test_a_pixel_budget_shrinks_a_jpeg_and_refuses_what_cannot_shrink():
    image = decode(io.BytesIO(encoded(GATE, "JPEG")), "upload", most_pixels=20_000)
    assert image.size == (120, 90) and gap(image, Image.fromarray(GATE).reduce(4)) < 6
    for data in (encoded(GATE, "PNG"), encoded(GATE, "JPEG", progressive=True)):
        with pytest.raises(TooLargeError, match=r"more than 0\.02 megapixels"):
            decode(io.BytesIO(data), "upload", most_pixels=20_000)


def test_videos_are_known_by_their_content(tmp_path):
    jpeg, clip = encoded(SCENE, "JPEG"), write_clip(tmp_path / "clip.mp4", [SCENE] * 5)
    raw = write_clip(tmp_path / "raw.h264", [SCENE] * 30).read_bytes()
    videos = {"clip": clip.read_bytes(), "clip.jpg": clip.read_bytes(), "a:%d.dav": raw, "camera.bin": jpeg * 6}
    others = {
        "still.mp4": jpeg,
        "with-preview": jpeg * 2,
        "notes.txt": b"open\n" * 500,
        "empty": b"",
        "cut.jpg": jpeg[:9],
    }
    others["list"] = b"ffconcat version 1.0\nfile clip.mp4\n"
    for name, data in (videos | others).items():
        (tmp_path / name).write_bytes(data)
        assert is_video(tmp_path / name) == (name in videos), name
    assert all(gap(next(recording_frames(tmp_path / name)).pixels.image(), SCENE) < 8 for name in videos)
    clip.write_bytes(clip.read_bytes()[:200])
    with pytest.raises(EdgeFsdilError, match=r"The video .*clip\.mp4 cannot be opened"):
        assert is_video(clip) and next(recording_frames(clip))


@pytest.mark.parametrize("name", ["clip.mp4", "clip.ts", "clip.h264"])
def test_a_recording_is_timed_from_its_first_frame(tmp_path, name):
    clip = write_clip(tmp_path / name, itertools.repeat(SCENE, 25), rate=10, b_frames=2)
    assert [frame.offset for frame in recording_frames(clip)] == [number / 10 for number in range(25)]
    frames = list(recording_frames(clip, rotation=90, fps=2))
    assert [(frame.number, frame.pixels.size) for frame in frames] == [(number, (40, 60)) for number in range(0, 25, 5)]


def test_a_phones_recording_is_turned_upright(tmp_path):
    data = write_clip(tmp_path / "clip.mp4", [np.rot90(SCENE).copy()]).read_bytes()
    matrix = data.index(b"tkhd") + 44
    clockwise = struct.pack(">9i", 0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30)
    (tmp_path / "clip.mp4").write_bytes(data[:matrix] + clockwise + data[matrix + 36 :])
    assert gap(next(recording_frames(tmp_path / "clip.mp4")).pixels.image(), SCENE) < 8


def test_a_recording_whose_title_is_not_utf8_is_read(tmp_path):
    path = write_clip(tmp_path / "clip.mkv", [SCENE])
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"T\xfcr\xff"))
    assert is_video(path) and gap(next(recording_frames(path)).pixels.image(), SCENE) < 8
