"""Mock servers and an MJPEG camera on loopback, opening cameras, and waiting for things."""

import io
import itertools
import json
import socket
import ssl
import subprocess
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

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
    return ("red", "green", "blue")[frame.pixels.crop(None, 8).mean(axis=(0, 1)).argmax()]


class Mock:
    """`answer` gives a status, a body (bytes, or JSON) and perhaps headers."""

    def __init__(self, port=None, certificate=None):
        self.port, self.certificate, self.requests = port or free_port(), certificate, []
        self.url = f"http://127.0.0.1:{self.port}"
        self._running = ExitStack()

    def start(self):
        mock = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
                while "transfer-encoding" in self.headers and (size := int(self.rfile.readline(), 16)):
                    self.body += self.rfile.read(size + 2)[:-2]
                self.rfile.read(2 * ("transfer-encoding" in self.headers))
                mock.requests.append((self.path, self.headers["authorization"]))
                with suppress(OSError):
                    if answer := mock.answer(self, urlsplit(self.path).path):
                        self.send(*answer)

            do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

            def send(self, status, body, headers=()):
                body = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response_only(status)
                if body:
                    self.send_header("Content-Length", len(body))
                for name, value in dict(headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *arguments):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        if self.certificate:
            (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*self.certificate)
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        self._running.enter_context(server)
        self._running.enter_context(serving(server))
        return self

    def stop(self):
        """`start` brings it back at the same address."""
        self._running.close()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()


class MjpegCamera(Mock):
    def __init__(self, draw=picture, scene=("red", "day"), fps=20):
        super().__init__()
        self.draw, self.scene, self.fps = draw, scene, fps
        self.url, self.connections = f"{self.url}/stream", 0
        self._seeds = itertools.count(1000)

    def show(self, name, domain="day"):
        self.scene = name, domain

    def start(self):
        self._stopped = threading.Event()
        super().start()._running.callback(self._stopped.set)
        return self

    def answer(self, request, path):
        self.connections += 1
        stopped = self._stopped
        request.send(200, b"", {"Content-Type": "multipart/x-mixed-replace; boundary=frame"})
        while not stopped.wait(1 / self.fps):
            Image.fromarray(self.draw(*self.scene, next(self._seeds))).save(jpeg := io.BytesIO(), "JPEG")
            head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
            request.wfile.write(head.encode() + jpeg.getvalue() + b"\r\n")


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
