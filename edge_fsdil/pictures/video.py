"""What FFmpeg decodes: video files, the varied stills that a lesson takes from one, and the pixels of a frame."""

from __future__ import annotations

import itertools
import math
import mimetypes
import threading
import time
import zipfile
import zlib
from collections.abc import Container, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.limits import MAX_PICTURE_PIXELS
from edge_fsdil.core.release import major_minor
from edge_fsdil.pictures.crops import Enclosed, File, picture_format
from edge_fsdil.pictures.frame import Frame
from edge_fsdil.pictures.likeness import is_blank, most_varied_indices
from edge_fsdil.pictures.pixels import ArrayPixels, Box, Pixels, to_8_bits
from edge_fsdil.pictures.region import Area

if TYPE_CHECKING:  # PyAV is imported late, since a run on pictures needs none of its time and memory
    import av
    from av.container import InputContainer

_NOT_VIDEO = ("tty", "bin", "xbin", "adf", "idf", "image2", "ico")  # FFmpeg would draw these as well
_LEAST_JPEGS = 4  # a photograph can carry a preview, a depth map and a gain map
_CANDIDATES, _CANDIDATE_SIZE = 128, 64  # for stills
_LAST_FRAME_SECONDS = 1.0
_PLANAR = ("yuv420p", "yuvj420p")  # the usual layouts, whose planes can be cut
_BLOCK = 16  # FFmpeg converts this many pixels at a time
_CONVERTING = threading.Lock()  # PyAV edits the tags of a frame while it converts it


def named_type(file: File) -> str:
    """The media type that its name claims."""
    return mimetypes.guess_type(f"file{file.suffix}")[0] or ""


def is_video(path: File) -> bool:
    """By its content. A file that is neither picture nor video goes by its name, so that it gets the right error."""
    if isinstance(path, Path) and path.is_fifo():  # looking into it would use up its start
        return named_type(path).startswith("video")
    first = picture_format(path)
    if first is not None and (first != "JPEG" or named_type(path).startswith("image")):
        return False
    import av

    try:
        with path.open("rb") as file, open_container(file, "mjpeg" if first else None) as container:
            if first:
                packets = itertools.islice(container.demux(), _LEAST_JPEGS)
                return sum(packet.size > 0 for packet in packets) == _LEAST_JPEGS
            is_still = container.format.name in _NOT_VIDEO or container.format.name.endswith("_pipe")
            return video_stream(container) is not None and not is_still
    except (OSError, av.FFmpegError, zipfile.BadZipFile, zlib.error):
        return named_type(path).startswith("video")


def recording_frames(path: Path, rotation: int = 0, fps: float | None = None) -> Generator[Frame, None, None]:
    """Every frame, or `fps` of them for each second of the recording, as fast as they are asked for."""
    due = 0.0
    with _open_recording(path) as stream:
        for number, (offset, decoded) in enumerate(_timed_frames(stream, path)):
            if offset >= due:
                due = (math.floor(offset * fps + 1e-3) + 1 - 1e-3) / fps if fps else 0.0
                yield Frame(_upright(decoded).turned(rotation), number, time.time(), round(offset, 3))


def frames_at(path: Path, times: Iterable[float], rotation: int) -> Iterator[Frame]:
    """The frame that shows at each of these ascending seconds. It ends with the recording."""
    with _open_recording(path) as stream:
        frames = _timed_frames(stream, path)
        shown, coming = next(frames), next(frames, None)
        for seconds in times:
            while coming and coming[0] <= seconds:
                shown, coming = coming, next(frames, None)
            if not coming and seconds > shown[0] + _LAST_FRAME_SECONDS:
                return
            yield Frame(_upright(shown[1]).turned(rotation), 0, 0, round(shown[0], 3))


def _timed_frames(stream: av.VideoStream, path: Path) -> Iterator[tuple[float, av.VideoFrame]]:
    """Each frame with its seconds since the first. Those never go back, even where clips were joined."""
    interval = 1 / float(stream.guessed_rate or 25)
    offset, last_stamp = None, None
    for frame in decode_packets(stream.codec_context, packets_of(stream)):
        stamp = None if frame.pts is None else float(frame.pts * (stream.time_base or 0))
        step = 0.0 if stamp is None or last_stamp is None else stamp - last_stamp
        step = step if step > 0 else interval
        offset, last_stamp = 0.0 if offset is None else offset + step, stamp
        yield offset, frame
    if offset is None:
        raise _unplayable(path, "holds no frames")


def varied_stills(video: File, count: int, region: Area | None = None) -> list[Enclosed]:
    """At most `count` frames that differ the most within the region. None is taken twice.

    Only their places are kept, so a long video takes no more memory.
    """
    with _open_recording(video) as stream:
        groups = [group for group, packet in _grouped_packets(stream) if packet.size]
    group_count = groups[-1] + 1 if groups else 0
    step = max(len(groups) // _CANDIDATES, 1)
    if group_count >= _CANDIDATES // 2:  # keyframes alone are enough, and they are quick to decode
        frames = _frames(video, set(np.linspace(0, group_count - 1, _CANDIDATES, dtype=int).tolist()), 1)
    else:
        frames = (found for found in _frames(video, range(group_count), None) if found[1] % step == 0)
    candidates: dict[bytes, tuple[Enclosed, Array]] = {}
    for group, position, frame in frames:
        still = Enclosed(f"a frame of {video}", partial(_read_still, video, group, position))
        small = _upright(frame).crop(region, _CANDIDATE_SIZE)
        candidates.setdefault(small.tobytes(), (still, small))
    if not candidates:
        raise _unplayable(video, "holds no frames")
    # The black of a fade is as different as a frame can be, and shows nothing.
    showing = [(still, small) for still, small in candidates.values() if not is_blank(small)]
    stills, smalls = zip(*showing or candidates.values(), strict=True)
    return [stills[index] for index in most_varied_indices(smalls, count)]


def _read_still(video: File, group: int, wanted: int) -> Pixels:
    for _, position, frame in _frames(video, {group}, None):
        if position == wanted:
            return _upright(frame)
    raise _unplayable(video, "changed while it was being read")


def _frames(video: File, groups: Container[int], most_packets: int | None) -> Iterator[tuple[int, int, av.VideoFrame]]:
    """The group, position and frame. Each group is decoded alone, so it gives the same frames every time."""
    with _open_recording(video) as stream:
        for group, packets in itertools.groupby(_grouped_packets(stream), key=lambda pair: pair[0]):
            if group in groups:
                own = itertools.islice((packet for _, packet in packets if packet.size), most_packets)
                frames = decode_packets(stream.codec_context, itertools.chain(own, [None]))
                yield from ((group, position, frame) for position, frame in enumerate(frames))
                stream.codec_context.flush_buffers()


def _grouped_packets(stream: av.VideoStream) -> Iterator[tuple[int, av.Packet]]:
    """A group begins with a keyframe. They are counted, since many recordings cannot be searched by time."""
    group = -1
    for packet in packets_of(stream):
        group += packet.is_keyframe or group < 0
        yield group, packet


@contextmanager
def _open_recording(path: File) -> Iterator[av.VideoStream]:
    import av

    try:
        with path.open("rb") as file, open_container(file) as container:
            stream = video_stream(container)
            if stream is None:
                raise _unplayable(path, "holds no frames")
            stream.codec_context.options = {"max_pixels": str(MAX_PICTURE_PIXELS)}
            yield stream
    except (OSError, av.FFmpegError, zipfile.BadZipFile, zlib.error) as error:
        reason = error.strerror if isinstance(error, av.FFmpegError) else summarize(error)
        raise _unplayable(path, f"cannot be opened: {reason}") from error


def _unplayable(path: File, what: str) -> EdgeFsdilError:
    return EdgeFsdilError(f"The video {path} {what}.", "Check the path, and that the file is a video.")


def open_container(source: Any, layout: str | None = None, timeout: Any = None, **options: str) -> InputContainer:
    """FFmpeg gets no protocol but those that `options` allow, so a playlist can make it open nothing else."""
    import av

    # Before release 19, which has no such argument, PyAV refuses a video whose title is not UTF-8.
    lenient: dict[str, Any] = {"metadata_errors": "replace"} if major_minor(av.__version__) < (19, 0) else {}
    options = {"protocol_whitelist": "none"} | options
    return av.open(source, "r", layout, container_options=options, timeout=timeout, **lenient)


def video_stream(container: InputContainer) -> av.VideoStream | None:
    import av

    moving = (each for each in container.streams.video if not each.disposition & av.stream.Disposition.attached_pic)
    return next((stream for stream in moving if stream.codec_context is not None), None)


def packets_of(stream: Any) -> Iterator[av.Packet]:
    return stream.container.demux(stream)


def decode_packets(codec: av.VideoCodecContext, packets: Iterable[av.Packet | None]) -> Iterator[av.VideoFrame]:
    """A damaged packet costs only its own frames. None drains the decoder."""
    import av

    for packet in packets:
        with suppress(av.InvalidDataError):
            yield from codec.decode(packet)


def _upright(frame: av.VideoFrame) -> Pixels:
    """A phone records on its side, and notes how to turn the picture."""
    return video_pixels(frame).turned(-90 * round(frame.rotation / 90))


def video_pixels(frame: av.VideoFrame) -> Pixels:
    components = frame.format.components
    is_grey, bits = len(components) == 1, components[0].bits
    if bits > (8 if is_grey else 10):  # colour in 10 bits is ordinary video
        frame.color_range = 2 if is_grey else frame.color_range  # readings, which must not be clipped to TV's range
        return ArrayPixels(to_8_bits(_convert(frame, "gray16le" if is_grey else "rgb48le")))
    return _VideoPixels(frame)


class _VideoPixels(Pixels):
    def __init__(self, frame: av.VideoFrame) -> None:
        self._frame, self.size = frame, (frame.width, frame.height)
        self._converted: tuple[Box, Array] | None = None

    def part(self, box: Box) -> Array:
        """The first part is converted alone. Where others are asked for, converting everything once costs less."""
        converted = self._converted
        if converted is None or not _holds(converted[0], box):
            whole = (0, 0, *self.size)
            outer = (converted is None and self._worth_cutting(box)) or whole
            converted = self._converted = outer, _convert(self._frame if outer == whole else self._cut(outer), "rgb24")
        (x, y, _, _), pixels = converted
        return pixels[box[1] - y : box[3] - y, box[0] - x : box[2] - x]

    def _brightness(self) -> Array:
        if self._frame.format.name in _PLANAR:
            return _rows(self._frame.planes[0])[: self.size[1], : self.size[0]]
        return super()._brightness()

    def _worth_cutting(self, box: Box) -> Box | None:
        """The box around this one that converts to the same colours as it does within the whole frame."""
        left, top, right, bottom = box
        width, height = self.size
        outer = left - left % _BLOCK, top - top % 2, min(right + -right % _BLOCK, width), bottom + bottom % 2
        is_small = 2 * (right - left) * (bottom - top) < width * height
        is_plain = self._frame.format.name in _PLANAR and width % 2 == height % 2 == 0
        return outer if is_small and is_plain else None

    def _cut(self, box: Box) -> av.VideoFrame:
        import av

        cut = av.VideoFrame(box[2] - box[0], box[3] - box[1], self._frame.format.name)
        cut.colorspace, cut.color_range = self._frame.colorspace, self._frame.color_range
        for source, target, step in zip(self._frame.planes, cut.planes, (1, 2, 2), strict=True):
            left, top, right, bottom = (edge // step for edge in box)
            _rows(target)[:, : right - left] = _rows(source)[top:bottom, left:right]
        return cut


def _holds(outer: Box, inner: Box) -> bool:
    return outer[0] <= inner[0] and outer[1] <= inner[1] and outer[2] >= inner[2] and outer[3] >= inner[3]


def _rows(plane: av.video.plane.VideoPlane) -> Array:
    return np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)  # type: ignore[call-overload]


def _convert(frame: av.VideoFrame, layout: str) -> Array:
    from av.video.reformatter import VideoReformatter

    with _CONVERTING:
        return VideoReformatter().reformat(frame, format=layout, threads=1).to_ndarray()
