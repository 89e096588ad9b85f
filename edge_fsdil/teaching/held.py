"""Every picture that `serve` holds on to. They live in memory only, within one bound, and follow the site's edits."""

import itertools
import logging
import math
import secrets
import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from edge_fsdil.classifier.classifier import ConflictError
from edge_fsdil.core.arrays import Array
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import find_name, name_key, quoted
from edge_fsdil.pictures.crops import Crop, fine_jpeg, to_pixels
from edge_fsdil.pictures.frame import Frame
from edge_fsdil.pictures.likeness import is_unchanged, thumbnail
from edge_fsdil.pictures.region import Area, Region
from edge_fsdil.site.config import UnknownNameError, View
from edge_fsdil.site.rules import class_changes
from edge_fsdil.versions.version import Version
from edge_fsdil.watching.states import Edit, Reading, Row, StateTable

# Bytes for the whole site, however many views it has. docs/page.md states their sum.
ROOM = {
    "shots": 64 << 20,
    "frozen": 24 << 20,
    "seen": 24 << 20,
    "uploaded": 8 << 20,
    "recent": 4 << 20,
    "unsure": 4 << 20,
    "changes": 8 << 20,
}
MOST_SHOTS = 2_000
UNSURE_BELOW = 0.7

_MOST_MOMENTS = {"uploaded": 96, "seen": 32}  # of one view
_MOST_RECENT, _MOST_FROZEN, _MOST_GROUPS = 8, 4, 8
_MOST_NOTICES, _NOTICE_SECONDS = 3, 600
_UNSURE_GAP_SECONDS = 2.0
_BOOKKEEPING_BYTES = 600  # the objects around a picture

# Distances between unit vectors.
_SAME = 0.03
_NEVER_ONE_GROUP = 0.6
_NOISE_MARGIN = 1.5  # times the usual distance to a nearest neighbour

_new_id = itertools.count(secrets.randbits(48)).__next__  # all pictures share their numbers, and no run another's

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class HeldPicture:
    view: str
    classifier: str
    label: str | None  # of a shot, its class; of the others, what the classifier made of it
    time: float
    region: Area | None
    content: Array | bytes  # a shot's pixels; the others are fine JPEGs, in a fifth of the room
    part: Region | None = None  # as in Crop
    detail: bytes | None = None
    id: int = field(default_factory=_new_id)

    @classmethod
    def compressed(cls, view: View, label: str | None, time: float, crop: Crop) -> "HeldPicture":
        return cls(view.name, view.classifier, label, time, crop.region, fine_jpeg(crop.pixels), crop.part)

    @classmethod
    def shot(cls, view: View, label: str, crop: Crop) -> "HeldPicture":
        return cls(view.name, view.classifier, label, crop.time or 0, crop.region, crop.pixels, crop.part, crop.detail)

    @property
    def crop(self) -> Crop:
        pixels = to_pixels(self.content).array() if isinstance(self.content, bytes) else self.content
        return Crop(pixels, self.view, self.region, self.time, self.part, self.detail)

    @property
    def nbytes(self) -> int:
        own = len(self.content) if isinstance(self.content, bytes) else self.content.nbytes
        return own + len(self.detail or b"") + _BOOKKEEPING_BYTES

    @property
    def summary(self) -> dict[str, Any]:
        return {"id": self.id, "label": self.label, "time": self.time, "view": self.view, "classifier": self.classifier}


class FrozenFrame(NamedTuple):
    id: int
    camera: str
    frame: Frame


class DistinctPictures:
    """A view's moments. When it is full, one of the two most alike goes, so a rare state stays."""

    def __init__(self, most: int, room: int) -> None:
        self.kept: list[HeldPicture] = []
        self.signatures = np.zeros((0, 0), np.float32)  # [kept, signature]
        self._most, self._room, self._entry_gap = most, room, _SAME

    @property
    def nbytes(self) -> int:
        return self.signatures.nbytes + sum(moment.nbytes for moment in self.kept)

    def consider(self, signature: Array, make: Callable[[], HeldPicture]) -> bool:
        """`make` is called only for a moment that differs enough, so that nearly all cost one small product."""
        if self.signatures.shape[1] != len(signature):  # another backbone
            self.kept, self.signatures = [], np.zeros((0, len(signature)), np.float32)
        if self.kept and 2 - 2 * float((self.signatures @ signature).max()) <= self._entry_gap**2:
            return False
        self.kept, self.signatures = [*self.kept, make()], np.vstack([self.signatures, signature.astype(np.float32)])
        self.fit(self._room)
        return True

    def fit(self, room: int) -> None:
        self._room, self._entry_gap = room, _SAME
        while len(self.kept) > self._most or (self.kept and self.nbytes > room):
            gaps = _gaps(self.signatures)
            pair = np.unravel_index(gaps.argmin(), gaps.shape)
            # Of the two, the one that is also closer to a third is missed least.
            crowded = min(pair, key=lambda index: np.sort(gaps[index])[:2].sum())
            self.rewrite([None if index == crowded else each for index, each in enumerate(self.kept)])
            self._entry_gap = max(float(gaps.min()), _SAME) if len(self.kept) > 1 else _SAME

    def rewrite(self, pictures: list[HeldPicture | None]) -> None:
        """One for each that is kept; None drops it."""
        self.kept = [picture for picture in pictures if picture]
        if len(self.kept) < len(pictures):
            self.signatures, self._entry_gap = self.signatures[[picture is not None for picture in pictures]], _SAME


class HeldPictures:
    """A subscriber of the table, whose lock guards it too."""

    def __init__(self, table: StateTable) -> None:
        self.table = table
        # Each list is replaced and never changed, so any thread may go through it.
        self.shots: list[HeldPicture] = []  # that wait for a lesson
        # Oldest first. "kept" ones are being corrected, and "dropped" ones are the last few shots, for an Undo.
        self._lists: dict[str, list[HeldPicture]] = {"kept": [], "recent": [], "unsure": [], "dropped": []}
        self._aside: list[HeldPicture] = []  # shots of a class that only another version has
        self.capturing: dict[str, float] = {}  # by view: how far its capture has come, from 0 to 1
        self._moments: dict[str, dict[str, DistinctPictures]] = {"uploaded": {}, "seen": {}}  # by kind and view
        self._frozen: list[FrozenFrame] = []
        self._last_unsure: dict[str, tuple[float, Array]] = {}
        self._notices: deque[tuple[float, str]] = deque(maxlen=_MOST_NOTICES)
        table.on_row.append(self._on_row)
        table.on_edit.append(self._on_edit)

    def notices(self) -> list[dict[str, Any]]:
        return [{"id": at, "text": text} for at, text in self._notices.copy() if time.time() - at < _NOTICE_SECONDS]

    def newest(self, kind: str, view: str | None) -> list[HeldPicture]:
        """The "recent" or "unsure" ones, oldest first."""
        return [picture for picture in self._lists[kind] if view in (None, picture.view)]

    def groups(self, view: str) -> list[list[HeldPicture]]:
        """Uploads are grouped apart, since they may differ from the camera's pictures more than states do."""
        with self.table.lock:
            sets = [(own.kept, own.signatures) for by_view in self._moments.values() if (own := by_view.get(view))]
        return [[kept[index] for index in group] for kept, signatures in sets for group in group_alike(signatures)]

    def find(self, numbers: Collection[int], with_dropped: bool = False) -> list[HeldPicture]:
        """Those that are still held, which must be at least one."""
        with self.table.lock:
            lists = [self.shots, *(own for kind, own in self._lists.items() if kind != "dropped" or with_dropped)]
            lists += [own.kept for by_view in self._moments.values() for own in by_view.values()]
        if found := {picture.id: picture for own in lists for picture in own if picture.id in numbers}:
            return list(found.values())
        raise _gone(next(iter(numbers)))

    def keep(self, number: int) -> None:
        with self.table.lock:
            self._lists["kept"] = [*self._lists["kept"], *self.find([number])][-_MOST_RECENT:]

    def add_recent(self, reading: Reading) -> HeldPicture:
        assert reading.crop is not None
        with self.table.lock:
            view = self.table.setup.view(reading.view)
            picture = HeldPicture.compressed(view, reading.held.label, reading.time, reading.crop)
            self._add_newest("recent", picture, _MOST_RECENT)
        return picture

    def add_moment(self, kind: str, view: View, signature: Array, time: float, crop: Crop) -> bool:
        """Whether it differs enough from the view's others of that kind, "seen" or "uploaded", to be kept."""
        with self.table.lock:
            if not self.table.is_current(view.name, crop):
                return False
            by_view = self._moments[kind]
            if view.name not in by_view:
                by_view[view.name] = DistinctPictures(_MOST_MOMENTS[kind], 0)
                self._share_out(kind)
            return by_view[view.name].consider(signature, lambda: HeldPicture.compressed(view, None, time, crop))

    def add_shots(self, shots: list[HeldPicture]) -> list[HeldPicture]:
        """All of them, or none. Each takes the place of any picture with its number."""
        with self.table.lock:
            self.table.follow()
            if not all(self.table.is_current(shot.view, shot.crop, shot.classifier) for shot in shots):
                cause = self._tell(shots, "the region changed while they were being taken")
                raise ConflictError(cause, "Take them again.")
            added = []
            for shot in shots:
                label = find_name(shot.label or "", self.table.classes(shot.classifier), "class")
                added.append(replace(shot, label=label, content=shot.crop.pixels))
            numbers = {shot.id for shot in added}
            all_shots = [*(shot for shot in self.shots if shot.id not in numbers), *added]
            if len(all_shots) > MOST_SHOTS or sum(shot.nbytes for shot in all_shots) > ROOM["shots"]:
                raise EdgeFsdilError(
                    f"There is room for {MOST_SHOTS:,} shots and {ROOM['shots'] >> 20} MB in all.",
                    "Learn from the ones you have, or drop some. Lessons add up.",
                )
            self.drop(numbers)
            self.shots = all_shots
            if sum(shot.nbytes for shot in all_shots + self._aside) > ROOM["shots"]:
                self._tell(self._aside, "new shots needed the room of those that were set aside")
                self._aside = []
        return added

    def drop(self, numbers: Collection[int], may_return: bool = False) -> None:
        with self.table.lock:
            dropped = [shot for shot in self.shots if may_return and shot.id in numbers]
            self.shots = [shot for shot in self.shots if shot.id not in numbers]
            self._rewrite(lambda picture: None if picture.id in numbers else picture)
            self._lists["dropped"] = [*self._lists["dropped"], *dropped][-_MOST_RECENT:]

    def freeze(self, camera: str, frame: Frame) -> FrozenFrame:
        if (excess := 3 * math.prod(frame.pixels.size) / ROOM["frozen"]) > 1:
            frame = replace(frame, pixels=to_pixels(frame.pixels.image().reduce(math.ceil(math.sqrt(excess)))))
        with self.table.lock:
            self._frozen = frozen = [*self._frozen, FrozenFrame(_new_id(), camera, frame)][-_MOST_FROZEN:]
            while len(frozen) > 1 and sum(3 * math.prod(one.frame.pixels.size) for one in frozen) > ROOM["frozen"]:
                del frozen[0]
            return frozen[-1]

    def frozen(self, number: int) -> FrozenFrame:
        for frozen in self._frozen.copy():
            if frozen.id == number:
                return frozen
        raise _gone(number)

    def _on_row(self, row: Row) -> None:
        """Runs for every reading, and does nothing for most."""
        reading, crop, found = row.reading, row.reading.crop, row.reading.prediction
        if (reading.reused and not row.is_new_state) or not (
            crop and found and self.table.is_current(reading.view, crop)
        ):
            return
        view, most_unsure = self.table.setup.views[reading.view], self.table.setup.config.unsure_frames
        if row.is_new_state:
            self.add_recent(reading)
        if reading.signature is not None:
            self.add_moment("seen", view, reading.signature, reading.time, crop)
        if most_unsure and (found.label is None or found.confidence < UNSURE_BELOW):
            at, seen = self._last_unsure.get(view.name, (-math.inf, None))
            small = thumbnail(crop.pixels)
            if abs(reading.time - at) >= _UNSURE_GAP_SECONDS and (seen is None or not is_unchanged(seen, small)):
                self._last_unsure[view.name] = reading.time, small
                self._add_newest("unsure", HeldPicture.compressed(view, found.best, reading.time, crop), most_unsure)

    def _on_edit(self, edit: Edit) -> None:
        """Pictures follow their views' and classes' names, and go once their view would cut them out otherwise."""
        setup, versions = self.table.setup, self.table.versions
        views = {}  # today's name of each that is cut out as before, by its name before
        for old, view in edit.setup.views.items():
            now = setup.views.get(edit.renamed.get(old, old))
            if now and _framing(view, edit.versions) == _framing(now, versions):
                views[old] = now.name
        labels = {}  # by classifier and the key of a class's name before: its name today, or None if it was removed
        for name, version in versions.items():
            present = {name_key(label): label for label in self.table.classes(name)}
            labels[name] = present | class_changes(edit.versions.get(name), version)

        def followed(picture: HeldPicture) -> HeldPicture | None:
            """It has no label if its class is gone."""
            version = versions.get(picture.classifier)
            if not (picture.view in views and version and (picture.detail or picture.part == version.found_region)):
                return None
            label = labels[picture.classifier].get(name_key(picture.label or ""))
            return replace(picture, view=views[picture.view], label=label)

        waiting, aside, moved, nameless = [], [], [], []
        for shot in self.shots + self._aside:
            if (new := followed(shot)) is None:
                moved.append(shot)
            elif new.label is not None:
                waiting.append(new)
            elif name_key(shot.label or "") in labels[shot.classifier]:
                nameless.append(shot)
            else:
                aside.append(replace(new, label=shot.label))
        self._rewrite(followed)
        self.shots, self._aside = waiting, aside
        taught = {name for name, version in versions.items() if _has_learned(edit.versions.get(name), version)}
        self.drop({each.id for each in self.newest("unsure", None) if each.classifier in taught})
        self._last_unsure.clear()
        if moved:
            what = "the region" if len(edit.setup.views) == 1 else quoted(sorted({shot.view for shot in moved}))
            self._tell(moved, f"{what} changed")
        if nameless:
            self._tell(nameless, f"{quoted(dict.fromkeys(str(shot.label) for shot in nameless))} was removed")

    def _rewrite(self, change: Callable[[HeldPicture], HeldPicture | None]) -> None:
        """Replace each picture that is no waiting shot by what `change` makes of it, or drop it for None."""
        self._lists = {kind: list(filter(None, map(change, own))) for kind, own in self._lists.items()}
        for kind, by_view in self._moments.items():
            for own in by_view.values():
                own.rewrite(list(map(change, own.kept)))
            self._moments[kind] = {own.kept[0].view: own for own in by_view.values() if own.kept}
            if len(self._moments[kind]) < len(by_view):
                self._share_out(kind)

    def _add_newest(self, kind: str, picture: HeldPicture, most: int) -> None:
        """A view keeps its `most` newest. When the room is full, the view that has most gives up its oldest."""
        surplus = [*self.newest(kind, picture.view), picture][:-most]
        pictures = [each for each in self._lists[kind] if each not in surplus] + [picture]
        while sum(each.nbytes for each in pictures) > ROOM[kind]:
            ((fullest, _),) = Counter(each.view for each in pictures).most_common(1)
            pictures.remove(next(each for each in pictures if each.view == fullest))
        self._lists[kind] = pictures

    def _share_out(self, kind: str) -> None:
        for own in self._moments[kind].values():
            own.fit(ROOM[kind] // len(self._moments[kind]))

    def _tell(self, dropped: list[HeldPicture], reason: str) -> str:
        text = f"{'1 shot was' if len(dropped) == 1 else f'{len(dropped)} shots were'} dropped, because {reason}."
        self._notices.append((time.time(), text))
        log.info("%s", text)
        return text


def _gone(number: int) -> EdgeFsdilError:
    return UnknownNameError(f"The device no longer has that picture ({number}).", "Take or choose another.")


def _framing(view: View, versions: dict[str, Version | None]) -> tuple[object, ...]:
    version = versions.get(view.classifier)
    return view.classifier, view.rotation, view.taught_region, version and version.backbone.image_size


def _has_learned(before: Version | None, after: Version | None) -> bool:
    """Then it has other doubts."""
    ids = [[lesson.ids for lesson in version.lessons] for version in (before, after) if version]
    return len(ids) < 2 or ids[0] != ids[1]


def group_alike(signatures: Array) -> list[list[int]]:
    """Average linkage, largest group first. It would rather split a state in two than mix two states."""
    groups = [[index] for index in range(len(signatures))]
    if len(groups) < 2:
        return groups
    gaps = _gaps(signatures)
    noise = _NOISE_MARGIN * float(np.median(gaps.min(axis=1)))
    widest = float(gaps[np.isfinite(gaps)].max())
    reach = min(max(noise, widest / 2), _NEVER_ONE_GROUP)
    while len(groups) > 1 and (gaps.min() <= reach or len(groups) > _MOST_GROUPS):
        first, second = sorted(int(index) for index in np.unravel_index(gaps.argmin(), gaps.shape))
        sizes = len(groups[first]), len(groups[second])
        gaps[first] = gaps[:, first] = np.average(gaps[[first, second]], axis=0, weights=sizes)
        gaps = np.delete(np.delete(gaps, second, axis=0), second, axis=1)
        groups[first] += groups.pop(second)
    return sorted((sorted(group) for group in groups), key=len, reverse=True)


def _gaps(signatures: Array) -> Array:
    """[n, n], and infinite from each to itself."""
    gaps: Array = np.sqrt((2 - 2 * signatures @ signatures.T).clip(0))
    np.fill_diagonal(gaps, np.inf)
    return gaps
