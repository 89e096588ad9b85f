"""An MJPEG camera on loopback, opening cameras, and waiting for things."""

import io
import itertools
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from edge_fsdil.cameras.address import CameraAddress, CameraSettings
from edge_fsdil.cameras.camera import Camera
from pictures import picture


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(server):
    """It stops even if the test fails: left running, it would hold whichever later socket takes its descriptor."""
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()


def self_signed(folder, *options):
    """The paths of a certificate and its key, as a camera makes them."""
    paths = str(folder / "camera.crt"), str(folder / "camera.key")
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=camera", *options]
    subprocess.run([*command, "-out", paths[0], "-keyout", paths[1]], check=True, capture_output=True)
    return paths


@contextmanager
def open_camera(source, on_news=lambda: None, **settings):
    """Patient unless told otherwise, so that a busy machine loses no camera."""
    with closing(Camera(CameraSettings(CameraAddress.parse(source), **{"timeout": 20} | settings), on_news)) as camera:
        camera.wait_until_open()
        yield camera


def trouble_of(source, **settings):
    """Why the camera does not open. The tests' wrong password never shows."""
    with closing(Camera(CameraSettings(CameraAddress.parse(source), **{"timeout": 20} | settings))) as camera:
        trouble = str(wait_for(lambda: camera.trouble))
    assert "s3cret" not in trouble
    return trouble


def color_of(frame):
    return ("red", "green", "blue")[frame.crop(None, 8).mean(axis=(0, 1)).argmax()]


class MjpegCamera:
    def __init__(self, draw=picture, scene=("red", "day"), fps=20):
        self.draw, self.scene, self.fps = draw, scene, fps
        self.port, self.connections = free_port(), 0
        self.url = f"http://127.0.0.1:{self.port}/stream"
        self._seeds = itertools.count(1000)

    def show(self, name, domain="day"):
        self.scene = name, domain

    def start(self):
        camera = self

        class Stream(BaseHTTPRequestHandler):
            def do_GET(self):
                camera.connections += 1
                self.send_response(200)
                self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
                self.end_headers()
                with suppress(OSError):
                    while not stopped.wait(1 / camera.fps):
                        Image.fromarray(camera.draw(*camera.scene, next(camera._seeds))).save(
                            jpeg := io.BytesIO(), "JPEG"
                        )
                        head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
                        self.wfile.write(head.encode() + jpeg.getvalue() + b"\r\n")

            def log_message(self, *arguments):
                pass

        stopped = self._stopped = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Stream)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def stop(self):
        self._stopped.set()
        self._server.shutdown()
        self._server.server_close()

    __enter__ = start

    def __exit__(self, *exception):
        self.stop()


class Lines:
    """Reads a process's output as it comes, with each line's time of arrival."""

    def __init__(self, stream, parse=str):
        self.items, self.times = [], []

        def read():
            for line in stream:
                self.times.append(time.time())
                self.items.append(parse(line))

        threading.Thread(target=read, daemon=True).start()

    def wait(self, matches, seconds=90, start=0):
        return wait_for(lambda: next((item for item in self.items[start:] if matches(item)), None), seconds)
