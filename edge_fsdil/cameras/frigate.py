"""A camera of Frigate: its newest frame, and past ones from its recordings."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache

import httpx
import msgspec

from edge_fsdil.cameras.address import CameraSettings, LoginError
from edge_fsdil.cameras.pinning import pin_path
from edge_fsdil.cameras.served import AnswerError, ListedCamera, ServedCamera
from edge_fsdil.cameras.web_cameras import decode_picture
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.limits import MAX_CAMERAS
from edge_fsdil.pictures.frame import Frame

_OPEN_PORT, _LOGIN_PORT = 5000, 8971
_STATS_SECONDS = 5.0


class _FrigateEntry(msgspec.Struct):
    """A camera, in its settings or in its statistics."""

    friendly_name: str | None = None
    enabled: bool = True
    camera_fps: float | None = None


class _FrigateCameras(msgspec.Struct):
    cameras: dict[str, _FrigateEntry]


class FrigateCamera(ServedCamera):
    most_queued = 0

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__(settings)
        address, self._login = settings.url_and_login()
        url = httpx.URL(address)
        self._host, self._camera = url.host, url.path.strip("/")
        self._port = url.port or (_LOGIN_PORT if self._login or self.token else _OPEN_PORT)
        self._place = url.copy_with(port=self._port).netloc.decode()
        self.server, self._stats_due = f"Frigate at {self._place}", -math.inf
        self._size: str | None = None  # of the last picture
        self._is_off, self._settings_due = False, -math.inf

    @contextmanager
    def connect(self) -> Iterator[httpx.Client]:
        with super().connect() as client:
            client.base_url = httpx.URL(f"{'http' if self._port == _OPEN_PORT else 'https'}://{self._place}/api/")
            yield client

    def request_picture(self, client: httpx.Client) -> httpx.Response:
        """For a camera that it has lost, Frigate sends an old picture with a header, or a drawing without."""
        is_lost = False
        if time.monotonic() >= self._stats_due and not (is_lost := self._camera in self._lost_cameras(client)):
            self._stats_due = time.monotonic() + _STATS_SECONDS
        if not is_lost:
            response = self._require_camera(client, self._ask(client, f"{self._camera}/latest.jpg"))
            if response.status_code == 404:
                raise self._missing(client, self._camera)
            if not response.is_success:
                raise self._failed(response.status_code)
            if not self._is_turned_off(client, response) and "x-frigate-offline" not in response.headers:
                return response
            response.close()
            if self._is_off:
                raise self.unreachable(f"has {self._camera!r} turned off", "Turn it on there.")
        raise self.unreachable(f"gets no frames from {self._camera!r}", "Check the camera, and that Frigate has it on.")

    def past_frame(self, past: "PastFrame") -> Frame:
        with self.connect() as client:
            response = self._ask(client, f"{self._camera}/recordings/{past.time:.3f}/snapshot.jpg")
            if self._require_camera(client, response).status_code == 404:
                raise self.unreachable(
                    f"has no recording of {self._camera!r} at {past.name}",
                    "Choose a time that its History shows. It keeps only what `record` in its settings says.",
                )
            if not response.is_success:
                raise self._failed(response.status_code)
            pixels = decode_picture(self._body(response), self.settings)
        return Frame(pixels.turned(self.settings.rotation), 0, past.time)

    def _require_camera(self, client: httpx.Client, response: httpx.Response) -> httpx.Response:
        if response.status_code in (403, 404):
            if (names := self._camera_names(client)) is not None and self._camera not in names:
                raise self._missing(client, self._camera)
            if response.status_code == 403:
                raise self.unreachable(f"does not show {self._camera!r} to this user", "Add it to the user's role.")
        return response

    def _is_turned_off(self, client: httpx.Client, picture: httpx.Response) -> bool:
        """Only Frigate's settings tell. They are large, so they are asked for when the picture seems to repeat."""
        before, self._size = self._size, picture.headers.get("content-length")
        if (self._is_off or before in (None, self._size)) and time.monotonic() >= self._settings_due:
            self._is_off = self._camera in self._lost_cameras(client, "config")
            self._settings_due = time.monotonic() + _STATS_SECONDS
        return self._is_off

    def _lost_cameras(self, client: httpx.Client, source: str = "stats") -> set[str]:
        try:
            cameras = self._json(client, source, _FrigateCameras).cameras
        except AnswerError:  # a proxy may pass on the pictures alone
            return set()
        return {name for name, entry in cameras.items() if entry.camera_fps == 0 or not entry.enabled}

    def _ask(self, client: httpx.Client, path: str) -> httpx.Response:
        response = self._get(client, path)
        if response.status_code == 401 and self._login:  # a session lasts a day
            self._log_in(client, *self._login)
            response = self._get(client, path)
        if response.status_code == 401:
            what = "refuses the token" if self.token else "asks for a login"
            raise LoginError(f"{self.server} {what}.", "Give the name and password of one of its users.")
        return response

    def _get(self, client: httpx.Client, path: str) -> httpx.Response:
        """Its ports can be moved, and TLS turned off. A port that has once shown a certificate must go on doing so."""
        try:
            return self.get(client, f"{client.base_url}{path}")
        except httpx.ConnectError as error:
            if client.base_url.scheme == "http" or "[SSL" not in str(error):
                raise
        if (pin := pin_path(self._host, self._port)).exists():
            cure = f"If you turned its TLS off, accept that by deleting {pin}. If not, someone may pose as it."
            raise self.unreachable("no longer speaks HTTPS, so nothing was sent to it", cure)
        client.base_url = httpx.URL(f"http://{self._place}/api/")
        return self._get(client, path)

    def _log_in(self, client: httpx.Client, user: str, password: str) -> None:
        with client.stream("POST", "login", json={"user": user, "password": password}) as response:
            cookies = {cookie.name: cookie.value for cookie in response.cookies.jar}
        client.cookies.clear()
        if response.status_code == 401:
            raise LoginError(f"{self.server} refuses the user name or password.", "Check both, under its Users.")
        if response.status_code == 429:
            raise LoginError(f"{self.server} has had too many logins.", "Check the password, and wait a while.")
        if not (response.is_success and cookies):
            raise self._failed(response.status_code)
        self.token = cookies.get("frigate_token") or cookies.popitem()[1]  # its name is a setting

    def _list(self, client: httpx.Client) -> list[ListedCamera]:
        cameras, lost = self._json(client, "config", _FrigateCameras).cameras, self._lost_cameras(client)
        lost |= {name for name, entry in cameras.items() if not entry.enabled}
        return [
            ListedCamera(entry.friendly_name or name, f"frigate://{self._place}/{name}", name not in lost)
            for name, entry in cameras.items()
        ]


@dataclass(frozen=True)
class PastFrame:
    """A moment of a camera's recordings."""

    camera: CameraSettings
    time: float  # Unix seconds

    @classmethod
    def parse(cls, camera: CameraSettings, written: str) -> "PastFrame":
        """Unix seconds, or an ISO date and time, which is this device's unless it names its zone."""
        if camera.address.scheme != "frigate":
            raise EdgeFsdilError(
                f"The camera {camera.address} has no recordings to take a past frame from.",
                "Only a source with frigate:// has. For another camera, give the pictures.",
            )
        with suppress(ValueError, OverflowError):
            if re.fullmatch(r"[0-9]{9,10}(\.[0-9]+)?", written):
                return cls(camera, float(written))
            if ":" in written:  # a day alone would mean midnight
                return cls(camera, datetime.fromisoformat(written.replace("Z", "+00:00")).timestamp())
        raise EdgeFsdilError(f"{written[:60]!r} is not a time.", "Write it as 2026-03-01 18:30:05, or in Unix seconds.")

    @property
    def name(self) -> str:
        return time.strftime("%F %T %z", time.localtime(self.time))

    def fetch(self) -> Frame:
        return _logged_in(self.camera).past_frame(self)


_logged_in = lru_cache(MAX_CAMERAS)(FrigateCamera)  # one login serves many frames
