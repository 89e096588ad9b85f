"""Compressed video from the network, of which as little as possible is decoded."""

import math
import re
import ssl
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import quote, urlsplit

import av

from edge_fsdil.cameras.address import CameraSettings
from edge_fsdil.cameras.pinning import pinning_context, shown_certificate
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.pictures.frame import LEAST_READ_SECONDS, MAX_FRAME_PIXELS, OPEN_SECONDS, Pace, Reader
from edge_fsdil.pictures.video import open_container, video_pixels, video_stream

QUICK_START = {"analyzeduration": "1", "fpsprobesize": "0"}  # FFmpeg would watch for seconds before the first frame

_RTSP_OPTIONS = QUICK_START | {
    "rtsp_flags": "prefer_tcp",
    "allowed_media_types": "video",
    "protocol_whitelist": "tcp,tls,udp,rtp",
    "tls_verify": "0",  # see _check_pin
}
_STATUSES = {
    av.HTTPBadRequestError: 400,
    av.HTTPUnauthorizedError: 401,
    av.HTTPForbiddenError: 403,
    av.HTTPNotFoundError: 404,
    av.HTTPServerError: 500,
}
_MOST_HELD_BYTES = 8 << 20
_SLACK = 0.25  # of the time between looks, by which one may move to fall on a keyframe


def read_rtsp(settings: CameraSettings, pace: Pace) -> Reader:
    with open_rtsp(settings) as stream:
        yield from read_stream(stream, settings, pace)


@contextmanager
def open_rtsp(settings: CameraSettings) -> Iterator[av.VideoStream]:
    url, login = settings.url_and_login()
    if url.startswith("rtsps"):
        _check_pin(settings, url)
    if login is not None:
        # FFmpeg has room for 127 bytes of login, so only what it would misread is escaped.
        escaped = re.sub(r"[%/?#@\[\]+\s]", lambda found: quote(found[0], safe=""), ":".join(login))
        url = url.replace("://", f"://{escaped}@", 1)
    timeouts = max(settings.timeout, OPEN_SECONDS), max(settings.timeout, LEAST_READ_SECONDS)
    started = time.monotonic()
    try:
        container = open_container(url, "rtsp", timeouts, **_RTSP_OPTIONS)
    except av.FFmpegError as error:
        raise _explain(settings, error, is_late=time.monotonic() - started >= timeouts[0]) from None
    with container:
        stream = video_stream(container)
        if stream is None:
            raise settings.address.not_pictures("no video that can be decoded")
        yield stream


def _check_pin(settings: CameraSettings, url: str) -> None:
    """On a connection of its own, just before FFmpeg's. Whoever lets this one pass and takes over that goes unnoticed.

    FFmpeg cannot pin: it neither shows a certificate, nor verifies one without its issuer, dates and host name.
    """
    tls, parts = pinning_context(), urlsplit(url)
    tls.minimum_version = ssl.TLSVersion.MINIMUM_SUPPORTED  # nothing is sent, so no camera is too old for it
    tls.set_ciphers("DEFAULT:@SECLEVEL=0")
    try:
        shown_certificate(tls, parts.hostname or "", parts.port or 322)
    except OSError as error:
        raise settings.address.unavailable(f"does not answer in TLS: {summarize(error).lower()}") from None


def read_stream(stream: av.VideoStream, settings: CameraSettings, pace: Pace) -> Reader:
    decoder = SparingDecoder(stream.codec_context, pace)
    with suppress(av.FFmpegError):  # the stream broke off
        for packet in _live_packets(stream, max(settings.timeout, LEAST_READ_SECONDS)):
            if stream.codec_context.width * stream.codec_context.height > MAX_FRAME_PIXELS:
                raise settings.address.too_large(f"{MAX_FRAME_PIXELS // 10**6} megapixels")
            frame = decoder.take(packet)
            yield None if frame is None else video_pixels(frame)


class SparingDecoder:
    """Holds packets until a look needs them. A keyframe makes all before it needless, so looks move to keyframes."""

    def __init__(self, codec: av.VideoCodecContext, pace: Pace) -> None:
        self._codec, self._pace = codec, pace
        codec.thread_count = 1  # more would each hold a frame back
        codec.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        self._held: list[av.Packet] = []
        self._keyframe_time: float | None = None
        self._keyframe_interval = math.inf
        self._keyframes_suffice = True

    def take(self, packet: av.Packet) -> av.VideoFrame | None:
        """The newest frame, if one is wanted now."""
        now, pace = time.monotonic(), self._pace
        slack = _SLACK * pace.interval
        if packet.is_keyframe:
            self._keyframe_interval = math.inf if self._keyframe_time is None else now - self._keyframe_time
            self._keyframe_time = now
        if self._keyframe_time is None:
            return None
        may_skip = pace.interval > 0 and self._keyframes_suffice and not pace.is_hurried
        if packet.is_keyframe and may_skip:
            self._codec.flush_buffers()
            self._held = [packet]
            # The last keyframe before a look is due stands in for it, if the next one would come too late.
            is_wanted = pace.is_due(within=max(self._keyframe_interval - slack, 0.0) if self._has_rhythm() else 0.0)
            return self._served(self._decode_keyframe(), restart=True) if is_wanted else None
        self._held.append(packet)
        keyframe_is_near = may_skip and abs(self._keyframe_time + self._keyframe_interval - now) < slack
        if pace.is_due() and not keyframe_is_near:
            return self._served(self._catch_up())
        if sum(held.size for held in self._held) > _MOST_HELD_BYTES:
            self._catch_up()
        return None

    def _has_rhythm(self) -> bool:
        return self._keyframe_interval < math.inf

    def _served(self, frame: av.VideoFrame | None, restart: bool = False) -> av.VideoFrame | None:
        if frame is not None:
            self._pace.served(restart)
        return frame

    def _decode_keyframe(self) -> av.VideoFrame | None:
        keyframe = self._held[0]
        if (frame := self._catch_up()) is None:  # a decoder that reorders frames holds it back until it is drained
            frame = self._decode(None)
            self._codec.flush_buffers()
            self._held = [keyframe]
            self._keyframes_suffice = frame is not None  # some cameras refresh their picture a strip at a time
        return frame

    def _catch_up(self) -> av.VideoFrame | None:
        newest = None
        for packet in self._held:
            # A frame that no other builds on is decoded only if it may be the one that is shown.
            self._codec.skip_frame = "DEFAULT" if packet is self._held[-1] else "NONREF"
            newest = self._decode(packet) or newest
        self._held = []
        return newest

    def _decode(self, packet: av.Packet | None) -> av.VideoFrame | None:
        try:
            frames = self._codec.decode(packet)
        except av.InvalidDataError:  # damaged on the way; the next keyframe mends the picture
            return None
        return frames[-1] if frames else None


def _live_packets(stream: av.VideoStream, patience: float) -> Generator[av.Packet, None, None]:
    asked = time.monotonic()
    for packet in stream.container.demux(stream):  # type: ignore[attr-defined]
        # When FFmpeg gives up waiting, it hands out what it had buffered. That is no sign of life.
        if not packet.size or time.monotonic() - asked >= patience:
            return
        yield packet
        asked = time.monotonic()


def _explain(settings: CameraSettings, error: av.FFmpegError, is_late: bool) -> EdgeFsdilError:
    if status := _STATUSES.get(type(error)):
        return settings.refused(status)
    if is_late:  # FFmpeg calls the answer that it gave up waiting for invalid
        return settings.address.unavailable("does not answer: timed out")
    if isinstance(error, OSError):
        return settings.address.unavailable(f"does not answer: {str(error.strerror).lower()}")
    return settings.address.not_pictures("something other than an RTSP stream")
