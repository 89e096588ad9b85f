"""Pictures and recordings as a run of frames, in a camera's place."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.pictures.frame import Frame
from edge_fsdil.pictures.video import is_video, recording_frames

Decoded = tuple[Path, Frame, bool] | EdgeFsdilError  # the file, a frame, and whether it is the file's first


def decoded(files: list[Path], rotation: int, fps: float | None) -> Iterator[Decoded]:
    for file in files:
        try:
            if is_video(file):
                for index, frame in enumerate(recording_frames(file, rotation, fps)):
                    yield file, frame, index == 0
            else:
                yield file, Frame.of(file, 0, time.time(), rotation), True
        except EdgeFsdilError as error:
            yield error


def read_ahead(items: Iterator[Decoded]) -> Iterator[tuple[Decoded, float]]:
    """The next is decoded while the engine runs. Each comes with the seconds that it took."""

    def timed_next() -> tuple[Decoded | None, float]:
        started = time.perf_counter()
        return next(items, None), time.perf_counter() - started

    with ThreadPoolExecutor(1) as decoder:
        item, seconds = timed_next()
        while item is not None:
            coming = decoder.submit(timed_next)
            yield item, seconds
            item, seconds = coming.result()
