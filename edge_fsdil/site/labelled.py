"""Labelled pictures: by class, or in a table of the views of frames, of Frigate's recordings or of a video."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

import numpy as np

from edge_fsdil.cameras.address import CameraSettings
from edge_fsdil.cameras.hubs import PastFrame
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import clean_name, name_key, quoted
from edge_fsdil.core.paths import StrPath
from edge_fsdil.pictures.crops import Crop, Cut
from edge_fsdil.pictures.folders import FRAMES_PER_VIDEO, Examples, read_examples, require_pictures
from edge_fsdil.pictures.frame import Frame, Shift
from edge_fsdil.pictures.labels import Stretch, as_time, read_labels, read_stretches
from edge_fsdil.pictures.video import frames_at, is_video
from edge_fsdil.site.config import Setup, View, choose_name
from edge_fsdil.workbench.framing import Framing
from edge_fsdil.workbench.shots import PicturesByClass

_EDGE = 0.2  # of a stretch, at either end, in which its class may still be coming or going
_MOST_EDGE_SECONDS = 1.0

Named = TypeVar("Named")
Labelled = PicturesByClass | StrPath  # pictures by class name, or a folder or zip archive of them


class Moment(NamedTuple):
    """Of a video."""

    seconds: float
    video: Path
    stretch: int  # the line that labels it
    where: str

    @property
    def name(self) -> str:
        return f"{self.video} at {as_time(self.seconds)}"


FrameFile = Path | PastFrame | Moment


class LabelledView(NamedTuple):
    """One view of one frame."""

    file: FrameFile
    view: View

    @property
    def frame_name(self) -> str:
        return str(self.file) if isinstance(self.file, Path) else self.file.name


_Row = tuple[int, str, LabelledView]  # a table's line, its label, and what that labels


def examples_of(pictures: Any, framing: Framing) -> Examples:
    """Of what should be `Labelled`."""
    if folder := folder_of(pictures):
        return read_examples(folder, framing.unturned_region)
    if not isinstance(pictures, Mapping):
        raise EdgeFsdilError("The pictures are not labelled.", 'Pass {"class name": [pictures]}, or a folder.')
    for name, own in pictures.items():
        if not isinstance(name, str):
            raise EdgeFsdilError(f"The class name {name!r} is not text.", f"Pass it as {str(name)!r}.")
        if not is_several(own):
            raise EdgeFsdilError(f"The pictures of {name!r} are not a list.", "Pass a list, even of one picture.")
    return Examples(dict(pictures), {}, {})


def folder_of(pictures: Labelled) -> Path | None:
    return Path(pictures) if isinstance(pictures, str | os.PathLike) else None


def is_several(pictures: object) -> bool:
    """A list, an iterator or a stacked array, as against one picture."""
    is_one = isinstance(pictures, str | bytes | bytearray | memoryview | Crop) or getattr(pictures, "ndim", 4) != 4
    return isinstance(pictures, Iterable) and not is_one


def labelled_views(
    setup: Setup, table: Path, frames: Path | None, camera: str | None, view: str | None = None
) -> dict[str, dict[str, list[LabelledView]]]:
    """By classifier and class. Every row is checked before any frame is read.

    `frames` is a folder or a video, whose rows may leave the `view` out. With none, the rows name times of Frigate's.
    """
    views = _Views(setup, camera, view)
    is_recording = frames and frames.is_file() and is_video(frames)
    rows = _stretches(table, frames, views) if frames and is_recording else _frames(setup, table, frames, views)
    firsts: dict[LabelledView, tuple[int, str]] = {}
    labelled: dict[str, dict[str, list[LabelledView]]] = {}
    class_names: dict[str, str] = {}
    for line, label, each in rows:
        if each not in firsts:  # a repeated row counts once
            name = class_names.setdefault(name_key(label), clean_name(label, "class"))
            labelled.setdefault(each.view.classifier, {}).setdefault(name, []).append(each)
        first_line, first_label = firsts.setdefault(each, (line, label))
        if name_key(first_label) != name_key(label):
            raise EdgeFsdilError(
                f"Line {line} of {table} calls {each.view.name!r} in {each.file.name} {label!r}, "
                f"and line {first_line} calls it {first_label!r}.",
                "Remove the wrong row.",
            )
    return labelled


def with_frames(
    setup: Setup, labelled: Iterable[LabelledView], is_lesson: bool = False
) -> Iterator[tuple[LabelledView, Frame]]:
    """Each frame is decoded once, and put back in place if the camera had moved. A lesson's give it landmarks."""
    by_camera: dict[str, dict[FrameFile, list[LabelledView]]] = {}
    for each in labelled:
        by_camera.setdefault(each.view.camera, {}).setdefault(each.file, []).append(each)
    for camera, by_file in by_camera.items():
        scene = setup.scene(camera)
        for file, frame in _decoded([*by_file], scene.rotation):
            if is_lesson and scene.regions and not (found := scene.sighting(frame.pixels, Shift())).shift:
                scene.add(found.seen)
            frame = scene.steady(frame)
            yield from ((each, frame) for each in by_file[file])


def crop_views(setup: Setup, labelled: Iterable[LabelledView], cut: Cut) -> dict[LabelledView, Crop]:
    pictures = list(labelled)
    with_detail = bool(pictures) and setup.is_only_view(pictures[0].view)
    return {
        each: each.view.shot(frame, cut, with_detail, f"{each.view.name!r} in {each.file.name}")
        for each, frame in with_frames(setup, pictures, is_lesson=True)
    }


def _decoded(files: list[FrameFile], rotation: int) -> Iterator[tuple[FrameFile, Frame]]:
    moments = sorted(each for each in files if isinstance(each, Moment))
    frames = frames_at(moments[0].video, (each.seconds for each in moments), rotation) if moments else iter(())
    for moment in moments:
        if (frame := next(frames, None)) is None:
            raise EdgeFsdilError(
                f"{moment.where} goes past the end of {moment.video}.", "Correct its times; 1:15 is 75 seconds."
            )
        yield moment, replace(frame, time=60.0 * moment.stretch)  # so that each stretch's frames are one burst
    for file in files:
        if not isinstance(file, Moment):
            yield file, file.fetch() if isinstance(file, PastFrame) else Frame.of(file, 0, 0, rotation)


class _Views:
    def __init__(self, setup: Setup, camera: str | None, usual: str | None) -> None:
        self._owner, self._usual = "the site" if camera is None else f"the camera {camera!r}", usual
        chosen = None if camera is None else choose_name(camera, setup.cameras, "camera")
        self._all = [view for view in setup.views.values() if chosen in (None, view.camera)]
        self._by_name = _by_spelling((each, view) for view in self._all for each in _number_spellings(view.name))

    def named(self, written: str, where: str) -> View:
        name = written or self._usual
        found = self._by_name.get(name_key(name), []) if name else self._all
        found = [view for view in found if name_key(view.name) == name_key(name or "")] or found
        if len(found) != 1:
            raise EdgeFsdilError(
                f"{where} names the view {name!r}, which {self._owner} does not have."
                if name
                else f"{where} names no view, so the table needs the column view.",
                f"Its views are {quoted(view.name for view in self._all)}.",
            )
        return found[0]


def _frames(setup: Setup, table: Path, frames: Path | None, views: _Views) -> Iterator[_Row]:
    files = require_pictures(frames) if frames else []
    by_path = _by_spelling((each, file) for file in files for each in _path_spellings(file.relative_to(frames or "")))
    for row in read_labels(table):
        where = f"Line {row.line} of {table}"
        view = views.named(row.view, where)
        camera = setup.cameras[view.camera]
        file = _frame_file(row.frame, by_path, where, frames) if frames else _past_frame(row.frame, camera, where)
        yield row.line, row.label, LabelledView(file, view)


def _stretches(table: Path, video: Path, views: _Views) -> Iterator[_Row]:
    """A class's frames are shared out among its stretches, and spread over the middle of each."""
    by_view: dict[View, list[Stretch]] = {}
    for span in read_stretches(table):
        by_view.setdefault(views.named(span.view, f"Line {span.line} of {table}"), []).append(span)
    for view, spans in by_view.items():
        counts, latest = Counter(name_key(span.label) for span in spans), spans[0]
        for span in spans:
            where = f"Line {span.line} of {table}"
            if span.start < latest.end and name_key(span.label) != name_key(latest.label):
                raise EdgeFsdilError(
                    f"{where} calls {as_time(span.start)} {span.label!r}, and line {latest.line} {latest.label!r}.",
                    "Let one end where the other starts.",
                )
            latest = max(latest, span, key=lambda each: each.end)
            count = math.ceil(FRAMES_PER_VIDEO / counts[name_key(span.label)])
            edge = min(_EDGE * (span.end - span.start), _MOST_EDGE_SECONDS)
            for seconds in np.linspace(span.start + edge, span.end - edge, 2 * count + 1)[1::2].tolist():
                yield span.line, span.label, LabelledView(Moment(seconds, video, span.line, where), view)


def _frame_file(written: str, by_path: dict[str, list[Path]], where: str, frames: Path) -> Path:
    """The table may have been made elsewhere, so the longest end of its path that fits one file counts."""
    parts = PurePosixPath(written.replace("\\", "/")).parts
    for start in range(len(parts)):
        files = by_path.get(name_key("/".join(parts[start:])), [])
        if len(files) == 1:
            return files[0]
        if files:
            raise EdgeFsdilError(
                f"{where} names the frame {written!r}, which could be {quoted(map(str, files), 3)}.",
                f"Write its whole path below {frames}.",
            )
    raise EdgeFsdilError(
        f"{where} names the frame {written!r}, which is not in {frames}.", "Correct or remove the row, or --from."
    )


def _past_frame(written: str, camera: CameraSettings, where: str) -> PastFrame:
    try:
        return PastFrame.parse(camera, written)
    except EdgeFsdilError as error:
        cause = f"{where} must name a time, since there is no --from. {error.cause}"
        raise EdgeFsdilError(cause, error.next_step) from None


def _path_spellings(below: Path) -> set[str]:
    return {below.as_posix(), below.with_suffix("").as_posix(), below.name, *_number_spellings(below.stem)}


def _number_spellings(name: str) -> set[str]:
    """A spreadsheet saves 01 as 1."""
    return {name, str(int(name)) if name.isdecimal() else name}


def _by_spelling(pairs: Iterable[tuple[str, Named]]) -> dict[str, list[Named]]:
    found: dict[str, list[Named]] = {}
    for spelling, item in pairs:
        found.setdefault(name_key(spelling), []).append(item)
    return found
