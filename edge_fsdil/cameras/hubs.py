"""Cameras that come through a hub: Home Assistant or Frigate. No message quotes an answer, which may hold a token."""

import math
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import TypeVar

import httpx
import msgspec

from edge_fsdil.cameras.address import CameraSettings, HomeAssistant, ListedCamera, LoginError, redact
from edge_fsdil.cameras.pinning import pin_path
from edge_fsdil.cameras.schedule import FrameSchedule, Reader
from edge_fsdil.cameras.web_cameras import MOST_BYTES, WebCamera
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.limits import MAX_CAMERAS, MAX_UPLOAD_BYTES
from edge_fsdil.core.names import name_order, quoted
from edge_fsdil.pictures.frame import Frame

_LIST_SECONDS = 30.0  # a missing camera is tried every second, and the list can be megabytes
_MAKE_A_TOKEN = "Make a long-lived access token in Home Assistant, under your profile and Security"
_OPEN_PORT, _LOGIN_PORT = 5000, 8971  # of Frigate
_STATS_SECONDS = 5.0

Answer = TypeVar("Answer")


class _AnswerError(EdgeFsdilError):
    """The hub answered, but not with what was asked for."""


class _HubCamera(WebCamera, ABC):
    hub: str  # as messages call it
    name: str  # as the hub calls the camera
    _names: list[str] | None = None  # None if the hub does not tell them
    _names_due = -math.inf

    def cameras(self) -> list[ListedCamera]:
        """All that its hub has."""
        with self.connect() as client:
            return sorted(self._list(client), key=lambda camera: name_order(camera.name))

    def unreachable(self, what: str, next_step: str | None = None) -> EdgeFsdilError:
        usual = "Check that it runs, and that its address and port can be reached from this device."
        return EdgeFsdilError(f"{self.hub} {what}.", next_step or usual)

    def read_endless(self, start: bytes, rest: Iterator[bytes], media_type: str, schedule: FrameSchedule) -> Reader:
        raise self._not_the_hub("no picture")

    @abstractmethod
    def _ask(self, client: httpx.Client, path: str) -> httpx.Response:
        """Below /api/. Raises if the login is refused."""

    @abstractmethod
    def _list(self, client: httpx.Client) -> Iterator[ListedCamera]: ...

    def _camera_names(self, client: httpx.Client) -> list[str] | None:
        if time.monotonic() >= self._names_due:
            self._names = None
            with suppress(_AnswerError):
                self._names = [camera.source.rpartition("/")[2] for camera in self._list(client)]
            self._names_due = time.monotonic() + _LIST_SECONDS
        return self._names

    def _missing(self, client: httpx.Client) -> EdgeFsdilError:
        names = self._camera_names(client)
        cure = f"Its cameras are {quoted(names)}." if names else "Check that name, and the server's address."
        return self.unreachable(f"has no camera {self.name!r}", cure)

    def _json(self, client: httpx.Client, path: str, kind: type[Answer]) -> Answer:
        try:
            return msgspec.json.decode(self._body(self._ask(client, path)), type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise self._not_the_hub("something other than its API") from None

    def _body(self, response: httpx.Response) -> bytes:
        data = bytearray()
        with closing(self._successful(response)):
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > MAX_UPLOAD_BYTES:
                    raise self._not_the_hub(f"more than {MOST_BYTES}")
        return bytes(data)

    def _successful(self, response: httpx.Response) -> httpx.Response:
        if (status := response.status_code) >= 500:
            cure = "Wait if it is starting, or read its log."
            raise _AnswerError(f"{self.hub} reports an error (status {status}).", cure)
        if not response.is_success:
            raise self._not_the_hub(f"status {status}")
        return response

    def _not_the_hub(self, answer: str) -> EdgeFsdilError:
        return _AnswerError(f"{self.hub} answers with {answer}.", "Check the address: another program may be there.")


class _Attributes(msgspec.Struct):
    friendly_name: object = None


class _Entity(msgspec.Struct):
    entity_id: str = ""
    state: str = ""
    attributes: _Attributes = msgspec.field(default_factory=_Attributes)


def home_assistant_for(table: HomeAssistant | None) -> HomeAssistant:
    """The site's table, or else the Supervisor inside the app. One's token never goes to the other's address."""
    if not (table and (table.url or table.token)) and (supervisor := os.environ.get("EDGE_FSDIL_SUPERVISOR")):
        return HomeAssistant(f"{supervisor}/core", os.environ.get("SUPERVISOR_TOKEN"))
    return table or HomeAssistant()


class HomeAssistantCamera(_HubCamera):
    """A camera entity, through the REST API."""

    most_queued = 1  # it passes on what an ESP32 took earlier
    answer_seconds = 12.0  # it waits ten for a camera

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__(settings)
        own = home_assistant_for(settings.home_assistant)
        if not (own.url and own.token):
            raise EdgeFsdilError(
                f"This site does not have Home Assistant's {'token' if own.url else 'address'}.",
                f"{_MAKE_A_TOKEN}. Then set `url` and `token` under [home_assistant] in site.toml.",
            )
        self.api_url, self.token = f"{own.url}/api/", own.token
        self.hub, self.name = f"Home Assistant at {redact(own.url)}", self.address.target.partition("://")[2]

    def request_picture(self, client: httpx.Client) -> httpx.Response:
        with suppress(_AnswerError):  # the request for its picture tells more
            # It would still hand out the last picture of many such cameras.
            if self._json(client, f"states/{self.name}", _Entity).state == "unavailable":
                raise self._trouble("is unavailable", "Check the camera, and its integration under Devices & services.")
        response = self._ask(client, f"camera_proxy/{self.name}")
        if response.status_code == 404:
            raise self._missing(client)
        if response.status_code == 503:
            raise self._trouble("is turned off", "Turn it on, with the action camera.turn_on.")
        if response.status_code == 500:
            raise self._trouble("gives no picture", "Check that a dashboard shows it, and Home Assistant's log.")
        return self._successful(response)

    def _trouble(self, what: str, next_step: str) -> EdgeFsdilError:
        return EdgeFsdilError(f"The entity {self.name} {what} in Home Assistant.", next_step)

    def _ask(self, client: httpx.Client, path: str) -> httpx.Response:
        response = self.get(client, path)
        if response.status_code == 401:
            cure = f"{_MAKE_A_TOKEN}, and set it as `token` under [home_assistant] in site.toml."
            raise LoginError(f"{self.hub} refuses the token.", cure)
        if response.status_code == 403:
            cure = "If it has banned this device after wrong tokens, take it out of its ip_bans.yaml, and restart it."
            raise LoginError(f"{self.hub} forbids the request.", cure)
        return response

    def _list(self, client: httpx.Client) -> Iterator[ListedCamera]:
        for each in self._json(client, "states", list[_Entity]):
            if each.entity_id.startswith("camera."):
                name = str(each.attributes.friendly_name or each.entity_id)
                yield ListedCamera(name, f"homeassistant://{each.entity_id}", each.state != "unavailable")


class _FrigateEntry(msgspec.Struct):
    """A camera, in its settings or in its statistics."""

    friendly_name: str | None = None
    enabled: bool = True
    camera_fps: float | None = None


class _FrigateCameras(msgspec.Struct):
    cameras: dict[str, _FrigateEntry]


class FrigateCamera(_HubCamera):
    """Its newest frame, and past ones from its recordings."""

    most_queued = 0

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__(settings)
        address, self._login = settings.url_and_login()
        url = httpx.URL(address)
        port = url.port or (_LOGIN_PORT if self._login or self.token else _OPEN_PORT)
        self._place, self._pin = url.copy_with(port=port).netloc.decode(), pin_path(url.host, port)
        self.hub, self.name = f"Frigate at {self._place}", url.path.strip("/")
        self.api_url = f"{'http' if port == _OPEN_PORT else 'https'}://{self._place}/api/"
        self._size: str | None = None  # of the last picture
        self._is_off = False
        self._stats_due = self._settings_due = -math.inf

    def request_picture(self, client: httpx.Client) -> httpx.Response:
        """For a camera that it has lost, Frigate sends an old picture with a header, or a drawing without."""
        lost = self.unreachable(f"gets no frames from {self.name!r}", "Check the camera, and that Frigate has it on.")
        if time.monotonic() >= self._stats_due:
            if self.name in self._lost_cameras(client, "stats"):
                raise lost
            self._stats_due = time.monotonic() + _STATS_SECONDS
        response = self._ask_camera(client, "latest.jpg")
        if response.status_code == 404:
            raise self._missing(client)
        if self._is_turned_off(client, self._successful(response)):
            response.close()
            raise self.unreachable(f"has {self.name!r} turned off", "Turn it on there.")
        if "x-frigate-offline" in response.headers:
            response.close()
            raise lost
        return response

    def past_frame(self, past: "PastFrame") -> Frame:
        with self.connect() as client:
            response = self._ask_camera(client, f"recordings/{past.time:.3f}/snapshot.jpg")
            if response.status_code == 404:
                cure = "Choose a time that its History shows. It keeps only what `record` in its settings says."
                raise self.unreachable(f"has no recording of {self.name!r} at {past.name}", cure)
            pixels = self.decode_picture(self._body(response))
        return Frame(pixels.turned(self.settings.rotation), 0, past.time)

    def _ask_camera(self, client: httpx.Client, path: str) -> httpx.Response:
        response = self._ask(client, f"{self.name}/{path}")
        if response.status_code in (403, 404):
            if (names := self._camera_names(client)) is not None and self.name not in names:
                raise self._missing(client)
            if response.status_code == 403:
                raise self.unreachable(f"does not show {self.name!r} to this user", "Add it to the user's role.")
        return response

    def _is_turned_off(self, client: httpx.Client, picture: httpx.Response) -> bool:
        """Only Frigate's settings tell. They are large, so they are asked for when the picture seems to repeat."""
        before, self._size = self._size, picture.headers.get("content-length")
        if (self._is_off or before in (None, self._size)) and time.monotonic() >= self._settings_due:
            self._is_off = self.name in self._lost_cameras(client, "config")
            self._settings_due = time.monotonic() + _STATS_SECONDS
        return self._is_off

    def _lost_cameras(self, client: httpx.Client, source: str) -> set[str]:
        try:
            cameras = self._json(client, source, _FrigateCameras).cameras
        except _AnswerError:  # a proxy may pass on the pictures alone
            return set()
        return {name for name, entry in cameras.items() if entry.camera_fps == 0 or not entry.enabled}

    def _ask(self, client: httpx.Client, path: str) -> httpx.Response:
        response = self._get(client, path)
        if response.status_code == 401 and self._login:  # a session lasts a day
            self._log_in(client, *self._login)
            response = self._get(client, path)
        if response.status_code == 401:
            what = "refuses the token" if self.token else "asks for a login"
            raise LoginError(f"{self.hub} {what}.", "Give the name and password of one of its users.")
        return response

    def _get(self, client: httpx.Client, path: str) -> httpx.Response:
        """Its ports can be moved, and TLS turned off. A port that has once shown a certificate must go on doing so."""
        try:
            return self.get(client, path)
        except httpx.ConnectError as error:
            if client.base_url.scheme == "http" or "[SSL" not in str(error):
                raise
        if self._pin.exists():
            cure = f"If you turned its TLS off, accept that by deleting {self._pin}. If not, someone may pose as it."
            raise self.unreachable("no longer speaks HTTPS, so nothing was sent to it", cure)
        client.base_url = httpx.URL(f"http://{self._place}/api/")
        return self._get(client, path)

    def _log_in(self, client: httpx.Client, user: str, password: str) -> None:
        with client.stream("POST", "login", json={"user": user, "password": password}) as response:
            cookies = {cookie.name: cookie.value for cookie in response.cookies.jar}
        client.cookies.clear()
        if response.status_code == 401:
            raise LoginError(f"{self.hub} refuses the user name or password.", "Check both, under its Users.")
        if response.status_code == 429:
            raise LoginError(f"{self.hub} has had too many logins.", "Check the password, and wait a while.")
        self._successful(response)
        if not cookies:
            raise self._not_the_hub(f"status {response.status_code}")
        self.token = cookies.get("frigate_token") or cookies.popitem()[1]  # its name is a setting

    def _list(self, client: httpx.Client) -> Iterator[ListedCamera]:
        cameras, lost = self._json(client, "config", _FrigateCameras).cameras, self._lost_cameras(client, "stats")
        for name, entry in cameras.items():
            is_available = entry.enabled and name not in lost
            yield ListedCamera(entry.friendly_name or name, f"frigate://{self._place}/{name}", is_available)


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

HUB_CAMERAS: dict[str, type[WebCamera]] = {"frigate": FrigateCamera, "homeassistant": HomeAssistantCamera}  # by scheme
