"""Pictures that wait for a lesson or a label. They live in memory only, and their number is bounded."""

import itertools
import threading
from collections import deque
from dataclasses import dataclass

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.limits import MAX_CAMERA_SHOTS
from edge_fsdil.live.reading import Reading
from edge_fsdil.live.stillness import is_unchanged, thumbnail

_MOST_BYTES = 512 << 20
_UNSURE_BELOW, _UNSURE_GAP_SECONDS = 0.7, 2.0


class NotFoundError(EdgeFsdilError):
    def __init__(self, number: int) -> None:
        super().__init__(f"There is no picture {number}; it was dropped or learned.", "Reload the list.")


@dataclass(frozen=True, eq=False)
class Shot:
    id: int
    label: str  # for an unsure frame, the classifier's guess
    time: float
    pixels: Array
    held_out: Array | None = None  # a later frame of the same scene, for the accuracy before and after


class ShotBox:
    def __init__(self, unsure_capacity: int) -> None:
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._shots: dict[int, Shot] = {}
        self._unsure: deque[Shot] = deque(maxlen=unsure_capacity)
        self._framing: object = None

    def frame_as(self, framing: object) -> None:
        """Pictures cut for another region are no use, so a change drops them all."""
        with self._lock:
            if framing != self._framing:
                self._framing = framing
                self._shots.clear()
                self._unsure.clear()

    def shots(self) -> list[Shot]:
        with self._lock:
            return list(self._shots.values())

    def unsure(self) -> list[Shot]:
        with self._lock:
            return list(self._unsure)

    def find(self, number: int) -> Shot:
        for shot in self.shots() + self.unsure():
            if shot.id == number:
                return shot
        raise NotFoundError(number)

    def add(self, label: str, time: float, pictures: list[Array], held_out: list[Array]) -> list[Shot]:
        with self._lock:
            of_class = sum(shot.label == label for shot in self._shots.values()) + len(pictures)
            if of_class > MAX_CAMERA_SHOTS or 2 * pictures[0].nbytes * (len(self._shots) + len(pictures)) > _MOST_BYTES:
                raise EdgeFsdilError(
                    f"There is room for {MAX_CAMERA_SHOTS} shots per class, and {_MOST_BYTES >> 20} MB in all.",
                    "Learn from the ones you have, or drop some.",
                )
            pairs = itertools.zip_longest(pictures, held_out[: len(pictures)])
            added = [Shot(next(self._ids), label, time, pixels, later) for pixels, later in pairs]
            self._shots |= {shot.id: shot for shot in added}
            return added

    def drop(self, numbers: list[int]) -> None:
        with self._lock:
            self._shots = {number: shot for number, shot in self._shots.items() if number not in numbers}
            self._unsure = deque((shot for shot in self._unsure if shot.id not in numbers), self._unsure.maxlen)

    def consider(self, reading: Reading) -> None:
        """Keep a frame that the classifier was unsure of, unless it is much like one already kept."""
        found = reading.prediction
        if not self._unsure.maxlen or found is None or reading.pixels is None:
            return
        if found.label is not None and found.confidence >= _UNSURE_BELOW:
            return
        with self._lock:
            last = self._unsure[-1] if self._unsure else None
            if last and (
                abs(reading.time - last.time) < _UNSURE_GAP_SECONDS
                or is_unchanged(thumbnail(last.pixels), thumbnail(reading.pixels))
            ):
                return
            self._unsure.append(Shot(next(self._ids), found.best, reading.time, reading.pixels))
