"""What a user may give as a camera, the settings that go with it, and the errors that say why it gives no frames.

Those never quote a library's message, which can hold the password.
"""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from urllib.parse import unquote

import msgspec

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.paths import expanded

OPEN_SECONDS = 10.0  # for a camera to answer
LEAST_READ_SECONDS = 5.0  # without a frame, before connecting anew
MAX_FRAME_PIXELS = 34_000_000  # 8K; a camera's larger JPEG is decoded at a smaller scale

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*://"
_HOST_AND_REST = re.compile(r"(?P<host>\[[^]]+]|[^:/?#@\s]+)(?P<port>:[0-9]{0,5})?(?P<rest>[/?].*)?", re.DOTALL)
_ENTITY = re.compile(r"homeassistant://camera\.[a-z0-9_]+")
_FRIGATE = re.compile(
    r"frigate://(?:\[[0-9a-fA-F:.]+]|[\w.-]+)(?::(?P<port>[0-9]{1,5}))?(?P<camera>/[\w-]+)?/?", re.ASCII
)
_NETWORK = r"(?i:rtsps?|https?|homeassistant|frigate)://"
_NEXT_STEPS = {
    "usb": "Check the cable, that no other program holds it and that you are in the `video` group; "
    "or name another camera.",
    "csi": "Close other programs that use it, then run `sudo systemctl restart nvargus-daemon`.",
    "stream": "Check that it is switched on, and that its address and port can be reached from this device.",
    "file": "Check the path, and that the file is a video.",
}


class LoginError(EdgeFsdilError):
    """The camera turned the login down, or answered in words. Many lock an account that keeps trying."""


class Login(NamedTuple):
    user: str
    password: str


class HomeAssistant(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The table [home_assistant]."""

    url: str | None = None
    token: str | None = None

    def __repr__(self) -> str:
        return f"HomeAssistant({self.url and redact(self.url)!r})"


@dataclass(frozen=True)
class CameraAddress:
    kind: Literal["usb", "csi", "stream", "file"]
    target: str = field(repr=False)  # may hold a password: show `str(address)` instead

    @classmethod
    def parse(cls, source: str | int) -> "CameraAddress":
        text = str(source).strip()
        if match := re.fullmatch(r"(?:/dev/video)?([0-9]{1,4})", text):
            return cls("usb", str(int(match[1])))
        if text.startswith("/dev/v4l/"):
            return cls("usb", text)
        if re.fullmatch(r"csi://[0-9]{1,2}", text):
            return cls("csi", text)
        if match := re.match(rf"{_NETWORK}(?=.)", text):
            address = cls("stream", match[0].lower() + text[match.end() :])
            if address.scheme == "homeassistant" and not _ENTITY.fullmatch(address.target):
                raise _not_a_camera(text, "the camera's entity ID, as in homeassistant://camera.yard")
            if address.scheme == "frigate" and not ((parts := address._frigate_parts()) and parts["camera"]):
                raise _not_a_camera(text, "Frigate's address and its name for the camera: frigate://HOST:PORT/yard")
            return address
        if text and not re.match(_SCHEME, text) and not re.match(r"[^/]*:.*@", text):
            return cls("file", str(expanded(text).absolute()))
        raise _not_a_camera(
            text, "an index, /dev/videoN, csi://N, rtsp://…, http://…, homeassistant://…, frigate://… or a video file"
        )

    @classmethod
    def parse_live(cls, source: str | int) -> "CameraAddress":
        """For an address that comes over the network, which must never name a file."""
        text = str(source).strip()
        is_device = re.fullmatch(r"(?:/dev/video)?[0-9]{1,4}|/dev/v4l/by-(?:id|path)/[\w:+-][\w:.+-]*", text)
        if not (is_device or re.fullmatch(rf"{_NETWORK}[^\x00-\x1f]+|csi://[0-9]{{1,2}}", text)):
            schemes = "rtsp://, http(s)://, homeassistant://, frigate:// or csi://"
            raise _not_a_camera(text, f"a device such as /dev/video0, or an address with {schemes}")
        return cls.parse(text)

    @classmethod
    def parse_server(cls, source: str) -> "CameraAddress":
        """Home Assistant or a Frigate, whose cameras can be listed. It need not name one of them."""
        scheme, _, rest = source.strip().partition("://")
        address = cls("stream", f"{scheme.lower()}://{rest}")
        if address.scheme == "homeassistant" or address._frigate_parts():
            return address
        raise EdgeFsdilError("That address has no list of cameras.", "Give homeassistant:// or frigate://HOST:PORT.")

    @property
    def scheme(self) -> str:
        return self.target.partition("://")[0] if self.kind == "stream" else ""

    def _frigate_parts(self) -> re.Match[str] | None:
        parts = _FRIGATE.fullmatch(self.without_login()[0])
        return parts if parts and 0 < int(parts["port"] or 1) < 65_536 else None

    def without_login(self) -> tuple[str, Login | None]:
        """A stream's address, and the login that it held. People seldom escape the @, #, / or ? in a password."""
        scheme, _, rest = self.target.partition("://")
        start = 0
        while not _is_free_of_logins(rest[start:], is_whole=start == 0):
            start = rest.index("@", start) + 1
        user, _, password = rest[: max(start - 1, 0)].partition(":")
        return f"{scheme}://{rest[start:]}", Login(unquote(user), unquote(password)) if start else None

    def unavailable(self, what: str, next_step: str | None = None) -> EdgeFsdilError:
        noun = "video" if self.kind == "file" else "camera"
        return EdgeFsdilError(f"The {noun} {self} {what}.", next_step or _NEXT_STEPS[self.kind])

    def silent(self, has_given_frames: bool) -> EdgeFsdilError:
        slow = " If it is only slow, raise `camera_timeout`." if self.kind == "stream" else ""
        what = "has stopped giving frames" if has_given_frames else "gives no frames"
        return self.unavailable(what, _NEXT_STEPS[self.kind] + slow)

    def not_pictures(self, what: str) -> EdgeFsdilError:
        return self.unavailable(f"answers with {what}", "Look up the address of its stream or snapshot in its manual.")

    def too_large(self, limit: str = f"{MAX_FRAME_PIXELS // 10**6} megapixels") -> EdgeFsdilError:
        return self.unavailable(f"sends frames of more than {limit}", "Lower its resolution, or use its substream.")

    def __str__(self) -> str:
        return redact(self.target)


@dataclass(frozen=True)
class CameraSettings:
    address: CameraAddress
    user: str | None = None  # as typed, with no escaping; these two override a login in the address
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)  # a bearer token, for a camera on HTTP
    fps: float | None = None  # the most looks per second that anyone wants
    size: tuple[int, int] | None = None  # the width and height to ask of a USB or CSI camera
    rate: float | None = None  # the frames per second to ask of it
    rotation: int = 0  # degrees clockwise, a multiple of 90
    warmup: float = 2.0  # the most seconds to wait for a USB or CSI camera's exposure to settle
    timeout: float = 3.0  # seconds without a frame, after which the camera is lost
    home_assistant: HomeAssistant | None = None  # the site's, for a camera that is one of its entities

    @property
    def open_seconds(self) -> float:
        return max(self.timeout, OPEN_SECONDS)

    @property
    def read_seconds(self) -> float:
        return max(self.timeout, LEAST_READ_SECONDS)

    def url_and_login(self) -> tuple[str, Login | None]:
        url, login = self.address.without_login()
        if self.user is None and self.password is None:
            return url, login
        user, password = login or ("", "")
        return url, Login(self.user or user, password if self.password is None else self.password)

    def said(self, text: str) -> LoginError:
        """For words in place of a picture. They may repeat the request, so its secrets are taken out."""
        url, login = self.url_and_login()
        given = [self.token, login and login.password, *re.findall(r"=([^&/]{3,})", url)]
        for secret in sorted(filter(None, given), key=len, reverse=True):
            text = text.replace(secret, "***").replace(unquote(secret), "***")
        return LoginError(
            f"The camera {self.address} answers with words instead of a picture: {' '.join(text.split())[:200]!r}.",
            "If that is about the login, check it, and how the camera's manual says to give it.",
        )

    def refused(self, status: int) -> EdgeFsdilError:
        """For a status of HTTP or RTSP."""
        address = self.address
        if status in (401, 403) and self.token and address.target.startswith("http"):
            return LoginError(f"The camera {address} refuses the token.", "Check it, and that it has not expired.")
        if status in (401, 403) and self.url_and_login()[1] is None:
            cure = "Give its user name and password, or set its `token` in site.toml."
            return LoginError(f"The camera {address} asks for a login.", cure)
        if status in (401, 403):
            cure = "Check both, and that this user may watch it."
            if address.target.startswith("rtsp"):  # before release 9, FFmpeg answers no other digest
                cure += " If they are right, set the camera's RTSP digest to MD5."
            return LoginError(f"The camera {address} refuses the user name or password.", cure)
        if status < 500:
            cure = "Look up the path of its stream in its manual."
            return address.unavailable(f"has nothing at this path (status {status})", cure)
        return address.unavailable("reports an error of its own", "Close other programs that watch it, or restart it.")


@dataclass(frozen=True)
class ListedCamera:
    name: str
    source: str  # as `CameraAddress.parse_live` takes it, without a login
    available: bool = True


def redact(url: str) -> str:
    """A URL without its secrets: cameras take passwords before the host, in the query and even in the path."""
    if not (scheme := re.match(_SCHEME, url)):
        return url
    rest = url[scheme.end() :]
    if "@" in rest:  # the last one, since passwords are seldom escaped
        before, _, rest = rest.rpartition("@")
        rest = "***" if re.search(r"[/?].*=", before) else f"***@{rest}"
    rest = re.sub(r"(?i)(pass(?:word|wd)?|pwd)=.*", r"\1=***", re.sub(r"\?.*", "?***", rest))
    return scheme[0] + rest


def _is_free_of_logins(text: str, is_whole: bool) -> bool:
    """Whether it starts with the host, so that any @ in it belongs to the path or the query."""
    if "@" not in text:
        return True
    if not (parts := _HOST_AND_REST.fullmatch(text)):
        return False
    looks_like_a_host = re.fullmatch(r"localhost|\[.*|[0-9.]{7,15}|.+\.(?:local|lan|home|com|net|org)", parts["host"])
    is_in_a_query = re.search(r"[?&]\w+=", parts["rest"].partition("@")[0])
    return bool(looks_like_a_host or is_in_a_query or (is_whole and not parts["port"]))


def _not_a_camera(text: str, choices: str) -> EdgeFsdilError:
    shown = redact(text) if re.match(_SCHEME, text) else re.sub(r".*@", "***@", text)
    return EdgeFsdilError(f"{shown!r} is not a camera.", f"Give {choices}.")
