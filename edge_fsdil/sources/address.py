"""What a user may give as a camera."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from edge_fsdil.core.errors import EdgeFsdilError

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*://"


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
        if match := re.match(r"(rtsps?|https?)://", text, re.IGNORECASE):
            return cls("stream", match[0].lower() + text[match.end() :])
        if text and not re.match(_SCHEME, text):
            return cls("file", str(Path(text).expanduser().absolute()))
        raise EdgeFsdilError(
            f"{redact(text)!r} is not a camera.",
            "Give an index, /dev/videoN, csi://N, rtsp://…, http://… (MJPEG) or a video file.",
        )

    def __str__(self) -> str:
        return redact(self.target)


def redact(url: str) -> str:
    """A URL without its secrets: cameras take passwords before the host, in the query and even in the path."""
    if not (scheme := re.match(_SCHEME, url)):
        return url
    rest = url[scheme.end() :]
    if "@" in rest:  # the last one, since passwords are seldom escaped
        before, _, rest = rest.rpartition("@")
        rest = "***" if re.search(r"/.*=", before) else f"***@{rest}"
    rest = re.sub(r"(?i)(pass(?:word|wd)?|pwd)=.*", r"\1=***", re.sub(r"\?.*", "?***", rest))
    return scheme[0] + rest
