"""Compressed video from the network, of which as little as possible is decoded."""

import logging
import math
import re
import ssl
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from urllib.parse import quote, urlsplit

import av

from edge_fsdil.cameras import devices
from edge_fsdil.cameras.address import MAX_FRAME_PIXELS, CameraSettings
from edge_fsdil.cameras.pinning import pinning_context, shown_certificate
from edge_fsdil.cameras.schedule import FrameSchedule, Reader
from edge_fsdil.core.errors import summarize
from edge_fsdil.pictures.video import decode_packets, open_container, packets_of, video_pixels, video_stream

_QUICK_START = {"analyzeduration": "1", "fpsprobesize": "0"}  # FFmpeg would watch for seconds before the first frame
_RTSP_OPTIONS = _QUICK_START | {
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

log = logging.getLogger(__name__)


def read_rtsp(settings: CameraSettings, schedule: FrameSchedule) -> Reader:
    if devices.decodes_in_hardware():
        with _open_rtsp(settings) as stream:  # GStreamer names neither the codec nor a refusal's cause
            codec = stream.codec_context.name
        has_picture = False
        with closing(devices.read_in_hardware(settings, schedule, codec)) as reader:
            for pixels in reader:
                has_picture = has_picture or pixels is not None
                yield pixels
        if has_picture or schedule.closed.is_set():
            return
        log.warning("The hardware decoder gives nothing for the camera %s, so the CPU decodes.", settings.address)
    with _open_rtsp(settings) as stream:
        yield from _read_stream(stream, settings, schedule)


def read_video(body: object, settings: CameraSettings, schedule: FrameSchedule) -> Reader:
    """From anything that has a file's `read`."""
    with suppress(av.FFmpegError), open_container(body, **_QUICK_START) as container:
        if (stream := video_stream(container)) is not None:
            yield from _read_stream(stream, settings, schedule)
            return
    raise settings.address.not_pictures("neither pictures nor video; playlists are not followed")


@contextmanager
def _open_rtsp(settings: CameraSettings) -> Iterator[av.VideoStream]:
    url, login = settings.url_and_login()
    if url.startswith("rtsps"):
        _check_pin(settings, url)
    if login is not None:
        # FFmpeg has room for 127 bytes of login, so only what it would misread is escaped.
        escaped = re.sub(r"[%/?#@\[\]+\s]", lambda found: quote(found[0], safe=""), ":".join(login))
        url = url.replace("://", f"://{escaped}@", 1)
    started = time.monotonic()
    try:
        container = open_container(url, "rtsp", (settings.open_seconds, settings.read_seconds), **_RTSP_OPTIONS)
    except av.FFmpegError as error:
        if status := _STATUSES.get(type(error)):
            raise settings.refused(status) from None
        if time.monotonic() - started >= settings.open_seconds:  # FFmpeg calls an answer that never came invalid
            raise settings.address.unavailable("does not answer: timed out") from None
        if isinstance(error, OSError):
            raise settings.address.unavailable(f"does not answer: {str(error.strerror).lower()}") from None
        raise settings.address.not_pictures("something other than an RTSP stream") from None
    with container:
        if (stream := video_stream(container)) is None:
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


def _read_stream(stream: av.VideoStream, settings: CameraSettings, schedule: FrameSchedule) -> Reader:
    decoder, asked = SparingDecoder(stream.codec_context, schedule), time.monotonic()
    with suppress(av.FFmpegError):  # the stream broke off
        for packet in packets_of(stream):
            # When FFmpeg gives up waiting, it hands out what it had buffered. That is no sign of life.
            if not packet.size or time.monotonic() - asked >= settings.read_seconds:
                return
            if stream.codec_context.width * stream.codec_context.height > MAX_FRAME_PIXELS:
                raise settings.address.too_large()
            frame = decoder.take(packet)
            yield None if frame is None else video_pixels(frame)
            asked = time.monotonic()


class SparingDecoder:
    """Holds packets until a look needs them. A keyframe makes all before it needless, so looks move to keyframes."""

    def __init__(self, codec: av.VideoCodecContext, schedule: FrameSchedule) -> None:
        self._codec, self._schedule = codec, schedule
        codec.thread_count = 1  # more would each hold a frame back
        codec.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        self._held: list[av.Packet] = []
        self._keyframe_time: float | None = None
        self._keyframe_interval = math.inf
        self._keyframes_suffice = True

    def take(self, packet: av.Packet) -> av.VideoFrame | None:
        """The newest frame, if one is wanted now."""
        now, schedule = time.monotonic(), self._schedule
        slack = _SLACK * schedule.interval
        if packet.is_keyframe:
            self._keyframe_interval = math.inf if self._keyframe_time is None else now - self._keyframe_time
            self._keyframe_time = now
        if self._keyframe_time is None:
            return None
        may_skip = schedule.interval > 0 and self._keyframes_suffice and not schedule.is_hurried
        if packet.is_keyframe and may_skip:
            self._codec.flush_buffers()
            self._held = [packet]
            # The last keyframe before a look is due stands in for it, if the next one would come too late.
            lead = max(self._keyframe_interval - slack, 0.0) if self._keyframe_interval < math.inf else 0.0
            return self._served(self._decode_keyframe(), restart=True) if schedule.is_due(within=lead) else None
        self._held.append(packet)
        keyframe_is_near = may_skip and abs(self._keyframe_time + self._keyframe_interval - now) < slack
        if schedule.is_due() and not keyframe_is_near:
            return self._served(self._catch_up())
        if sum(held.size for held in self._held) > _MOST_HELD_BYTES:
            self._catch_up()
        return None

    def _served(self, frame: av.VideoFrame | None, restart: bool = False) -> av.VideoFrame | None:
        if frame is not None:
            self._schedule.served(restart)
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
        frames = list(decode_packets(self._codec, [packet]))
        return frames[-1] if frames else None
