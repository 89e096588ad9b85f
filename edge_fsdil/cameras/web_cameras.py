"""Cameras that speak HTTP: a snapshot for each request, a stream of JPEGs, or a stream of video."""

import io
import itertools
import re
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

import httpx
import simplejpeg

from edge_fsdil.cameras.address import MAX_FRAME_PIXELS, OPEN_SECONDS, CameraSettings, Login, LoginError
from edge_fsdil.cameras.pinning import pinning_context
from edge_fsdil.cameras.schedule import FrameSchedule, Reader
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.limits import MAX_UPLOAD_BYTES
from edge_fsdil.pictures.crops import TooLargeError, decode
from edge_fsdil.pictures.pixels import ImagePixels, Pixels

MOST_BYTES = f"{MAX_UPLOAD_BYTES >> 20} MiB"

_LEAST_POLL_SECONDS = 0.1  # between two snapshots; asking faster overwhelms small cameras
_STALE_SECONDS = 1.0  # the rest that makes the pictures old which a camera has in store
_MOST_REQUESTS = 6  # for redirects and the login
_MOST_BAD_PARTS = 25  # in a row
_SIGNATURE_BYTES = 12
_CHECK_THE_LINK = "Check the camera's connection and its picture settings."
_WORDS = re.compile(rb"(?!#EXTM3U|ffconcat)[^\x00-\x08\x0e-\x1f]+")
_PARTS_START = re.compile(rb"(?i)\s*(?:--|content-|\xff\xd8)")
_JOINT = re.compile(rb"\xff\xd9\xff\xd8\xff")
_MOST_JOINTS = 3  # between the JPEGs of one snapshot, which may carry previews; a stream has more
_JPEG_START = b"\xff\xd8\xff"
_PICTURE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|II\*\0|MM\0\*|GIF8|BM|P[56]\s", re.DOTALL)
_TEAR = re.compile(r"premature end of data|instead of RST|bad Huffman|\d\d extraneous bytes before marker 0xd[0-7]")
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_SIZED_PART = re.compile(rb"(?i)content-length: *([0-9]{1,9})\r?\n(?:[^\r\n]+\r?\n)*\r?\n")


class _GarbledError(EdgeFsdilError):
    """One picture cannot be read, and the next may be whole."""


class WebCamera:
    """It outlives its connections. A hub's camera is a subclass, which asks for a picture in its own way."""

    most_queued = 3  # pictures that it may have in store
    answer_seconds = 0.0  # for which it may take its time, whatever its timeout
    api_url = ""  # from which its paths count

    def __init__(self, settings: CameraSettings) -> None:
        self.settings, self.address, self.token = settings, settings.address, settings.token

    def read(self, schedule: FrameSchedule) -> Reader:
        with self.connect() as client:
            yield from self._poll(client, schedule)

    def request_picture(self, client: httpx.Client) -> httpx.Response:
        if (response := self.get(client, *self.settings.url_and_login())).is_success:
            return response
        raise self.settings.refused(response.status_code)

    def unreachable(self, what: str, next_step: str | None = None) -> EdgeFsdilError:
        return self.address.unavailable(what, next_step)

    @contextmanager
    def connect(self) -> Iterator[httpx.Client]:
        if self.token and not re.fullmatch(r"[ -~]*", self.token.strip()):  # the library's refusal would quote it
            raise self.unreachable("cannot be sent this token, which has a line break or the like", "Copy it again.")
        timeout = httpx.Timeout(OPEN_SECONDS, read=max(self.settings.read_seconds, self.answer_seconds))
        tls = pinning_context()
        # A proxy from the environment should see neither pictures nor login.
        client = httpx.Client(timeout=timeout, verify=tls, trust_env=False, headers={"Accept-Encoding": "identity"})
        try:
            with client:
                client.base_url = httpx.URL(self.api_url)
                yield client
        except (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError, httpx.DecodingError):
            raise self.unreachable("has broken off the connection") from None
        except httpx.TimeoutException:
            raise self.unreachable("does not answer: timed out") from None
        except httpx.ConnectError as error:
            reason = re.sub(r"^\[.*?] ", "", summarize(error)).lower()
            raise self.unreachable(f"does not answer: {reason}") from None
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.TooManyRedirects, UnicodeError):
            what = "has an address, or redirects to one, that cannot be followed"
            raise self.unreachable(what, "Check the address.") from None

    def get(self, client: httpx.Client, url: str, login: Login | None = None) -> httpx.Response:
        """Open if it is a success. Token and login go only to that host, and the login in the form that it asks for."""
        request = client.build_request("GET", url)
        own = request.url
        for _ in range(_MOST_REQUESTS):
            is_own = request.url.host == own.host and request.url.scheme in (own.scheme, "https")
            if is_own and self.token:
                request.headers["Authorization"] = f"Bearer {self.token.strip()}"
            response = client.send(request, stream=True, auth=client.auth if is_own else None)
            if response.is_success:
                return response
            response.close()
            if response.status_code == 401 and is_own and login is not None and not (client.auth or self.token):
                asks_for_digest = "digest" in response.headers.get("WWW-Authenticate", "").lower()
                client.auth = httpx.DigestAuth(*login) if asks_for_digest else httpx.BasicAuth(*login)
            elif response.has_redirect_location:
                request = client.build_request("GET", request.url.join(response.headers["Location"]))
            else:
                return response
        raise httpx.TooManyRedirects("")

    def _poll(self, client: httpx.Client, schedule: FrameSchedule) -> Reader:
        """Some cameras hand out what they took for an earlier request, so the first after a rest are dropped."""
        queued, slowest, held = self.most_queued, 0.0, b""
        while not schedule.closed.is_set():
            asked, was_hurried = time.monotonic(), schedule.is_hurried
            try:
                with closing(self.request_picture(client)) as response:
                    chunks = response.iter_bytes()
                    start, is_snapshot = self._read_start(chunks)
                    if start and not is_snapshot:
                        yield from self.read_endless(start, chunks, response.headers.get("Content-Type", ""), schedule)
                        return
                held = start or held  # a camera that has just woken answers with nothing
            except EdgeFsdilError:
                if not held:
                    raise
                queued = 0  # it refuses to be asked again so soon
            answered = time.monotonic()
            slowest = max(slowest, answered - asked)
            if queued:
                queued -= 1
                time.sleep(max(asked + _LEAST_POLL_SECONDS - answered, 0))
            else:
                schedule.served()
                yield self.decode_picture(held)
                schedule.rest(at_least=asked + _LEAST_POLL_SECONDS - time.monotonic())
                is_stale = time.monotonic() - answered > _STALE_SECONDS or (schedule.is_hurried and not was_hurried)
                queued, held = self.most_queued * is_stale, b""
            schedule.rests_until = time.monotonic() + slowest  # it is not late until it is slower than it was

    def read_endless(self, start: bytes, rest: Iterator[bytes], media_type: str, schedule: FrameSchedule) -> Reader:
        body = itertools.chain([start], rest)
        if media_type.lower().startswith("multipart/") or _PARTS_START.match(start):
            return self._read_parts(body, schedule)
        if re.search(rb"(?i)<html|<!doctype html", start[:1000]):
            page = self.address.not_pictures("a web page")
            raise LoginError(page.cause, page.next_step)
        if _WORDS.fullmatch(start):
            raise self.settings.said(start.decode(errors="replace"))
        from edge_fsdil.cameras.streams import read_video  # only such a camera needs PyAV

        return read_video(_Body(body), self.settings, schedule)

    def decode_picture(self, data: bytes) -> Pixels:
        if len(data) > MAX_UPLOAD_BYTES:
            raise self.address.too_large(MOST_BYTES)
        try:
            pixels = ImagePixels(decode(io.BytesIO(data), f"from the camera {self.address}", MAX_FRAME_PIXELS))
        except TooLargeError:
            raise self.address.too_large() from None
        except EdgeFsdilError as error:
            raise _GarbledError(error.cause, _CHECK_THE_LINK) from None
        try:  # Pillow hides libjpeg's warnings, and shows a torn JPEG slipped and tinted
            simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=True)
        except ValueError as warning:
            if _TEAR.search(str(warning)):  # other warnings are of padding
                cause = f"The picture from the camera {self.address} is torn: a part of its data is missing."
                raise _GarbledError(cause, _CHECK_THE_LINK) from None
        pixels.checksum = zlib.crc32(data)
        return pixels

    def _read_start(self, chunks: Iterator[bytes]) -> tuple[bytes, bool]:
        """The start of a body, and whether that is a whole snapshot. Cameras seldom name their content rightly."""
        data, joints = bytearray(), 0
        for chunk in chunks:
            data += chunk
            joints += len(_JOINT.findall(data, max(len(data) - len(chunk) - 4, 0)))
            if len(data) >= _SIGNATURE_BYTES and (not _PICTURE_START.match(data) or joints > _MOST_JOINTS):
                return bytes(data), False
            if len(data) > MAX_UPLOAD_BYTES:
                raise self.address.too_large(MOST_BYTES)
        return bytes(data), bool(_PICTURE_START.match(data))

    def _read_parts(self, body: Iterable[bytes], schedule: FrameSchedule) -> Reader:
        bad_parts = 0
        for part in split_pictures(body):
            pixels = None
            if schedule.is_due():
                try:
                    pixels, bad_parts = self.decode_picture(part), 0
                except _GarbledError:  # a weak link garbles a frame now and then
                    if (bad_parts := bad_parts + 1) == _MOST_BAD_PARTS:
                        raise
                    continue
                schedule.served()
            yield pixels


class _Body:
    """A response as the file that FFmpeg reads. Any failure is its end."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._left = chunks, b""

    def read(self, count: int) -> bytes:
        try:
            data = self._left or next(self._chunks, b"")
        except httpx.HTTPError:
            return b""
        self._left = data[count:]
        return data[:count]


def split_pictures(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The pictures of a multipart stream, each as soon as it is whole.

    Cameras get boundaries and lengths wrong in many ways, so a JPEG is followed by its own markers.
    FFmpeg either refuses such a stream, or hands out each picture only after the next one has come.
    """
    buffer = bytearray()
    position = 0  # how far the JPEG at the start of the buffer has been followed
    for chunk in chunks:
        buffer += chunk
        while True:
            if position == 0:
                start, header = buffer.find(_JPEG_START), _SIZED_PART.search(buffer)
                is_first = header and not 0 <= start <= header.end()
                if header and is_first and _PICTURE_START.match(buffer, header.end()):  # a part in another format
                    if len(buffer) < (end := header.end() + int(header[1])):
                        break
                    yield bytes(buffer[header.end() : end])
                    del buffer[:end]
                    continue
                if start < 0:
                    break
                del buffer[:start]
                position = 2
            position, has_ended = _follow_jpeg(buffer, position)
            if not has_ended:
                break
            yield bytes(buffer[:position])
            del buffer[:position]
            position = 0
        if len(buffer) > MAX_UPLOAD_BYTES:
            yield bytes(buffer)  # to be refused
            return


def _follow_jpeg(data: bytearray, position: int) -> tuple[int, bool]:
    """Where to go on from, and whether the picture ends there. Segments are skipped, as one may hold a preview."""
    while marker := _JPEG_MARKER.search(data, position):
        if marker[0] == b"\xff\xd9":
            return marker.end(), True
        if marker[0] == b"\xff\xd8":  # the next picture: this one lacks its end marker
            return marker.start(), True
        if len(data) < marker.end() + 2:
            return marker.start(), False
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
    return max(position, len(data) - 1), False
