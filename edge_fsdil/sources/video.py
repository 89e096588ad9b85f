"""Opening cameras and video files with OpenCV."""

import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.sources.address import CameraAddress

OPEN_TIMEOUT_SECONDS = 10
READ_TIMEOUT_SECONDS = 5

_CSI_PIPELINE = (
    "nvarguscamerasrc sensor-id={sensor} ! video/x-raw(memory:NVMM),width=1920,height=1080,framerate=30/1"
    " ! nvvidconv ! video/x-raw,format=BGRx ! videoconvert ! video/x-raw,format=BGR"
    " ! appsink drop=true max-buffers=1 sync=false"
)
_NEXT_STEPS = {
    "usb": "Check the cable, that no other program holds it and that you are in the `video` group; "
    "or name another camera with --camera.",
    "csi": "Close other programs that use it, then run `sudo systemctl restart nvargus-daemon`.",
    "stream": "Check the address, the password and that the camera is reachable from this device.",
    "file": "Check the path, and that the file is a video.",
}


def opencv() -> ModuleType:
    # FFmpeg and OpenCV would print a stream's URL, password included.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    try:
        import cv2
    except ImportError as error:
        raise EdgeFsdilError(
            f"OpenCV cannot be loaded: {summarize(error)}.",
            "On a Jetson, use JetPack's through tools/setup_jetson.sh; elsewhere, pip install opencv-python-headless.",
        ) from error
    return cv2


def has_gstreamer() -> bool:
    cv2 = opencv()
    return bool(cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER))


def open_capture(address: CameraAddress) -> Any:
    """An open cv2.VideoCapture. Only the thread that reads it may release it."""
    cv2 = opencv()
    if address.kind == "usb":
        device = int(address.target) if address.target.isdecimal() else address.target
        capture = cv2.VideoCapture(device, cv2.CAP_V4L2 if os.uname().sysname == "Linux" else cv2.CAP_ANY)
    elif address.kind == "csi":
        if not has_gstreamer():
            raise EdgeFsdilError(
                f"A CSI camera needs GStreamer, which the OpenCV in {cv2.__file__} lacks.",
                "Run `pip uninstall opencv-python opencv-python-headless`, so that JetPack's own OpenCV is loaded.",
            )
        pipeline = _CSI_PIPELINE.format(sensor=address.target.removeprefix("csi://"))
        capture = cv2.VideoCapture(pipeline, cv2.CAP_GSTREAMER)
    else:
        backend = cv2.CAP_FFMPEG if cv2.videoio_registry.hasBackend(cv2.CAP_FFMPEG) else cv2.CAP_GSTREAMER
        timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, OPEN_TIMEOUT_SECONDS * 1000]
        timeouts += [cv2.CAP_PROP_READ_TIMEOUT_MSEC, READ_TIMEOUT_SECONDS * 1000]
        capture = cv2.VideoCapture(address.target, backend, timeouts)
    if not capture.isOpened():
        capture.release()
        raise unavailable(address, "cannot be opened")
    return capture


def unavailable(address: CameraAddress, what: str) -> EdgeFsdilError:
    noun = "video" if address.kind == "file" else "camera"
    return EdgeFsdilError(f"The {noun} {address} {what}.", _NEXT_STEPS[address.kind])


def video_frames(path: Path) -> Iterator[Array]:
    """Every frame of a file, in BGR, as fast as it is asked for."""
    address = CameraAddress("file", str(path.absolute()))
    capture = open_capture(address)
    try:
        received, pixels = capture.read()
        if not received:
            raise unavailable(address, "holds no frames")
        while received:
            yield pixels
            received, pixels = capture.read()
    finally:
        capture.release()
