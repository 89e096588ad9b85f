"""What OpenCV reads: USB and CSI cameras, and RTSP through a Jetson's hardware decoder."""

import fcntl
import functools
import logging
import os
import struct
import sys
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from edge_fsdil.cameras.address import LEAST_READ_SECONDS, OPEN_SECONDS, CameraSettings, ListedCamera
from edge_fsdil.cameras.schedule import FrameSchedule, Reader
from edge_fsdil.core.arrays import Array
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import name_order
from edge_fsdil.core.release import major_minor
from edge_fsdil.pictures.pixels import ArrayPixels, has_gstreamer, opencv, to_8_bits

_VIDEO_DEVICES = Path("/sys/class/video4linux")
_STABLE_NAMES = Path("/dev/v4l/by-id")
_NODES = Path("/dev")
_VIDIOC_QUERYCAP, _CAPABILITY = 0x80685600, struct.Struct("88x I 12x")  # its device_caps, as in linux/videodev2.h
_CAPTURES, _NEEDS_MEDIA_CONTROLLER = 0x1001, 0x20000000
_LIBRARIES = Path("/usr/lib")
_CSI_SIZE, _CSI_RATE = (1920, 1080), 30
# OpenCV takes the padded pixels that the converter gives, so that no frame passes through the CPU until it is wanted.
_TO_OPENCV = "nvvidconv ! video/x-raw,format=BGRx ! appsink drop=true max-buffers=1 sync=false"
_UNPACKING = {"h264": "rtph264depay ! h264parse", "hevc": "rtph265depay ! h265parse"}
_THERMAL, _MJPEG = int.from_bytes(b"Y16 ", "little"), int.from_bytes(b"MJPG", "little")
_MOST_RAW_PIXELS = 640 * 480  # above this, USB 2 carries a full rate only as MJPEG
_SETTLING_FRAMES = 5
_BACKLOG_SECONDS = 0.2

log = logging.getLogger(__name__)


def find_cameras() -> list[ListedCamera]:
    """The USB and CSI cameras of this device. None of them is started, so one that is in use is not disturbed."""
    stable = {link.resolve().name: str(link) for link in _STABLE_NAMES.glob("*")}
    found: list[ListedCamera] = []
    for device in sorted(_VIDEO_DEVICES.glob("video*"), key=lambda path: name_order(path.name)):
        try:
            name = (device / "name").read_text(errors="replace").strip()
        except OSError:  # just unplugged
            continue
        if name.startswith("vi-output"):  # a Jetson's raw sensor, which only Argus makes a picture of
            sensors = sum(camera.source.startswith("csi") for camera in found)
            found.append(ListedCamera(name.removeprefix("vi-output").strip(", "), f"csi://{sensors}"))
        elif _gives_pictures(_NODES / device.name):
            found.append(ListedCamera(name, stable.get(device.name, f"/dev/{device.name}")))
    return found


def _gives_pictures(node: Path) -> bool:
    """Other nodes are a camera's metadata, a codec, or a raw sensor that only libcamera can set up."""
    try:
        with node.open("rb", buffering=0) as device:
            (able,) = _CAPABILITY.unpack(fcntl.ioctl(device, _VIDIOC_QUERYCAP, bytes(_CAPABILITY.size)))
    except PermissionError:  # it is offered, since trying it tells how to get the permission
        return node.name in {link.resolve().name for link in _STABLE_NAMES.glob("*-index0")}
    except OSError:
        return False
    return bool(able & _CAPTURES) and not able & _NEEDS_MEDIA_CONTROLLER


def read_device(settings: CameraSettings, schedule: FrameSchedule) -> Reader:
    """Releasing a capture while another thread reads it crashes OpenCV, so only its reader does."""
    capture = _open_usb(settings) if settings.address.kind == "usb" else _open_csi(settings)
    try:
        if not capture.isOpened():
            raise settings.address.unavailable("cannot be opened")
        if settings.address.kind == "usb":
            _set_up_usb(capture, settings)
        _warm_up(capture, settings.warmup, schedule)
        last, last_new = capture.read()[1], time.monotonic()
        for array in _arrays(capture, schedule):
            if array is None:
                yield None
            elif last is None or not _is_repeat(array, last):
                last, last_new = array, time.monotonic()
                yield _served(array, schedule)
            elif time.monotonic() - last_new > LEAST_READ_SECONDS:
                return
            else:
                time.sleep(0.01)
    finally:
        capture.release()


def has_hardware_decoder() -> bool:
    return any(_LIBRARIES.glob("*/gstreamer-1.0/libgstnvvideo4linux2.so"))


def decodes_in_hardware() -> bool:
    """Not without timeouts, since a stream that froze would then never be opened again."""
    try:
        return has_hardware_decoder() and has_gstreamer() and _has_timeouts()
    except EdgeFsdilError:  # no OpenCV
        return False


def read_in_hardware(settings: CameraSettings, schedule: FrameSchedule, codec: str) -> Reader:
    """Yields nothing if the decoder cannot take this stream."""
    if codec not in _UNPACKING:
        return
    url, login = settings.url_and_login()
    properties = {"location": url} | ({"user-id": login.user, "user-pw": login.password} if login else {})
    source = " ".join(f"{name}={_quoted(value)}" for name, value in properties.items())
    pipeline = (
        f"rtspsrc {source} protocols=tcp latency=200 tls-validation-flags=0"
        f" ! {_UNPACKING[codec]} ! nvv4l2decoder ! {_TO_OPENCV}"
    )
    capture = _open_pipeline(pipeline, settings)
    try:
        for array in _arrays(capture, schedule):
            yield None if array is None else _served(array, schedule)
    finally:
        capture.release()


@functools.cache
def keep_plugins_off_stdout() -> None:
    """NVIDIA's plugins print to standard output. From here on Python has its own way there, and they get stderr."""
    if sys.stdout is sys.__stdout__ and sys.stdout is not None:
        shared: Any = sys.stdout
        sys.stdout = os.fdopen(os.dup(1), "w", 1, shared.encoding, shared.errors)
        shared.flush()
        os.dup2(2, 1)


def _open_usb(settings: CameraSettings) -> Any:
    cv2, target = opencv(), settings.address.target
    backend = cv2.CAP_V4L2 if sys.platform == "linux" else cv2.CAP_ANY
    return cv2.VideoCapture(int(target) if target.isdecimal() else target, backend)


def _set_up_usb(capture: Any, settings: CameraSettings) -> None:
    cv2 = opencv()
    if capture.get(cv2.CAP_PROP_FOURCC) == _THERMAL:
        capture.set(cv2.CAP_PROP_CONVERT_RGB, 0)  # OpenCV would keep only the high byte
    elif settings.size and settings.size[0] * settings.size[1] > _MOST_RAW_PIXELS:
        capture.set(cv2.CAP_PROP_FOURCC, _MJPEG)
    width, height = settings.size or (None, None)
    asked = {cv2.CAP_PROP_FRAME_WIDTH: width, cv2.CAP_PROP_FRAME_HEIGHT: height, cv2.CAP_PROP_FPS: settings.rate}
    for setting, value in asked.items():
        if value:
            capture.set(setting, value)
    if any(value and abs(capture.get(setting) - value) > 0.5 for setting, value in asked.items()):
        message = "The camera %s lacks that size or rate, and gives %gx%g at %g frames a second."
        log.warning(message, settings.address, *map(capture.get, asked))


def _open_csi(settings: CameraSettings) -> Any:
    if not has_gstreamer():
        raise EdgeFsdilError(
            f"A CSI camera needs GStreamer, which the OpenCV in {opencv().__file__} lacks.",
            "Run `pip uninstall opencv-python opencv-python-headless`, so that JetPack's own OpenCV is loaded.",
        )
    width, height = settings.size or _CSI_SIZE
    rate = Fraction(settings.rate or _CSI_RATE).limit_denominator(1001)
    pipeline = (
        f"nvarguscamerasrc sensor-id={settings.address.target.removeprefix('csi://')}"
        f" ! video/x-raw(memory:NVMM),width={width},height={height},framerate={rate.numerator}/{rate.denominator}"
        f" ! {_TO_OPENCV}"
    )
    return _open_pipeline(pipeline, settings)


def _open_pipeline(pipeline: str, settings: CameraSettings) -> Any:
    cv2 = opencv()
    timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, round(1000 * max(settings.timeout, 3 * OPEN_SECONDS))]
    timeouts += [cv2.CAP_PROP_READ_TIMEOUT_MSEC, round(1000 * settings.read_seconds)]
    return cv2.VideoCapture(pipeline, cv2.CAP_GSTREAMER, timeouts if _has_timeouts() else [])


def _has_timeouts() -> bool:
    """Ubuntu's OpenCV is older than 4.7, and refuses to open a pipeline that is given any."""
    return major_minor(opencv().__version__) >= (4, 7)


def _arrays(capture: Any, schedule: FrameSchedule) -> Iterator[Array | None]:
    """Every frame is taken from the driver, so that none grows old there, but only wanted ones are converted."""
    while not schedule.closed.is_set() and capture.grab():
        yield capture.retrieve()[1] if schedule.is_due() else None


def _served(array: Array, schedule: FrameSchedule) -> ArrayPixels:
    schedule.served()
    return ArrayPixels(array if array.dtype == np.uint8 else to_8_bits(array), "bgr")


def _is_repeat(array: Array, last: Array) -> bool:
    """An unplugged camera can repeat its last frame for ever; a live sensor's noise never does."""
    sample = array[::8, ::8]
    is_same = np.array_equal(sample, last[::8, ::8]) and np.array_equal(array, last)
    return is_same and bool(np.ptp(sample, axis=(0, 1)).any())


def _warm_up(capture: Any, most_seconds: float, schedule: FrameSchedule) -> None:
    """Drop what piled up while opening, and go on until exposure is steady or time is up."""
    started = time.monotonic()
    levels: list[float] = []
    while (elapsed := time.monotonic() - started) < most_seconds and not schedule.closed.is_set():
        received, array = capture.read()
        if not received:
            return
        levels = [*levels[1 - _SETTLING_FRAMES :], float(np.atleast_3d(array)[::8, ::8, :3].mean())]
        is_steady = len(levels) == _SETTLING_FRAMES and max(levels) - min(levels) <= 0.5 + 0.02 * max(levels)
        if elapsed > _BACKLOG_SECONDS and is_steady:
            return


def _quoted(value: str) -> str:
    """As one value of a GStreamer pipeline, whatever it holds."""
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
