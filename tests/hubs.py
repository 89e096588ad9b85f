"""Mocks of Frigate and of Home Assistant's Supervisor, written from their sources, and the app on loopback."""

import io
import itertools
import json
import re
import secrets
import shlex
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from PIL import Image

from camera import Mock, free_port
from pictures import picture

ROOT = Path(__file__).parent.parent
_seeds = itertools.count(2000)


def jpeg(color):
    Image.fromarray(picture(color, seed=next(_seeds))).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


class Frigate(Mock):
    """After frigate/api/{media,auth,app}.py. With a `login` it is the port that asks for one."""

    def __init__(self, login=None, **options):
        super().__init__(**options)
        self.login, self.sessions, self.logins, self.hidden = login, set(), 0, set()
        self.cameras = {"yard": "red", "back-door": "green"}  # a colour; "preview" or "drawing" once it is lost
        self.off = {}  # the last picture of each camera that is turned off, which goes on being sent
        self.recordings = {}  # a colour, by Unix second
        self.source = f"frigate://127.0.0.1:{self.port}"

    def answer(self, request, path):
        if path == "/api/login":
            self.logins += 1
            if json.loads(request.body) != dict(zip(("user", "password"), self.login, strict=True)):
                return 401, {"message": "Login failed"}
            self.sessions.add(session := secrets.token_hex())
            return 200, b"", {"Set-Cookie": f"frigate_token={session}; HttpOnly; Path=/; SameSite=lax"}
        if self.login and (request.headers["authorization"] or "").removeprefix("Bearer ") not in self.sessions:
            return 401, b"<html>401 Authorization Required</html>", {"Location": "/login"}
        if path == "/api/config":
            return 200, {
                "cameras": {name: {"friendly_name": None, "enabled": name not in self.off} for name in self.cameras}
            }
        if path == "/api/stats":  # they lag, so a camera with a preview still has its rate
            return 200, {
                "cameras": {name: {"camera_fps": 5.0 * (own != "drawing")} for name, own in self.cameras.items()}
            }
        name, when = re.fullmatch(r"/api/([^/]+)/(?:latest|recordings/([\d.]+)/snapshot)\.jpg", path).groups()
        if name in self.hidden:
            return 403, {"detail": "Access denied"}
        if when is None and name in self.off:
            return 200, self.off[name]
        shown = self.cameras.get(name) if when is None or name not in self.cameras else self.recordings.get(float(when))
        if shown is None:
            return 404, {"success": False}
        is_lost = shown in ("preview", "drawing")
        return 200, jpeg("yellow" if is_lost else shown), {"X-Frigate-Offline": "true"} if shown == "preview" else {}


class Supervisor(Mock):
    """After supervisor/api/{ingress,proxy,services}.py, and Home Assistant's views of its cameras, states and Ingress.

    It reaches the app from a loopback address of its own.
    """

    PEER, PREFIX, TOKEN = "127.0.0.2", "/api/hassio_ingress/Zm9v-_1", "s3cret-of-the-supervisor"
    _INGRESS = re.compile(r"^/(api/hassio_)?ingress/Zm9v-_1")  # from a browser, or from a real core before it
    _DROPPED = {"content-length", "content-encoding", "transfer-encoding"}

    def __init__(self):
        super().__init__()
        self.app_port, self.broker, self.has_session = free_port(), None, True
        self.cameras = {"camera.yard": "red", "camera.porch": "unavailable"}  # a colour, "off" or "broken" too

    def app_environment(self, data):
        """The image's own, with each of its addresses on loopback."""
        stage = (ROOT / "Dockerfile").read_text().partition("AS container-app")[2]
        pairs = (pair.partition("=") for line in re.findall(r"^ENV (.*)", stage, re.M) for pair in shlex.split(line))
        image = {name: value.replace("/data", str(data)) for name, _, value in pairs}
        own = {"HOST": "127.0.0.1", "PORT": str(self.app_port), "SUPERVISOR": self.url, "INGRESS_PEER": self.PEER}
        own = {f"EDGE_FSDIL_{name}": value for name, value in own.items()}
        assert image.keys() >= own.keys() - {"EDGE_FSDIL_PORT"}
        return image | own | {"SUPERVISOR_TOKEN": self.TOKEN}

    def answer(self, request, path):
        if path == "/panel":
            page = f'<body style="margin:0"><iframe src="{self.PREFIX}/" style="border:0;width:100%;height:98vh">'
            return 200, page.encode(), {"Content-Type": "text/html"}
        if self._INGRESS.match(path):
            return self._ingress(request) if self.has_session else (401, b"401: Unauthorized")
        if request.headers["authorization"] != f"Bearer {self.TOKEN}":
            return 401, b"401: Unauthorized"
        if path == "/services/mqtt":
            return (200, {"result": "ok", "data": self.broker}) if self.broker else (400, {"result": "error"})
        return self.core(path.removeprefix("/core/api/"))

    def core(self, path):
        states = {
            name: {"entity_id": name, "state": "unavailable" if own == "unavailable" else "idle", "attributes": {}}
            for name, own in self.cameras.items()
        }
        if path == "states":
            return 200, [*states.values(), {"entity_id": "sun.sun", "state": "up", "attributes": {"friendly_name": 1}}]
        view, _, entity = path.partition("/")
        if entity not in states:
            return 404, b"404: Not Found"
        if view == "states":
            return 200, states[entity]
        shown = self.cameras[entity].replace("unavailable", "yellow")  # it hands out the last picture
        return ({"off": 503, "broken": 500}[shown], b"") if shown in ("off", "broken") else (200, jpeg(shown))

    def _ingress(self, request):
        """The prefix comes off, the browser's Host and Origin stay, and the answer is passed on as it comes."""
        headers = {name: value for name, value in request.headers.items() if name.lower() not in self._DROPPED}
        headers |= {"X-Ingress-Path": self.PREFIX, "X-Forwarded-For": "127.0.0.1", "X-Remote-User-Id": "1"}
        headers.setdefault("X-Forwarded-Host", request.headers["host"])
        with closing(HTTPConnection("127.0.0.1", self.app_port, source_address=(self.PEER, 0))) as app:
            try:
                app.request(request.command, self._INGRESS.sub("", request.path), request.body, headers)
                answer = app.getresponse()
            except OSError:
                return 502, b"502: Bad Gateway"
            kept = {name: value for name, value in answer.getheaders() if name.lower() not in self._DROPPED}
            request.send(answer.status, b"", kept | {"referrer-policy": "no-referrer", "x-frame-options": "SAMEORIGIN"})
            with suppress(HTTPException):
                while chunk := answer.read1():
                    request.wfile.write(chunk)
        return None
