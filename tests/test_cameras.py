"""USB, CSI and HTTP cameras as they misbehave, their addresses, and lending them."""

import base64
import hashlib
import io
import itertools
import json
import re
import ssl
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from camera import color_of, open_camera, self_signed, serving, trouble_of, wait_for
from edge_fsdil import EdgeFsdilError
from edge_fsdil.cameras import camera as camera_module
from edge_fsdil.cameras import devices, streams, web_cameras
from edge_fsdil.cameras.address import CameraAddress, CameraSettings, redact
from edge_fsdil.cameras.camera import Camera
from edge_fsdil.cameras.lending import BorrowedCamera, Lender
from edge_fsdil.cameras.schedule import FrameSchedule
from edge_fsdil.cameras.web_cameras import split_pictures
from edge_fsdil.pictures.crops import prepare
from edge_fsdil.pictures.pixels import has_gstreamer, opencv
from edge_fsdil.pictures.region import Region
from pictures import picture
from rtsp import write_clip

cv2 = opencv()


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(camera_module, "_RETRY_SECONDS", 0.05)


class Sensor:
    """Stands in for cv2.VideoCapture. It gives the RGB frames that it is made with."""

    def __init__(self, monkeypatch, frames, largest=(1280, 720), fourcc="YUYV"):
        self.frames, self.opened, self.released, self.converted = frames, [], 0, 0
        self.largest = dict(zip((cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT), largest, strict=True))
        self.properties = {cv2.CAP_PROP_FOURCC: cv2.VideoWriter.fourcc(*fourcc), cv2.CAP_PROP_FPS: 30}
        monkeypatch.setattr(cv2, "VideoCapture", lambda source, *_: self.opened.append(source) or self)

    def isOpened(self):
        return True

    def get(self, setting):
        return self.properties.get(setting, 0)

    def set(self, setting, value):
        self.properties[setting] = min(value, self.largest.get(setting, value))

    def grab(self):
        time.sleep(0.005)
        self.frame = next(self.frames)
        return True

    def retrieve(self):
        self.converted += 1
        return True, self.frame[..., ::-1] if self.frame.ndim == 3 else self.frame

    def read(self):
        return self.grab() and self.retrieve()

    def release(self):
        self.released += 1


def noisy(name="red"):
    return (picture(name, seed=seed) for seed in itertools.count())


def test_frames_wait_for_exposure(monkeypatch):
    brightening = ((frame * min((number + 20) / 80, 1)).astype(np.uint8) for number, frame in enumerate(noisy()))
    sensor = Sensor(monkeypatch, brightening)
    with open_camera(0, warmup=20) as camera:
        assert camera.latest.pixels.crop(None, 32).mean() > 0.9 * picture("red").mean()
    assert sensor.released == len(sensor.opened) == 1


def test_unwanted_frames_are_not_converted_and_a_fresh_one_is_waited_for(monkeypatch):
    taken = []
    sensor = Sensor(monkeypatch, (taken.append(1) or frame for frame in noisy()))
    with open_camera(0, warmup=0, fps=0.001) as camera:
        wait_for(lambda: len(taken) > 20)
        assert (sensor.converted, camera.latest.number) == (2, 0)
        before = len(taken)
        fresh = camera.fresh_frame()
        assert fresh.number >= before - 2
        assert np.array_equal(fresh.pixels.image(), picture("red", seed=fresh.number + 1))
        assert camera.fresh_frame().number > fresh.number


def test_a_camera_that_repeats_its_last_frame_is_lost_and_reopened(monkeypatch):
    monkeypatch.setattr(devices, "LEAST_READ_SECONDS", 0.3)
    sensor = Sensor(monkeypatch, itertools.chain([picture("blue")], itertools.repeat(picture("red"))))
    news = []
    with closing(
        Camera(CameraSettings(CameraAddress.parse(0), warmup=0, timeout=0.1), lambda: news.append(1))
    ) as camera:
        wait_for(lambda: len(sensor.opened) > 2)
        with pytest.raises(EdgeFsdilError, match="stopped giving frames"):
            camera.fresh_frame()
        assert len(news) == 2  # its one frame, and the loss


def test_an_unexpected_exception_is_a_loss_and_the_camera_comes_back(monkeypatch):
    sensor = Sensor(monkeypatch, (1 // 0 for _ in "s3cret"))
    with closing(Camera(CameraSettings(CameraAddress.parse(0), warmup=0, timeout=20))) as camera:
        assert "could not be read (" in wait_for(lambda: camera.trouble).cause and not camera.ended
        sensor.frames = noisy("green")
        assert color_of(wait_for(lambda: camera.latest)) == "green" and not camera.is_lost


def test_a_reader_that_is_stuck_in_its_driver_is_noticed(monkeypatch):
    free = threading.Event()
    Sensor(
        monkeypatch,
        itertools.chain([picture("red"), picture("green")], (free.wait() and frame for frame in noisy("blue"))),
    )
    with closing(Camera(CameraSettings(CameraAddress.parse(0), warmup=0, timeout=0.1))) as camera:
        assert "has stopped giving frames" in wait_for(lambda: camera.trouble).cause and camera.latest is None
        free.set()
        assert color_of(wait_for(lambda: camera.latest)) == "blue"


def test_size_and_rate_are_asked_for_and_a_refusal_is_told(monkeypatch, notices):
    sensor = Sensor(monkeypatch, noisy())
    with open_camera(0, warmup=0, size=(1280, 720), rate=10, rotation=90) as camera:
        assert camera.latest.pixels.size == (48, 64) and not notices.text
    assert (sensor.get(cv2.CAP_PROP_FPS), sensor.get(cv2.CAP_PROP_FOURCC)) == (10, cv2.VideoWriter.fourcc(*"MJPG"))
    with open_camera(0, warmup=0, size=(1920, 1080)):
        assert "gives 1280x720" in notices.text


def test_a_thermal_usb_camera_keeps_its_contrast(monkeypatch):
    sensor = Sensor(monkeypatch, (frame[..., 1].astype(np.uint16) + 29_000 for frame in noisy()), fourcc="Y16 ")
    with open_camera(0, warmup=0) as camera:
        assert np.ptp(camera.latest.pixels.crop(None, 32)) > 200
    assert sensor.properties[cv2.CAP_PROP_CONVERT_RGB] == 0


def test_a_csi_camera_without_gstreamer_names_the_opencv_to_remove():
    if has_gstreamer():
        pytest.skip("this OpenCV has GStreamer")
    assert re.search("cv2.*pip uninstall", trouble_of("csi://0"))


@pytest.mark.parametrize(("release", "has_timeouts"), [("4.5.4", False), ("4.6.0", False), ("4.10.0-dev", True)])
def test_an_opencv_without_timeouts_opens_a_csi_camera_and_leaves_rtsp_to_the_cpu(monkeypatch, release, has_timeouts):
    sensor, given = Sensor(monkeypatch, noisy()), []
    monkeypatch.setattr(cv2, "VideoCapture", lambda pipeline, backend, timeouts: given.extend(timeouts) or sensor)
    monkeypatch.setattr(cv2, "__version__", release)
    for name in ("has_gstreamer", "has_hardware_decoder", "keep_plugins_off_stdout"):
        monkeypatch.setattr(devices, name, lambda: True)
    with open_camera("csi://0", warmup=0):
        assert (cv2.CAP_PROP_READ_TIMEOUT_MSEC in given) == bool(given) == has_timeouts
    assert devices.decodes_in_hardware() == has_timeouts


def test_what_the_csi_plugin_prints_stays_off_standard_output():
    """A stand-in for OpenCV's capture prints as the plugin does, through the C library."""
    program = """
import ctypes, json, types, numpy
from edge_fsdil.cameras import address
from edge_fsdil.cameras import camera
from edge_fsdil.cameras import devices
libc, asked = ctypes.CDLL(None), []
def grab():
    libc.puts(b"GST_ARGUS: Starting repeat capture requests."), libc.fflush(None)
    return True
frame = numpy.zeros((8, 8, 4), "u1")
capture = types.SimpleNamespace(isOpened=grab, grab=grab, retrieve=lambda: (True, frame), release=grab)
capture.read = capture.retrieve
devices.has_gstreamer = lambda: True
devices._open_pipeline = lambda pipeline, _: asked.append(pipeline) or capture
source = address.CameraAddress.parse("csi://1")
csi = camera.Camera(address.CameraSettings(source, size=(1640, 1232), rate=7.5, warmup=0))
csi.wait_until_open(), csi.close(), print(json.dumps(asked[0]))
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert re.search("sensor-id=1 .*width=1640,height=1232,framerate=15/2", json.loads(ran.stdout))
    assert "GST_ARGUS" in ran.stderr


def test_the_cameras_of_a_device_are_listed_once_each_and_no_codec(tmp_path, monkeypatch):
    nodes = {0: ("vi-output, imx219 9-0010", 0x4200001), 2: ("Webcam C270", 0x4200001), 3: ("Webcam C270", 0x4A00000)}
    nodes |= {4: ("unicam-image", 0x25200001), 5: ("Forbidden", None), 6: ("rpi-hevc-dec", None)}
    nodes |= {
        10: ("Lepton", 0x4200001),
        11: ("bcm2835-codec-encode", 0x4204000),
        13: ("bcm2835-isp-output0", 0x4200002),
    }
    for folder in ("dev", "by-id"):
        (tmp_path / folder).mkdir()
    for number, (name, _) in nodes.items():
        (folder := tmp_path / f"video{number}").mkdir()
        (folder / "name").write_text(f"{name}\n")
        (tmp_path / f"dev/video{number}").write_text(str(number))

    def ioctl(device, request, buffer):
        if (able := nodes[int(device.read())][1]) is None:
            raise PermissionError
        return buffer[:88] + able.to_bytes(4, sys.byteorder) + buffer[92:]

    (tmp_path / "by-id/usb-C270").symlink_to("../video2")
    (tmp_path / "by-id/usb-index0").symlink_to("../video5")
    monkeypatch.setattr(devices.fcntl, "ioctl", ioctl)
    monkeypatch.setattr(devices, "_NODES", tmp_path / "dev")
    monkeypatch.setattr(devices, "_VIDEO_DEVICES", tmp_path)
    monkeypatch.setattr(devices, "_STABLE_NAMES", tmp_path / "by-id")
    assert [(each.source, each.name) for each in devices.find_cameras()] == [
        ("csi://0", "imx219 9-0010"),
        (str(tmp_path / "by-id/usb-C270"), "Webcam C270"),
        (str(tmp_path / "by-id/usb-index0"), "Forbidden"),
        ("/dev/video10", "Lepton"),
    ]


@pytest.mark.parametrize(
    ("given", "url", "login"),
    [
        ("rtsp://cam/x", "rtsp://cam/x", None),
        ("rtsp://me:p%40ss@cam:554/x", "rtsp://cam:554/x", ("me", "p@ss")),
        ("rtsp://me:p#ss/w?rd@cam/x?a=1", "rtsp://cam/x?a=1", ("me", "p#ss/w?rd")),
        ("rtsp://me:123/p@ss/x@cam/x", "rtsp://cam/x", ("me", "123/p@ss/x")),
        ("rtsp://me:a?b=c@cam/x", "rtsp://cam/x", ("me", "a?b=c")),
        ("rtsp://me@home.org:pw@[::1]/x", "rtsp://[::1]/x", ("me@home.org", "pw")),
        ("rtsp://me:@cam", "rtsp://cam", ("me", "")),
        ("http://cam/still@2x.jpg", "http://cam/still@2x.jpg", None),
        ("http://cam:88/cgi?usr=me&pwd=p@ss", "http://cam:88/cgi?usr=me&pwd=p@ss", None),
        ("http://me:pw@127.0.0.1:88/still@2x.jpg", "http://127.0.0.1:88/still@2x.jpg", ("me", "pw")),
    ],
)
def test_a_login_is_told_from_the_rest_of_an_address(given, url, login):
    assert CameraAddress.parse(given).without_login() == (url, login)


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://me:s3cret@cam/x",
        "rtsp://me:p@ss/s3cret@cam/x",
        "http://cam/v?user=me&pwd=s3cret",
        "http://cam?user=me&pwd=p@s3cret",
        "rtsp://cam/user=me&password=s3cret&c=1",
    ],
)
def test_no_form_of_password_is_shown(url):
    assert "s3cret" not in redact(url) + repr(CameraSettings(CameraAddress.parse(url), "me", "s3cret"))


@pytest.mark.parametrize(
    "text",
    [
        "clip.mp4",
        "/tmp/clip.mp4",
        "file:///clip.mp4",
        "/dev/v4l/../../clip.mp4",
        "ftp://me:s3cret@cam",
        "me:s3cret@cam/x",
        "homeassistant://",
        "homeassistant://yard",
        "homeassistant://lock.door",
        "homeassistant://camera.a/../config",
        "frigate://nvr:5000",
        "frigate://nvr:99999/yard",
        "frigate://me:s3cret@nvr/a/b",
        "frigate://nvr/yard?a=s3cret",
        "",
    ],
)
def test_a_live_address_can_name_nothing_but_a_camera(text):
    with pytest.raises(EdgeFsdilError, match="is not a camera") as refusal:
        CameraAddress.parse_live(text)
    assert "s3cret" not in str(refusal.value)
    live = ["1", "/dev/video2", "/dev/v4l/by-id/usb-C270_1.0-video-index0", "csi://0", " RTSP://cam/x", "https://cam"]
    assert [CameraAddress.parse_live(source).kind for source in live] == ["usb"] * 3 + ["csi"] + ["stream"] * 2


def encoded(name, kind="JPEG", **options):
    Image.fromarray(picture(name)).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@contextmanager
def web_camera(answer, tls=None):
    """`answer(request)` gives the status, the headers and the pieces of the body. Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            status, headers, pieces = answer(self)
            self.send_response(status)
            for name, value in (headers | {"Transfer-Encoding": "chunked"}).items():
                self.send_header(name, value)
            with suppress(OSError):
                self.end_headers()
                for piece in itertools.chain(pieces, [b""]):
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # the camera's reader hung up
        server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
        with serving(server):
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"


def endless(*pieces):
    while True:
        yield from pieces
        time.sleep(0.02)


def test_a_snapshot_is_asked_for_only_when_it_is_wanted_and_crops_as_its_file_does():
    asked, jpeg, region = [], encoded("red"), Region(0.1, 0.2, 0.7, 0.6)
    with (
        web_camera(lambda request: (asked.append(1) or 200, {"Content-Type": "text/plain"}, [jpeg])) as url,
        open_camera(url, fps=0.001, timeout=1.0) as camera,
    ):
        assert np.array_equal(camera.latest.pixels.crop(region, 32), prepare(jpeg, 32, region))
        time.sleep(1.2)
        assert len(asked) == 4 and not camera.is_lost
        assert camera.fresh_frame().number > 0


def test_neither_a_fresh_frame_nor_a_seldom_look_comes_from_a_cameras_queue(monkeypatch):
    scene, queue = ["red"], [encoded("blue")] * 3
    with web_camera(lambda _: (200, {}, [queue.append(encoded(scene[0])) or queue.pop(0)])) as url:
        with open_camera(url, fps=0.001) as camera:
            assert color_of(camera.latest) == "red"
            scene[0] = "green"
            assert color_of(camera.fresh_frame()) == "green"
        monkeypatch.setattr(web_cameras, "_STALE_SECONDS", 0)
        with open_camera(url, fps=2) as camera:
            scene[0], number = "blue", camera.latest.number
            assert color_of(wait_for(lambda: camera.latest.number > number + 1 and camera.latest)) == "blue"


def test_a_camera_that_wakes_with_an_empty_answer_opens_and_one_that_stays_empty_is_refused():
    answers = itertools.chain([[]], itertools.repeat([encoded("red")]))
    with web_camera(lambda _: (200, {}, next(answers))) as url, open_camera(url) as camera:
        assert color_of(camera.latest) == "red"
    with web_camera(lambda _: (200, {}, [])) as url:
        assert "Cannot read the picture" in trouble_of(url)


@pytest.mark.parametrize(("status", "every"), [(401, 6), (429, 2)])
def test_a_busy_camera_is_asked_again_soon_and_stays_available(monkeypatch, status, every):
    monkeypatch.setattr(web_cameras, "_LEAST_POLL_SECONDS", 0)
    monkeypatch.setattr(camera_module, "_RETRY_SECONDS", 0.02)  # doubled twelve times, it would be minutes
    count = itertools.count(1)
    with (
        web_camera(lambda _: (200, {}, [encoded("red")]) if next(count) % every else (status, {}, [])) as url,
        open_camera(url) as camera,
    ):
        wait_for(lambda: camera.latest.number > 24)


def test_a_slow_camera_has_its_usual_time_on_top_of_the_timeout():
    slowly = web_camera(lambda _: (time.sleep(0.5) or 200, {}, [encoded("red")]))
    with slowly as url, open_camera(url, timeout=0.5) as camera:
        wait_for(lambda: camera.is_lost or camera.latest.number > 0)
        assert not camera.is_lost


def test_a_camera_that_is_woken_from_a_rest_is_not_late():
    schedule = FrameSchedule(fps=0.001)
    schedule.served()
    (resting := threading.Thread(target=schedule.rest, args=(0,))).start()
    wait_for(lambda: schedule.rests_until > time.monotonic())
    woken = time.monotonic()
    schedule.hurry(10)
    resting.join()
    assert woken <= schedule.rests_until <= time.monotonic()


def test_a_frozen_camera_is_lost_until_it_renews_and_a_dark_or_seldom_one_is_not(monkeypatch):
    skipped, shown = [0], [encoded("red")]
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + skipped[0], time=time.time)
    Image.new("RGB", (64, 48)).save(black := io.BytesIO(), "JPEG")
    monkeypatch.setattr(Camera, "_watch", lambda _: None)  # it would take the skipped time for silence
    monkeypatch.setattr(camera_module, "time", clock)

    def is_lost_after(seconds):
        skipped[0] += seconds
        try:
            return not camera.fresh_frame()
        except EdgeFsdilError as error:
            return "the very same picture" in error.cause

    with web_camera(lambda _: (200, {}, shown)) as url, open_camera(url) as camera:
        assert not is_lost_after(30) and is_lost_after(70) and camera.latest is None
        shown[0] = encoded("green")
        assert color_of(wait_for(lambda: camera.latest)) == "green"
        assert not is_lost_after(200), "it took 100 seconds the last time"
        shown[0] = black.getvalue()
        assert not is_lost_after(0) and not is_lost_after(9000)


def test_a_token_is_sent_and_a_refusal_in_words_is_shown_without_secrets():
    def answer(request):
        if request.path.startswith("/words"):
            return 200, {}, [b'[{"error":\n "not logged in", "asked": "%s"}]' % request.path.encode()]
        return (200, {}, [encoded("red")]) if request.headers["Authorization"] == "Bearer right" else (401, {}, [])

    with web_camera(answer) as url, open_camera(url, token="right"):
        assert "refuses the token" in trouble_of(url, token="s3cret")
        assert '[{"error": "not logged in"' in trouble_of(f"{url}/words?pwd=s3cret")


def test_frames_that_are_too_large_are_shrunk_or_called_so(tmp_path, monkeypatch):
    for module in (web_cameras, streams):
        monkeypatch.setattr(module, "MAX_FRAME_PIXELS", 1000)
    video = write_clip(tmp_path / "clip.ts", itertools.islice(noisy(), 50), keyframe_every=5).read_bytes()
    png = encoded("red", "PNG")
    bodies = {
        "/": encoded("red"),
        "/png": png,
        "/parts": b"--x\nContent-Length: %d\n\n%s" % (len(png), png),
        "/ts": video,
    }
    with web_camera(lambda request: (200, {}, [bodies[request.path]])) as url, open_camera(url) as camera:
        assert camera.latest.pixels.size == (32, 24)
        for path in ("/png", "/parts", "/ts"):
            assert "sends frames of more than" in trouble_of(url + path)


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}])
def test_a_camera_whose_frames_are_torn_is_lost_and_padding_is_no_tear(options):
    whole = encoded("red", quality=95, **options)
    shown = [whole[:-2] + bytes(30) + whole[-2:]]
    with web_camera(lambda _: (200, {}, shown)) as url, open_camera(url, timeout=0.5) as camera:
        shown[0] = whole[:-600] + whole[-400:]
        wait_for(lambda: "is torn" in str(camera.trouble))


@pytest.mark.parametrize(
    ("media_type", "has_parts"),
    [("multipart/x-mixed-replace;boundary=frame", True), ("image/jpeg", True), ("video/x-motion-jpeg", False)],
)
def test_a_stream_of_jpegs_is_read_whatever_it_calls_itself(media_type, has_parts):
    """Parts come as an ESP32 sends them, with no boundary before the first."""
    jpeg = encoded("blue")
    head = b"Content-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
    pieces = (head, jpeg, b"\r\n--frame\r\n") if has_parts else (jpeg,)
    with web_camera(lambda _: (200, {"Content-Type": media_type}, endless(*pieces))) as url, open_camera(url) as camera:
        assert color_of(camera.fresh_frame()) == "blue"


@pytest.mark.parametrize("piece", [1, 7, 10_000])
def test_parts_are_found_despite_wrong_lengths_previews_and_missing_ends(piece):
    plain, previewed, png = encoded("red"), encoded("blue", comment=encoded("green")), encoded("green", "PNG")
    parts = [(plain, 10), (previewed, 99_999), (png, len(png)), (plain[:-2], 0), (plain, len(plain))]
    stream = b"".join(b"--x\r\nContent-Length: %d\r\n\r\n%s\r\n" % (length, data) for data, length in parts)
    found = split_pictures(stream[start : start + piece] for start in range(0, len(stream), piece))
    expected = [prepare(data, 16) for data in (plain, previewed, png, plain, plain)]
    assert np.array_equal([prepare(data, 16) for data in found], expected)


def test_a_certificate_is_pinned_and_another_gets_nothing_until_it_is_accepted_or_vouched_for(tmp_path, monkeypatch):
    tls, asked = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain(*self_signed(tmp_path))
    tls.maximum_version = ssl.TLSVersion.TLSv1_2
    tls.set_ciphers("AES256-GCM-SHA384")  # RSA key exchange, as on an old camera

    def is_read():
        with open_camera(url) as camera:
            return color_of(camera.latest) == "red"

    with web_camera(lambda request: (asked.append(request.path) or 200, {}, [encoded("red")]), tls) as url:
        assert is_read() and is_read()
        tls.load_cert_chain(*self_signed(tmp_path))
        for address in (f"{url}/?pwd=s3cret", url.replace("https://", "rtsps://me:s3cret@")):
            pin = Path(re.search(r"another certificate.*deleting (\S+)\. ", trouble_of(address), re.DOTALL)[1])
        assert set(asked) == {"/"} and pin.stat().st_mode & 0o777 == 0o600
        pin.unlink()
        assert is_read()
        tls.set_ciphers("DEFAULT")
        tls.load_cert_chain(*(renewed := self_signed(tmp_path, "-addext", "subjectAltName=IP:127.0.0.1")))
        assert "another certificate" in trouble_of(url)
        monkeypatch.setenv("SSL_CERT_FILE", renewed[0])
        assert is_read()


def test_video_over_http_is_read(tmp_path):
    video = write_clip(tmp_path / "clip.ts", itertools.islice(noisy("green"), 50), keyframe_every=5).read_bytes()
    with web_camera(lambda _: (200, {"Content-Type": "video/mp2t"}, endless(video))) as url, open_camera(url) as camera:
        assert color_of(camera.latest) == "green"


@pytest.mark.parametrize("scheme", ["Basic", "Digest"])
def test_an_http_login_with_any_characters_works_and_each_mistake_has_its_own_cause(scheme):
    password = "p#ss/w?rd @ü:+"

    def md5(*parts):
        return hashlib.md5(":".join(parts).encode()).hexdigest()

    def answer(request):
        given = request.headers.get("Authorization", "")
        right = base64.b64encode(f"me:{password}".encode()).decode()
        if scheme == "Digest":
            right = md5(md5("me", "camera", password), "n0nce", md5("GET", request.path))
        if right not in given:
            return 401, {"WWW-Authenticate": f'{scheme} realm="camera", nonce="n0nce"'}, []
        if request.path == "/moved":
            return 302, {"Location": "/still"}, []
        return (200, {}, [encoded("red")]) if request.path == "/still" else (404, {}, [])

    with web_camera(answer) as url:
        with open_camera(f"{url}/still", user="me", password=password) as camera:
            assert color_of(camera.fresh_frame()) == "red"
        with open_camera(url.replace("://", f"://me:{password}@") + "/moved") as camera:
            assert color_of(camera.fresh_frame()) == "red"
        assert "refuses the user name or password" in trouble_of(f"{url}/still", user="me", password="s3cret")
        assert "asks for a login" in trouble_of(f"{url}/still")
        assert "nothing at this path (status 404)" in trouble_of(
            f"{url}/other?pwd=s3cret", user="me", password=password
        )
    assert "does not answer: connection refused" in trouble_of(url, user="me", password="s3cret")


def test_a_camera_cannot_make_us_open_a_file_or_another_address(tmp_path):
    video, asked = write_clip(tmp_path / "own.ts", itertools.islice(noisy(), 5)), []

    def answer(request):
        asked.append(request.path)
        listing = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        hls = {"Content-Type": "application/vnd.apple.mpegurl"}
        return {
            "/file.m3u8": (200, hls, [listing.format(f"file:{video}").encode()]),
            "/web.m3u8": (200, hls, [listing.format(f"{url}/part.ts").encode()]),
            "/list.ffconcat": (200, {}, [f"ffconcat version 1.0\nfile {video}\n".encode()]),
            "/redirect": (302, {"Location": f"file://{video}"}, []),
            "/page": (200, {"Content-Type": "text/html"}, [b"<html>Please log in</html>"]),
        }[request.path]

    with web_camera(answer) as url:
        for path in ("/file.m3u8", "/web.m3u8", "/list.ffconcat"):
            assert "playlists are not followed" in trouble_of(url + path)
        assert "cannot be followed" in trouble_of(f"{url}/redirect")
        assert "answers with a web page" in trouble_of(f"{url}/page")
    assert "/part.ts" not in asked


def test_a_recording_plays_in_its_own_time_and_ends(tmp_path):
    video = write_clip(tmp_path / "clip.mp4", itertools.islice(noisy(), 10))
    started = time.monotonic()
    with open_camera(video) as camera:
        wait_for(lambda: camera.ended)
        assert time.monotonic() - started >= 0.36
        assert (camera.latest.number, camera.latest.offset, camera.is_lost) == (9, 0.36, False)
        with pytest.raises(EdgeFsdilError, match="ended too soon"):
            camera.fresh_frame()


def test_frames_are_lent_by_name_to_the_owner_alone_even_from_a_deep_folder(tmp_path, camera):
    folder = tmp_path / ("deep" * 30)
    folder.mkdir()
    with open_camera(camera.url, fps=0.001, rotation=90) as own, closing(Lender(folder, lambda: {"yard": own})):
        assert (folder / "camera.sock").stat().st_mode & 0o777 == 0o600
        assert BorrowedCamera.find(folder, "gate") is None
        frame = (borrowed := BorrowedCamera.find(folder)).fresh_frame()
        assert (frame.pixels.size, color_of(frame)) == ((48, 64), "red") and frame.number > 0
        assert borrowed.is_at(CameraAddress.parse(camera.url))
    assert BorrowedCamera.find(folder) is None


def test_a_borrower_is_told_of_each_loss_and_a_second_lender_takes_nothing_away(tmp_path, camera, notices):
    with open_camera(camera.url) as own:
        cameras = {"yard": own}
        with closing(Lender(tmp_path, lambda: cameras)):
            Lender(tmp_path, dict).close()
            assert "another process in this folder lends its own" in notices.text
            borrowed = BorrowedCamera.find(tmp_path, "yard")
            assert color_of(borrowed.fresh_frame()) == "red"
            for lose, cause in ((own.close, "has been closed"), (cameras.clear, "no longer watched")):
                lose()
                with pytest.raises(EdgeFsdilError, match=cause):
                    borrowed.fresh_frame()
    with pytest.raises(EdgeFsdilError, match=r"was lending the camera .* has stopped"):
        borrowed.fresh_frame()
