"""A camera's landmarks and its last shift, in a small file of the site's folder."""

import hashlib
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from edge_fsdil.cameras.address import CameraSettings
from edge_fsdil.cameras.landmarks import CODE_BYTES, GRID, MOST_LANDMARKS, Landmarks
from edge_fsdil.cameras.scene import MOST_ASSUMED, MOST_TIED, Scene
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.files import make_private_folder, write_atomically, writing
from edge_fsdil.core.names import name_key
from edge_fsdil.core.paths import LANDMARKS_FOLDER
from edge_fsdil.pictures.region import Area, parse_area, turned_points
from edge_fsdil.pictures.shift import Shift

_RECORD = np.dtype([("point", "<i2", 2), ("code", "u1", CODE_BYTES)])
_STEPS = 8 * GRID  # across the frame

_Set = Annotated[bytes, msgspec.Meta(max_length=MOST_LANDMARKS * _RECORD.itemsize)]
_Shift = Annotated[tuple[Annotated[float, msgspec.Meta(ge=-10, le=10)], ...], msgspec.Meta(min_length=8, max_length=8)]


class _Stored(msgspec.Struct):
    """Release 0.3 wrote the first three, and landmarks without codes. The next frame gives new ones, at that shift."""

    rotation: int
    source: int  # a checksum of the address that the shifts were seen at
    shift: _Shift
    accepted: _Shift = tuple(Shift())
    tied_sets: Annotated[list[_Set], msgspec.Meta(max_length=MOST_TIED)] = []
    assumed_sets: Annotated[list[_Set], msgspec.Meta(max_length=MOST_ASSUMED)] = []
    moved_regions: list[tuple[Any, Any]] = []


def landmarks_file(folder: Path, camera: str) -> Path:
    return folder / LANDMARKS_FOLDER / f"{hashlib.sha256(name_key(camera).encode()).hexdigest()[:16]}.json"


class StoredScene(Scene):
    def __init__(self, file: Path, settings: CameraSettings, regions: Sequence[Area] = ()) -> None:
        super().__init__(settings.rotation, regions)
        self.file, self.is_stored, self.last, self._stamp = file, True, Shift(), 0
        self.moved_regions: dict[Area, Area] = {}  # for each that moved along with the camera, where it first lay
        self._source = zlib.crc32(f"{settings.address} {settings.rotation}".encode())
        self.load()

    def is_known(self) -> bool:
        self.load()
        return super().is_known()

    def add(self, landmarks: Landmarks, is_tied: bool = False) -> bool:
        if is_added := super().add(landmarks, is_tied):
            self.save()
        return is_added

    def load(self) -> bool:
        """Whether the file is news, since another process wrote it or the owner deleted it. A damaged one is empty."""
        if (stamp := self._look()) == self._stamp:
            return False
        try:
            stored = msgspec.json.decode(self.file.read_bytes(), type=_Stored)
            turn, is_same = self.rotation - stored.rotation, stored.source == self._source
            sets = [[_unpacked(own, turn) for own in kind] for kind in (stored.tied_sets, stored.assumed_sets)]
            shifts = [Shift(*own) if is_same else Shift() for own in (stored.shift, stored.accepted)]
            moved = {parse_area(new): parse_area(old) for new, old in stored.moved_regions}
        except (OSError, ValueError, msgspec.DecodeError, EdgeFsdilError):
            sets, shifts, moved = [[], []], [Shift(), Shift()], {}
        (self.tied, self.assumed), (self.last, self.accepted), self.moved_regions = sets, shifts, moved
        self._stamp = stamp
        return True

    def save(self) -> None:
        """On a disk that is full or read-only, they last until the process ends."""
        with suppress(EdgeFsdilError):
            self._write()

    def forget(self) -> None:
        """Where the camera is now becomes its place."""
        self.tied, self.assumed, self.last, self.accepted = [], [], Shift(), Shift()
        self._write()

    def _write(self) -> None:
        tied, assumed = (list(map(_packed, sets)) for sets in (self.tied, self.assumed))
        stored = _Stored(self.rotation, self._source, self.last, self.accepted, tied, assumed)
        stored.moved_regions = [*self.moved_regions.items()]
        if self.is_stored:
            with writing(self.file):
                make_private_folder(self.file.parent)
                write_atomically(self.file, msgspec.json.encode(stored))
            self._stamp = self._look()

    def _look(self) -> int:
        with suppress(OSError):
            return self.file.stat().st_mtime_ns
        return 0


def _packed(landmarks: Landmarks) -> bytes:
    records = np.zeros(len(landmarks.points), _RECORD)
    records["point"], records["code"] = (landmarks.points.clip(-4, 4) * _STEPS).round(), landmarks.codes
    return records.tobytes()


def _unpacked(content: bytes, turn: int) -> Landmarks:
    records = np.frombuffer(content, _RECORD)
    return Landmarks(turned_points(records["point"] / _STEPS, turn), records["code"].copy())
